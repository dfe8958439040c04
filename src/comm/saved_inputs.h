/* Copies of what a group's sends read, for when the group also overwrites it. */
#pragma once

#include "exec/executor.h"

/* A range of memory that one or more sends read. */
struct saved_range {
    struct executor *executor; /* on a device; NULL for all the ranks on the host */
    uintptr_t start;
    uintptr_t end;
    char *copy;
};

/* One rank's copies on its device. They are made and freed in the order of a stream. */
struct device_copy {
    cu_context context;
    rondo_stream stream;
    cu_address address;
    TAILQ_ENTRY(device_copy) in_all;
};

struct saved_inputs {
    char *on_host; /* a request takes it over */
    TAILQ_HEAD(, device_copy) on_devices;
};

static inline void saved_inputs_init(struct saved_inputs *saved) {
    saved->on_host = NULL;
    TAILQ_INIT(&saved->on_devices);
}

/* Copies the ranges, which may overlap, and makes the sends in the queues read the copies. */
rondo_status saved_inputs_make(struct saved_inputs *saved, struct saved_range *ranges,
                               size_t range_count, const struct task_queue *queues,
                               size_t queue_count);

/* Once the sends are done on the host, and enqueued on devices. Call it after a failure too. */
void saved_inputs_free(struct saved_inputs *saved);
