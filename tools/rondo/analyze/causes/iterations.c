/* Cuts a rank's time into iterations, and measures its own time in each. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

enum {
    MOST_PARTS = 8
};

static void add_iteration(struct rank *rank, struct iteration iteration) {
    if (iteration.time.start < iteration.time.end) {
        ARRAY_ADD(&rank->iterations, iteration);
    }
}

void rank_append_iteration(struct rank *rank, struct iteration *iteration) {
    const size_t count = rank->iterations.count;
    if (length_of(iteration->time) > 0 &&
        (count == 0 || rank->iterations.items[count - 1].time.end <= iteration->time.start)) {
        iteration->follows_break |=
            count > 0 && rank->iterations.items[count - 1].time.end < iteration->time.start;
        ARRAY_ADD(&rank->iterations, *iteration);
    } else {
        ARRAY_FREE(&iteration->activities);
    }
}

/* Ranks that make the same calls are cut at the same calls, whatever their clocks say. */
static void cut_into_parts(struct rank *rank) {
    const struct collectives *all = &rank->collectives;
    const struct interval extent = rank->steps.items[0].extent;
    const size_t parts = max_size(1, min_size(MOST_PARTS, all->count));
    int64_t start = all->count > 0 ? issue_of(all->items) : extent.start;
    for (size_t part = 0; part < parts; part++) {
        const int64_t end =
            part + 1 == parts ? extent.end : issue_of(&all->items[(part + 1) * all->count / parts]);
        add_iteration(rank, (struct iteration){.time = {start, end},
                                               .step_start = start,
                                               .part = (int)part,
                                               .parts = (int)parts,
                                               .follows_break = rank->iterations.count == 0});
        start = end;
    }
}

static bool works_on_device(const struct rank *rank) {
    FOR_EACH(collective, &rank->collectives) {
        if (collective->is_on_device) {
            return true;
        }
    }
    return rank->has_kernels;
}

static void cut_into_steps(struct rank *rank) {
    const struct collective *first = rank->collectives.count > 0 ? rank->collectives.items : NULL;
    if (first && first->step == NO_STEP) {
        const struct interval setup = {issue_of(first), rank->steps.items[0].extent.start};
        add_iteration(rank, (struct iteration){.time = setup,
                                               .step_start = setup.start,
                                               .part = SETUP,
                                               .parts = 1,
                                               .follows_break = true});
    }
    /* A device ends a step with its last kernel. A host goes on while its collectives run. */
    const bool is_device = works_on_device(rank);
    FOR_EACH(step, &rank->steps) {
        const bool is_first = rank->iterations.count == 0;
        const int64_t last_end =
            is_first ? INT64_MIN : rank->iterations.items[rank->iterations.count - 1].time.end;
        const int64_t start = max_time(step->extent.start, last_end);
        const bool follows_break = is_first || step->follows_break;
        add_iteration(rank,
                      (struct iteration){.time = {follows_break ? start : last_end,
                                                  is_device ? step->extent.end : step->marker.end},
                                         .step_start = start,
                                         .step = (int)(step - rank->steps.items),
                                         .parts = 1,
                                         .follows_break = follows_break});
    }
}

static int64_t own_time(const struct intervals *blocked, int64_t start, int64_t end,
                        size_t *cursor) {
    const struct interval window = {start, end};
    return length_of(window) - intervals_within(blocked, window, cursor);
}

static void measure_own_time(struct rank *rank, const struct intervals *blocked) {
    const struct iteration *current = NULL;
    int64_t measured_until = 0;
    int64_t own = 0;
    size_t cursor = 0;
    FOR_EACH(collective, &rank->collectives) {
        struct iteration *iteration = rank_find_iteration(rank, issue_of(collective));
        if (!iteration) {
            continue;
        }
        if (iteration != current) {
            current = iteration;
            measured_until = iteration->time.start;
            own = 0;
        }
        own += own_time(blocked, measured_until, issue_of(collective), &cursor);
        measured_until = issue_of(collective);
        collective->own = own;
        iteration->last_unawaited = collective->is_awaited ? 0 : length_of(collective->time);
    }
    FOR_EACH(iteration, &rank->iterations) {
        iteration->own = own_time(blocked, iteration->time.start, iteration->time.end, &cursor);
        iteration->own_before_step =
            own_time(blocked, iteration->time.start, iteration->step_start, &cursor);
        iteration->job_iteration = UNKNOWN;
    }
}

void rank_add_iterations(struct rank *rank, const struct intervals *computation) {
    if (rank->steps.count > 0) {
        find_issues(rank);
        if (is_marked(rank->steps.items)) {
            cut_into_steps(rank);
        } else {
            cut_into_parts(rank);
        }
        struct intervals blocked = find_blocking(rank, computation);
        measure_own_time(rank, &blocked);
        find_activities(rank, &blocked);
        ARRAY_FREE(&blocked);
    }
    ARRAY_FREE(&rank->blocked);
}
