/* The ferry, as the files of this folder see it. */
#pragma once

#include "exec/gpu/kernels/ferry_protocol.h"
#include "exec/gpu/state.h"

#define FERRY_LARGEST_LOAD (4 * MIB)

enum {
    FERRY_COLLECTIVE_QUEUE = 0
};

struct ferry {
    struct pinned pinned;   /* the berths, then the two spaces below */
    cu_address left_blocks; /* for each queue, as in a struct ferry_job */
    size_t most_queues;
    size_t collective_space; /* two loads for each of its berths */
    size_t transfer_space;   /* which each group shares out among its queues */
    size_t transfer_space_bytes;
    size_t message_bytes;
    struct ferry_member *member;

    /* Both rise before the loads are enqueued. */
    atomic_size_t queues_in_use;
    atomic_size_t called_queues; /* enqueued directly, and not yet given back in full */

    /* Of the group being enqueued */
    _Atomic(const void *) group; /* tells it from those of other threads; else NULL */
    size_t queue_count;
    size_t transfer_queue_count;

    uint8_t next_berths[]; /* the proxy's, for each queue */
};

static inline size_t ferry_berth_offset(size_t queue, size_t berth) {
    return (queue * FERRY_BERTHS_PER_QUEUE + berth) * sizeof(struct ferry_berth);
}

/* ferry.c */
rondo_status ferry_open(struct gpu_executor *executor, size_t message_bytes);
void ferry_release_streams(struct ferry *ferry, enum gpu_release how);
bool ferry_holds_streams(const struct ferry *ferry);
void ferry_close(struct ferry *ferry);

/* siblings.c: all ranks join before any enqueues. `bytes` are those of the load. */
rondo_status ferry_siblings_join(struct gpu_executor *executor, const struct segment *segment);
void ferry_siblings_leave(struct ferry *ferry);
void ferry_siblings_after_post(const struct gpu_queue *queue, size_t load, size_t bytes);
void ferry_siblings_before_wait(const struct gpu_queue *queue, size_t load);

/* enqueue.c: called in the first queue's context. */
rondo_status ferry_enqueue(struct gpu_queue *queues, size_t queue_count);
