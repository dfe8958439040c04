/*
 * The scheduler turns the ranks' messages into an order of launches. Every rank feeds its own the
 * same messages in the same order, and nothing else bears on the outcome, so all decide alike.
 */
#pragma once

#include "keyed/submission.h"
#include "util/hash_table.h"

/* ---- keys.c: the keys that have been used, and their uses that have yet to be launched ---- */

/* From the first to the last byte of some buffers of this rank; empty if `end` is 0. */
struct address_range {
    uintptr_t start;
    uintptr_t end;
};

TAILQ_HEAD(uses, use);

struct key {
    TAILQ_ENTRY(key) in_table;
    uint64_t hash;
    uint32_t scope;
    bool is_recent;   /* a use of it was looked for since keys were last forgotten */
    bool was_refused; /* at its latest launch, which so left `unwritten` as it was */
    struct address_range unwritten;
    uint64_t own_uses;    /* that this rank has sent */
    uint64_t past_uses;   /* that were launched or refused */
    struct uses uses;     /* from the oldest, with no gap in their numbers */
    struct use *bookmark; /* the latest that was looked for, or NULL */
    char name[];
};

/* A use that must come later. It is not held by its address, since one in a cycle may go first. */
struct dependent {
    TAILQ_ENTRY(dependent) in_blocker;
    struct key *key;
    uint64_t number;
    int rank; /* that said so */
};

/* A depth-first search's marks on a use. */
struct visit {
    uint64_t search;
    bool is_on_path;
    bool has_tried_next_use;
    int rank; /* whose dependency led here, or -1 from the key's previous use */
    struct dependent *untried;
    struct use *came_from;
};

/* The error of the uses that lie on one cycle. */
struct cycle {
    size_t holders;
    char text[];
};

/* The nth operation under a key, on all ranks. */
struct use {
    struct key *key;
    uint64_t number;
    TAILQ_ENTRY(use) in_key;
    TAILQ_ENTRY(use) in_table;
    int64_t since;

    struct submission *own;
    struct shape shape;   /* the first that arrived */
    size_t bytes;         /* of that shape's larger buffer, on the rank where that is largest */
    struct shape *shapes; /* each rank's, once any two differ */
    uint64_t *counts;     /* each rank's uneven counts */
    int priority;
    int arrival_count;

    TAILQ_HEAD(, dependent) dependents;
    int blocker_count;
    struct cycle *cycle; /* that it lies on; its dependencies then no longer count */
    struct visit visit;

    /* Of those that it comes after: one that was refused, and the outputs of all such. */
    struct key *refused_blocker;
    struct address_range unwritten;
    int first_to_read_unwritten; /* the ranks' vote; rank_count if none would */

    bool is_reusable; /* some rank has submitted it without RONDO_KEY_ONCE */
    bool is_ready;
    uint64_t ready_batch; /* the latest batch when it became ready */
    uint64_t arrivals[];  /* a bit for each rank whose message has arrived */
};

struct keys {
    int rank_count;
    struct hash_table by_name;
    TAILQ_HEAD(, key) all;
    size_t recent_count;
    uint64_t searches;  /* for cycles */
    struct uses uses;   /* in the order in which they were first named */
    struct uses spares; /* retired ones */
};

enum {
    KEYS_AT_ONCE = 16,
    KEYS_REMEMBERED = 1 << 17
};

void keys_init(struct keys *keys, int rank_count);

/* NULL if it is not there. */
struct key *keys_find(const struct keys *keys, const struct key_ref *ref);

/* These two make what is not there. A use that is past gives NULL. */
rondo_status keys_get(struct keys *keys, uint32_t scope, const struct key_ref *ref,
                      struct key **key);
rondo_status keys_get_use(struct keys *keys, uint32_t scope, const struct key_ref *ref, int64_t now,
                          struct key **key, struct use **use);

/* Shuffled keys miss the cache at every step. Fetching several at once overlaps those misses. */
void keys_prefetch(const struct keys *keys, const uint64_t *hashes, int count);

bool use_has_arrival(const struct use *use, int rank);

/* NULL if it is past. */
struct use *dependent_find(const struct dependent *dependent);

/* Takes NULL too. */
void cycle_release(struct cycle *cycle);

/* Ends the key's oldest use. */
void keys_retire(struct keys *keys, struct key *key);

/*
 * These free keys that have no uses left. A key that comes again counts its uses from 0, so all
 * ranks must forget it at the same point, when no message is on its way. The second does nothing
 * until KEYS_REMEMBERED keys are recent, and then forgets the others.
 */
void keys_forget(struct keys *keys, struct key *key);
void keys_forget_stale(struct keys *keys);
void keys_forget_scope(struct keys *keys, uint32_t scope);
void keys_free(struct keys *keys);

/* ---- cycles.c and mismatch.c: the reasons to refuse a use ---- */

/* Gives uses their `cycle` until none is left unbroken. */
rondo_status cycles_mark(struct keys *keys);

/* Every rank has submitted the use. Adds nothing, and gives false, if they agree. */
bool use_describe_mismatch(const struct use *use, const struct peer_table *peers,
                           struct text *text);

/* ---- ready.c: the uses that can be launched, in the order of their launch ---- */

/* Uses mostly become ready in order. So it is a queue, and a heap only once one has not. */
struct ready {
    struct ready_entry *entries;
    size_t first; /* 0 in a heap */
    size_t end;
    size_t capacity;
    bool is_heap;
    uint64_t pushes;
};

rondo_status ready_push(struct ready *ready, struct use *use);

/* These give NULL if there is none. With `ahead` above 0, it is only a guess at what follows. */
struct use *ready_peek(const struct ready *ready, size_t ahead);
struct use *ready_pop(struct ready *ready);

void ready_remove_scope(struct ready *ready, uint32_t scope);
void ready_free(struct ready *ready);

/* ---- scheduler.c ---- */

struct scheduler {
    const struct peer_table *peers;
    struct keys keys;
    struct ready ready;
    uint64_t batch_count;

    uint64_t *arrival_counts; /* of each rank */
    uint64_t complete_count;  /* of uses at which all have arrived */
    bool may_have_cycle;

    /* A scope's count of closings, from the first rank's until the last's. */
    struct hash_table closed_scopes;
    struct submissions dropped; /* this rank's in closed scopes, for the caller to fail */
};

/* Even if it fails, the scheduler can be read and closed. */
rondo_status scheduler_open(struct scheduler *scheduler, const struct peer_table *peers);

/* Gives this rank's submissions that were not launched. */
void scheduler_close(struct scheduler *scheduler, struct submissions *unlaunched);

/* Numbers the uses that this rank's next message refers to. */
rondo_status scheduler_number(struct scheduler *scheduler, struct key_message *message);

/* For this rank's own message, it takes the submission from the front of `own`. */
rondo_status scheduler_add(struct scheduler *scheduler, int rank, const struct key_message *message,
                           struct submissions *own, int64_t now);

rondo_status scheduler_break_cycles(struct scheduler *scheduler);

/* Whether the rank has submitted a use that some other rank has not. */
static inline bool scheduler_is_ahead(const struct scheduler *scheduler, int rank) {
    return scheduler->arrival_counts[rank] > scheduler->complete_count;
}

/* All ranks must have the same. */
struct fusion_limits {
    size_t member_bytes;
    size_t batch_bytes;
};

/* What runs as one operation. */
struct batch {
    struct submissions members;
    size_t count; /* of all members */
    size_t bytes;
    rondo_status status; /* an error means that its one member is refused */
    struct text refusal;
};

/* For a use with a refused blocker: this rank if it would read a missing result, or rank_count. */
int scheduler_vote(const struct scheduler *scheduler, const struct use *use);

/*
 * Takes the next batch, between two rounds. Something must be ready, and have been voted on if it
 * has a refused blocker. Even on failure the batch may have members.
 */
rondo_status scheduler_take(struct scheduler *scheduler, const struct fusion_limits *limits,
                            struct batch *batch);
