/* Joins kernels to the host calls that launched them. */
#include "rondo/analyze/formats/format.h"

void kernels_add(struct kernels *kernels, struct reading *reading, const struct event *event,
                 enum field correlation, const struct traits *traits) {
    if (event->time.start == 0 && event->time.end == 0) {
        reading->bad_times++;
        return;
    }
    if (traits) {
        ARRAY_ADD(&kernels->traits, *traits);
    }
    const struct kernel kernel = {.time = event->time,
                                  .correlation = record_count(event->record, correlation),
                                  .name = names_add(&reading->trace->names, event->name),
                                  .traits = traits ? (uint32_t)kernels->traits.count : 0};
    ARRAY_ADD(&kernels->kernels, kernel);
}

void launches_add(struct launches *launches, const struct event *event, enum field correlation) {
    const struct launch launch = {record_count(event->record, correlation), event->time.start,
                                  event_thread(event)};
    if (launch.correlation != UNKNOWN) {
        ARRAY_ADD(launches, launch);
    }
}

static int by_correlation(const void *left, const void *right) {
    ORDER_BY(((const struct launch *)left)->correlation,
             ((const struct launch *)right)->correlation);
    return 0;
}

void launches_sort(struct launches *launches) {
    ARRAY_SORT(launches, by_correlation);
    /* A driver call may repeat the id of the runtime call around it. */
    size_t kept = 0;
    FOR_EACH(launch, launches) {
        struct launch *last = kept > 0 ? &launches->items[kept - 1] : NULL;
        if (!last || last->correlation != launch->correlation) {
            launches->items[kept++] = *launch;
        } else if (launch->time < last->time) {
            *last = *launch;
        }
    }
    launches->count = kept;
}

const struct launch *launches_find(const struct launches *launches, int64_t correlation) {
    return ARRAY_SEARCH(launches, &(struct launch){.correlation = correlation}, by_correlation);
}

static int outermost_first(const void *left, const void *right) {
    const struct call *a = left;
    const struct call *b = right;
    ORDER_BY(a->thread, b->thread);
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(b->time.end, a->time.end);
    ORDER_BY(b->traits.group, a->traits.group);
    return strcmp(a->name, b->name);
}

static void keep_outermost_calls(struct kernels *kernels) {
    ARRAY_SORT(&kernels->calls, outermost_first);
    size_t kept = 0;
    FOR_EACH(call, &kernels->calls) {
        struct call *last = kept > 0 ? &kernels->calls.items[kept - 1] : NULL;
        if (last && last->thread == call->thread && call->time.start < last->time.end) {
            last->time = hull(last->time, call->time);
        } else {
            kernels->calls.items[kept++] = *call;
        }
    }
    kernels->calls.count = kept;
}

static int launch_against_call(const void *left, const void *right) {
    const struct launch *launch = left;
    const struct call *call = right;
    ORDER_BY(launch->thread, call->thread);
    return launch->time < call->time.start ? -1 : launch->time >= call->time.end;
}

/* Names are long and few, so each is judged once. */
struct meaning {
    bool is_judged;
    bool is_communication;
    struct traits traits;
};

static struct meaning judge(const struct reading *reading, const char *name) {
    struct meaning meaning = {.is_judged = true,
                              .is_communication = is_communication_kernel(name) ||
                                                  matches_pattern(reading->patterns, name),
                              .traits = traits_of_name(name)};
    /* An operation of Rondo's may be several kernels, with waits of the stream between them. */
    meaning.traits.is_unmatched = starts_with(name, "ncclDevKernel_Rondo_");
    return meaning;
}

/* NCCL names a kernel after one of the operations that it can do, so the name counts least. */
static struct traits best_traits(const struct kernels *kernels, const struct kernel *kernel,
                                 const struct call *call, const struct meaning *meaning) {
    struct traits traits = meaning->traits;
    if (kernel->traits) {
        traits = kernels->traits.items[kernel->traits - 1];
    } else if (call && call->traits.kind != KIND_OTHER) {
        traits = call->traits;
    }
    traits.is_unmatched = meaning->traits.is_unmatched;
    return traits;
}

void kernels_place(struct kernels *kernels, struct reading *reading, struct rank *rank) {
    const struct names *names = &reading->trace->names;
    struct meaning *meanings = allocated(calloc(names->texts.count + 1, sizeof *meanings));
    rank->has_kernels = kernels->kernels.count > 0;
    launches_sort(&kernels->launches);
    keep_outermost_calls(kernels);
    FOR_EACH(kernel, &kernels->kernels) {
        struct span span = {.time = kernel->time, .name = names_text(names, kernel->name)};
        struct meaning *meaning = &meanings[kernel->name];
        if (!meaning->is_judged) {
            *meaning = judge(reading, span.name);
        }
        const struct launch *launch = launches_find(&kernels->launches, kernel->correlation);
        const struct call *call =
            launch ? ARRAY_SEARCH(&kernels->calls, launch, launch_against_call) : NULL;
        if (meaning->is_communication || (call && kernels->calls_claim_kernels)) {
            span.role = ROLE_DEVICE_COMMUNICATION;
        }
        const struct traits traits = best_traits(kernels, kernel, call, meaning);
        rank_add_span(rank, span, launch ? launch->time : NO_LAUNCH,
                      meaning->is_communication ? &traits : NULL);
    }
    free(meanings);
}

void kernels_free(struct kernels *kernels) {
    ARRAY_FREE(&kernels->kernels);
    ARRAY_FREE(&kernels->traits);
    ARRAY_FREE(&kernels->calls);
    ARRAY_FREE(&kernels->launches);
}
