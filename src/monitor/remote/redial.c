#include "monitor/remote/redial.h"

#include "monitor/remote/overlay.h"
#include "peers/remote/mirror.h"

#include <stdlib.h>

/* Whatever reset a control connection may reset each new one at once, and the peer keeps its end
 * for a while. */
#define PAUSE_BETWEEN_CALLS (400 * MILLISECOND)
#define ANSWER_HOLDS_FOR (2 * SECOND)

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
    struct redial *next;
};

static struct redial *find(const struct overlay *overlay, int peer, enum overlay_call purpose) {
    struct redial *redial = overlay->redials;
    while (redial && (redial->peer != peer || redial->purpose != purpose)) {
        redial = redial->next;
    }
    return redial;
}

static int count_with(const struct overlay *overlay, enum overlay_call purpose) {
    int count = 0;
    for (const struct redial *each = overlay->redials; each; each = each->next) {
        count += each->purpose == purpose;
    }
    return count;
}

static void on_answer(void *owner, int socket) {
    struct redial *redial = owner;
    redial->dial = NULL;
    redial->answered_at = clock_now();
    if (socket >= 0) {
        overlay_add_control(redial->overlay, socket, redial->peer);
    }
}

/*
 * Whatever reset the control connection may refuse calls too, so a refusal proves no death: that
 * takes a canary, or a rank on the peer's host. But there may be neither in start-up, or after
 * other deaths.
 */
static bool death_may_go_unseen(const struct overlay *overlay) {
    bool has_deaths = false;
    for (int rank = 0; rank < overlay->peers->rank_count; rank++) {
        has_deaths |= atomic_load(&overlay->peers->entries[rank].presence) == PRESENCE_DEAD;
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
        mirror_mark_call_failed(overlay->peers, redial->peer, was_refused, reason.string);
    } else if (was_refused) {
        dial_cancel(&redial->dial);
    }
}

static void call(struct redial *redial) {
    redial->begun_at = clock_now();
    struct dial_order order = overlay_order_for(redial->overlay, redial->peer, SERVICE_OVERLAY);
    order.caller.use = redial->purpose;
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
    if (!overlay->contacts ||
        (purpose == CALL_OF_STALL && count_with(overlay, purpose) >= MOST_STALLS_TOLD)) {
        return NULL;
    }
    struct redial *redial = malloc(sizeof *redial);
    if (redial) {
        *redial = (struct redial){
            .overlay = overlay, .peer = peer, .purpose = purpose, .next = overlay->redials};
        overlay->redials = redial;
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

bool redial_is_tying(const struct overlay *overlay, int peer) {
    const struct redial *redial = find(overlay, peer, CALL_FOR_CONTROL);
    return redial && (redial->dial || redial->is_put_off);
}

bool redial_gets_through(const struct overlay *overlay, int peer) {
    const struct redial *redial = find(overlay, peer, CALL_OF_STALL);
    return redial && redial->answered_at != 0 &&
           clock_now() - redial->answered_at < ANSWER_HOLDS_FOR;
}

static void tend_call_for_control(struct redial *redial, int64_t now) {
    const struct overlay *overlay = redial->overlay;
    if (atomic_load(&overlay->peers->entries[redial->peer].has_ended) ||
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

static void drop(struct redial **place) {
    struct redial *redial = *place;
    *place = redial->next;
    dial_cancel(&redial->dial);
    free(redial);
}

void redial_tick(struct overlay *overlay) {
    const int64_t now = clock_now();
    for (struct redial **place = &overlay->redials; *place;) {
        if ((*place)->purpose == CALL_FOR_CONTROL) {
            tend_call_for_control(*place, now);
        }
        if (is_needed(*place, now)) {
            place = &(*place)->next;
        } else {
            drop(place);
        }
    }
}

void redial_cancel_all(struct overlay *overlay) {
    while (overlay->redials) {
        drop(&overlay->redials);
    }
}

bool redial_hear(struct overlay *overlay, const struct caller *caller) {
    mirror_note_stall(overlay->peers, caller->rank);
    if (caller->use != CALL_OF_CUT) {
        return true;
    }
    const struct control *control = gossip_find_control(&overlay->gossip, caller->rank, false);
    struct text reason = {0};
    gossip_describe_link(overlay->peers, caller->rank, control ? &control->monitor : NULL, &reason);
    text_add(&reason, " is cut: what that rank sent did not get here within RONDO_NET_TIMEOUT");
    return mirror_mark_host_unreachable(overlay->peers, caller->rank, reason.string);
}
