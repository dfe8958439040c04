/* Traces each message to or from another host in the phases of NCCL's proxy. */
#pragma once

#include "exec/tracing.h"
#include "transport/transport.h"

static inline struct message_times *message_times_of(struct endpoint *endpoint,
                                                     enum direction direction, uint32_t step) {
    return &endpoint->times[direction][step % LINK_DEPTH];
}

static inline bool message_is_under_way(struct endpoint *endpoint, enum direction direction,
                                        uint32_t step) {
    const struct message_times *times = message_times_of(endpoint, direction, step);
    return times->step == step && times->filled_at != 0 && times->end == 0;
}

/* Its slot has just been seen to be full. Its turn came at `start`, unless that is later. */
struct message_times *message_trace_filled(struct endpoint *endpoint, enum direction direction,
                                           uint32_t step, int64_t start, int64_t had_slot_at);

/* The operation that a message is part of. */
struct message_owner {
    const struct traced_comm *comm;
    uint32_t call;
    struct profiled_operation *profiled; /* NULL on a GPU, where only the call is known */
};

/* For an outgoing one that is filled, once its bytes are set. */
void message_trace_sending(struct endpoint *endpoint, uint32_t step,
                           const struct message_owner *owner);

/* It has been pushed, or used. */
void message_trace_end(struct endpoint *endpoint, enum direction direction, uint32_t step,
                       const struct message_owner *owner);
