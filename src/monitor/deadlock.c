#include "monitor/deadlock.h"

#include "util/hash.h"

#include <stdlib.h>

/* A mismatch can look like a deadlock, and says more. Its verdict comes sooner than this. */
#define STUCK_TOGETHER_FOR (650 * MILLISECOND)

static bool read_settled(const struct roster *roster, int rank, struct notice *notice) {
    return !roster_is_gone(roster, rank) && notice_read(&roster->cards[rank].wait, notice) &&
           notice->is_settled;
}

static uint64_t add_epoch(uint64_t sum, int rank, const struct notice *notice) {
    return hash_bytes(sum + (uint64_t)rank, &notice->epoch, sizeof notice->epoch);
}

uint64_t deadlock_sum_epochs(const struct roster *roster, const struct rank_set *blockers) {
    uint64_t sum = 0;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (!rank_set_has(blockers, rank)) {
            continue;
        }
        struct notice notice;
        if (!read_settled(roster, rank, &notice)) {
            return 0;
        }
        sum = add_epoch(sum, rank, &notice);
    }
    return sum;
}

/* The news that a receiver has made room can be lost, so it must say itself that it has none. */
static bool can_send(const struct link_states *senders, int sender,
                     const struct link_states *receivers, int receiver) {
    return rank_set_has(&senders->busy, receiver) ||
           (senders->held_up[receiver % NOTICE_PEERS] & ~receivers->full[sender % NOTICE_PEERS]);
}

bool deadlock_links_are_at_rest(const struct link_states *ones, int one,
                                const struct link_states *others, int other) {
    return !can_send(ones, one, others, other) && !can_send(others, other, ones, one);
}

/* Reads the notices of all whom `start` waits for, in the end. False if one is not stuck. */
static bool gather(const struct roster *roster, int start, struct notice *notices,
                   struct rank_set *visited) {
    struct rank_set reached = {0};
    rank_set_add(&reached, start);
    int64_t latest_since = 0;
    int64_t earliest_look = INT64_MAX;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (!rank_set_has(&reached, rank) || rank_set_has(visited, rank)) {
            continue;
        }
        struct notice *notice = &notices[rank];
        if (!read_settled(roster, rank, notice)) {
            return false;
        }
        latest_since = max_time(latest_since, notice->settled_since);
        earliest_look = min_time(earliest_look, notice->looked_at);
        if (earliest_look - latest_since < STUCK_TOGETHER_FOR) {
            return false;
        }
        rank_set_add(visited, rank);
        for (size_t i = 0; i < COUNT_OF(reached.words); i++) {
            reached.words[i] |= notice->blockers.words[i];
        }
        rank = -1; /* it may have added lower ranks */
    }
    return true;
}

static bool is_proven_stuck(const struct roster *roster, const struct notice *notices, int rank) {
    const struct notice *own = &notices[rank];
    uint64_t sum = 0;
    for (int peer = 0; peer < roster->rank_count; peer++) {
        if (!rank_set_has(&own->blockers, peer)) {
            continue;
        }
        if (roster->cards[rank].host_token != roster->cards[peer].host_token &&
            !deadlock_links_are_at_rest(&own->links, rank, &notices[peer].links, peer)) {
            return false;
        }
        sum = add_epoch(sum, peer, &notices[peer]);
    }
    return sum == own->epochs_seen;
}

static bool all_are_stuck(const struct roster *roster, int start) {
    struct notice first;
    if (!read_settled(roster, start, &first) || first.epochs_seen == 0) {
        return false;
    }
    struct notice *notices = malloc((size_t)roster->rank_count * sizeof *notices);
    struct rank_set visited = {0};
    bool are_stuck = notices && gather(roster, start, notices, &visited);
    for (int rank = 0; are_stuck && rank < roster->rank_count; rank++) {
        are_stuck = !rank_set_has(&visited, rank) || is_proven_stuck(roster, notices, rank);
    }
    free(notices);
    return are_stuck;
}

static int blocker_of(const struct roster *roster, int rank, struct notice *notice) {
    return notice_read(&roster->cards[rank].wait, notice) ? notice->blocker : -1;
}

bool deadlock_find(const struct roster *roster, int rank, struct text *text) {
    if (!all_are_stuck(roster, rank)) {
        return false;
    }
    /* The first rank that is met twice lies on the cycle. */
    struct rank_set met = {0};
    struct notice notice;
    while (rank >= 0 && !rank_set_has(&met, rank)) {
        rank_set_add(&met, rank);
        rank = blocker_of(roster, rank, &notice);
    }
    struct rank_set told = {0};
    for (const char *opening = "deadlock: "; rank >= 0 && !rank_set_has(&told, rank);
         opening = "; ") {
        rank_set_add(&told, rank);
        const int blocker = blocker_of(roster, rank, &notice);
        if (blocker >= 0) {
            text_add(text, "%s", opening);
            roster_name(roster, rank, text);
            text_add(text, " waits in %s for rank %d", notice.call, blocker);
        }
        rank = blocker;
    }
    return rank >= 0; /* else one of them has given up meanwhile, and its error will reach us */
}
