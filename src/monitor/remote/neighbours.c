/* Chooses a rank's neighbours in the overlay, keeps it connected to them, and takes their calls. */
#include "monitor/remote/internal.h"
#include "util/timeouts.h"

static bool is_for_liveness(const struct neighbour *neighbour) {
    return neighbour == &neighbour->overlay->liveness;
}

static void on_answer(void *owner, int socket, struct tls *tls) {
    struct neighbour *neighbour = owner;
    struct overlay *overlay = neighbour->overlay;
    neighbour->dial = NULL;
    if (socket >= 0 && is_for_liveness(neighbour)) {
        gossip_add_liveness(&overlay->gossip, socket, tls, neighbour->rank, true);
        doorbell_wake(&peers_own_entry(overlay->peers)->caller_doorbell);
    } else if (socket >= 0) {
        overlay_add_control(overlay, socket, tls, neighbour->rank);
    }
}

/* A rank is judged by the control connection to it, and not by the liveness connection. */
static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    const struct neighbour *neighbour = owner;
    if (!is_for_liveness(neighbour) &&
        overlay_gives_up(neighbour->overlay, neighbour->dial, failing_for, true)) {
        struct text reason = {0};
        overlay_describe_failed_call(neighbour->overlay, neighbour->rank, tried, &reason);
        remote_mark_call_failed(neighbour->overlay->peers, neighbour->rank,
                                dial_failure_of(neighbour->dial) == DIAL_REFUSED, reason.string);
    }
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
        count += hosts[rank] == host && !peer_has_ended(overlay->peers, rank);
    }
    int to_skip = count > 0 ? place % count : 0;
    for (int rank = 0; rank < overlay->peers->rank_count; rank++) {
        if (hosts[rank] == host && !peer_has_ended(overlay->peers, rank) && to_skip-- == 0) {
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

static bool is_missing(const struct overlay *overlay, const struct neighbour *neighbour) {
    const bool is_liveness = neighbour == &overlay->liveness;
    return neighbour->rank >= 0 &&
           !gossip_find_control(&overlay->gossip, neighbour->rank, is_liveness);
}

static void call_if_missing(struct overlay *overlay, struct neighbour *neighbour) {
    if (neighbour->dial || !is_missing(overlay, neighbour) ||
        redial_is_reconnecting(overlay, neighbour->rank)) {
        return;
    }
    struct dial_order order = overlay_order_for(overlay, neighbour->rank, SERVICE_OVERLAY);
    order.caller.use = is_for_liveness(neighbour) ? CALL_FOR_LIVENESS : CALL_FOR_CONTROL;
    order.lacks_descriptors = is_for_liveness(neighbour) ? NULL : order.lacks_descriptors;
    order.owner = neighbour;
    order.on_answer = on_answer;
    order.on_failure = on_failure;
    dial_start(&order, &neighbour->dial);
}

bool neighbours_are_connected(const struct overlay *overlay) {
    bool has_all = true;
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        has_all &= !is_missing(overlay, &overlay->neighbours[i]);
    }
    return has_all;
}

void neighbours_tick(struct overlay *overlay) {
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        struct neighbour *neighbour = &overlay->neighbours[i];
        if (neighbour->rank >= 0 && peer_has_ended(overlay->peers, neighbour->rank)) {
            dial_cancel(&neighbour->dial);
            neighbour->rank = choose_neighbour(overlay, i);
        }
        call_if_missing(overlay, neighbour);
    }
    if (overlay->liveness.rank != overlay->neighbours[0].rank) {
        dial_cancel(&overlay->liveness.dial);
        overlay->liveness.rank = overlay->neighbours[0].rank;
    }
    call_if_missing(overlay, &overlay->liveness);
}

void overlay_connect(struct overlay *overlay, const struct placement *placement,
                     const struct address_list *address_lists) {
    loop_lock();
    overlay->placement = placement;
    overlay->address_lists = address_lists;
    for (int i = 0; i < MOST_NEIGHBOURS; i++) {
        overlay->neighbours[i] =
            (struct neighbour){.overlay = overlay, .rank = choose_neighbour(overlay, i)};
    }
    overlay->liveness.overlay = overlay;
    overlay->liveness_is_due_at = clock_now() + LIVENESS_IS_AWAITED_FOR;
    neighbours_tick(overlay);
    loop_unlock();
}

bool overlay_is_connected(const struct overlay *overlay) {
    loop_lock();
    const bool is_connected =
        neighbours_are_connected(overlay) &&
        (!is_missing(overlay, &overlay->liveness) || clock_now() > overlay->liveness_is_due_at);
    loop_unlock();
    return is_connected;
}

static enum answer_kind consider(struct service *service, const struct caller *caller) {
    struct overlay *overlay = CONTAINER_OF(service, struct overlay, service);
    const int rank_count = overlay->peers->rank_count;
    if (caller->rank_count != rank_count || caller->rank < 0 || caller->rank >= rank_count) {
        return ANSWER_ABSENT;
    }
    if (caller->use == CALL_FOR_CONTROL || caller->use == CALL_FOR_LIVENESS) {
        return ANSWER_WELCOME;
    }
    return redial_hear(overlay, caller) ? ANSWER_CROSSED : ANSWER_ABSENT;
}

static void admit(struct service *service, const struct caller *caller, int socket,
                  struct tls *tls) {
    struct overlay *overlay = CONTAINER_OF(service, struct overlay, service);
    if (caller->use == CALL_FOR_LIVENESS) {
        gossip_add_liveness(&overlay->gossip, socket, tls, caller->rank, false);
    } else {
        overlay_add_control(overlay, socket, tls, caller->rank);
    }
}

rondo_status overlay_listen(struct overlay *overlay, int rail, struct address_list *address_list) {
    loop_lock();
    overlay->clock_offset.is_exact = !peer_is_remote(overlay->peers, 0);
    const rondo_status status =
        listener_open(&overlay->interfaces, overlay->settings, NULL, &overlay->listener);
    if (status == RONDO_OK) {
        *address_list = listener_addresses(overlay->listener, &overlay->interfaces, rail);
        overlay->service = overlay_service(overlay, SERVICE_OVERLAY);
        overlay->service.consider = consider;
        overlay->service.admit = admit;
        service_open(&overlay->service);
    }
    loop_unlock();
    return status;
}
