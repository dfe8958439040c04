/*
 * A bell lets a thread sleep until someone, perhaps in another process, has news for it.
 *
 * The sleeper arms the bell, looks for news once more, and sleeps. A ringer publishes its news and
 * then looks whether the bell is armed. bell_ring puts no fence between the two, since that would
 * tax every message, so it can miss a bell that is armed at that very moment. A sleeper therefore
 * always has a time limit, and keeps the first one short.
 */
#ifndef RONDO_UTIL_DOORBELL_H
#define RONDO_UTIL_DOORBELL_H

#include "util/util.h"

#include <stdatomic.h>
#include <stdint.h>

struct bell {
    atomic_uint armed;
};

void bell_wake(struct bell *bell);

static inline void bell_ring(struct bell *bell) {
    if (UNLIKELY(atomic_load_explicit(&bell->armed, memory_order_relaxed))) {
        bell_wake(bell);
    }
}

static inline void bell_arm(struct bell *bell) {
    atomic_store(&bell->armed, 1);
}

static inline void bell_disarm(struct bell *bell) {
    atomic_store_explicit(&bell->armed, 0, memory_order_relaxed);
}

/* Returns at once if the bell was rung since it was armed. */
void bell_sleep(struct bell *bell, int64_t limit);

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}

#endif
