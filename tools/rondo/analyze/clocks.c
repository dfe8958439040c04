/* Puts all traces on one timeline, which starts at 0. */
#include "rondo/analyze/formats/format.h"

static struct interval on_timeline(const struct member *member) {
    const struct trace *trace = member->rank->trace;
    const struct interval time = member->collective->time;
    const int64_t shift = add_times(trace->span_shift, trace->offset);
    return (struct interval){add_times(time.start, shift), add_times(time.end, shift)};
}

/* Whether no rank can finish before all have started. */
static bool is_synchronising(int kind) {
    return kind == KIND_OTHER || (kind < COLLECTIVE_COUNT && kind_table[kind].rooted == ROOTED_NOT);
}

struct pair {
    const struct member *member;
    const struct member *reference; /* of a lower rank */
};

static int by_rank(const void *left, const void *right) {
    ORDER_BY(((const struct pair *)left)->member->rank, ((const struct pair *)right)->member->rank);
    return 0;
}

/*
 * Ranks leave a collective at about the same time. Clocks that may well agree are left alone: the
 * typical gap between the ends must stand out from its scatter, or the order be impossible.
 */
static int64_t estimate_skew(const struct pair *pairs, size_t count) {
    struct times gaps = {0};
    bool is_impossible = false;
    for (size_t i = 0; i < count; i++) {
        const struct interval own = on_timeline(pairs[i].member);
        const struct interval reference = on_timeline(pairs[i].reference);
        is_impossible |= own.end < reference.start || reference.end < own.start;
        ARRAY_ADD(&gaps, add_times(own.end, -reference.end));
    }
    const int64_t skew = times_median(&gaps);
    FOR_EACH(gap, &gaps) {
        *gap = llabs(add_times(*gap, -skew));
    }
    const int64_t scatter = times_median(&gaps);
    ARRAY_FREE(&gaps);
    return is_impossible || (count >= 3 && llabs(skew) / 3 > scatter) ? skew : 0;
}

static void remove_skews(const struct matches *matches) {
    ARRAY(struct pair) pairs = {0};
    FOR_EACH(match, &matches->matches) {
        const struct member *first = match->items;
        const bool is_useful = first->rank->trace->format->clock != CLOCK_OF_JOB &&
                               is_synchronising(first->collective->traits.kind);
        FOR_EACH(member, match) {
            if (is_useful && member->rank->trace != first->rank->trace) {
                ARRAY_ADD(&pairs, (struct pair){member, first});
            }
        }
    }
    ARRAY_SORT(&pairs, by_rank);
    for (size_t first = 0, end = 0; first < pairs.count; first = end) {
        struct trace *trace = pairs.items[first].member->rank->trace;
        while (end < pairs.count && pairs.items[end].member->rank->trace == trace) {
            end++;
        }
        trace->offset = add_times(trace->offset, -estimate_skew(&pairs.items[first], end - first));
    }
    ARRAY_FREE(&pairs);
}

NAMED_ARRAY(traces, struct trace *);

static bool is_moved(const struct trace *trace, bool only_wall_clocks) {
    return trace->first_time != INT64_MAX &&
           (!only_wall_clocks || trace->format->clock != CLOCK_OF_FILE);
}

/* Moves the traces together, so that the earliest starts at 0. */
static void start_at_zero(const struct traces *traces, bool only_wall_clocks) {
    int64_t origin = INT64_MAX;
    FOR_EACH(trace, traces) {
        if (is_moved(*trace, only_wall_clocks)) {
            origin = min_time(origin, add_times((*trace)->first_time, (*trace)->offset));
        }
    }
    FOR_EACH(trace, traces) {
        if (is_moved(*trace, only_wall_clocks)) {
            (*trace)->offset = add_times((*trace)->offset, -origin);
        }
    }
}

void align_clocks(struct analysis *analysis, const struct matches *matches) {
    struct traces traces = {0};
    FOR_EACH(input, &analysis->inputs) {
        FOR_EACH(trace, &input->traces) {
            const bool is_alone = (*trace)->format->clock == CLOCK_OF_FILE;
            (*trace)->offset = is_alone ? -(*trace)->first_time : (*trace)->base_time;
            ARRAY_ADD(&traces, *trace);
        }
    }
    start_at_zero(&traces, true);
    remove_skews(matches);
    FOR_EACH(trace, &traces) {
        if ((*trace)->leader) {
            (*trace)->offset = add_times((*trace)->leader->offset, (*trace)->leader_shift);
        }
    }
    start_at_zero(&traces, false);
    ARRAY_FREE(&traces);
}
