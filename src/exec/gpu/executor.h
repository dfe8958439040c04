/* Runs mapped plans and transfers on GPUs, ordered on the caller's streams. */
#pragma once

#include "exec/executor.h"
#include "exec/gpu/kernels/protocol.h"

/* ---- The interface of exec/executor.h, on which the staging executor builds too ---- */

extern const struct executor_ops gpu_executor_ops;
extern const struct stream_ops gpu_stream_ops;

/* ---- Life cycle ---- */

/* The largest that keeps pinned memory bounded when a group has a transfer with every rank. */
size_t ferry_message_bytes(int rank_count, size_t slot_bytes);

/* How much of the segment the executors need. */
size_t gpu_region_bytes(int rank_count);

/*
 * Called by all ranks together. Even on failure there may be an executor to close. With
 * `message_bytes`, into which the host executor cuts a transfer, it uses the ferry and no region.
 */
rondo_status gpu_executor_open(struct gpu_executor **executor, const struct executor_setup *setup,
                               size_t message_bytes);

/* For ranks that are sure to make each call together: none outruns another in its context. */
void gpu_executor_keep_in_step(struct gpu_executor *executor);

bool gpu_executor_is_idle(const struct gpu_executor *executor);

/* No kernel, of any rank, starts to use this rank's buffers after this. */
void gpu_executor_stop(struct gpu_executor *executor);

/*
 * After a stop: waits briefly for kernels that still use this rank's buffers, then lets this rank's
 * streams through, now and for ever. Neither call enters the driver, where it could be blocked.
 */
void gpu_executor_release_streams(struct gpu_executor *executor);

/* Whether a stream, or a kernel in its place, waits at a closed gate or is about to. */
bool gpu_executor_holds_streams(const struct gpu_executor *executor);

/* Whether failing the context would first wait for kernels. */
bool gpu_executor_awaits_claims(const struct gpu_executor *executor, int64_t stopped_at);

/* Like a release, but each stream runs into a failed assertion, and no further. */
void gpu_executor_fail_context(struct gpu_executor *executor, int64_t stopped_at);

/* What cannot be freed without blocking is freed later. */
void gpu_executor_close(struct gpu_executor *executor);

/* ---- Arguments ---- */

/* Its buffers and its stream. */
rondo_status gpu_check_operation(const struct gpu_executor *executor,
                                 const struct operation *operation);
rondo_status gpu_check_scalar(const struct gpu_executor *executor, const void *scalar,
                              rondo_type type, uint64_t *address);
rondo_status gpu_check_same_capture(const struct gpu_executor *executor, rondo_stream a,
                                    rondo_stream b);

/* ---- Enqueueing ---- */

/* Where a task's buffer is found, by its own rank and by the others. */
struct gpu_placement {
    cu_address address;
    struct gpu_buffer shared;
};

struct gpu_task {
    const struct operation *operation;
    const struct plan *plan; /* NULL for a transfer, and on the ferry */

    /* The rest is the executor's. */
    struct gpu_placement input;
    struct gpu_placement output;
    struct tiling tiling;
    bool is_eager;
    bool uses_trays;
    bool musters;
    bool waits_in_kernel;
    uint32_t linger_cycles;
    bool is_traced;
    struct traced_operation traced;
};

/* The tasks of a lane run in order, and lanes run side by side. */
struct gpu_lane {
    struct gpu_executor *executor;
    struct gpu_task *tasks;
    size_t task_count;

    /* The rest is the executor's. */
    int number;
    cu_stream stream;
    size_t task;
    size_t phase;
    bool needs_siblings; /* to have launched their side of this phase */
    bool is_due;         /* for its next step */
};

/* ---- For the profiler ---- */

/* Marks on the stream the beginning of an open range, or with NULL the end of the latest. */
rondo_status gpu_stamp_range(struct gpu_executor *executor, rondo_stream stream,
                             const struct span *range, const char *name);

/* Records what has run since the last call. One thread at a time may call it. */
void gpu_read_stamps(struct gpu_executor *executor);

/* ---- What the monitor looks for, without entering the driver ---- */

bool gpu_watch(struct executor *executor);

struct gpu_disagreement {
    bool is_transfer; /* then the sender comes first */
    int count;
    int ranks[GPU_MAX_RANKS];
    struct signature signatures[GPU_MAX_RANKS];
};

bool gpu_find_disagreement(const struct gpu_executor *executor,
                           struct gpu_disagreement *disagreement);

struct gpu_wait {
    enum kind kind;
    struct signature signature; /* its number counts executions, so each replay has a new one */
    int peer;
    bool has_called;
    bool peer_is_gone;
    bool is_running;   /* a kernel is at work on it */
    uint64_t blockers; /* a bit for each rank that any lane waits for to call */
    bool is_settled;   /* nothing but a call by one of them can get this rank further */
    uint64_t progress; /* changes whenever this rank's kernels get further */
};

/* Of all that this rank's streams wait for, finds what is most likely to hold them up. */
bool gpu_find_wait(const struct gpu_executor *executor, struct gpu_wait *wait);
