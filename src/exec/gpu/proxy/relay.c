#include "exec/gpu/proxy/relay.h"

#include "exec/message_trace.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <string.h>

enum {
    MOST_GIVE_UPS = 3 /* in a row, as when the ranks have counted their groups differently */
};

_Static_assert(sizeof(((struct relay_board *)0)->to->numbers) == sizeof(struct signature),
               "the numbers of a bundle's parts travel in place of a signature");

bool relay_is_on(const struct proxy_links *links) {
    return links->relay.board && !atomic_load(&links->relay.board->is_off);
}

void relay_turn_off(const struct proxy_links *links, const char *cause) {
    if (relay_is_on(links) && !atomic_exchange(&links->relay.board->is_off, true)) {
        log_info("the host of rank %d relays no more grouped sends, since %s", links->peers->rank,
                 cause);
    }
}

/* ---- The agreement: see struct relay_board ---- */

static uint32_t decided_in(uint64_t verdict) {
    return (uint32_t)(verdict >> 32);
}

static uint32_t relayed_in(uint64_t verdict) {
    return (uint32_t)verdict;
}

/* The first verdict on a group stands. */
static void propose(const struct relay *relay, bool relays) {
    uint64_t seen = atomic_load(&relay->board->verdict);
    while (call_is_before(decided_in(seen), relay->group) &&
           !atomic_compare_exchange_weak(&relay->board->verdict, &seen,
                                         (uint64_t)relay->group << 32 |
                                             (relays ? relay->group : relayed_in(seen)))) {
    }
}

void relay_decline(struct proxy_links *links) {
    links->relay.group++;
    propose(&links->relay, false);
}

static int remote_count(const struct proxy_links *links) {
    return links->peers->rank_count - links->gpu_peers->local_count;
}

static void take_part(struct proxy_links *links, struct proxy_link *link, unsigned smallest_size) {
    struct relay *relay = &links->relay;
    const int index = links->gpu_peers->local_index;
    if (relay->parts_seen++ == 0) {
        relay->group++;
        relay->stage = RELAY_UNDECIDED;
        relay->give_up_at = clock_now() + RELAY_AWAITS_A_GROUP_FOR;
    }
    link->holds_part = true;
    relay->board->to[link->peer].numbers[index] = (uint16_t)link->channels->sent;
    relay->board->to[link->peer].sizes[index] = (uint8_t)smallest_size;
    if (relay->parts_seen == remote_count(links)) {
        atomic_store(&relay->board->arrived[index], relay->group);
    }
}

enum part_outcome relay_hold(struct proxy_links *links, struct proxy_link *link,
                             unsigned smallest_size) {
    struct relay *relay = &links->relay;
    if (!link->holds_part) {
        take_part(links, link, smallest_size);
    }
    const bool was_pushed = relay->stage == RELAY_AGREED &&
                            atomic_load(&relay->board->to[link->peer].pushed) == relay->group;
    if (!was_pushed && relay->stage != RELAY_DECLINED) {
        return PART_IS_HELD;
    }
    link->holds_part = false;
    if (++relay->parts_ended == remote_count(links)) {
        relay->parts_seen = relay->parts_ended = 0;
    }
    return was_pushed ? PART_WAS_PUSHED : PART_GOES_ALONE;
}

/* The count is posted before any send can end, so the news of a rank's end comes with it. */
static void begin_bundles(struct proxy_links *links) {
    atomic_fetch_add(&peers_own_entry(links->peers)->network.bundle_count, 1);
    FOR_EACH_PROXY_LINK(link, links) {
        link->owes_bundle = link->use == LINK_FOR_BUNDLES && link->buffers.outgoing;
    }
}

void relay_agree(struct proxy_links *links) {
    struct relay *relay = &links->relay;
    if (LIKELY(relay->stage != RELAY_UNDECIDED)) {
        return;
    }
    bool have_all_arrived = true;
    for (int index = 0; index < links->gpu_peers->local_count; index++) {
        have_all_arrived &= atomic_load(&relay->board->arrived[index]) == relay->group;
    }
    if (!relay_is_on(links) || atomic_load(&links->peers->summary->has_absences)) {
        propose(relay, false);
    } else if (have_all_arrived) {
        propose(relay, true);
    } else if (clock_now() > relay->give_up_at) {
        log_info("rank %d does not relay a group of sends, since a rank of its host is late",
                 links->peers->rank);
        propose(relay, false);
        relay->give_ups++;
    }
    if (relay->give_ups == MOST_GIVE_UPS) {
        relay_turn_off(links, "it keeps waiting for the groups of the others in vain");
    }
    const uint64_t verdict = atomic_load(&relay->board->verdict);
    if (call_is_before(decided_in(verdict), relay->group)) {
        return;
    }
    relay->stage = relayed_in(verdict) == relay->group ? RELAY_AGREED : RELAY_DECLINED;
    if (relay->stage == RELAY_AGREED) {
        relay->give_ups = 0;
        begin_bundles(links);
    }
    links->moves++;
}

/* ---- Sending bundles. A link has at most one on its way. ---- */

static void send_bundle(const struct proxy_links *links, struct proxy_link *bundles) {
    const struct relay_destination *parts = &links->relay.board->to[bundles->peer];
    const int part_count = links->gpu_peers->local_count;
    int size = 0;
    for (int index = 0; index < part_count; index++) {
        size = max_int(size, parts->sizes[index]);
    }
    struct signature numbers;
    memcpy(&numbers, parts->numbers, sizeof numbers);
    const uint32_t bytes = (uint32_t)((size_t)part_count * part_stride(size));
    if (trace_is_on()) {
        message_trace_filled(bundles->end->endpoint, OUTGOING, bundles->end->sent, INT64_MAX, 0)
            ->bytes = bytes;
    }
    proxy_link_send(bundles, bundles->buffers.outgoing + bundle_offset(size), bytes, &numbers);
    bundles->directions[OUTGOING].begun++;
    bundles->owes_bundle = false;
}

static void end_bundle(struct proxy_link *bundles, enum direction direction,
                       const struct traced_comm *traced) {
    const uint32_t step = bundles->directions[direction].ended++;
    if (trace_is_on() && message_is_under_way(bundles->end->endpoint, direction, step)) {
        message_trace_end(bundles->end->endpoint, direction, step,
                          &(struct message_owner){.comm = traced, .call = step + 1});
    }
}

static enum flow push_bundle(struct proxy_links *links, struct proxy_link *bundles,
                             const struct traced_comm *traced) {
    const struct forwarded_direction *outgoing = &bundles->directions[OUTGOING];
    if (bundles->owes_bundle) {
        send_bundle(links, bundles);
    }
    if (outgoing->begun == outgoing->ended) {
        return FLOW_WAITS;
    }
    const enum flow flow = endpoint_push(bundles->end->endpoint);
    if (flow == FLOW_FAILED || !link_is_drained(bundles->end)) {
        return flow;
    }
    end_bundle(bundles, OUTGOING, traced);
    atomic_store(&links->relay.board->to[bundles->peer].pushed, links->relay.group);
    return FLOW_MOVED;
}

/* ---- Receiving bundles ---- */

/* The ranks of the relay's host, whose parts a bundle has in this order. */
struct senders {
    const int *ranks;
    int count;
};

static struct senders senders_of(const struct proxy_links *links,
                                 const struct proxy_link *bundles) {
    const struct placement *placement = links->placement;
    const int host = placement->hosts[bundles->peer];
    return (struct senders){placement->members + placement->host_starts[host],
                            placement_host_size(placement, host)};
}

/* Every rank of a host has a part in each of its bundles, and every remote rank gets each. */
static bool bundle_is_due(const struct proxy_links *links, const struct proxy_link *bundles) {
    const struct senders senders = senders_of(links, bundles);
    bool is_due = false;
    for (int index = 0; index < senders.count; index++) {
        const struct peer *entry = &links->peers->entries[senders.ranks[index]];
        is_due |= call_is_before(bundles->directions[INCOMING].begun,
                                 atomic_load(&entry->network.bundle_count));
    }
    return is_due && proxy_link_has_free_slot(bundles);
}

/* A relay that has left concerns nobody, unless it has left a bundle behind. */
static bool should_pull(const struct proxy_links *links, struct proxy_link *bundles) {
    const bool is_wanted = bundles->is_wanted;
    bundles->is_wanted = false;
    return is_wanted && proxy_link_has_free_slot(bundles) &&
           (!peer_is_gone(links->peers, bundles->peer) || bundle_is_due(links, bundles));
}

static bool admit_bundles(struct proxy_link *bundles) {
    struct forwarded_direction *incoming = &bundles->directions[INCOMING];
    const uint32_t begun = incoming->begun;
    for (; link_holds(bundles->end, incoming->begun - incoming->ended + 1); incoming->begun++) {
        bundles->ring[incoming->begun % LINK_DEPTH] = (struct received_bundle){0};
        if (trace_is_on()) {
            struct message_times *times = message_trace_filled(bundles->end->endpoint, INCOMING,
                                                               incoming->begun, INT64_MAX, 0);
            times->bytes =
                link_message_ahead(bundles->end, incoming->begun - incoming->ended)->bytes;
        }
    }
    return incoming->begun != begun;
}

/* A part waits for the earlier messages of its link, which may have come alone. */
static bool deliver_parts(const struct proxy_links *links, struct proxy_link *bundles,
                          uint32_t number) {
    const struct senders senders = senders_of(links, bundles);
    const struct link_message *message =
        link_message_ahead(bundles->end, number - bundles->directions[INCOMING].ended);
    struct received_bundle *bundle = &bundles->ring[number % LINK_DEPTH];
    uint16_t numbers[GPU_MOST_PARTS];
    memcpy(numbers, &message->signature, sizeof numbers);
    const size_t start =
        (size_t)(link_buffers_slot(&bundles->buffers, number) - bundles->buffers.incoming);
    bool has_moved = false;
    for (int index = 0; index < senders.count; index++) {
        struct proxy_link *link = proxy_links_get(links, senders.ranks[index], LINK_FOR_TRANSFERS);
        if (bundle->links[index] || !link || !proxy_link_expects(link, 0, numbers[index])) {
            continue;
        }
        const uint64_t offset = start + (size_t)index * (message->bytes / (size_t)senders.count);
        bundle->links[index] = link;
        bundle->numbers[index] = proxy_link_deliver(
            link, 0, UINT64_C(1) << GPU_BUNDLE_SHIFT | offset << GPU_FLAG_BITS, 0);
        has_moved = true;
    }
    return has_moved;
}

static bool is_taken(const struct received_bundle *bundle, int part_count) {
    for (int index = 0; index < part_count; index++) {
        if (!bundle->links[index] ||
            !proxy_link_has_taken(bundle->links[index], 0, bundle->numbers[index])) {
            return false;
        }
    }
    return true;
}

static enum flow pull_bundles(const struct proxy_links *links, struct proxy_link *bundles,
                              const struct traced_comm *traced) {
    struct forwarded_direction *incoming = &bundles->directions[INCOMING];
    bool has_moved = false;
    while (
        incoming->ended != incoming->begun &&
        is_taken(&bundles->ring[incoming->ended % LINK_DEPTH], senders_of(links, bundles).count)) {
        end_bundle(bundles, INCOMING, traced);
        link_take(bundles->end);
        has_moved = true;
    }
    const enum flow flow =
        should_pull(links, bundles) ? endpoint_pull(bundles->end->endpoint) : FLOW_WAITS;
    if (flow == FLOW_FAILED) {
        return flow;
    }
    has_moved |= admit_bundles(bundles);
    for (uint32_t number = incoming->ended; number != incoming->begun; number++) {
        has_moved |= deliver_parts(links, bundles, number);
    }
    return has_moved ? FLOW_MOVED : flow;
}

enum flow relay_forward(struct proxy_links *links, struct proxy_link *bundles,
                        const struct traced_comm *traced) {
    const enum flow pushed = push_bundle(links, bundles, traced);
    const enum flow pulled = pushed == FLOW_FAILED ? pushed : pull_bundles(links, bundles, traced);
    return pulled == FLOW_WAITS ? pushed : pulled;
}

int relay_find_holder(const struct proxy_links *links, const struct proxy_link *link,
                      enum direction direction, struct endpoint **endpoint) {
    const struct proxy_link *bundles = link->bundles[direction];
    *endpoint = bundles && bundles->end ? bundles->end->endpoint : NULL;
    if (direction == INCOMING) {
        return *endpoint && bundle_is_due(links, bundles) ? bundles->peer : -1;
    }
    if (!link->holds_part) {
        return -1;
    }
    return bundles ? link->peer : proxy_links_relay_to(links, link->peer);
}
