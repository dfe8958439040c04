/*
 * Mapped: every rank can read all inputs and write all outputs, so rank r takes chunk r straight
 * from the ranks that have it to the ranks that want it. One round, and no copy in between.
 */
#include "algo/algorithm.h"

/* Where the collective has a chunk for each rank, a buffer of `count` elements has only chunk 0. */
static int own_chunk_in(const struct plan_shape *shape, enum extent extent) {
    return extent == EXTENT_COUNT && !plan_splits_count(shape->kind) ? 0 : shape->rank;
}

/*
 * A reduction reads every input. The chunk goes to every output, unless only the root has one, or
 * each input has a chunk for each rank.
 */
static void move_own_chunk(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct kind_info *kind = &kind_table[shape->kind];
    const int source = kind->rooted == ROOTED_INPUT ? shape->root : shape->rank;
    const int target = kind->rooted == ROOTED_OUTPUT ? shape->root : shape->rank;
    const bool writes_all = kind->rooted != ROOTED_OUTPUT && kind->input != EXTENT_COUNT_PER_RANK;
    plan_declare_chunks(builder, shape->rank_count, 1);
    plan_add_step(builder, shape->rank, 1, plan_output_form(shape->kind));
    for (int rank = 0; rank < shape->rank_count; rank++) {
        if (kind->reduces || rank == source) {
            plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, rank,
                      own_chunk_in(shape, kind->input));
        }
    }
    for (int rank = 0; rank < shape->rank_count; rank++) {
        if (writes_all || rank == target) {
            plan_to(builder, PLACE_PEER_OUTPUT, rank, own_chunk_in(shape, kind->output));
        }
    }
}

/* The root's port is busy with the others' reads, so it takes no chunk itself. */
static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    const int chunk_count = max_int(shape->rank_count - 1, 1);
    const int chunk = distance_from_root(shape) - (shape->rank_count > 1);
    plan_declare_chunks(builder, chunk_count, 1);
    if (chunk < 0) {
        return;
    }
    plan_add_step(builder, chunk, 1, FORM_INPUT);
    plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, shape->root, chunk);
    for (int rank = 0; rank < shape->rank_count; rank++) {
        plan_to(builder, PLACE_PEER_OUTPUT, rank, chunk);
    }
}

static void all_to_all(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    for (int distance = 0; distance < shape->rank_count; distance++) {
        const int peer = rank_at(shape, distance);
        plan_add_step(builder, shape->rank, 1, FORM_INPUT);
        plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, peer, shape->rank);
        plan_to(builder, PLACE_PEER_OUTPUT, shape->rank, peer);
    }
}

/* The sender writes, since a link between GPUs carries writes better than reads. */
static void send_in_place(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 1, FORM_INPUT);
    plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, shape->rank, 0);
    plan_to(builder, PLACE_PEER_OUTPUT, shape->root, 0);
}

static void leave_it_to_the_sender(struct plan_builder *builder, const struct plan_shape *shape) {
    (void)builder;
    (void)shape;
}

static double buffer_bytes(const struct algo_call *call, enum extent extent, bool only_root) {
    const double ranks = only_root ? 1 : call->rank_count;
    return ranks * call->bytes * (extent == EXTENT_COUNT_PER_RANK ? call->rank_count : 1);
}

/* Each input is read once and each output is written once. */
static struct algo_load load(const struct algo_call *call) {
    const struct kind_info *kind = &kind_table[call->kind];
    const double read = buffer_bytes(call, kind->input, kind->rooted == ROOTED_INPUT);
    const double written = buffer_bytes(call, kind->output, kind->rooted == ROOTED_OUTPUT);
    const double moved = kind_is_transfer(call->kind) ? 2 * call->bytes : read + written;
    return (struct algo_load){
        .hops = 2, /* the offers, and the barrier */
        .moved_bytes = moved / call->rank_count,
        .busy_ranks = call->rank_count,
    };
}

const struct algorithm_info algo_mapped = {
    .build =
        {
            [KIND_ALL_REDUCE] = move_own_chunk,
            [KIND_REDUCE_SCATTER] = move_own_chunk,
            [KIND_REDUCE] = move_own_chunk,
            [KIND_ALL_GATHER] = move_own_chunk,
            [KIND_BROADCAST] = broadcast,
            [KIND_GATHER] = move_own_chunk,
            [KIND_SCATTER] = move_own_chunk,
            [KIND_ALL_TO_ALL] = all_to_all,
            [KIND_SEND] = send_in_place,
            [KIND_RECV] = leave_it_to_the_sender,
        },
    .load = load,
    .is_mapped = true,
    .is_direct = true,
};
