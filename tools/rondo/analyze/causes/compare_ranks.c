/* Runs the comparisons of ranks in order. */
#include "rondo/analyze/causes/causes.h"

/* A first step that takes this many median steps holds the job's start. */
#define STARTUP_MULTIPLE 1.5

static int worst_straggler_first(const void *left, const void *right) {
    const struct rank *a = ((const struct straggler *)left)->rank;
    const struct rank *b = ((const struct straggler *)right)->rank;
    ORDER_BY(b->delay, a->delay);
    ORDER_BY(a, b);
    return 0;
}

static int latest_arrival_first(const void *left, const void *right) {
    const struct late_arrival *a = left;
    const struct late_arrival *b = right;
    ORDER_BY(b->delay, a->delay);
    ORDER_BY(a->rank, b->rank);
    ORDER_BY(a->iteration->time.start, b->iteration->time.start);
    return 0;
}

static int costliest_link_first(const void *left, const void *right) {
    const struct slow_link *a = left;
    const struct slow_link *b = right;
    ORDER_BY(b->delay, a->delay);
    ORDER_BY(a->from, b->from);
    ORDER_BY(a->to, b->to);
    return 0;
}

static const char *find_startup_step(const struct ranks *ranks) {
    const char *label = NULL;
    struct times others = {0};
    FOR_EACH(rank, ranks) {
        others.count = 0;
        for (size_t i = 1; i < rank->steps.count; i++) {
            ARRAY_ADD(&others, rank->steps.items[i].figures.step);
        }
        if (others.count < 2) {
            continue;
        }
        const struct step *first = rank->steps.items;
        if ((rank->has_setup_in_step && strcmp(first->label, "0") == 0) ||
            (double)first->figures.step > STARTUP_MULTIPLE * (double)times_median(&others)) {
            label = first->label;
        }
    }
    ARRAY_FREE(&others);
    return label;
}

void compare_ranks(struct analysis *analysis) {
    analysis->startup_step = find_startup_step(&analysis->ranks);
    FOR_EACH(rank, &analysis->ranks) {
        analysis->has_marks |= rank->steps.count > 0 && is_marked(rank->steps.items);
    }
    struct matches matches = {0};
    matches_find(&matches, analysis);
    infer_groups(&matches, analysis);
    align_clocks(analysis, &matches);
    find_waits(analysis, &matches);

    struct job_iterations job_iterations = {0};
    find_losses(&job_iterations, analysis, &matches);
    find_stragglers(analysis, &job_iterations);
    find_delays(analysis, &matches);
    find_reasons(analysis, &job_iterations);
    find_slow_links(analysis);
    predict_step_times(analysis, &matches, &job_iterations);

    ARRAY_SORT(&analysis->stragglers, worst_straggler_first);
    ARRAY_SORT(&analysis->late_arrivals, latest_arrival_first);
    ARRAY_SORT(&analysis->slow_links, costliest_link_first);
    job_iterations_free(&job_iterations);
    ARRAY_FREE(&matches.members);
    ARRAY_FREE(&matches.matches);
}
