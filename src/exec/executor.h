/*
 * The one interface to executors. A communicator holds an executor, which runs its operations in
 * one of two ways. Only the table of operations says which: progress/open.c chooses it.
 */
#pragma once

#include "exec/one_sided/one_sided.h"
#include "exec/plan_cache.h"
#include "exec/task.h"
#include "gpu/device.h"
#include "mem/window.h"
#include "monitor/health.h"
#include "peers/deadline.h"
#include "peers/segment.h"

struct gpu_executor;

/* What an executor with streams can also do. The functions that call these describe them. */
struct stream_ops {
    rondo_status (*check_operation)(const struct gpu_executor *gpu, struct operation *operation);
    rondo_status (*check_scalar)(const struct gpu_executor *gpu, const void *scalar,
                                 rondo_type type, uint64_t *address);
    rondo_status (*order_streams)(struct gpu_executor *gpu, rondo_stream later,
                                  rondo_stream earlier);
    bool (*is_idle)(const struct gpu_executor *gpu);
    void (*release)(struct gpu_executor *gpu);
    rondo_status (*suspend)(struct gpu_executor *gpu, struct deadline *deadline);
    rondo_status (*resume)(struct gpu_executor *gpu, struct deadline *deadline,
                           struct text *shortage);
    rondo_memory_use (*memory_use)(const struct gpu_executor *gpu);
    bool (*watch)(struct executor *executor);
    void (*share_buffer)(struct gpu_executor *gpu, const void *buffer, size_t bytes, bool waits);
    void (*keep_in_step)(struct gpu_executor *gpu);
    rondo_status (*stamp_range)(struct gpu_executor *gpu, rondo_stream stream,
                                const struct span *range, const char *name);
    void (*read_stamps)(struct gpu_executor *gpu);
};

struct executor_ops {
    rondo_status (*run_call)(struct executor *executor, struct operation *operation);
    /* All the queues are of this kind of executor, but they may be of several communicators. */
    rondo_status (*run_group)(struct queue_list *queues);
    rondo_status (*prepare_one_sided)(struct executor *executor,
                                      const struct operation *operation); /* or NULL */
    rondo_status (*run_one_sided)(struct executor *executor,
                                  struct operation *operation); /* or NULL */
    rondo_status (*listen_for_puts)(struct executor *executor, bool is_mapped);
    void (*finish)(struct executor *executor);    /* or NULL */
    void (*shut_down)(struct executor *executor); /* or NULL */
    void (*close)(struct executor *executor);
    const struct stream_ops *streams; /* NULL on the host */
};

/* What opening needs. All that it points to, but for the deadline, outlives the executor. */
struct executor_setup {
    const struct peer_table *peers;
    const struct placement *placement;
    const struct traced_comm *traced;
    const struct settings *settings;
    const struct algo_policy *policy;
    struct gpu_device device;
    int max_blocks;
    struct segment *segment;
    int file; /* the segment's */
    struct deadline *deadline;
    const struct transport *network;
    int ranks_per_core;
};

/* One rank's. It may be finished, released and closed before it is open. */
struct executor {
    const struct executor_ops *_Atomic ops; /* stored after `context`: a destroy may come early */
    void *context;                          /* of operations that a higher layer provides */

    /* The communicator sets these, and what the plans depend on. */
    void *owner;
    int rank;
    int rank_count;
    bool shares_its_core; /* so a wait must not spin */
    struct health *health;
    const struct settings *settings;
    const struct peer_table *peers;
    struct peer *entry; /* this rank's */
    struct stall *stall;

    const char *local_transport; /* the traces' name for the way to ranks on this host */
    uint32_t *call_counts;       /* for each queue */
    uint32_t transfer_count;
    atomic_int running_queues;        /* of blocking groups on the host */
    atomic_int error_queries_lacking; /* before the program counts as one that asks for errors */
    struct plan_cache plans;
    struct host_executor host; /* unused where kernels run the plans */
    struct gpu_executor *gpu;  /* NULL on the host */
    struct windows windows;
    struct one_sided one_sided;
};

/* ---- Calls ---- */

static inline bool executor_is_on_device(const struct executor *executor) {
    return executor->gpu != NULL;
}

/* Checks what only a device can: where the buffers lie, and the stream. */
static inline rondo_status executor_check_operation(const struct executor *executor,
                                                    struct operation *operation) {
    return executor->gpu ? executor->ops->streams->check_operation(executor->gpu, operation)
                         : RONDO_OK;
}

/* Gives the address at which the executor will read a PreMulSum scalar. */
static inline rondo_status executor_check_scalar(const struct executor *executor,
                                                 const void *scalar, rondo_type type,
                                                 uint64_t *address) {
    if (executor->gpu) {
        return executor->ops->streams->check_scalar(executor->gpu, scalar, type, address);
    }
    *address = (uintptr_t)scalar;
    return RONDO_OK;
}

/*
 * Returns when the operation is done on the host, or enqueued on a device. While requests are
 * unfinished it does nothing and gives RONDO_IN_PROGRESS: the call must then run as a group.
 */
static inline rondo_status executor_run_call(struct executor *executor,
                                             struct operation *operation) {
    return executor->ops->run_call(executor, operation);
}

/* In the rank's context: makes a stream wait for another, and for the rank's earlier operations. */
static inline rondo_status executor_order_streams(struct executor *executor, rondo_stream later,
                                                  rondo_stream earlier) {
    return executor->ops->streams->order_streams(executor->gpu, later, earlier);
}

/* Enqueues those of a group's queues that are on devices, and takes them off the list. */
rondo_status executor_enqueue_group(struct queue_list *queues);

/* Runs the queues that are left after that, and returns when they are done. */
static inline rondo_status executor_run_group(struct queue_list *queues) {
    return TAILQ_EMPTY(queues) ? RONDO_OK
                               : queue_executor(TAILQ_FIRST(queues))->ops->run_group(queues);
}

/*
 * For a window's buffer, so that even the first collective uses it in place. All ranks call it, and
 * once all have, each calls it again with `waits`.
 */
static inline void executor_share_buffer(struct executor *executor, const void *buffer,
                                         size_t bytes, bool waits) {
    if (executor->gpu) {
        executor->ops->streams->share_buffer(executor->gpu, buffer, bytes, waits);
    }
}

/*
 * Before any peer can know of a window. On the host it is called once more if the ranks of this
 * host turn out not to have mapped it.
 */
static inline rondo_status executor_listen_for_puts(struct executor *executor, bool is_mapped) {
    atomic_store(&executor->one_sided.is_in_use, true);
    return executor->ops->listen_for_puts(executor, is_mapped);
}

/* At the call, whether or not that is in a group. */
static inline rondo_status executor_prepare_one_sided(struct executor *executor,
                                                      const struct operation *operation) {
    if (UNLIKELY(!atomic_load(&executor->one_sided.is_in_use))) {
        atomic_store(&executor->one_sided.is_in_use, true);
    }
    return executor->ops->prepare_one_sided ? executor->ops->prepare_one_sided(executor, operation)
                                            : RONDO_OK;
}

/* As executor_run_call. On a device it always runs as a group. */
static inline rondo_status executor_run_one_sided(struct executor *executor,
                                                  struct operation *operation) {
    return executor->ops->run_one_sided ? executor->ops->run_one_sided(executor, operation)
                                        : RONDO_IN_PROGRESS;
}

/* ---- The life cycle ---- */

/* Whether its streams have got past all that was enqueued. */
static inline bool executor_is_idle(const struct executor *executor) {
    return !executor->gpu || executor->ops->streams->is_idle(executor->gpu);
}

/* Waits for unfinished requests, and after an error also for other threads' groups. */
static inline void executor_finish(struct executor *executor) {
    if (executor->ops && executor->ops->finish) {
        executor->ops->finish(executor);
    }
}

/*
 * After an error: keeps kernels and puts away from this rank's buffers, and lets its streams
 * through for good. It does not enter the driver, where it could be blocked.
 */
static inline void executor_release_streams(struct executor *executor) {
    one_sided_close_windows(&executor->one_sided);
    windows_set_abort_flag(&executor->windows);
    if (executor->gpu) {
        executor->ops->streams->release(executor->gpu);
    }
}

/* After the rank has departed. Refuses further puts and requests, and ends the proxy once it has
 * finished the rest. */
static inline void executor_shut_down(struct executor *executor) {
    one_sided_close_windows(&executor->one_sided);
    if (executor->ops && executor->ops->shut_down) {
        executor->ops->shut_down(executor);
    }
}

/* Call it once nothing else uses the executor, and before the network closes. */
void executor_leave_network(struct executor *executor);

/* Close the network first. What cannot be freed without blocking is freed later. */
void executor_close(struct executor *executor);

/* ---- Device memory. On the host there is none. ---- */

/* Frees what it can. All ranks call it together, once none has work enqueued. */
static inline rondo_status executor_suspend(struct executor *executor, struct deadline *deadline) {
    return executor->gpu ? executor->ops->streams->suspend(executor->gpu, deadline) : RONDO_OK;
}

/* All ranks call it together. If any lacks memory, all stay suspended, and `shortage` says why. */
static inline rondo_status executor_resume(struct executor *executor, struct deadline *deadline,
                                           struct text *shortage) {
    return executor->gpu ? executor->ops->streams->resume(executor->gpu, deadline, shortage)
                         : RONDO_OK;
}

static inline rondo_memory_use executor_memory_use(const struct executor *executor) {
    if (!executor->gpu) {
        return (rondo_memory_use){0};
    }
    rondo_memory_use use = executor->ops->streams->memory_use(executor->gpu);
    use.persistent_bytes += atomic_load(&executor->windows.device_bytes);
    return use;
}

/* ---- For the monitor ---- */

/*
 * Reports what streams wait for, and after an error holds them or fails their context. It never
 * blocks. True while a stream waits.
 */
static inline bool executor_watch(struct executor *executor) {
    return executor->gpu && executor->ops->streams->watch(executor);
}

/* A program that asks for its communicator's errors gets more time to act on one. */
static inline void executor_note_error_query(struct executor *executor) {
    if (atomic_load_explicit(&executor->error_queries_lacking, memory_order_relaxed) > 0) {
        atomic_fetch_sub(&executor->error_queries_lacking, 1);
    }
}

/* ---- For keyed operations and the profiler. On the host these do nothing. ---- */

/* For ranks that are sure to make each call together: none outruns another in its context. */
static inline void executor_keep_in_step(struct executor *executor) {
    if (executor->gpu) {
        executor->ops->streams->keep_in_step(executor->gpu);
    }
}

/* Marks on the stream the beginning of an open range, or with NULL the end of the latest. */
static inline rondo_status executor_stamp_range(struct executor *executor, rondo_stream stream,
                                                const struct span *range, const char *name) {
    return executor->gpu ? executor->ops->streams->stamp_range(executor->gpu, stream, range, name)
                         : RONDO_OK;
}

/* Records what has run on streams since the last call. Any thread may call it. */
static inline void executor_read_stamps(const struct executor *executor) {
    if (executor->gpu) {
        executor->ops->streams->read_stamps(executor->gpu);
    }
}

/* ---- For the executors themselves ---- */

/* Such a send meets its receive in the same group. Tagged ones are matched like any others. */
static inline bool task_is_with_self(const struct task *task) {
    const struct operation *operation = &task->operation;
    return kind_is_transfer(operation->kind) && operation->root == task->executor->rank &&
           !operation->is_tagged && !operation->is_one_sided;
}

/* Finds the operation's schedule, reads its scalar, and saves its input if need be. */
rondo_status executor_prepare_on_host(struct executor *executor, struct operation *operation,
                                      const struct host_schedule **schedule);

/* Gives the operation its number and signature. A send and its receive get the same. */
static inline void executor_sign(struct executor *executor, struct operation *operation) {
    struct signature *signature = &operation->signature;
    const size_t queue = queue_number(operation->kind, operation->root, executor->rank_count);
    signature->count = operation->count;
    signature->call = ++executor->call_counts[queue];
    signature->shape =
        signature_shape(operation->kind, operation->type, operation->op, operation->root);
    if (kind_is_transfer(operation->kind)) {
        history_add(&executor->entry->calls.transfers, ++executor->transfer_count, signature);
        signature->shape = signature_shape(KIND_SEND, operation->type, OP_COPY, 0);
    } else {
        history_add(&executor->entry->calls.collectives, signature->call, signature);
    }
}
