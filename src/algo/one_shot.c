/*
 * One shot: each rank sends its input straight to whoever needs it. One hop, but a rank has a link
 * to every peer, and in an all-reduce every rank combines everything.
 *
 * Ranks send to rank + 1, rank + 2, ... so that they do not all write to one peer at once.
 */
#include "algo/algorithm.h"

void one_shot_to_all_peers(struct plan_builder *builder, const struct plan_shape *shape) {
    for (int distance = 1; distance < shape->rank_count; distance++) {
        plan_to_link(builder, rank_at(shape, distance));
    }
}

void one_shot_collect_chunks(struct plan_builder *builder, const struct plan_shape *shape) {
    for (int distance = 1; distance < shape->rank_count; distance++) {
        const int peer = rank_at(shape, -distance);
        receive_chunks(builder, peer, peer, 1);
    }
}

static void send_chunk(struct plan_builder *builder, int chunk, int peer) {
    plan_add_step(builder, chunk, 1, FORM_INPUT);
    plan_from_input(builder, chunk);
    plan_to_link(builder, peer);
}

static void deal_chunks(struct plan_builder *builder, const struct plan_shape *shape) {
    for (int distance = 1; distance < shape->rank_count; distance++) {
        const int peer = rank_at(shape, distance);
        send_chunk(builder, peer, peer);
    }
}

static void begin_combining(struct plan_builder *builder, const struct plan_shape *shape,
                            int chunk) {
    plan_add_step(builder, chunk, 1, FORM_RESULT);
    for (int rank = 0; rank < shape->rank_count; rank++) {
        if (rank == shape->rank) {
            plan_from_input(builder, chunk);
        } else {
            plan_from_link(builder, rank, FORM_INPUT);
        }
    }
}

static void copy_chunk(struct plan_builder *builder, int rank, int input_chunk, int output_chunk) {
    plan_add_step(builder, rank, 1, FORM_INPUT);
    plan_from_input(builder, input_chunk);
    plan_to_output(builder, output_chunk);
}

static void send_to_root(struct plan_builder *builder, const struct plan_shape *shape) {
    send_chunk(builder, 0, shape->root);
}

static void receive_from_root(struct plan_builder *builder, const struct plan_shape *shape) {
    receive_chunks(builder, shape->root, 0, 1);
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    if (shape->rank_count > 1) {
        plan_add_step(builder, 0, 1, FORM_INPUT);
        plan_from_input(builder, 0);
        one_shot_to_all_peers(builder, shape);
    }
    begin_combining(builder, shape, 0);
    plan_to_output(builder, 0);
}

void one_shot_begin_reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    deal_chunks(builder, shape);
    begin_combining(builder, shape, shape->rank);
}

static void reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    one_shot_begin_reduce_scatter(builder, shape);
    plan_to_output(builder, 0);
}

static void reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    if (shape->rank != shape->root) {
        send_to_root(builder, shape);
        return;
    }
    begin_combining(builder, shape, 0);
    plan_to_output(builder, 0);
}

static void all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    copy_chunk(builder, shape->rank, 0, shape->rank);
    one_shot_to_all_peers(builder, shape);
    one_shot_collect_chunks(builder, shape);
}

static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    if (shape->rank != shape->root) {
        receive_from_root(builder, shape);
        return;
    }
    copy_chunk(builder, 0, 0, 0);
    one_shot_to_all_peers(builder, shape);
}

static void gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    if (shape->rank != shape->root) {
        send_to_root(builder, shape);
        return;
    }
    copy_chunk(builder, shape->rank, 0, shape->rank);
    one_shot_collect_chunks(builder, shape);
}

static void scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    if (shape->rank != shape->root) {
        receive_from_root(builder, shape);
        return;
    }
    deal_chunks(builder, shape);
    copy_chunk(builder, shape->rank, shape->rank, 0);
}

static void all_to_all(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    deal_chunks(builder, shape);
    copy_chunk(builder, shape->rank, shape->rank, shape->rank);
    one_shot_collect_chunks(builder, shape);
}

static void barrier(struct plan_builder *builder, const struct plan_shape *shape) {
    if (shape->rank_count == 1) {
        return;
    }
    plan_add_step(builder, 0, 0, FORM_INPUT);
    one_shot_to_all_peers(builder, shape);

    plan_add_step(builder, 0, 0, FORM_INPUT);
    for (int distance = 1; distance < shape->rank_count; distance++) {
        plan_from_link(builder, rank_at(shape, -distance), FORM_INPUT);
    }
}

void one_shot_build(struct plan_builder *builder, const struct plan_shape *shape) {
    algo_one_shot.build[shape->kind](builder, shape);
}

static struct algo_load load(const struct algo_call *call) {
    const struct kind_info *kind = &kind_table[call->kind];
    const bool is_transfer = kind_is_transfer(call->kind);
    const bool one_way = is_transfer || kind->rooted != ROOTED_NOT;
    const int peers = is_transfer ? 1 : call->rank_count - 1;
    const int messages = one_way ? peers : 2 * peers;
    const bool only_pairs = is_transfer || call->kind == KIND_GATHER ||
                            call->kind == KIND_SCATTER || call->kind == KIND_ALL_TO_ALL;
    return (struct algo_load){
        .hops = peers > 0,
        .one_way = one_way,
        .links = peers,
        .messages = messages,
        .step_operands = only_pairs ? 1 : call->rank_count,
        .message_bytes = call->bytes,
        .moved_bytes = (peers > 0 ? messages : 1) * call->bytes,
        .combined_bytes = kind->reduces ? call->rank_count * call->bytes : 0,
        .busy_ranks = one_way ? 2 : call->rank_count,
    };
}

struct network_load one_shot_network_load(const struct algo_call *call,
                                          const struct algo_load *whole) {
    const struct placement *placement = call->placement;
    const int remote = min_int(whole->links, call->rank_count - placement->smallest_host);
    const double messages_each = (double)whole->messages / whole->links;
    const double host_messages =
        whole->one_way ? remote : pairs_leaving_host(placement) * messages_each / 2;
    return (struct network_load){
        .hops = whole->hops,
        .links = remote,
        .messages = (int)(remote * messages_each),
        .senders = whole->one_way ? 1 : placement->largest_host,
        .host_bytes = host_messages * whole->message_bytes,
    };
}

const struct algorithm_info algo_one_shot = {
    .build =
        {
            [KIND_ALL_REDUCE] = all_reduce,
            [KIND_REDUCE_SCATTER] = reduce_scatter,
            [KIND_REDUCE] = reduce,
            [KIND_ALL_GATHER] = all_gather,
            [KIND_BROADCAST] = broadcast,
            [KIND_GATHER] = gather,
            [KIND_SCATTER] = scatter,
            [KIND_ALL_TO_ALL] = all_to_all,
            [KIND_BARRIER] = barrier,
            [KIND_SEND] = send_to_root,
            [KIND_RECV] = receive_from_root,
        },
    .load = load,
    .network_load = one_shot_network_load,
    .is_direct = true,
};
