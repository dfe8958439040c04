/*
 * The gather and the scatter of `relay`. They pass along a binomial tree of hosts, so that the root
 * has few connections. The tree's nodes, and the chunks, count from the root's host.
 */
#include "algo/relay.h"
#include "algo/stores.h"

#include <stdlib.h>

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
    return relay_for(self->placement, host_of_node(self->placement, self->root, node), self->root);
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

static void pass_on(const struct branch *self, struct range range, int peer) {
    for (int part = 0; part < part_count(self->builder, range.count); part++) {
        const struct range piece = part_of(self->builder, range, part);
        const struct store store = self->node == 0
                                       ? pack_input(self->builder, self->ranks, piece, self->spare)
                                       : self->store;
        send_range(self->builder, store, piece, FORM_INPUT, peer);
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
            const struct store store = self->node == 0
                                           ? pack_input(builder, self->ranks, range, self->spare)
                                           : self->store;
            copy_range(builder, store, range, output_store(builder, chunk));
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

void relay_tree_build(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct placement *placement = shape->placement;
    plan_declare_chunks(builder, shape->rank_count, message_chunks_for(placement, shape->root));
    const int relay = relay_for(placement, placement->hosts[shape->rank], shape->root);
    const struct range range = {0, 1};
    if (relay == shape->rank) {
        build_branch(builder, shape);
    } else if (shape->kind == KIND_GATHER) {
        send_range(builder, input_store(0), range, FORM_INPUT, relay);
    } else {
        receive_range(builder, relay, range, output_store(builder, 0));
    }
}

struct algo_load relay_tree_load(const struct algo_job *job) {
    const struct placement *placement = job->placement;
    const int children = doublings(placement->host_count);
    const int height = doublings(placement->host_count + 1) - 1;
    const int remote = job->rank_count - placement->smallest_host;
    const int message_chunks = message_chunks_for(placement, 0);
    const int messages = max_int(children, remote / message_chunks);
    return (struct algo_load){
        .hops = height + 1,
        .idle_hops = height,
        .one_way = true,
        .links = children + placement->largest_host - 1,
        .messages = messages + placement->largest_host - 1,
        .message_chunks = message_chunks,
        .message_bytes = message_chunks * job->bytes,
        .moved_bytes = 2 * job->rank_count * job->bytes,
        .busy_ranks = 2 + height,
        .network = {.hops = height,
                    .links = children,
                    .messages = messages,
                    .senders = 1,
                    .host_bytes = remote * job->bytes},
    };
}
