#include "peers/wait_record.h"

#include <stddef.h>
#include <string.h>

enum {
    READ_ATTEMPTS = 100 /* each fails only if a whole wait record was posted meanwhile */
};

_Static_assert(offsetof(struct wait_record, since) == 0,
               "the first word says whether there is a notice");

void wait_record_post(struct posted_wait *board, const struct wait_record *record) {
    uint64_t words[WAIT_RECORD_WORDS];
    memcpy(words, record, sizeof words);
    const unsigned edition = atomic_load_explicit(&board->edition, memory_order_relaxed) + 1;
    for (size_t i = 0; i < WAIT_RECORD_WORDS; i++) {
        atomic_store_explicit(&board->sheets[edition % 2][i], words[i], memory_order_release);
    }
    atomic_store_explicit(&board->edition, edition, memory_order_release);
}

void wait_record_withdraw(struct posted_wait *board) {
    const unsigned edition = atomic_load_explicit(&board->edition, memory_order_relaxed);
    atomic_store_explicit(&board->sheets[edition % 2][0], 0, memory_order_release);
}

bool wait_record_read(const struct posted_wait *board, struct wait_record *record) {
    uint64_t words[WAIT_RECORD_WORDS];
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        const unsigned edition = atomic_load_explicit(&board->edition, memory_order_acquire);
        for (size_t i = 0; i < WAIT_RECORD_WORDS; i++) {
            words[i] = atomic_load_explicit(&board->sheets[edition % 2][i], memory_order_acquire);
        }
        if (atomic_load_explicit(&board->edition, memory_order_acquire) == edition) {
            memcpy(record, words, sizeof words);
            return record->since != 0;
        }
    }
    return false;
}
