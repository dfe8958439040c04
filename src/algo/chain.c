/*
 * Chain: the data flows along the ranks in one direction, away from the root or towards it. Tiles
 * follow one another, so once the chain is full every link is busy and carries the data only once.
 * Across hosts the line passes all ranks of one host before it goes on to the next.
 */
#include "algo/algorithm.h"

/* root -> root + 1 -> ... -> root - 1 */
static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 1, FORM_INPUT);
    if (shape->rank == shape->root) {
        plan_from_input(builder, 0);
    } else {
        plan_from_link(builder, rank_along_hosts(shape, -1), FORM_INPUT);
    }
    plan_to_output(builder, 0);
    if (rank_along_hosts(shape, 1) != shape->root) {
        plan_to_link(builder, rank_along_hosts(shape, 1));
    }
}

/* What the rank at `distance` from the root passes on in a reduce. */
static enum form form_after(int distance) {
    if (distance == 0) {
        return FORM_RESULT;
    }
    return distance == 1 ? FORM_INPUT : FORM_PARTIAL;
}

/* root + 1 -> root + 2 -> ... -> root */
static void reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    int distance = 0;
    while (rank_along_hosts(shape, -distance) != shape->root) {
        distance++;
    }
    plan_declare_partials(builder, shape->rank_count > 2);

    plan_add_step(builder, 0, 1, form_after(distance));
    if (distance != 1) {
        const int previous = distance == 0 ? shape->rank_count - 1 : distance - 1;
        plan_from_link(builder, rank_along_hosts(shape, -1), form_after(previous));
    }
    plan_from_input(builder, 0);
    if (distance == 0) {
        plan_to_output(builder, 0);
    } else {
        plan_to_link(builder, rank_along_hosts(shape, 1));
    }
}

static struct algo_load load(const struct algo_call *call) {
    const int hops = call->rank_count - 1;
    const int links = hops > 1 ? 2 : 1;
    return (struct algo_load){
        .hops = hops,
        .idle_hops = hops - 1,
        .one_way = true,
        .links = links,
        .messages = links,
        .message_bytes = call->partial_bytes,
        .moved_bytes = links * call->partial_bytes,
        .combined_bytes = call->kind == KIND_REDUCE ? call->partial_bytes + call->bytes : 0,
        .busy_ranks = 2.0 * hops / links,
    };
}

static struct network_load network_load(const struct algo_call *call,
                                        const struct algo_load *whole) {
    return (struct network_load){
        .hops = min_int(whole->hops, call->placement->host_count),
        .links = whole->links,
        .messages = whole->messages,
        .senders = 1,
        .host_bytes = whole->message_bytes,
    };
}

const struct algorithm_info algo_chain = {
    .build =
        {
            [KIND_REDUCE] = reduce,
            [KIND_BROADCAST] = broadcast,
        },
    .load = load,
    .network_load = network_load,
    .reorders = true,
};
