/* The mock's streams, events and graphs. A graph is a plain list: it has no branches. */
#include "exec/gpu/kernels/ferry_protocol.h"
#include "exec/gpu/kernels/stamp_protocol.h"
#include "mock.h"
#include "util/clock.h"
#include "util/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

#pragma GCC diagnostic ignored "-Wunused-parameter"
/* NOLINTBEGIN(misc-unused-parameters,readability-non-const-parameter): the driver's signatures */

struct command {
    void (*run)(const struct command *command);
    struct ferry_job job; /* a copy or a fill uses its `load` */
    struct stamp_job stamp;
    struct gpu_job meeting;
    cu_address address;
    uint32_t value;
    size_t value_bytes;
    cu_event event;    /* in a graph: to record, or with `run`, to wait for */
    cu_stream awaited; /* until it has finished `awaited_count` commands */
    size_t awaited_count;
    struct command *next;
};

struct commands {
    struct command *first;
    struct command *last;
};

struct cu_graph_handle {
    struct commands commands;
    void (*forget)(void *data);
    void *data;
    int holders;
};

/* Streams are never freed. One lock guards everything here, except while a command runs. */
struct cu_stream_handle {
    struct commands commands;
    size_t enqueued;
    size_t finished;
    pthread_cond_t has_work;
    cu_graph capture;
    uint64_t capture_id;
    struct cu_stream_handle *next;
};

struct cu_event_handle {
    cu_stream stream;
    size_t count;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progress = PTHREAD_COND_INITIALIZER;
static cu_stream streams;
static atomic_int sticky_error; /* after which nothing more runs */

static void *allocate(size_t bytes) {
    void *memory = calloc(1, bytes);
    if (!memory) {
        abort();
    }
    return memory;
}

static void append(struct commands *list, struct command command) {
    struct command *copy = allocate(sizeof *copy);
    *copy = command;
    copy->next = NULL;
    *(list->first ? &list->last->next : &list->first) = copy;
    list->last = copy;
}

static void await_count(cu_stream stream, size_t count) {
    pthread_mutex_lock(&lock);
    while (stream && stream->finished < count) {
        pthread_cond_wait(&progress, &lock);
    }
    pthread_mutex_unlock(&lock);
}

/* ---- Commands ---- */

static void copy_rows(const struct ferry_copy *copy) {
    for (size_t row = 0; copy->row_bytes > 0 && row < copy->row_count; row++) {
        memmove(mock_pointer(copy->to + row * copy->to_stride),
                mock_pointer(copy->from + row * copy->from_stride), copy->row_bytes);
    }
}

static void run_copy(const struct command *command) {
    copy_rows(&command->job.load);
}

static void run_fill(const struct command *command) {
    char *memory = mock_pointer(command->address);
    const size_t bytes = command->job.load.row_bytes;
    memcpy(memory, &command->value, min_size(command->value_bytes, bytes));
    for (size_t filled = command->value_bytes; filled < bytes; filled *= 2) {
        memcpy(memory + filled, memory, min_size(filled, bytes - filled));
    }
}

static void run_ferry_kernel(const struct command *command) {
    const struct ferry_job *job = &command->job;
    struct ferry_berth *berth = (struct ferry_berth *)mock_pointer(job->berth);
    const uint8_t released = __atomic_load_n(&berth->gate.released, __ATOMIC_ACQUIRE);
    if (released == GPU_RELEASED_TO_FAIL) {
        sticky_error = MOCK_ASSERTION_FAILED;
    }
    if (released != GPU_NOT_RELEASED) {
        return;
    }
    if (job->has_ticket) {
        berth->ticket = job->ticket;
        __atomic_store_n(&berth->gate.open, 0, __ATOMIC_RELAXED);
    }
    if (job->scalar_bytes > 0) {
        memcpy(&berth->ticket.scalar, mock_pointer(job->scalar_address), job->scalar_bytes);
    }
    copy_rows(&job->unload);
    copy_rows(&job->load);
}

static void run_stamp_kernel(const struct command *command) {
    const struct stamp_job *job = &command->stamp;
    struct stamp_log *log = (struct stamp_log *)mock_pointer(job->log);
    struct gpu_stamp stamp = job->stamp;
    stamp.time = clock_now() + 12345 * SECOND;
    if (!job->counter) {
        __atomic_store_n(&log->clock_reading, stamp.time, __ATOMIC_RELEASE);
        return;
    }
    const uint64_t number = atomic_fetch_add((_Atomic uint64_t *)mock_pointer(job->counter), 1) + 1;
    stamp.call = job->call ? *(uint32_t *)mock_pointer(job->call) : 0;
    stamp.arrived = job->arrived ? *(int64_t *)mock_pointer(job->arrived) : 0;
    struct gpu_stamp *place = &log->stamps[number % STAMP_LOG_LENGTH];
    memcpy(&place->time, &stamp.time, sizeof stamp - sizeof stamp.number);
    __atomic_store_n(&place->number, number, __ATOMIC_RELEASE);
}

/* Of one round. The last rank to come opens the gates, whatever the signatures are. */
static void run_meeting_kernel(const struct command *command) {
    const struct gpu_job *job = &command->meeting;
    struct gpu_signals *all = (struct gpu_signals *)mock_pointer(job->signals);
    struct gpu_signals *own = &all[job->rank];
    uint32_t *arrivals = (uint32_t *)mock_pointer(job->venues);
    __atomic_store_n(&own->latest[0].count, job->heading.signed_as.count, __ATOMIC_SEQ_CST);
    __atomic_store_n(&own->latest[0].shape, job->heading.signed_as.shape, __ATOMIC_SEQ_CST);
    __atomic_add_fetch(&own->meetings[0], 1, __ATOMIC_SEQ_CST);
    __atomic_store_n(&own->gates[0].open, 0, __ATOMIC_SEQ_CST);
    if (__atomic_add_fetch(arrivals, 1, __ATOMIC_SEQ_CST) % (uint32_t)job->member_count == 0) {
        for (int rank = 0; rank < job->member_count; rank++) {
            __atomic_store_n(&all[rank].gates[0].open, 1, __ATOMIC_SEQ_CST);
        }
    }
}

static void run_write(const struct command *command) {
    atomic_store((atomic_uint *)mock_pointer(command->address), command->value);
}

static void run_wait(const struct command *command) {
    for (int64_t nap = 20 * MICROSECOND;
         !sticky_error &&
         atomic_load((atomic_uint *)mock_pointer(command->address)) < command->value;
         nap += nap < MILLISECOND ? nap / 8 : 0) {
        clock_sleep(nap);
    }
}

static void run_wait_for_event(const struct command *command) {
    await_count(command->awaited, command->awaited_count);
}

/* ---- Streams ---- */

static void *stream_main(void *argument) {
    cu_stream stream = argument;
    pthread_mutex_lock(&lock);
    for (;;) {
        struct command *command = stream->commands.first;
        if (!command) {
            pthread_cond_wait(&stream->has_work, &lock);
            continue;
        }
        stream->commands.first = command->next;
        pthread_mutex_unlock(&lock);
        if (!sticky_error) {
            command->run(command);
        }
        free(command);
        pthread_mutex_lock(&lock);
        stream->finished++;
        pthread_cond_broadcast(&progress);
    }
    return NULL;
}

cu_result cuStreamCreate(cu_stream *stream, unsigned flags) {
    cu_stream made = allocate(sizeof *made);
    pthread_cond_init(&made->has_work, NULL);
    pthread_mutex_lock(&lock);
    made->next = streams;
    streams = made;
    pthread_mutex_unlock(&lock);
    pthread_t thread;
    if (pthread_create(&thread, NULL, stream_main, made) != 0) {
        abort();
    }
    pthread_setname_np(thread, "mock-stream"); /* else it counts as one of the library's */
    pthread_detach(thread);
    *stream = made;
    return CU_SUCCESS;
}

cu_result cuStreamDestroy_v2(cu_stream stream) {
    return CU_SUCCESS;
}

static void enqueue_locked(cu_stream stream, struct command command) {
    if (stream->capture) {
        append(&stream->capture->commands, command);
    } else if (!command.run) {
        *command.event = (struct cu_event_handle){stream, stream->enqueued};
    } else {
        if (command.event) {
            command.awaited = command.event->stream;
            command.awaited_count = command.event->count;
        }
        append(&stream->commands, command);
        stream->enqueued++;
        pthread_cond_signal(&stream->has_work);
    }
}

static cu_result enqueue(cu_stream stream, struct command command) {
    pthread_mutex_lock(&lock);
    enqueue_locked(stream, command);
    pthread_mutex_unlock(&lock);
    return CU_SUCCESS;
}

cu_result cuStreamQuery(cu_stream stream) {
    pthread_mutex_lock(&lock);
    const bool is_idle = stream->finished == stream->enqueued;
    pthread_mutex_unlock(&lock);
    return is_idle ? sticky_error : CU_ERROR_NOT_READY;
}

cu_result cuStreamSynchronize(cu_stream stream) {
    pthread_mutex_lock(&lock);
    const size_t count = stream->enqueued;
    pthread_mutex_unlock(&lock);
    await_count(stream, count);
    return sticky_error;
}

void mock_drain_streams(void) {
    pthread_mutex_lock(&lock);
    cu_stream stream = streams;
    pthread_mutex_unlock(&lock);
    for (; stream; stream = stream->next) {
        cuStreamSynchronize(stream);
    }
}

cu_result cuLaunchKernel(cu_function function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                         unsigned block_x, unsigned block_y, unsigned block_z,
                         unsigned shared_bytes, cu_stream stream, void **arguments, void **extra) {
    if (!function) {
        return MOCK_NOT_SUPPORTED;
    }
    if (function == MOCK_COPY_KERNEL) {
        return CU_SUCCESS;
    }
    if (function == MOCK_MEETING_KERNEL) {
        const struct gpu_job *job = arguments[0];
        return enqueue(stream, (struct command){.run = run_meeting_kernel, .meeting = *job});
    }
    if (function == MOCK_STAMP_KERNEL) {
        const struct stamp_job *job = arguments[0];
        return enqueue(stream, (struct command){.run = run_stamp_kernel, .stamp = *job});
    }
    const struct ferry_job *job = arguments[0];
    return enqueue(stream, (struct command){.run = run_ferry_kernel, .job = *job});
}

cu_result cuMemcpyAsync(cu_address to, cu_address from, size_t bytes, cu_stream stream) {
    const struct ferry_copy copy = {.from = from, .to = to, .row_bytes = bytes, .row_count = 1};
    return enqueue(stream, (struct command){.run = run_copy, .job.load = copy});
}

static cu_result fill(cu_address to, unsigned value, size_t value_bytes, size_t count,
                      cu_stream stream) {
    return enqueue(stream, (struct command){.run = run_fill,
                                            .job.load.row_bytes = count * value_bytes,
                                            .address = to,
                                            .value = value,
                                            .value_bytes = value_bytes});
}

cu_result cuMemsetD8Async(cu_address to, unsigned char value, size_t bytes, cu_stream stream) {
    return fill(to, value, 1, bytes, stream);
}

cu_result cuMemsetD32Async(cu_address to, unsigned value, size_t count, cu_stream stream) {
    return fill(to, value, sizeof value, count, stream);
}

cu_result cuStreamBatchMemOp_v2(cu_stream stream, unsigned count, cu_memory_op *operations,
                                unsigned flags) {
    for (const cu_memory_op *op = operations; op < operations + count; op++) {
        enqueue(stream, (struct command){.run = op->operation == CU_MEMORY_OP_WAIT_32 ? run_wait
                                                                                      : run_write,
                                         .address = op->address,
                                         .value = (uint32_t)op->value});
    }
    return CU_SUCCESS;
}

/* ---- Events. In a capture only the external ones matter, since a graph is in order anyway. ----
 */

cu_result cuEventCreate(cu_event *event, unsigned flags) {
    *event = allocate(sizeof **event);
    return CU_SUCCESS;
}

cu_result cuEventDestroy_v2(cu_event event) {
    free(event);
    return CU_SUCCESS;
}

cu_result cuEventQuery(cu_event event) {
    pthread_mutex_lock(&lock);
    const bool is_reached = !event->stream || event->stream->finished >= event->count;
    pthread_mutex_unlock(&lock);
    return is_reached ? sticky_error : CU_ERROR_NOT_READY;
}

cu_result cuEventRecordWithFlags(cu_event event, cu_stream stream, unsigned flags) {
    if (stream->capture && flags != CU_EVENT_EXTERNAL) {
        return CU_SUCCESS;
    }
    return enqueue(stream, (struct command){.event = event});
}

cu_result cuStreamWaitEvent(cu_stream stream, cu_event event, unsigned flags) {
    if (stream->capture && flags != CU_EVENT_EXTERNAL) {
        return CU_SUCCESS;
    }
    return enqueue(stream, (struct command){.run = run_wait_for_event, .event = event});
}

/* ---- Graphs. Each can keep one user object, and its executable form is itself. ---- */

cu_result cuStreamBeginCapture_v2(cu_stream stream, int mode) {
    static _Atomic uint64_t captures;
    stream->capture = allocate(sizeof *stream->capture);
    stream->capture->holders = 1;
    stream->capture_id = ++captures;
    return CU_SUCCESS;
}

cu_result cuStreamEndCapture(cu_stream stream, cu_graph *graph) {
    *graph = stream->capture;
    stream->capture = NULL;
    return CU_SUCCESS;
}

cu_result cuStreamGetCaptureInfo_v2(cu_stream stream, int *state, uint64_t *id, void *graph,
                                    void *nodes, size_t *node_count) {
    *state = stream->capture ? CU_CAPTURE_ACTIVE : 0;
    if (id) {
        *id = stream->capture_id;
        *(cu_graph *)graph = stream->capture;
    }
    return CU_SUCCESS;
}

cu_result cuUserObjectCreate(void **object, void *data, void (*destroy)(void *),
                             unsigned references, unsigned flags) {
    cu_graph holder = allocate(sizeof *holder);
    holder->forget = destroy;
    holder->data = data;
    *object = holder;
    return CU_SUCCESS;
}

cu_result cuGraphRetainUserObject(void *graph, void *object, unsigned references, unsigned flags) {
    cu_graph keeper = graph;
    cu_graph holder = object;
    if (keeper->forget) {
        return MOCK_NOT_SUPPORTED;
    }
    keeper->forget = holder->forget;
    keeper->data = holder->data;
    free(holder);
    return CU_SUCCESS;
}

cu_result cuGraphInstantiateWithFlags(cu_graph_exec *exec, cu_graph graph,
                                      unsigned long long flags) {
    graph->holders++;
    *exec = (cu_graph_exec)graph;
    return CU_SUCCESS;
}

cu_result cuGraphLaunch(cu_graph_exec exec, cu_stream stream) {
    pthread_mutex_lock(&lock);
    for (const struct command *each = ((cu_graph)exec)->commands.first; each; each = each->next) {
        enqueue_locked(stream, *each);
    }
    pthread_mutex_unlock(&lock);
    return CU_SUCCESS;
}

cu_result cuGraphDestroy(cu_graph graph) {
    if (--graph->holders > 0) {
        return CU_SUCCESS;
    }
    while (graph->commands.first) {
        struct command *command = graph->commands.first;
        graph->commands.first = command->next;
        free(command);
    }
    if (graph->forget) {
        graph->forget(graph->data);
    }
    free(graph);
    return CU_SUCCESS;
}

cu_result cuGraphExecDestroy(cu_graph_exec exec) {
    return cuGraphDestroy((cu_graph)exec);
}

/* NOLINTEND(misc-unused-parameters,readability-non-const-parameter) */
