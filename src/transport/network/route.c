#include "transport/network/route.h"

/* How long the news of a peer and its last bytes may take to catch up with each other. */
#define GRACE (2 * SECOND)

static const struct roster *roster_of(const struct route *route) {
    return route->lines->overlay->roster;
}

struct line *route_line(struct route *route, enum direction direction, int channel) {
    enum line_use use = LINE_FOR_COLLECTIVES;
    if (route->use == LINK_FOR_TRANSFERS) {
        const bool goes_up = (roster_of(route)->rank < route->peer) == (direction == OUTGOING);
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

static bool has_been_still_too_long(struct route *route, enum direction direction) {
    const int64_t now = clock_now();
    if (route->still_since[direction] == 0) {
        route->still_since[direction] = now;
    }
    return now - route->still_since[direction] > GRACE;
}

/* A peer that hangs up has gone, and the roster will say why. If it does not, the link is at fault.
 */
static enum flow take_stock(struct route *route, enum direction direction, enum flow flow) {
    if (flow == FLOW_MOVED) {
        route->still_since[direction] = 0;
    }
    if (LIKELY(flow != FLOW_ENDED)) {
        return flow;
    }
    route->has_ended[direction] = true;
    const struct roster *roster = roster_of(route);
    if (roster_is_gone(roster, route->peer) || !has_been_still_too_long(route, direction)) {
        return FLOW_WAITS;
    }
    struct text text = {0};
    text_add(&text, "the link from ");
    roster_name(roster, roster->rank, &text);
    text_add(&text, " to ");
    roster_name(roster, route->peer, &text);
    text_add(&text, " was closed, though that rank seems to be alive");
    status_remember(text.string);
    route->status = RONDO_ERROR_PEER;
    return FLOW_FAILED;
}

enum flow route_push(struct route *route) {
    return take_stock(route, OUTGOING, route->carrier->push(route));
}

enum flow route_pull(struct route *route) {
    return take_stock(route, INCOMING, route->carrier->pull(route));
}

bool route_is_spent(struct route *route, enum direction direction) {
    const enum presence presence = atomic_load(&roster_of(route)->cards[route->peer].presence);
    const bool may_have_finished = presence == PRESENCE_LEFT || presence == PRESENCE_DEAD;
    if (route->has_ended[direction] || presence == PRESENCE_UNREACHABLE ||
        (direction == OUTGOING && !may_have_finished)) {
        return true;
    }
    /* A peer finishes no send before this rank has the line. */
    const struct line *line = route_line(route, direction, 0);
    return !line || atomic_load(&line->socket) < 0 || has_been_still_too_long(route, direction);
}
