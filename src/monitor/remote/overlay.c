#include "monitor/remote/overlay.h"

#include "bootstrap/all_gather.h"
#include "peers/remote/mirror.h"
#include "trace/recorder.h"

#include <stdio.h>
#include <stdlib.h>

/* While notes pass through the root, a hub looks this often for those of its host's ranks. */
#define UPLINK_TICK MILLISECOND
/* A peer that has just left refuses calls, so this is longer than the news of that can take. */
#define CALLS_FAIL_AFTER (2 * SECOND)
/* Start-up can do without one, as where only the peer's calls get through. */
#define CANARY_IS_AWAITED_FOR SECOND
/* After an event. It covers two checks of a connection's health. */
#define OVERLAY_STAYS_AWAKE_FOR (2 * TCP_CHECK_EVERY + GOSSIP_TICK)
/* An idle overlay only checks its connections' health, whose longest counted gap this is. */
#define IDLE_OVERLAY_TICK SECOND

static void stay_awake(struct overlay *overlay) {
    const int64_t now = clock_now();
    if (overlay->timer.due_at > now + GOSSIP_TICK) {
        timer_start(&overlay->timer, 0);
    }
    overlay->awake_until = now + OVERLAY_STAYS_AWAKE_FOR;
}

/* With a fixed root, a job's communicators all have one id. Each has host tokens of its own. */
static struct service_name name_of(const struct overlay *overlay, int rank,
                                   enum service_kind kind) {
    const uint64_t token = kind == SERVICE_ROOT ? 0 : overlay->peers->entries[0].host_token;
    const struct service_name name = {
        .comm = {overlay->id.name[0], overlay->id.name[1] ^ token}, .rank = rank, .kind = kind};
    return name;
}

struct service overlay_service(const struct overlay *overlay, enum service_kind kind) {
    const struct service service = {.name = name_of(overlay, overlay->peers->rank, kind),
                                    .secret = {overlay->id.secret[0], overlay->id.secret[1]},
                                    .lacks_descriptors =
                                        &peers_own_entry(overlay->peers)->lacks_descriptors};
    return service;
}

struct dial_order overlay_order_for(const struct overlay *overlay, int peer,
                                    enum service_kind kind) {
    struct dial_order order = {
        .contact = kind == SERVICE_ROOT ? overlay->id.root : overlay->contacts[peer],
        .own = &overlay->interfaces,
        .service = name_of(overlay, peer, kind),
        .caller = {.rank = overlay->peers->rank, .rank_count = overlay->peers->rank_count},
        .secret = {overlay->id.secret[0], overlay->id.secret[1]},
        .connect_limit = overlay->gossip.cut_after,
        .lacks_descriptors = &peers_own_entry(overlay->peers)->lacks_descriptors};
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

void overlay_report_stall(struct overlay *overlay, int peer) {
    mirror_note_stall(overlay->peers, peer);
    redial_start(overlay, peer, CALL_OF_STALL);
    stay_awake(overlay);
}

/* A firewall or a router can lose one connection alone. If so, a new one will do. */
static bool on_trouble(struct gossip *gossip, const struct control *control,
                       enum tcp_health health) {
    struct overlay *overlay = CONTAINER_OF(gossip, struct overlay, gossip);
    overlay_report_stall(overlay, control->peer);
    if (health != HEALTH_CUT) {
        return false;
    }
    if (control->monitor.has_worked && control->monitor.is_silent &&
        redial_gets_through(overlay, control->peer)) {
        return true;
    }
    redial_start(overlay, control->peer, CALL_OF_CUT);
    return false;
}

/* ---- Neighbours ---- */

void overlay_add_control(struct overlay *overlay, int socket, int peer) {
    struct control *control = gossip_add_control(&overlay->gossip, socket, peer);
    gossip_publish(&overlay->gossip);
    stay_awake(overlay);
    if (control) {
        clock_offset_ask(&overlay->clock_offset, control);
    }
    doorbell_wake(&peers_own_entry(overlay->peers)->caller_doorbell);
}

static void on_neighbour_answer(void *owner, int socket) {
    struct neighbour *neighbour = owner;
    neighbour->dial = NULL;
    if (socket >= 0) {
        overlay_add_control(neighbour->overlay, socket, neighbour->rank);
    }
}

static void on_neighbour_failure(void *owner, const char *tried, int64_t failing_for) {
    const struct neighbour *neighbour = owner;
    if (overlay_gives_up(neighbour->overlay, neighbour->dial, failing_for, true)) {
        struct text reason = {0};
        overlay_describe_failed_call(neighbour->overlay, neighbour->rank, tried, &reason);
        mirror_mark_call_failed(neighbour->overlay->peers, neighbour->rank,
                                dial_failure_of(neighbour->dial) == DIAL_REFUSED, reason.string);
    }
}

static bool has_ended(const struct overlay *overlay, int rank) {
    return atomic_load(&overlay->peers->entries[rank].has_ended);
}

static int own_place(const struct overlay *overlay) {
    const int *hosts = overlay->placement->hosts;
    const int own_rank = overlay->peers->rank;
    int place = 0;
    for (int rank = 0; rank < own_rank; rank++) {
        place += hosts[rank] == hosts[own_rank];
    }
    return place;
}

/* The rank that is that far along on its host, or as near to that as there is. */
static int choose_on_host(const struct overlay *overlay, int host, int place) {
    const int *hosts = overlay->placement->hosts;
    int count = 0;
    for (int rank = 0; rank < overlay->peers->rank_count; rank++) {
        count += hosts[rank] == host && !has_ended(overlay, rank);
    }
    int to_skip = count > 0 ? place % count : 0;
    for (int rank = 0; rank < overlay->peers->rank_count; rank++) {
        if (hosts[rank] == host && !has_ended(overlay, rank) && to_skip-- == 0) {
            return rank;
        }
    }
    return -1;
}

static int choose_at_distance(const struct overlay *overlay, int distance, int place) {
    const struct placement *placement = overlay->placement;
    const int own_host = placement->hosts[overlay->peers->rank];
    int rank = -1;
    for (int step = distance; rank < 0 && step < 2 * distance && step < placement->host_count;
         step++) {
        rank = choose_on_host(overlay, (own_host + step) % placement->host_count, place);
    }
    return rank;
}

static int choose_neighbour(const struct overlay *overlay, int index) {
    const int place = own_place(overlay);
    if (index < MOST_DISTANCES) {
        return choose_at_distance(overlay, 1 << index, place);
    }
    const int rank = choose_at_distance(overlay, 1, place / 2);
    return rank == overlay->neighbours[0].rank ? -1 : rank;
}

static void on_canary_answer(void *owner, int socket) {
    struct neighbour *canary = owner;
    canary->dial = NULL;
    if (socket >= 0) {
        gossip_add_canary(&canary->overlay->gossip, socket, canary->rank, true);
        doorbell_wake(&peers_own_entry(canary->overlay->peers)->caller_doorbell);
    }
}

/* The control connection to the same rank is the one to judge by. */
static void on_canary_failure(void *owner, const char *tried, int64_t failing_for) {
    (void)owner;
    (void)tried;
    (void)failing_for;
}

static bool is_missing(const struct overlay *overlay, const struct neighbour *neighbour) {
    const bool is_canary = neighbour == &overlay->canary;
    return neighbour->rank >= 0 &&
           !gossip_find_control(&overlay->gossip, neighbour->rank, is_canary);
}

static void call_if_missing(struct overlay *overlay, struct neighbour *neighbour) {
    if (neighbour->dial || !is_missing(overlay, neighbour) ||
        redial_is_tying(overlay, neighbour->rank)) {
        return;
    }
    const bool is_canary = neighbour == &overlay->canary;
    struct dial_order order = overlay_order_for(overlay, neighbour->rank, SERVICE_OVERLAY);
    order.caller.use = is_canary ? CALL_FOR_CANARY : CALL_FOR_CONTROL;
    order.lacks_descriptors = is_canary ? NULL : order.lacks_descriptors;
    order.owner = neighbour;
    order.on_answer = is_canary ? on_canary_answer : on_neighbour_answer;
    order.on_failure = is_canary ? on_canary_failure : on_neighbour_failure;
    dial_start(&order, &neighbour->dial);
}

static bool has_all_neighbours(const struct overlay *overlay) {
    bool has_all = true;
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        has_all &= !is_missing(overlay, &overlay->neighbours[i]);
    }
    return has_all;
}

static void tend_neighbours(struct overlay *overlay) {
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        struct neighbour *neighbour = &overlay->neighbours[i];
        if (neighbour->rank >= 0 && has_ended(overlay, neighbour->rank)) {
            dial_cancel(&neighbour->dial);
            neighbour->rank = choose_neighbour(overlay, i);
        }
        call_if_missing(overlay, neighbour);
    }
    if (overlay->canary.rank != overlay->neighbours[0].rank) {
        dial_cancel(&overlay->canary.dial);
        overlay->canary.rank = overlay->neighbours[0].rank;
    }
    call_if_missing(overlay, &overlay->canary);
}

void overlay_connect(struct overlay *overlay, const struct placement *placement,
                     const struct contact *contacts) {
    loop_lock();
    overlay->placement = placement;
    overlay->contacts = contacts;
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        overlay->neighbours[i] =
            (struct neighbour){.overlay = overlay, .rank = choose_neighbour(overlay, i)};
    }
    overlay->canary.overlay = overlay;
    overlay->canary_is_due_at = clock_now() + CANARY_IS_AWAITED_FOR;
    tend_neighbours(overlay);
    loop_unlock();
}

bool overlay_is_connected(const struct overlay *overlay) {
    loop_lock();
    const bool is_connected =
        has_all_neighbours(overlay) &&
        (!is_missing(overlay, &overlay->canary) || clock_now() > overlay->canary_is_due_at);
    loop_unlock();
    return is_connected;
}

static enum answer_kind consider(struct service *service, const struct caller *caller) {
    struct overlay *overlay = CONTAINER_OF(service, struct overlay, service);
    const int rank_count = overlay->peers->rank_count;
    if (caller->rank_count != rank_count || caller->rank < 0 || caller->rank >= rank_count) {
        return ANSWER_ABSENT;
    }
    if (caller->use == CALL_FOR_CONTROL || caller->use == CALL_FOR_CANARY) {
        return ANSWER_WELCOME;
    }
    return redial_hear(overlay, caller) ? ANSWER_CROSSED : ANSWER_ABSENT;
}

static void admit(struct service *service, const struct caller *caller, int socket) {
    struct overlay *overlay = CONTAINER_OF(service, struct overlay, service);
    if (caller->use == CALL_FOR_CANARY) {
        gossip_add_canary(&overlay->gossip, socket, caller->rank, false);
    } else {
        overlay_add_control(overlay, socket, caller->rank);
    }
}

rondo_status overlay_listen(struct overlay *overlay, int rail, struct contact *contact) {
    loop_lock();
    overlay->clock_offset.is_exact = !peer_is_remote(overlay->peers, 0);
    const rondo_status status =
        listener_open(&overlay->interfaces, overlay->settings, NULL, &overlay->listener);
    if (status == RONDO_OK) {
        *contact = listener_contact(overlay->listener, &overlay->interfaces, rail);
        overlay->service = overlay_service(overlay, SERVICE_OVERLAY);
        overlay->service.consider = consider;
        overlay->service.admit = admit;
        service_open(&overlay->service);
    }
    loop_unlock();
    return status;
}

/* ---- The uplink ---- */

static void on_root_answer(void *owner, int socket) {
    struct overlay *overlay = owner;
    overlay->uplink_dial = NULL;
    overlay->uplink = UPLINK_OPEN;
    if (socket >= 0) {
        overlay_add_control(overlay, socket, CONTROL_TO_ROOT);
    }
    timer_start(&overlay->timer, UPLINK_TICK);
}

static void on_root_failure(void *owner, const char *tried, int64_t failing_for) {
    struct overlay *overlay = owner;
    const int64_t limit = overlay->gossip.cut_after;
    if (overlay->root_is_due && limit > 0 && failing_for > limit) {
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

/* A rank that dies before it has any control connection would otherwise only be found to refuse
 * calls. */
static void mark_rank_beside_root_dead(const struct overlay *overlay) {
    const struct process *maker = &overlay->id.maker;
    const int rank = rank_beside_root(overlay);
    if (rank < 0 || has_ended(overlay, rank)) {
        return;
    }
    if (maker->pid == 0 || (maker->scope != 0 && overlay->peers->entries[rank].pid_scope != 0)) {
        mirror_mark_lost(overlay->peers, rank,
                         overlay->root_was_reset ? PRESENCE_UNREACHABLE : PRESENCE_DEAD,
                         overlay->uplink_trouble.string);
    }
}

static void on_end(struct gossip *gossip, const struct control *control) {
    struct overlay *overlay = CONTAINER_OF(gossip, struct overlay, gossip);
    stay_awake(overlay);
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
    if (overlay->root_was_reset) {
        text_add(&overlay->uplink_trouble, "; or else the network reset the link to it, ");
        tcp_monitor_describe(&control->monitor, &overlay->uplink_trouble);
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
        stay_awake(overlay);
        return query_hear(&overlay->query, control, frame);
    }
    clock_offset_hear(&overlay->clock_offset, control, &frame->clock);
    return true;
}

static void on_held_up(struct gossip *gossip) {
    stay_awake(CONTAINER_OF(gossip, struct overlay, gossip));
}

/* Returns whether anything is under way. */
static bool tend(struct overlay *overlay) {
    if (overlay->root_has_died) {
        mark_rank_beside_root_dead(overlay);
    }
    redial_tick(overlay);
    tend_neighbours(overlay);
    const bool is_waiting = query_tick(&overlay->query, &overlay->gossip);
    return is_waiting || overlay->redials || !has_all_neighbours(overlay);
}

static void tick(struct timer *timer) {
    struct overlay *overlay = CONTAINER_OF(timer, struct overlay, timer);
    const int64_t now = clock_now();
    const bool is_awake = now < overlay->awake_until || !overlay->is_established;
    if (overlay->placement && is_awake && tend(overlay)) {
        overlay->awake_until = now + OVERLAY_STAYS_AWAKE_FOR;
    }
    if (overlay->placement && (is_awake || trace_is_on())) { /* only traces use the offset */
        clock_offset_tick(&overlay->clock_offset, &overlay->gossip);
    }
    if (gossip_tick(&overlay->gossip)) {
        stay_awake(overlay);
    }
    if (overlay->uplink == UPLINK_OPEN && peers_count_awaited(overlay->peers) == 0) {
        timer_start(timer, UPLINK_TICK);
    } else if (now < overlay->awake_until || !overlay->is_established) {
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
    overlay->gossip = (struct gossip){.peers = peers,
                                      .cut_after = (int64_t)(settings->net_timeout * SECOND),
                                      .on_frame = on_frame,
                                      .on_end = on_end,
                                      .on_held_up = on_held_up,
                                      .on_trouble = on_trouble};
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
        dial_cancel(&overlay->canary.dial);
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
        query_tell_calls(&overlay->query, &overlay->gossip);
        gossip_publish(&overlay->gossip);
        stay_awake(overlay);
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
        stay_awake(overlay);
    }
    loop_unlock();
}
