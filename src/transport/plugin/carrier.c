#include "transport/plugin/carrier.h"

#include "transport/plugin/conduits.h"
#include "transport/plugin/handshake.h"
#include "util/descriptors.h"

/* A plugin's error is often the first sign of a peer's end, which the peer table tells better. */
#define NEWS_TAKES (500 * MILLISECOND)
/* RDMA tells a receiver nothing when its sender has gone. */
#define LAST_MESSAGES_TAKE (500 * MILLISECOND)

static rondo_status open_route(struct route *route) {
    struct conduit *conduit = conduits_find(route->carrier_context, route->peer, route->use);
    if (!conduit) {
        return fail_no_memory("a link");
    }
    pthread_mutex_lock(&conduit->lock);
    conduit->far_end = &route->far_end;
    pthread_mutex_unlock(&conduit->lock);
    route->carried = conduit;
    return RONDO_OK;
}

static void close_route(struct route *route) {
    (void)route; /* its conduit has been closed with the others */
}

static __attribute__((cold, noinline)) enum flow report(struct route *route,
                                                        const struct way *way) {
    const struct conduit *conduit = route->carried;
    const struct peer_table *peers = route->lines->overlay->peers;
    struct text text = {0};
    if (plugin_lacks_descriptors()) {
        text_add(&text, "rank %d ", peers->rank);
        descriptors_describe_lack(&text);
        text_add(&text, ": ");
    }
    text_add(&text, "the network plugin %s failed on %s, on the link from ",
             conduit->plugin->calls.name, conduit->plugin->devices[conduit->device].name);
    peer_name(peers, peers->rank, &text);
    text_add(&text, " to ");
    peer_name(peers, route->peer, &text);
    text_add(&text, ": %s", way->trouble ? way->trouble : "out of memory");
    status_remember(text.string);
    route->status = RONDO_ERROR_SYSTEM;
    return FLOW_FAILED;
}

/* After a look that moved nothing. */
static enum flow explain(struct route *route, struct conduit *conduit, enum direction direction) {
    const struct way *way = &conduit->ways[direction];
    const bool has_gone = peer_is_gone(route->lines->overlay->peers, route->peer);
    if (route_check_line(route, way->line) == FLOW_FAILED) {
        return FLOW_FAILED;
    }
    if (UNLIKELY(way->stage == STAGE_BROKEN)) {
        const bool is_certain =
            !way->may_be_peers_fault || (!has_gone && clock_now() - way->broken_at > NEWS_TAKES);
        return is_certain ? report(route, way) : FLOW_ENDED;
    }
    if (UNLIKELY(way->line_ended_at != 0)) {
        const int64_t now = clock_now();
        const int64_t still_for =
            min_time(conduit_stillness(conduit, now), now - way->line_ended_at);
        const bool has_ended =
            way->stage < STAGE_CONNECTING || still_for > route_deadline(route, LAST_MESSAGES_TAKE);
        return has_ended ? FLOW_ENDED : FLOW_WAITS;
    }
    if (way->stage < STAGE_OPEN && atomic_load(&way->line->socket) >= 0) {
        line_await(way->line, true, false);
    }
    return FLOW_WAITS;
}

static enum flow push(struct route *route) {
    struct conduit *conduit = route->carried;
    const struct way *way = &conduit->ways[OUTGOING];
    if (!link_peek(&route->far_end)) {
        return FLOW_WAITS;
    }
    const bool is_shielded = plugin_raise_shield(conduit->plugin);
    pthread_mutex_lock(&conduit->lock);
    const uint32_t before = conduit->steps;
    if (UNLIKELY(way->stage == STAGE_UNUSED)) {
        handshake_begin(conduit, route->far_end.slot_bytes);
    }
    if (UNLIKELY(way->stage < STAGE_OPEN)) {
        handshake_advance(conduit);
    }
    conduit_send(conduit);
    const enum flow flow =
        conduit->steps != before ? FLOW_MOVED : explain(route, conduit, OUTGOING);
    pthread_mutex_unlock(&conduit->lock);
    plugin_lower_shield(is_shielded);
    return flow;
}

static enum flow pull(struct route *route) {
    struct conduit *conduit = route->carried;
    const bool is_shielded = plugin_raise_shield(conduit->plugin);
    pthread_mutex_lock(&conduit->lock);
    const uint32_t before = conduit->steps;
    conduit->was_pulled = true;
    if (UNLIKELY(conduit->ways[INCOMING].stage < STAGE_OPEN)) {
        handshake_advance(conduit);
    }
    conduit_receive(conduit);
    const bool has_moved = conduit_deliver(conduit) || conduit->steps != before;
    const enum flow flow = has_moved ? FLOW_MOVED : explain(route, conduit, INCOMING);
    pthread_mutex_unlock(&conduit->lock);
    plugin_lower_shield(is_shielded);
    return flow;
}

const struct carrier plugin_carrier = {.name = "a plugin",
                                       .sends_by_address = true,
                                       .open = open_route,
                                       .push = push,
                                       .pull = pull,
                                       .close = close_route};
