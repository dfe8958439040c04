/* Which operators, kernels or gaps took longer on a late rank than on its peers. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

enum {
    /* These two keep the cost for each straggler the same in a job of any size. */
    MOST_PERIODS = 16,
    MOST_PEERS = 7,
    MOST_REASONS = 5,
    LEAST_DIVISOR = 20 /* of the time that the rank lost */
};

/* An activity that was too short to be kept counts with the most that it can have taken. */
static int64_t time_in(const struct period *period, const struct activity *wanted) {
    FOR_EACH(activity, &period->activities) {
        if (is_same_activity(activity, wanted)) {
            return activity->time;
        }
    }
    return period->activity_limit;
}

/* The peers are the ranks at the median and just below it, none of which lost time. */
static int64_t usual_time(const struct column *column, const struct period *own,
                          const struct activity *activity) {
    struct times times = {0};
    for (size_t i = (column->count + 1) / 2; i-- > 0 && times.count < MOST_PEERS;) {
        const struct period *peer = column->items[i].period;
        if (own->usual_own - peer->own > own->loss / LEAST_DIVISOR) {
            break;
        }
        if (peer != own) {
            ARRAY_ADD(&times, time_in(peer, activity));
        }
    }
    /* Computation that covers the others' waits can put the straggler itself at the median. */
    const struct period *next = column->items[(column->count + 1) / 2].period;
    const int64_t time = times.count > 0 ? times_median(&times) : time_in(next, activity);
    ARRAY_FREE(&times);
    return time;
}

static void add_period(struct reasons *reasons, const struct columns *columns,
                       const struct period *period) {
    FOR_EACH(activity, &period->activities) {
        struct reason *found = NULL;
        FOR_EACH(reason, reasons) {
            found = is_same_activity(&reason->activity, activity) ? reason : found;
        }
        const int64_t usual = usual_time(&columns->columns.items[period->column], period, activity);
        if (found) {
            found->activity.time = add_times(found->activity.time, activity->time);
            found->usual_time = add_times(found->usual_time, usual);
        } else {
            ARRAY_ADD(reasons, (struct reason){*activity, usual});
        }
    }
}

static int64_t loss_of(const struct reason *reason) {
    return reason->activity.time - reason->usual_time;
}

static int weightiest_first(const void *left, const void *right) {
    const struct reason *a = left;
    const struct reason *b = right;
    ORDER_BY(loss_of(b), loss_of(a));
    return strcmp(a->activity.name, b->activity.name);
}

/* Turns sums over the steps into means, and keeps what explains a fair part of the loss. */
static void keep_weightiest(struct reasons *reasons, int64_t steps, int64_t loss) {
    ARRAY_SORT(reasons, weightiest_first);
    struct reasons kept = {0};
    FOR_EACH(reason, reasons) {
        reason->activity.time /= steps;
        reason->usual_time /= steps;
        if (kept.count < MOST_REASONS && loss_of(reason) > loss / LEAST_DIVISOR) {
            ARRAY_ADD(&kept, *reason);
        }
    }
    ARRAY_FREE(reasons);
    *reasons = kept;
}

static void explain_straggler(struct straggler *straggler, const struct columns *columns) {
    ARRAY(const struct period *) late = {0};
    FOR_EACH(period, &straggler->rank->periods) {
        if (period->is_late) {
            ARRAY_ADD(&late, period);
        }
    }
    /* A late start in the first step has reasons of its own. */
    const size_t skipped = late.count > 2 && late.items[0]->is_late_once;
    const size_t count = min_size(late.count - skipped, MOST_PERIODS);
    /* The parts of a trace with no marks are one step. */
    const int64_t steps = is_marked(straggler->rank->steps.items) ? (int64_t)count : 1;
    for (size_t i = 0; i < count; i++) {
        const struct period *period = late.items[skipped + i * (late.count - skipped) / count];
        add_period(&straggler->reasons, columns, period);
        straggler->loss = add_times(straggler->loss, period->loss / steps);
    }
    if (count > 0) {
        keep_weightiest(&straggler->reasons, steps, straggler->loss);
    }
    ARRAY_FREE(&late);
}

void find_reasons(struct analysis *analysis, const struct columns *columns) {
    FOR_EACH(straggler, &analysis->stragglers) {
        explain_straggler(straggler, columns);
    }
    FOR_EACH(late, &analysis->late_arrivals) {
        add_period(&late->reasons, columns, late->period);
        keep_weightiest(&late->reasons, 1, late->delay);
    }
}
