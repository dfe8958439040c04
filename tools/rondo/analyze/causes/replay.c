/*
 * Predicts the step time by replaying the job with some of its times changed.
 *
 * The replay keeps for each rank only its gain: how much sooner than in the recording it reaches
 * its present point. So it needs no common clock, and with nothing changed it gives the recording
 * back. A collective starts when the rank is ready and the one before it in its queue has ended,
 * and ends its time of transfer after the last of its ranks has started it.
 */
#include "rondo/analyze/causes/causes.h"

#include <math.h>

enum {
    QUEUE_SLOTS = 16 /* a rank with more queues than this forgets some of their order */
};

/* In the order in which they happen at one time. */
enum point_type {
    COLLECTIVE_END,
    PERIOD_END,
    PERIOD_START,
    STEP_START,
    COLLECTIVE_ISSUE,
    COLLECTIVE_START
};

struct point {
    uint32_t type : 3;
    uint32_t index : 29; /* of the rank's collective or period */
};

/* The times are needed only to sort the points. */
struct timed_point {
    int64_t time;
    struct point point;
};

NAMED_ARRAY(timed_points, struct timed_point);

/* What the replay knows of a collective. */
struct call_state {
    uint32_t member; /* an index into all the members plus 1, or 0 if it has no match */
    uint32_t match;
    double gain; /* at its latest point */
};

struct match_state {
    size_t absent; /* members that have yet to start it */
    double gain;   /* of the last arrival */
    double scale;  /* of its time of transfer */
};

/* The latest collective to leave a queue. */
struct queue {
    uint64_t key;
    int64_t end;
    double gain;
};

struct runner {
    const struct rank *rank;
    ARRAY(struct point) points;
    struct call_state *calls;

    size_t next_point;
    bool is_ready; /* it is in the list of those that can go on */
    double gain;
    const struct period *period; /* or NULL */
    bool is_mended;              /* in this period */
    struct times savings;
    size_t next_saving;
    double gain_at_step_start;
    struct queue queues[QUEUE_SLOTS];
};

struct replay {
    const struct analysis *analysis;
    const struct matches *matches;
    const struct columns *columns;
    enum scenario scenario;
    struct runner *runners;
    struct match_state *match_states;
    ARRAY(struct runner *) ready;
    double saved_in_steps; /* summed over the ranks */
};

static struct runner *runner_of(const struct replay *replay, const struct rank *rank) {
    return &replay->runners[rank - replay->analysis->ranks.items];
}

/* Or NULL. */
static const struct member *member_of(const struct replay *replay, const struct call_state *call) {
    return call->member > 0 ? &replay->matches->members.items[call->member - 1] : NULL;
}

static bool counts_in_mean(const struct analysis *analysis, const struct rank *rank,
                           const struct period *period) {
    const struct step *step = &rank->steps.items[period->step];
    return period->part != SETUP && is_steady_step(analysis, step) &&
           is_marked(step) == analysis->has_marks;
}

/* ---- Periods ---- */

static void start_period(const struct replay *replay, struct runner *runner,
                         const struct period *period) {
    const bool is_named = runner->rank->is_straggler || period->is_late_once;
    const bool is_late =
        replay->scenario == WITH_EVEN_RANKS || (replay->scenario == WITHOUT_STRAGGLERS && is_named);
    if (period->follows_break) {
        runner->gain = is_late && is_named ? (double)period->late_start : 0;
    }
    runner->period = period;
    runner->is_mended = is_late && period->column != UNKNOWN && period->own > period->usual_own;
    if (runner->is_mended) {
        find_savings(&runner->savings, runner->rank, period,
                     &replay->columns->columns.items[period->column]);
        runner->next_saving = 0;
    }
}

/* The rank has reached the end of a stretch of its own time. */
static void save_own_time(struct runner *runner) {
    if (runner->is_mended && runner->next_saving < runner->savings.count) {
        runner->gain += (double)runner->savings.items[runner->next_saving++];
    }
}

static void pass_mark(struct replay *replay, struct runner *runner, enum point_type type) {
    save_own_time(runner);
    if (type == STEP_START) {
        runner->gain_at_step_start = runner->gain;
    } else {
        if (counts_in_mean(replay->analysis, runner->rank, runner->period)) {
            replay->saved_in_steps += runner->gain - runner->gain_at_step_start;
        }
        runner->is_mended = false;
    }
}

/* ---- Collectives ---- */

static void make_ready(struct replay *replay, struct runner *runner) {
    if (!runner->is_ready) {
        runner->is_ready = true;
        ARRAY_ADD(&replay->ready, runner);
    }
}

static void start(struct replay *replay, struct runner *runner, size_t index) {
    const struct collective *collective = &runner->rank->collectives.items[index];
    struct call_state *call = &runner->calls[index];
    const uint64_t key = queue_key(&collective->traits);
    const struct queue *queue = &runner->queues[key % QUEUE_SLOTS];
    if (queue->key == key) {
        /* In the recording, the later of the two let it start. The other has this much slack. */
        const int64_t freed = min_time(queue->end, collective->time.start);
        const double slack = (double)add_times(freed, -issue_of(collective));
        call->gain = slack > 0 ? fmin(call->gain + slack, queue->gain)
                               : fmin(call->gain, queue->gain - slack);
    }
    const struct member *own = member_of(replay, call);
    if (!own) {
        return;
    }
    struct match_state *match = &replay->match_states[call->match];
    match->gain = fmin(match->gain, (double)own->lead + call->gain);
    if (--match->absent == 0) {
        FOR_EACH(member, &replay->matches->matches.items[call->match]) {
            make_ready(replay, runner_of(replay, member->rank));
        }
    }
}

/* A send or a root that did not wait in the recording is taken not to need the others. */
static bool needs_all(const struct member *member) {
    const struct collective *collective = member->collective;
    if (is_synchronising(collective->traits.kind)) {
        return true;
    }
    return member->lead <= length_of(collective->time) &&
           (collective->traits.kind == KIND_RECV || collective->wait > 0);
}

/* Returns false if it has to wait for other ranks, unless it is forced. */
static bool end(struct replay *replay, struct runner *runner, size_t index, bool is_forced) {
    const struct collective *collective = &runner->rank->collectives.items[index];
    struct call_state *call = &runner->calls[index];
    const struct member *own = member_of(replay, call);
    const struct match_state *match = own ? &replay->match_states[call->match] : NULL;
    int64_t wait = max_time(collective->wait, 0);
    if (own && needs_all(own)) {
        if (match->absent > 0 && !is_forced) {
            return false;
        }
        call->gain = match->gain;
        wait = min_time(own->lead, length_of(collective->time));
    }
    const double scale = replay->scenario == FREE_COMMUNICATION ? 0 : match ? match->scale : 1;
    call->gain += (1 - scale) * (double)(length_of(collective->time) - wait);

    const uint64_t key = queue_key(&collective->traits);
    runner->queues[key % QUEUE_SLOTS] = (struct queue){key, collective->time.end, call->gain};
    if (collective->is_awaited) {
        runner->gain = fmin(runner->gain + (double)collective->blocked, call->gain);
    }
    return true;
}

/* ---- Running the ranks ---- */

static void advance(struct replay *replay, struct runner *runner, bool is_forced) {
    for (; runner->next_point < runner->points.count; runner->next_point++, is_forced = false) {
        const struct point *point = &runner->points.items[runner->next_point];
        if (point->type == PERIOD_START) {
            start_period(replay, runner, &runner->rank->periods.items[point->index]);
        } else if (point->type == STEP_START || point->type == PERIOD_END) {
            pass_mark(replay, runner, point->type);
        } else if (point->type == COLLECTIVE_ISSUE) {
            save_own_time(runner);
            runner->calls[point->index].gain = runner->gain;
        } else if (point->type == COLLECTIVE_START) {
            start(replay, runner, point->index);
        } else if (!end(replay, runner, point->index, is_forced)) {
            return;
        }
    }
}

static int by_sender(const void *left, const void *right) {
    ORDER_BY(((const struct slow_link *)left)->from, ((const struct slow_link *)right)->from);
    return 0;
}

static int rank_against_member(const void *left, const void *right) {
    ORDER_BY((const struct rank *)left, ((const struct member *)right)->rank);
    return 0;
}

/*
 * A collective is as slow as the slowest link among its ranks. So is a transfer in either
 * direction, since its acknowledgements go the other way. The links are in the order of their
 * senders.
 */
static double scale_without_slow_links(const struct analysis *analysis, const struct match *match) {
    const struct slow_link *links = analysis->slow_links.items;
    const size_t count = analysis->slow_links.count;
    double scale = 1;
    FOR_EACH(member, match) {
        const struct slow_link key = {.from = member->rank};
        const struct slow_link *link = ARRAY_SEARCH(&analysis->slow_links, &key, by_sender);
        if (!link) {
            continue;
        }
        while (link > links && link[-1].from == member->rank) {
            link--;
        }
        for (; link < links + count && link->from == member->rank; link++) {
            if (ARRAY_SEARCH(match, link->to, rank_against_member)) {
                scale = fmin(scale, link->rate / link->usual_rate);
            }
        }
    }
    return scale;
}

/* Returns the time that it saves in the steps of all ranks. */
static double run(struct replay *replay, enum scenario scenario) {
    const struct ranks *ranks = &replay->analysis->ranks;
    replay->scenario = scenario;
    replay->saved_in_steps = 0;
    FOR_EACH(match, &replay->matches->matches) {
        const bool is_scaled = scenario == WITHOUT_SLOW_LINKS;
        replay->match_states[match - replay->matches->matches.items] =
            (struct match_state){match->count, INFINITY,
                                 is_scaled ? scale_without_slow_links(replay->analysis, match) : 1};
    }
    FOR_EACH(rank, ranks) {
        struct runner *runner = runner_of(replay, rank);
        *runner = (struct runner){.rank = rank,
                                  .points = runner->points,
                                  .calls = runner->calls,
                                  .savings = runner->savings};
        make_ready(replay, runner);
    }
    /* Collectives that were matched wrongly can wait for each other. One of them is then let go. */
    for (size_t unfinished = 0; unfinished < ranks->count;) {
        struct runner *runner = &replay->runners[unfinished];
        if (replay->ready.count > 0) {
            runner = replay->ready.items[--replay->ready.count];
            runner->is_ready = false;
            advance(replay, runner, false);
        } else if (runner->next_point < runner->points.count) {
            advance(replay, runner, true);
        } else {
            unfinished++;
        }
    }
    return replay->saved_in_steps;
}

static int in_order(const void *left, const void *right) {
    const struct timed_point *a = left;
    const struct timed_point *b = right;
    ORDER_BY(a->time, b->time);
    ORDER_BY(a->point.type, b->point.type);
    ORDER_BY(a->point.index, b->point.index);
    return 0;
}

static struct runner runner_for(const struct rank *rank) {
    struct runner runner = {
        .calls = allocated(calloc(rank->collectives.count + 1, sizeof *runner.calls))};
    /* Each of the two lists is mostly in order already, which a single one would not be. */
    struct timed_points marks = {0};
    struct timed_points points = {0};
    ARRAY_RESERVE(&points, 3 * rank->collectives.count);
    FOR_EACH(period, &rank->periods) {
        const uint32_t index = (uint32_t)(period - rank->periods.items);
        ARRAY_ADD(&marks, (struct timed_point){period->time.start, {PERIOD_START, index}});
        ARRAY_ADD(&marks, (struct timed_point){min_time(period->step_start, period->time.end - 1),
                                               {STEP_START, index}});
        ARRAY_ADD(&marks, (struct timed_point){period->time.end, {PERIOD_END, index}});
    }
    FOR_EACH(collective, &rank->collectives) {
        const uint32_t index = (uint32_t)(collective - rank->collectives.items);
        const struct interval time = collective->time;
        const int64_t felt_end = max_time(time.end - collective->overrun, add_times(time.start, 1));
        ARRAY_ADD(&points, (struct timed_point){issue_of(collective), {COLLECTIVE_ISSUE, index}});
        ARRAY_ADD(&points, (struct timed_point){time.start, {COLLECTIVE_START, index}});
        ARRAY_ADD(&points, (struct timed_point){felt_end, {COLLECTIVE_END, index}});
    }
    ARRAY_SORT(&marks, in_order);
    ARRAY_SORT(&points, in_order);
    ARRAY_RESERVE(&runner.points, marks.count + points.count);
    for (size_t mark = 0, point = 0; mark < marks.count || point < points.count;) {
        const bool is_mark_next =
            point == points.count ||
            (mark < marks.count && in_order(&marks.items[mark], &points.items[point]) < 0);
        ARRAY_ADD(&runner.points,
                  is_mark_next ? marks.items[mark++].point : points.items[point++].point);
    }
    ARRAY_FREE(&marks);
    ARRAY_FREE(&points);
    return runner;
}

static void prepare(struct replay *replay) {
    const struct ranks *ranks = &replay->analysis->ranks;
    const struct matches *matches = replay->matches;
    replay->runners = allocated(calloc(ranks->count, sizeof *replay->runners));
    replay->match_states =
        allocated(calloc(matches->matches.count + 1, sizeof *replay->match_states));
    FOR_EACH(rank, ranks) {
        *runner_of(replay, rank) = runner_for(rank);
    }
    FOR_EACH(match, &matches->matches) {
        FOR_EACH(member, match) {
            const ptrdiff_t index = member->collective - member->rank->collectives.items;
            runner_of(replay, member->rank)->calls[index] =
                (struct call_state){(uint32_t)(member - matches->members.items) + 1,
                                    (uint32_t)(match - matches->matches.items), 0};
        }
    }
}

static void release(struct replay *replay) {
    FOR_EACH(rank, &replay->analysis->ranks) {
        ARRAY_FREE(&runner_of(replay, rank)->points);
        ARRAY_FREE(&runner_of(replay, rank)->savings);
        free(runner_of(replay, rank)->calls);
    }
    free(replay->runners);
    free(replay->match_states);
    ARRAY_FREE(&replay->ready);
}

/* A collective with no match hides whom it waited for, which matters if it blocked for long. */
static void find_doubts(const struct replay *replay, struct doubts *doubts, double all_steps) {
    double transfers = 0;
    double collectives = 0;
    double unexplained = 0;
    FOR_EACH(rank, &replay->analysis->ranks) {
        unexplained += (double)(rank->all.communication - rank->all.overlap);
        FOR_EACH(collective, &rank->collectives) {
            unexplained -= (double)collective->exposed;
            if (!runner_of(replay, rank)->calls[collective - rank->collectives.items].member &&
                collective->step != NO_STEP && collective->traits.group_size != 1 &&
                collective->traits.kind != KIND_PEER_COPY) {
                *(is_transfer(collective->traits.kind) ? &transfers : &collectives) +=
                    (double)collective->blocked;
            }
        }
    }
    doubts->has_other_communication = unexplained > all_steps / NOTABLE_DIVISOR;
    doubts->has_unmatched_transfers = transfers > all_steps / NOTABLE_DIVISOR;
    doubts->has_unmatched_collectives = collectives > all_steps / NOTABLE_DIVISOR;
}

/* Where the dependencies are unknown, all ranks are taken to lose what the slowest loses. */
static double estimate_savings(const struct analysis *analysis) {
    double by_stragglers = 0;
    double by_others = 0;
    FOR_EACH(rank, &analysis->ranks) {
        double recurring = 0;
        FOR_EACH(period, &rank->periods) {
            if (counts_in_mean(analysis, rank, period)) {
                const double loss = (double)period->loss;
                recurring += rank->is_straggler ? loss : 0;
                by_others += !period->is_late_once
                                 ? 0
                                 : (double)period->late_start + (rank->is_straggler ? 0 : loss);
            }
        }
        by_stragglers = fmax(by_stragglers, recurring);
    }
    return (by_stragglers + by_others) * (double)analysis->ranks.count;
}

static int64_t mean_step(double all_steps, double steps) {
    return max_time(0, time_of(all_steps / steps));
}

void predict_step_times(struct analysis *analysis, const struct matches *matches,
                        const struct columns *columns) {
    double all_steps = 0;
    double steps = 0;
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(period, &rank->periods) {
            if (counts_in_mean(analysis, rank, period)) {
                /* A step that is cut into parts also has the time before its first collective. */
                const struct step *step = &rank->steps.items[period->step];
                const bool is_first = period == rank->periods.items ||
                                      period[-1].step != period->step || period[-1].part == SETUP;
                const int64_t length = is_marked(step) ? step_length(period) : step->figures.step;
                all_steps += is_first ? (double)length : 0;
                steps += is_first;
            }
        }
    }
    int64_t *times = analysis->step_times;
    if (steps == 0) {
        return;
    }
    struct replay replay = {.analysis = analysis, .matches = matches, .columns = columns};
    prepare(&replay);
    const struct doubts *doubts = &analysis->doubts;
    find_doubts(&replay, &analysis->doubts, all_steps);
    times[AS_RECORDED] = mean_step(all_steps, steps);
    if (!doubts->has_unmatched_transfers && !doubts->has_other_communication) {
        times[FREE_COMMUNICATION] = mean_step(all_steps - run(&replay, FREE_COMMUNICATION), steps);
    }
    if (is_whole(analysis) && (doubts->has_unmatched_transfers || doubts->has_unknown_groups)) {
        times[WITHOUT_STRAGGLERS] = mean_step(all_steps - estimate_savings(analysis), steps);
    } else if (is_whole(analysis)) {
        const enum scenario last =
            analysis->has_compared_links ? WITHOUT_SLOW_LINKS : WITH_EVEN_RANKS;
        for (enum scenario scenario = WITHOUT_STRAGGLERS; scenario <= last; scenario++) {
            times[scenario] = mean_step(all_steps - run(&replay, scenario), steps);
        }
    }
    release(&replay);
}
