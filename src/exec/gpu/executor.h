/* Runs plans on GPUs, ordered on the caller's streams. */
#pragma once

#include "exec/executor.h"
#include "exec/gpu/kernels/protocol.h"

/* ---- The interface of exec/executor.h. progress/device.c adds the proxy's thread. ---- */

extern const struct stream_ops gpu_stream_ops;

rondo_status gpu_run_call(struct executor *executor, struct operation *operation);
rondo_status gpu_run_group(struct queue_list *queues);

/* ---- Life cycle ---- */

/* How much of the segment the executors need. */
size_t gpu_region_bytes(int rank_count, bool may_span_hosts);

bool gpu_has_proxy(const struct executor_setup *setup);

/* Called by all ranks together. Even on failure there may be an executor to close. */
rondo_status gpu_executor_open(struct gpu_executor **executor, const struct executor_setup *setup);

/* For ranks that are sure to make each call together: none outruns another in its context. */
void gpu_executor_keep_in_step(struct gpu_executor *executor);

/* All ranks are alike in this. */
struct algo_device gpu_executor_describe(const struct gpu_executor *executor);

/* Whether this host's ranks may write each other's device memory, and whether every host's may. */
bool gpu_host_has_peer_access(const struct gpu_executor *executor);
bool gpu_all_hosts_have_peer_access(const struct gpu_executor *executor);

/* The traces' name for the way to ranks on this host. */
const char *gpu_local_transport(const struct gpu_executor *executor);

bool gpu_executor_is_idle(const struct gpu_executor *executor);

/* No peer starts to use this rank's buffers after this, and a kernel that waits stays waiting. */
void gpu_executor_stop(struct gpu_executor *executor);

/*
 * Stops, waits for kernels that still use this rank's buffers, and then lets this rank's streams
 * through, now and for ever. It does not enter the driver, where it could be blocked.
 */
void gpu_executor_release_streams(struct gpu_executor *executor);

/* Whether a stream, or a kernel in its place, waits. */
bool gpu_executor_holds_streams(const struct gpu_executor *executor);

/* Whether failing the context would first wait for kernels. */
bool gpu_executor_awaits_claims(const struct gpu_executor *executor, int64_t stopped_at);

/* Like a release, but each stream runs into a failed assertion, and no further. */
void gpu_executor_fail_context(struct gpu_executor *executor, int64_t stopped_at);

/* What cannot be freed without blocking is freed later. */
void gpu_executor_close(struct gpu_executor *executor);

/* ---- Device memory: see executor_suspend and its kin ---- */

rondo_status gpu_suspend(struct gpu_executor *executor, struct deadline *deadline);
rondo_status gpu_resume(struct gpu_executor *executor, struct deadline *deadline,
                        struct text *shortage);
rondo_memory_use gpu_memory_use(const struct gpu_executor *executor);

/* ---- Arguments ---- */

/* Its stream, and its buffers, which it replaces with the addresses at which kernels see them. */
rondo_status gpu_check_operation(const struct gpu_executor *executor, struct operation *operation);
rondo_status gpu_check_scalar(const struct gpu_executor *executor, const void *scalar,
                              rondo_type type, uint64_t *address);
rondo_status gpu_check_same_capture(const struct gpu_executor *executor, rondo_stream a,
                                    rondo_stream b);

/* ---- Enqueueing ---- */

struct gpu_task {
    const struct operation *operation;
    const struct plan *plan;
    const struct plan *mapped_plan; /* NULL unless the ranks offer or decline */
    bool may_be_inline;

    /* The rest is the executor's. */
    uint8_t relay_mark;  /* enum gpu_relay_mark */
    bool awaits_receive; /* to its end, since the proxy cannot pass it all on before */
    bool is_traced;
    uint32_t buffered_messages; /* that a link holds when it has room for the last of them */
    size_t own_pieces;          /* which come first, and which the peers need not have */
    size_t shared_pieces;
    struct traced_operation traced;
};

/* The tasks of a queue run in order, and queues run side by side. */
struct gpu_queue {
    struct gpu_executor *executor;
    struct gpu_task *tasks;
    size_t task_count;

    /* The rest is the executor's. */
    int peer;       /* its rank, or -1 for the collectives */
    enum kind kind; /* of its first task */
    int number;     /* for the kernel */
    cu_stream stream;
    bool is_due;   /* for the next action */
    bool launches; /* for all the queues of its communicator */
    size_t task;   /* the first of the kernel that is being enqueued */
    size_t end_task;
    size_t piece_count; /* 0 if it has no part in that kernel */
    bool is_ordered;
    bool has_offer;
    uint32_t first_position; /* see siblings.c */
};

/* ---- For the profiler ---- */

/* Marks on the stream the beginning of an open range, or with NULL the end of the latest. */
rondo_status gpu_stamp_range(struct gpu_executor *executor, rondo_stream stream,
                             const struct span *range, const char *name);

/* Records what has run since the last call. Any thread may call it. */
void gpu_read_stamps(struct gpu_executor *executor);

/* ---- For the monitor. It does not enter the driver. ---- */

bool gpu_watch(struct executor *executor);

/* ---- For the proxy ---- */

/* Keeps the calling thread near the GPU. */
void gpu_bind_proxy(const struct gpu_executor *executor);

/*
 * Gives each link one look. If it `watches`, it then does with the kernels' waits what is otherwise
 * the monitor's work, which cannot look at the links. An error's text is the thread's last error.
 */
rondo_status gpu_forward(struct executor *executor, bool watches, bool *has_moved);

/* Whether a kernel is unfinished, or a graph could be replayed. */
bool gpu_needs_proxy(const struct gpu_executor *executor);

/* Afterwards no other thread uses the slots. */
void gpu_recall_slots(const struct gpu_executor *executor);

/* Before it stops polling: a kernel may have taken messages since the latest look. */
void gpu_trace_last_takes(struct gpu_executor *executor);
