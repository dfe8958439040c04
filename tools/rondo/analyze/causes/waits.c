/* Who waited for whom. */
#include "rondo/analyze/causes/causes.h"
#include "rondo/analyze/formats/format.h"

struct wait_span {
    struct interval time;
    int culprit;
};

/* One rank's intervals, on its own clock. */
struct rank_times {
    struct intervals transfers;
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

/* A send can end before its receive begins, and then their lengths say nothing of the order. */
static void allow_for_buffering(const struct match *pair) {
    const bool is_send_first = pair->items[0].collective->traits.kind == KIND_SEND;
    struct member *send = &pair->items[!is_send_first];
    struct member *receive = &pair->items[is_send_first];
    const struct interval sent = send->collective->time;
    const int64_t posted = on_common_clock(receive->rank, receive->collective->time.start);
    if (on_common_clock(send->rank, sent.end) < posted) {
        send->lead = add_times(posted, -on_common_clock(send->rank, sent.start));
        receive->lead = 0;
    }
}

static const struct member *set_leads(const struct match *match) {
    int64_t latest = -INT64_MAX;
    FOR_EACH(member, match) {
        latest = max_time(latest, arrival_of(member));
    }
    FOR_EACH(member, match) {
        member->lead = add_times(latest, -arrival_of(member));
    }
    if (is_transfer(match->items->collective->traits.kind) && !has_arrivals(match->items)) {
        allow_for_buffering(match);
    }
    const struct member *last = match->items;
    while (last->lead > 0) {
        last++;
    }
    return last;
}

static int64_t wait_of(const struct member *member) {
    const struct collective *collective = member->collective;
    const int64_t length = length_of(collective->time);
    if (collective->traits.kind == KIND_SEND && member->lead > length) {
        return 0;
    }
    /* A root need not wait for the last rank at all, and its own record says so. */
    return min_time(member->lead, collective->wait == UNKNOWN ? length : collective->wait);
}

static void enter_match(const struct match *match, const struct analysis *analysis,
                        struct rank_times *all_times) {
    const struct ranks *ranks = &analysis->ranks;
    const int culprit = (int)(set_leads(match)->rank - ranks->items);
    FOR_EACH(member, match) {
        struct collective *collective = member->collective;
        const struct interval time = collective->time;
        collective->wait = wait_of(member);
        if (collective->traits.group_size == UNKNOWN && !lacks_ranks(analysis)) {
            collective->traits.group_size = (int)match->count;
        }
        if (collective->step == NO_STEP) {
            continue;
        }
        struct rank_times *times = &all_times[member->rank - ranks->items];
        const int64_t all_here = time.start + collective->wait;
        member->rank->matched_calls++;
        ARRAY_ADD(&times->transfers, (struct interval){all_here, time.end});
        if (collective->wait > 0) {
            ARRAY_ADD(&times->waits, (struct wait_span){{time.start, all_here}, culprit});
        }
    }
}

static int by_culprit(const void *left, const void *right) {
    ORDER_BY(((const struct wait_span *)left)->culprit, ((const struct wait_span *)right)->culprit);
    return 0;
}

static void add_up_waits(struct rank *rank, struct rank_times *times, struct ranks *ranks) {
    rank->transferring = intervals_merge(&times->transfers);
    struct intervals waits = {0};
    FOR_EACH(wait, &times->waits) {
        ARRAY_ADD(&waits, wait->time);
    }
    intervals_merge(&waits);
    rank->waiting = intervals_subtract(&waits, &times->transfers);
    waits.count = 0;
    ARRAY_SORT(&times->waits, by_culprit);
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
    ARRAY_FREE(&times->transfers);
    ARRAY_FREE(&times->waits);
}

static int64_t longest_wait(const struct match *match) {
    int64_t longest = 0;
    FOR_EACH(member, match) {
        longest = max_time(longest, member->collective->wait);
    }
    return longest;
}

/* The time of this length before the member arrived. */
static struct interval before_arrival(const struct member *member, int64_t length) {
    const int64_t arrival = member->collective->time.start;
    return (struct interval){add_times(arrival, -length), arrival};
}

/* Sets how long each rank kept some other waiting, in the iteration in which it then arrived. */
static void add_up_hold_ups(struct ranks *ranks, const struct matches *matches) {
    struct intervals *hold_ups = allocated(calloc(ranks->count, sizeof *hold_ups));
    FOR_EACH(match, &matches->matches) {
        const int64_t longest = longest_wait(match);
        FOR_EACH(member, match) {
            if (member->lead < longest) {
                ARRAY_ADD(&hold_ups[member->rank - ranks->items],
                          before_arrival(member, longest - member->lead));
            }
        }
    }
    FOR_EACH(rank, ranks) {
        struct intervals *own = &hold_ups[rank - ranks->items];
        intervals_merge(own);
        int64_t since = INT64_MIN;
        size_t cursor = 0;
        FOR_EACH(iteration, &rank->iterations) {
            iteration->held_up =
                intervals_within(own, (struct interval){since, iteration->time.end}, &cursor);
            since = iteration->time.end;
        }
        ARRAY_FREE(own);
    }
    free(hold_ups);
}

void find_waits(struct analysis *analysis, const struct matches *matches) {
    struct ranks *ranks = &analysis->ranks;
    struct rank_times *all_times = allocated(calloc(ranks->count, sizeof *all_times));
    FOR_EACH(match, &matches->matches) {
        enter_match(match, analysis, all_times);
    }
    FOR_EACH(rank, ranks) {
        add_up_waits(rank, &all_times[rank - ranks->items], ranks);
    }
    free(all_times);
    add_up_hold_ups(ranks, matches);
}

/* ---- Delays. Stragglers do not excuse each other. ---- */

static void enter_gaps(const struct match *match, const struct ranks *ranks,
                       struct intervals *delays) {
    const struct member *last = match->items;
    while (last->lead > 0) {
        last++;
    }
    int64_t lead_of_second = INT64_MAX;
    int64_t lead_of_punctual = INT64_MAX;
    FOR_EACH(member, match) {
        if (member != last) {
            lead_of_second = min_time(lead_of_second, member->lead);
        }
        if (!member->rank->is_straggler) {
            lead_of_punctual = min_time(lead_of_punctual, member->lead);
        }
    }
    const int64_t longest = longest_wait(match);
    FOR_EACH(member, match) {
        int64_t gap = member == last ? min_time(lead_of_second, longest) : 0;
        if (member->collective->step == NO_STEP) {
            continue;
        }
        member->rank->last_arrivals += gap > 0;
        if (member->rank->is_straggler && lead_of_punctual != INT64_MAX) {
            gap = min_time(lead_of_punctual - member->lead, longest);
        }
        if (gap > 0) {
            ARRAY_ADD(&delays[member->rank - ranks->items], before_arrival(member, gap));
        }
    }
}

/*
 * In a pipeline each stage waits for its neighbours by design, and in several groups a straggler is
 * late with the same delay for each. Unknown groups give wrong arrivals.
 */
static bool has_telling_arrivals(const struct analysis *analysis, const struct rank *rank) {
    if (!rank->is_straggler || rank->is_in_pipeline || analysis->doubts.has_unknown_groups) {
        return !rank->is_straggler && !rank->is_in_pipeline;
    }
    const struct collective *previous = NULL;
    FOR_EACH(collective, &rank->collectives) {
        if (collective->step != NO_STEP) {
            if (previous && previous->traits.group != collective->traits.group) {
                return false;
            }
            previous = collective;
        }
    }
    return true;
}

static int64_t lost_time(const struct rank *rank) {
    int64_t lost = 0;
    FOR_EACH(iteration, &rank->iterations) {
        lost = add_times(lost, iteration->part == SETUP ? 0 : iteration->loss);
    }
    return lost;
}

void find_delays(struct analysis *analysis, const struct matches *matches) {
    struct ranks *ranks = &analysis->ranks;
    struct intervals *delays = allocated(calloc(ranks->count, sizeof *delays));
    FOR_EACH(match, &matches->matches) {
        enter_gaps(match, ranks, delays);
    }
    FOR_EACH(rank, ranks) {
        struct intervals *own = &delays[rank - ranks->items];
        rank->is_delay_own_time = !has_telling_arrivals(analysis, rank);
        rank->delay = rank->is_delay_own_time ? lost_time(rank) : intervals_merge(own);
        ARRAY_FREE(own);
    }
    free(delays);
    /* A straggler's late start is reported apart. */
    FOR_EACH(late, &analysis->late_arrivals) {
        struct rank *rank = &ranks->items[late->rank - ranks->items];
        if (rank->is_straggler && late->iteration->part != SETUP) {
            const int64_t counted =
                late->delay - (rank->is_delay_own_time ? late->iteration->late_start : 0);
            rank->delay = max_time(0, rank->delay - counted);
        }
    }
}
