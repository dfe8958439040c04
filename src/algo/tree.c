/*
 * Binomial tree. The children of node v are v + 1, v + 2, v + 4, ... below v's lowest set bit:
 *
 *     0 -+- 1
 *        +- 2 --- 3
 *        +- 4 -+- 5
 *              +- 6 --- 7
 *
 * Combining a node with its children in that order is the contract's order if nodes are ranks. So a
 * reduction always ends on rank 0, which passes it on. A broadcast counts its nodes from the root.
 */
#include "algo/algorithm.h"

static int child_count(int node, int node_count) {
    int count = 0;
    for (int distance = 1; (node & distance) == 0 && node + distance < node_count; distance *= 2) {
        count++;
    }
    return count;
}

static int parent_of(const struct plan_shape *shape, int node) {
    return rank_at(shape, -(node & -node));
}

/* The largest subtree comes first, since it has the longest way to go. */
static void to_children(struct plan_builder *builder, const struct plan_shape *shape, int node) {
    for (int child = child_count(node, shape->rank_count) - 1; child >= 0; child--) {
        plan_to_link(builder, rank_at(shape, 1 << child));
    }
}

static enum form subtree_form(int rank, int rank_count) {
    if (rank == 0) {
        return FORM_RESULT;
    }
    return child_count(rank, rank_count) == 0 ? FORM_INPUT : FORM_PARTIAL;
}

/*
 * Combines this rank's subtree and sends it up. On rank 0 the last step is left open. A step takes
 * two children at most: three sources combine from left to right, but four would pair up.
 */
static void combine_upwards(struct plan_builder *builder, const struct plan_shape *shape) {
    const int children = child_count(shape->rank, shape->rank_count);
    const enum form form = subtree_form(shape->rank, shape->rank_count);
    plan_declare_partials(builder, shape->rank_count > 3);

    plan_add_step(builder, 0, 1, children > 2 ? FORM_PARTIAL : form);
    plan_from_input(builder, 0);
    for (int child = 0; child < children; child++) {
        if (child > 0 && child % 2 == 0) {
            plan_to_scratch(builder, 0);
            plan_add_step(builder, 0, 1, children > child + 2 ? FORM_PARTIAL : form);
            plan_from_scratch(builder, 0, FORM_PARTIAL);
        }
        const int peer = shape->rank + (1 << child);
        plan_from_link(builder, peer, subtree_form(peer, shape->rank_count));
    }
    if (shape->rank != 0) {
        plan_to_link(builder, parent_of(shape, shape->rank));
    }
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    combine_upwards(builder, shape);
    if (shape->rank != 0) {
        plan_add_step(builder, 0, 1, FORM_RESULT);
        plan_from_link(builder, parent_of(shape, shape->rank), FORM_RESULT);
    }
    plan_to_output(builder, 0);
    to_children(builder, shape, shape->rank);
}

static void reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    combine_upwards(builder, shape);
    if (shape->rank == shape->root) {
        if (shape->rank != 0) {
            plan_add_step(builder, 0, 1, FORM_RESULT);
            plan_from_link(builder, 0, FORM_RESULT);
        }
        plan_to_output(builder, 0);
    } else if (shape->rank == 0) {
        plan_to_link(builder, shape->root);
    }
}

static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    const int node = distance_from_root(shape);
    plan_add_step(builder, 0, 1, FORM_INPUT);
    if (node == 0) {
        plan_from_input(builder, 0);
    } else {
        plan_from_link(builder, parent_of(shape, node), FORM_INPUT);
    }
    plan_to_output(builder, 0);
    to_children(builder, shape, node);
}

static void barrier(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 0, FORM_INPUT);
    for (int child = 0; child < child_count(shape->rank, shape->rank_count); child++) {
        plan_from_link(builder, shape->rank + (1 << child), FORM_INPUT);
    }
    if (shape->rank != 0) {
        plan_to_link(builder, parent_of(shape, shape->rank));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, parent_of(shape, shape->rank), FORM_INPUT);
    }
    to_children(builder, shape, shape->rank);
}

static struct algo_load load(const struct algo_call *call) {
    const int children = doublings(call->rank_count);
    const int height = doublings(call->rank_count + 1) - 1;
    const int up = call->kind != KIND_BROADCAST;
    const int down = call->kind != KIND_REDUCE;
    const int forward = call->kind == KIND_REDUCE; /* the root is seldom rank 0 */
    const int hops = (up + down) * height + forward;
    const double received = up * children * call->partial_bytes;
    return (struct algo_load){
        .hops = hops,
        .idle_hops = hops - 1,
        .one_way = call->kind == KIND_BROADCAST,
        .links = children,
        .messages = (up + down) * children + forward,
        .message_bytes = call->partial_bytes,
        .moved_bytes = received + (down * children + forward) * call->bytes,
        .combined_bytes = received + up * call->bytes,
        .busy_ranks = 2.0 * (call->rank_count - 1) / children,
    };
}

static struct network_load network_load(const struct algo_call *call,
                                        const struct algo_load *whole) {
    /* A broadcast's nodes count from the root, so its subtrees need not be blocks. */
    const int levels = call->kind == KIND_BROADCAST ? whole->links : levels_across_hosts(call);
    const int passes = call->kind == KIND_ALL_REDUCE || call->kind == KIND_BARRIER ? 2 : 1;
    const int hops = passes * levels + (call->kind == KIND_REDUCE);
    const int copies = call->kind == KIND_BROADCAST ? call->placement->largest_host
                                                    : blocks_on_host(call->placement);
    return (struct network_load){
        .hops = hops,
        .links = levels,
        .messages = hops,
        .senders = 1,
        .host_bytes = max_int(hops, copies) * whole->message_bytes,
    };
}

const struct algorithm_info algo_tree = {
    .build =
        {
            [KIND_ALL_REDUCE] = all_reduce,
            [KIND_REDUCE] = reduce,
            [KIND_BROADCAST] = broadcast,
            [KIND_BARRIER] = barrier,
        },
    .load = load,
    .network_load = network_load,
};
