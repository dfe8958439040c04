/* Chooses the tasks of a call or group that its next kernel runs. */
#include "exec/gpu/state.h"

#include <limits.h>

enum {
    MOST_TASKS_OF_A_QUEUE = 256,  /* in one kernel, since each is compared with all the others */
    MOST_TASKS_OF_A_KERNEL = 2048 /* which can be stored, with their programs */
};

/* A receive from oneself leaves the copy to its send. */
bool batch_has(const struct gpu_queue *queue, const struct gpu_executor *executor) {
    return queue->executor == executor && queue->task < queue->end_task &&
           !(queue->kind == KIND_RECV && queue->peer == executor->rank);
}

/*
 * A group with more queues than a kernel has is run in batches. A send and its receive must be in
 * the same one, so a batch has the transfers whose receivers are at a range of distances.
 */
static int batch_of(const struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const int forward = queue->peer < 0 ? 0 : queue->peer - executor->rank;
    const int distance = queue->kind == KIND_RECV ? -forward : forward;
    return (distance + executor->rank_count) % executor->rank_count / GPU_MAX_RANKS;
}

/* No queue of the executor gets any task from `end` on. Returns how many have work. */
static size_t end_tasks_at(const struct gpu_executor *executor, struct gpu_queue *queues,
                           size_t queue_count, size_t end) {
    size_t count = 0;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (batch_has(queue, executor)) {
            queue->end_task = max_size(min_size(queue->end_task, end), queue->task);
            count += batch_has(queue, executor);
        }
    }
    return count;
}

static size_t keep_first_batch(const struct gpu_executor *executor, struct gpu_queue *queues,
                               size_t queue_count) {
    int batch = INT_MAX;
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        batch = batch_has(queue, executor) ? min_int(batch, batch_of(queue)) : batch;
    }
    size_t count = 0;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (batch_has(queue, executor) && batch_of(queue) != batch) {
            queue->end_task = queue->task;
        }
        count += batch_has(queue, executor);
    }
    return count;
}

static bool sends_through_proxy(const struct gpu_queue *queue,
                                const struct gpu_executor *executor) {
    return batch_has(queue, executor) && queue->kind == KIND_SEND &&
           queue->number >= GPU_QUEUE_PROXIED;
}

/* See proxy/relay.h. Only the first kernel of a group has the first tasks. */
static void mark_for_relay(const struct gpu_executor *executor, struct gpu_queue *queues,
                           size_t queue_count) {
    int transfers = 0;
    size_t largest = 0;
    for (const struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        transfers += batch_has(queue, executor) && queue->task == 0 && queue->peer >= 0 &&
                     queue->peer != executor->rank;
        if (sends_through_proxy(queue, executor)) {
            largest = max_size(largest, queue->tasks->operation->input_bytes);
        }
    }
    if (transfers != 2 * (executor->rank_count - 1)) {
        if (transfers > 0) {
            relay_turn_off(&executor->proxy_links, "its transfers are no all-to-all");
        }
        return;
    }
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (!sends_through_proxy(queue, executor)) {
            continue;
        }
        if (largest > part_bytes(GPU_PART_SIZES - 1)) {
            queue->tasks->relay_mark = GPU_DECLINES_RELAY;
            return;
        }
        int size = 0;
        while (part_bytes(size) < queue->tasks->operation->input_bytes) {
            size++;
        }
        queue->tasks->relay_mark = GPU_HAS_PART + size;
    }
}

/*
 * Every rank goes through a
 * group by ranges of tasks, and within a range by batches. The ranges are multiples of the shortest
 * wherever some rank may have batches, so no two ranks put any two transfers in opposite orders.
 */
size_t batch_choose(const struct gpu_executor *executor, struct gpu_queue *queues,
                    size_t queue_count) {
    size_t count = 0;
    size_t first = SIZE_MAX;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (queue->executor == executor) {
            queue->task = queue->end_task;
            queue->end_task = queue->task_count;
            queue->piece_count = 0;
        }
        if (batch_has(queue, executor)) {
            first = min_size(first, queue->task);
            count++;
        }
    }
    if (count == 0) {
        return 0;
    }
    const size_t shortest =
        executor->rank_count > GPU_MAX_RANKS ? MOST_TASKS_OF_A_KERNEL / GPU_QUEUES : 1;
    const size_t length =
        min_size(MOST_TASKS_OF_A_QUEUE, MOST_TASKS_OF_A_KERNEL / min_size(count, GPU_QUEUES));
    count = end_tasks_at(executor, queues, queue_count, round_down(first + length, shortest));
    if (relay_is_on(&executor->proxy_links)) {
        mark_for_relay(executor, queues, queue_count);
    }
    return count > GPU_QUEUES ? keep_first_batch(executor, queues, queue_count) : count;
}
