/* What a run does besides its steps when some of its links lead to other hosts. */
#include "exec/host/move.h"
#include "exec/message_trace.h"
#include "util/util.h"

/* ---- Tracing each message, as the link's two ends show it ---- */

/*
 * A message's turn came when the one before it was in its slot, or else with the operation. It had
 * a slot once the last user of that slot was through.
 */
static struct message_times *note_filled(const struct host_run *run, struct endpoint *endpoint,
                                         enum direction direction, uint32_t step) {
    const int64_t start = max_time(message_times_of(endpoint, direction, step - 1)->filled_at,
                                   run->traced.span.event.start);
    return message_trace_filled(endpoint, direction, step, start,
                                message_times_of(endpoint, direction, step)->end);
}

static struct message_owner owner_of(const struct host_run *run) {
    return (struct message_owner){run->executor->traced_comm, run->operation->signature.call,
                                  run->traced.profiled};
}

static void record(const struct host_run *run, struct endpoint *endpoint, enum direction direction,
                   uint32_t step) {
    const struct message_owner owner = owner_of(run);
    message_trace_end(endpoint, direction, step, &owner);
}

static void trace_pushed(const struct host_run *run, struct endpoint *endpoint) {
    const uint32_t taken = atomic_load(&endpoint->far_end.incoming->taken);
    for (uint32_t step = taken - LINK_DEPTH; step != taken; step++) {
        if (message_is_under_way(endpoint, OUTGOING, step)) {
            record(run, endpoint, OUTGOING, step);
        }
    }
}

static void trace_pulled(const struct host_run *run, const struct link *link) {
    for (uint32_t ahead = 0; link_holds(link, ahead + 1); ahead++) {
        const uint32_t step = link->taken + ahead;
        if (!message_is_under_way(link->endpoint, INCOMING, step)) {
            note_filled(run, link->endpoint, INCOMING, step);
        }
    }
}

static __attribute__((noinline)) void trace_send(const struct host_run *run,
                                                 const struct link *link, size_t bytes) {
    trace_pushed(run, link->endpoint); /* a transport may have a thread of its own */
    note_filled(run, link->endpoint, OUTGOING, link->sent)->bytes = (uint32_t)bytes;
    const struct message_owner owner = owner_of(run);
    message_trace_sending(link->endpoint, link->sent, &owner);
}

void remote_trace_take(const struct host_run *run, const struct link *link, size_t bytes) {
    trace_pulled(run, link);
    message_times_of(link->endpoint, INCOMING, link->taken)->bytes = (uint32_t)bytes;
    record(run, link->endpoint, INCOMING, link->taken);
}

/* ---- Sending and receiving ---- */

/* Of the links that it writes, counts those that lead to other hosts, or those that do not. */
static int count_links(const struct host_run *run, const struct move *move, bool are_remote) {
    int count = 0;
    for (int i = 0; i < move->step->destination_count; i++) {
        const struct plan_operand *destination = &move->destinations[i];
        count += destination->place == PLACE_LINK &&
                 (run->schedule->links[destination->peer].endpoint != NULL) == are_remote;
    }
    return count;
}

bool remote_try_by_address(const struct host_run *run, const struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    const enum place place = move->sources[0].place;
    if (!move->is_copy || count_links(run, move, false) > 0 ||
        !(place == PLACE_OUTPUT || (place == PLACE_INPUT && run->input_stays)) ||
        (move->step->chunk_count > 1 && schedule->tiling.tile_count > 1)) {
        return false;
    }
    for (int i = 0; i < move->step->destination_count; i++) {
        if (move->destinations[i].place == PLACE_LINK) {
            link_next_message(&schedule->links[move->destinations[i].peer])->address =
                run->executor->sources[0].data;
        }
    }
    return true;
}

bool remote_is_written(const struct host_run *run, const struct move *move) {
    return count_links(run, move, true) > 0;
}

/* Earlier steps may still need a later batch's part of the output. */
static void post_tiles(const struct host_run *run, const struct move *move,
                       const struct link *link) {
    const struct host_schedule *schedule = run->schedule;
    const struct tiling *tiling = &schedule->tiling;
    const size_t end = schedule->plan->step_count == 1 ? run->tile + LINK_DEPTH
                                                       : run->batch_start + PLAN_BATCH_TILES;
    size_t stride;
    char *first = locate(run, move->destinations, &stride);
    for (size_t ahead = 0; run->tile + ahead < min_size(end, tiling->tile_count); ahead++) {
        const size_t length = tiling_piece_length(tiling, move->step->chunk, run->tile + ahead);
        link->endpoint->posted_receives[(link->taken + ahead) % LINK_DEPTH] =
            (struct posted_receive){.address = first + ahead * tiling->tile_length *
                                                           schedule->element_bytes,
                                    .bytes = length * width_of(schedule, move->form),
                                    .signature = run->operation->signature};
    }
}

void remote_post_receive(const struct host_run *run, struct move *move) {
    const struct plan_step *step = move->step;
    struct endpoint *endpoint = run->schedule->links[run->peer].endpoint;
    if (!endpoint || run->awaits_room || step->source_count != 1 || step->chunk_count != 1) {
        return;
    }
    move->form = form_of(run->schedule, move->destinations);
    if (step->destination_count == 1 && move->destinations->place == PLACE_OUTPUT &&
        form_of(run->schedule, move->sources) == move->form) {
        post_tiles(run, move, &run->schedule->links[run->peer]);
    }
}

void remote_note_send(struct host_run *run, struct link *link, size_t bytes) {
    struct endpoint *endpoint = link->endpoint;
    link_next_message(link)->bytes = (uint32_t)bytes;
    endpoint->messages_sent++;
    endpoint->bytes_sent += bytes;
    if (!endpoint->is_unflushed) {
        endpoint->is_unflushed = true;
        TAILQ_INSERT_HEAD(&run->unflushed, endpoint, in_unflushed);
    }
    if (run_is_traced(run)) {
        trace_send(run, link, bytes);
    }
}

static enum flow push_all(struct host_run *run) {
    enum flow overall = FLOW_WAITS;
    FOR_EACH_REMOVABLE(struct endpoint, endpoint, &run->unflushed, in_unflushed) {
        const enum flow flow = endpoint_push(endpoint);
        if (flow == FLOW_FAILED) {
            run->status = endpoint->status;
            return flow;
        }
        if (run_is_traced(run)) {
            trace_pushed(run, endpoint);
        }
        overall = flow == FLOW_MOVED ? flow : overall;
        if (!link_peek(&endpoint->far_end)) {
            endpoint->is_unflushed = false;
            TAILQ_REMOVE(&run->unflushed, endpoint, in_unflushed);
        }
    }
    return overall;
}

static enum flow pull_awaited(struct host_run *run) {
    struct endpoint *endpoint = run->schedule->links[run->peer].endpoint;
    if (!endpoint || run->awaits_room) {
        return FLOW_WAITS;
    }
    const enum flow flow = endpoint_pull(endpoint);
    if (run_is_traced(run)) {
        trace_pulled(run, &run->schedule->links[run->peer]);
    }
    if (flow == FLOW_FAILED) {
        run->status = endpoint->status;
    }
    return flow;
}

enum run_outcome remote_advance(struct host_run *run, advance_function *take_steps) {
    for (enum run_outcome when_blocked = RUN_BLOCKED;; when_blocked = RUN_ADVANCED) {
        run->awaits_room = false;
        const enum run_outcome outcome = take_steps(run);
        if (outcome == RUN_MISMATCH || outcome == RUN_FAILED) {
            return outcome;
        }
        const enum flow pushed = push_all(run);
        if (pushed == FLOW_FAILED) {
            return RUN_FAILED;
        }
        if (outcome == RUN_DONE && TAILQ_EMPTY(&run->unflushed)) {
            return RUN_DONE;
        }
        if (outcome == RUN_DONE) {
            run->peer = TAILQ_FIRST(&run->unflushed)->peer;
            run->awaits_room = true;
        }
        const enum flow pulled = pull_awaited(run);
        if (pulled == FLOW_FAILED) {
            return RUN_FAILED;
        }
        if (pulled != FLOW_MOVED && !(pushed == FLOW_MOVED && run->awaits_room)) {
            return outcome == RUN_ADVANCED || pushed == FLOW_MOVED ? RUN_ADVANCED : when_blocked;
        }
    }
}

/* ---- Peers that are gone ---- */

/* Whether the run has more messages to take from `peer` than have come. */
static bool lacks_messages(const struct host_run *run, int peer) {
    const struct plan *plan = run->schedule->plan;
    const size_t tile_count = run->schedule->tiling.tile_count;
    const size_t batch_end = min_size(run->batch_start + PLAN_BATCH_TILES, tile_count);
    size_t to_take = 0;
    for (int index = 0; index < plan->step_count; index++) {
        const struct plan_step *step = &plan->steps[index];
        size_t next_tile = index < run->step ? batch_end : run->batch_start;
        next_tile = index == run->step ? run->tile : next_tile;
        for (int i = 0; i < step->source_count; i++) {
            const struct plan_operand *source = &plan_sources(plan, step)[i];
            if (source->place == PLACE_LINK && source->peer == peer) {
                to_take += tile_count - next_tile;
            }
        }
    }
    return to_take > 0 && !link_holds(&run->schedule->links[peer], to_take);
}

bool host_run_peer_is_gone(const struct host_run *run, int peer) {
    struct endpoint *endpoint = run->schedule->links[peer].endpoint;
    return peer_is_gone(run->executor->peers, peer) &&
           (!endpoint || endpoint_is_finished(endpoint, run->awaits_room ? OUTGOING : INCOMING));
}

bool host_run_is_starved_by(const struct host_run *run, int peer) {
    struct endpoint *endpoint = run->schedule->links[peer].endpoint;
    if (endpoint && lacks_messages(run, peer)) {
        while (endpoint_pull(endpoint) == FLOW_MOVED) {
        }
        if (!link_has_room(&endpoint->far_end) || !endpoint_is_finished(endpoint, INCOMING)) {
            return false;
        }
    }
    return lacks_messages(run, peer);
}
