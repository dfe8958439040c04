#include "peers/wait_record.h"

#include <stddef.h>
#include <string.h>

enum {
    READ_ATTEMPTS = 100 /* each fails only if a whole wait record was posted meanwhile */
};

_Static_assert(offsetof(struct wait_record, since) == 0,
               "the first word says whether there is a record");

void wait_record_post(struct posted_wait *posted, const struct wait_record *record) {
    uint64_t words[WAIT_RECORD_WORDS];
    memcpy(words, record, sizeof words);
    const unsigned version = atomic_load_explicit(&posted->version, memory_order_relaxed) + 1;
    for (size_t i = 0; i < WAIT_RECORD_WORDS; i++) {
        atomic_store_explicit(&posted->copies[version % 2][i], words[i], memory_order_release);
    }
    atomic_store_explicit(&posted->version, version, memory_order_release);
}

void wait_record_withdraw(struct posted_wait *posted) {
    const unsigned version = atomic_load_explicit(&posted->version, memory_order_relaxed);
    atomic_store_explicit(&posted->copies[version % 2][0], 0, memory_order_release);
}

int64_t wait_record_since(const struct posted_wait *posted) {
    const unsigned version = atomic_load_explicit(&posted->version, memory_order_acquire);
    return (int64_t)atomic_load_explicit(&posted->copies[version % 2][0], memory_order_acquire);
}

bool wait_record_read(const struct posted_wait *posted, struct wait_record *record) {
    uint64_t words[WAIT_RECORD_WORDS];
    for (int attempt = 0; attempt < READ_ATTEMPTS; attempt++) {
        const unsigned version = atomic_load_explicit(&posted->version, memory_order_acquire);
        for (size_t i = 0; i < WAIT_RECORD_WORDS; i++) {
            words[i] = atomic_load_explicit(&posted->copies[version % 2][i], memory_order_acquire);
        }
        if (atomic_load_explicit(&posted->version, memory_order_acquire) == version) {
            memcpy(record, words, sizeof words);
            return record->since != 0;
        }
    }
    return false;
}
