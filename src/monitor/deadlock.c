#include "monitor/deadlock.h"

#include "util/hash_table.h"

#include <stdlib.h>

/* A mismatch can look like a deadlock, and says more. Its verdict comes sooner than this. */
#define STUCK_TOGETHER_FOR (650 * MILLISECOND)

static bool read_settled(const struct peer_table *peers, int rank, struct wait_record *record) {
    return !peer_is_gone(peers, rank) && wait_record_read(&peers->entries[rank].wait, record) &&
           record->is_settled;
}

static uint64_t add_epoch(uint64_t sum, int rank, const struct wait_record *record) {
    return hash_bytes(sum + (uint64_t)rank, &record->epoch, sizeof record->epoch);
}

uint64_t deadlock_sum_epochs(const struct peer_table *peers, const struct rank_set *blockers) {
    uint64_t sum = 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (!rank_set_has(blockers, rank)) {
            continue;
        }
        struct wait_record record;
        if (!read_settled(peers, rank, &record)) {
            return 0;
        }
        sum = add_epoch(sum, rank, &record);
    }
    return sum;
}

/* The news that a receiver has made room can be lost, so it must say itself that it has none. */
static bool can_send(const struct link_states *senders, int sender,
                     const struct link_states *receivers, int receiver) {
    return rank_set_has(&senders->busy, receiver) ||
           (senders->held_up[receiver % WAIT_RECORD_PEERS] &
            ~receivers->full[sender % WAIT_RECORD_PEERS]);
}

bool deadlock_links_are_at_rest(const struct link_states *ones, int one,
                                const struct link_states *others, int other) {
    return !can_send(ones, one, others, other) && !can_send(others, other, ones, one);
}

/* Reads the wait records of all whom `start` waits for, in the end. False if one is not stuck. */
static bool gather(const struct peer_table *peers, int start, struct wait_record *records,
                   struct rank_set *visited) {
    struct rank_set reached = {0};
    rank_set_add(&reached, start);
    int64_t latest_since = 0;
    int64_t earliest_look = INT64_MAX;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (!rank_set_has(&reached, rank) || rank_set_has(visited, rank)) {
            continue;
        }
        struct wait_record *record = &records[rank];
        if (!read_settled(peers, rank, record)) {
            return false;
        }
        latest_since = max_time(latest_since, record->settled_since);
        earliest_look = min_time(earliest_look, record->looked_at);
        if (earliest_look - latest_since < STUCK_TOGETHER_FOR) {
            return false;
        }
        rank_set_add(visited, rank);
        for (size_t i = 0; i < COUNT_OF(reached.words); i++) {
            reached.words[i] |= record->blockers.words[i];
        }
        rank = -1; /* it may have added lower ranks */
    }
    return true;
}

static bool is_proven_stuck(const struct peer_table *peers, const struct wait_record *records,
                            int rank) {
    const struct wait_record *own = &records[rank];
    uint64_t sum = 0;
    for (int peer = 0; peer < peers->rank_count; peer++) {
        if (!rank_set_has(&own->blockers, peer)) {
            continue;
        }
        if (peers->entries[rank].host_token != peers->entries[peer].host_token &&
            !deadlock_links_are_at_rest(&own->links, rank, &records[peer].links, peer)) {
            return false;
        }
        sum = add_epoch(sum, peer, &records[peer]);
    }
    return sum == own->epochs_seen;
}

static bool all_are_stuck(const struct peer_table *peers, int start) {
    struct wait_record first;
    if (!read_settled(peers, start, &first) || first.epochs_seen == 0) {
        return false;
    }
    struct wait_record *records = malloc((size_t)peers->rank_count * sizeof *records);
    struct rank_set visited = {0};
    bool are_stuck = records && gather(peers, start, records, &visited);
    for (int rank = 0; are_stuck && rank < peers->rank_count; rank++) {
        are_stuck = !rank_set_has(&visited, rank) || is_proven_stuck(peers, records, rank);
    }
    free(records);
    return are_stuck;
}

static int blocker_of(const struct peer_table *peers, int rank, struct wait_record *record) {
    return wait_record_read(&peers->entries[rank].wait, record) ? record->blocker : -1;
}

bool deadlock_find(const struct peer_table *peers, int rank, struct text *text) {
    if (!all_are_stuck(peers, rank)) {
        return false;
    }
    /* The first rank that is met twice lies on the cycle. */
    struct rank_set met = {0};
    struct wait_record record;
    while (rank >= 0 && !rank_set_has(&met, rank)) {
        rank_set_add(&met, rank);
        rank = blocker_of(peers, rank, &record);
    }
    struct rank_set told = {0};
    for (const char *opening = "deadlock: "; rank >= 0 && !rank_set_has(&told, rank);
         opening = "; ") {
        rank_set_add(&told, rank);
        const int blocker = blocker_of(peers, rank, &record);
        if (blocker >= 0) {
            text_add(text, "%s", opening);
            peer_name(peers, rank, text);
            text_add(text, " waits in %s for rank %d", record.call, blocker);
        }
        rank = blocker;
    }
    return rank >= 0; /* else one of them has given up meanwhile, and its error will reach us */
}
