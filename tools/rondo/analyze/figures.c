#include "rondo/analyze/causes/causes.h"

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
    span.launch = launch;
    if (span.step == NO_STEP) {
        rank->outside_steps += is_work(span.role);
    } else {
        ARRAY_ADD(&rank->spans, span);
    }
    if (!traits || (span.step == NO_STEP && traits->sequence == UNKNOWN)) {
        return NULL;
    }
    ARRAY_ADD(&rank->collectives,
              (struct collective){.time = span.time,
                                  .traits = *traits,
                                  .step = span.step,
                                  .is_on_device = span.role == ROLE_DEVICE_COMMUNICATION,
                                  .wait = UNKNOWN,
                                  .launch = launch});
    return &rank->collectives.items[rank->collectives.count - 1];
}

/* ---- Leaving out the steps that the user did not ask for ---- */

static bool is_picked(const struct step_ranges *picked, const char *label) {
    char *end = NULL;
    const long long number = strtoll(label, &end, 10);
    FOR_EACH(range, picked) {
        if (end != label && number >= range->first && number <= range->last) {
            return true;
        }
    }
    return false;
}

static void pick_steps(struct rank *rank, const struct step_ranges *picked) {
    int *places = allocated(calloc(rank->steps.count + 1, sizeof *places));
    size_t kept = 0;
    bool follows_break = true;
    FOR_EACH(step, &rank->steps) {
        const bool is_kept = is_picked(picked, step->label);
        places[step - rank->steps.items] = is_kept ? (int)kept : NO_STEP;
        step->follows_break = follows_break;
        follows_break = !is_kept;
        if (is_kept) {
            rank->steps.items[kept++] = *step;
        }
    }
    rank->steps.count = kept;

    kept = 0;
    FOR_EACH(span, &rank->spans) {
        span->step = places[span->step];
        /* What is clipped may reach into a step that is kept. */
        if (span->step != NO_STEP || rank->is_clipped) {
            rank->spans.items[kept++] = *span;
        }
    }
    rank->spans.count = kept;

    kept = 0;
    FOR_EACH(collective, &rank->collectives) {
        if (collective->step != NO_STEP && places[collective->step] != NO_STEP) {
            collective->step = places[collective->step];
            rank->collectives.items[kept++] = *collective;
        }
    }
    rank->collectives.count = kept;
    free(places);
}

/* ---- Adding up ---- */

struct work {
    struct intervals communication;
    struct intervals computation;
};

/* What explains the time that is neither communication nor computation. */
struct others {
    struct intervals copies;
    struct intervals host_waits;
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

/* A device waits for the host while it has nothing to run, and its next work is yet to be launched.
 */
static struct others find_others(const struct rank *rank) {
    struct others others = {0};
    int64_t busy_until = -LATEST_TIME;
    FOR_EACH(span, &rank->spans) {
        if (span->role == ROLE_ANNOTATION) {
            continue;
        }
        if (span->role == ROLE_COPY) {
            ARRAY_ADD(&others.copies, span->time);
        }
        if (busy_until < span->launch && span->launch < span->time.start && !rank->is_clipped &&
            span->role != ROLE_HOST_COMMUNICATION) {
            ARRAY_ADD(&others.host_waits, (struct interval){busy_until, span->launch});
        }
        busy_until = max_time(busy_until, span->time.end);
    }
    intervals_merge(&others.copies);
    return others;
}

/* Uses up the extents. */
static void measure(struct figures *figures, struct intervals *extents, struct work *work,
                    const struct others *others) {
    figures->step = intervals_merge(extents);
    figures->communication = intervals_merge(&work->communication);
    figures->computation = intervals_merge(&work->computation);
    figures->overlap = intervals_overlap(&work->communication, &work->computation);
    intervals_subtract(extents, &work->communication);
    figures->others = intervals_subtract(extents, &work->computation);
    figures->copies = intervals_overlap(extents, &others->copies);
    figures->host_wait = intervals_overlap(extents, &others->host_waits);
    figures->idle = figures->others - figures->copies - figures->host_wait;
    ARRAY_FREE(extents);
}

static void count_call(struct figures *figures, const struct span *span) {
    figures->host_calls += span->role == ROLE_HOST_COMMUNICATION;
    figures->device_calls += span->role == ROLE_DEVICE_COMMUNICATION;
}

static int outermost_first(const void *left, const void *right) {
    const struct span *a = left;
    const struct span *b = right;
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    ORDER_BY(a->launch, b->launch);
    return strcmp(a->name, b->name);
}

static int by_start(const void *left, const void *right) {
    const struct collective *a = left;
    const struct collective *b = right;
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(a->time.end, b->time.end);
    return 0;
}

/* Where collectives run side by side, the time goes to the one that started first. */
static void share_exposed_time(struct rank *rank, const struct intervals *exposed) {
    ARRAY_SORT(&rank->collectives, by_start);
    int64_t shared_until = INT64_MIN;
    size_t cursor = 0;
    FOR_EACH(collective, &rank->collectives) {
        if (collective->step != NO_STEP) {
            const struct interval time = collective->time;
            collective->exposed = intervals_within(
                exposed, (struct interval){max_time(time.start, shared_until), time.end}, &cursor);
            shared_until = max_time(shared_until, time.end);
        }
    }
}

void rank_add_figures(struct rank *rank, const struct step_ranges *picked) {
    if (picked->count > 0) {
        pick_steps(rank, picked);
    }
    ARRAY_SORT(&rank->spans, outermost_first);
    struct work whole = {0};
    struct work *works = allocated(calloc(rank->steps.count + 1, sizeof *works));
    FOR_EACH(span, &rank->spans) {
        if (!is_work(span->role)) {
            continue;
        }
        add_work(&whole, span);
        if (span->step == NO_STEP) {
            continue;
        }
        struct step *step = &rank->steps.items[span->step];
        if (!rank->is_clipped) {
            step->extent = hull(step->extent, span->time);
            add_work(&works[span->step], span);
        }
        count_call(&step->figures, span);
        count_call(&rank->all, span);
    }
    intervals_merge(&whole.communication);
    intervals_merge(&whole.computation);

    struct others others = find_others(rank);
    struct intervals extents = {0};
    FOR_EACH(step, &rank->steps) {
        struct work *work = &works[step - rank->steps.items];
        if (rank->is_clipped) {
            clip_work(&whole, step->extent, work);
        }
        struct intervals extent = {0};
        ARRAY_ADD(&extent, step->extent);
        measure(&step->figures, &extent, work, &others);
        free_work(work);
        ARRAY_ADD(&extents, step->extent);
    }
    free(works);

    intervals_merge(&extents);
    struct work in_steps = {0};
    FOR_EACH(extent, &extents) {
        clip_work(&whole, *extent, &in_steps);
    }
    measure(&rank->all, &extents, &in_steps, &others);
    intervals_subtract(&in_steps.communication, &in_steps.computation);
    share_exposed_time(rank, &in_steps.communication);
    free_work(&in_steps);
    ARRAY_FREE(&others.copies);
    ARRAY_FREE(&others.host_waits);
    rank_add_iterations(rank, &whole.computation);
    free_work(&whole);
    ARRAY_TRIM(&rank->steps);
    ARRAY_TRIM(&rank->collectives);
    ARRAY_TRIM(&rank->iterations);
}

void figures_add(struct figures *sum, const struct figures *more) {
    sum->step = add_times(sum->step, more->step);
    sum->communication = add_times(sum->communication, more->communication);
    sum->computation = add_times(sum->computation, more->computation);
    sum->overlap = add_times(sum->overlap, more->overlap);
    sum->others = add_times(sum->others, more->others);
    sum->copies = add_times(sum->copies, more->copies);
    sum->host_wait = add_times(sum->host_wait, more->host_wait);
    sum->idle = add_times(sum->idle, more->idle);
    sum->host_calls += more->host_calls;
    sum->device_calls += more->device_calls;
}

void rank_free(struct rank *rank) {
    ARRAY_FREE(&rank->groups);
    FOR_EACH(iteration, &rank->iterations) {
        ARRAY_FREE(&iteration->activities);
    }
    ARRAY_FREE(&rank->iterations);
    ARRAY_FREE(&rank->packets.sample);
    ARRAY_FREE(&rank->steps);
    ARRAY_FREE(&rank->spans);
    ARRAY_FREE(&rank->collectives);
    ARRAY_FREE(&rank->phases);
    ARRAY_FREE(&rank->blocked);
    ARRAY_FREE(&rank->waits);
}
