/*
 * A doorbell lets a thread sleep until someone, perhaps in another process, has news for it.
 *
 * The sleeper arms the doorbell, looks for news once more, and sleeps. A ringer publishes its news
 * and then looks whether the doorbell is armed. doorbell_ring puts no fence between the two, since
 * that would tax every message, so it can miss a doorbell that is armed at that very moment. A
 * sleeper therefore always has a time limit, and keeps the first one short.
 */
#pragma once

#include "util/util.h"

#include <stdatomic.h>
#include <stdint.h>

struct doorbell {
    atomic_uint armed;
};

void doorbell_wake(struct doorbell *doorbell);

static inline void doorbell_ring(struct doorbell *doorbell) {
    if (UNLIKELY(atomic_load_explicit(&doorbell->armed, memory_order_relaxed))) {
        doorbell_wake(doorbell);
    }
}

static inline void doorbell_arm(struct doorbell *doorbell) {
    atomic_store(&doorbell->armed, 1);
}

static inline void doorbell_disarm(struct doorbell *doorbell) {
    atomic_store_explicit(&doorbell->armed, 0, memory_order_relaxed);
}

/* Returns at once if the doorbell was rung since it was armed. */
void doorbell_sleep(struct doorbell *doorbell, int64_t limit);

static inline void cpu_relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("isb");
#endif
}
