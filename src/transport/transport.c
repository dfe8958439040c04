/* Chooses the transports, which nothing above this file tells apart. */
#include "transport/transport.h"

#include "transport/network.h"
#include "transport/plugin/plugin.h"
#include "transport/tcp/tcp_transport.h"

#include <stdlib.h>

/* The network thread's lock orders the opening and closing against transport_hang_up. */
rondo_status transport_open_network(struct transport *network, struct overlay *overlay,
                                    const struct channel_wishes *wishes, int most_helpers,
                                    struct plugin_instance *plugin) {
    struct network *opened;
    RETURN_IF_FAILED(plugin ? plugin_transport_open(&opened, plugin) : tcp_transport_open(&opened));
    opened->overlay = overlay;
    opened->peers = overlay->peers;
    opened->timeout = overlay->gossip.cut_after;
    opened->wishes = wishes;
    opened->most_helpers = most_helpers;
    TAILQ_INIT(&opened->endpoints);
    TAILQ_INIT(&opened->put_endpoints);
    loop_lock();
    sockets_open(opened);
    *network = opened->transport;
    loop_unlock();
    if (peer_is_gone(overlay->peers, overlay->peers->rank)) {
        transport_hang_up(network);
    }
    return RONDO_OK;
}

void transport_use_buffers(const struct transport *network, struct buffer_source source) {
    loop_lock();
    ((struct network *)network->state)->buffer_source = source;
    loop_unlock();
}

void transport_survey(const struct transport *network, struct link_states *states) {
    network->ops->survey(network->state, states);
    loop_lock();
    const struct endpoint *each;
    TAILQ_FOREACH(each, &((struct network *)network->state)->endpoints, in_all) {
        if (link_peek(&each->far_end) && !states->held_up[each->peer % WAIT_RECORD_PEERS]) {
            rank_set_add(&states->busy, each->peer);
        }
    }
    loop_unlock();
}

int transport_take_put_sender(const struct transport *network) {
    struct network *state = network->state;
    for (int word = 0; word * 64 < state->peers->rank_count; word++) {
        const uint64_t senders = atomic_load(&state->put_senders[word]);
        if (senders != 0) {
            atomic_fetch_and(&state->put_senders[word], ~(senders & -senders));
            return word * 64 + __builtin_ctzll(senders);
        }
    }
    return -1;
}

void transport_hang_up(const struct transport *network) {
    loop_lock();
    if (network->ops) {
        network->ops->hang_up(network->state);
    }
    loop_unlock();
}

void transport_close(struct transport *network) {
    const struct transport_ops *ops = network->ops;
    if (ops) {
        loop_lock();
        struct network *state = network->state;
        TAILQ_CONCAT(&state->endpoints, &state->put_endpoints, in_all);
        network->ops = NULL;
        loop_unlock();
        ops->close(network->state);
    }
}

rondo_status links_open(struct links *links, const struct peer_table *peers) {
    links->peers = peers;
    for (int use = 0; use < LINK_USES; use++) {
        links->by_peer[use] = calloc((size_t)peers->rank_count, sizeof(struct link));
        if (!links->by_peer[use]) {
            return fail_no_memory("links");
        }
    }
    return shm_transport_open(links);
}

void links_close(struct links *links) {
    if (links->local.ops) {
        links->local.ops->close(links->local.state);
    }
    for (int use = 0; use < LINK_USES; use++) {
        free(links->by_peer[use]);
    }
    *links = (struct links){0};
}

static const struct transport *transport_to(const struct links *links, int peer) {
    return peer_is_remote(links->peers, peer) ? links->network : &links->local;
}

rondo_status links_connect(struct links *links, int peer, enum link_use use) {
    struct link *link = &links->by_peer[use][peer];
    if (link->outgoing) {
        return RONDO_OK;
    }
    const struct transport *transport = transport_to(links, peer);
    return transport->ops->connect(transport->state, peer, use, links->slot_bytes, link);
}

void links_recall(const struct links *links) {
    const struct transport *network = links->network;
    if (network && network->ops && network->ops->recall) {
        network->ops->recall(network->state);
    }
}

bool links_share(const struct links *links, int peer, const struct shared_allocation *allocation) {
    const struct transport *transport = transport_to(links, peer);
    return transport->ops->share && transport->ops->share(transport->state, peer, allocation);
}

rondo_status links_map(const struct links *links, int peer, const struct zero_copy_key *key,
                       const char **data) {
    const struct transport *transport = transport_to(links, peer);
    return transport->ops->map(transport->state, peer, key, data);
}
