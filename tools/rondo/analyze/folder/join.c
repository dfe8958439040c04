/* A profiler may write a file for each cycle or recording. Together they make one rank. */
#include "rondo/analyze/folder/folder.h"

static struct interval moved(struct interval time, int64_t shift) {
    return (struct interval){add_times(time.start, shift), add_times(time.end, shift)};
}

/* ---- A job that started again repeats its steps' labels, and its sequence numbers too ---- */

/* Gives the recording labels and series of its own, which are the same on every rank. */
static void set_apart(struct rank *recording, size_t place) {
    struct messages renamed = {0};
    struct names *names = &recording->trace->names;
    FOR_EACH(step, &recording->steps) {
        add_message(&renamed, "%s.%zu", step->label, place + 1);
        step->label = names_text(names, names_add(names, renamed.items[renamed.count - 1]));
    }
    messages_free(&renamed);
    FOR_EACH(collective, &recording->collectives) {
        collective->traits.series += (uint32_t)place << 20;
    }
}

static bool repeats_labels(const struct rank *recording, struct names *labels) {
    const size_t known = labels->texts.count;
    bool repeats = false;
    FOR_EACH(step, &recording->steps) {
        repeats |= names_add(labels, step->label) < known;
    }
    return repeats;
}

/* The recordings of the rank that has the most. */
struct schedule {
    ARRAY(struct interval) times; /* on the wall clock */
    ARRAY(bool) restarts;
};

static struct schedule schedule_of(struct ranks recordings) {
    struct schedule schedule = {0};
    struct names labels = {0};
    FOR_EACH(recording, &recordings) {
        ARRAY_ADD(&schedule.times, wall_time(recording->trace));
        ARRAY_ADD(&schedule.restarts, repeats_labels(recording, &labels));
    }
    names_free(&labels);
    return schedule;
}

/* The place, from `first` on, that shares the most time with the trace; or else `first`. */
static size_t place_in(const struct schedule *schedule, const struct trace *trace, size_t first) {
    size_t best = first;
    int64_t longest = 0;
    for (size_t i = first; i < schedule->times.count; i++) {
        const int64_t shared = length_of(intersection(schedule->times.items[i], wall_time(trace)));
        best = shared > longest ? i : best;
        longest = max_time(longest, shared);
    }
    return best;
}

/* A rank may lack any of the recordings, and only the clock tells which. */
static void set_restarts_apart(struct ranks recordings, const struct schedule *schedule) {
    struct names labels = {0};
    size_t place = 0;
    FOR_EACH(recording, &recordings) {
        bool has_restarted = repeats_labels(recording, &labels);
        if (recordings.count < schedule->times.count &&
            recording->trace->format->clock != CLOCK_OF_FILE) {
            place = place_in(schedule, recording->trace, place);
            has_restarted |= place < schedule->restarts.count && schedule->restarts.items[place];
        }
        if (has_restarted) {
            set_apart(recording, place);
        }
        place++;
    }
    names_free(&labels);
}

/* ---- Joining ---- */

static void append_phases(struct rank *rank, const struct rank *later) {
    FOR_EACH(phase, &later->phases) {
        struct phase *same = NULL;
        FOR_EACH(known, &rank->phases) {
            same = strcmp(known->name, phase->name) == 0 ? known : same;
        }
        if (same) {
            same->count += phase->count;
            same->total = add_times(same->total, phase->total);
            same->busy = add_times(same->busy, phase->busy);
        } else {
            ARRAY_ADD(&rank->phases, *phase);
        }
    }
}

static void append(struct rank *rank, struct rank *later, int recording) {
    const int64_t shift = add_times(later->trace->leader_shift,
                                    add_times(later->trace->span_shift, -rank->trace->span_shift));
    const int first_step = (int)rank->steps.count;
    FOR_EACH(step, &later->steps) {
        step->marker = is_marked(step) ? moved(step->marker, shift) : step->marker;
        step->extent = moved(step->extent, shift);
        step->recording = recording;
        step->longest_so_far += first_step;
        ARRAY_ADD(&rank->steps, *step);
    }
    FOR_EACH(span, &later->spans) {
        span->time = moved(span->time, shift);
        span->step += span->step == NO_STEP ? 0 : first_step;
        ARRAY_ADD(&rank->spans, *span);
    }
    FOR_EACH(collective, &later->collectives) {
        collective->time = moved(collective->time, shift);
        if (collective->launch != NO_LAUNCH) {
            collective->launch = add_times(collective->launch, shift);
        }
        collective->step += collective->step == NO_STEP ? 0 : first_step;
        ARRAY_ADD(&rank->collectives, *collective);
    }
    FOR_EACH(iteration, &later->iterations) {
        iteration->time = moved(iteration->time, shift);
        iteration->step_start = add_times(iteration->step_start, shift);
        iteration->step += first_step;
        rank_append_iteration(rank, iteration);
    }
    FOR_EACH(group, &later->groups) {
        ARRAY_ADD(&rank->groups, *group);
    }
    later->iterations.count = 0;
    later->groups.count = 0;
    rank_sort_groups(rank);
    append_phases(rank, later);
    figures_add(&rank->all, &later->all);
    rank->has_kernels |= later->has_kernels;
}

static bool have_one_recorder(const struct trace *a, const struct trace *b) {
    char *one = recorder_of_path(a->path);
    char *other = recorder_of_path(b->path);
    const bool is_same = one && other && strcmp(one, other) == 0;
    free(one);
    free(other);
    return is_same;
}

/* Puts the later trace on the leader's clock, unless it cannot be a later recording. */
static bool follow(const struct rank *rank, const struct trace *previous,
                   const struct rank *later) {
    struct trace *trace = later->trace;
    if (trace->format != previous->format || later->job_size != rank->job_size) {
        return false;
    }
    const int64_t previous_end = add_times(previous->last_time, previous->leader_shift);
    int64_t shift = add_times(trace->base_time, -rank->trace->base_time);
    if (trace->format->clock == CLOCK_OF_FILE) {
        shift = add_times(previous_end, -trace->first_time);
        if (!have_one_recorder(previous, trace)) {
            return false;
        }
    } else if (add_times(trace->first_time, shift) < previous_end) {
        /* A cycle's last kernels may run on into the next, so only its start must be later. */
        const int64_t previous_start = add_times(previous->first_time, previous->leader_shift);
        if (add_times(trace->first_time, shift) <= previous_start ||
            !have_one_recorder(previous, trace)) {
            return false;
        }
    }
    trace->leader = rank->trace;
    trace->leader_shift = shift;
    return true;
}

static void join_rank(struct analysis *analysis, struct rank *rank, size_t count) {
    const struct trace *previous = rank->trace;
    for (int recording = 1; (size_t)recording < count; recording++) {
        struct rank *later = &rank[recording];
        if (follow(rank, previous, later)) {
            append(rank, later, recording);
            previous = later->trace;
        } else {
            add_message(&analysis->errors,
                        "%s and %s both claim rank %d: name the files of one job at a time",
                        previous->path, later->trace->path, rank->number);
        }
        rank_free(later);
    }
}

/* The recordings of one rank, from this index on. */
static struct ranks recordings_from(const struct ranks *ranks, size_t first) {
    size_t end = first;
    while (end < ranks->count && ranks->items[end].number == ranks->items[first].number) {
        end++;
    }
    return (struct ranks){.items = &ranks->items[first], .count = end - first};
}

void join_recordings(struct analysis *analysis) {
    struct ranks *ranks = &analysis->ranks;
    struct ranks most = {0};
    for (size_t first = 0; first < ranks->count;) {
        const struct ranks recordings = recordings_from(ranks, first);
        most = recordings.count > most.count ? recordings : most;
        first += recordings.count;
    }
    struct schedule schedule = schedule_of(most);
    size_t kept = 0;
    for (size_t first = 0; first < ranks->count;) {
        const struct ranks recordings = recordings_from(ranks, first);
        set_restarts_apart(recordings, &schedule);
        join_rank(analysis, &ranks->items[first], recordings.count);
        ranks->items[kept++] = ranks->items[first];
        first += recordings.count;
    }
    ranks->count = kept;
    ARRAY_FREE(&schedule.times);
    ARRAY_FREE(&schedule.restarts);
}
