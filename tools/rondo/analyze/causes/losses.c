/* Sets each rank's iterations beside those of the others, and finds the time lost. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

static int by_job_iteration(const void *left, const void *right) {
    const struct rank_iteration *a = left;
    const struct rank_iteration *b = right;
    ORDER_BY(a->component, b->component);
    ORDER_BY(a->iteration->part, b->iteration->part);
    ORDER_BY(a->iteration->parts, b->iteration->parts);
    return strcmp(a->rank->steps.items[a->iteration->step].label,
                  b->rank->steps.items[b->iteration->step].label);
}

static int by_job_iteration_and_own_time(const void *left, const void *right) {
    const struct rank_iteration *a = left;
    const struct rank_iteration *b = right;
    const int job_iteration = by_job_iteration(a, b);
    ORDER_BY(job_iteration, 0);
    ORDER_BY(a->iteration->own, b->iteration->own);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

static int64_t start_of(const struct rank_iteration *member) {
    return on_common_clock(member->rank, member->iteration->time.start);
}

/* A rank that starts early and then idles as long, as in setting up, is neither late nor slow. */
static void find_late_starts(const struct job_iteration *job_iteration) {
    struct times starts = {0};
    struct times ends = {0};
    int64_t longest = 0;
    FOR_EACH(member, job_iteration) {
        longest = max_time(longest, length_of(member->iteration->time));
        if (member->iteration->follows_break) {
            ARRAY_ADD(&starts, start_of(member));
            ARRAY_ADD(&ends, add_times(start_of(member), member->iteration->own));
        }
    }
    const int64_t usual_start = starts.count > 0 ? times_lower_median(&starts) : 0;
    const int64_t usual_end = ends.count > 0 ? times_lower_median(&ends) : 0;
    FOR_EACH(member, job_iteration) {
        struct iteration *iteration = member->iteration;
        if (!iteration->follows_break || starts.count < 2) {
            continue;
        }
        const int64_t start = start_of(member);
        const int64_t lag =
            length_of((struct interval){usual_end, add_times(start, iteration->own)});
        iteration->late_start = min_time(lag, length_of((struct interval){usual_start, start}));
        /* This trusts the clocks, so it is left to pipelines, where nothing else confirms a loss.
         */
        if (member->rank->is_in_pipeline) {
            iteration->loss = min_time(iteration->loss, lag - iteration->late_start);
        }
        /* A clock that is off makes nobody wait, and nobody's step longer. */
        const bool has_waits = !member->rank->is_in_pipeline || !member->rank->has_unknown_peers;
        iteration->late_start =
            min_time(iteration->late_start,
                     has_waits ? iteration->held_up : longest - length_of(iteration->time));
    }
    ARRAY_FREE(&starts);
    ARRAY_FREE(&ends);
}

/* The medians are those on the fast side, so up to half of the ranks can stand out. */
static void measure_job_iteration(const struct job_iteration *job_iteration, int number) {
    struct times lengths = {0};
    FOR_EACH(member, job_iteration) {
        ARRAY_ADD(&lengths, member->iteration->last_unawaited);
    }
    times_sort(&lengths);
    FOR_EACH(member, job_iteration) {
        struct iteration *iteration = member->iteration;
        iteration->job_iteration = number;
        iteration->usual_own = job_iteration->items[(job_iteration->count - 1) / 2].iteration->own;
        iteration->usual_last_unawaited = lengths.items[job_iteration->count / 2];
        iteration->loss = max_time(0, iteration->own - iteration->usual_own);
    }
    ARRAY_FREE(&lengths);
    find_late_starts(job_iteration);
}

/*
 * Outside a pipeline, time counts as lost only as far as others then waited for the rank. What
 * seems to be computation may cover their waits, so the iteration's last collective is a witness
 * too.
 */
static void confirm_loss(struct rank *rank) {
    int64_t carried = 0; /* what was lost after an iteration's last collective shows in the next */
    FOR_EACH(iteration, &rank->iterations) {
        const bool has_next = iteration + 1 < rank->iterations.items + rank->iterations.count;
        const int64_t held_up = iteration->held_up - iteration->late_start;
        const int64_t felt = add_times(held_up, has_next ? iteration[1].held_up : 0);
        const int64_t explained = iteration->follows_break ? iteration->late_start : carried;
        const int64_t covered =
            add_times(iteration->usual_last_unawaited - iteration->last_unawaited, -explained);
        carried = iteration->loss;
        iteration->loss = max_time(min_time(iteration->loss, felt), min_time(covered, held_up));
    }
}

static size_t count_compared(const struct rank *rank) {
    size_t count = 0;
    FOR_EACH(iteration, &rank->iterations) {
        count += is_compared(iteration);
    }
    return count;
}

/* Such a rank's file may be cut off, or number its steps differently. It is as good as missing. */
static void find_uncompared(struct analysis *analysis) {
    size_t most = 0;
    FOR_EACH(rank, &analysis->ranks) {
        most = max_size(most, count_compared(rank));
    }
    analysis->has_compared_ranks = most > 0;
    FOR_EACH(rank, &analysis->ranks) {
        if (2 * count_compared(rank) < most) {
            ARRAY_ADD(&analysis->doubts.uncompared, rank->number);
        }
    }
}

void find_losses(struct job_iterations *job_iterations, struct analysis *analysis,
                 const struct matches *matches) {
    struct ranks *ranks = &analysis->ranks;
    job_iterations->components = find_components(analysis, matches);
    FOR_EACH(rank, ranks) {
        FOR_EACH(iteration, &rank->iterations) {
            ARRAY_ADD(&job_iterations->members,
                      (struct rank_iteration){rank, iteration,
                                              job_iterations->components[rank - ranks->items]});
        }
    }
    ARRAY_SORT(&job_iterations->members, by_job_iteration_and_own_time);
    struct rank_iteration *members = job_iterations->members.items;
    for (size_t first = 0, end = 0; first < job_iterations->members.count; first = end) {
        bool has_several_ranks = false;
        for (; end < job_iterations->members.count &&
               by_job_iteration(&members[first], &members[end]) == 0;
             end++) {
            has_several_ranks |= members[end].rank != members[first].rank;
        }
        if (has_several_ranks) {
            const struct job_iteration job_iteration = {&members[first], end - first};
            measure_job_iteration(&job_iteration, (int)job_iterations->list.count);
            ARRAY_ADD(&job_iterations->list, job_iteration);
        }
    }
    FOR_EACH(rank, ranks) {
        if (!rank->is_in_pipeline) {
            confirm_loss(rank);
        }
    }
    find_uncompared(analysis);
}

void job_iterations_free(struct job_iterations *job_iterations) {
    ARRAY_FREE(&job_iterations->members);
    ARRAY_FREE(&job_iterations->list);
    free(job_iterations->components);
}
