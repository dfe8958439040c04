/*
 * The monitor is the one thread that detects failures for all of a process's ranks, in all of its
 * communicators. It stands for their lives in the peer tables, and finds deaths and mismatches.
 *
 * It looks at a rank often only while events keep that rank awake: a change in its peer table, new
 * calls, or a wait. A call, a GPU stream or a dying process cannot wake a thread for free, so it
 * also reads a few words of each idle rank whenever it writes the heartbeats.
 *
 * Nothing that runs on it may wait for another rank.
 */
#pragma once

#include "monitor/mismatch.h"

struct monitor;
struct overlay;

/* A GPU rank's words in pinned memory. All are 0 unless it waits, or has found a mismatch. */
struct alert_words {
    const uint32_t *words;
    size_t count;
};

/* One rank of one communicator. */
struct monitored_rank {
    /* The owner sets these, and leaves the rest as zeros. */
    struct peer_table *peers;
    struct health *health;
    struct overlay *overlay; /* which need not be open */
    /*
     * The owner's own checks, called after an event, and at each look while a rank is gone or ahead
     * of this one. It returns whether it wants the next look soon.
     */
    bool (*watch)(void *owner);
    void *owner;

    struct monitor *monitor;
    atomic_bool is_awake;
    pthread_mutex_t checks_lock; /* held throughout the checks, and to turn them on or off */
    bool has_checks;
    struct alert_words alerts;
    struct dispute dispute;
};

/* Puts the rank into its peer table. From then on its peers can tell whether it lives. */
rondo_status monitor_add(struct monitored_rank *rank, const char *comm_name, int device);

/* Depart from the peer table first, or the rank counts as dead. Safe if it was never added. */
void monitor_remove(struct monitored_rank *rank);

/* A stream cannot wake the monitor, so a rank names its alerts, before its checks begin. */
static inline void monitor_poll_alerts(const struct peer_table *peers, struct alert_words alerts) {
    ((struct monitored_rank *)peers->monitored)->alerts = alerts;
}

/* For `watch`, when a message of a collective disagrees. A later look reports it. */
static inline void monitor_open_dispute(const struct peer_table *peers,
                                        const struct rank_call *ours,
                                        const struct rank_call *theirs) {
    mismatch_open_dispute(peers, &((struct monitored_rank *)peers->monitored)->dispute, ours,
                          theirs);
}

/*
 * Between these two, calls are compared and `watch` is called. The second waits for checks that are
 * under way, and is safe if they never began.
 */
void monitor_begin_checks(struct monitored_rank *rank);
void monitor_end_checks(struct monitored_rank *rank);
