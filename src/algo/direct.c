/*
 * Direct: each rank is in charge of one chunk. Its peers send it that chunk, and it sends the
 * finished chunk to whoever needs it. Two hops, and each element is combined only once.
 *
 * Where the collective itself has a chunk for each rank, one of the two hops is all that is needed,
 * and the plan is one_shot's.
 */
#include "algo/algorithm.h"

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    one_shot_begin_reduce_scatter(builder, shape);
    plan_to_output(builder, shape->rank);
    one_shot_to_all_peers(builder, shape);
    one_shot_collect_chunks(builder, shape);
}

static void reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    one_shot_begin_reduce_scatter(builder, shape);
    if (shape->rank != shape->root) {
        plan_to_link(builder, shape->root);
        return;
    }
    plan_to_output(builder, shape->rank);
    one_shot_collect_chunks(builder, shape);
}

/* The root has enough to do, so chunk c is in the charge of the rank c + 1 places after it. */
static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    const int chunk_count = shape->rank_count - 1;
    plan_declare_chunks(builder, chunk_count, 1);

    if (shape->rank == shape->root) {
        for (int chunk = 0; chunk < chunk_count; chunk++) {
            plan_add_step(builder, chunk, 1, FORM_INPUT);
            plan_from_input(builder, chunk);
            plan_to_output(builder, chunk);
            plan_to_link(builder, rank_at(shape, chunk + 1));
        }
        return;
    }

    const int own = distance_from_root(shape) - 1;
    receive_chunks(builder, shape->root, own, 1);
    for (int distance = 1; distance < chunk_count; distance++) {
        const int chunk = (own + distance) % chunk_count;
        plan_to_link(builder, rank_at(shape, chunk - own));
    }

    for (int distance = 1; distance < chunk_count; distance++) {
        const int chunk = (own + chunk_count - distance) % chunk_count;
        receive_chunks(builder, rank_at(shape, chunk - own), chunk, 1);
    }
}

static struct algo_load load(const struct algo_call *call) {
    const int peers = call->rank_count - 1;
    int chunk_count = call->rank_count;
    int messages = 0;
    switch (call->kind) {
    case KIND_ALL_REDUCE:
        messages = 4 * peers;
        break;
    case KIND_REDUCE:
        messages = 3 * peers;
        break;
    case KIND_BROADCAST:
        chunk_count = peers;
        messages = 2 * peers - 1;
        break;
    default:
        return algo_one_shot.load(call);
    }
    const double chunk_bytes = call->bytes / chunk_count;
    return (struct algo_load){
        .hops = 2,
        .has_replies = call->kind == KIND_ALL_REDUCE,
        .links = peers,
        .messages = messages,
        .step_operands = call->rank_count,
        .message_bytes = chunk_bytes,
        .moved_bytes = messages * chunk_bytes,
        .combined_bytes = kind_table[call->kind].reduces ? call->bytes : 0,
        .busy_ranks = call->rank_count,
    };
}

const struct algorithm_info algo_direct = {
    .build =
        {
            [KIND_ALL_REDUCE] = all_reduce,
            [KIND_REDUCE_SCATTER] = one_shot_build,
            [KIND_REDUCE] = reduce,
            [KIND_ALL_GATHER] = one_shot_build,
            [KIND_BROADCAST] = broadcast,
            [KIND_GATHER] = one_shot_build,
            [KIND_SCATTER] = one_shot_build,
            [KIND_ALL_TO_ALL] = one_shot_build,
            [KIND_BARRIER] = one_shot_build,
            [KIND_SEND] = one_shot_build,
            [KIND_RECV] = one_shot_build,
        },
    .load = load,
    .network_load = one_shot_network_load,
    .is_direct = true,
};
