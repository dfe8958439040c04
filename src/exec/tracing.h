/* What both executors tell the profiler about an operation. */
#pragma once

#include "exec/operation.h"
#include "plan/plan.h"
#include "trace/recorder.h"
#include "trace/tracer.h"

struct traced_operation {
    struct span span;
    const char *key;
    uint64_t nvtx_range;
    struct profiled_operation *profiled; /* or NULL */
};

static inline void note_queueing(struct operation *operation) {
    if (!operation->is_queued) {
        operation->is_queued = true;
        operation->queueing =
            trace_is_on() ? (struct queueing){trace_now(), trace_thread()} : (struct queueing){0};
    }
}

/* Fills in all but the arrival. False if the operation is not to be traced. */
static inline bool describe_operation(const struct traced_comm *comm, enum event_type type,
                                      const struct operation *operation, int algorithm, int64_t now,
                                      struct traced_operation *traced) {
    const bool needs_key = comm->current_key != NULL;
    traced->key = needs_key ? comm->current_key(comm->owner) : NULL;
    traced->nvtx_range = 0;
    traced->profiled = NULL;
    traced->span.event = (struct event){.type = (uint8_t)type,
                                        .start = now,
                                        .comm = comm->index,
                                        .peer = (uint16_t)operation->root,
                                        .sequence = operation->signature.call,
                                        .count = operation->count,
                                        .kind = (uint8_t)operation->kind,
                                        .data_type = (uint8_t)operation->type,
                                        .op = (uint8_t)operation->op,
                                        .algorithm = (uint8_t)algorithm,
                                        .is_remote = comm->is_remote &&
                                                     comm->is_remote(comm->owner, operation->root)};
    if (operation->is_queued) {
        traced->span.event.submitted = operation->queueing.time ? operation->queueing.time : now;
        traced->span.event.thread = operation->queueing.thread;
    }
    return !needs_key || traced->key;
}

/* For one that has been described. The plugin hears of it only when it is run or enqueued. */
void traced_operation_open(struct traced_operation *traced, const struct traced_comm *comm,
                           const struct operation *operation);

/* Before then, if it is `profiled`. */
void traced_operation_note_plan(const struct traced_operation *traced,
                                const struct traced_comm *comm, const struct plan *plan,
                                size_t tile_count, bool is_inline);

/* The caller sets the event's end first. */
void traced_operation_close(struct traced_operation *traced);
