/* A profiler may write a file for each cycle or recording. Together they make one rank. */
#include "rondo/analyze/folder/folder.h"

static struct interval moved(struct interval time, int64_t shift) {
    return (struct interval){add_times(time.start, shift), add_times(time.end, shift)};
}

/* Gives the later steps labels of their own, if they repeat any. Returns whether they did. */
static bool relabel(struct rank *later, struct names *labels, int recording) {
    const size_t known = labels->texts.count;
    bool repeats = false;
    FOR_EACH(step, &later->steps) {
        repeats |= names_add(labels, step->label) < known;
    }
    struct messages renamed = {0};
    struct names *names = &later->trace->names;
    for (size_t i = 0; repeats && i < later->steps.count; i++) {
        add_message(&renamed, "%s.%d", later->steps.items[i].label, recording + 1);
        later->steps.items[i].label = names_text(names, names_add(names, renamed.items[i]));
    }
    messages_free(&renamed);
    return repeats;
}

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

/* A job that started again repeats its steps' labels, and then its sequence numbers too. */
static void append(struct rank *rank, struct rank *later, int recording, bool has_restarted) {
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
        collective->traits.series += has_restarted ? (uint32_t)recording << 20 : 0;
        ARRAY_ADD(&rank->collectives, *collective);
    }
    FOR_EACH(period, &later->periods) {
        period->time = moved(period->time, shift);
        period->step_start = add_times(period->step_start, shift);
        period->step += first_step;
        rank_append_period(rank, period);
    }
    FOR_EACH(group, &later->groups) {
        ARRAY_ADD(&rank->groups, *group);
    }
    later->periods.count = 0;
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
    struct names labels = {0};
    const struct trace *previous = rank->trace;
    relabel(rank, &labels, 0);
    for (int recording = 1; (size_t)recording < count; recording++) {
        struct rank *later = &rank[recording];
        if (follow(rank, previous, later)) {
            append(rank, later, recording, relabel(later, &labels, recording));
            previous = later->trace;
        } else {
            add_message(&analysis->errors,
                        "%s and %s both claim rank %d: name the files of one job at a time",
                        previous->path, later->trace->path, rank->number);
        }
        rank_free(later);
    }
    names_free(&labels);
}

void join_recordings(struct analysis *analysis) {
    struct ranks *ranks = &analysis->ranks;
    size_t kept = 0;
    for (size_t first = 0, end = 0; first < ranks->count; first = end) {
        while (end < ranks->count && ranks->items[end].number == ranks->items[first].number) {
            end++;
        }
        if (end - first > 1) {
            join_rank(analysis, &ranks->items[first], end - first);
        }
        ranks->items[kept++] = ranks->items[first];
    }
    ranks->count = kept;
}
