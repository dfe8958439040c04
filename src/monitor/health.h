/*
 * One rank's error in a communicator. The first error stands for good: it is printed once, posted
 * to the other ranks, and returned by every later call. Any thread may raise it.
 *
 * Ordering. `status` is stored under `lock` after what it announces (the set-up, or `failure`), so
 * whoever loads it may read those without the lock. comm/life_cycle.h says how a communicator's
 * state keeps in step with it.
 */
#pragma once

#include "peers/peer_table.h"
#include "trace/tracer.h"
#include "util/status.h"

#define REVOKED_TEXT "the communicator was revoked"

struct health {
    _Atomic rondo_status status; /* RONDO_IN_PROGRESS, then RONDO_OK, then the first error */
    atomic_bool is_revoked;      /* a revocation hides an earlier error */
    pthread_mutex_t lock;
    struct peer_table *peers; /* NULL until the rank is in the peer table */

    /* The owner sets these. */
    const char *name;
    bool is_silent; /* whoever made the communicator reports its errors */
    const struct traced_comm *traced;
    int rank;            /* for the message */
    bool is_parent_rank; /* during a shrink, since users know only the parent's numbers */
    /* It is called under `lock`, once `failure` is written and just before `status` shows it. */
    void (*on_failure)(void *owner);
    void *owner;

    struct failure failure; /* last, since it is large and seldom read */
};

rondo_status health_recall_error(const struct health *health);

/* An error also becomes this thread's last error. */
static inline rondo_status health_status(const struct health *health) {
    const rondo_status status = atomic_load_explicit(&health->status, memory_order_acquire);
    return UNLIKELY(status > RONDO_IN_PROGRESS) ? health_recall_error(health) : status;
}

/* The communicator is set up and has no error. This leaves the thread's last error alone. */
static inline bool health_is_ok(const struct health *health) {
    return atomic_load(&health->status) == RONDO_OK;
}

/* If so, `failure` may be read. This leaves the thread's last error alone. */
static inline bool health_has_failed(const struct health *health) {
    return atomic_load(&health->status) > RONDO_IN_PROGRESS;
}

/* Likewise, but it waits for a thread that is recording the error. */
bool health_confirm_failure(struct health *health);

/* As health_status, for the waits of a set-up. */
static inline rondo_status health_check_not_failed(const struct health *health) {
    return health_has_failed(health) ? health_recall_error(health) : RONDO_OK;
}

/*
 * These keep the first error, tell the other ranks, and return the error that stands.
 * health_fail writes the text to stderr; health_record is for a text that is there already.
 */
rondo_status health_fail(struct health *health, rondo_status status, const char *text);
rondo_status health_record(struct health *health, rondo_status status, const char *text);

/* Likewise, for the error that `fail` has just reported on this thread. */
rondo_status health_fail_with_last_error(struct health *health, rondo_status status);

/*
 * Likewise, for a peer that is gone. `what` is the call that needed it. Look for a mismatch first,
 * since the peer may have left because it thought that it was done.
 */
rondo_status health_fail_for_absence(struct health *health, int peer, const char *what);

/* Prints an error, and posts it as the cause should this rank now leave. It fails nothing. */
void health_report(const struct health *health, const char *text);

/*
 * Gives the error of health_fail_for_absence for one operation, and leaves the communicator usable.
 * If it is news, it is reported.
 */
rondo_status health_explain_absence(const struct health *health, int peer, const char *what,
                                    bool is_news);

/* Like a failure, but the user's own doing. */
void health_revoke(struct health *health);

/* From then on the peers hear of an error, or of one that came before. */
void health_attach(struct health *health, struct peer_table *peers);

/* Tells the peers that the rank has left, unless they have heard of an error. */
void health_sign_out(struct health *health);
