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
    ITERATION_END,
    ITERATION_START,
    STEP_START,
    COLLECTIVE_ISSUE,
    COLLECTIVE_START
};

struct point {
    uint32_t type : 3;
    uint32_t index : 29; /* of the rank's collective or iteration */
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

struct rank_state {
    const struct rank *rank;
    ARRAY(struct point) points;
    struct call_state *calls;

    size_t next_point;
    bool is_ready; /* it is in the list of those that can go on */
    double gain;
    const struct iteration *iteration; /* or NULL */
    bool is_mended;                    /* in this iteration */
    struct times savings;
    size_t next_saving;
    double gain_at_step_start;
    struct queue queues[QUEUE_SLOTS];
};

struct replay {
    const struct analysis *analysis;
    const struct matches *matches;
    const struct job_iterations *job_iterations;
    enum scenario scenario;
    struct rank_state *rank_states;
    struct match_state *match_states;
    ARRAY(struct rank_state *) ready;
    double saved_in_steps; /* summed over the ranks */
};

static struct rank_state *state_of(const struct replay *replay, const struct rank *rank) {
    return &replay->rank_states[rank - replay->analysis->ranks.items];
}

/* Or NULL. */
static const struct member *member_of(const struct replay *replay, const struct call_state *call) {
    return call->member > 0 ? &replay->matches->members.items[call->member - 1] : NULL;
}

static bool counts_in_mean(const struct analysis *analysis, const struct rank *rank,
                           const struct iteration *iteration) {
    const struct step *step = &rank->steps.items[iteration->step];
    return iteration->part != SETUP && is_steady_step(analysis, step) &&
           is_marked(step) == analysis->has_marks;
}

/* ---- Iterations ---- */

static void start_iteration(const struct replay *replay, struct rank_state *state,
                            const struct iteration *iteration) {
    const bool is_named = state->rank->is_straggler || iteration->is_late_once;
    const bool is_late =
        replay->scenario == WITH_EVEN_RANKS || (replay->scenario == WITHOUT_STRAGGLERS && is_named);
    if (iteration->follows_break) {
        state->gain = is_late && is_named ? (double)iteration->late_start : 0;
    }
    state->iteration = iteration;
    state->is_mended =
        is_late && iteration->job_iteration != UNKNOWN && iteration->own > iteration->usual_own;
    if (state->is_mended) {
        find_savings(&state->savings, state->rank, iteration,
                     &replay->job_iterations->list.items[iteration->job_iteration]);
        state->next_saving = 0;
    }
}

/* The rank has reached the end of a stretch of its own time. */
static void save_own_time(struct rank_state *state) {
    if (state->is_mended && state->next_saving < state->savings.count) {
        state->gain += (double)state->savings.items[state->next_saving++];
    }
}

static void pass_mark(struct replay *replay, struct rank_state *state, enum point_type type) {
    save_own_time(state);
    if (type == STEP_START) {
        state->gain_at_step_start = state->gain;
    } else {
        if (counts_in_mean(replay->analysis, state->rank, state->iteration)) {
            replay->saved_in_steps += state->gain - state->gain_at_step_start;
        }
        state->is_mended = false;
    }
}

/* ---- Collectives ---- */

static void make_ready(struct replay *replay, struct rank_state *state) {
    if (!state->is_ready) {
        state->is_ready = true;
        ARRAY_ADD(&replay->ready, state);
    }
}

static void start(struct replay *replay, struct rank_state *state, size_t index) {
    const struct collective *collective = &state->rank->collectives.items[index];
    struct call_state *call = &state->calls[index];
    const uint64_t key = queue_key(&collective->traits);
    const struct queue *queue = &state->queues[key % QUEUE_SLOTS];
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
            make_ready(replay, state_of(replay, member->rank));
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
static bool end(struct replay *replay, struct rank_state *state, size_t index, bool is_forced) {
    const struct collective *collective = &state->rank->collectives.items[index];
    struct call_state *call = &state->calls[index];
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
    state->queues[key % QUEUE_SLOTS] = (struct queue){key, collective->time.end, call->gain};
    if (collective->is_awaited) {
        state->gain = fmin(state->gain + (double)collective->blocked, call->gain);
    }
    return true;
}

/* ---- Running the ranks ---- */

static void advance(struct replay *replay, struct rank_state *state, bool is_forced) {
    for (; state->next_point < state->points.count; state->next_point++, is_forced = false) {
        const struct point *point = &state->points.items[state->next_point];
        if (point->type == ITERATION_START) {
            start_iteration(replay, state, &state->rank->iterations.items[point->index]);
        } else if (point->type == STEP_START || point->type == ITERATION_END) {
            pass_mark(replay, state, point->type);
        } else if (point->type == COLLECTIVE_ISSUE) {
            save_own_time(state);
            state->calls[point->index].gain = state->gain;
        } else if (point->type == COLLECTIVE_START) {
            start(replay, state, point->index);
        } else if (!end(replay, state, point->index, is_forced)) {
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
        struct rank_state *state = state_of(replay, rank);
        *state = (struct rank_state){.rank = rank,
                                     .points = state->points,
                                     .calls = state->calls,
                                     .savings = state->savings};
        make_ready(replay, state);
    }
    /* Collectives that were matched wrongly can wait for each other. One of them is then let go. */
    for (size_t unfinished = 0; unfinished < ranks->count;) {
        struct rank_state *state = &replay->rank_states[unfinished];
        if (replay->ready.count > 0) {
            state = replay->ready.items[--replay->ready.count];
            state->is_ready = false;
            advance(replay, state, false);
        } else if (state->next_point < state->points.count) {
            advance(replay, state, true);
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

static struct rank_state state_for(const struct rank *rank) {
    struct rank_state state = {
        .calls = allocated(calloc(rank->collectives.count + 1, sizeof *state.calls))};
    /* Each of the two lists is mostly in order already, which a single one would not be. */
    struct timed_points marks = {0};
    struct timed_points points = {0};
    ARRAY_RESERVE(&points, 3 * rank->collectives.count);
    FOR_EACH(iteration, &rank->iterations) {
        const uint32_t index = (uint32_t)(iteration - rank->iterations.items);
        ARRAY_ADD(&marks, (struct timed_point){iteration->time.start, {ITERATION_START, index}});
        ARRAY_ADD(&marks,
                  (struct timed_point){min_time(iteration->step_start, iteration->time.end - 1),
                                       {STEP_START, index}});
        ARRAY_ADD(&marks, (struct timed_point){iteration->time.end, {ITERATION_END, index}});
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
    ARRAY_RESERVE(&state.points, marks.count + points.count);
    for (size_t mark = 0, point = 0; mark < marks.count || point < points.count;) {
        const bool is_mark_next =
            point == points.count ||
            (mark < marks.count && in_order(&marks.items[mark], &points.items[point]) < 0);
        ARRAY_ADD(&state.points,
                  is_mark_next ? marks.items[mark++].point : points.items[point++].point);
    }
    ARRAY_FREE(&marks);
    ARRAY_FREE(&points);
    return state;
}

static void prepare(struct replay *replay) {
    const struct ranks *ranks = &replay->analysis->ranks;
    const struct matches *matches = replay->matches;
    replay->rank_states = allocated(calloc(ranks->count, sizeof *replay->rank_states));
    replay->match_states =
        allocated(calloc(matches->matches.count + 1, sizeof *replay->match_states));
    FOR_EACH(rank, ranks) {
        *state_of(replay, rank) = state_for(rank);
    }
    FOR_EACH(match, &matches->matches) {
        FOR_EACH(member, match) {
            const ptrdiff_t index = member->collective - member->rank->collectives.items;
            state_of(replay, member->rank)->calls[index] =
                (struct call_state){(uint32_t)(member - matches->members.items) + 1,
                                    (uint32_t)(match - matches->matches.items), 0};
        }
    }
}

static void release(struct replay *replay) {
    FOR_EACH(rank, &replay->analysis->ranks) {
        ARRAY_FREE(&state_of(replay, rank)->points);
        ARRAY_FREE(&state_of(replay, rank)->savings);
        free(state_of(replay, rank)->calls);
    }
    free(replay->rank_states);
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
            if (!state_of(replay, rank)->calls[collective - rank->collectives.items].member &&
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
        FOR_EACH(iteration, &rank->iterations) {
            if (counts_in_mean(analysis, rank, iteration)) {
                const double loss = (double)iteration->loss;
                recurring += rank->is_straggler ? loss : 0;
                by_others += !iteration->is_late_once
                                 ? 0
                                 : (double)iteration->late_start + (rank->is_straggler ? 0 : loss);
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
                        const struct job_iterations *job_iterations) {
    double all_steps = 0;
    double steps = 0;
    FOR_EACH(rank, &analysis->ranks) {
        FOR_EACH(iteration, &rank->iterations) {
            if (counts_in_mean(analysis, rank, iteration)) {
                /* A step that is cut into parts also has the time before its first collective. */
                const struct step *step = &rank->steps.items[iteration->step];
                const bool is_first = iteration == rank->iterations.items ||
                                      iteration[-1].step != iteration->step ||
                                      iteration[-1].part == SETUP;
                const int64_t length =
                    is_marked(step) ? step_length(iteration) : step->figures.step;
                all_steps += is_first ? (double)length : 0;
                steps += is_first;
            }
        }
    }
    int64_t *times = analysis->step_times;
    if (steps == 0) {
        return;
    }
    struct replay replay = {
        .analysis = analysis, .matches = matches, .job_iterations = job_iterations};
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
