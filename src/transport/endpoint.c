/* The far ends of links to other hosts, and what it means when one of them stops moving. */
#include "peers/remote/remote_entry.h"
#include "transport/network.h"
#include "util/log.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* The two queues follow the slots, whose pages cost nothing until they are used. */
static size_t queues_offset(size_t slot_bytes) {
    return slot_bytes * 2 * LINK_DEPTH;
}

static size_t mapped_bytes(size_t slot_bytes) {
    return queues_offset(slot_bytes) + 2 * sizeof(struct link_queue);
}

rondo_status endpoint_open(struct network *network, int peer, enum link_use use, size_t slot_bytes,
                           void *state, struct link *link) {
    const struct buffer_source *source = &network->buffer_source;
    const struct link_buffers *buffers = NULL;
    if (network_has_buffers(network, use)) {
        RETURN_IF_FAILED(source->find(source->owner, peer, use, &buffers));
        slot_bytes = buffers->slot_bytes;
    }
    struct endpoint *endpoint = malloc(sizeof *endpoint);
    char *slots = endpoint ? mmap(NULL, mapped_bytes(slot_bytes), PROT_READ | PROT_WRITE,
                                  MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                           : MAP_FAILED;
    if (slots == MAP_FAILED) {
        free(endpoint);
        return fail_no_memory("a link");
    }
    *endpoint = (struct endpoint){
        .peer = peer, .use = use, .buffers = buffers, .state = state, .network = network};
    struct link_queue *queues = (struct link_queue *)(slots + queues_offset(slot_bytes));
    link_open(&endpoint->far_end, queues, slots, slot_bytes, 1, &network->unheard);
    endpoint->far_end.keeps_no_slots = true;
    link_open(link, queues, slots, slot_bytes, 0, &network->unheard);
    link->endpoint = endpoint;
    loop_lock();
    if (use == LINK_FOR_PUTS) {
        TAILQ_INSERT_TAIL(&network->put_endpoints, endpoint, in_all);
    } else {
        TAILQ_INSERT_TAIL(&network->endpoints, endpoint, in_all);
    }
    loop_unlock();
    return RONDO_OK;
}

void network_close(struct network *network) {
    uint64_t messages = 0;
    uint64_t bytes = 0;
    int count = 0;
    FOR_EACH_REMOVABLE(struct endpoint, each, &network->endpoints, in_all) {
        messages += each->messages_sent;
        bytes += each->bytes_sent;
        count++;
        munmap(each->far_end.slots, mapped_bytes(each->far_end.slot_bytes));
        free(each);
    }
    log_info("rank %d sent %" PRIu64 " messages with %" PRIu64
             " bytes of payload to other hosts, on %d links over %s",
             network->peers->rank, messages, bytes, count, network->transport.name);
    loop_lock();
    sockets_close(network);
    loop_unlock();
}

struct link_socket *endpoint_socket(struct endpoint *endpoint, enum direction direction,
                                    int channel) {
    loop_lock();
    struct link_socket *socket =
        link_socket_find(endpoint->network, endpoint->peer, endpoint->use, direction, channel);
    loop_unlock();
    if (!socket) {
        endpoint->status = fail_no_memory("a connection");
    }
    return socket;
}

enum flow endpoint_check_socket(struct endpoint *endpoint, const struct link_socket *socket) {
    if (LIKELY(!atomic_load_explicit(&socket->is_broken, memory_order_acquire))) {
        return FLOW_WAITS;
    }
    status_remember(socket->trouble ? socket->trouble : "a link is cut");
    endpoint->status = RONDO_ERROR_PEER;
    return FLOW_FAILED;
}

int64_t endpoint_deadline(const struct endpoint *endpoint, int64_t usual) {
    const int64_t limit = endpoint->network->timeout;
    const int64_t recently = max_time(limit, LAST_BYTES_GRACE);
    const bool was_stalled =
        remote_stalled_since(endpoint->network->peers, endpoint->peer, recently) != 0;
    return was_stalled ? max_time(usual, tcp_longest_delay(limit)) : usual;
}

/* ---- When a peer is gone or its socket has ended: whose fault it is, and when to give up ---- */

static int64_t stillness(struct endpoint *endpoint, enum direction direction) {
    const int64_t now = clock_now();
    if (endpoint->still_since[direction] == 0) {
        endpoint->still_since[direction] = now;
        endpoint->stalled_since =
            remote_stalled_since(endpoint->network->peers, endpoint->peer, 2 * LAST_BYTES_GRACE);
    }
    return now - endpoint->still_since[direction];
}

enum outlook {
    OUTLOOK_OPEN,       /* more may move, or the reason why not may yet be heard */
    OUTLOOK_PEER_ENDED, /* the peer table says why nothing will */
    OUTLOOK_LINK_FAILED
};

/* A rank that ends with bytes unread resets its socket, but one that leaves has hung up before. */
static enum outlook judge_ended(struct endpoint *endpoint, enum direction direction,
                                const struct link_socket *socket, enum presence presence) {
    const int64_t still_for = stillness(endpoint, direction);
    const bool has_error = atomic_load(&socket->error) != 0;
    if (atomic_load(&socket->error) == TLS_ERROR) {
        return OUTLOOK_LINK_FAILED;
    }
    if (presence == PRESENCE_HERE ||
        (presence == PRESENCE_LEFT && has_error && direction == INCOMING)) {
        return still_for > LAST_BYTES_GRACE ? OUTLOOK_LINK_FAILED : OUTLOOK_OPEN;
    }
    const bool link_failed_first = has_error && endpoint->stalled_since != 0;
    return presence == PRESENCE_DEAD && link_failed_first ? OUTLOOK_LINK_FAILED
                                                          : OUTLOOK_PEER_ENDED;
}

/* The peer's kernel delivers its last bytes, and then ends the socket, however the peer went. */
static enum outlook judge_open(struct endpoint *endpoint, enum direction direction,
                               enum presence presence) {
    const int64_t still_for = stillness(endpoint, direction);
    const bool may_have_finished = presence == PRESENCE_LEFT || presence == PRESENCE_DEAD;
    if (direction == OUTGOING) {
        return may_have_finished && still_for <= endpoint_deadline(endpoint, LAST_BYTES_GRACE)
                   ? OUTLOOK_OPEN
                   : OUTLOOK_PEER_ENDED;
    }
    /* One that failed while the link was stalled has had some of this time already. */
    const bool counts_stall = presence == PRESENCE_FAILED && endpoint->stalled_since != 0;
    const int64_t stalled_for = counts_stall ? clock_now() - endpoint->stalled_since : 0;
    if (max_time(still_for, stalled_for) <= tcp_longest_delay(endpoint->network->timeout)) {
        return OUTLOOK_OPEN;
    }
    return may_have_finished ? OUTLOOK_LINK_FAILED : OUTLOOK_PEER_ENDED;
}

/*
 * For an endpoint that has ended, or whose peer is gone. A peer finishes no send before this rank
 * has the socket, and the lock in endpoint_socket waits for one that is being admitted.
 */
static enum outlook judge(struct endpoint *endpoint, enum direction direction) {
    const struct peer *entry = &endpoint->network->peers->entries[endpoint->peer];
    const enum presence presence = atomic_load(&entry->liveness.presence);
    const bool is_cut_off =
        presence == PRESENCE_UNREACHABLE && !entry->errors.failure.refuses_calls;
    const struct link_socket *socket =
        endpoint_socket(endpoint, direction, endpoint->channels[direction]);
    if (!socket || atomic_load(&socket->descriptor) < 0 || is_cut_off) {
        return OUTLOOK_PEER_ENDED;
    }
    return endpoint->has_ended[direction] ? judge_ended(endpoint, direction, socket, presence)
                                          : judge_open(endpoint, direction, presence);
}

static __attribute__((cold, noinline)) enum flow fail_link(struct endpoint *endpoint,
                                                           enum direction direction) {
    const struct peer_table *peers = endpoint->network->peers;
    const struct link_socket *socket =
        endpoint_socket(endpoint, direction, endpoint->channels[direction]);
    const int error = atomic_load(&socket->error);
    struct text text = {0};
    gossip_describe_link(peers, endpoint->peer, &socket->tracker, &text);
    if (!endpoint->has_ended[direction]) {
        text_add(&text, " is cut: nothing more came within RONDO_NET_TIMEOUT");
    } else if (error == TLS_ERROR) {
        text_add(&text, TLS_ERROR_TEXT);
    } else if (tcp_is_reset(error)) {
        text_add(&text, endpoint->stalled_since ? " stalled, and was then reset" : " was reset");
    } else if (error != 0) {
        text_add(&text, " failed: %s", strerror(error));
    } else {
        text_add(&text, " was closed, though that rank seems to be alive");
    }
    if (atomic_load(&peers->entries[endpoint->peer].liveness.presence) == PRESENCE_DEAD) {
        text_add(&text, "; that rank has died or exited");
    }
    status_remember(text.string);
    endpoint->status = RONDO_ERROR_PEER;
    return FLOW_FAILED;
}

static FORCED_INLINE enum flow check_flow(struct endpoint *endpoint, enum direction direction,
                                          enum flow flow) {
    if (flow == FLOW_MOVED) {
        endpoint->still_since[direction] = 0;
    } else if (UNLIKELY(flow == FLOW_ENDED)) {
        endpoint->has_ended[direction] = true;
    }
    if (LIKELY(flow != FLOW_ENDED &&
               (flow != FLOW_WAITS || !peer_is_gone(endpoint->network->peers, endpoint->peer)))) {
        return flow;
    }
    return judge(endpoint, direction) == OUTLOOK_LINK_FAILED ? fail_link(endpoint, direction)
                                                             : FLOW_WAITS;
}

enum flow endpoint_push(struct endpoint *endpoint) {
    return check_flow(endpoint, OUTGOING, endpoint->network->transport.ops->push(endpoint));
}

enum flow endpoint_pull(struct endpoint *endpoint) {
    return check_flow(endpoint, INCOMING, endpoint->network->transport.ops->pull(endpoint));
}

bool endpoint_is_finished(struct endpoint *endpoint, enum direction direction) {
    return judge(endpoint, direction) == OUTLOOK_PEER_ENDED;
}
