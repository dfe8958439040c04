/*
 * The stall reporter. Every warning about a long wait and every RONDO_TIMEOUT or RONDO_INIT_TIMEOUT
 * is decided and worded here, for calls, for keys and for start-up. `rondo status` borrows the
 * words.
 */
#pragma once

#include "config/settings.h"
#include "monitor/health.h"
#include "monitor/wait_graph.h"

/* ---- Reports ---- */

enum stall_kind {
    STALL_OF_CALL,
    STALL_OF_KEY,
    STALL_OF_START_UP
};

struct stalled_wait {
    int64_t since;
    const char *name; /* such as "call 7 (barrier)" or `key "grad"` */
    struct rank_set ranks;
    bool ranks_have_called; /* they have made that call, or submitted that key */
    uint32_t collective;    /* as in a wait record */
};

struct stall_report {
    enum stall_kind kind;
    int rank;                         /* the one that waits */
    struct wait_table table;          /* early in start-up it has no peers */
    const struct stalled_wait *waits; /* the oldest first; only keys have several */
    size_t wait_count;
    size_t waits_left_out;
    const char *detail; /* why the ranks may be missing, or NULL; without peers, who is */
};

/* A call is said to wait for its suspect alone. The result points into the record. */
struct stalled_wait stalled_call(const struct wait_record *record);

/* Says who has waited, how long, in what and for whom, and how the rank to blame fares. */
void stall_describe(const struct stall_report *report, struct text *text);

/*
 * Warns after `warn_after` seconds, and then whenever the wait has doubled. `*warn_at` remembers
 * that, and starts as 0. After `timeout` seconds it gives RONDO_ERROR_TIMEOUT and words the error.
 * 0 seconds means never.
 */
rondo_status stall_review(const struct stall_report *report, double warn_after, double timeout,
                          int64_t *warn_at, struct text *error);

/* ---- Calls ---- */

/* An inner communicator's maker stands in for the warnings and limits of its long host waits. */
struct wait_hooks {
    /* On the waiting thread. It ends the wait by failing the communicator and giving the error. */
    rondo_status (*check)(void *context, int suspect);
    void *context;
    /* On the monitor thread: a peer waits for this rank in a collective, or is gone. */
    void (*wake)(void *context);
};

/* A rank's long wait in a call. On the host the waiting thread has it, and on a GPU the monitor. */
struct stall {
    /* The owner sets these. */
    struct health *health;
    double warn_after;
    void (*survey_links)(void *links, struct link_states *states); /* NULL on one host */
    void *links;
    const struct wait_hooks *wait_hooks; /* its `check` is NULL if there is none */

    int64_t since; /* 0 when there is none */
    int64_t settled_since;
    int64_t looked_at;
    int64_t warn_at;

    /* For the proof in wait_graph.h. */
    uint64_t epoch;
    uint64_t epochs_seen; /* before the look that is under way */
    uint64_t links_hash;
};

/*
 * Call it after each look that got nowhere. It fills in the record's times and links, and posts it.
 * A deadlock, an interrupt or the timeout fails the communicator, and is returned. The timeout
 * counts from the record's `since` if the caller has set that, and otherwise from the first such
 * look.
 */
rondo_status stall_update(struct stall *stall, struct wait_record *record, double timeout);

/* Whether a rank is known to have come to that collective. */
bool stall_peer_has_called(const struct peer_table *peers, int rank, uint32_t call);

/* For a collective. A suspect that has called is probably waiting too, so it looks further. */
void stall_find_suspect(const struct peer_table *peers, uint32_t call, struct wait_record *record);

/* Call it on any progress. */
void stall_reset(struct stall *stall);

/*
 * A program with a timeout of its own ends a wait by an abort or a revocation, and cannot know who
 * is late. Any thread calls this first, to report a long wait. `deed` is "aborted" or "revoked".
 */
void stall_report_ending(const struct health *health, const char *deed);

/* These two concern the calling thread: see rondo_thread_set_interrupt. */
bool stall_may_be_interrupted(void);
bool stall_is_interrupted(void);

rondo_status stall_interrupt(struct stall *stall, const char *call);

/* ---- Keys ---- */

/* Shows the key to `rondo status` and to other hosts. NULL takes it down. */
void stall_post_key(const struct peer_table *peers, const struct stalled_wait *key);

/* ---- Start-up ---- */

/* For a set-up that begins now. The caller adds the deadline's `check`. */
struct deadline stall_make_deadline(const struct settings *settings, int rank);
