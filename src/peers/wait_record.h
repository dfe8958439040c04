/*
 * A rank that has waited for a while posts a wait record in its entry of the peer table. The other
 * ranks and `rondo status` read it.
 *
 * Versions use two copies in turn, so the latest can be read while the writer is halfway through
 * the next, or has been stopped there.
 *
 * Ordering. The one writer stores the other copy's words and then raises `version`, all with
 * release. A reader that loads the same version before and after its copy's words, all with
 * acquire, has read one whole record: that copy is not written again until the version has risen.
 */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

enum {
    MAX_RANKS = 4096,
    WAIT_RECORD_CALL_BYTES = 128,
    WAIT_RECORD_PEERS = 128
};

struct rank_set {
    uint64_t words[MAX_RANKS / 64];
};

static inline void rank_set_add(struct rank_set *set, int rank) {
    set->words[rank / 64] |= UINT64_C(1) << rank % 64;
}

static inline bool rank_set_has(const struct rank_set *set, int rank) {
    return set->words[rank / 64] >> rank % 64 & 1;
}

/* The lowest rank of the set that is at least `from`, or else MAX_RANKS. */
static inline int rank_set_next(const struct rank_set *set, int from) {
    for (; from < MAX_RANKS; from += 64 - from % 64) {
        const uint64_t rest = set->words[from / 64] >> from % 64;
        if (rest) {
            return from + __builtin_ctzll(rest);
        }
    }
    return MAX_RANKS;
}

#define FOR_EACH_RANK_IN(rank, set, rank_count)                                                    \
    for (int rank = rank_set_next(set, 0); (rank) < (rank_count);                                  \
         (rank) = rank_set_next(set, (rank) + 1))

/* How a waiting rank's links to other hosts stand, by the counts of what was sent and received. */
struct link_states {
    /* The peers to which something is on its way, or a connection is being made or has failed. */
    struct rank_set busy;
    /*
     * By peer, a bit for each connection on which this rank has more to send but no room, and for
     * each on which it has no room to receive. Peers WAIT_RECORD_PEERS apart share an entry.
     */
    uint32_t held_up[WAIT_RECORD_PEERS];
    uint32_t full[WAIT_RECORD_PEERS];
    uint64_t acknowledged; /* a count that grows whenever something that was sent arrives */
};

struct wait_record {
    /* The rank got nowhere from `since` until a look that it began at `looked_at`. */
    int64_t since;
    int64_t looked_at;
    int64_t settled_since;             /* from then on it was also settled, as below */
    char call[WAIT_RECORD_CALL_BYTES]; /* such as "call 7 (all_reduce of 4 int8 (sum))" */
    int blocker;                       /* whom that call waits for */
    int suspect;         /* the likely cause: if it can be told, a rank that has not called */
    uint32_t collective; /* its call number; 0 for any other wait */
    bool suspect_has_called;
    bool is_settled;          /* only one of `blockers` can get this rank going again */
    struct rank_set blockers; /* a group may wait for several */

    /* These are explained in monitor/wait_graph.h. */
    uint64_t epoch;
    uint64_t epochs_seen;
    struct link_states links;
};

enum {
    WAIT_RECORD_WORDS = sizeof(struct wait_record) / sizeof(uint64_t)
};

struct posted_wait {
    atomic_uint version;
    _Atomic uint64_t copies[2][WAIT_RECORD_WORDS];
};

void wait_record_post(struct posted_wait *posted, const struct wait_record *record);
void wait_record_withdraw(struct posted_wait *posted);

/* The record's `since`, or 0 if there is none. It is far cheaper than reading the whole. */
int64_t wait_record_since(const struct posted_wait *posted);

/* False if there is none. */
bool wait_record_read(const struct posted_wait *posted, struct wait_record *record);
