/* One-sided calls on a GPU. exec/one_sided has what they share with the host's. */
#pragma once

#include "exec/executor.h"
#include "exec/gpu/kernels/one_sided_protocol.h"
#include "exec/one_sided/staging.h"
#include "transport/gpu/memory.h"

/* A rank gets this with its first window or one-sided call. */
struct gpu_one_sided {
    struct remains remains;
    atomic_int references; /* the executor's, and the landing thread's */
    struct one_sided *shared;
    struct gpu_one_sided_rank for_kernels;
    struct pinned boards; /* of all that it maps */
    size_t first_board;   /* as an offset among the host's */
    size_t own_board;     /* likewise */
    int rank_count;

    /* If some peer needs a link */
    struct pinned rings;
    struct put_staging staging;
    size_t packet_bytes;
    cu_function landing_kernel;
    struct doorbell landing_doorbell;
    atomic_bool is_closed;

    /* The rank, plus 1, whose put a call is waiting to see enqueued; or 0. */
    atomic_int awaited_sibling;
};

/* ---- resources.c ---- */

/* It does nothing the second time. */
rondo_status gpu_one_sided_open(struct executor *executor);

/* These three accept NULL. After a release, this opens the gates. */
void gpu_one_sided_open_gates(const struct gpu_one_sided *own);

/* Ends the landing thread, and does not wait for it. */
void gpu_one_sided_close(struct gpu_one_sided *own);

/* Only for a deferred free to call. */
void gpu_one_sided_release(struct gpu_one_sided *own);

/* ---- enqueue.c: each queue has one rank's one-sided tasks ---- */

rondo_status gpu_one_sided_run(const struct queue_list *queues, size_t count);

/* ---- watch.c ---- */

bool gpu_one_sided_is_waiting(const struct gpu_executor *executor);

/* If so, this reports the wait, as watch_streams does others. */
void gpu_one_sided_watch(struct executor *executor, double timeout);
