/* With no kernels, the host's operators are the computation. */
#include "rondo/analyze/formats/kineto/kineto.h"

enum {
    SHORTEST_WAIT = 50000,
    /* A thread goes on within this fraction of its wait. A leaf is likelier to have computed. */
    WAKING_FRACTION = 4,
    WAKING_FRACTION_OF_LEAF = 16
};

static bool starts_before(const struct thread_span *a, const struct thread_span *b) {
    return a->thread != b->thread ? a->thread < b->thread : a->time.start < b->time.start;
}

static bool starts_within(const struct thread_span *inner, const struct thread_span *outer) {
    return inner->thread == outer->thread && inner->time.start >= outer->time.start &&
           inner->time.start < outer->time.end;
}

/* The first call that does not start before the span, or NULL. The spans come in order. */
static const struct call *next_call(const struct calls *calls, size_t *cursor,
                                    const struct thread_span *span) {
    while (*cursor < calls->count && starts_before(&calls->items[*cursor].span, span)) {
        ++*cursor;
    }
    return *cursor < calls->count ? &calls->items[*cursor] : NULL;
}

/* Without record_shapes, a span has no arguments, but the record that follows its start has. */
static const struct traits *traits_of(const struct call *collective, const struct calls *calls,
                                      size_t first) {
    for (size_t i = first; i < calls->count && i <= first + 1 && !collective->traits.group; i++) {
        const struct call *record = &calls->items[i];
        if (record->traits.group && record->traits.kind == collective->traits.kind &&
            starts_within(&record->span, &collective->span)) {
            return &record->traits;
        }
    }
    return &collective->traits;
}

static void place_collectives(const struct host_work *work, const struct calls *calls,
                              struct rank *rank) {
    size_t cursor = 0;
    FOR_EACH(collective, &work->collectives) {
        const struct call *call = &collective->call;
        next_call(calls, &cursor, &call->span);
        rank_add_thread_span(rank, &call->span, ROLE_HOST_COMMUNICATION,
                             traits_of(call, calls, cursor));
    }
}

/* Either end of a pair: a collective, or the operator that called it. */
struct pair_end {
    int kind;
    int64_t start;
    struct collective *collective; /* or NULL */
};

static int calls_first_by_kind(const void *left, const void *right) {
    const struct pair_end *a = left;
    const struct pair_end *b = right;
    ORDER_BY(a->kind, b->kind);
    ORDER_BY(a->collective != NULL, b->collective != NULL);
    ORDER_BY(a->start, b->start);
    return 0;
}

/* A span starts when a thread takes up the work. The calls of each kind come in the same order. */
static void find_launches(const struct calls *calls, struct rank *rank) {
    ARRAY(struct pair_end) ends = {0};
    FOR_EACH(call, calls) {
        if (starts_with(call->span.name, "c10d::")) {
            ARRAY_ADD(&ends, (struct pair_end){traits_of_name(call->span.name).kind,
                                               call->span.time.start, NULL});
        }
    }
    FOR_EACH(collective, &rank->collectives) {
        ARRAY_ADD(&ends,
                  (struct pair_end){collective->traits.kind, collective->time.start, collective});
    }
    ARRAY_SORT(&ends, calls_first_by_kind);
    for (size_t first = 0, end = 0; first < ends.count; first = end) {
        size_t call_count = 0;
        for (; end < ends.count && ends.items[end].kind == ends.items[first].kind; end++) {
            call_count += !ends.items[end].collective;
        }
        for (size_t i = first; 2 * call_count == end - first && i < first + call_count; i++) {
            struct collective *collective = ends.items[i + call_count].collective;
            if (collective) {
                collective->launch = min_time(collective->launch, ends.items[i].start);
            }
        }
    }
    ARRAY_FREE(&ends);
}

static bool encloses(const struct thread_span *outer, const struct thread_span *inner) {
    return outer && starts_within(inner, outer) && inner->time.end <= outer->time.end;
}

/* A wait for an asynchronous collective leaves no span. */
struct wait_search {
    struct intervals ends; /* of the collectives, each as an instant; merged */
    struct calls *calls;
};

/*
 * Takes a stretch in which an operator runs no other. It was a wait if it ends soon after a
 * collective does. ATen's operators never wait.
 */
static void look_for_wait(const struct thread_span *span, struct interval part, void *context) {
    struct wait_search *search = context;
    if (length_of(part) < SHORTEST_WAIT || starts_with(span->name, "aten::")) {
        return;
    }
    const size_t later = intervals_search(&search->ends, part.end);
    if (later == 0) {
        return;
    }
    const int64_t end = search->ends.items[later - 1].end;
    const bool is_leaf = length_of(part) == length_of(span->time);
    const int fraction = is_leaf ? WAKING_FRACTION_OF_LEAF : WAKING_FRACTION;
    if (end > part.start && part.end - end <= (end - part.start) / fraction) {
        const struct thread_span wait = {{end - 1, end}, span->thread, "wait"};
        ARRAY_ADD(search->calls, (struct call){.span = wait});
    }
}

/* Adds a call for each. */
static void find_waits(const struct host_work *work, struct calls *calls) {
    struct wait_search search = {.calls = calls};
    FOR_EACH(collective, &work->collectives) {
        const int64_t end = collective->call.span.time.end;
        ARRAY_ADD(&search.ends, (struct interval){end, end});
    }
    intervals_merge(&search.ends);
    for_each_innermost(&work->operators, look_for_wait, &search);
    ARRAY_FREE(&search.ends);
}

/* Only the outermost operators count, since their time covers that of the others. */
static void place_operators(const struct host_work *work, const struct calls *calls,
                            struct rank *rank) {
    const struct thread_span *counted = NULL;
    const struct thread_span *holder = NULL;
    size_t call_cursor = 0;
    size_t collective_cursor = 0;
    FOR_EACH(span, &work->operators) {
        for (; collective_cursor < work->collectives.count; collective_cursor++) {
            const struct host_collective *next = &work->collectives.items[collective_cursor];
            if (starts_before(span, &next->call.span)) {
                break;
            }
            if (next->holds_thread && !encloses(holder, &next->call.span)) {
                holder = &next->call.span;
            }
        }
        if (encloses(counted, span) || encloses(holder, span)) {
            continue;
        }
        const struct call *call = next_call(calls, &call_cursor, span);
        const bool makes_call = call && starts_within(&call->span, span);
        rank_add_thread_span(rank, span, makes_call ? ROLE_ANNOTATION : ROLE_COMPUTATION, NULL);
        counted = makes_call ? counted : span;
    }
}

void kineto_place_host_work(struct host_work *work, struct calls *calls, struct rank *rank) {
    ARRAY_SORT(&work->operators, outermost_first);
    ARRAY_SORT(&work->collectives, outermost_first);
    find_waits(work, calls);
    ARRAY_SORT(calls, outermost_first);
    place_operators(work, calls, rank);
    place_collectives(work, calls, rank);
    find_launches(calls, rank);
    /* What clipping leaves out is no loss. */
    rank->outside_steps = 0;
}
