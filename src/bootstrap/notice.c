#include "bootstrap/notice.h"

#include "base/util.h"

#include <stddef.h>
#include <string.h>

enum {
    READ_ATTEMPTS = 100 /* the writer may have been stopped halfway */
};

_Static_assert(offsetof(struct notice, since) == 0,
               "the first word says whether there is a notice");

void notice_post(struct notice_board *board, const struct notice *notice) {
    uint64_t words[COUNT_OF(board->words)];
    memcpy(words, notice, sizeof words);
    atomic_fetch_add_explicit(&board->edition, 1, memory_order_release);
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        atomic_store_explicit(&board->words[i], words[i], memory_order_release);
    }
    atomic_fetch_add_explicit(&board->edition, 1, memory_order_release);
}

void notice_withdraw(struct notice_board *board) {
    atomic_store_explicit(&board->words[0], 0, memory_order_release);
}

bool notice_read(const struct notice_board *board, struct notice *notice) {
    uint64_t words[COUNT_OF(board->words)];
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        const unsigned edition = atomic_load_explicit(&board->edition, memory_order_acquire);
        for (size_t i = 0; i < COUNT_OF(words); i++) {
            words[i] = atomic_load_explicit(&board->words[i], memory_order_acquire);
        }
        if (edition % 2 == 0 &&
            atomic_load_explicit(&board->edition, memory_order_acquire) == edition) {
            memcpy(notice, words, sizeof words);
            return notice->since != 0;
        }
    }
    return false;
}
