/*
 * The helper threads, which copy to and from sockets for all ranks of the process. They start when
 * there is work for them, and end soon after the last.
 *
 * Ordering. A job is its owner's, except while `is_handed_over` is set. The lock orders the owner's
 * writes before the helper's. The helper clears the flag after its last write, and the owner loads
 * it before its next read. That store and the ring after it are sequentially consistent, so an
 * owner that has armed its doorbell either sees the flag or is woken.
 */
#pragma once

#include "util/doorbell.h"

#include <stdbool.h>
#include <sys/queue.h>

struct helper_job {
    void (*run)(struct helper_job *job); /* it must soon return, whatever a peer does */
    struct doorbell *doorbell;           /* rung afterwards */
    atomic_bool is_handed_over;
    int64_t handed_over_at;
    bool is_queued; /* under the lock */
    TAILQ_ENTRY(helper_job) in_queue;
};

/* It starts a thread if none is free and fewer than `most_threads` exist. False if there is none.
 */
bool helpers_hand_over(struct helper_job *job, int most_threads);

/* Takes the job back if no helper has begun it. */
bool helpers_withdraw(struct helper_job *job);

/* Takes it back, or waits for its end. Afterwards no helper uses the job or its doorbell. */
void helpers_recall(struct helper_job *job);

/* Whether a job waits for a helper. */
bool helpers_are_wanted(void);
