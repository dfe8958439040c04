/* The proxy's side of the ferry (see ferry_protocol.h). None of this enters the driver. */
#pragma once

#include "exec/gpu/executor.h"

struct ferry_load {
    struct operation operation; /* on host memory, and unsigned */
    size_t whole_count;
    size_t queue_count; /* of its group, which is over before the next posts a load */
    bool starts_operation;
    bool ends_queue;
};

/* Whether a call is enqueued, or a graph exists, which may be replayed without notice. */
bool ferry_may_post(const struct gpu_executor *executor);

/* Queues are numbered afresh in each group, from 0. This many numbers have been used. */
size_t ferry_queues_in_use(const struct gpu_executor *executor);

/* Takes the queue's next load, if the stream has posted it. Give it back before taking another. */
bool ferry_take(struct gpu_executor *executor, size_t queue, struct ferry_load *load);

/* Lets the stream go on, with the load's output. The last two are for the profiler. */
void ferry_give_back(struct gpu_executor *executor, size_t queue, uint32_t call, int64_t arrived);
