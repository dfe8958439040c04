/* Connects the TCP sockets of links, and checks their health. */
#include "transport/network.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SMALLEST_DRAIN (256 * KIB)

static void wake_owner(struct link_socket *socket) {
    doorbell_wake(&peers_own_entry(socket->network->peers)->caller_doorbell);
    if (socket->use >= SOCKET_FOR_PUTS_UP) {
        doorbell_wake(&peers_own_entry(socket->network->peers)->put_doorbell);
    }
    if (socket->network->on_control) {
        socket->network->on_control(socket);
    }
}

static void schedule_check(struct network *network, bool are_idle) {
    atomic_store_explicit(&network->are_idle, are_idle, memory_order_relaxed);
    timer_start_aligned(&network->timer, are_idle ? TCP_CHECK_IDLE_EVERY : TCP_CHECK_EVERY);
}

static void on_ready(struct watched *watched) {
    struct link_socket *socket = CONTAINER_OF(watched, struct link_socket, watched);
    loop_ignore(watched);
    atomic_store(&socket->awaited_events, 0);
    wake_owner(socket);
}

static struct link_socket *find(struct network *network, int peer, enum socket_use use,
                                int channel) {
    const uint64_t name = ((uint64_t)peer * SOCKET_USES + use) * MOST_CHANNELS + (uint64_t)channel;
    struct link_socket *socket = hash_table_find(&network->sockets_by_name, name, NULL, NULL);
    if (socket) {
        return socket;
    }
    socket = malloc(sizeof *socket);
    if (!socket || !hash_table_add(&network->sockets_by_name, name, socket)) {
        free(socket);
        return NULL;
    }
    *socket = (struct link_socket){.descriptor = -1,
                                   .network = network,
                                   .peer = peer,
                                   .use = use,
                                   .channel = channel,
                                   .watched = {.socket = -1, .on_ready = on_ready}};
    TAILQ_INSERT_HEAD(&network->sockets, socket, in_all);
    return socket;
}

struct link_socket *link_socket_find(struct network *network, int peer, enum link_use use,
                                     enum direction direction, int channel) {
    static const enum socket_use ways[LINK_USES][2] = {
        [LINK_FOR_COLLECTIVES] = {SOCKET_FOR_COLLECTIVES, SOCKET_FOR_COLLECTIVES},
        [LINK_FOR_TRANSFERS] = {SOCKET_FOR_TRANSFERS_DOWN, SOCKET_FOR_TRANSFERS_UP},
        [LINK_FOR_TAGS] = {SOCKET_FOR_TAGS_DOWN, SOCKET_FOR_TAGS_UP},
        [LINK_FOR_PUTS] = {SOCKET_FOR_PUTS_DOWN, SOCKET_FOR_PUTS_UP}};
    const bool goes_up = (network->peers->rank < peer) == (direction == OUTGOING);
    return find(network, peer, ways[use][goes_up], channel);
}

/* ---- Connecting ---- */

static void break_socket(struct link_socket *socket, const char *trouble) {
    dial_cancel(&socket->dial);
    if (!atomic_load(&socket->is_broken)) {
        socket->trouble = strdup(trouble);
        atomic_store(&socket->is_broken, true);
        wake_owner(socket);
    }
}

static void attach(struct link_socket *socket, int descriptor, struct tls *tls) {
    dial_cancel(&socket->dial);
    if (loop_watch(&socket->watched, descriptor, EPOLLONESHOT) != RONDO_OK) {
        tls_free(&tls);
        break_socket(socket, rondo_last_error());
        return;
    }
    socket->tls = tls;
    loop_ignore(&socket->watched);
    tcp_tracker_start(&socket->tracker, descriptor, socket->network->timeout);
    if (socket->network->has_hung_up) {
        shutdown(descriptor, SHUT_WR);
    }
    atomic_store(&socket->descriptor, descriptor);
    if (socket->network->timer.due_at == 0) {
        schedule_check(socket->network, false);
    }
    if (socket->use >= SOCKET_FOR_PUTS_UP) {
        atomic_fetch_or(&socket->network->put_senders[socket->peer / 64], UINT64_C(1)
                                                                              << socket->peer % 64);
    }
    wake_owner(socket);
}

/* If the calls crossed, the peer's is on its way. */
static void on_answer(void *owner, int descriptor, struct tls *tls) {
    struct link_socket *socket = owner;
    socket->dial = NULL;
    if (descriptor >= 0) {
        attach(socket, descriptor, tls);
    }
}

static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    struct link_socket *socket = owner;
    if (overlay_gives_up(socket->network->overlay, socket->dial, failing_for, false)) {
        struct text trouble = {0};
        overlay_describe_failed_call(socket->network->overlay, socket->peer, tried, &trouble);
        break_socket(socket, trouble.string);
    }
}

/* Channels that only helper threads ask for keep to the same NICs as the usual ones. */
static int preferred_address(const struct link_socket *socket) {
    const struct channel_wishes *wishes = socket->network->wishes;
    const int rank = socket->network->peers->rank;
    return socket->channel % min_int(wishes[rank].usual, wishes[socket->peer].usual);
}

void link_socket_request(struct link_socket *socket) {
    if (atomic_exchange(&socket->was_requested, true)) {
        return;
    }
    struct dial_order order =
        overlay_order_for(socket->network->overlay, socket->peer, SERVICE_LINKS);
    order.first_address = preferred_address(socket);
    order.caller.use = socket->use;
    order.caller.channel = (uint32_t)socket->channel;
    order.owner = socket;
    order.on_answer = on_answer;
    order.on_failure = on_failure;
    loop_lock();
    if (socket->watched.socket < 0 && dial_start(&order, &socket->dial) != RONDO_OK) {
        break_socket(socket, rondo_last_error());
    }
    loop_unlock();
}

/* When both ranks call at once, the lower rank's call stands. */
static enum answer_kind consider(struct service *service, const struct caller *caller) {
    struct network *network = CONTAINER_OF(service, struct network, service);
    const struct peer_table *peers = network->peers;
    if (caller->rank < 0 || caller->rank >= peers->rank_count || caller->use >= SOCKET_USES ||
        caller->channel >= MOST_CHANNELS) {
        return ANSWER_ABSENT;
    }
    const struct link_socket *socket =
        find(network, caller->rank, caller->use, (int)caller->channel);
    if (!socket) {
        return ANSWER_ABSENT;
    }
    const bool ours_stands =
        socket->watched.socket >= 0 || (socket->dial && peers->rank < caller->rank);
    return ours_stands ? ANSWER_CROSSED : ANSWER_WELCOME;
}

static void admit(struct service *service, const struct caller *caller, int descriptor,
                  struct tls *tls) {
    struct network *network = CONTAINER_OF(service, struct network, service);
    attach(find(network, caller->rank, caller->use, (int)caller->channel), descriptor, tls);
}

/* ---- Reading and waiting ---- */

/* The network thread clears the events before it rings. If they stand here, that is yet to come. */
void link_socket_watch(struct link_socket *socket, enum direction direction) {
    const unsigned wanted = direction == INCOMING ? EPOLLIN : EPOLLOUT;
    const unsigned standing = atomic_fetch_or(&socket->awaited_events, wanted);
    if (!(standing & wanted)) {
        loop_set_events(&socket->watched, standing | wanted | EPOLLONESHOT);
    }
}

static FORCED_INLINE ssize_t read_descriptor(const struct link_socket *socket, int descriptor,
                                             struct iovec parts[2]) {
    if (UNLIKELY(socket->tls)) {
        return tls_receive(socket->tls, parts, 2);
    }
    return parts[0].iov_len == 0
               ? recv(descriptor, parts[1].iov_base, parts[1].iov_len, 0)
               : recvmsg(descriptor, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, 0);
}

static ssize_t read_drained(struct drain *drain, const struct iovec parts[2]) {
    const size_t first = drain->start;
    for (size_t i = 0; i < 2; i++) {
        const size_t bytes = min_size(parts[i].iov_len, drain->end - drain->start);
        if (bytes > 0) {
            memcpy(parts[i].iov_base, drain->bytes + drain->start, bytes);
            drain->start += bytes;
        }
    }
    return (ssize_t)(drain->start - first);
}

ssize_t link_socket_read(struct link_socket *socket, struct iovec parts[2]) {
    struct drain *drain = &socket->drain;
    const int descriptor = atomic_load(&socket->descriptor);
    atomic_store_explicit(&drain->is_being_read, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    ssize_t received;
    if (LIKELY(!atomic_load_explicit(&drain->is_on, memory_order_relaxed))) {
        received = read_descriptor(socket, descriptor, parts);
    } else {
        loop_lock();
        received = drain->start < drain->end ? read_drained(drain, parts)
                                             : read_descriptor(socket, descriptor, parts);
        const int error = errno;
        loop_unlock();
        errno = error;
    }
    atomic_store_explicit(&drain->is_being_read, false, memory_order_release);
    return received;
}

/* The socket gives its error only once. EPIPE only means that the peer had closed it. */
bool link_socket_has_ended(struct link_socket *socket, ssize_t result) {
    if (LIKELY(result < 0 && tcp_would_block())) {
        return false;
    }
    int none = 0;
    if (result < 0 && errno != EPIPE) {
        atomic_compare_exchange_strong(&socket->error, &none, errno);
    }
    return true;
}

/* ---- Health ---- */

/* A reset discards what is unread, which a peer that has gone may have left for this rank. */
void link_socket_cut(struct link_socket *socket, const char *trouble) {
    break_socket(socket, trouble);
    if (!peer_is_gone(socket->network->peers, socket->peer)) {
        tcp_reset(socket->watched.socket);
    }
}

static void check_socket(struct link_socket *socket) {
    const int descriptor = socket->watched.socket;
    const enum tcp_health health = tcp_tracker_check(&socket->tracker, descriptor);
    if (health != HEALTH_GOOD) {
        overlay_report_stall(socket->network->overlay, socket->peer);
    }
    if (health == HEALTH_CUT) {
        struct text trouble = {0};
        gossip_describe_cut(socket->network->peers, socket->peer, &socket->tracker, &trouble);
        link_socket_cut(socket, trouble.string);
    }
}

/* The process registered for the membarrier when the library was loaded: see handles.c. */
static bool has_socket_to_itself(struct drain *drain) {
    if (!atomic_exchange(&drain->is_on, true)) {
        drain->is_fenced = syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
    }
    return drain->is_fenced && !atomic_load(&drain->is_being_read);
}

static void drain_if_unread(struct link_socket *socket) {
    struct drain *drain = &socket->drain;
    const int descriptor = socket->watched.socket;
    if (socket->network->on_control || !peer_is_gone(socket->network->peers, socket->peer) ||
        drain->has_all || !(atomic_load(&drain->is_on) || tcp_state_of(descriptor).is_full) ||
        !has_socket_to_itself(drain)) {
        return;
    }
    while (MAKE_ROOM(drain->bytes, drain->capacity, drain->end + SMALLEST_DRAIN)) {
        struct iovec room[2] = {{NULL, 0},
                                {drain->bytes + drain->end, drain->capacity - drain->end}};
        const ssize_t received = read_descriptor(socket, descriptor, room);
        if (received <= 0) {
            drain->has_all = link_socket_has_ended(socket, received);
            break;
        }
        drain->end += (size_t)received;
    }
    wake_owner(socket); /* since the socket will not */
}

/* The timer runs only while there is a socket to check. */
static void check_health(struct timer *timer) {
    struct network *network = CONTAINER_OF(timer, struct network, timer);
    bool has_any = false;
    bool are_idle = true;
    struct link_socket *socket;
    TAILQ_FOREACH(socket, &network->sockets, in_all) {
        if (socket->watched.socket < 0 || atomic_load(&socket->is_broken)) {
            continue;
        }
        const uint64_t acknowledged = socket->tracker.bytes_acknowledged;
        check_socket(socket);
        drain_if_unread(socket);
        has_any = true;
        are_idle &= socket->tracker.bytes_acknowledged == acknowledged &&
                    socket->tracker.unanswered_for == 0 &&
                    atomic_load(&socket->drain.is_on) == socket->drain.has_all;
    }
    if (has_any) {
        schedule_check(network, are_idle);
    }
}

void sockets_end_idleness(struct network *network) {
    loop_lock();
    schedule_check(network, false);
    loop_unlock();
}

/* ---- All of a rank's sockets ---- */

void sockets_hang_up(struct network *network) {
    network->has_hung_up = true;
    const struct link_socket *socket;
    TAILQ_FOREACH(socket, &network->sockets, in_all) {
        if (socket->watched.socket >= 0) {
            shutdown(socket->watched.socket, SHUT_WR);
        }
    }
}

void sockets_open(struct network *network) {
    TAILQ_INIT(&network->sockets);
    network->timer.on_due = check_health;
    network->service = overlay_service(network->overlay, SERVICE_LINKS);
    network->service.consider = consider;
    network->service.admit = admit;
    service_open(&network->service);
}

void sockets_close(struct network *network) {
    service_close(&network->service);
    timer_stop(&network->timer);
    FOR_EACH_REMOVABLE(struct link_socket, socket, &network->sockets, in_all) {
        dial_cancel(&socket->dial);
        tls_free(&socket->tls);
        loop_close(&socket->watched);
        free(socket->drain.bytes);
        free(socket->trouble);
        free(socket);
    }
    hash_table_free(&network->sockets_by_name);
}
