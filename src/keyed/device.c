#include "keyed/device.h"

#include "comm/health.h"
#include "gpu/context.h"
#include "transport/gpu/reaper.h"
#include "util/backoff.h"
#include "util/system.h"

#include <stdlib.h>

#define LONGEST_SLEEP (500 * MICROSECOND)
/* The stream may be stuck behind one of the user's, which an abort must not wait for. */
#define TIME_TO_DRAIN (1 * SECOND)

struct device {
    struct remains remains;
    struct session *session;
    cu_stream stream;
    cu_address fusion_memory;
    pthread_t thread;
    bool has_thread;

    pthread_mutex_t lock;
    pthread_cond_t changed;
    struct queue launched;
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

rondo_status device_mark_input(struct submission *submission, cu_context context,
                               cu_stream stream) {
    submission->context = context;
    const struct context_visit visit = context_enter(context);
    const rondo_status status = mark_input(submission, stream);
    context_leave(visit);
    return status;
}

/* The error is read after the event: a stream that is let go reaches its events too. */
static rondo_status await_result(const struct device *device, const struct submission *submission) {
    rondo_comm *data = device->session->data;
    struct backoff backoff = backoff_start(NULL, LONGEST_SLEEP, true);
    for (;;) {
        const cu_result result = cuda.event_query(submission->event);
        RETURN_IF_FAILED(comm_status(data));
        if (result != CU_ERROR_NOT_READY) {
            return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "a keyed operation");
        }
        if (session_was_aborted(device->session)) {
            session_pass_on_failure(device->session, data);
            comm_release_streams_if_failed(data);
        }
        backoff_pause(&backoff);
    }
}

static void complete_in_order(const struct device *device, struct queue *launched) {
    struct session *session = device->session;
    while (launched->first) {
        const rondo_status status = await_result(device, launched->first);
        if (status != RONDO_OK) {
            manager_fail(session->manager, session->generation, status, rondo_last_error());
            manager_fail_submissions(session->manager, launched);
            return;
        }
        struct queue finished = {0};
        queue_push(&finished, queue_pop(launched));
        submissions_succeed(&finished);
    }
}

/* The manager's own thread cannot do this, since it may be waiting in a round. */
static void *completer_main(void *argument) {
    struct device *device = argument;
    is_keyed_thread = true;
    context_enter(device->remains.context);
    for (;;) {
        struct queue launched = {0};
        pthread_mutex_lock(&device->lock);
        while (!device->launched.first && !device->is_finishing) {
            pthread_cond_wait(&device->changed, &device->lock);
        }
        queue_take_all(&launched, &device->launched);
        pthread_mutex_unlock(&device->lock);
        if (!launched.first) {
            return NULL;
        }
        complete_in_order(device, &launched);
    }
}

static void release(struct remains *remains) {
    struct device *device = (struct device *)remains;
    if (device->stream) {
        cuda.stream_destroy(device->stream);
    }
    if (device->fusion_memory) {
        cuda.free(device->fusion_memory);
    }
    free(device);
}

static rondo_status open_in_context(struct device *device) {
    struct session *session = device->session;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&device->stream, CU_STREAM_NONBLOCKING));
    RETURN_IF_CUDA_FAILED(cuda.alloc(&device->fusion_memory, 2 * session->limits.batch_bytes));
    session->fusion_memory = cuda_pointer(device->fusion_memory);
    RETURN_IF_FAILED(thread_start(&device->thread, "rondo-keyed-gpu", completer_main, device));
    device->has_thread = true;
    return RONDO_OK;
}

rondo_status device_open(struct session *session) {
    struct device *device = calloc(1, sizeof *device);
    if (!device) {
        return fail_no_memory("keyed operations");
    }
    device->remains.context = session->data->options.device.context;
    device->remains.release = release;
    device->session = session;
    pthread_mutex_init(&device->lock, NULL);
    pthread_cond_init(&device->changed, NULL);
    session->device = device;
    atomic_store(&session->manager->may_use_gpu_buffers, true);
    /* Else a user's cudaFree could come between one rank's wait and its sibling's launch. */
    gpu_executor_keep_in_step(session->data->gpu);

    const struct context_visit visit = context_enter(device->remains.context);
    const rondo_status status = open_in_context(device);
    context_leave(visit);
    return status;
}

cu_stream device_stream(const struct device *device) {
    return device->stream;
}

rondo_status device_await_inputs(const struct device *device, const struct queue *batch) {
    for (const struct submission *member = batch->first; member; member = member->next) {
        RETURN_IF_CUDA_FAILED(cuda.stream_wait_event(device->stream, member->event, 0));
    }
    return RONDO_OK;
}

rondo_status device_follow(struct device *device, struct queue *batch) {
    for (struct submission *member = batch->first; member; member = member->next) {
        RETURN_IF_CUDA_FAILED(cuda.event_record(member->event, device->stream, 0));
        submission_note_launch(member);
    }
    pthread_mutex_lock(&device->lock);
    queue_take_all(&device->launched, batch);
    pthread_cond_signal(&device->changed);
    pthread_mutex_unlock(&device->lock);
    return RONDO_OK;
}

void device_finish(struct device *device) {
    pthread_mutex_lock(&device->lock);
    device->is_finishing = true;
    pthread_cond_signal(&device->changed);
    pthread_mutex_unlock(&device->lock);
    if (device->has_thread) {
        pthread_join(device->thread, NULL);
    }
}

void device_close(struct device *device) {
    const struct context_visit visit = context_enter(device->remains.context);
    struct backoff backoff = backoff_start(NULL, LONGEST_SLEEP, true);
    while (device->stream && backoff.waited < TIME_TO_DRAIN &&
           cuda.stream_query(device->stream) == CU_ERROR_NOT_READY) {
        backoff_pause(&backoff);
    }
    context_leave(visit);
    atomic_store(&device->session->manager->may_use_gpu_buffers, false);
    reaper_defer(&device->remains);
}
