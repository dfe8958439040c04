#include "rondo/analyze/analysis.h"

static int by_time(const void *left, const void *right) {
    const struct marker *a = left;
    const struct marker *b = right;
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    return strcmp(a->label, b->label);
}

void rank_set_steps(struct rank *rank, struct markers *markers) {
    ARRAY_SORT(markers, by_time);
    int longest = 0;
    FOR_EACH(marker, markers) {
        if (marker->time.end > markers->items[longest].time.end) {
            longest = (int)rank->steps.count;
        }
        ARRAY_ADD(&rank->steps, (struct step){.label = marker->label,
                                              .marker = marker->time,
                                              .extent = marker->time,
                                              .longest_so_far = longest});
    }
    if (markers->count == 0) {
        rank->is_clipped = false;
        ARRAY_ADD(
            &rank->steps,
            (struct step){.label = "0", .marker = {NO_LAUNCH, INT64_MAX}, .extent = NO_INTERVAL});
    }
}

/* The step that holds the interval's start, or else the first that starts within it. */
static int find_step(const struct rank *rank, struct interval time) {
    const struct step *steps = rank->steps.items;
    int later = 0;
    for (int limit = (int)rank->steps.count; later < limit;) {
        const int middle = later + (limit - later) / 2;
        if (steps[middle].marker.start <= time.start) {
            later = middle + 1;
        } else {
            limit = middle;
        }
    }
    if (later > 0 && time.start < steps[later - 1].marker.end) {
        return later - 1;
    }
    if (later > 0 && time.start < steps[steps[later - 1].longest_so_far].marker.end) {
        return steps[later - 1].longest_so_far;
    }
    return later < (int)rank->steps.count && steps[later].marker.start < time.end ? later : NO_STEP;
}

struct collective *rank_add_span(struct rank *rank, struct span span, int64_t launch,
                                 const struct traits *traits) {
    span.step = find_step(rank, rank->is_clipped ? span.time : (struct interval){launch, launch});
    if (span.step == NO_STEP) {
        rank->outside_steps += is_work(span.role);
        return NULL;
    }
    ARRAY_ADD(&rank->spans, span);
    if (!traits) {
        return NULL;
    }
    ARRAY_ADD(&rank->collectives,
              (struct collective){span.time, *traits, span.step, UNKNOWN, launch});
    return &rank->collectives.items[rank->collectives.count - 1];
}

struct work {
    struct intervals communication;
    struct intervals computation;
};

static void add_work(struct work *work, const struct span *span) {
    struct intervals *list =
        span->role == ROLE_COMPUTATION ? &work->computation : &work->communication;
    ARRAY_ADD(list, span->time);
}

static void clip_work(const struct work *merged, struct interval window, struct work *clipped) {
    intervals_clip(&merged->communication, window, &clipped->communication);
    intervals_clip(&merged->computation, window, &clipped->computation);
}

static void free_work(struct work *work) {
    ARRAY_FREE(&work->communication);
    ARRAY_FREE(&work->computation);
}

/* Frees the work. */
static void measure(struct figures *figures, int64_t step_length, struct work *work) {
    figures->step = step_length;
    figures->communication = intervals_merge(&work->communication);
    figures->computation = intervals_merge(&work->computation);
    figures->overlap = intervals_overlap(&work->communication, &work->computation);
    figures->others =
        step_length - figures->communication - (figures->computation - figures->overlap);
    free_work(work);
}

static void count_call(struct figures *figures, const struct span *span) {
    figures->host_calls += span->role == ROLE_HOST_COMMUNICATION;
    figures->device_calls += span->role == ROLE_DEVICE_COMMUNICATION;
}

void rank_add_figures(struct rank *rank) {
    struct work whole = {0};
    struct work *works = allocated(calloc(rank->steps.count, sizeof *works));
    FOR_EACH(span, &rank->spans) {
        if (!is_work(span->role)) {
            continue;
        }
        struct step *step = &rank->steps.items[span->step];
        if (!rank->is_clipped) {
            step->extent = hull(step->extent, span->time);
            add_work(&works[span->step], span);
        }
        count_call(&step->figures, span);
        count_call(&rank->all, span);
        add_work(&whole, span);
    }
    intervals_merge(&whole.communication);
    intervals_merge(&whole.computation);

    struct intervals extents = {0};
    FOR_EACH(step, &rank->steps) {
        struct work *work = &works[step - rank->steps.items];
        if (rank->is_clipped) {
            clip_work(&whole, step->extent, work);
        }
        measure(&step->figures, length_of(step->extent), work);
        ARRAY_ADD(&extents, step->extent);
    }
    free(works);

    const int64_t length = intervals_merge(&extents);
    struct work in_steps = {0};
    FOR_EACH(extent, &extents) {
        clip_work(&whole, *extent, &in_steps);
    }
    measure(&rank->all, length, &in_steps);
    free_work(&whole);
    ARRAY_FREE(&extents);
}

void figures_add(struct figures *sum, const struct figures *more) {
    sum->step = add_times(sum->step, more->step);
    sum->communication = add_times(sum->communication, more->communication);
    sum->computation = add_times(sum->computation, more->computation);
    sum->overlap = add_times(sum->overlap, more->overlap);
    sum->others = add_times(sum->others, more->others);
    sum->host_calls += more->host_calls;
    sum->device_calls += more->device_calls;
}

void rank_free(struct rank *rank) {
    FOR_EACH(group, &rank->groups) {
        if (group->members.capacity > 0) {
            ARRAY_FREE(&group->members);
        }
    }
    ARRAY_FREE(&rank->groups);
    ARRAY_FREE(&rank->steps);
    ARRAY_FREE(&rank->spans);
    ARRAY_FREE(&rank->collectives);
    ARRAY_FREE(&rank->phases);
    ARRAY_FREE(&rank->blocked);
    ARRAY_FREE(&rank->waits);
}
