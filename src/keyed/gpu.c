#include "keyed/coordinator.h"

#include "gpu/device.h"
#include "mem/deferred_free.h"
#include "util/backoff.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <stdlib.h>

struct keyed_stream {
    struct remains remains;
    struct keyed_worker *worker;
    cu_stream stream;
    cu_address fusion_buffer;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct submissions launched;
    atomic_bool is_busy; /* until the last callback has returned; it changes under the lock */
    bool is_finishing;
};

static rondo_status mark_input(struct submission *submission, cu_stream stream) {
    int capture = 0;
    RETURN_IF_CUDA_FAILED(cuda.stream_capture_info(stream, &capture, NULL, NULL, NULL, NULL));
    if (capture != 0) {
        return fail(RONDO_ERROR_USAGE, "a keyed operation cannot be captured in a graph");
    }
    RETURN_IF_CUDA_FAILED(cuda.event_create(&submission->event, CU_EVENT_NO_TIMING));
    RETURN_IF_CUDA_FAILED(cuda.event_record(submission->event, stream, 0));
    return RONDO_OK;
}

rondo_status submission_mark_input(struct submission *submission, cu_context context,
                                   cu_stream stream) {
    submission->context = context;
    const struct saved_context saved = context_enter(context);
    const rondo_status status = mark_input(submission, stream);
    context_leave(saved);
    return status;
}

/* The error is read after the event: a stream that is let go reaches its events too. */
static rondo_status await_result(const struct keyed_stream *gpu,
                                 const struct submission *submission) {
    rondo_comm *data = gpu->worker->data;
    struct backoff backoff = backoff_start(NULL, KEYED_GPU_LONGEST_SLEEP, true);
    for (;;) {
        const cu_result result = cuda.event_query(submission->event);
        RETURN_IF_FAILED(comm_current_status(data));
        if (result != CU_ERROR_NOT_READY) {
            return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "a keyed operation");
        }
        if (worker_was_aborted(gpu->worker)) {
            worker_pass_on_failure(gpu->worker, data);
            comm_release_streams_if_failed(data);
        }
        backoff_pause(&backoff);
    }
}

static void complete_in_order(const struct keyed_stream *gpu, struct submissions *launched) {
    struct keyed_worker *worker = gpu->worker;
    while (!TAILQ_EMPTY(launched)) {
        const rondo_status status = await_result(gpu, TAILQ_FIRST(launched));
        if (status != RONDO_OK) {
            coordinator_fail(worker->coordinator, worker->generation, status, rondo_last_error());
            coordinator_fail_submissions(worker->coordinator, launched);
            return;
        }
        struct submissions finished = TAILQ_HEAD_INITIALIZER(finished);
        submissions_push(&finished, submissions_pop(launched));
        submissions_succeed(&finished);
    }
}

/* The worker's own thread cannot do this, since it may be waiting in a round. */
static void *completion_main(void *argument) {
    struct keyed_stream *gpu = argument;
    is_keyed_thread = true;
    context_enter(gpu->remains.context);
    for (;;) {
        struct submissions launched = TAILQ_HEAD_INITIALIZER(launched);
        pthread_mutex_lock(&gpu->lock);
        atomic_store(&gpu->is_busy, !TAILQ_EMPTY(&gpu->launched));
        while (TAILQ_EMPTY(&gpu->launched) && !gpu->is_finishing) {
            pthread_cond_wait(&gpu->changed, &gpu->lock);
        }
        TAILQ_CONCAT(&launched, &gpu->launched, in_list);
        pthread_mutex_unlock(&gpu->lock);
        if (TAILQ_EMPTY(&launched)) {
            return NULL;
        }
        complete_in_order(gpu, &launched);
    }
}

static void release(struct remains *remains) {
    struct keyed_stream *gpu = (struct keyed_stream *)remains;
    if (gpu->stream) {
        cuda.stream_destroy(gpu->stream);
    }
    if (gpu->fusion_buffer) {
        cuda.free(gpu->fusion_buffer);
    }
    free(gpu);
}

static rondo_status open_in_context(struct keyed_stream *gpu) {
    struct keyed_worker *worker = gpu->worker;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&gpu->stream, CU_STREAM_NONBLOCKING));
    RETURN_IF_CUDA_FAILED(cuda.alloc(&gpu->fusion_buffer, 2 * worker->limits.batch_bytes));
    worker->stream = gpu->stream;
    worker->fusion_buffer = cuda_pointer(gpu->fusion_buffer);
    return RONDO_OK;
}

rondo_status keyed_stream_open(struct keyed_worker *worker) {
    struct keyed_stream *gpu = calloc(1, sizeof *gpu);
    if (!gpu) {
        return fail_no_memory("keyed operations");
    }
    gpu->remains.context = comm_gpu_context(worker->data);
    gpu->remains.release = release;
    gpu->worker = worker;
    pthread_mutex_init(&gpu->lock, NULL);
    pthread_cond_init(&gpu->changed, NULL);
    TAILQ_INIT(&gpu->launched);
    worker->gpu = gpu;
    /* Else a user's cudaFree could come between one rank's wait and its sibling's launch. */
    comm_keep_streams_in_step(worker->data);

    const struct saved_context saved = context_enter(gpu->remains.context);
    const rondo_status status = open_in_context(gpu);
    context_leave(saved);
    return status;
}

rondo_status keyed_stream_begin_batch(struct keyed_stream *gpu, const struct submissions *batch) {
    if (!gpu->has_thread) {
        gpu->is_finishing = false;
        RETURN_IF_FAILED(thread_start(&gpu->thread, "rondo-keyed-gpu", completion_main, gpu));
        gpu->has_thread = true;
        atomic_store(&gpu->worker->coordinator->may_use_gpu_buffers, true);
    }
    const struct submission *member;
    TAILQ_FOREACH(member, batch, in_list) {
        RETURN_IF_CUDA_FAILED(cuda.stream_wait_event(gpu->stream, member->event, 0));
    }
    return RONDO_OK;
}

rondo_status keyed_stream_end_batch(struct keyed_stream *gpu, struct submissions *batch) {
    struct submission *member;
    TAILQ_FOREACH(member, batch, in_list) {
        RETURN_IF_CUDA_FAILED(cuda.event_record(member->event, gpu->stream, 0));
        atomic_store(&member->is_launched, true);
        doorbell_wake(&member->launch_doorbell);
    }
    pthread_mutex_lock(&gpu->lock);
    TAILQ_CONCAT(&gpu->launched, batch, in_list);
    atomic_store(&gpu->is_busy, true);
    pthread_cond_signal(&gpu->changed);
    pthread_mutex_unlock(&gpu->lock);
    return RONDO_OK;
}

bool keyed_stream_is_idle(const struct keyed_stream *gpu) {
    return !atomic_load(&gpu->is_busy);
}

void keyed_stream_finish(struct keyed_stream *gpu) {
    if (!gpu->has_thread) {
        return;
    }
    pthread_mutex_lock(&gpu->lock);
    gpu->is_finishing = true;
    pthread_cond_signal(&gpu->changed);
    pthread_mutex_unlock(&gpu->lock);
    pthread_join(gpu->thread, NULL);
    gpu->has_thread = false;
}

void keyed_stream_close(struct keyed_stream *gpu) {
    const struct saved_context saved = context_enter(gpu->remains.context);
    struct backoff backoff = backoff_start(NULL, KEYED_GPU_LONGEST_SLEEP, true);
    while (gpu->stream && backoff.waited < KEYED_GPU_DRAIN_LIMIT &&
           cuda.stream_query(gpu->stream) == CU_ERROR_NOT_READY) {
        backoff_pause(&backoff);
    }
    context_leave(saved);
    atomic_store(&gpu->worker->coordinator->may_use_gpu_buffers, false);
    deferred_free_later(&gpu->remains);
}
