/* The two ways in which a payload reaches a peer on this host without a slot of their link. */
#include "exec/host/move.h"

/* ---- Zero-copy: the peer reads the caller's buffer in place ---- */

static bool share(struct host_run *run, const struct move *move,
                  const struct plan_operand *buffer) {
    const struct shared_allocation *allocation =
        buffer->place == PLACE_INPUT ? &run->input_allocation : &run->output_allocation;
    size_t stride;
    const struct zero_copy_key key = {
        .allocation = allocation->number,
        .offset = (uint64_t)(locate(run, buffer, &stride) - allocation->base),
    };
    for (int i = 0; i < move->step->destination_count; i++) {
        const struct plan_operand *destination = &move->destinations[i];
        if (destination->place != PLACE_LINK) {
            continue;
        }
        if (!links_share(&run->executor->links, destination->peer, allocation)) {
            return false;
        }
        link_next_message(&run->schedule->links[destination->peer])->key = key;
    }
    return true;
}

/*
 * A sum that was read from peers' buffers has no warm slot to go into. If it is streamed to the
 * output, peers read it fastest from there. If it stays in our cache, they would slow down our next
 * write of it.
 */
static bool shares_result(const struct host_run *run, const struct move *move) {
    return move->reads_zero_copy && run->shares_output && run->streams_output &&
           move->step->destination_count > 1 && move->destinations->place == PLACE_OUTPUT;
}

bool zero_copy_try(struct host_run *run, const struct move *move) {
    if (!move->is_copy) {
        return shares_result(run, move) && share(run, move, move->destinations);
    }
    const enum place place = move->sources->place;
    const bool can_share = (place == PLACE_INPUT && run->shares_input) ||
                           (place == PLACE_OUTPUT && run->shares_output);
    return can_share && share(run, move, move->sources);
}

/*
 * A sender stays in its call until we take its message, unless it gives up, and it announces that
 * before its buffer can change. So what we read is good if it is still here afterwards.
 */
rondo_status zero_copy_check_senders(const struct host_run *run, const struct move *move) {
    const struct peer_table *peers = run->executor->peers;
    for (int i = 0; i < move->step->source_count; i++) {
        const int peer = move->sources[i].peer;
        if (move->sources[i].place != PLACE_LINK ||
            link_front(&run->schedule->links[peer])->protocol != PROTOCOL_ZERO_COPY) {
            continue;
        }
        /* A read-modify-write, to keep our reads of the buffer before it. */
        enum presence here = PRESENCE_HERE;
        if (!atomic_compare_exchange_strong(&peers->entries[peer].liveness.presence, &here,
                                            PRESENCE_HERE)) {
            struct text text = {0};
            const rondo_status status = peer_explain_absence(peers, peer, &text);
            status_remember(text.string);
            return status;
        }
    }
    return RONDO_OK;
}

enum run_outcome zero_copy_await_readers(struct host_run *run) {
    const struct plan *plan = run->schedule->plan;
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        for (int i = 0; i < step->destination_count; i++) {
            const struct plan_operand *destination = &plan_destinations(plan, step)[i];
            if (destination->place == PLACE_LINK &&
                !link_is_drained(&run->schedule->links[destination->peer])) {
                run->peer = destination->peer;
                run->awaits_room = true;
                return RUN_BLOCKED;
            }
        }
    }
    return RUN_DONE;
}

/* ---- Multicast: a copy for several peers is written once ---- */

/* A sum gains nothing: it is written over the slots just read, which are in the cache. */
static bool fans_out(const struct plan *plan, const struct plan_step *step) {
    int link_count = 0;
    for (int i = 0; i < step->destination_count; i++) {
        link_count += plan_destinations(plan, step)[i].place == PLACE_LINK;
    }
    return step->source_count == 1 && link_count > 1;
}

bool multicast_suits(const struct plan *plan) {
    for (int i = 0; i < plan->step_count; i++) {
        if (fans_out(plan, &plan->steps[i])) {
            return true;
        }
    }
    return false;
}

bool multicast_try(const struct host_run *run, struct move *move) {
    struct multicast_slot *slot = fans_out(run->schedule->plan, move->step)
                                      ? multicast_take(&run->executor->links.multicast)
                                      : NULL;
    if (!slot) {
        return false;
    }
    for (int i = 0; i < move->step->destination_count; i++) {
        if (move->destinations[i].place == PLACE_LINK) {
            multicast_add_reader(slot, &run->schedule->links[move->destinations[i].peer]);
        }
    }
    move->multicast_slot = slot->data;
    return true;
}
