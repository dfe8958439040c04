/* An operation on a communicator, from the call to its end. */
#ifndef RONDO_COMM_TASK_H
#define RONDO_COMM_TASK_H

#include "comm/comm.h"

struct task {
    rondo_comm *comm;
    struct operation operation;
    bool is_signed; /* already, as a part of a larger operation */
    /* In a group. The sends and receives of an uneven collective all have that call's. */
    enum kind called_as;
    size_t call; /* it grows from each call to the next */
    /*
     * A lane is a communicator's collectives, its sends to one rank, or its receives from one.
     * The tasks of a lane run in order, and lanes run side by side.
     */
    struct task *next_in_lane;
    struct task *last_in_lane; /* kept up to date in the first only */
    struct job *job;           /* if it runs on the proxy */
    double timeout;            /* in a job: the communicator's when that was made */

    struct host_schedule schedule;
    struct host_run run;
};

static inline bool task_is_with_self(const struct task *task) {
    return operation_is_transfer(&task->operation) && task->operation.root == task->comm->rank;
}

static inline bool tasks_share_a_lane(const struct task *a, const struct task *b) {
    if (a->comm != b->comm) {
        return false;
    }
    if (!operation_is_transfer(&a->operation)) {
        return !operation_is_transfer(&b->operation);
    }
    return a->operation.kind == b->operation.kind && a->operation.root == b->operation.root;
}

/* Gives the operation its number and signature. A send and its receive get the same. */
static inline void task_sign(rondo_comm *comm, struct operation *operation) {
    struct signature *signature = &operation->signature;
    signature->count = operation->count;
    if (operation_is_transfer(operation)) {
        const int lane = operation->root + (operation->kind == KIND_RECV ? comm->rank_count : 0);
        signature->call = ++comm->transfer_calls[lane];
        signature->shape =
            signature_shape(operation->kind, operation->type, OP_COPY, operation->root);
        history_add(&comm->entry->transfers, ++comm->transfer_count, signature);
        signature->shape = signature_shape(KIND_SEND, operation->type, OP_COPY, 0);
        return;
    }
    signature->call = ++comm->collective_calls;
    signature->shape =
        signature_shape(operation->kind, operation->type, operation->op, operation->root);
    history_add(&comm->entry->history, signature->call, signature);
}

/* host_driver.c, sweep.c: they return when the work is done. `lanes` has the first task of each. */
rondo_status drive_host_call(rondo_comm *comm, struct operation *operation);
rondo_status drive_host_lanes(struct task **lanes, size_t lane_count);

/* device_driver.c: both return when the work is enqueued. */
rondo_status drive_device_call(rondo_comm *comm, struct operation *operation);
rondo_status drive_device_lanes(struct task **lanes, size_t lane_count);

#endif
