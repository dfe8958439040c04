#include "transport/routes.h"

#include "transport/plugin/carrier.h"
#include "transport/plugin/conduits.h"
#include "transport/tcp/tcp_carrier.h"
#include "util/log.h"

#include <inttypes.h>
#include <stdlib.h>
#include <sys/mman.h>

rondo_status routes_open(struct routes *routes, struct overlay *overlay,
                         const uint8_t *channel_counts, const struct plugin *plugin, int device) {
    routes->carrier = plugin ? &plugin_carrier : &tcp_carrier;
    routes->network = plugin ? plugin->calls.name : tcp_carrier.name;
    routes->channel_counts = channel_counts;
    RETURN_IF_FAILED(lines_open(&routes->lines, overlay, plugin != NULL));
    if (plugin) {
        RETURN_IF_FAILED(conduits_open(&routes->conduits, &routes->lines, plugin, device));
    }
    routes->all = calloc(LINK_USES * (size_t)overlay->peers->rank_count, sizeof(struct route *));
    return routes->all ? RONDO_OK : fail_no_memory("links");
}

void routes_survey(struct routes *routes, struct link_states *states) {
    if (routes->conduits) {
        conduits_survey(routes->conduits, states);
    } else {
        lines_survey(&routes->lines, states);
    }
    for (int i = 0; i < LINK_USES * routes->lines.overlay->peers->rank_count; i++) {
        const struct route *route = routes->all[i];
        if (route && link_peek(&route->far_end) &&
            !states->held_up[route->peer % WAIT_RECORD_PEERS]) {
            rank_set_add(&states->busy, route->peer);
        }
    }
}

static bool has_left(const struct routes *routes) {
    const struct peer *entry = peers_own_entry(routes->lines.overlay->peers);
    return atomic_load(&entry->presence) == PRESENCE_LEFT;
}

/* A plugin's last messages do not go ahead of the hang-up, so that waits until they have arrived.
 */
void routes_hang_up(struct routes *routes) {
    loop_lock();
    const bool is_put_off = routes->lines.overlay && routes->lines.serve_plugin && has_left(routes);
    loop_unlock();
    if (!is_put_off) {
        lines_hang_up(&routes->lines);
    }
}

/* The queues follow the slots, whose pages cost nothing until they are used. */
static size_t mapped_bytes(const struct route *route) {
    return route->all_slots_bytes + 2 * sizeof(struct link_queue);
}

static void free_route(struct route *route) {
    munmap(route->far_end.slots, mapped_bytes(route));
    free(route);
}

rondo_status routes_add(struct routes *routes, int peer, enum link_use use, size_t slot_bytes,
                        struct link *link) {
    const struct peer_table *peers = routes->lines.overlay->peers;
    struct route *route = malloc(sizeof *route);
    if (!route) {
        return fail_no_memory("a link");
    }
    const size_t channel_count =
        min_size(routes->channel_counts[peer], routes->channel_counts[peers->rank]);
    *route = (struct route){.all_slots_bytes = slot_bytes * 2 * LINK_DEPTH,
                            .carrier = routes->carrier,
                            .carrier_context = routes->conduits,
                            .lines = &routes->lines,
                            .peer = peer,
                            .use = use,
                            .channel_count = (int)channel_count};
    char *slots =
        mmap(NULL, mapped_bytes(route), PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (slots == MAP_FAILED) {
        free(route);
        return fail_no_memory("a link");
    }
    struct link_queue *queues = (struct link_queue *)(slots + route->all_slots_bytes);
    link_open(&route->far_end, queues, slots, slot_bytes, 1, &routes->unheard);
    route->far_end.keeps_no_slots = true;
    const rondo_status status = route->carrier->open(route);
    if (status != RONDO_OK) {
        free_route(route);
        return status;
    }
    link_open(link, queues, slots, slot_bytes, 0, &routes->unheard);
    link->route = route;
    routes->all[(int)use * peers->rank_count + peer] = route;
    return RONDO_OK;
}

void routes_close(struct routes *routes) {
    if (routes->conduits) {
        conduits_close(routes->conduits);
        routes->conduits = NULL;
    } else if (routes->all && has_left(routes)) {
        lines_flush(&routes->lines);
    }
    if (routes->all) {
        const struct peer_table *peers = routes->lines.overlay->peers;
        uint64_t messages = 0;
        uint64_t bytes = 0;
        int count = 0;
        for (int i = 0; i < LINK_USES * peers->rank_count; i++) {
            struct route *route = routes->all[i];
            if (route) {
                messages += route->messages_sent;
                bytes += route->bytes_sent;
                count++;
                route->carrier->close(route);
                free_route(route);
            }
        }
        log_info("rank %d sent %" PRIu64 " messages with %" PRIu64
                 " bytes of payload to other hosts, on %d links over %s",
                 peers->rank, messages, bytes, count, routes->network);
    }
    free(routes->all);
    routes->all = NULL;
    lines_close(&routes->lines);
}
