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
            if (operand->place != PLACE_LINK ||
                !roster_is_remote(executor->roster, operand->peer)) {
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
    return roster_is_gone(run->executor->roster, peer) &&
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
