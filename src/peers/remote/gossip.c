#include "peers/remote/gossip.h"

#include "peers/remote/mirror.h"
#include "socket/tcp.h"

#include <stdio.h>
#include <stdlib.h>

/* A peer that is this far behind is stopped, and need not catch up on passing news. */
#define LONGEST_BACKLOG (256 * KIB)

rondo_status gossip_open(struct gossip *gossip) {
    const size_t rank_count = (size_t)gossip->roster->rank_count;
    gossip->published = calloc(rank_count, sizeof *gossip->published);
    gossip->fates = calloc(rank_count, sizeof *gossip->fates);
    if (!gossip->published || !gossip->fates) {
        free(gossip->published);
        free(gossip->fates);
        return fail_no_memory("a communicator");
    }
    return RONDO_OK;
}

static void queue_frame(struct tie *tie, const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    tie_queue(tie, wire, frame_encode(frame, wire));
}

/* What the other ties have yet to deliver is lost if the peer speaks on them after they close. */
static void queue_own_fate(const struct roster *roster, struct tie *canary) {
    struct frame frame;
    mirror_describe_fate(roster, roster->rank, fate_of(roster_own_card(roster)), &frame);
    queue_frame(canary, &frame);
}

void gossip_close(struct gossip *gossip) {
    gossip_publish(gossip);
    while (gossip->ties) {
        struct tie *tie = gossip->ties;
        gossip->ties = tie->next;
        if (tie->is_canary) {
            queue_own_fate(gossip->roster, tie);
        }
        tie_free(tie);
    }
    free(gossip->published);
    free(gossip->fates);
}

const struct tie *gossip_find_tie(const struct gossip *gossip, int peer, bool is_canary) {
    const struct tie *tie = gossip->ties;
    while (tie && (tie->peer != peer || tie->state != TIE_OPEN || tie->is_canary != is_canary)) {
        tie = tie->next;
    }
    return tie;
}

/* A canary's news must not overtake what the peer had sent before it. */
static bool must_wait_its_turn(const struct tie *tie) {
    return tie->is_canary && gossip_find_tie(tie->gossip, tie->peer, false);
}

static bool listens(const struct tie *tie) {
    return tie->state == TIE_OPEN && !tie->is_misfit && !tie->is_canary;
}

static bool lacks_notes(const struct knowledge *known, uint32_t notes_posted) {
    return !known->has_come || call_is_before(known->notes_posted, notes_posted);
}

static void learn_notes(struct knowledge *known, uint32_t notes_posted) {
    if (lacks_notes(known, notes_posted)) {
        known->has_come = true;
        known->notes_posted = notes_posted;
    }
}

static void publish_notes(struct gossip *gossip, int rank, bool has_new_ties) {
    const struct card *card = &gossip->roster->cards[rank];
    if (atomic_load(&card->presence) == PRESENCE_AWAITED ||
        (!has_new_ties &&
         !lacks_notes(&gossip->published[rank], atomic_load(&card->notes_posted)))) {
        return;
    }
    struct frame frame;
    mirror_describe_notes(gossip->roster, rank, &frame);
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(&frame, wire);
    learn_notes(&gossip->published[rank], frame.notes.notes_posted);
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        if (listens(tie) && lacks_notes(&tie->known[rank], frame.notes.notes_posted)) {
            learn_notes(&tie->known[rank], frame.notes.notes_posted);
            tie_queue(tie, wire, bytes);
        }
    }
}

static void publish_fate(struct gossip *gossip, int rank, bool has_new_ties) {
    const struct fate fate = gossip->fates[rank];
    if (!fate_has_news(fate, has_new_ties ? (struct fate){0} : gossip->published[rank].fate)) {
        return;
    }
    struct frame frame;
    mirror_describe_fate(gossip->roster, rank, fate, &frame);
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(&frame, wire);
    gossip->published[rank].fate = fate;
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        if (listens(tie) && fate_has_news(fate, tie->known[rank].fate)) {
            tie->known[rank].fate = fate_merged(fate, tie->known[rank].fate);
            tie_queue(tie, wire, bytes);
        }
    }
}

static void publish_refusal(struct gossip *gossip) {
    const char *refusal = roster_refusal(gossip->roster);
    for (struct tie *tie = gossip->ties; refusal && tie; tie = tie->next) {
        if (!tie->knows_refusal) {
            tie->knows_refusal = true;
            struct frame frame;
            frame_start(&frame, FRAME_REFUSAL);
            snprintf(frame.refusal, sizeof frame.refusal, "%s", refusal);
            gossip_tell(tie, &frame);
        }
    }
}

void gossip_publish(struct gossip *gossip) {
    const int rank_count = gossip->roster->rank_count;
    bool has_new_ties = false;
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        has_new_ties |= tie->is_new;
        tie->is_new = false;
    }
    publish_refusal(gossip);
    for (int rank = 0; rank < rank_count; rank++) {
        gossip->fates[rank] = fate_of(&gossip->roster->cards[rank]);
    }
    for (int rank = 0; rank < rank_count; rank++) {
        publish_notes(gossip, rank, has_new_ties);
    }
    for (int rank = 0; rank < rank_count; rank++) {
        publish_fate(gossip, rank, has_new_ties);
    }
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        tie_flush(tie);
    }
}

static void queue_unless_behind(struct tie *tie, const uint8_t *wire, size_t bytes) {
    if (tie->state == TIE_OPEN && !tie->is_canary && tie->outbox_bytes < LONGEST_BACKLOG) {
        tie_queue(tie, wire, bytes);
    }
}

void gossip_tell(struct tie *tie, const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    queue_unless_behind(tie, wire, frame_encode(frame, wire));
}

void gossip_tell_others(struct gossip *gossip, const struct tie *except,
                        const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(frame, wire);
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        if (tie != except && tie->peer != TIE_TO_ROOT) {
            queue_unless_behind(tie, wire, bytes);
        }
    }
}

static bool take(struct tie *tie, const struct frame *frame) {
    struct gossip *gossip = tie->gossip;
    if (frame->kind == FRAME_GREETING) {
        return true;
    }
    if (must_wait_its_turn(tie)) {
        return false;
    }
    switch (frame->kind) {
    case FRAME_REFUSAL:
        tie->knows_refusal = true;
        roster_refuse(gossip->roster, frame->refusal);
        return true;
    case FRAME_NOTES:
        gossip->has_taken_notes = true;
        learn_notes(&tie->known[frame->notes.rank], frame->notes.notes_posted);
        return mirror_update(gossip->roster, frame);
    case FRAME_FATE:
        tie->known[frame->fate.rank].fate =
            fate_merged(frame->fate.fate, tie->known[frame->fate.rank].fate);
        return mirror_update(gossip->roster, frame);
    default:
        return !gossip->on_frame || gossip->on_frame(gossip, tie, frame);
    }
}

void gossip_describe_link(const struct roster *roster, int peer, const struct tcp_monitor *monitor,
                          struct text *text) {
    text_add(text, "the link from ");
    if (roster->rank >= 0) {
        roster_name(roster, roster->rank, text);
    } else {
        text_add(text, "the maker of the unique id");
    }
    text_add(text, " to ");
    roster_name(roster, peer, text);
    if (monitor) {
        text_add(text, ", ");
        tcp_monitor_describe(monitor, text);
        text_add(text, ",");
    }
}

void gossip_describe_cut(const struct roster *roster, int peer, const struct tcp_monitor *monitor,
                         struct text *text) {
    gossip_describe_link(roster, peer, monitor, text);
    text_add(text, " is cut: that host gave no answer within RONDO_NET_TIMEOUT");
}

/* The root cannot call a rank back, and tells the others of either end. */
static bool record_reset(const struct roster *roster, const struct tie *tie) {
    if (roster->rank >= 0) {
        return true;
    }
    struct text reason = {0};
    gossip_describe_link(roster, tie->peer, &tie->monitor, &reason);
    text_add(&reason, " was reset during start-up: either that rank died, or the network did it");
    return mirror_mark_lost(roster, tie->peer, PRESENCE_UNREACHABLE, reason.string);
}

static bool record_end(const struct roster *roster, const struct tie *tie) {
    if (tie->peer == TIE_TO_ROOT || tie->state == TIE_DISMISSED || tie->is_misfit ||
        !roster_is_remote(roster, tie->peer)) {
        return true;
    }
    if (tie->state == TIE_RESET) {
        return record_reset(roster, tie);
    }
    if (tie->state == TIE_HUNG_UP) {
        return !must_wait_its_turn(tie) && mirror_mark_lost(roster, tie->peer, PRESENCE_DEAD, "");
    }
    struct text reason = {0};
    gossip_describe_cut(roster, tie->peer, &tie->monitor, &reason);
    return mirror_mark_host_unreachable(roster, tie->peer, reason.string);
}

static void clear_ended_ties(struct gossip *gossip) {
    for (struct tie **place = &gossip->ties; *place;) {
        struct tie *tie = *place;
        if (tie->state != TIE_OPEN && record_end(gossip->roster, tie)) {
            *place = tie->next;
            gossip->on_end(gossip, tie);
            tie_free(tie);
        } else {
            tie->is_held_up |= tie->state != TIE_OPEN;
            place = &tie->next;
        }
    }
}

static void digest(struct gossip *gossip) {
    clear_ended_ties(gossip);
    gossip_publish(gossip);
    if (gossip->has_taken_notes) {
        gossip->has_taken_notes = false;
        roster_wake_callers(gossip->roster);
    }
}

void gossip_dismiss(struct gossip *gossip, int peer) {
    gossip_publish(gossip);
    for (struct tie **place = &gossip->ties; *place;) {
        struct tie *tie = *place;
        if (tie->peer == peer) {
            *place = tie->next;
            tie_free(tie);
        } else {
            place = &tie->next;
        }
    }
}

static void on_ready(struct watched *watched) {
    struct tie *tie = CONTAINER_OF(watched, struct tie, watched);
    struct gossip *gossip = tie->gossip;
    tie_receive(tie, gossip->roster->rank_count, take);
    digest(gossip);
}

struct tie *gossip_add_tie(struct gossip *gossip, int socket, int peer) {
    struct tie *tie = tie_new(socket, gossip->roster->rank_count, on_ready);
    if (tie) {
        tie->gossip = gossip;
        tie->peer = peer;
        tie->next = gossip->ties;
        gossip->ties = tie;
        tcp_monitor_start(&tie->monitor, socket, gossip->cut_after);
    }
    return tie;
}

void gossip_add_canary(struct gossip *gossip, int socket, int peer, bool is_caller) {
    struct tie *canary = gossip_add_tie(gossip, socket, peer);
    if (!canary) {
        return;
    }
    canary->is_canary = true;
    canary->is_new = false;
    if (is_caller) {
        canary->has_spoken = true; /* by its welcome */
        struct frame frame;
        frame_start(&frame, FRAME_GREETING);
        queue_frame(canary, &frame);
        tie_flush(canary);
    }
}

static void check_health(struct gossip *gossip, struct tie *tie) {
    if (tie->is_overdue) {
        tie->state = TIE_CUT;
        return;
    }
    const enum tcp_health health = tcp_monitor_check(&tie->monitor, tie->watched.socket);
    tie->is_overdue = health == HEALTH_CUT;
    if (health != HEALTH_GOOD && tie->peer != TIE_TO_ROOT && gossip->on_trouble &&
        gossip->on_trouble(gossip, tie, health)) {
        tcp_reset(tie->watched.socket);
        tie->state = TIE_RESET;
    }
}

void gossip_tick(struct gossip *gossip) {
    const int64_t now = clock_now();
    const bool checks_health = now - gossip->health_checked_at > TCP_CHECK_EVERY;
    if (checks_health) {
        gossip->health_checked_at = now;
    }
    for (struct tie *tie = gossip->ties; tie; tie = tie->next) {
        if (tie->is_held_up) {
            tie_receive(tie, gossip->roster->rank_count, take);
        } else if (checks_health) {
            check_health(gossip, tie);
        }
    }
    digest(gossip);
}
