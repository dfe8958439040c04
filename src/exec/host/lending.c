#include "exec/host/lending.h"

bool lending_try(struct host_run *run, const struct move *move) {
    const enum place place = move->sources[0].place;
    if (!(place == PLACE_INPUT && run->lends_input) &&
        !(place == PLACE_OUTPUT && run->lends_output)) {
        return false;
    }
    const struct shared_allocation *allocation =
        place == PLACE_INPUT ? &run->input_allocation : &run->output_allocation;
    const struct loan loan = {
        .allocation = allocation->number,
        .offset = (uint64_t)((const char *)run->executor->sources[0].data - allocation->base)};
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
    if (place == PLACE_OUTPUT && run->streams_output) {
        reduce_fence();
    }
    return true;
}

/*
 * A lender stays in its call until we take its message, unless it gives up, and it announces that
 * before its buffer can change. So what we read is good if it is still here afterwards.
 */
rondo_status lending_check_lenders(const struct host_run *run, const struct move *move) {
    const struct roster *roster = run->executor->roster;
    for (int i = 0; i < move->step->source_count; i++) {
        const int peer = move->sources[i].peer;
        if (move->sources[i].place != PLACE_LINK ||
            link_front(&run->schedule->links[peer])->carriage != CARRIED_ON_LOAN) {
            continue;
        }
        /* A read-modify-write, to keep our reads of the buffer before it. */
        enum presence here = PRESENCE_HERE;
        if (!atomic_compare_exchange_strong(&roster->cards[peer].presence, &here, PRESENCE_HERE)) {
            struct text text = {0};
            const rondo_status status = roster_explain_absence(roster, peer, &text);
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
