/*
 * Ring: every chunk goes round the circle, from each rank to the next. Two links a rank and the
 * least data on each, but a hop for every rank, and each chunk is combined in an order of its own.
 * Across hosts the circle passes all ranks of one host before it goes on to the next.
 */
#include "algo/algorithm.h"

/*
 * Chunk c starts at rank c + 1 and picks up each rank's input on its way to rank c. The last step,
 * which finishes this rank's chunk, is left open for its destinations.
 */
static void begin_reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    plan_declare_partials(builder, shape->rank_count > 2);

    enum form sent = FORM_INPUT;
    plan_add_step(builder, rank_along_hosts(shape, -1), 1, sent);
    plan_from_input(builder, rank_along_hosts(shape, -1));
    for (int distance = 2; distance <= shape->rank_count; distance++) {
        plan_to_link(builder, rank_along_hosts(shape, 1));

        const int chunk = rank_along_hosts(shape, -distance);
        const enum form received = sent;
        sent = chunk == shape->rank ? FORM_RESULT : FORM_PARTIAL;
        plan_add_step(builder, chunk, 1, sent);
        plan_from_link(builder, rank_along_hosts(shape, -1), received);
        plan_from_input(builder, chunk);
    }
}

/* Takes over an open step that yields this rank's chunk. Each chunk then visits all other ranks. */
static void finish_all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_to_output(builder, shape->rank);
    for (int distance = 1; distance < shape->rank_count; distance++) {
        plan_to_link(builder, rank_along_hosts(shape, 1));
        receive_chunks(builder, rank_along_hosts(shape, -1), rank_along_hosts(shape, -distance), 1);
    }
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    begin_reduce_scatter(builder, shape);
    finish_all_gather(builder, shape);
}

static void reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    begin_reduce_scatter(builder, shape);
    plan_to_output(builder, 0);
}

static void all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, 1);
    plan_add_step(builder, shape->rank, 1, FORM_INPUT);
    plan_from_input(builder, 0);
    finish_all_gather(builder, shape);
}

static struct algo_load load(const struct algo_call *call) {
    const int peers = call->rank_count - 1;
    const int reducing_hops = call->kind == KIND_ALL_GATHER ? 0 : peers;
    const int gathering_hops = call->kind == KIND_REDUCE_SCATTER ? 0 : peers;
    const int parts = call->kind == KIND_ALL_REDUCE ? call->rank_count : 1;
    const double chunk = call->bytes / parts;
    const double partial = call->partial_bytes / parts;
    return (struct algo_load){
        .hops = reducing_hops + gathering_hops,
        .links = peers > 1 ? 2 : 1,
        .messages = 2 * (reducing_hops + gathering_hops),
        .message_bytes = partial,
        .moved_bytes = 2 * (reducing_hops * partial + gathering_hops * chunk),
        .combined_bytes = reducing_hops * (partial + chunk),
        .busy_ranks = call->rank_count,
    };
}

static struct network_load network_load(const struct algo_call *call,
                                        const struct algo_load *whole) {
    /* One rank of a host sends to the next host, and another hears from the one before. */
    const int laps = call->kind == KIND_ALL_REDUCE ? 2 : 1;
    return (struct network_load){
        .hops = min_int(whole->hops, laps * call->placement->host_count),
        .links = 2,
        .messages = whole->messages,
        .senders = 1,
        .host_bytes = whole->moved_bytes / 2,
    };
}

const struct algorithm_info algo_ring = {
    .build =
        {
            [KIND_ALL_REDUCE] = all_reduce,
            [KIND_REDUCE_SCATTER] = reduce_scatter,
            [KIND_ALL_GATHER] = all_gather,
        },
    .load = load,
    .network_load = network_load,
    .reorders = true,
};
