#include "exec/host/phases.h"

static int64_t clamp_time(int64_t time, int64_t earliest, int64_t latest) {
    return min_time(max_time(time, earliest), latest);
}

static struct passage *passage_of(struct route *route, enum direction direction, uint32_t step) {
    return &route->passages[direction][step % LINK_DEPTH];
}

/*
 * A message's turn came when the one before it was in its slot, or else with the operation. It had
 * a slot once the last user of that slot was through.
 */
static struct passage *note_filled(const struct host_run *run, struct route *route,
                                   enum direction direction, uint32_t step) {
    struct passage *passage = passage_of(route, direction, step);
    const int64_t now = trace_now();
    const int64_t start = clamp_time(passage_of(route, direction, step - 1)->filled_at,
                                     run->traced.span.event.start, now);
    *passage = (struct passage){.start = start,
                                .had_slot_at = clamp_time(passage->end, start, now),
                                .filled_at = now,
                                .step = step};
    return passage;
}

static bool is_under_way(const struct passage *passage, uint32_t step) {
    return passage->step == step && passage->filled_at != 0 && passage->end == 0;
}

/* Data lands in host memory, so there is never a flush to wait for. */
static void record(const struct host_run *run, struct route *route, enum direction direction,
                   uint32_t step) {
    struct passage *passage = passage_of(route, direction, step);
    passage->end = clamp_time(trace_now(), passage->filled_at, INT64_MAX);
    const struct event event = {
        .type = direction == OUTGOING ? EVENT_NET_SEND : EVENT_NET_RECV,
        .channel = route->channels_used[direction][step % LINK_DEPTH],
        .start = passage->start,
        .end = passage->end,
        .comm = run->traced.span.event.comm,
        .peer = (uint16_t)route->peer,
        .sequence = run->operation->signature.call,
        .net = {.phase_ends = {passage->had_slot_at, passage->filled_at, passage->filled_at},
                .bytes = passage->bytes,
                .is_for_transfer = route->use == LINK_FOR_TRANSFERS,
                .step = step}};
    trace_add(&event, NULL);
}

void phases_note_push(const struct host_run *run, struct route *route) {
    const uint32_t taken = atomic_load(&route->far_end.incoming->taken);
    for (uint32_t step = taken - LINK_DEPTH; step != taken; step++) {
        if (is_under_way(passage_of(route, OUTGOING, step), step)) {
            record(run, route, OUTGOING, step);
        }
    }
}

void phases_note_send(const struct host_run *run, const struct link *link, size_t bytes) {
    phases_note_push(run, link->route); /* a carrier may have a thread of its own */
    note_filled(run, link->route, OUTGOING, link->sent)->bytes = (uint32_t)bytes;
}

void phases_note_pull(const struct host_run *run, const struct link *link) {
    for (uint32_t ahead = 0; link_holds(link, ahead + 1); ahead++) {
        const uint32_t step = link->taken + ahead;
        if (!is_under_way(passage_of(link->route, INCOMING, step), step)) {
            note_filled(run, link->route, INCOMING, step);
        }
    }
}

void phases_note_take(const struct host_run *run, const struct link *link, size_t bytes) {
    phases_note_pull(run, link);
    passage_of(link->route, INCOMING, link->taken)->bytes = (uint32_t)bytes;
    record(run, link->route, INCOMING, link->taken);
}
