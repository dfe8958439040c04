#include "exec/host/lending.h"

static bool offer(struct host_run *run, const struct move *move,
                  const struct plan_operand *buffer) {
    const struct shared_allocation *allocation =
        buffer->place == PLACE_INPUT ? &run->input_allocation : &run->output_allocation;
    size_t stride;
    const struct loan loan = {
        .allocation = allocation->number,
        .offset = (uint64_t)(locate(run, buffer, &stride) - allocation->base),
    };
    for (int i = 0; i < move->step->destination_count; i++) {
        const struct plan_operand *destination = &move->destinations[i];
        if (destination->place != PLACE_LINK) {
            continue;
        }
        if (!loans_offer(&run->executor->loans, destination->peer, allocation)) {
            return false;
        }
        link_next_message(&run->schedule->links[destination->peer])->loan = loan;
    }
    return true;
}

/*
 * A sum of loans has no warm slot to go into. If it is streamed to the output, peers read it
 * fastest from there. If it stays in our cache, they would slow down our next write of it.
 */
static bool lends_result(const struct host_run *run, const struct move *move) {
    return move->borrows && run->lends_output && run->streams_output &&
           move->step->destination_count > 1 && move->destinations->place == PLACE_OUTPUT;
}

bool lending_try(struct host_run *run, const struct move *move) {
    if (!move->is_copy) {
        return lends_result(run, move) && offer(run, move, move->destinations);
    }
    const enum place place = move->sources->place;
    const bool can_lend =
        (place == PLACE_INPUT && run->lends_input) || (place == PLACE_OUTPUT && run->lends_output);
    return can_lend && offer(run, move, move->sources);
}

/*
 * A lender stays in its call until we take its message, unless it gives up, and it announces that
 * before its buffer can change. So what we read is good if it is still here afterwards.
 */
rondo_status lending_check_lenders(const struct host_run *run, const struct move *move) {
    const struct peer_table *peers = run->executor->peers;
    for (int i = 0; i < move->step->source_count; i++) {
        const int peer = move->sources[i].peer;
        if (move->sources[i].place != PLACE_LINK ||
            link_front(&run->schedule->links[peer])->carriage != CARRIED_ON_LOAN) {
            continue;
        }
        /* A read-modify-write, to keep our reads of the buffer before it. */
        enum presence here = PRESENCE_HERE;
        if (!atomic_compare_exchange_strong(&peers->entries[peer].presence, &here, PRESENCE_HERE)) {
            struct text text = {0};
            const rondo_status status = peer_explain_absence(peers, peer, &text);
            status_remember(text.string);
            return status;
        }
    }
    return RONDO_OK;
}

enum run_outcome lending_await_readers(struct host_run *run) {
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
