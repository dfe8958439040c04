#include "bootstrap/deadlock.h"

/* A mismatch can look like a deadlock, and says more. Its verdict comes sooner than this. */
#define STUCK_TOGETHER_FOR (650 * MILLISECOND)

static bool all_are_stuck(const struct roster *roster, int start) {
    struct rank_set reached = {0};
    struct rank_set visited = {0};
    rank_set_add(&reached, start);
    int64_t latest_since = 0;
    int64_t earliest_look = INT64_MAX;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (!rank_set_has(&reached, rank) || rank_set_has(&visited, rank)) {
            continue;
        }
        struct notice notice;
        if (roster_is_gone(roster, rank) || !notice_read(&roster->cards[rank].wait, &notice) ||
            !notice.is_settled) {
            return false;
        }
        latest_since = notice.settled_since > latest_since ? notice.settled_since : latest_since;
        earliest_look = notice.looked_at < earliest_look ? notice.looked_at : earliest_look;
        if (earliest_look - latest_since < STUCK_TOGETHER_FOR) {
            return false;
        }
        rank_set_add(&visited, rank);
        for (size_t i = 0; i < COUNT_OF(reached.words); i++) {
            reached.words[i] |= notice.blockers.words[i];
        }
        rank = -1; /* it may have added lower ranks */
    }
    return true;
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
