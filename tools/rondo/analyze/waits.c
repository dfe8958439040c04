/* Who waited for whom, and which ranks are stragglers. */
#include "rondo/analyze/formats/format.h"

/* A straggler's delay is over a tenth of its steps, and over three times the others' median. */
enum {
    STEP_FRACTION = 10,
    MEDIAN_MULTIPLE = 3
};

struct wait_span {
    struct interval time;
    int culprit;
};

/* One rank's intervals, on its own clock. */
struct rank_times {
    struct intervals whole;
    struct intervals transfers;
    struct intervals delays;
    ARRAY(struct wait_span) waits;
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
                        struct rank_times *all_times) {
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

        struct rank_times *times = &all_times[member->rank - ranks->items];
        const int64_t all_here = time.start + collective->wait;
        member->rank->matched_calls++;
        ARRAY_ADD(&times->whole, time);
        ARRAY_ADD(&times->transfers, (struct interval){all_here, time.end});
        if (collective->wait > 0) {
            ARRAY_ADD(&times->waits, (struct wait_span){{time.start, all_here}, culprit});
        }
    }
    gap = min_time(gap, longest_wait);
    if (gap > 0) {
        const int64_t arrival = last->collective->time.start;
        last->rank->last_arrivals++;
        ARRAY_ADD(&all_times[culprit].delays, (struct interval){arrival - gap, arrival});
    }
}

static int by_culprit(const void *left, const void *right) {
    ORDER_BY(((const struct wait_span *)left)->culprit, ((const struct wait_span *)right)->culprit);
    return 0;
}

static void add_up_waits(struct rank *rank, struct rank_times *times, struct ranks *ranks) {
    rank->transferring = intervals_merge(&times->transfers);
    rank->waiting = intervals_merge(&times->whole) - rank->transferring;
    rank->delay = intervals_merge(&times->delays);
    ARRAY_SORT(&times->waits, by_culprit);
    struct intervals waits = {0};
    for (size_t i = 0; i < times->waits.count; waits.count = 0) {
        struct wait wait = {.culprit = times->waits.items[i].culprit};
        for (; i < times->waits.count && times->waits.items[i].culprit == wait.culprit; i++) {
            ARRAY_ADD(&waits, times->waits.items[i].time);
        }
        /* A rank that waits in one collective while it transfers in another is transferring. */
        wait.time = intervals_merge(&waits);
        wait.time -= intervals_overlap(&waits, &times->transfers);
        struct rank *culprit = &ranks->items[wait.culprit];
        culprit->caused_waiting = add_times(culprit->caused_waiting, wait.time);
        ARRAY_ADD(&rank->waits, wait);
    }
    ARRAY_FREE(&waits);
    ARRAY_FREE(&times->whole);
    ARRAY_FREE(&times->transfers);
    ARRAY_FREE(&times->delays);
    ARRAY_FREE(&times->waits);
}

static bool is_straggler(const struct rank *rank, const struct ranks *ranks) {
    if (rank->delay <= rank->all.step / STEP_FRACTION) {
        return false;
    }
    struct times others = {0};
    FOR_EACH(other, ranks) {
        if (other != rank && other->matched_calls > 0) {
            ARRAY_ADD(&others, other->delay);
        }
    }
    const double median = (double)times_median(&others);
    ARRAY_FREE(&others);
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
    struct rank_times *all_times = allocated(calloc(ranks->count, sizeof *all_times));
    FOR_EACH(match, &matches.matches) {
        enter_match(match, ranks, all_times);
    }
    ARRAY_FREE(&matches.members);
    ARRAY_FREE(&matches.matches);
    FOR_EACH(rank, ranks) {
        add_up_waits(rank, &all_times[rank - ranks->items], ranks);
    }
    free(all_times);
    FOR_EACH(rank, ranks) {
        if (is_straggler(rank, ranks)) {
            ARRAY_ADD(&analysis->stragglers, rank);
        }
    }
    ARRAY_SORT(&analysis->stragglers, worst_first);
}
