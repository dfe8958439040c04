/* The overlay's life, its ticks, and its connection to the root during start-up. */
#include "bootstrap/all_gather.h"
#include "bootstrap/root.h"
#include "monitor/remote/internal.h"
#include "trace/recorder.h"
#include "util/timeouts.h"

#include <stdlib.h>

/* ---- The uplink ---- */

static void on_root_answer(void *owner, int socket, struct tls *tls) {
    struct overlay *overlay = owner;
    overlay->uplink_dial = NULL;
    overlay->uplink = UPLINK_OPEN;
    if (socket >= 0) {
        overlay_add_control(overlay, socket, tls, CONTROL_TO_ROOT);
    }
    timer_start(&overlay->timer, UPLINK_TICK);
}

static void on_root_failure(void *owner, const char *tried, int64_t failing_for) {
    struct overlay *overlay = owner;
    const int64_t limit = overlay->gossip.cut_after;
    struct text refusal = {0};
    text_add(&refusal, "the link from rank %d to %s, ", overlay->peers->rank,
             root_owner(&overlay->id));
    if (dial_met_other_encryption(overlay->uplink_dial, &refusal)) {
        peers_refuse(overlay->peers, refusal.string);
        overlay->uplink = UPLINK_NONE;
        dial_cancel(&overlay->uplink_dial);
    } else if (overlay->root_is_due && limit > 0 && failing_for > limit) {
        overlay->uplink = UPLINK_FAILED;
        text_add(&overlay->uplink_trouble,
                 "cannot reach the process that made the unique id (pid %d); tried %s",
                 (int)overlay->id.maker.pid, tried);
        dial_cancel(&overlay->uplink_dial);
    }
}

rondo_status overlay_call_root(struct overlay *overlay) {
    struct dial_order order = overlay_order_for(overlay, 0, SERVICE_ROOT);
    order.owner = overlay;
    order.on_answer = on_root_answer;
    order.on_failure = on_root_failure;
    /* On the maker's own machine the job may need no network at all. */
    const struct process *maker = &overlay->id.maker;
    const bool root_is_due = maker->scope != 0 && maker->scope != process_self().scope;
    loop_lock();
    overlay->root_is_due = root_is_due;
    overlay->uplink = UPLINK_CALLING;
    const rondo_status status = dial_start(&order, &overlay->uplink_dial);
    loop_unlock();
    return status;
}

bool overlay_is_calling_root(struct overlay *overlay) {
    loop_lock();
    const bool is_calling = overlay->uplink_dial != NULL;
    loop_unlock();
    return is_calling;
}

/* Or -1, if no rank that has come is in the root's process. */
static int rank_beside_root(const struct overlay *overlay) {
    const struct process *maker = &overlay->id.maker;
    return maker->pid == 0 ? 0 : peers_find_process(overlay->peers, maker);
}

/* A rank that dies before it has any neighbour would otherwise only be found to refuse calls. */
static void mark_rank_beside_root_dead(const struct overlay *overlay) {
    const struct process *maker = &overlay->id.maker;
    const int rank = rank_beside_root(overlay);
    if (rank < 0 || peer_has_ended(overlay->peers, rank)) {
        return;
    }
    if (maker->pid == 0 ||
        (maker->scope != 0 && overlay->peers->entries[rank].identity.pid_scope != 0)) {
        remote_mark_lost(overlay->peers, rank,
                         overlay->root_was_reset ? PRESENCE_UNREACHABLE : PRESENCE_DEAD,
                         overlay->uplink_trouble.string);
    }
}

static void on_end(struct gossip *gossip, const struct control *control) {
    struct overlay *overlay = CONTAINER_OF(gossip, struct overlay, gossip);
    overlay_stay_awake(overlay);
    if (control->peer != CONTROL_TO_ROOT && control->state == CONTROL_RESET) {
        redial_start(overlay, control->peer, CALL_FOR_CONTROL);
    }
    if (control->peer != CONTROL_TO_ROOT || overlay->uplink != UPLINK_OPEN) {
        return;
    }
    overlay->uplink = control->state == CONTROL_DISMISSED ? UPLINK_NONE : UPLINK_FAILED;
    overlay->root_was_reset = control->state == CONTROL_RESET;
    overlay->root_has_died =
        (control->state == CONTROL_HUNG_UP || overlay->root_was_reset) && !overlay->root_may_close;
    const struct peer_table *peers = overlay->peers;
    const int rank = rank_beside_root(overlay);
    if (rank >= 0) {
        peer_name(peers, rank, &overlay->uplink_trouble);
    } else {
        text_add(&overlay->uplink_trouble, "the process that made the unique id (pid %d)",
                 (int)overlay->id.maker.pid);
    }
    all_gather_describe_loss(peers, control->state == CONTROL_CUT, &overlay->uplink_trouble);
    if (control->error == TLS_ERROR) {
        text_add(&overlay->uplink_trouble, "; the link to it, ");
        tcp_tracker_describe(&control->tracker, &overlay->uplink_trouble);
        text_add(&overlay->uplink_trouble, "," TLS_ERROR_TEXT);
    } else if (overlay->root_was_reset) {
        text_add(&overlay->uplink_trouble, "; or else the network reset the link to it, ");
        tcp_tracker_describe(&control->tracker, &overlay->uplink_trouble);
    }
}

void overlay_describe_uplink(struct overlay *overlay, struct text *text) {
    loop_lock();
    if (overlay->uplink_dial) {
        text_add(text, "this host has not reached the others; it tried ");
        dial_describe(overlay->uplink_dial, text);
    }
    loop_unlock();
}

bool overlay_has_lost_root(struct overlay *overlay, struct text *reason) {
    loop_lock();
    const bool is_lost = overlay->uplink == UPLINK_FAILED;
    *reason = overlay->uplink_trouble;
    loop_unlock();
    return is_lost;
}

void overlay_let_root_close(struct overlay *overlay) {
    loop_lock();
    overlay->root_may_close = true;
    loop_unlock();
}

void overlay_drop_uplink(struct overlay *overlay) {
    loop_lock();
    overlay->is_established = true;
    overlay->uplink = UPLINK_NONE;
    gossip_dismiss(&overlay->gossip, CONTROL_TO_ROOT);
    loop_unlock();
}

/* ---- Its life ---- */

static bool on_frame(struct gossip *gossip, struct control *control, const struct frame *frame) {
    struct overlay *overlay = CONTAINER_OF(gossip, struct overlay, gossip);
    if (frame->kind != FRAME_CLOCK) {
        overlay_stay_awake(overlay);
        return query_hear(overlay, control, frame);
    }
    clock_offset_hear(overlay, control, &frame->clock);
    return true;
}

static void on_held_up(struct gossip *gossip) {
    overlay_stay_awake(CONTAINER_OF(gossip, struct overlay, gossip));
}

/* Returns whether anything is under way. */
static bool tend(struct overlay *overlay) {
    if (overlay->root_has_died) {
        mark_rank_beside_root_dead(overlay);
    }
    redial_tick(overlay);
    neighbours_tick(overlay);
    const bool is_waiting = query_tick(overlay);
    return is_waiting || !TAILQ_EMPTY(&overlay->redials) || !neighbours_are_connected(overlay);
}

static bool is_awake(const struct overlay *overlay) {
    return clock_now() < overlay->awake_until || !overlay->is_established;
}

/* Each tick tends the overlay: one that comes late may be the first since an event. */
static void tick(struct timer *timer) {
    struct overlay *overlay = CONTAINER_OF(timer, struct overlay, timer);
    if (overlay->placement && tend(overlay)) {
        overlay_stay_awake(overlay);
    }
    if (overlay->placement && (is_awake(overlay) || trace_is_on())) { /* only traces use it */
        clock_offset_tick(overlay);
    }
    if (gossip_tick(&overlay->gossip)) {
        overlay_stay_awake(overlay);
    }
    if (overlay->uplink == UPLINK_OPEN && peers_count_awaited(overlay->peers) == 0) {
        timer_start(timer, UPLINK_TICK);
    } else if (is_awake(overlay)) {
        timer_start(timer, GOSSIP_TICK);
    } else {
        timer_start_aligned(timer, IDLE_OVERLAY_TICK);
    }
}

static rondo_status start(struct overlay *overlay) {
    RETURN_IF_FAILED(gossip_open(&overlay->gossip));
    const rondo_status status = loop_hold();
    if (status != RONDO_OK) {
        gossip_close(&overlay->gossip);
        return status;
    }
    timer_start(&overlay->timer, GOSSIP_TICK);
    atomic_store(&overlay->is_open, true);
    return RONDO_OK;
}

rondo_status overlay_open(struct overlay *overlay, const struct peer_table *peers,
                          const struct unique_id *id, const struct settings *settings) {
    if (atomic_load(&overlay->is_open)) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(interfaces_find(settings, &id->root, &overlay->interfaces));
    overlay->peers = peers;
    overlay->settings = settings;
    overlay->id = *id;
    overlay->timer.on_due = tick;
    TAILQ_INIT(&overlay->redials);
    overlay->gossip = (struct gossip){.peers = peers,
                                      .cut_after = (int64_t)(settings->net_timeout * SECOND),
                                      .on_frame = on_frame,
                                      .on_end = on_end,
                                      .on_held_up = on_held_up,
                                      .on_trouble = redial_on_trouble};
    overlay->query.serials = calloc((size_t)peers->rank_count, sizeof(uint32_t));
    if (!overlay->query.serials) {
        return fail_no_memory("a communicator");
    }
    loop_lock();
    const rondo_status status = start(overlay);
    loop_unlock();
    if (status != RONDO_OK) {
        overlay_close(overlay); /* it may be opened again */
    }
    return status;
}

void overlay_close(struct overlay *overlay) {
    if (atomic_load(&overlay->is_open)) {
        loop_lock();
        atomic_store(&overlay->is_open, false);
        timer_stop(&overlay->timer);
        dial_cancel(&overlay->uplink_dial);
        for (int i = 0; i < MOST_NEIGHBOURS; i++) {
            dial_cancel(&overlay->neighbours[i].dial);
        }
        dial_cancel(&overlay->liveness.dial);
        redial_cancel_all(overlay);
        service_close(&overlay->service);
        gossip_close(&overlay->gossip);
        listener_close(overlay->listener);
        loop_release();
        loop_unlock();
    }
    free(overlay->query.serials);
    overlay->query.serials = NULL;
}

void overlay_publish(struct overlay *overlay) {
    if (!atomic_load(&overlay->is_open)) {
        return;
    }
    loop_lock();
    if (atomic_load(&overlay->is_open)) {
        query_tell_calls(overlay);
        gossip_publish(&overlay->gossip);
        overlay_stay_awake(overlay);
        if (overlay->uplink == UPLINK_OPEN) {
            timer_start(&overlay->timer, UPLINK_TICK);
        }
    }
    loop_unlock();
}

void overlay_wake(struct overlay *overlay) {
    if (!atomic_load(&overlay->is_open)) {
        return;
    }
    loop_lock();
    if (atomic_load(&overlay->is_open)) {
        overlay_stay_awake(overlay);
    }
    loop_unlock();
}
