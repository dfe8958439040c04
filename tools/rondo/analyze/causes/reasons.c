/* Which operators, kernels or gaps took longer on a late rank than on the others. */
#include "rondo/analyze/causes/causes.h"
#include "util/util.h"

enum {
    /* These two keep the cost for each straggler the same in a job of any size. */
    MOST_ITERATIONS = 16,
    MOST_OTHERS = 7,
    MOST_REASONS = 5,
    LEAST_DIVISOR = 20 /* of the time that the rank lost */
};

/* An activity that was too short to be kept counts with the most that it can have taken. */
static int64_t time_in(const struct iteration *iteration, const struct activity *wanted) {
    FOR_EACH(activity, &iteration->activities) {
        if (is_same_activity(activity, wanted)) {
            return activity->time;
        }
    }
    return iteration->activity_limit;
}

/* The others are the ranks at the median and just below it, none of which lost time. */
static int64_t usual_time(const struct job_iteration *job_iteration, const struct iteration *own,
                          const struct activity *activity) {
    struct times times = {0};
    for (size_t i = (job_iteration->count + 1) / 2; i-- > 0 && times.count < MOST_OTHERS;) {
        const struct iteration *other = job_iteration->items[i].iteration;
        if (own->usual_own - other->own > own->loss / LEAST_DIVISOR) {
            break;
        }
        if (other != own) {
            ARRAY_ADD(&times, time_in(other, activity));
        }
    }
    /* Computation that covers the others' waits can put the straggler itself at the median. */
    const struct iteration *next = job_iteration->items[(job_iteration->count + 1) / 2].iteration;
    const int64_t time = times.count > 0 ? times_median(&times) : time_in(next, activity);
    ARRAY_FREE(&times);
    return time;
}

static void add_iteration(struct reasons *reasons, const struct job_iterations *job_iterations,
                          const struct iteration *iteration) {
    FOR_EACH(activity, &iteration->activities) {
        struct reason *found = NULL;
        FOR_EACH(reason, reasons) {
            found = is_same_activity(&reason->activity, activity) ? reason : found;
        }
        const int64_t usual =
            usual_time(&job_iterations->list.items[iteration->job_iteration], iteration, activity);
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

static void explain_straggler(struct straggler *straggler,
                              const struct job_iterations *job_iterations) {
    ARRAY(const struct iteration *) late = {0};
    FOR_EACH(iteration, &straggler->rank->iterations) {
        if (iteration->is_late) {
            ARRAY_ADD(&late, iteration);
        }
    }
    /* A late start in the first step has reasons of its own. */
    const size_t skipped = late.count > 2 && late.items[0]->is_late_once;
    const size_t count = min_size(late.count - skipped, MOST_ITERATIONS);
    /* The parts of a trace with no marks are one step. */
    const int64_t steps = is_marked(straggler->rank->steps.items) ? (int64_t)count : 1;
    for (size_t i = 0; i < count; i++) {
        const struct iteration *iteration =
            late.items[skipped + i * (late.count - skipped) / count];
        add_iteration(&straggler->reasons, job_iterations, iteration);
        straggler->loss = add_times(straggler->loss, iteration->loss / steps);
    }
    if (count > 0) {
        keep_weightiest(&straggler->reasons, steps, straggler->loss);
    }
    ARRAY_FREE(&late);
}

void find_reasons(struct analysis *analysis, const struct job_iterations *job_iterations) {
    FOR_EACH(straggler, &analysis->stragglers) {
        explain_straggler(straggler, job_iterations);
    }
    FOR_EACH(late, &analysis->late_arrivals) {
        add_iteration(&late->reasons, job_iterations, late->iteration);
        keep_weightiest(&late->reasons, 1, late->delay);
    }
}
