/* Names the ranks that lose time again and again, and apart from them the single late arrivals. */
#include "rondo/analyze/causes/causes.h"

#include <math.h>

enum {
    MEDIAN_MULTIPLE = 3, /* a rank stands out if it loses this multiple of what others do */
    /* One late arrival counts from half a step, if it is also a twentieth of all, or ten steps. */
    ONCE_STEP_DIVISOR = 2,
    ONCE_STEP_MULTIPLE = 10,
    /* In fewer steps than this, chance can make a rank early by a tenth, so it takes a quarter. */
    FEW_STEPS = 5,
    FEW_STEPS_DIVISOR = 4,
    LAGGARD_MULTIPLE = 10, /* a smaller loss must stand out by this much to be mentioned */
    LEAST_LONG_DELAYS = 3  /* so many such arrivals are no longer single */
};

/* Of naming some rank of a component whose ranks are all alike. */
#define MOST_CHANCE 0.02

/* Over the iterations of a rank that are compared, but for its setup. */
struct summary {
    struct rank *rank;
    int component;
    int64_t count;
    int64_t typical_length;
    int64_t length;
    int64_t worst;     /* of one iteration */
    int64_t recurring; /* what it lost in the others */
    int64_t second_worst;
    int64_t long_delays; /* how many were over half a step, and their sum */
    int64_t long_delay_time;
    int64_t surplus;   /* of own time in those others, which may be negative */
    int64_t usual_own; /* in those others */
};

NAMED_ARRAY(summaries, struct summary);

static struct summary summarise(struct rank *rank, int component) {
    struct summary summary = {.rank = rank, .component = component};
    struct times lengths = {0};
    const struct iteration *worst = NULL;
    FOR_EACH(iteration, &rank->iterations) {
        if (is_compared(iteration)) {
            ARRAY_ADD(&lengths, length_of(iteration->time));
            summary.length = add_times(summary.length, length_of(iteration->time));
            worst = !worst || iteration->loss > worst->loss ? iteration : worst;
        }
    }
    FOR_EACH(iteration, &rank->iterations) {
        if (is_compared(iteration) && iteration != worst) {
            summary.recurring = add_times(summary.recurring, iteration->loss);
            summary.second_worst = max_time(summary.second_worst, iteration->loss);
            summary.surplus = add_times(summary.surplus, iteration->own - iteration->usual_own);
            summary.usual_own = add_times(summary.usual_own, iteration->usual_own);
        }
    }
    if (worst) {
        summary.count = (int64_t)lengths.count;
        summary.typical_length = times_lower_median(&lengths);
        summary.worst = worst->loss;
    }
    FOR_EACH(iteration, &rank->iterations) {
        if (is_compared(iteration) &&
            iteration->loss > summary.typical_length / ONCE_STEP_DIVISOR) {
            summary.long_delays++;
            summary.long_delay_time = add_times(summary.long_delay_time, iteration->loss);
        }
    }
    ARRAY_FREE(&lengths);
    return summary;
}

/* The median of the other ranks, for a rank that is above it. */
static int64_t median_of_others(struct times *times) {
    times_sort(times);
    const int64_t median = times->items[times->count < 2 ? 0 : (times->count - 2) / 2];
    ARRAY_FREE(times);
    return median;
}

/* What the ranks of a component lose by chance. */
struct noise {
    int64_t recurring;
    int64_t worst;
    int64_t surplus;
};

static struct noise noise_of(const struct summaries *component) {
    struct times recurring = {0};
    struct times worst = {0};
    struct times surplus = {0};
    FOR_EACH(summary, component) {
        ARRAY_ADD(&recurring, summary->recurring);
        ARRAY_ADD(&worst, summary->worst);
        ARRAY_ADD(&surplus, summary->surplus);
    }
    return (struct noise){median_of_others(&recurring), median_of_others(&worst),
                          median_of_others(&surplus)};
}

static bool loses_much(const struct summary *summary, const struct noise *noise) {
    const double least = (double)summary->typical_length / STEP_DIVISOR;
    const struct rank *rank = summary->rank;
    /* A rank that is late in the only step is late in every step. */
    if (summary->count == 1) {
        return rank->steps.count == 1 && (double)summary->worst > least;
    }
    /* Stages begin their iterations at different points of their work, so a loss may cancel. */
    if (rank->is_in_pipeline &&
        add_times(summary->surplus, -noise->surplus) < summary->recurring / 2) {
        return false;
    }
    return (double)summary->recurring > least * (double)(summary->count - 1) &&
           (double)summary->recurring > MEDIAN_MULTIPLE * (double)noise->recurring;
}

/* As for collecting garbage. */
static bool has_long_pauses(const struct summary *summary) {
    return summary->long_delays >= LEAST_LONG_DELAYS &&
           summary->long_delay_time - summary->worst > summary->length / NOTABLE_DIVISOR;
}

static void add_losses(struct times *losses, const struct summary *summary, int64_t above) {
    FOR_EACH(iteration, &summary->rank->iterations) {
        if (is_compared(iteration) && iteration->loss > above) {
            ARRAY_ADD(losses, iteration->loss);
        }
    }
}

/* The list is sorted. */
static double count_from(const struct times *times, int64_t least) {
    size_t below = 0;
    for (size_t limit = times->count; below < limit;) {
        const size_t middle = below + (limit - below) / 2;
        if (times->items[middle] < least) {
            below = middle + 1;
        } else {
            limit = middle;
        }
    }
    return (double)(times->count - below);
}

/*
 * Delays that strike all ranks alike strike some rank most often. This bounds the chance of being
 * struck so often, at the rate at which the other ranks of the pool have delays half as long.
 */
static double chance_of(const struct summary *summary, const struct times *pool, bool is_in_pool) {
    struct times own = {0};
    add_losses(&own, summary, summary->typical_length / STEP_DIVISOR);
    const int64_t least = own.count > 0 ? times_lower_median(&own) / 2 : 0;
    own.count = 0;
    add_losses(&own, summary, least - 1);
    const double hits = (double)own.count;
    const double steps = (double)summary->count;
    ARRAY_FREE(&own);
    const double rate = (count_from(pool, least) - (is_in_pool ? hits : 0)) /
                        fmax((double)pool->count - (is_in_pool ? steps : 0), 1);
    const double log_of_ways = lgamma(steps + 1) - lgamma(hits + 1) - lgamma(steps - hits + 1);
    return rate > 0 ? exp(log_of_ways + hits * log(rate)) : 0;
}

static bool is_at_start(const struct rank *rank, const struct iteration *iteration) {
    const struct iteration *first = rank->iterations.items;
    return iteration == first || (iteration == first + 1 && first->part == SETUP);
}

/* What the rank lost in the iteration, beyond what it loses as a straggler. */
static int64_t lost_once(const struct summary *summary, const struct iteration *iteration) {
    if (!summary->rank->is_straggler) {
        return add_times(iteration->late_start, iteration->loss);
    }
    /* Its loss varies, so up to twice the usual is no event of its own. */
    const int64_t late_start =
        iteration->late_start / 2 > summary->second_worst ? iteration->late_start : 0;
    if (summary->count == 1 || !is_at_start(summary->rank, iteration)) {
        return late_start;
    }
    const double share_of_work = (double)iteration->usual_own / fmax((double)summary->usual_own, 1);
    const int64_t expected =
        max_time(summary->second_worst, time_of(share_of_work * (double)summary->recurring));
    return add_times(late_start, iteration->loss / 2 > expected ? iteration->loss - expected : 0);
}

static void add_late_arrivals(struct analysis *analysis, const struct summary *summary,
                              const struct noise *noise) {
    const double typical = (double)summary->typical_length;
    FOR_EACH(iteration, &summary->rank->iterations) {
        const int64_t delay = lost_once(summary, iteration);
        const double lost = (double)delay;
        if (lost > typical / ONCE_STEP_DIVISOR && lost > MEDIAN_MULTIPLE * (double)noise->worst &&
            (lost > (double)summary->length / NOTABLE_DIVISOR ||
             lost > ONCE_STEP_MULTIPLE * typical)) {
            iteration->is_late_once = true;
            ARRAY_ADD(&analysis->late_arrivals,
                      (struct late_arrival){.rank = summary->rank,
                                            .iteration = iteration,
                                            .delay = delay,
                                            .is_at_start = is_at_start(summary->rank, iteration)});
        }
    }
}

static void add_straggler(struct analysis *analysis, const struct summary *summary) {
    summary->rank->is_straggler = true;
    FOR_EACH(iteration, &summary->rank->iterations) {
        iteration->is_late =
            is_compared(iteration) && iteration->loss > summary->typical_length / STEP_DIVISOR;
    }
    ARRAY_ADD(&analysis->stragglers, (struct straggler){.rank = summary->rank});
}

/* Where most ranks are slow, the median is one of them, and only a rank that is not stands out. */
static bool is_early(const struct summary *summary) {
    const struct rank *rank = summary->rank;
    const int divisor = summary->count < FEW_STEPS ? FEW_STEPS_DIVISOR : STEP_DIVISOR;
    const double least = (double)summary->typical_length * (double)(summary->count - 1) / divisor;
    return !rank->is_in_pipeline && summary->count > 1 && -(double)summary->surplus > least &&
           (double)rank->waiting > least;
}

/* A small loss is told from chance only by coming in nearly every step. */
static bool is_laggard(const struct summary *summary, const struct noise *noise) {
    struct times losses = {0};
    add_losses(&losses, summary, summary->typical_length / NOTABLE_DIVISOR);
    const int64_t steps = (int64_t)losses.count;
    ARRAY_FREE(&losses);
    return steps >= FEW_STEPS && summary->count - steps <= summary->count / STEP_DIVISOR &&
           summary->recurring / LAGGARD_MULTIPLE > noise->recurring;
}

static void judge_component(struct analysis *analysis, const struct summaries *component) {
    const struct noise noise = noise_of(component);
    struct times pool = {0};
    FOR_EACH(summary, component) {
        if (!loses_much(summary, &noise)) {
            add_losses(&pool, summary, -1);
        }
    }
    times_sort(&pool);
    FOR_EACH(summary, component) {
        const bool is_slow = loses_much(summary, &noise);
        if ((is_slow || has_long_pauses(summary)) &&
            chance_of(summary, &pool, !is_slow) * (double)component->count < MOST_CHANCE) {
            add_straggler(analysis, summary);
        }
        add_late_arrivals(analysis, summary, &noise);
        summary->rank->is_early = is_early(summary);
        if (is_laggard(summary, &noise) && !analysis->laggard) {
            analysis->laggard = summary->rank;
        }
    }
    ARRAY_FREE(&pool);
}

static int by_component_and_rank(const void *left, const void *right) {
    const struct summary *a = left;
    const struct summary *b = right;
    ORDER_BY(a->component, b->component);
    ORDER_BY(a->rank, b->rank);
    return 0;
}

static int by_host(const void *left, const void *right) {
    return strcmp((*(const struct rank *const *)left)->host,
                  (*(const struct rank *const *)right)->host);
}

static void find_slow_hosts(struct analysis *analysis) {
    ARRAY(const struct rank *) ranks = {0};
    FOR_EACH(rank, &analysis->ranks) {
        if (rank->host) {
            ARRAY_ADD(&ranks, rank);
        }
    }
    ARRAY_SORT(&ranks, by_host);
    for (size_t first = 0, end = 0; first < ranks.count; first = end) {
        bool are_all_slow = true;
        for (; end < ranks.count && by_host(&ranks.items[first], &ranks.items[end]) == 0; end++) {
            are_all_slow &= ranks.items[end]->is_straggler;
        }
        if (are_all_slow && end - first > 1) {
            ARRAY_ADD(&analysis->slow_hosts, ranks.items[first]->host);
        }
    }
    ARRAY_FREE(&ranks);
}

void find_stragglers(struct analysis *analysis, const struct job_iterations *job_iterations) {
    struct summaries all = {0};
    FOR_EACH(rank, &analysis->ranks) {
        const struct summary summary =
            summarise(rank, job_iterations->components[rank - analysis->ranks.items]);
        if (summary.count > 0) {
            ARRAY_ADD(&all, summary);
        }
    }
    ARRAY_SORT(&all, by_component_and_rank);
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        while (end < all.count && all.items[end].component == all.items[first].component) {
            end++;
        }
        judge_component(analysis, &(struct summaries){&all.items[first], end - first, 0});
    }
    ARRAY_FREE(&all);
    find_slow_hosts(analysis);
}
