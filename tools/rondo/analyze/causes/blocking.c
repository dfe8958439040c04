/*
 * When a rank was ready for each collective, and when it stood still for one. Few traces record the
 * second, so it is mostly inferred: a collective blocks a rank that does nothing else until it
 * ends.
 */
#include "rondo/analyze/causes/causes.h"

enum {
    /* Rondo records a long wait in slices, with gaps of at most a slice divided by this. */
    SLICE_DIVISOR = 50,
    LEAST_BUCKET_BYTES = 1024,
    MOST_GAPS_SEARCHED = 32
};

/* A kernel that starts so soon after another was queued behind it. */
#define BACK_TO_BACK (50 * INT64_C(1000))

/* ---- When it was ready ---- */

struct launched {
    int64_t launch;
    int64_t done; /* when all computation that was launched until then had ended */
};

NAMED_ARRAY(launch_order, struct launched);

static int by_launch(const void *left, const void *right) {
    ORDER_BY(((const struct launched *)left)->launch, ((const struct launched *)right)->launch);
    return 0;
}

static struct launch_order order_computation(const struct rank *rank) {
    struct launch_order order = {0};
    FOR_EACH(span, &rank->spans) {
        if (span->role == ROLE_COMPUTATION && span->launch != NO_LAUNCH) {
            ARRAY_ADD(&order, (struct launched){span->launch, span->time.end});
        }
    }
    ARRAY_SORT(&order, by_launch);
    for (size_t i = 1; i < order.count; i++) {
        order.items[i].done = max_time(order.items[i].done, order.items[i - 1].done);
    }
    return order;
}

/* A device is ready for a collective once it has run what was launched before it. */
static int64_t ready_on_device(const struct launch_order *order,
                               const struct collective *collective) {
    size_t earlier = 0;
    for (size_t limit = order->count; earlier < limit;) {
        const size_t middle = earlier + (limit - earlier) / 2;
        if (order->items[middle].launch < collective->launch) {
            earlier = middle + 1;
        } else {
            limit = middle;
        }
    }
    return earlier > 0 ? max_time(order->items[earlier - 1].done, collective->launch)
                       : collective->time.start;
}

static int by_issue(const void *left, const void *right) {
    const struct collective *a = left;
    const struct collective *b = right;
    ORDER_BY(issue_of(a), issue_of(b));
    ORDER_BY(a->time.start, b->time.start);
    ORDER_BY(a->time.end, b->time.end);
    return 0;
}

void find_issues(struct rank *rank) {
    struct launch_order order = {0};
    bool has_order = false;
    const struct collective *previous = NULL;
    FOR_EACH(collective, &rank->collectives) {
        const int64_t start = collective->time.start;
        int64_t ready = collective->launch == NO_LAUNCH ? start : collective->launch;
        if (collective->is_on_device) {
            const bool was_queued =
                previous && previous->time.end <= start &&
                queue_key(&previous->traits) == queue_key(&collective->traits) &&
                start < add_times(previous->time.end, BACK_TO_BACK);
            if (was_queued && !has_order) {
                order = order_computation(rank);
                has_order = true;
            }
            ready = was_queued ? ready_on_device(&order, collective) : start;
        }
        collective->queued = length_of((struct interval){ready, start});
        previous = collective;
    }
    ARRAY_FREE(&order);
    ARRAY_SORT(&rank->collectives, by_issue);
}

size_t first_issued_from(const struct rank *rank, int64_t time) {
    size_t first = 0;
    for (size_t limit = rank->collectives.count; first < limit;) {
        const size_t middle = first + (limit - first) / 2;
        if (issue_of(&rank->collectives.items[middle]) < time) {
            first = middle + 1;
        } else {
            limit = middle;
        }
    }
    return first;
}

/* ---- When it blocked the rank ---- */

/* The times in which the rank neither computed, nor issued a collective, nor changed its step. */
static struct intervals find_gaps(const struct rank *rank, const struct intervals *computation) {
    struct intervals active = {0};
    FOR_EACH(iteration, &rank->iterations) {
        ARRAY_ADD(&active, (struct interval){iteration->step_start, iteration->step_start});
        ARRAY_ADD(&active, (struct interval){iteration->time.end, iteration->time.end});
    }
    intervals_merge(&active);
    struct intervals issues = {0};
    FOR_EACH(collective, &rank->collectives) {
        ARRAY_ADD(&issues, (struct interval){issue_of(collective), issue_of(collective)});
    }
    intervals_unite(&active, &issues);
    intervals_unite(&active, computation);
    ARRAY_FREE(&issues);
    for (size_t i = 0; i + 1 < active.count; i++) {
        active.items[i] = (struct interval){active.items[i].end, active.items[i + 1].start};
    }
    active.count -= active.count > 0;
    return active;
}

static void join_slices(struct intervals *waits) {
    intervals_merge(waits);
    size_t kept = 0;
    int64_t reach = INT64_MIN;
    FOR_EACH(slice, waits) {
        const int64_t next_reach = add_times(slice->end, length_of(*slice) / SLICE_DIVISOR);
        if (slice->start <= reach) {
            waits->items[kept - 1].end = slice->end;
        } else {
            waits->items[kept++] = *slice;
        }
        reach = next_reach;
    }
    waits->count = kept;
}

/*
 * The gap that the collective's end closed, cut to its lifetime; or an empty interval. The thread
 * that records the end may run after the one that it woke, so the gap may close a little earlier.
 */
static struct interval find_closed_gap(const struct intervals *gaps,
                                       const struct collective *collective, int64_t *gap_end,
                                       size_t *cursor) {
    const struct interval life = {issue_of(collective), collective->time.end};
    struct interval best = {0, 0};
    size_t i = intervals_seek(gaps, life.end - 1, cursor);
    i += i < gaps->count;
    for (int searched = 0; i-- > 0 && searched < MOST_GAPS_SEARCHED; searched++) {
        const struct interval part = intersection(gaps->items[i], life);
        const int64_t overrun = length_of((struct interval){part.end, life.end});
        if (overrun > length_of(life) / PROMPT_DIVISOR) {
            break;
        }
        if (length_of(part) > length_of(best) && overrun <= length_of(part) / PROMPT_DIVISOR) {
            best = part;
            *gap_end = gaps->items[i].end;
        }
    }
    return best;
}

/* A range that the user marked can cover a wait. It then ends promptly after the collective. */
static struct interval find_covered_wait(const struct intervals *computation,
                                         const struct collective *collective) {
    const struct interval life = {issue_of(collective), collective->time.end};
    const size_t i = intervals_search(computation, life.end);
    const bool is_covered =
        i < computation->count && computation->items[i].start <= life.start &&
        computation->items[i].end - life.end <= length_of(life) / PROMPT_DIVISOR;
    return is_covered ? life : (struct interval){0, 0};
}

static void set_blocked(struct collective *collective, struct interval time) {
    collective->is_awaited = true;
    collective->blocked = length_of(time);
    collective->overrun = length_of((struct interval){time.end, collective->time.end});
}

/* Whether the rank issued nothing from this time on, until its latest collective had ended. */
static bool is_draining(const struct rank *rank, int64_t time) {
    const struct collective *all = rank->collectives.items;
    const size_t next = first_issued_from(rank, time);
    return next == 0 || next == rank->collectives.count ||
           issue_of(&all[next]) >= all[next - 1].time.end;
}

/* Buckets of gradients are of one kind. A loss that is reduced after them is far smaller. */
static bool are_one_batch(const struct collective *collective, const struct collective *next) {
    const struct traits *a = &collective->traits;
    const struct traits *b = &next->traits;
    return a->kind == b->kind && a->group == b->group &&
           b->bytes >= min_time(a->bytes, LEAST_BUCKET_BYTES);
}

/*
 * Rondo sees no computation on a GPU, only PyTorch's backward passes. Their all-reduces run beside
 * it, and a rank that is behind is late for each. The first and the last tell how far behind it is.
 */
static bool is_inner_bucket(const struct rank *rank, const struct collective *collective,
                            const struct intervals *backward_passes) {
    const size_t index = (size_t)(collective - rank->collectives.items);
    const size_t pass = intervals_search(backward_passes, collective->launch);
    if (collective->traits.kind != KIND_ALL_REDUCE || index == 0 ||
        index + 1 == rank->collectives.count || pass == backward_passes->count) {
        return false;
    }
    return collective[-1].launch >= backward_passes->items[pass].start &&
           collective[1].launch < backward_passes->items[pass].end &&
           are_one_batch(collective - 1, collective) && are_one_batch(collective, collective + 1);
}

static struct intervals find_unseen_passes(const struct rank *rank) {
    struct intervals passes = {0};
    FOR_EACH(span, &rank->spans) {
        if (span->role == ROLE_ANNOTATION && rank->has_waits && rank->all.computation == 0) {
            ARRAY_ADD(&passes, span->time);
        }
    }
    intervals_merge(&passes);
    return passes;
}

/* Whether the rank stood still for a collective that ended in a gap. `next` may be NULL. */
static bool seems_awaited(const struct rank *rank, const struct collective *collective,
                          const struct collective *next, struct interval gap, int64_t gap_end) {
    if (collective->is_on_device) {
        return true;
    }
    const struct iteration *iteration = rank_find_iteration(rank, issue_of(collective));
    const bool is_last = !next || !iteration || issue_of(next) >= iteration->time.end;
    const bool is_in_step = iteration && iteration->parts == 1 && iteration->part != SETUP;
    if (rank->has_waits && is_transfer(collective->traits.kind)) {
        return false;
    }
    /* PyTorch waits for a batch of collectives on a future, which Rondo does not see. */
    if (rank->has_waits && is_in_step) {
        return is_last || (next->is_awaited && !are_one_batch(collective, next));
    }
    /* One that has others after it may have ended during work that the trace does not show. */
    const bool is_prompt =
        length_of((struct interval){gap.end, gap_end}) <= length_of(gap) / PROMPT_DIVISOR;
    if (is_last || issue_of(next) >= gap.end || is_prompt) {
        return true;
    }
    return is_transfer(collective->traits.kind) ? collective->traits.kind == KIND_RECV
                                                : is_draining(rank, gap.end);
}

static struct interval blocked_time(const struct collective *collective) {
    const int64_t end = collective->time.end - collective->overrun;
    return (struct interval){end - collective->blocked, end};
}

static int by_end_of_blocking(const void *left, const void *right) {
    const struct collective *a = *(struct collective *const *)left;
    const struct collective *b = *(struct collective *const *)right;
    ORDER_BY(blocked_time(a).end, blocked_time(b).end);
    ORDER_BY(a, b);
    return 0;
}

/* While a rank waits for several collectives, the time goes to the one that ends next. */
static struct intervals share_blocked_time(struct rank *rank) {
    ARRAY(struct collective *) awaited = {0};
    FOR_EACH(collective, &rank->collectives) {
        if (collective->blocked > 0) {
            ARRAY_ADD(&awaited, collective);
        }
    }
    ARRAY_SORT(&awaited, by_end_of_blocking);
    struct intervals blocked = {0};
    int64_t shared_until = INT64_MIN;
    FOR_EACH(collective, &awaited) {
        struct interval time = blocked_time(*collective);
        time.start = max_time(time.start, shared_until);
        shared_until = time.end;
        (*collective)->blocked = length_of(time);
        ARRAY_ADD(&blocked, time);
    }
    ARRAY_FREE(&awaited);
    intervals_merge(&blocked);
    return blocked;
}

struct intervals find_blocking(struct rank *rank, const struct intervals *computation) {
    struct intervals gaps = find_gaps(rank, computation);
    join_slices(&rank->blocked);
    int64_t gap_end = 0;
    size_t cursor = 0;
    FOR_EACH(collective, &rank->collectives) {
        const struct interval wait = find_closed_gap(&rank->blocked, collective, &gap_end, &cursor);
        if (length_of(wait) > 0 && !collective->is_on_device) {
            set_blocked(collective, wait);
        }
    }
    struct intervals passes = find_unseen_passes(rank);
    FOR_EACH(collective, &rank->collectives) {
        const struct collective *end = rank->collectives.items + rank->collectives.count;
        const struct collective *next = collective + 1 < end ? collective + 1 : NULL;
        if (collective->is_on_device && is_inner_bucket(rank, collective, &passes)) {
            continue;
        }
        struct interval gap = find_closed_gap(&gaps, collective, &gap_end, &cursor);
        if (length_of(gap) == 0 && rank->has_waits && !collective->is_on_device) {
            gap = find_covered_wait(computation, collective);
            gap_end = gap.end;
        }
        if (!collective->is_awaited && length_of(gap) > 0 &&
            seems_awaited(rank, collective, next, gap, gap_end)) {
            set_blocked(collective, gap);
        }
        /* A message that had come already blocked nothing, but it was needed all the same. */
        collective->is_awaited |= collective->traits.kind == KIND_RECV;
    }
    ARRAY_FREE(&gaps);
    ARRAY_FREE(&passes);
    return share_blocked_time(rank);
}
