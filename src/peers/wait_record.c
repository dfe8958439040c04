#include "peers/wait_record.h"

#include <stddef.h>
#include <string.h>

enum {
    READ_ATTEMPTS = 100 /* each fails only if a whole notice was posted meanwhile */
};

_Static_assert(offsetof(struct notice, since) == 0,
               "the first word says whether there is a notice");

void notice_post(struct notice_board *board, const struct notice *notice) {
    uint64_t words[NOTICE_WORDS];
    memcpy(words, notice, sizeof words);
    const unsigned edition = atomic_load_explicit(&board->edition, memory_order_relaxed) + 1;
    for (size_t i = 0; i < NOTICE_WORDS; i++) {
        atomic_store_explicit(&board->sheets[edition % 2][i], words[i], memory_order_release);
    }
    atomic_store_explicit(&board->edition, edition, memory_order_release);
}

void notice_withdraw(struct notice_board *board) {
    const unsigned edition = atomic_load_explicit(&board->edition, memory_order_relaxed);
    atomic_store_explicit(&board->sheets[edition % 2][0], 0, memory_order_release);
}

bool notice_read(const struct notice_board *board, struct notice *notice) {
    uint64_t words[NOTICE_WORDS];
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        const unsigned edition = atomic_load_explicit(&board->edition, memory_order_acquire);
        for (size_t i = 0; i < NOTICE_WORDS; i++) {
            words[i] = atomic_load_explicit(&board->sheets[edition % 2][i], memory_order_acquire);
        }
        if (atomic_load_explicit(&board->edition, memory_order_acquire) == edition) {
            memcpy(notice, words, sizeof words);
            return notice->since != 0;
        }
    }
    return false;
}
