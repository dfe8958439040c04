/* Names the ranks that lose time again and again, and apart from them the single late arrivals. */
#include "rondo/analyze/causes/causes.h"

#include <math.h>

enum {
    MEDIAN_MULTIPLE = 3, /* a rank stands out if it loses this multiple of what others do */
    /* One late arrival counts from half a step, if it is also a twentieth of all, or ten steps. */
    ONCE_STEP_FRACTION = 2,
    ONCE_STEP_MULTIPLE = 10,
    LAGGARD_MULTIPLE = 10, /* a smaller loss must stand out by this much to be mentioned */
    LEAST_LONG_DELAYS = 3  /* so many such arrivals are no longer single */
};

/* Over the periods of a rank that have peers, but for its setup. */
struct summary {
    struct rank *rank;
    int team;
    int64_t count;
    int64_t typical_length;
    int64_t length;
    int64_t worst;     /* of one period */
    int64_t recurring; /* what it lost in the others */
    int64_t second_worst;
    int64_t long_delays; /* how many were over half a step, and their sum */
    int64_t long_delay_time;
    int64_t surplus;   /* of own time in those others, which may be negative */
    int64_t usual_own; /* in those others */
};

NAMED_ARRAY(summaries, struct summary);

static struct summary summarise(struct rank *rank, int team) {
    struct summary summary = {.rank = rank, .team = team};
    struct times lengths = {0};
    const struct period *worst = NULL;
    FOR_EACH(period, &rank->periods) {
        if (is_compared(period)) {
            ARRAY_ADD(&lengths, length_of(period->time));
            summary.length = add_times(summary.length, length_of(period->time));
            worst = !worst || period->excess > worst->excess ? period : worst;
        }
    }
    FOR_EACH(period, &rank->periods) {
        if (is_compared(period) && period != worst) {
            summary.recurring = add_times(summary.recurring, period->excess);
            summary.second_worst = max_time(summary.second_worst, period->excess);
            summary.surplus = add_times(summary.surplus, period->own - period->usual_own);
            summary.usual_own = add_times(summary.usual_own, period->usual_own);
        }
    }
    if (worst) {
        summary.count = (int64_t)lengths.count;
        summary.typical_length = times_lower_median(&lengths);
        summary.worst = worst->excess;
    }
    FOR_EACH(period, &rank->periods) {
        if (is_compared(period) && period->excess > summary.typical_length / ONCE_STEP_FRACTION) {
            summary.long_delays++;
            summary.long_delay_time = add_times(summary.long_delay_time, period->excess);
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

/* What the ranks of a team lose by chance. */
struct noise {
    int64_t recurring;
    int64_t worst;
    int64_t surplus;
    int64_t long_delay_time;
};

static struct noise noise_of(const struct summaries *team) {
    struct times recurring = {0};
    struct times worst = {0};
    struct times surplus = {0};
    struct times long_delays = {0};
    FOR_EACH(summary, team) {
        ARRAY_ADD(&recurring, summary->recurring);
        ARRAY_ADD(&worst, summary->worst);
        ARRAY_ADD(&surplus, summary->surplus);
        ARRAY_ADD(&long_delays, summary->long_delay_time);
    }
    return (struct noise){median_of_others(&recurring), median_of_others(&worst),
                          median_of_others(&surplus), median_of_others(&long_delays)};
}

static bool is_straggler(const struct summary *summary, const struct noise *noise) {
    const double least = (double)summary->typical_length / STEP_FRACTION;
    const struct rank *rank = summary->rank;
    /* A rank that is late in the only step is late in every step. */
    if (summary->count == 1) {
        return rank->steps.count == 1 && (double)summary->worst > least;
    }
    /* The periods of stages begin at different points of their work, so their excess may cancel. */
    if (rank->is_in_pipeline &&
        add_times(summary->surplus, -noise->surplus) < summary->recurring / 2) {
        return false;
    }
    /* Pauses, as for collecting garbage, are rare and long. */
    if (summary->long_delays >= LEAST_LONG_DELAYS &&
        summary->long_delay_time - summary->worst > summary->length / NOTABLE_FRACTION &&
        summary->long_delay_time / MEDIAN_MULTIPLE > noise->long_delay_time) {
        return true;
    }
    return (double)summary->recurring > least * (double)(summary->count - 1) &&
           (double)summary->recurring > MEDIAN_MULTIPLE * (double)noise->recurring;
}

static bool is_at_start(const struct rank *rank, const struct period *period) {
    const struct period *first = rank->periods.items;
    return period == first || (period == first + 1 && first->part == SETUP);
}

/* What the rank lost in the period, beyond what it loses as a straggler. */
static int64_t lost_once(const struct summary *summary, const struct period *period) {
    if (!summary->rank->is_straggler) {
        return add_times(period->late_start, period->excess);
    }
    /* Its loss varies, so up to twice the usual is no event of its own. */
    const int64_t late_start =
        period->late_start / 2 > summary->second_worst ? period->late_start : 0;
    if (summary->count == 1 || !is_at_start(summary->rank, period)) {
        return late_start;
    }
    const double share_of_work = (double)period->usual_own / fmax((double)summary->usual_own, 1);
    const int64_t expected =
        max_time(summary->second_worst, time_of(share_of_work * (double)summary->recurring));
    return add_times(late_start, period->excess / 2 > expected ? period->excess - expected : 0);
}

static void add_late_arrivals(struct analysis *analysis, const struct summary *summary,
                              const struct noise *noise) {
    const double typical = (double)summary->typical_length;
    FOR_EACH(period, &summary->rank->periods) {
        const int64_t delay = lost_once(summary, period);
        const double lost = (double)delay;
        if (lost > typical / ONCE_STEP_FRACTION && lost > MEDIAN_MULTIPLE * (double)noise->worst &&
            (lost > (double)summary->length / NOTABLE_FRACTION ||
             lost > ONCE_STEP_MULTIPLE * typical)) {
            period->is_late_once = true;
            ARRAY_ADD(&analysis->late_arrivals,
                      (struct late_arrival){.rank = summary->rank,
                                            .period = period,
                                            .delay = delay,
                                            .is_at_start = is_at_start(summary->rank, period)});
        }
    }
}

static void add_straggler(struct analysis *analysis, const struct summary *summary) {
    summary->rank->is_straggler = true;
    FOR_EACH(period, &summary->rank->periods) {
        period->is_late =
            is_compared(period) && period->excess > summary->typical_length / STEP_FRACTION;
    }
    ARRAY_ADD(&analysis->stragglers, (struct straggler){.rank = summary->rank});
}

/* Where most ranks are slow, the median is one of them, and only a rank that is not stands out. */
static bool is_early(const struct summary *summary) {
    const struct rank *rank = summary->rank;
    const double least =
        (double)summary->typical_length * (double)(summary->count - 1) / STEP_FRACTION;
    return !rank->is_in_pipeline && summary->count > 1 && -(double)summary->surplus > least &&
           (double)rank->waiting > least;
}

static bool is_laggard(const struct summary *summary, const struct noise *noise) {
    return summary->count > 2 && summary->recurring > summary->length / NOTABLE_FRACTION &&
           summary->surplus > summary->recurring / 2 &&
           summary->recurring / LAGGARD_MULTIPLE > noise->recurring;
}

static void judge_team(struct analysis *analysis, const struct summaries *team) {
    const struct noise noise = noise_of(team);
    FOR_EACH(summary, team) {
        if (is_straggler(summary, &noise)) {
            add_straggler(analysis, summary);
        }
        add_late_arrivals(analysis, summary, &noise);
        summary->rank->is_early = is_early(summary);
        if (is_laggard(summary, &noise) && !analysis->laggard) {
            analysis->laggard = summary->rank;
        }
    }
}

static int by_team_and_rank(const void *left, const void *right) {
    const struct summary *a = left;
    const struct summary *b = right;
    ORDER_BY(a->team, b->team);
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

void find_stragglers(struct analysis *analysis, const struct columns *columns) {
    struct summaries all = {0};
    FOR_EACH(rank, &analysis->ranks) {
        const struct summary summary =
            summarise(rank, columns->teams[rank - analysis->ranks.items]);
        if (summary.count > 0) {
            ARRAY_ADD(&all, summary);
        }
    }
    ARRAY_SORT(&all, by_team_and_rank);
    for (size_t first = 0, end = 0; first < all.count; first = end) {
        while (end < all.count && all.items[end].team == all.items[first].team) {
            end++;
        }
        judge_team(analysis, &(struct summaries){&all.items[first], end - first, 0});
    }
    ARRAY_FREE(&all);
    find_slow_hosts(analysis);
}
