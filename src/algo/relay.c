/*
 * Relay, which NCCL calls PXN: what a host has for a remote rank goes through the local rank on
 * that rank's rail, and crosses the network as one message.
 */
#include "algo/algorithm.h"

#include <stdlib.h>

static struct range host_range(const struct placement *placement, int host) {
    return (struct range){placement->host_starts[host], placement_host_size(placement, host)};
}

/* ---- All-to-all ---- */

/* One rank's view. */
struct exchange {
    struct plan_builder *builder;
    const struct placement *placement;
    int host;
    int size;
    int index; /* among the host's members */
    const int *members;
    int *ranks;  /* the destinations, relay by relay */
    int *starts; /* of each member's destinations, and the end */
    int spare;   /* scratch for one message */
    int inbox;   /* scratch for one message from each member */
};

static int index_of_relay(const struct exchange *self, int destination) {
    const int relay = placement_relay(self->placement, self->host, destination);
    return self->placement->positions[relay] - self->placement->host_starts[self->host];
}

/* Each host starts with the next one, so that they do not all send to one at once. */
static void sort_destinations(const struct exchange *self) {
    const struct placement *placement = self->placement;
    for (int rank = 0; rank < placement->rank_count; rank++) {
        self->starts[index_of_relay(self, rank)]++;
    }
    for (int i = 1; i <= self->size; i++) {
        self->starts[i] += self->starts[i - 1];
    }
    for (int i = placement->rank_count - 1; i >= 0; i--) {
        const int position = (placement->host_starts[self->host + 1] + i) % placement->rank_count;
        const int rank = placement->members[position];
        self->ranks[--self->starts[index_of_relay(self, rank)]] = rank;
    }
}

static struct range destinations_of(const struct exchange *self, int index) {
    return (struct range){self->starts[index], self->starts[index + 1] - self->starts[index]};
}

/* Where this rank keeps what the member `index` has for the destinations in `served`. */
static struct store inbox_of(const struct exchange *self, int index, struct range served) {
    const int start = self->inbox + index * self->builder->plan.message_chunks;
    return (struct store){PLACE_SCRATCH, FORM_INPUT, start - served.first};
}

/* Sends the whole host's data for one destination, or keeps it if that is this rank. */
static void forward(const struct exchange *self, struct range served, int chunk) {
    struct plan_builder *builder = self->builder;
    const int destination = self->ranks[chunk];
    const bool keeps = destination == builder->plan.shape.rank;
    if (self->size == 1 && !keeps) {
        const struct range range = {destination, 1};
        send_range(builder, input_store(0), range, FORM_INPUT, destination);
        return;
    }
    for (int i = 0; i < self->size; i++) {
        plan_add_step(builder, chunk, 1, FORM_INPUT);
        if (i == self->index) {
            plan_from_input(builder, destination);
        } else {
            from_store(builder, inbox_of(self, i, served), chunk);
        }
        if (keeps) {
            plan_to_output(builder, self->members[i]);
        } else {
            plan_to_scratch(builder, self->spare + i);
        }
    }
    if (!keeps) {
        const struct store bundle = {PLACE_SCRATCH, FORM_INPUT, self->spare};
        send_range(builder, bundle, (struct range){0, self->size}, FORM_INPUT, destination);
    }
}

/*
 * A member's last destination is itself, and what it keeps replaces input if the call is in place.
 * So the parts are counted from the end: all last parts come together, after every other read.
 */
static struct range part_before_end(const struct exchange *self, int index, int parts_left) {
    const struct range all = destinations_of(self, index);
    const int part = part_count(self->builder, all.count) - parts_left;
    return part < 0 ? (struct range){all.first, 0} : part_of(self->builder, all, part);
}

static void relay_part(const struct exchange *self, int parts_left) {
    struct plan_builder *builder = self->builder;
    for (int i = 1; i < self->size; i++) {
        const int index = (self->index + i) % self->size;
        const struct range range = part_before_end(self, index, parts_left);
        if (range.count > 0) {
            const struct store packed = pack_input(builder, self->ranks, range, self->spare);
            send_range(builder, packed, range, FORM_INPUT, self->members[index]);
        }
    }
    const struct range served = part_before_end(self, self->index, parts_left);
    for (int i = self->size - 1; i > 0; i--) {
        const int index = (self->index + i) % self->size;
        receive_range(builder, self->members[index], served, inbox_of(self, index, served));
    }
    for (int chunk = served.first; chunk < served.first + served.count; chunk++) {
        forward(self, served, chunk);
    }
}

static void all_to_all(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    const int host = placement->hosts[shape->rank];
    const struct range own = host_range(placement, host);
    plan_declare_chunks(builder, shape->rank_count, placement->largest_host);
    struct exchange self = {.builder = builder,
                            .placement = placement,
                            .host = host,
                            .size = own.count,
                            .index = placement->positions[shape->rank] - own.first,
                            .members = placement->members + own.first,
                            .ranks = plan_new_table(builder, shape->rank_count + own.count + 1)};
    if (!self.ranks) {
        return;
    }
    self.starts = self.ranks + shape->rank_count;
    self.spare = plan_reserve_scratch(builder, placement->largest_host);
    self.inbox = plan_reserve_scratch(builder, own.count * placement->largest_host);
    sort_destinations(&self);

    int longest = 0;
    for (int index = 0; index < own.count; index++) {
        longest = max_int(longest, destinations_of(&self, index).count);
    }
    for (int parts_left = part_count(builder, longest); parts_left > 0; parts_left--) {
        relay_part(&self, parts_left);
    }
    for (int i = placement->host_count - 1; i > 0; i--) {
        const int other = (host + i) % placement->host_count;
        receive_output(builder, placement_relay(placement, other, shape->rank), placement->members,
                       host_range(placement, other), self.spare);
    }
    free(self.ranks);
}

static struct algo_load all_to_all_load(const struct algo_call *call) {
    const struct placement *placement = call->placement;
    const int size = placement->largest_host;
    const int others = placement->host_count - 1;
    const int remote = call->rank_count - placement->smallest_host;
    const int sends = (remote - 1) / placement->smallest_host + 1;
    const int parts = sends / size + 1;
    const int copies = 6; /* packed, sent, received, bundled, sent and received */
    return (struct algo_load){
        .hops = parts + 1,
        .links = size - 1 + max_int(sends, others),
        .messages = 2 * (size - 1) * parts + sends + others + call->rank_count,
        .message_chunks = size,
        .message_bytes = size * call->bytes,
        .moved_bytes = copies * call->rank_count * call->bytes,
        .busy_ranks = call->rank_count,
        .network = {.hops = 1,
                    .links = max_int(sends, others),
                    .messages = sends + others,
                    .senders = size,
                    .host_bytes = pairs_leaving_host(placement) * call->bytes},
    };
}

/*
 * ---- Gather and scatter ----
 * They pass along a binomial tree of hosts, so that the root has few connections. The tree's nodes,
 * and the chunks, count from the root's host.
 */

/* The view of the rank that relays for its host. */
struct branch {
    struct plan_builder *builder;
    const struct placement *placement;
    int root;
    int node;
    int *ranks;
    int spare;          /* the root's scratch for one message */
    struct store store; /* where any other keeps its subtree's chunks */
};

static int host_of_node(const struct placement *placement, int root, int node) {
    return (placement->hosts[root] + node) % placement->host_count;
}

static int relay_of_node(const struct branch *self, int node) {
    return placement_relay(self->placement, host_of_node(self->placement, self->root, node),
                           self->root);
}

static int first_chunk_of(const struct placement *placement, int root, int node) {
    if (node >= placement->host_count) {
        return placement->rank_count;
    }
    const int start = placement->host_starts[host_of_node(placement, root, node)] -
                      placement->host_starts[placement->hosts[root]];
    return start < 0 ? start + placement->rank_count : start;
}

static struct range chunks_of(const struct placement *placement, int root, int node, int count) {
    const int first = first_chunk_of(placement, root, node);
    return (struct range){first, first_chunk_of(placement, root, node + count) - first};
}

static struct range subtree_of(const struct branch *self, int node) {
    return chunks_of(self->placement, self->root, node, node & -node);
}

static int message_chunks_for(const struct placement *placement, int root) {
    int most = 1;
    for (int child = 1; child < placement->host_count; child *= 2) {
        most = max_int(most, chunks_of(placement, root, child, child).count);
    }
    return min_int(most, MOST_MESSAGE_CHUNKS);
}

static void take_in(const struct branch *self, struct range range, int peer) {
    for (int part = 0; part < part_count(self->builder, range.count); part++) {
        const struct range piece = part_of(self->builder, range, part);
        if (self->node == 0) {
            receive_output(self->builder, peer, self->ranks, piece, self->spare);
        } else {
            receive_range(self->builder, peer, piece, self->store);
        }
    }
}

static struct store outgoing(const struct branch *self, struct range range) {
    return self->node == 0 ? pack_input(self->builder, self->ranks, range, self->spare)
                           : self->store;
}

static void pass_on(const struct branch *self, struct range range, int peer) {
    for (int part = 0; part < part_count(self->builder, range.count); part++) {
        const struct range piece = part_of(self->builder, range, part);
        send_range(self->builder, outgoing(self, piece), piece, FORM_INPUT, peer);
    }
}

static bool has_child(const struct branch *self, int distance) {
    return (self->node & (2 * distance - 1)) == 0 &&
           self->node + distance < self->placement->host_count;
}

static void gather_branch(const struct branch *self) {
    struct plan_builder *builder = self->builder;
    const struct range own = chunks_of(self->placement, self->root, self->node, 1);
    for (int chunk = own.first; chunk < own.first + own.count; chunk++) {
        const struct range range = {chunk, 1};
        if (self->ranks[chunk] != builder->plan.shape.rank) {
            take_in(self, range, self->ranks[chunk]);
        } else if (self->node == 0) {
            unpack_output(builder, input_store(chunk), self->ranks, range);
        } else {
            copy_range(builder, input_store(chunk), range, self->store);
        }
    }
    for (int distance = 1; has_child(self, distance); distance *= 2) {
        const int child = self->node + distance;
        take_in(self, subtree_of(self, child), relay_of_node(self, child));
    }
    if (self->node != 0) {
        const int parent = self->node & (self->node - 1);
        pass_on(self, subtree_of(self, self->node), relay_of_node(self, parent));
    }
}

static void scatter_branch(const struct branch *self) {
    struct plan_builder *builder = self->builder;
    if (self->node != 0) {
        const int parent = self->node & (self->node - 1);
        take_in(self, subtree_of(self, self->node), relay_of_node(self, parent));
    }
    for (int distance = 1 << doublings(self->placement->host_count); distance > 0; distance /= 2) {
        if (has_child(self, distance)) {
            const int child = self->node + distance;
            pass_on(self, subtree_of(self, child), relay_of_node(self, child));
        }
    }
    const struct range own = chunks_of(self->placement, self->root, self->node, 1);
    for (int chunk = own.first; chunk < own.first + own.count; chunk++) {
        const struct range range = {chunk, 1};
        if (self->ranks[chunk] != builder->plan.shape.rank) {
            pass_on(self, range, self->ranks[chunk]);
        } else {
            copy_range(builder, outgoing(self, range), range, output_store(builder, chunk));
        }
    }
}

static void build_branch(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    const int root_host = placement->hosts[shape->root];
    const int distance = placement->hosts[shape->rank] - root_host;
    struct branch self = {.builder = builder,
                          .placement = placement,
                          .root = shape->root,
                          .node = distance < 0 ? distance + placement->host_count : distance,
                          .ranks = plan_new_table(builder, shape->rank_count)};
    if (!self.ranks) {
        return;
    }
    for (int chunk = 0; chunk < shape->rank_count; chunk++) {
        const int position = (placement->host_starts[root_host] + chunk) % shape->rank_count;
        self.ranks[chunk] = placement->members[position];
    }
    if (self.node == 0) {
        self.spare = plan_reserve_scratch(builder, builder->plan.message_chunks);
    } else {
        self.store = new_scratch(builder, subtree_of(&self, self.node), FORM_INPUT);
    }
    if (shape->kind == KIND_GATHER) {
        gather_branch(&self);
    } else {
        scatter_branch(&self);
    }
    free(self.ranks);
}

static void relay_tree_build(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    plan_declare_chunks(builder, shape->rank_count, message_chunks_for(placement, shape->root));
    const int relay = placement_relay(placement, placement->hosts[shape->rank], shape->root);
    const struct range range = {0, 1};
    if (relay == shape->rank) {
        build_branch(builder, shape);
    } else if (shape->kind == KIND_GATHER) {
        send_range(builder, input_store(0), range, FORM_INPUT, relay);
    } else {
        receive_chunks(builder, relay, 0, 1);
    }
}

static struct algo_load relay_tree_load(const struct algo_call *call) {
    const struct placement *placement = call->placement;
    const int children = doublings(placement->host_count);
    const int height = doublings(placement->host_count + 1) - 1;
    const int remote = call->rank_count - placement->smallest_host;
    const int message_chunks = message_chunks_for(placement, 0);
    const int messages = max_int(children, remote / message_chunks);
    return (struct algo_load){
        .hops = height + 1,
        .idle_hops = height,
        .one_way = true,
        .links = children + placement->largest_host - 1,
        .messages = messages + placement->largest_host - 1,
        .message_chunks = message_chunks,
        .message_bytes = message_chunks * call->bytes,
        .moved_bytes = 2 * call->rank_count * call->bytes,
        .busy_ranks = 2 + height,
        .network = {.hops = height,
                    .links = children,
                    .messages = messages,
                    .senders = 1,
                    .host_bytes = remote * call->bytes},
    };
}

static struct algo_load load(const struct algo_call *call) {
    return call->kind == KIND_ALL_TO_ALL ? all_to_all_load(call) : relay_tree_load(call);
}

const struct algorithm_info algo_relay = {
    .build =
        {
            [KIND_GATHER] = relay_tree_build,
            [KIND_SCATTER] = relay_tree_build,
            [KIND_ALL_TO_ALL] = all_to_all,
        },
    .load = load,
    .needs_hosts = true,
};
