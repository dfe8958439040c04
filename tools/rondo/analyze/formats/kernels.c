/* Joins kernels to the host calls that launched them. */
#include "rondo/analyze/formats/format.h"

static void add(struct kernels *kernels, struct reading *reading, const struct event *event,
                struct kernel kernel, const struct traits *traits) {
    if (event->time.start == 0 && event->time.end == 0) {
        reading->bad_times++;
        return;
    }
    if (traits) {
        ARRAY_ADD(&kernels->traits, *traits);
        kernel.traits = (uint32_t)kernels->traits.count;
    }
    kernel.time = event->time;
    kernel.name = names_add(&reading->trace->names, event->name);
    kernels->has_work |= !kernel.is_copy;
    ARRAY_ADD(&kernels->kernels, kernel);
}

void kernels_add(struct kernels *kernels, struct reading *reading, const struct event *event,
                 enum field correlation, const struct traits *traits) {
    add(kernels, reading, event,
        (struct kernel){.correlation = record_count(event->record, correlation)}, traits);
}

struct traits traits_of_copy(int64_t bytes) {
    struct traits traits = traits_of_name("");
    traits.kind = KIND_PEER_COPY;
    traits.bytes = bytes;
    return traits;
}

void kernels_add_copy(struct kernels *kernels, struct reading *reading, const struct event *event,
                      enum field correlation) {
    const bool is_local =
        !is_peer_copy(event->name) && !matches_pattern(reading->patterns, event->name);
    const struct kernel kernel = {.correlation = record_count(event->record, correlation),
                                  .is_copy = is_local};
    const struct traits traits = traits_of_copy(record_count(event->record, FIELD_BYTES));
    add(kernels, reading, event, kernel, is_local ? NULL : &traits);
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

/* Of two that cover the same time, the one that names its group tells more. */
static int most_telling_first(const void *left, const void *right) {
    const struct call *a = left;
    const struct call *b = right;
    if (a->span.thread == b->span.thread && a->span.time.start == b->span.time.start &&
        a->span.time.end == b->span.time.end) {
        ORDER_BY(b->traits.group, a->traits.group);
    }
    return outermost_first(a, b);
}

static void keep_outermost(struct calls *calls) {
    ARRAY_SORT(calls, most_telling_first);
    size_t kept = 0;
    FOR_EACH(call, calls) {
        struct thread_span *last = kept > 0 ? &calls->items[kept - 1].span : NULL;
        if (last && last->thread == call->span.thread && call->span.time.start < last->time.end) {
            last->time = hull(last->time, call->span.time);
        } else {
            calls->items[kept++] = *call;
        }
    }
    calls->count = kept;
}

static int launch_against_call(const void *left, const void *right) {
    const struct launch *launch = left;
    const struct thread_span *call = right;
    ORDER_BY(launch->thread, call->thread);
    return launch->time < call->time.start ? -1 : launch->time >= call->time.end;
}

static struct call *call_around(const struct calls *calls, const struct launch *launch) {
    return launch ? ARRAY_SEARCH(calls, launch, launch_against_call) : NULL;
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

static void place(struct kernels *kernels, struct rank *rank, const struct kernel *kernel,
                  const char *name, const struct meaning *meaning) {
    const struct launch *launch = launches_find(&kernels->launches, kernel->correlation);
    const int64_t launch_time = launch ? launch->time : NO_LAUNCH;
    const struct call *call = call_around(&kernels->calls, launch);
    struct call *claim = call_around(&kernels->claims, launch);
    struct span span = {.time = kernel->time, .name = name, .role = ROLE_DEVICE_COMMUNICATION};
    if (claim) {
        claim->has_launched = true;
    }
    if (kernel->traits || (meaning->is_communication && !kernel->is_copy)) {
        const struct traits traits = best_traits(kernels, kernel, call, meaning);
        rank_add_span(rank, span, launch_time, &traits);
        return;
    }
    /* Symmetric memory maps the peers' buffers, so copies to them may look local. */
    const bool is_to_peer = kernel->is_copy && call && starts_with(call->span.name, "symm_mem::") &&
                            strstr(name, "DtoD");
    const bool is_claimed = claim && (!kernel->is_copy || kernels->claims_copies);
    if (!is_claimed && !is_to_peer) {
        span.role = kernel->is_copy ? ROLE_COPY : ROLE_COMPUTATION;
    }
    rank_add_span(rank, span, launch_time, NULL);
}

void kernels_place(struct kernels *kernels, struct reading *reading, struct rank *rank) {
    const struct names *names = &reading->trace->names;
    struct meaning *meanings = allocated(calloc(names->texts.count + 1, sizeof *meanings));
    rank->has_kernels = kernels->has_work;
    launches_sort(&kernels->launches);
    keep_outermost(&kernels->calls);
    keep_outermost(&kernels->claims);
    FOR_EACH(kernel, &kernels->kernels) {
        const char *name = names_text(names, kernel->name);
        struct meaning *meaning = &meanings[kernel->name];
        if (!meaning->is_judged) {
            *meaning = judge(reading, name);
        }
        place(kernels, rank, kernel, name, meaning);
    }
    free(meanings);
}

void kernels_free(struct kernels *kernels) {
    ARRAY_FREE(&kernels->kernels);
    ARRAY_FREE(&kernels->traits);
    ARRAY_FREE(&kernels->calls);
    ARRAY_FREE(&kernels->claims);
    ARRAY_FREE(&kernels->launches);
}
