/* Device operations and ranges, timed on the GPU for the profiler (see stamp_protocol.h). */
#pragma once

#include "exec/gpu/executor.h"
#include "exec/gpu/kernels/stamp_protocol.h"
#include "transport/gpu/memory.h"

enum {
    STAMPED_STREAMS = 32 /* further ones share the last number */
};

/* What a graph's stamps stand for. It lasts as long as the executor. */
struct captured_origin {
    struct captured_origin *next;
    struct profiled_operation *profiled; /* or NULL */
    struct event event;
    char text[];
};

struct gpu_task_work;
struct open_stamp;

struct stamps {
    const struct traced_comm *comm;
    struct pinned log;
    cu_address counter;

    /* The enqueueing thread's */
    struct captured_origin *_Atomic captured; /* its store publishes them to the reader */
    cu_stream streams[STAMPED_STREAMS];
    int stream_count;
    unsigned calibrated_session;
    int calibrations_left;
    int64_t doubt;                   /* of the best measurement */
    _Atomic int64_t measured_offset; /* for the reader to take; 0 if there is none */

    /* The reader's, which is whoever holds the lock */
    pthread_mutex_t reader_lock;
    uint64_t read;
    unsigned read_generation; /* stamps from before a trace are not its loss */
    int64_t offset;           /* from the GPU's clock to the host's; 0 while unknown */
    struct open_stamp *open;
};

/* stamps.c. These are called in the executor's context. */
rondo_status stamps_open(struct stamps *stamps, const struct traced_comm *comm);
void stamps_close(struct stamps *stamps);

/* Around the enqueueing of a call or group, while tracing is on. */
void stamps_enter(struct gpu_queue *queues, size_t queue_count);
void stamps_leave(struct gpu_queue *queues, size_t queue_count);

/* For a task that `is_traced`. The kernel stamps it by itself. */
rondo_status stamps_find_origin(struct gpu_executor *executor, struct gpu_task *task,
                                struct gpu_task_work *entry);

/* stamp_reader.c */
void stamps_forget_open(struct stamps *stamps);
