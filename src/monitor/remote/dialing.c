/*
 * How a rank connects to its peers, and when it gives up.
 *
 * It redials a peer when a connection to it is in trouble. After a reset that makes a new control
 * connection. After a stall or a cut it tells the peer, who cannot see one that is only in this
 * direction: the handshake is the whole message, and passes where large packets do not.
 */
#include "monitor/remote/internal.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <stdio.h>
#include <stdlib.h>

enum {
    MOST_STALLS_TOLD = 16 /* at once, or an outage would double the descriptors in use */
};

struct redial {
    struct overlay *overlay;
    int peer;
    enum overlay_call purpose;
    struct dial *dial;   /* NULL once it is over */
    int64_t begun_at;    /* of the latest call */
    int64_t answered_at; /* 0 until one is */
    int64_t wanted_at;
    bool is_put_off; /* until the pause is over */
    TAILQ_ENTRY(redial) in_overlay;
};

void overlay_stay_awake(struct overlay *overlay) {
    const int64_t now = clock_now();
    if (overlay->timer.due_at > now + GOSSIP_TICK) {
        timer_start(&overlay->timer, 0);
    }
    overlay->awake_until = now + OVERLAY_STAYS_AWAKE_FOR;
}

/* With a fixed root, a job's communicators all have one id. Each has host tokens of its own. */
static struct service_name name_of(const struct overlay *overlay, int rank,
                                   enum service_kind kind) {
    const uint64_t token =
        kind == SERVICE_ROOT ? 0 : overlay->peers->entries[0].identity.host_token;
    const struct service_name name = {
        .comm = {overlay->id.name[0], overlay->id.name[1] ^ token}, .rank = rank, .kind = kind};
    return name;
}

struct service overlay_service(const struct overlay *overlay, enum service_kind kind) {
    const struct service service = {
        .name = name_of(overlay, overlay->peers->rank, kind),
        .secret = {overlay->id.secret[0], overlay->id.secret[1]},
        .encryption = overlay->settings->encryption,
        .lacks_descriptors = &peers_own_entry(overlay->peers)->network.lacks_descriptors};
    return service;
}

struct dial_order overlay_order_for(const struct overlay *overlay, int peer,
                                    enum service_kind kind) {
    struct dial_order order = {
        .address_list = kind == SERVICE_ROOT ? overlay->id.root : overlay->address_lists[peer],
        .own = &overlay->interfaces,
        .service = name_of(overlay, peer, kind),
        .caller = {.rank = overlay->peers->rank, .rank_count = overlay->peers->rank_count},
        .secret = {overlay->id.secret[0], overlay->id.secret[1]},
        .encryption = overlay->settings->encryption,
        .connect_limit = overlay->gossip.cut_after,
        .lacks_descriptors = &peers_own_entry(overlay->peers)->network.lacks_descriptors};
    snprintf(order.caller.version, sizeof order.caller.version, "%s", rondo_version());
    return order;
}

void overlay_describe_failed_call(const struct overlay *overlay, int peer, const char *tried,
                                  struct text *text) {
    peer_name(overlay->peers, overlay->peers->rank, text);
    text_add(text, " cannot connect to ");
    peer_name(overlay->peers, peer, text);
    text_add(text, "; it tried %s", tried);
}

bool overlay_gives_up(const struct overlay *overlay, const struct dial *dial, int64_t failing_for,
                      bool refusal_is_final) {
    const int64_t limit = overlay->gossip.cut_after;
    const enum dial_failure failure = dial_failure_of(dial);
    const bool may_heal =
        failure == DIAL_UNANSWERED || (failure == DIAL_REFUSED && !refusal_is_final);
    return failing_for > CALLS_FAIL_AFTER && (!may_heal || (limit > 0 && failing_for > limit));
}

void overlay_add_control(struct overlay *overlay, int socket, struct tls *tls, int peer) {
    struct control *control = gossip_add_control(&overlay->gossip, socket, tls, peer);
    gossip_publish(&overlay->gossip);
    overlay_stay_awake(overlay);
    if (control) {
        clock_offset_ask(overlay, control);
    }
    doorbell_wake(&peers_own_entry(overlay->peers)->caller_doorbell);
}

/* ---- Redials ---- */

static struct redial *find(const struct overlay *overlay, int peer, enum overlay_call purpose) {
    struct redial *redial;
    TAILQ_FOREACH(redial, &overlay->redials, in_overlay) {
        if (redial->peer == peer && redial->purpose == purpose) {
            return redial;
        }
    }
    return NULL;
}

static int count_with(const struct overlay *overlay, enum overlay_call purpose) {
    int count = 0;
    const struct redial *each;
    TAILQ_FOREACH(each, &overlay->redials, in_overlay) {
        count += each->purpose == purpose;
    }
    return count;
}

static void on_answer(void *owner, int socket, struct tls *tls) {
    struct redial *redial = owner;
    redial->dial = NULL;
    redial->answered_at = clock_now();
    if (socket >= 0) {
        overlay_add_control(redial->overlay, socket, tls, redial->peer);
    }
}

/*
 * Whatever reset the control connection may refuse calls too, so a refusal proves no death: that
 * takes a liveness connection, or a rank on the peer's host. But there may be neither in start-up,
 * or after other deaths.
 */
static bool death_may_go_unseen(const struct overlay *overlay) {
    bool has_deaths = false;
    for (int rank = 0; rank < overlay->peers->rank_count; rank++) {
        has_deaths |=
            atomic_load(&overlay->peers->entries[rank].liveness.presence) == PRESENCE_DEAD;
    }
    return has_deaths || !overlay->is_established;
}

static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    struct redial *redial = owner;
    const struct overlay *overlay = redial->overlay;
    if (!overlay_gives_up(overlay, redial->dial, failing_for, death_may_go_unseen(overlay))) {
        return;
    }
    const bool was_refused = dial_failure_of(redial->dial) == DIAL_REFUSED;
    if (redial->purpose == CALL_FOR_CONTROL) {
        struct text reason = {0};
        gossip_describe_link(overlay->peers, redial->peer, NULL, &reason);
        text_add(&reason, " was reset, and cannot be made again; it tried %s", tried);
        remote_mark_call_failed(overlay->peers, redial->peer, was_refused, reason.string);
    } else if (was_refused) {
        dial_cancel(&redial->dial);
    }
}

static void call(struct redial *redial) {
    redial->begun_at = clock_now();
    struct dial_order order = overlay_order_for(redial->overlay, redial->peer, SERVICE_OVERLAY);
    order.caller.use = redial->purpose;
    order.is_notice = redial->purpose != CALL_FOR_CONTROL;
    order.lacks_descriptors = redial->purpose == CALL_FOR_CONTROL ? order.lacks_descriptors : NULL;
    order.owner = redial;
    order.on_answer = on_answer;
    order.on_failure = on_failure;
    dial_start(&order, &redial->dial);
}

static void call_after_pause(struct redial *redial, int64_t now) {
    const bool must_pause =
        redial->purpose != CALL_OF_CUT && now - redial->begun_at < PAUSE_BETWEEN_CALLS;
    redial->is_put_off = !redial->dial && must_pause;
    if (!redial->dial && !must_pause) {
        call(redial);
    }
}

static struct redial *add(struct overlay *overlay, int peer, enum overlay_call purpose) {
    if (!overlay->address_lists ||
        (purpose == CALL_OF_STALL && count_with(overlay, purpose) >= MOST_STALLS_TOLD)) {
        return NULL;
    }
    struct redial *redial = malloc(sizeof *redial);
    if (redial) {
        *redial = (struct redial){.overlay = overlay, .peer = peer, .purpose = purpose};
        TAILQ_INSERT_TAIL(&overlay->redials, redial, in_overlay);
    }
    return redial;
}

void redial_start(struct overlay *overlay, int peer, enum overlay_call purpose) {
    struct redial *redial = find(overlay, peer, purpose);
    redial = redial ? redial : add(overlay, peer, purpose);
    if (!redial) {
        return;
    }
    redial->wanted_at = clock_now();
    call_after_pause(redial, redial->wanted_at);
}

bool redial_is_reconnecting(const struct overlay *overlay, int peer) {
    const struct redial *redial = find(overlay, peer, CALL_FOR_CONTROL);
    return redial && (redial->dial || redial->is_put_off);
}

/* Whether the calls that tell of a stall are being answered. */
static bool gets_through(const struct overlay *overlay, int peer) {
    const struct redial *redial = find(overlay, peer, CALL_OF_STALL);
    return redial && redial->answered_at != 0 &&
           clock_now() - redial->answered_at < ANSWER_HOLDS_FOR;
}

void overlay_report_stall(struct overlay *overlay, int peer) {
    remote_mark_stalled(overlay->peers, peer);
    redial_start(overlay, peer, CALL_OF_STALL);
    overlay_stay_awake(overlay);
}

/* A firewall or a router can lose one connection alone. If so, a new one will do. */
bool redial_on_trouble(struct gossip *gossip, const struct control *control,
                       enum tcp_health health) {
    struct overlay *overlay = CONTAINER_OF(gossip, struct overlay, gossip);
    overlay_report_stall(overlay, control->peer);
    if (health != HEALTH_CUT) {
        return false;
    }
    if (control_has_worked(control) && control->tracker.is_silent &&
        gets_through(overlay, control->peer)) {
        return true;
    }
    redial_start(overlay, control->peer, CALL_OF_CUT);
    return false;
}

static void tend_call_for_control(struct redial *redial, int64_t now) {
    const struct overlay *overlay = redial->overlay;
    if (peer_has_ended(overlay->peers, redial->peer) ||
        gossip_find_control(&overlay->gossip, redial->peer, false)) {
        dial_cancel(&redial->dial);
        redial->is_put_off = false;
    } else if (redial->is_put_off) {
        call_after_pause(redial, now);
    }
}

static bool is_needed(const struct redial *redial, int64_t now) {
    switch (redial->purpose) {
    case CALL_FOR_CONTROL:
        return redial->dial || redial->is_put_off || now - redial->begun_at < PAUSE_BETWEEN_CALLS;
    case CALL_OF_STALL:
        return now - redial->wanted_at < 2 * PAUSE_BETWEEN_CALLS;
    default:
        return redial->dial != NULL;
    }
}

static void drop(struct overlay *overlay, struct redial *redial) {
    TAILQ_REMOVE(&overlay->redials, redial, in_overlay);
    dial_cancel(&redial->dial);
    free(redial);
}

void redial_tick(struct overlay *overlay) {
    const int64_t now = clock_now();
    FOR_EACH_REMOVABLE(struct redial, redial, &overlay->redials, in_overlay) {
        if (redial->purpose == CALL_FOR_CONTROL) {
            tend_call_for_control(redial, now);
        }
        if (!is_needed(redial, now)) {
            drop(overlay, redial);
        }
    }
}

void redial_cancel_all(struct overlay *overlay) {
    FOR_EACH_REMOVABLE(struct redial, redial, &overlay->redials, in_overlay) {
        drop(overlay, redial);
    }
}

bool redial_hear(struct overlay *overlay, const struct caller *caller) {
    remote_mark_stalled(overlay->peers, caller->rank);
    /* If only this end is deaf, it must reset the connection before the caller gives up on it. */
    overlay_stay_awake(overlay);
    if (caller->use != CALL_OF_CUT) {
        return true;
    }
    const struct control *control = gossip_find_control(&overlay->gossip, caller->rank, false);
    struct text reason = {0};
    gossip_describe_link(overlay->peers, caller->rank, control ? &control->tracker : NULL, &reason);
    text_add(&reason, " is cut: what that rank sent did not get here within RONDO_NET_TIMEOUT");
    return remote_mark_host_unreachable(overlay->peers, caller->rank, reason.string);
}
