/*
 * Star: rank 0 combines all inputs, and replies with the result. Where processes take turns on a
 * GPU, that takes one turn of each, and the two hops of a direct exchange nearly two.
 *
 * A message has a chunk for each of its sender's links, whose slots a kernel uses for it.
 */
#include "algo/algorithm.h"

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    const int chunk_count = shape->rank_count - 1;
    plan_declare_chunks(builder, chunk_count, chunk_count);
    if (shape->rank != 0) {
        plan_add_step(builder, 0, chunk_count, FORM_INPUT);
        plan_from_input(builder, 0);
        plan_to_link(builder, 0);
    }
    plan_add_step(builder, 0, chunk_count, FORM_RESULT);
    if (shape->rank != 0) {
        plan_from_link(builder, 0, FORM_RESULT);
        plan_to_output(builder, 0);
        return;
    }
    plan_from_input(builder, 0);
    for (int peer = 1; peer < shape->rank_count; peer++) {
        plan_from_link(builder, peer, FORM_INPUT);
    }
    plan_to_output(builder, 0);
    for (int peer = 1; peer < shape->rank_count; peer++) {
        plan_to_link(builder, peer);
    }
}

/* Ranks that take turns wait for each other's work, so the amounts are those of an average rank. */
static struct algo_load load(const struct algo_call *call) {
    const int peers = call->rank_count - 1;
    return (struct algo_load){
        .hops = 1,
        .idle_hops = 1,
        .has_replies = true,
        .links = peers,
        .messages = 2 * peers,
        .message_chunks = peers,
        .message_bytes = call->bytes / peers,
        .moved_bytes = 4 * peers * call->bytes / call->rank_count,
        .combined_bytes = call->bytes,
        .busy_ranks = call->rank_count,
    };
}

const struct algorithm_info algo_star = {
    .build = {[KIND_ALL_REDUCE] = all_reduce},
    .load = load,
    .is_direct = true,
};
