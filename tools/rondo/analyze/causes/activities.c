/* Gives each moment of a rank's own time to one operator, kernel or gap, and keeps the longest. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

enum {
    /* A rank's iterations share these, so memory does not grow with the operators that it ran. */
    MOST_OF_A_RANK = 4096,
    MOST_OF_AN_ITERATION = 48,
    LEAST_OF_AN_ITERATION = 4,
    KIND_BITS = 2
};

/* The spans that have begun, with the innermost last. */
NAMED_ARRAY(open_spans, const struct span *);

struct sweep {
    const struct spans *spans;
    const struct intervals *blocked;
    size_t next_span;
    size_t next_work; /* the next span that is no annotation */
    size_t next_blocked;
    struct open_spans work;
    struct open_spans annotations;
    struct hash_table totals;              /* of struct activity, which are 0 between iterations */
    ARRAY(struct activity *) in_iteration; /* those that are not 0 */
};

bool is_same_activity(const struct activity *a, const struct activity *b) {
    return a->hash == b->hash && a->kind == b->kind && strcmp(a->name, b->name) == 0;
}

/* A trace keeps each name once, so its address serves as the key. */
static void add_time(struct sweep *sweep, const char *name, enum activity_kind kind, int64_t time) {
    const uint64_t key = (uint64_t)(uintptr_t)name << KIND_BITS | kind;
    struct activity *total = hash_table_find(&sweep->totals, key, NULL, NULL);
    if (!total) {
        total = NEW(struct activity);
        *total = (struct activity){name, (uint32_t)hash_text(name), kind, 0};
        allocated(hash_table_add(&sweep->totals, key, total) ? total : NULL);
    }
    if (total->time == 0) {
        ARRAY_ADD(&sweep->in_iteration, total);
    }
    total->time = add_times(total->time, time);
}

static const struct span *innermost(struct open_spans *open, int64_t now) {
    while (open->count > 0 && open->items[open->count - 1]->time.end <= now) {
        open->count--;
    }
    return open->count > 0 ? open->items[open->count - 1] : NULL;
}

static void advance(struct sweep *sweep, int64_t now) {
    const struct spans *spans = sweep->spans;
    for (; sweep->next_span < spans->count && spans->items[sweep->next_span].time.start <= now;
         sweep->next_span++) {
        const struct span *span = &spans->items[sweep->next_span];
        if (span->role == ROLE_ANNOTATION) {
            ARRAY_ADD(&sweep->annotations, span);
        } else if (span->role == ROLE_COMPUTATION || span->role == ROLE_COPY) {
            ARRAY_ADD(&sweep->work, span);
        }
    }
    sweep->next_work = max_size(sweep->next_work, sweep->next_span);
    while (sweep->next_work < spans->count &&
           spans->items[sweep->next_work].role == ROLE_ANNOTATION) {
        sweep->next_work++;
    }
    while (sweep->next_blocked < sweep->blocked->count &&
           sweep->blocked->items[sweep->next_blocked].end <= now) {
        sweep->next_blocked++;
    }
}

/* Gives away the time from `now` until something changes, and returns when that is. */
static int64_t give_time(struct sweep *sweep, int64_t now, int64_t iteration_end) {
    const struct spans *spans = sweep->spans;
    advance(sweep, now);
    int64_t until = iteration_end;
    if (sweep->next_blocked < sweep->blocked->count) {
        const struct interval blocked = sweep->blocked->items[sweep->next_blocked];
        if (blocked.start <= now) {
            return min_time(until, blocked.end);
        }
        until = min_time(until, blocked.start);
    }
    if (sweep->next_span < spans->count) {
        until = min_time(until, spans->items[sweep->next_span].time.start);
    }
    const struct span *work = innermost(&sweep->work, now);
    const struct span *holder = work ? work : innermost(&sweep->annotations, now);
    if (holder) {
        until = min_time(until, holder->time.end);
        add_time(sweep, holder->name, work ? ACTIVITY_WORK : ACTIVITY_ANNOTATION,
                 length_of((struct interval){now, until}));
    } else {
        const struct span *next =
            sweep->next_work < spans->count ? &spans->items[sweep->next_work] : NULL;
        add_time(sweep, next && next->time.start < iteration_end ? next->name : "", ACTIVITY_GAP,
                 length_of((struct interval){now, until}));
    }
    return until;
}

static int longest_first(const void *left, const void *right) {
    const struct activity *a = *(struct activity *const *)left;
    const struct activity *b = *(struct activity *const *)right;
    ORDER_BY(b->time, a->time);
    ORDER_BY(a->hash, b->hash);
    ORDER_BY(a->kind, b->kind);
    return 0;
}

static void keep_longest(struct sweep *sweep, struct iteration *iteration, size_t most) {
    ARRAY_SORT(&sweep->in_iteration, longest_first);
    const size_t count = min_size(most, sweep->in_iteration.count);
    if (count > 0) {
        iteration->activities.items = allocated(calloc(count, sizeof(struct activity)));
        iteration->activities.capacity = count;
    }
    FOR_EACH(total, &sweep->in_iteration) {
        if (iteration->activities.count < count) {
            ARRAY_ADD(&iteration->activities, **total);
        } else {
            iteration->activity_limit = max_time(iteration->activity_limit, (*total)->time);
        }
        (*total)->time = 0;
    }
    sweep->in_iteration.count = 0;
}

void find_activities(struct rank *rank, const struct intervals *blocked) {
    const size_t share = MOST_OF_A_RANK / max_size(rank->iterations.count, 1);
    const size_t most = max_size(LEAST_OF_AN_ITERATION, min_size(MOST_OF_AN_ITERATION, share));
    struct sweep sweep = {.spans = &rank->spans, .blocked = blocked};
    FOR_EACH(iteration, &rank->iterations) {
        /* The work before the first step is not kept. */
        for (int64_t now = iteration->time.start;
             now < iteration->time.end && iteration->part != SETUP;) {
            now = give_time(&sweep, now, iteration->time.end);
        }
        keep_longest(&sweep, iteration, most);
    }
    size_t cursor = 0;
    for (struct activity *total; (total = hash_table_next(&sweep.totals, &cursor));) {
        free(total);
    }
    hash_table_free(&sweep.totals);
    ARRAY_FREE(&sweep.in_iteration);
    ARRAY_FREE(&sweep.work);
    ARRAY_FREE(&sweep.annotations);
}
