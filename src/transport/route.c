#include "transport/route.h"

#include "peers/remote/mirror.h"
#include "socket/tcp.h"

#include <string.h>

/* How long the news of a peer and its last bytes may take to catch up with each other. */
#define GRACE (2 * SECOND)

static const struct peer_table *peers_of(const struct route *route) {
    return route->lines->overlay->peers;
}

struct line *route_line(struct route *route, enum direction direction, int channel) {
    enum line_use use = LINE_FOR_COLLECTIVES;
    if (route->use == LINK_FOR_TRANSFERS) {
        const bool goes_up = (peers_of(route)->rank < route->peer) == (direction == OUTGOING);
        use = goes_up ? LINE_FOR_TRANSFERS_UP : LINE_FOR_TRANSFERS_DOWN;
    }
    struct line *line = lines_find(route->lines, route->peer, use, channel);
    if (!line) {
        route->status = fail_no_memory("a connection");
    }
    return line;
}

enum flow route_check_line(struct route *route, const struct line *line) {
    if (LIKELY(!atomic_load_explicit(&line->is_broken, memory_order_acquire))) {
        return FLOW_WAITS;
    }
    status_remember(line->trouble ? line->trouble : "a link is cut");
    route->status = RONDO_ERROR_PEER;
    return FLOW_FAILED;
}

static int64_t longest_delay(const struct route *route) {
    return tcp_longest_delay(route->lines->overlay->gossip.cut_after);
}

int64_t route_deadline(const struct route *route, int64_t usual) {
    const int64_t limit = route->lines->overlay->gossip.cut_after;
    const int64_t recently = max_time(limit, GRACE);
    const bool was_stalled = mirror_stalled_since(peers_of(route), route->peer, recently) != 0;
    return was_stalled ? max_time(usual, longest_delay(route)) : usual;
}

static int64_t stillness(struct route *route, enum direction direction) {
    const int64_t now = clock_now();
    if (route->still_since[direction] == 0) {
        route->still_since[direction] = now;
        route->stalled_since = mirror_stalled_since(peers_of(route), route->peer, 2 * GRACE);
    }
    return now - route->still_since[direction];
}

enum outlook {
    OUTLOOK_OPEN,       /* more may move, or the reason why not may yet be heard */
    OUTLOOK_PEER_ENDED, /* the peer table says why nothing will */
    OUTLOOK_LINK_FAILED
};

/* A rank that ends with bytes unread resets its line, but one that leaves has hung up before. */
static enum outlook judge_ended(struct route *route, enum direction direction,
                                const struct line *line, enum presence presence) {
    const int64_t still_for = stillness(route, direction);
    const bool has_error = atomic_load(&line->error) != 0;
    if (presence == PRESENCE_HERE ||
        (presence == PRESENCE_LEFT && has_error && direction == INCOMING)) {
        return still_for > GRACE ? OUTLOOK_LINK_FAILED : OUTLOOK_OPEN;
    }
    const bool link_failed_first = has_error && route->stalled_since != 0;
    return presence == PRESENCE_DEAD && link_failed_first ? OUTLOOK_LINK_FAILED
                                                          : OUTLOOK_PEER_ENDED;
}

/* The peer's kernel delivers its last bytes, and then ends the line, however the peer went. */
static enum outlook judge_open(struct route *route, enum direction direction,
                               enum presence presence) {
    const int64_t still_for = stillness(route, direction);
    const bool may_have_finished = presence == PRESENCE_LEFT || presence == PRESENCE_DEAD;
    if (direction == OUTGOING) {
        return may_have_finished && still_for <= route_deadline(route, GRACE) ? OUTLOOK_OPEN
                                                                              : OUTLOOK_PEER_ENDED;
    }
    /* One that failed while the link was stalled has had some of this time already. */
    const bool counts_stall = presence == PRESENCE_FAILED && route->stalled_since != 0;
    const int64_t stalled_for = counts_stall ? clock_now() - route->stalled_since : 0;
    if (max_time(still_for, stalled_for) <= longest_delay(route)) {
        return OUTLOOK_OPEN;
    }
    return may_have_finished ? OUTLOOK_LINK_FAILED : OUTLOOK_PEER_ENDED;
}

/*
 * For a route that has ended, or whose peer is gone. A peer finishes no send before this rank has
 * the line, and the lock in route_line waits for one that is being admitted.
 */
static enum outlook judge(struct route *route, enum direction direction) {
    const struct peer *entry = &peers_of(route)->entries[route->peer];
    const enum presence presence = atomic_load(&entry->presence);
    const bool is_cut_off = presence == PRESENCE_UNREACHABLE && !entry->failure.refuses_calls;
    const struct line *line = route_line(route, direction, route->channels[direction]);
    if (!line || atomic_load(&line->socket) < 0 || is_cut_off) {
        return OUTLOOK_PEER_ENDED;
    }
    return route->has_ended[direction] ? judge_ended(route, direction, line, presence)
                                       : judge_open(route, direction, presence);
}

static __attribute__((cold, noinline)) enum flow fail_link(struct route *route,
                                                           enum direction direction) {
    const struct peer_table *peers = peers_of(route);
    const struct line *line = route_line(route, direction, route->channels[direction]);
    const int error = atomic_load(&line->error);
    struct text text = {0};
    gossip_describe_link(peers, route->peer, &line->monitor, &text);
    if (!route->has_ended[direction]) {
        text_add(&text, " is cut: nothing more came within RONDO_NET_TIMEOUT");
    } else if (tcp_is_reset(error)) {
        text_add(&text, route->stalled_since ? " stalled, and was then reset" : " was reset");
    } else if (error != 0) {
        text_add(&text, " failed: %s", strerror(error));
    } else {
        text_add(&text, " was closed, though that rank seems to be alive");
    }
    if (atomic_load(&peers->entries[route->peer].presence) == PRESENCE_DEAD) {
        text_add(&text, "; that rank has died or exited");
    }
    status_remember(text.string);
    route->status = RONDO_ERROR_PEER;
    return FLOW_FAILED;
}

static enum flow take_stock(struct route *route, enum direction direction, enum flow flow) {
    if (flow == FLOW_MOVED) {
        route->still_since[direction] = 0;
    } else if (UNLIKELY(flow == FLOW_ENDED)) {
        route->has_ended[direction] = true;
    }
    if (LIKELY(flow != FLOW_ENDED &&
               (flow != FLOW_WAITS || !peer_is_gone(peers_of(route), route->peer)))) {
        return flow;
    }
    return judge(route, direction) == OUTLOOK_LINK_FAILED ? fail_link(route, direction)
                                                          : FLOW_WAITS;
}

enum flow route_push(struct route *route) {
    return take_stock(route, OUTGOING, route->carrier->push(route));
}

enum flow route_pull(struct route *route) {
    return take_stock(route, INCOMING, route->carrier->pull(route));
}

bool route_is_spent(struct route *route, enum direction direction) {
    return judge(route, direction) == OUTLOOK_PEER_ENDED;
}
