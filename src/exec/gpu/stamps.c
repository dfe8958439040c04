/* Puts stamps on streams. */
#include "exec/gpu/state.h"
#include "util/timeouts.h"

#include <sched.h>
#include <stdlib.h>
#include <string.h>

enum {
    CALIBRATIONS = 8
};

rondo_status stamps_open(struct stamps *stamps, const struct traced_comm *comm) {
    stamps->comm = comm;
    pthread_mutex_init(&stamps->reader_lock, NULL);
    RETURN_IF_FAILED(device_memory_alloc(&stamps->counter, sizeof(uint64_t)));
    RETURN_IF_FAILED(device_memory_clear(stamps->counter, sizeof(uint64_t)));
    return pinned_open(&stamps->log, -1, 0, sizeof(struct stamp_log));
}

/* Freeing comes first: it waits for the stamps of ranges, which no other wait covers. */
void stamps_close(struct stamps *stamps) {
    if (stamps->counter) {
        cuda.free(stamps->counter);
    }
    pinned_close(&stamps->log);
    stamps_forget_open(stamps);
    for (struct captured_origin *origin = stamps->captured; origin;) {
        struct captured_origin *next = origin->next;
        free(origin);
        origin = next;
    }
}

static cu_result launch(const struct gpu_executor *executor, cu_stream stream,
                        struct stamp_job *job) {
    void *arguments[] = {job};
    job->log = executor->stamps.log.address;
    return cuda.launch(executor->kernels.stamp, 1, 1, 1, 1, 1, 1, 0, stream, arguments, NULL);
}

static rondo_status launch_stamp(const struct gpu_executor *executor, cu_stream stream,
                                 struct stamp_job *job) {
    job->counter = executor->stamps.counter;
    const cu_result result = launch(executor, stream, job);
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot launch a kernel on stream");
}

struct measurement {
    int64_t offset;
    int64_t doubt;
};

/*
 * The answer came between the last two looks, which are far apart if this thread was held up. The
 * first then counts: every call's stamp can correct an offset that is too low, but hardly one that
 * is too high.
 */
static struct measurement measure_offset(const struct gpu_executor *executor, cu_stream stream,
                                         int64_t deadline) {
    int64_t *answer = &((struct stamp_log *)executor->stamps.log.memory)->clock_reading;
    __atomic_store_n(answer, 0, __ATOMIC_SEQ_CST);
    int64_t missed_at = clock_now();
    const bool is_launched = launch(executor, stream, &(struct stamp_job){0}) == CU_SUCCESS;
    while (is_launched && missed_at < deadline) {
        const int64_t looked_at = clock_now();
        const int64_t reading = __atomic_load_n(answer, __ATOMIC_SEQ_CST);
        if (reading != 0) {
            const int64_t now = clock_now();
            const int64_t doubt = now - missed_at;
            const int64_t answered_at = doubt <= GPU_CLOCK_GOOD_ENOUGH ? now : missed_at;
            return (struct measurement){.offset = answered_at - reading, .doubt = doubt};
        }
        missed_at = looked_at;
        sched_yield();
    }
    return (struct measurement){.doubt = INT64_MAX};
}

/* If the GPU or the host is too busy, later calls try again, and the reader meanwhile makes do. */
static void calibrate(struct gpu_executor *executor) {
    struct stamps *stamps = &executor->stamps;
    const unsigned generation = atomic_load(&recorder.generation);
    if (stamps->calibrated_session != generation) {
        stamps->calibrated_session = generation;
        stamps->calibrations_left = CALIBRATIONS;
        stamps->doubt = INT64_MAX;
    }
    cu_stream stream;
    if (stamps->doubt <= GPU_CLOCK_GOOD_ENOUGH || stamps->calibrations_left == 0 ||
        cuda.stream_create(&stream, CU_STREAM_NONBLOCKING) != CU_SUCCESS) {
        return;
    }
    stamps->calibrations_left--;
    const int64_t deadline = clock_now() + GPU_CLOCK_CALIBRATION_LIMIT;
    while (stamps->doubt > GPU_CLOCK_GOOD_ENOUGH && clock_now() < deadline) {
        const struct measurement measured = measure_offset(executor, stream, deadline);
        /* A second doubtful one would undo what the reader has learnt since the first. */
        const bool is_first = stamps->doubt == INT64_MAX && measured.doubt != INT64_MAX;
        if (is_first || measured.doubt <= GPU_CLOCK_GOOD_ENOUGH) {
            stamps->doubt = measured.doubt;
            atomic_store(&stamps->measured_offset, measured.offset);
        }
    }
    cuda.stream_destroy(stream);
}

/* A graph outlives the events in the ring, so it gets a copy. */
static rondo_status set_origin(struct stamps *stamps, const struct span *span, const char *text,
                               struct profiled_operation *profiled, bool is_capturing,
                               struct gpu_stamp *stamp) {
    if (!is_capturing) {
        stamp->origin = span->position;
        stamp->origin_time = span->event.start;
        return RONDO_OK;
    }
    const size_t bytes = text ? strnlen(text, RING_TEXT_BYTES) : 0;
    struct captured_origin *origin = calloc(1, sizeof *origin + bytes + 1);
    if (!origin) {
        return fail_no_memory("a trace");
    }
    origin->profiled = profiled;
    origin->event = span->event;
    memcpy(origin->text, text ? text : "", bytes);
    origin->next = stamps->captured;
    stamps->captured = origin;
    stamp->origin = (uintptr_t)origin;
    return RONDO_OK;
}

static void open_task(const struct gpu_executor *executor, struct gpu_task *task, int64_t now) {
    const struct traced_comm *comm = executor->stamps.comm;
    const struct operation *operation = task->operation;
    struct traced_operation *traced = &task->traced;
    const bool is_with_self =
        kind_is_transfer(operation->kind) && operation->root == executor->rank;
    /* The time is the key by which a stamp finds the plugin's event, so no two may share it. */
    const int64_t start = comm->profiled ? trace_now() : now;
    if (!is_with_self &&
        describe_operation(comm, EVENT_ENQUEUE, operation, task->plan->algorithm, start, traced)) {
        traced->span.event.thread = 0;
        traced_operation_open(traced, comm, operation);
        task->is_traced = span_is_open(&traced->span) || traced->profiled;
    }
}

void stamps_enter(struct gpu_queue *queues, size_t queue_count) {
    const int64_t now = trace_now();
    profiler_begin_group();
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        for (size_t i = 0; i < queue->task_count; i++) {
            open_task(queue->executor, &queue->tasks[i], now);
        }
    }
}

void stamps_leave(struct gpu_queue *queues, size_t queue_count) {
    const int64_t now = trace_now();
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        for (struct gpu_task *task = queue->tasks; task < queue->tasks + queue->task_count;
             task++) {
            task->traced.span.event.end = now;
            traced_operation_close(&task->traced);
        }
    }
    profiler_end_group();
}

/* A task with an offer has two entries, of which the kernel runs one. Such a task has no steps. */
static void profile_task(const struct gpu_executor *executor, struct gpu_task *task,
                         const struct gpu_task_work *entry) {
    struct traced_operation *traced = &task->traced;
    traced_operation_note_plan(traced, executor->stamps.comm, task->plan, entry->tiling.tile_count,
                               entry->protocol == GPU_INLINE);
    if (executor->is_capturing) {
        profiler_capture(traced->profiled);
    } else {
        profiler_enqueue(traced->profiled, traced->span.event.start);
        traced->profiled = NULL;
    }
}

rondo_status stamps_find_origin(struct gpu_executor *executor, struct gpu_task *task,
                                struct gpu_task_work *entry) {
    const struct traced_operation *traced = &task->traced;
    if (span_is_open(&traced->span)) {
        const struct saved_context saved = context_enter(executor->peers.context);
        calibrate(executor);
        context_leave(saved);
    }
    if (traced->profiled) {
        profile_task(executor, task, entry);
    }
    struct gpu_stamp stamp = {0};
    RETURN_IF_FAILED(set_origin(&executor->stamps, &traced->span, traced->key, traced->profiled,
                                executor->is_capturing, &stamp));
    entry->origin = stamp.origin;
    entry->origin_time = stamp.origin_time;
    return RONDO_OK;
}

static uint16_t number_stream(struct stamps *stamps, cu_stream stream) {
    int number = 0;
    while (number < stamps->stream_count && stamps->streams[number] != stream) {
        number++;
    }
    if (number == stamps->stream_count && number < STAMPED_STREAMS) {
        stamps->streams[stamps->stream_count++] = stream;
    }
    return (uint16_t)number;
}

static rondo_status stamp_range(struct gpu_executor *executor, cu_stream stream,
                                const struct span *range, const char *name) {
    struct stamps *stamps = &executor->stamps;
    struct stamp_job job = {
        .stamp = {.track = number_stream(stamps, stream), .is_end = !range, .is_range = true}};
    bool is_capturing;
    RETURN_IF_FAILED(order_outlive_graph(executor, stream, &is_capturing));
    if (range) {
        calibrate(executor);
        RETURN_IF_FAILED(set_origin(stamps, range, name, NULL, is_capturing, &job.stamp));
    }
    return launch_stamp(executor, stream, &job);
}

rondo_status gpu_stamp_range(struct gpu_executor *executor, rondo_stream stream,
                             const struct span *range, const char *name) {
    const struct saved_context saved = context_enter(executor->peers.context);
    const rondo_status status = stamp_range(executor, stream, range, name);
    context_leave(saved);
    return status;
}
