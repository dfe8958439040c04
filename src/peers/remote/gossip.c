#include "peers/remote/gossip.h"

#include "peers/remote/remote_entry.h"
#include "socket/tcp.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>

/* A peer that is this far behind is stopped, and need not catch up on passing news. */
#define LONGEST_BACKLOG (256 * KIB)

rondo_status gossip_open(struct gossip *gossip) {
    const size_t rank_count = (size_t)gossip->peers->rank_count;
    TAILQ_INIT(&gossip->controls);
    gossip->published = calloc(rank_count, sizeof *gossip->published);
    gossip->states = calloc(rank_count, sizeof *gossip->states);
    if (!gossip->published || !gossip->states) {
        free(gossip->published);
        free(gossip->states);
        return fail_no_memory("a communicator");
    }
    return RONDO_OK;
}

static void queue_frame(struct control *control, const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    control_queue(control, wire, frame_encode(frame, wire));
}

/* What other connections have yet to deliver is lost if the peer speaks after they close. */
static void queue_own_state(const struct peer_table *peers, struct control *liveness) {
    struct frame frame;
    frame_of_state(peers, peers->rank, peer_state_of(peers_own_entry(peers)), &frame);
    queue_frame(liveness, &frame);
}

void gossip_close(struct gossip *gossip) {
    gossip_publish(gossip);
    FOR_EACH_CONTROL(control, gossip) {
        if (control->is_liveness) {
            queue_own_state(gossip->peers, control);
        }
        control_free(control);
    }
    free(gossip->published);
    free(gossip->states);
}

const struct control *gossip_find_control(const struct gossip *gossip, int peer, bool is_liveness) {
    FOR_EACH_CONTROL(control, gossip) {
        if (control->peer == peer && control->state == CONTROL_OPEN &&
            control->is_liveness == is_liveness) {
            return control;
        }
    }
    return NULL;
}

/* News on a liveness connection must not overtake what the peer had sent before it. */
static bool must_wait_its_turn(const struct control *control) {
    return control->is_liveness && gossip_find_control(control->gossip, control->peer, false);
}

static bool listens(const struct control *control) {
    return control->state == CONTROL_OPEN && !control->only_hears_refusal && !control->is_liveness;
}

static bool lacks_posts(const struct known_entry *known, uint32_t post_count) {
    return !known->has_come || call_is_before(known->post_count, post_count);
}

static void learn_posts(struct known_entry *known, uint32_t post_count) {
    if (lacks_posts(known, post_count)) {
        known->has_come = true;
        known->post_count = post_count;
    }
}

static void publish_mailbox(struct gossip *gossip, int rank, bool has_new_controls) {
    const struct peer *entry = &gossip->peers->entries[rank];
    if (atomic_load(&entry->liveness.presence) == PRESENCE_AWAITED ||
        (!has_new_controls &&
         !lacks_posts(&gossip->published[rank], atomic_load(&entry->mailbox.post_count)))) {
        return;
    }
    struct frame frame;
    frame_of_mailbox(gossip->peers, rank, &frame);
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(&frame, wire);
    learn_posts(&gossip->published[rank], frame.mailbox.post_count);
    FOR_EACH_CONTROL(control, gossip) {
        if (listens(control) && lacks_posts(&control->known[rank], frame.mailbox.post_count)) {
            learn_posts(&control->known[rank], frame.mailbox.post_count);
            control_queue(control, wire, bytes);
        }
    }
}

static void publish_state(struct gossip *gossip, int rank, bool has_new_controls) {
    const struct peer_state state = gossip->states[rank];
    if (!state_has_news(state, has_new_controls ? (struct peer_state){0}
                                                : gossip->published[rank].state)) {
        return;
    }
    struct frame frame;
    frame_of_state(gossip->peers, rank, state, &frame);
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(&frame, wire);
    gossip->published[rank].state = state;
    FOR_EACH_CONTROL(control, gossip) {
        if (listens(control) && state_has_news(state, control->known[rank].state)) {
            control->known[rank].state = state_merged(state, control->known[rank].state);
            control_queue(control, wire, bytes);
        }
    }
}

static void publish_refusal(struct gossip *gossip) {
    const char *refusal = peers_refusal(gossip->peers);
    FOR_EACH_CONTROL(control, gossip) {
        if (refusal && !control->knows_refusal) {
            control->knows_refusal = true;
            struct frame frame;
            frame_start(&frame, FRAME_REFUSAL);
            snprintf(frame.refusal, sizeof frame.refusal, "%s", refusal);
            gossip_tell(control, &frame);
        }
    }
}

static void publish_table(struct gossip *gossip, bool has_new_controls) {
    const int rank_count = gossip->peers->rank_count;
    publish_refusal(gossip);
    for (int rank = 0; rank < rank_count; rank++) {
        gossip->states[rank] = peer_state_of(&gossip->peers->entries[rank]);
    }
    for (int rank = 0; rank < rank_count; rank++) {
        publish_mailbox(gossip, rank, has_new_controls);
    }
    for (int rank = 0; rank < rank_count; rank++) {
        publish_state(gossip, rank, has_new_controls);
    }
}

void gossip_publish(struct gossip *gossip) {
    bool has_new_controls = false;
    FOR_EACH_CONTROL(control, gossip) {
        has_new_controls |= control->is_new;
        control->is_new = false;
    }
    const unsigned changes = atomic_load(&gossip->peers->summary->changes);
    if (has_new_controls || changes != gossip->changes_published) {
        gossip->changes_published = changes;
        publish_table(gossip, has_new_controls);
    }
    FOR_EACH_CONTROL(control, gossip) {
        control_flush(control);
    }
}

static void queue_unless_behind(struct control *control, const uint8_t *wire, size_t bytes) {
    if (control->state == CONTROL_OPEN && !control->is_liveness &&
        control->outbox_bytes < LONGEST_BACKLOG) {
        control_queue(control, wire, bytes);
    }
}

void gossip_tell(struct control *control, const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    queue_unless_behind(control, wire, frame_encode(frame, wire));
}

void gossip_tell_others(struct gossip *gossip, const struct control *except,
                        const struct frame *frame) {
    uint8_t wire[FRAME_WIRE_BYTES];
    const size_t bytes = frame_encode(frame, wire);
    FOR_EACH_CONTROL(control, gossip) {
        if (control != except && control->peer != CONTROL_TO_ROOT) {
            queue_unless_behind(control, wire, bytes);
        }
    }
}

static bool take(struct control *control, const struct frame *frame) {
    struct gossip *gossip = control->gossip;
    if (frame->kind == FRAME_GREETING) {
        return true;
    }
    if (must_wait_its_turn(control)) {
        return false;
    }
    switch (frame->kind) {
    case FRAME_REFUSAL:
        control->knows_refusal = true;
        peers_refuse(gossip->peers, frame->refusal);
        return true;
    case FRAME_MAILBOX:
        gossip->has_taken_posts = true;
        learn_posts(&control->known[frame->mailbox.rank], frame->mailbox.post_count);
        return remote_entry_update(gossip->peers, frame);
    case FRAME_STATE:
        control->known[frame->state.rank].state =
            state_merged(frame->state.state, control->known[frame->state.rank].state);
        return remote_entry_update(gossip->peers, frame);
    default:
        return !gossip->on_frame || gossip->on_frame(gossip, control, frame);
    }
}

void gossip_describe_link(const struct peer_table *peers, int peer,
                          const struct tcp_tracker *tracker, struct text *text) {
    text_add(text, "the link from ");
    if (peers->rank >= 0) {
        peer_name(peers, peers->rank, text);
    } else {
        text_add(text, "the maker of the unique id");
    }
    text_add(text, " to ");
    peer_name(peers, peer, text);
    if (tracker) {
        text_add(text, ", ");
        tcp_tracker_describe(tracker, text);
        text_add(text, ",");
    }
}

void gossip_describe_cut(const struct peer_table *peers, int peer,
                         const struct tcp_tracker *tracker, struct text *text) {
    gossip_describe_link(peers, peer, tracker, text);
    text_add(text, " is cut: that host gave no answer within RONDO_NET_TIMEOUT");
}

/* The root cannot call a rank back, and tells the others of either end. */
static bool record_reset(const struct peer_table *peers, const struct control *control) {
    if (peers->rank >= 0) {
        return true;
    }
    struct text reason = {0};
    gossip_describe_link(peers, control->peer, &control->tracker, &reason);
    text_add(&reason, " was reset during start-up: either that rank died, or the network did it");
    return remote_mark_lost(peers, control->peer, PRESENCE_UNREACHABLE, reason.string);
}

/* The root may know nothing yet of that rank, and so cannot tell of its loss. */
static bool record_changed_bytes(const struct peer_table *peers, const struct control *control) {
    struct text reason = {0};
    gossip_describe_link(peers, control->peer, &control->tracker, &reason);
    text_add(&reason, TLS_ERROR_TEXT);
    if (peers->rank < 0) {
        peers_refuse(peers, reason.string);
        return true;
    }
    return remote_mark_host_unreachable(peers, control->peer, reason.string);
}

static bool record_end(const struct peer_table *peers, const struct control *control) {
    if (control->peer != CONTROL_TO_ROOT && control->error == TLS_ERROR) {
        return record_changed_bytes(peers, control);
    }
    if (control->peer == CONTROL_TO_ROOT || control->state == CONTROL_DISMISSED ||
        control->only_hears_refusal || !peer_is_remote(peers, control->peer)) {
        return true;
    }
    if (control->state == CONTROL_RESET) {
        return record_reset(peers, control);
    }
    if (control->state == CONTROL_HUNG_UP) {
        return !must_wait_its_turn(control) &&
               remote_mark_lost(peers, control->peer, PRESENCE_DEAD, "");
    }
    struct text reason = {0};
    gossip_describe_cut(peers, control->peer, &control->tracker, &reason);
    return remote_mark_host_unreachable(peers, control->peer, reason.string);
}

static void clear_ended_controls(struct gossip *gossip) {
    FOR_EACH_CONTROL(control, gossip) {
        if (control->state != CONTROL_OPEN && record_end(gossip->peers, control)) {
            TAILQ_REMOVE(&gossip->controls, control, in_gossip);
            gossip->on_end(gossip, control);
            control_free(control);
        } else {
            control->is_held_up |= control->state != CONTROL_OPEN;
        }
    }
}

static void digest(struct gossip *gossip) {
    clear_ended_controls(gossip);
    gossip_publish(gossip);
    if (gossip->has_taken_posts) {
        gossip->has_taken_posts = false;
        peers_wake_callers(gossip->peers);
    }
}

void gossip_dismiss(struct gossip *gossip, int peer) {
    gossip_publish(gossip);
    FOR_EACH_CONTROL(control, gossip) {
        if (control->peer == peer) {
            TAILQ_REMOVE(&gossip->controls, control, in_gossip);
            control_free(control);
        }
    }
}

static void on_ready(struct watched *watched) {
    struct control *control = CONTAINER_OF(watched, struct control, watched);
    struct gossip *gossip = control->gossip;
    control_receive(control, gossip->peers->rank_count, take);
    const bool is_held_up = control->is_held_up || control->state != CONTROL_OPEN;
    digest(gossip);
    if (is_held_up && gossip->on_held_up) {
        gossip->on_held_up(gossip);
    }
}

struct control *gossip_add_control(struct gossip *gossip, int socket, struct tls *tls, int peer) {
    struct control *control = control_new(socket, tls, gossip->peers->rank_count, on_ready);
    if (control) {
        control->gossip = gossip;
        control->peer = peer;
        TAILQ_INSERT_HEAD(&gossip->controls, control, in_gossip);
        tcp_tracker_start(&control->tracker, socket, gossip->cut_after);
    }
    return control;
}

void gossip_add_liveness(struct gossip *gossip, int socket, struct tls *tls, int peer,
                         bool is_caller) {
    struct control *liveness = gossip_add_control(gossip, socket, tls, peer);
    if (!liveness) {
        return;
    }
    liveness->is_liveness = true;
    liveness->is_new = false;
    if (is_caller) {
        liveness->has_spoken = true; /* by its welcome */
        struct frame frame;
        frame_start(&frame, FRAME_GREETING);
        queue_frame(liveness, &frame);
        control_flush(liveness);
    }
}

static void check_health(struct gossip *gossip, struct control *control) {
    if (control->is_overdue) {
        control->state = CONTROL_CUT;
        return;
    }
    const enum tcp_health health = control_check_health(control);
    control->is_overdue = health == HEALTH_CUT;
    if (health != HEALTH_GOOD && control->peer != CONTROL_TO_ROOT && gossip->on_trouble &&
        gossip->on_trouble(gossip, control, health)) {
        tcp_reset(control->watched.socket);
        control->state = CONTROL_RESET;
    }
}

bool gossip_tick(struct gossip *gossip) {
    const int64_t now = clock_now();
    const bool checks_health = now - gossip->health_checked_at > TCP_CHECK_EVERY;
    if (checks_health) {
        gossip->health_checked_at = now;
    }
    FOR_EACH_CONTROL(control, gossip) {
        if (control->is_held_up) {
            control_receive(control, gossip->peers->rank_count, take);
        } else if (checks_health) {
            check_health(gossip, control);
        }
    }
    digest(gossip);
    bool has_trouble = false;
    FOR_EACH_CONTROL(control, gossip) {
        has_trouble |= control->is_held_up || control->tracker.unanswered_for > 0;
    }
    return has_trouble;
}
