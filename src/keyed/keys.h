/* The keys that have been used, and their uses that have yet to be launched. */
#ifndef RONDO_KEYED_KEYS_H
#define RONDO_KEYED_KEYS_H

#include "keyed/submission.h"

/* From the first to the last byte of some buffers of this rank; empty if `end` is 0. */
struct address_range {
    uintptr_t start;
    uintptr_t end;
};

struct key {
    struct key *next_in_bucket;
    uint64_t hash;
    uint32_t scope;
    bool is_recent;   /* a use of it was looked for since keys were last forgotten */
    bool was_refused; /* at its latest launch, which so left `unwritten` as it was */
    struct address_range unwritten;
    uint64_t own_uses;    /* that this rank has announced */
    uint64_t past_uses;   /* that were launched or refused */
    struct use *oldest;   /* the others follow it, with no gap in their numbers */
    struct use *bookmark; /* the latest that was looked for, or NULL */
    char name[];
};

/* A use that must come later. It is not held by its address, since one in a cycle may go first. */
struct dependent {
    struct key *key;
    uint64_t number;
    int rank; /* that said so */
    struct dependent *next;
};

/* A depth-first search's marks on a use. */
struct visit {
    uint64_t search;
    bool is_on_path;
    bool has_tried_next_use;
    struct dependent *untried;
    struct use *came_from;
    int rank; /* whose dependency led here, or -1 from the key's previous use */
};

struct use {
    struct key *key;
    uint64_t number;
    struct use *next_of_key;
    struct use *earlier; /* among all uses, in the order of their first mention */
    struct use *later;
    int64_t since;

    struct submission *own;
    struct shape shape;   /* the first that was announced */
    struct shape *shapes; /* each rank's, once any two differ */
    uint64_t *counts;     /* each rank's uneven counts */
    int priority;
    int arrival_count;

    struct dependent *dependents;
    int blocker_count;
    struct cycle *cycle; /* that it lies on; its dependencies then no longer count */
    struct visit visit;

    /* Of those that it comes after: one that was refused, and the outputs of all such. */
    struct key *refused_blocker;
    struct address_range unwritten;
    int first_to_read_unwritten; /* the ranks' vote; rank_count if none would */

    bool is_ready;
    uint64_t wave;       /* the latest batch when it became ready */
    uint64_t arrivals[]; /* a bit for each rank that has announced it */
};

static inline bool use_has_arrival(const struct use *use, int rank) {
    return use->arrivals[rank / 64] >> rank % 64 & 1;
}

struct keys {
    int rank_count;
    struct key **buckets;
    size_t bucket_count; /* a power of two */
    size_t key_count;
    size_t recent_count;
    struct use *earliest;
    struct use *latest;
    struct use *spares; /* retired ones, listed through `later` */
};

/* These two make what is not there. A use that is past gives NULL. */
rondo_status keys_find(struct keys *keys, uint32_t scope, const struct mention *mention,
                       struct key **key);
rondo_status keys_find_use(struct keys *keys, struct key *key, uint64_t number, int64_t now,
                           struct use **use);

enum {
    KEYS_AT_ONCE = 16,
    KEYS_REMEMBERED = 1 << 17
};

/* Shuffled keys miss the cache at every step. Fetching several at once overlaps those misses. */
void keys_prefetch(const struct keys *keys, const uint64_t *hashes, int count);

/* NULL if it is past. */
struct use *dependent_find(const struct dependent *dependent);

/* Ends the key's oldest use. */
void keys_retire(struct keys *keys, struct key *key);

/*
 * Once KEYS_REMEMBERED keys are recent, forgets the others. All
 * ranks must call it at the same point, when no announcement is on its way.
 */
void keys_forget_stale(struct keys *keys);

/* These free keys that have no uses left. */
void keys_forget_scope(struct keys *keys, uint32_t scope);
void keys_free(struct keys *keys);

#endif
