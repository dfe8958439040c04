/* Who waited for whom, and which ranks are stragglers. */
#include "rondo/analyze/analysis.h"
#include "rondo/analyze/formats/format.h"
#include "rondo/analyze/matches.h"

/* A straggler's delay is over a tenth of its steps, and over three times the others' median. */
enum {
    STEP_FRACTION = 10,
    MEDIAN_MULTIPLE = 3
};

struct blame {
    struct interval time;
    int culprit;
};

/* One rank's intervals, on its own clock. */
struct ledger {
    struct intervals whole;
    struct intervals transfers;
    struct intervals delays;
    LIST(struct blame) blames;
};

static bool has_arrivals(const struct member *member) {
    return member->rank->trace->format->clock == CLOCK_OF_JOB;
}

/* Only differences count. Ranks finish together, so the one that took least came last. */
static int64_t arrival_of(const struct member *member) {
    const struct interval time = member->collective->time;
    return has_arrivals(member) ? add_times(time.start, member->rank->trace->base_time)
                                : -length_of(time);
}

static void enter_match(const struct match *match, const struct ranks *ranks,
                        struct ledger *ledgers) {
    const struct member *last = match->items;
    FOR_EACH(member, match) {
        last = arrival_of(member) > arrival_of(last) ? member : last;
    }
    const int culprit = (int)(last->rank - ranks->items);
    int64_t gap = INT64_MAX;
    int64_t longest_wait = 0;
    FOR_EACH(member, match) {
        struct collective *collective = member->collective;
        const struct interval time = collective->time;
        const int64_t lead = add_times(arrival_of(last), -arrival_of(member));
        /* A root need not wait for the last rank at all, and its own record says so. */
        collective->wait =
            min_time(lead, collective->wait == UNKNOWN ? length_of(time) : collective->wait);
        if (collective->traits.group_size == UNKNOWN) {
            collective->traits.group_size = (int)match->count;
        }
        gap = member == last ? gap : min_time(gap, lead);
        longest_wait = max_time(longest_wait, collective->wait);

        struct ledger *ledger = &ledgers[member->rank - ranks->items];
        const int64_t all_here = time.start + collective->wait;
        member->rank->matched_calls++;
        LIST_ADD(&ledger->whole, time);
        LIST_ADD(&ledger->transfers, (struct interval){all_here, time.end});
        if (collective->wait > 0) {
            LIST_ADD(&ledger->blames, (struct blame){{time.start, all_here}, culprit});
        }
    }
    gap = min_time(gap, longest_wait);
    if (gap > 0) {
        const int64_t arrival = last->collective->time.start;
        last->rank->last_arrivals++;
        LIST_ADD(&ledgers[culprit].delays, (struct interval){arrival - gap, arrival});
    }
}

static int by_culprit(const void *left, const void *right) {
    ORDER_BY(((const struct blame *)left)->culprit, ((const struct blame *)right)->culprit);
    return 0;
}

/* A rank that waits in one collective while it transfers in another is transferring. */
static int64_t time_only_waiting(struct intervals *waits, const struct intervals *transfers) {
    struct intervals both = {0};
    const int64_t waiting = intervals_merge(waits);
    FOR_EACH(wait, waits) {
        intervals_clip(transfers, *wait, &both);
    }
    const int64_t transferring = intervals_merge(&both);
    LIST_FREE(&both);
    return waiting - transferring;
}

static void settle(struct rank *rank, struct ledger *ledger, struct ranks *ranks) {
    rank->transferring = intervals_merge(&ledger->transfers);
    rank->waiting = intervals_merge(&ledger->whole) - rank->transferring;
    rank->delay = intervals_merge(&ledger->delays);
    LIST_SORT(&ledger->blames, by_culprit);
    struct intervals waits = {0};
    for (size_t i = 0; i < ledger->blames.count; waits.count = 0) {
        struct wait wait = {.culprit = ledger->blames.items[i].culprit};
        for (; i < ledger->blames.count && ledger->blames.items[i].culprit == wait.culprit; i++) {
            LIST_ADD(&waits, ledger->blames.items[i].time);
        }
        wait.time = time_only_waiting(&waits, &ledger->transfers);
        struct rank *culprit = &ranks->items[wait.culprit];
        culprit->caused_waiting = add_times(culprit->caused_waiting, wait.time);
        LIST_ADD(&rank->waits, wait);
    }
    LIST_FREE(&waits);
    LIST_FREE(&ledger->whole);
    LIST_FREE(&ledger->transfers);
    LIST_FREE(&ledger->delays);
    LIST_FREE(&ledger->blames);
}

static bool is_straggler(const struct rank *rank, const struct ranks *ranks) {
    if (rank->delay <= rank->all.step / STEP_FRACTION) {
        return false;
    }
    struct times others = {0};
    FOR_EACH(other, ranks) {
        if (other != rank && other->matched_calls > 0) {
            LIST_ADD(&others, other->delay);
        }
    }
    const double median = (double)times_median(&others);
    LIST_FREE(&others);
    return (double)rank->delay > MEDIAN_MULTIPLE * median;
}

static int worst_first(const void *left, const void *right) {
    const struct rank *a = *(const struct rank *const *)left;
    const struct rank *b = *(const struct rank *const *)right;
    ORDER_BY(b->delay, a->delay);
    ORDER_BY(a->number, b->number);
    return 0;
}

void compare_ranks(struct analysis *analysis) {
    struct ranks *ranks = &analysis->ranks;
    struct matches matches = {0};
    matches_find(&matches, analysis);
    align_clocks(analysis, &matches);
    struct ledger *ledgers = allocated(calloc(ranks->count, sizeof *ledgers));
    FOR_EACH(match, &matches.matches) {
        enter_match(match, ranks, ledgers);
    }
    matches_free(&matches);
    FOR_EACH(rank, ranks) {
        settle(rank, &ledgers[rank - ranks->items], ranks);
    }
    free(ledgers);
    FOR_EACH(rank, ranks) {
        if (is_straggler(rank, ranks)) {
            LIST_ADD(&analysis->stragglers, rank);
        }
    }
    LIST_SORT(&analysis->stragglers, worst_first);
}
