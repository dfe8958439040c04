/*
 * Mapped: every rank can read all inputs and write all outputs, so rank r takes chunk r straight
 * from the ranks that have it to the ranks that want it. One round, and no copy in between.
 */
#include "algo/algorithm.h"

/* One chunk of the buffers of consecutive ranks. */
struct column {
    int first_rank;
    int rank_count;
    int chunk;
};

static struct column of_all(const struct plan_shape *shape, int chunk) {
    return (struct column){0, shape->rank_count, chunk};
}

static struct column of_rank(int rank, int chunk) {
    return (struct column){rank, 1, chunk};
}

static void move(struct plan_builder *builder, const struct plan_shape *shape, struct column inputs,
                 struct column outputs) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    plan_add_step(builder, shape->rank, 1, plan_output_form(shape->kind));
    for (int i = 0; i < inputs.rank_count; i++) {
        plan_from_peer_input(builder, inputs.first_rank + i, inputs.chunk);
    }
    for (int i = 0; i < outputs.rank_count; i++) {
        plan_to_peer_output(builder, outputs.first_rank + i, outputs.chunk);
    }
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_all(shape, shape->rank), of_all(shape, shape->rank));
}

static void reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_all(shape, shape->rank), of_rank(shape->rank, 0));
}

static void reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_all(shape, shape->rank), of_rank(shape->root, shape->rank));
}

static void all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_rank(shape->rank, 0), of_all(shape, shape->rank));
}

static void broadcast(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_rank(shape->root, shape->rank), of_all(shape, shape->rank));
}

static void gather(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_rank(shape->rank, 0), of_rank(shape->root, shape->rank));
}

static void scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    move(builder, shape, of_rank(shape->root, shape->rank), of_rank(shape->rank, 0));
}

static void all_to_all(struct plan_builder *builder, const struct plan_shape *shape) {
    for (int distance = 0; distance < shape->rank_count; distance++) {
        const int peer = rank_at(shape, distance);
        move(builder, shape, of_rank(peer, shape->rank), of_rank(shape->rank, peer));
    }
}

static void receive(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 1, FORM_INPUT);
    plan_from_peer_input(builder, shape->root, 0);
    plan_to_peer_output(builder, shape->rank, 0);
}

/* Meeting is all that a barrier does, and a send leaves the copy to its receive. */
static void only_meet(struct plan_builder *builder, const struct plan_shape *shape) {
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
    const bool is_transfer = plan_is_transfer(call->kind);
    const double read =
        buffer_bytes(call, kind->input, is_transfer || kind->rooted == ROOTED_INPUT);
    const double written =
        buffer_bytes(call, kind->output, is_transfer || kind->rooted == ROOTED_OUTPUT);
    return (struct algo_load){
        .moved_bytes = (read + written) / call->rank_count,
        .busy_ranks = call->rank_count,
    };
}

const struct algorithm_info algo_mapped = {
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
            [KIND_BARRIER] = only_meet,
            [KIND_SEND] = only_meet,
            [KIND_RECV] = receive,
        },
    .load = load,
    .on_device = true,
};
