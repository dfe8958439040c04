#include "transport/tcp/payloads.h"

#include "util/timeouts.h"

#include <poll.h>
#include <sched.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Less is copied sooner than it is handed over. So a link that one thread can fill wakes no other.
 */
#define SMALLEST_JOB (32 * KIB)

/* ---- Moving bytes, on any thread ---- */

/*
 * The peer's answer may overwrite what was sent before the send has returned. ThreadSanitizer
 * cannot see that the one follows from the other, so the send bypasses it.
 */
static ssize_t send_bytes(const struct link_socket *socket, const char *from, size_t bytes) {
    if (UNLIKELY(socket->tls)) {
        return tls_send(socket->tls, &(struct iovec){(void *)from, bytes}, 1);
    }
    return syscall(SYS_sendto, atomic_load(&socket->descriptor), from, bytes, MSG_NOSIGNAL, NULL,
                   0);
}

static bool move_some(struct payload *payload) {
    struct iovec rest[2] = {
        {NULL, 0}, {payload->address + payload->moved, payload->header.bytes - payload->moved}};
    const ssize_t moved = payload->direction == OUTGOING
                              ? send_bytes(payload->socket, rest[1].iov_base, rest[1].iov_len)
                              : link_socket_read(payload->socket, rest);
    if (moved <= 0) {
        payload->has_ended = link_socket_has_ended(payload->socket, moved);
        return false;
    }
    payload->moved += (size_t)moved;
    return true;
}

/* A helper never sleeps on a socket. It gives the payload back, and the owner does the waiting. */
static void help(struct helper_job *job) {
    struct payload *payload = CONTAINER_OF(job, struct payload, job);
    const int64_t until = clock_now() + HELPER_AWAITS_SOCKET_FOR;
    while (payload->moved < payload->header.bytes) {
        if (move_some(payload)) {
            continue;
        }
        if (payload->has_ended || helpers_are_wanted() || clock_now() > until) {
            return;
        }
        sched_yield();
    }
    payload->finished_at = clock_now();
}

/* ---- The ring ---- */

void payloads_add(struct payloads *payloads, const struct tcp_header *header, char *address,
                  size_t moved) {
    struct payload *payload = payloads_at(payloads, payloads->count++);
    payload->header = *header;
    payload->address = address;
    payload->socket = NULL;
    payload->counted = payload->moved = moved;
    payload->has_ended = false;
    payload->finished_at = 0;
}

const struct payload *payloads_take(struct payloads *payloads) {
    const struct payload *first = payloads_at(payloads, 0);
    if (payloads->count == 0 || !payload_is_finished(first)) {
        return NULL;
    }
    payloads->first++;
    payloads->count--;
    return first;
}

bool payloads_block_headers(struct payloads *payloads) {
    if (payloads->count == 0) {
        return false;
    }
    const struct payload *last = payloads_at(payloads, payloads->count - 1);
    return last->header.channel == 0 && !payload_is_finished(last);
}

struct link_socket *payloads_socket(struct endpoint *endpoint, struct payloads *payloads,
                                    enum direction direction, int channel) {
    if (UNLIKELY(!payloads->sockets[channel])) {
        payloads->sockets[channel] = endpoint_socket(endpoint, direction, channel);
    }
    return payloads->sockets[channel];
}

/* ---- Who moves a payload ---- */

/* How much of the rest the socket is likely to give or take at once. */
static size_t ready_bytes(const struct payload *payload) {
    const int descriptor = atomic_load(&payload->socket->descriptor);
    const size_t rest = payload->header.bytes - payload->moved;
    if (payload->direction == OUTGOING) {
        struct pollfd room = {.fd = descriptor, .events = POLLOUT};
        return poll(&room, 1, 0) == 1 && room.revents == POLLOUT ? rest : 0;
    }
    int unread = 0;
    ioctl(descriptor, FIONREAD, &unread);
    const struct tls *tls = payload->socket->tls;
    return min_size((size_t)unread + (tls ? tls_unread_bytes(tls) : 0), rest);
}

/* Only the first payload can end a wait, so only its socket is tried even if it seems not ready. */
static void move_or_hand_over(const struct network *network, struct payload *payload,
                              bool has_helpers, bool is_first) {
    if (!has_helpers) {
        move_some(payload);
        return;
    }
    const size_t ready = ready_bytes(payload);
    if (ready >= SMALLEST_JOB) {
        payload->job.run = help;
        payload->job.doorbell = &peers_own_entry(network->peers)->caller_doorbell;
        if (helpers_hand_over(&payload->job, network->most_helpers)) {
            return;
        }
    }
    if (ready > 0 || is_first) {
        move_some(payload);
    }
}

/* Notes what has moved since the last time, and gives its length. */
static size_t count_moved(struct payload *payload) {
    const size_t bytes = payload->moved - payload->counted;
    payload->counted = payload->moved;
    return bytes;
}

/* The helpers may all be busy, or have lost their cores. The owner has nothing better to do. */
static enum flow move_neglected(struct payloads *payloads) {
    const int64_t long_ago = clock_now() - HELPER_COMES_WITHIN;
    for (unsigned i = 0; i < payloads->count; i++) {
        struct payload *payload = payloads_at(payloads, i);
        if (atomic_load(&payload->job.is_handed_over) && payload->job.handed_over_at < long_ago &&
            helpers_withdraw(&payload->job)) {
            move_some(payload);
            return count_moved(payload) > 0 ? FLOW_MOVED : FLOW_WAITS;
        }
    }
    return FLOW_WAITS;
}

enum flow payloads_advance(struct endpoint *endpoint, struct payloads *payloads,
                           enum direction direction) {
    const struct network *network = endpoint->network;
    /* Whether a peer that is gone has failed a call depends on every byte that has moved. */
    const bool has_helpers =
        endpoint_has_helpers(endpoint) && !peer_is_gone(network->peers, endpoint->peer);
    if (!has_helpers && network->most_helpers > 0 && payloads_are_handed_over(payloads)) {
        payloads_recall(payloads);
    }
    size_t moved = 0;
    unsigned taken_channels = 0;
    for (unsigned i = 0; i < payloads->count; i++) {
        struct payload *payload = payloads_at(payloads, i);
        const unsigned bit = 1U << payload->header.channel;
        if ((taken_channels & bit) || atomic_load(&payload->job.is_handed_over)) {
            taken_channels |= bit;
            continue;
        }
        const size_t helped = count_moved(payload);
        payloads->helped_bytes += helped;
        moved += helped;
        if (payload->counted == payload->header.bytes) {
            continue;
        }
        payload->direction = direction;
        payload->socket =
            payloads_socket(endpoint, payloads, direction, (int)payload->header.channel);
        if (!payload->socket) {
            return FLOW_FAILED;
        }
        if (atomic_load(&payload->socket->descriptor) >= 0) {
            move_or_hand_over(network, payload, has_helpers, i == 0);
        } else if (direction == OUTGOING) {
            link_socket_request(payload->socket);
        }
        moved += atomic_load(&payload->job.is_handed_over) ? 0 : count_moved(payload);
        taken_channels |= payload_is_finished(payload) ? 0 : bit;
    }
    if (moved > 0) {
        return FLOW_MOVED;
    }
    return has_helpers && helpers_are_wanted() ? move_neglected(payloads) : FLOW_WAITS;
}

bool payloads_are_handed_over(const struct payloads *payloads) {
    for (size_t i = 0; i < COUNT_OF(payloads->ring); i++) {
        if (atomic_load(&payloads->ring[i].job.is_handed_over)) {
            return true;
        }
    }
    return false;
}

void payloads_recall(struct payloads *payloads) {
    for (size_t i = 0; i < COUNT_OF(payloads->ring); i++) {
        helpers_recall(&payloads->ring[i].job);
    }
}
