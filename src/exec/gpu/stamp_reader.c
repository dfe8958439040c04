/* Turns the stamps that kernels have written into events. It never enters the driver. */
#include "exec/gpu/state.h"

#include <stdlib.h>
#include <string.h>

/* A beginning whose end is yet to come. The latest is first. */
struct open_stamp {
    struct open_stamp *next;
    uint16_t track;
    bool is_range;
    struct profiled_operation *profiled; /* or NULL */
    struct span span;                    /* not open if the call's event was gone */
    char text[RING_TEXT_BYTES + 1];
};

static const char *text_of(const struct open_stamp *open) {
    return open->text[0] ? open->text : NULL;
}

void stamps_forget_open(struct stamps *stamps) {
    while (stamps->open) {
        struct open_stamp *open = stamps->open;
        stamps->open = open->next;
        free(open);
    }
}

/*
 * The clocks drift apart. A kernel ran after its call began and before its stamp was read, so the
 * offset is pushed along by those two bounds.
 */
static int64_t to_host_time(struct stamps *stamps, const struct gpu_stamp *stamp) {
    const int64_t least = stamp->origin_time - stamp->time;
    const int64_t most = clock_now() - stamp->time;
    if (stamp->origin_time != 0 && (stamps->offset == 0 || stamps->offset < least)) {
        stamps->offset = least;
    }
    if (stamps->offset == 0 || stamps->offset > most) {
        stamps->offset = most;
    }
    return stamp->time + stamps->offset;
}

static bool find_origin(const struct stamps *stamps, const struct gpu_stamp *stamp,
                        struct open_stamp *open) {
    struct event *event = &open->span.event;
    if (stamp->origin_time != 0) {
        if (!trace_find(stamp->origin, event, open->text) || event->start != stamp->origin_time) {
            return false;
        }
        event->submitted = event->submitted ? event->submitted : event->start;
        return true;
    }
    const struct captured_origin *origin = (const void *)(uintptr_t)stamp->origin;
    if (!atomic_load(&stamps->captured)) {
        return false;
    }
    *event = origin->event;
    event->submitted = 0;
    memcpy(open->text, origin->text, strlen(origin->text) + 1);
    return true;
}

static struct profiled_operation *begin_profiled(const struct stamps *stamps,
                                                 const struct gpu_stamp *stamp) {
    if (!stamps->comm->profiled || stamp->is_range) {
        return NULL;
    }
    if (stamp->origin_time != 0) {
        return profiler_begin_kernel(stamps->comm->profiled, stamp->origin_time, stamp->call,
                                     stamp->time);
    }
    const struct captured_origin *origin = (const void *)(uintptr_t)stamp->origin;
    return atomic_load(&stamps->captured) && origin->profiled
               ? profiler_begin_replay(origin->profiled, stamp->call, stamp->time)
               : NULL;
}

static void begin(struct gpu_executor *executor, const struct gpu_stamp *stamp, int64_t time) {
    struct stamps *stamps = &executor->stamps;
    struct open_stamp *open = calloc(1, sizeof *open);
    if (!open) {
        trace_count_lost(1);
        return;
    }
    open->track = stamp->track;
    open->is_range = stamp->is_range;
    open->next = stamps->open;
    stamps->open = open;
    open->profiled = begin_profiled(stamps, stamp);
    if (!trace_covers(time)) {
        return;
    }
    if (!find_origin(stamps, stamp, open)) {
        trace_count_lost(1);
        return;
    }
    struct event *event = &open->span.event;
    event->type = stamp->is_range ? EVENT_GPU_RANGE : EVENT_GPU_OPERATION;
    event->thread = 0;
    event->comm = stamps->comm->index;
    event->peer = stamp->is_range ? stamp->track : event->peer;
    event->sequence = stamp->call;
    event->start = time;
    event->end = 0;
    span_open(&open->span, text_of(open));
}

static void end(struct gpu_executor *executor, const struct gpu_stamp *stamp, int64_t time) {
    struct open_stamp **place = &executor->stamps.open;
    while (*place && ((*place)->track != stamp->track || (*place)->is_range != stamp->is_range)) {
        place = &(*place)->next;
    }
    struct open_stamp *open = *place;
    if (!open) {
        return;
    }
    struct event *event = &open->span.event;
    event->sequence = stamp->call;
    if (!stamp->is_range) {
        event->algorithm = stamp->algorithm; /* only the kernel knows whether all ranks offered */
    }
    event->arrived = stamp->arrived ? stamp->arrived + executor->stamps.offset : 0;
    event->end = time;
    span_close(&open->span, text_of(open));
    if (open->profiled) {
        profiler_end_kernel(open->profiled, stamp->time);
    }
    *place = open->next;
    free(open);
}

static uint64_t number_in_place_of(const struct stamp_log *log, uint64_t number) {
    return __atomic_load_n(&log->stamps[number % STAMP_LOG_LENGTH].number, __ATOMIC_ACQUIRE);
}

/* Skips the stamps that are overwritten, or about to be. Their ends cannot be told apart. */
static void catch_up(struct stamps *stamps) {
    const struct stamp_log *log = stamps->log.memory;
    const uint64_t ahead = stamps->read + STAMP_LOG_LENGTH / 2;
    const uint64_t found = number_in_place_of(log, ahead);
    if (found < ahead) {
        return;
    }
    if (stamps->offset != 0 && stamps->read_generation == atomic_load(&recorder.generation)) {
        trace_count_lost((found - stamps->read) / 2);
    }
    stamps->read = found;
    for (struct open_stamp *open = stamps->open; open; open = open->next) {
        open->span.event.end = open->span.event.start;
        span_close(&open->span, text_of(open));
        if (open->profiled) {
            profiler_abandon(open->profiled);
        }
    }
    stamps_forget_open(stamps);
}

void gpu_read_stamps(struct gpu_executor *executor) {
    struct stamps *stamps = &executor->stamps;
    const struct stamp_log *log = stamps->log.memory;
    pthread_mutex_lock(&stamps->reader_lock);
    const int64_t measured_offset = atomic_exchange(&stamps->measured_offset, 0);
    stamps->offset = measured_offset ? measured_offset : stamps->offset;
    catch_up(stamps);
    stamps->read_generation = atomic_load(&recorder.generation);
    for (int i = 0;
         i < STAMP_LOG_LENGTH && number_in_place_of(log, stamps->read + 1) == stamps->read + 1;
         i++) {
        const struct gpu_stamp stamp = log->stamps[++stamps->read % STAMP_LOG_LENGTH];
        const int64_t time = to_host_time(stamps, &stamp);
        if (stamp.is_end) {
            end(executor, &stamp, time);
        } else {
            begin(executor, &stamp, time);
        }
    }
    pthread_mutex_unlock(&stamps->reader_lock);
}
