#include "transport/plugin/handshake.h"

#include "socket/tcp.h"
#include "util/system.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

#define REMIND_EVERY (500 * MILLISECOND)

enum remark_kind {
    REMARK_ASK,    /* number: the largest payload */
    REMARK_HANDLE, /* with the token */
    REMARK_CONNECTING,
    REMARK_ACCEPTED,
    REMARK_RECEIVED, /* number: how many messages */
    REMARK_SENT      /* likewise */
};

/* Remarks are so few and short that the socket takes each whole, unless the peer has hung up. */
static bool say(const struct way *way, const struct remark *remark) {
    const ssize_t sent =
        send(atomic_load(&way->line->socket), remark, sizeof *remark, MSG_NOSIGNAL);
    if (sent < 0 && !tcp_would_block()) {
        line_note_error(way->line, errno);
    }
    return sent == (ssize_t)sizeof *remark;
}

static void say_and_enter(struct conduit *conduit, struct way *way, const struct remark *remark,
                          enum stage stage) {
    if (say(way, remark)) {
        way->stage = stage;
        conduit->steps++;
    } else {
        way_break(way, "the peer hung up before it was connected", true);
    }
}

void handshake_begin(struct conduit *conduit, size_t payload_bytes) {
    struct way *way = &conduit->ways[OUTGOING];
    way->payload_bytes = payload_bytes;
    way->stage = STAGE_CALLING;
    line_request(way->line);
}

static void start_listening(struct conduit *conduit, struct way *way, size_t payload_bytes) {
    way->payload_bytes = payload_bytes;
    if (random_bytes(&way->token, sizeof way->token) != RONDO_OK) {
        way_break(way, rondo_last_error(), false);
        return;
    }
    struct remark answer = {.kind = REMARK_HANDLE, .token = way->token};
    void *listener = NULL;
    const int result = conduit->plugin->calls.listen(conduit->device, answer.handle, &listener);
    if (way_accepts(way, "listen", result, false)) {
        way->listener = listener;
        say_and_enter(conduit, way, &answer, STAGE_LISTENING);
    }
}

static void start_errand(struct conduit *conduit, struct way *way, const struct remark *remark) {
    struct errand_order order = {.plugin = conduit->plugin,
                                 .device = conduit->device,
                                 .listener = way->listener,
                                 .doorbell = conduit->tenders_doorbell};
    memcpy(order.handle, remark->handle, sizeof order.handle);
    way->stage = STAGE_CONNECTING;
    if (errand_start(&order, &way->errand) != RONDO_OK) {
        way_break(way, rondo_last_error(), false);
    } else if (!way->listener) {
        say_and_enter(conduit, way, &(struct remark){.kind = REMARK_CONNECTING}, STAGE_CONNECTING);
    }
}

/* Only time in which both ranks ran counts. The peer is still heard, so it gets twice the limit. */
static void hear_reminder(struct conduit *conduit, uint32_t sent) {
    struct way *way = &conduit->ways[INCOMING];
    const int64_t now = clock_now();
    const bool is_due = way->stage == STAGE_OPEN && (int32_t)(sent - way->completed) > 0 &&
                        !conduit_is_full(conduit);
    const bool is_same = is_due && way->overdue_message == way->completed + 1;
    way->overdue_for =
        is_same ? way->overdue_for + min_time(now - way->reminded_at, 2 * REMIND_EVERY) : 0;
    way->overdue_message = is_due ? way->completed + 1 : way->completed;
    way->reminded_at = now;
    if (way->overdue_for < REMIND_EVERY / 2) {
        return;
    }
    struct overlay *overlay = way->line->lines->overlay;
    loop_lock();
    overlay_report_stall(overlay, way->line->peer);
    loop_unlock();
    const int64_t limit = overlay->gossip.cut_after;
    if (limit > 0 && way->overdue_for > 2 * limit) {
        struct text trouble = {0};
        gossip_describe_link(overlay->peers, way->line->peer, NULL, &trouble);
        text_add(&trouble,
                 " is cut: the network plugin %s delivered nothing on %s within "
                 "RONDO_NET_TIMEOUT",
                 conduit->plugin->calls.name, conduit->plugin->devices[conduit->device].name);
        line_cut(way->line, trouble.string);
    }
}

static void heed(struct conduit *conduit, const struct remark *remark) {
    struct way *out = &conduit->ways[OUTGOING];
    struct way *in = &conduit->ways[INCOMING];
    if (remark->kind == REMARK_RECEIVED) {
        out->acknowledged = remark->number;
    } else if (remark->kind == REMARK_SENT) {
        hear_reminder(conduit, remark->number);
    } else if (remark->kind == REMARK_ASK && in->stage == STAGE_UNUSED &&
               remark->number <= CONDUIT_LARGEST_PAYLOAD) {
        start_listening(conduit, in, remark->number);
    } else if (remark->kind == REMARK_HANDLE && out->stage == STAGE_ASKED) {
        out->token = remark->token;
        start_errand(conduit, out, remark);
    } else if (remark->kind == REMARK_CONNECTING && in->stage == STAGE_LISTENING) {
        start_errand(conduit, in, remark);
    } else if (remark->kind == REMARK_ACCEPTED) {
        out->is_accepted = true;
    } else {
        way_break(remark->kind == REMARK_HANDLE ? out : in, "the peer spoke out of turn", false);
    }
}

static void read_remarks(struct conduit *conduit, struct way *way) {
    const int socket = atomic_load(&way->line->socket);
    while (socket >= 0 && way->line_ended_at == 0) {
        const ssize_t received = recv(socket, (char *)&way->remark + way->remark_bytes,
                                      sizeof way->remark - way->remark_bytes, 0);
        if (received < 0 && tcp_would_block()) {
            return;
        }
        if (received <= 0) {
            line_note_error(way->line, received < 0 ? errno : 0);
            way->line_ended_at = clock_now();
            return;
        }
        way->remark_bytes += (size_t)received;
        if (way->remark_bytes == sizeof way->remark) {
            way->remark_bytes = 0;
            heed(conduit, &way->remark);
        }
    }
}

/* The listener stays open, as some plugins' receivers depend on it. */
static void collect_connection(struct conduit *conduit, struct way *way) {
    struct errand_result result;
    if (!errand_collect(&way->errand, &result)) {
        return;
    }
    way->connection = result.connection;
    way->may_be_unfinished = result.may_be_unfinished;
    if (!way->connection) {
        way_break(way, result.trouble.string, !plugin_lacks_descriptors());
    } else if (way->listener && way->stage == STAGE_CONNECTING) {
        way->is_accepted = true;
        say_and_enter(conduit, way, &(struct remark){.kind = REMARK_ACCEPTED}, STAGE_CONNECTING);
    }
}

void handshake_advance(struct conduit *conduit) {
    struct way *out = &conduit->ways[OUTGOING];
    struct way *in = &conduit->ways[INCOMING];
    if (out->stage == STAGE_CALLING && atomic_load(&out->line->socket) >= 0) {
        const struct remark ask = {.kind = REMARK_ASK, .number = (uint32_t)out->payload_bytes};
        say_and_enter(conduit, out, &ask, STAGE_ASKED);
    }
    read_remarks(conduit, in);
    if (out->line == in->line) {
        out->line_ended_at = in->line_ended_at;
    } else {
        read_remarks(conduit, out);
    }
    for (struct way *way = conduit->ways; way < conduit->ways + DIRECTIONS; way++) {
        if (way->errand) {
            collect_connection(conduit, way);
        }
        if (way->stage == STAGE_CONNECTING && way->connection && way->is_accepted) {
            conduit_open_way(conduit, way);
            conduit->steps++;
        }
    }
}

void handshake_acknowledge(struct conduit *conduit) {
    struct way *way = &conduit->ways[INCOMING];
    const struct remark received = {.kind = REMARK_RECEIVED, .number = way->completed};
    if (way->acknowledged != way->completed && say(way, &received)) {
        way->acknowledged = way->completed;
    }
}

/* Reminders must not pile up in the socket while the peer is stopped. */
void handshake_remind(struct conduit *conduit) {
    struct way *way = &conduit->ways[OUTGOING];
    const int64_t now = clock_now();
    if (way->stage != STAGE_OPEN || way->acknowledged == way->filled) {
        way->reminded_at = now;
    } else if (now - way->reminded_at > REMIND_EVERY) {
        way->reminded_at = now;
        if (tcp_state_of(atomic_load(&way->line->socket)).backlog == BACKLOG_NONE) {
            say(way, &(struct remark){.kind = REMARK_SENT, .number = way->filled});
        }
    }
}
