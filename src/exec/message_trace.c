#include "exec/message_trace.h"

/* When the network was through with a message, which the transport may have seen sooner. */
static int64_t finished_at(const struct endpoint *endpoint, enum direction direction,
                           uint32_t step) {
    const int64_t now = trace_now();
    const int64_t noted = endpoint->finished_at[direction][step % LINK_DEPTH];
    return noted != 0 ? min_time(noted, now) : now;
}

struct message_times *message_trace_filled(struct endpoint *endpoint, enum direction direction,
                                           uint32_t step, int64_t start, int64_t had_slot_at) {
    const int64_t now = trace_now();
    const int64_t seen_at = direction == INCOMING ? finished_at(endpoint, INCOMING, step) : now;
    start = start <= now ? start : seen_at;
    const int64_t filled_at = max_time(start, seen_at);
    struct message_times *times = message_times_of(endpoint, direction, step);
    *times =
        (struct message_times){.start = start,
                               .had_slot_at = min_time(max_time(had_slot_at, start), filled_at),
                               .filled_at = filled_at,
                               .step = step};
    return times;
}

_Static_assert((int)PROFILER_OPEN_STEPS == LINK_DEPTH, "a link has so many sends under way");

/* A GPU's bundles, which travel where a host's tags do, are of several ranks' operations. */
static bool is_profiled(const struct endpoint *endpoint, const struct message_owner *owner) {
    const struct traced_comm *comm = owner->comm;
    return comm->is_on_device ? comm->profiled && endpoint->use != LINK_FOR_TAGS
                              : owner->profiled != NULL;
}

static struct profiled_message describe_for_plugin(const struct endpoint *endpoint,
                                                   const struct message_times *times,
                                                   const struct message_owner *owner) {
    if (owner->comm->is_on_device) {
        owner->comm->refresh(owner->comm->owner); /* its kernel may only just have begun */
    }
    return (struct profiled_message){.operation = owner->profiled,
                                     .call = owner->call,
                                     .is_for_transfer = endpoint->use != LINK_FOR_COLLECTIVES,
                                     .peer = endpoint->peer,
                                     .number = times->step,
                                     .bytes = times->bytes,
                                     .start = times->start,
                                     .filled_at = times->filled_at,
                                     .end = times->end};
}

void message_trace_sending(struct endpoint *endpoint, uint32_t step,
                           const struct message_owner *owner) {
    if (is_profiled(endpoint, owner)) {
        const struct profiled_message message =
            describe_for_plugin(endpoint, message_times_of(endpoint, OUTGOING, step), owner);
        profiler_begin_send(owner->comm->profiled, &message);
    }
}

void message_trace_end(struct endpoint *endpoint, enum direction direction, uint32_t step,
                       const struct message_owner *owner) {
    struct message_times *times = message_times_of(endpoint, direction, step);
    const int64_t end = direction == OUTGOING ? finished_at(endpoint, OUTGOING, step) : trace_now();
    const int64_t flush_end = direction == INCOMING ? endpoint->flushed_at[step % LINK_DEPTH] : 0;
    const int64_t flushed_at = max_time(times->filled_at, flush_end);
    times->end = max_time(end, flushed_at);
    const struct event event = {
        .type = direction == OUTGOING ? EVENT_NET_SEND : EVENT_NET_RECV,
        .channel = endpoint->channels_used[direction][step % LINK_DEPTH],
        .start = times->start,
        .end = times->end,
        .comm = owner->comm->index,
        .peer = (uint16_t)endpoint->peer,
        .sequence = owner->call,
        .net = {.phase_ends = {times->had_slot_at, times->filled_at, flushed_at},
                .bytes = times->bytes,
                .is_for_transfer = endpoint->use != LINK_FOR_COLLECTIVES,
                .step = step}};
    trace_add(&event, NULL);
    if (!is_profiled(endpoint, owner)) {
        return;
    }
    struct profiled_message message = describe_for_plugin(endpoint, times, owner);
    message.flushed_at = flushed_at;
    if (direction == OUTGOING) {
        profiler_end_send(owner->comm->profiled, &message);
    } else {
        profiler_add_receive(owner->comm->profiled, &message);
    }
}
