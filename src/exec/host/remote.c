#include "exec/host/remote.h"

rondo_status remote_open_routes(struct host_executor *executor, const struct operation *operation,
                                struct host_schedule *schedule) {
    const struct plan *plan = schedule->plan;
    const enum link_use use =
        operation_is_transfer(operation) ? LINK_FOR_TRANSFERS : LINK_FOR_COLLECTIVES;
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        for (int i = 0; i < step->source_count + step->destination_count; i++) {
            const struct plan_operand *operand = &plan_sources(plan, step)[i];
            if (operand->place != PLACE_LINK || !peer_is_remote(executor->peers, operand->peer)) {
                continue;
            }
            schedule->is_remote = true;
            struct link *link = &schedule->links[operand->peer];
            if (!link->route) {
                RETURN_IF_FAILED(routes_add(executor->routes, operand->peer, use,
                                            executor->links.slot_bytes, link));
            }
        }
    }
    return RONDO_OK;
}

/* Of the links that it writes, counts those that are routes, or those that are not. */
static int count_links(const struct host_run *run, const struct move *move, bool are_routes) {
    int count = 0;
    for (int i = 0; i < move->step->destination_count; i++) {
        const struct plan_operand *destination = &move->destinations[i];
        count += destination->place == PLACE_LINK &&
                 (run->schedule->links[destination->peer].route != NULL) == are_routes;
    }
    return count;
}

/* Lets carriers read the caller's buffer, if the payload lies there in one piece. */
static bool try_to_send_by_address(const struct host_run *run, const struct move *move) {
    const struct host_schedule *schedule = run->schedule;
    const enum place place = move->sources[0].place;
    if (!run->executor->routes->carrier->sends_by_address || count_links(run, move, false) > 0 ||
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

enum carriage remote_choose_carriage(const struct host_run *run, const struct move *move) {
    return move->is_copy && try_to_send_by_address(run, move) ? CARRIED_BY_ADDRESS
                                                              : CARRIED_IN_SLOT;
}

bool remote_is_written(const struct host_run *run, const struct move *move) {
    return count_links(run, move, true) > 0;
}

void remote_offer_landing(const struct host_run *run, struct move *move) {
    const struct plan_step *step = move->step;
    struct route *route = run->schedule->links[run->peer].route;
    if (!route || run->awaits_room || step->source_count != 1 || step->chunk_count != 1) {
        return;
    }
    move->form = form_of(run->schedule, move->destinations);
    if (step->destination_count == 1 && move->destinations->place == PLACE_OUTPUT &&
        form_of(run->schedule, move->sources) == move->form) {
        size_t stride;
        route->landing =
            (struct landing){locate(run, move->destinations, &stride),
                             payload_bytes(run, move, form_of(run->schedule, move->sources)),
                             run->operation->signature};
    }
}

static enum flow push_all(struct host_run *run) {
    enum flow overall = FLOW_WAITS;
    for (struct route **place = &run->unflushed; *place;) {
        struct route *route = *place;
        const enum flow flow = route_push(route);
        if (flow == FLOW_FAILED) {
            run->status = route->status;
            return flow;
        }
        if (run_is_traced(run)) {
            phases_note_push(run, route);
        }
        overall = flow == FLOW_MOVED ? flow : overall;
        if (link_peek(&route->far_end)) {
            place = &route->next_unflushed;
        } else {
            route->is_unflushed = false;
            *place = route->next_unflushed;
        }
    }
    return overall;
}

static enum flow pull_awaited(struct host_run *run) {
    struct route *route = run->schedule->links[run->peer].route;
    if (!route || run->awaits_room) {
        return FLOW_WAITS;
    }
    const enum flow flow = route_pull(route);
    if (run_is_traced(run)) {
        phases_note_pull(run, &run->schedule->links[run->peer]);
    }
    if (flow == FLOW_FAILED) {
        run->status = route->status;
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
        if (outcome == RUN_DONE && !run->unflushed) {
            return RUN_DONE;
        }
        if (outcome == RUN_DONE) {
            run->peer = run->unflushed->peer;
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

bool host_run_peer_is_gone(const struct host_run *run, int peer) {
    struct route *route = run->schedule->links[peer].route;
    return peer_is_gone(run->executor->peers, peer) &&
           (!route || route_is_spent(route, run->awaits_room ? OUTGOING : INCOMING));
}

bool host_run_is_starved_by(const struct host_run *run, int peer) {
    struct route *route = run->schedule->links[peer].route;
    if (route && host_run_lacks_messages(run, peer)) {
        while (route_pull(route) == FLOW_MOVED) {
        }
        if (!link_has_room(&route->far_end) || !route_is_spent(route, INCOMING)) {
            return false;
        }
    }
    return host_run_lacks_messages(run, peer);
}
