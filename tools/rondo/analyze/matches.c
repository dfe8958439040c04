#include "rondo/analyze/causes/causes.h"

#include <inttypes.h>

typedef int ordering(const void *left, const void *right);

/* A send and its receive have the same route. For a collective it is the kind alone. */
struct route {
    int kind;
    int sender;
    int receiver;
};

static struct route route_of(const struct member *member) {
    const struct traits *traits = &member->collective->traits;
    if (traits->kind == KIND_SEND) {
        return (struct route){KIND_SEND, member->rank->number, traits->peer};
    }
    if (traits->kind == KIND_RECV) {
        return (struct route){KIND_SEND, traits->peer, member->rank->number};
    }
    return (struct route){traits->kind, UNKNOWN, UNKNOWN};
}

/* A series is what a group does in one order. */
static int by_series(const void *left, const void *right) {
    const struct member *a = left;
    const struct member *b = right;
    ORDER_BY((uintptr_t)a->rank->trace->format, (uintptr_t)b->rank->trace->format);
    ORDER_BY(a->collective->traits.group, b->collective->traits.group);
    ORDER_BY(a->collective->traits.series, b->collective->traits.series);
    const struct route one = route_of(a);
    const struct route other = route_of(b);
    ORDER_BY(one.kind, other.kind);
    ORDER_BY(one.sender, other.sender);
    ORDER_BY(one.receiver, other.receiver);
    ORDER_BY(a->collective->traits.sequence == UNKNOWN, b->collective->traits.sequence == UNKNOWN);
    return 0;
}

static const char *step_label(const struct member *member) {
    return member->rank->steps.items[member->collective->step].label;
}

static int by_step(const void *left, const void *right) {
    return strcmp(step_label(left), step_label(right));
}

static int by_rank(const void *left, const void *right) {
    ORDER_BY(((const struct member *)left)->rank, ((const struct member *)right)->rank);
    return 0;
}

static int by_rank_and_time(const struct member *a, const struct member *b) {
    ORDER_BY(a->rank, b->rank);
    ORDER_BY(a->collective->time.start, b->collective->time.start);
    ORDER_BY(a->collective->time.end, b->collective->time.end);
    return 0;
}

static int by_series_rank_and_time(const void *left, const void *right) {
    const int series = by_series(left, right);
    return series ? series : by_rank_and_time(left, right);
}

static int by_step_rank_and_time(const void *left, const void *right) {
    const int step = by_step(left, right);
    return step ? step : by_rank_and_time(left, right);
}

static int by_order(const void *left, const void *right) {
    ORDER_BY(((const struct member *)left)->order, ((const struct member *)right)->order);
    return 0;
}

static int by_order_and_rank(const void *left, const void *right) {
    const int order = by_order(left, right);
    return order ? order : by_rank(left, right);
}

/* Takes from `rest` its leading members that compare as equal. */
static struct match take_run(struct match *rest, ordering *compare) {
    struct match run = {rest->items, 1};
    while (run.count < rest->count && compare(run.items, &run.items[run.count]) == 0) {
        run.count++;
    }
    rest->items += run.count;
    rest->count -= run.count;
    return run;
}

/* Whether every rank has as many, from the same first step on. */
static bool ranks_agree(struct match series) {
    const struct match first = take_run(&series, by_rank);
    while (series.count > 0) {
        const struct match other = take_run(&series, by_rank);
        if (other.count != first.count ||
            strcmp(step_label(other.items), step_label(first.items)) != 0) {
            return false;
        }
    }
    return true;
}

static void add_matches(struct matches *matches, struct match series) {
    for (struct match rest = series; rest.count > 0;) {
        const struct match own = take_run(&rest, by_rank);
        FOR_EACH(member, &own) {
            const int64_t sequence = member->collective->traits.sequence;
            member->order = sequence == UNKNOWN ? member - own.items : sequence;
        }
    }
    qsort(series.items, series.count, sizeof *series.items, by_order_and_rank);
    while (series.count > 0) {
        const struct match match = take_run(&series, by_order);
        bool has_distinct_ranks = match.count > 1;
        for (size_t i = 1; i < match.count; i++) {
            has_distinct_ranks &= match.items[i].rank != match.items[i - 1].rank;
        }
        if (has_distinct_ranks) {
            ARRAY_ADD(&matches->matches, match);
        }
    }
}

/* Where ranks recorded different spans of a job, counts can still agree step by step. */
static int64_t match_series(struct matches *matches, struct match all, bool is_by_step) {
    int64_t unmatched = 0;
    ARRAY_SORT(&all, is_by_step ? by_step_rank_and_time : by_series_rank_and_time);
    while (all.count > 0) {
        const struct match series = take_run(&all, is_by_step ? by_step : by_series);
        if (series.items->collective->traits.sequence != UNKNOWN || ranks_agree(series)) {
            add_matches(matches, series);
        } else if (is_by_step) {
            unmatched += (int64_t)series.count;
        } else {
            unmatched += match_series(matches, series, true);
        }
    }
    return unmatched;
}

static bool can_be_matched(const struct traits *traits) {
    if (traits->is_unmatched || traits->group_size == 1 || traits->kind == KIND_SEND_RECV ||
        traits->kind == KIND_PEER_COPY) {
        return false;
    }
    return !is_transfer(traits->kind) || traits->peer != UNKNOWN;
}

void matches_find(struct matches *matches, struct analysis *analysis) {
    if (analysis->ranks.count < 2) {
        return;
    }
    size_t count = 0;
    FOR_EACH(rank, &analysis->ranks) {
        count += rank->collectives.count;
    }
    ARRAY_RESERVE(&matches->members, count);
    bool has_own_kernels = false;
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(collective, &rank->collectives) {
            const struct traits *traits = &collective->traits;
            has_own_kernels |= traits->is_unmatched;
            if (can_be_matched(traits)) {
                ARRAY_ADD(&matches->members,
                          (struct member){.rank = rank, .collective = collective});
            }
        }
    }
    const struct match all = {matches->members.items, matches->members.count};
    const int64_t unmatched = match_series(matches, all, false);
    if (unmatched > 0) {
        add_message(
            &analysis->warnings,
            "collectives not compared, as the ranks recorded different numbers of them: %" PRId64,
            unmatched);
    }
    if (has_own_kernels) {
        add_message(&analysis->warnings, "Rondo's kernels do not include the wait for other ranks: "
                                         "record with RONDO_TRACE to find stragglers");
    }
}
