/*
 * Doubling round the circle, for any rank count: a rank that knows of d ranks, starting with
 * itself, hears from the rank d places on, and then knows of 2d.
 */
#include "algo/algorithm.h"

typedef void range_function(struct plan_builder *builder, int chunk, int chunk_count, int peer);

static void send_range(struct plan_builder *builder, int chunk, int chunk_count, int peer) {
    plan_add_step(builder, chunk, chunk_count, FORM_INPUT);
    plan_from_output(builder, chunk);
    plan_to_link(builder, peer);
}

static void receive_range(struct plan_builder *builder, int chunk, int chunk_count, int peer) {
    plan_add_step(builder, chunk, chunk_count, FORM_INPUT);
    plan_from_link(builder, peer, FORM_INPUT);
    plan_to_output(builder, chunk);
}

/* Chunks that wrap past the last rank travel as two messages. */
static void in_ranges(range_function *transfer, struct plan_builder *builder, int chunk,
                      int chunk_count, int peer) {
    const int before_end = builder->plan.chunk_count - chunk;
    if (chunk_count <= before_end) {
        transfer(builder, chunk, chunk_count, peer);
        return;
    }
    transfer(builder, chunk, before_end, peer);
    transfer(builder, 0, chunk_count - before_end, peer);
}

void doubling_all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, shape->rank_count / 2);

    plan_add_step(builder, shape->rank, 1, FORM_INPUT);
    plan_from_input(builder, 0);
    plan_to_output(builder, shape->rank);
    plan_to_link(builder, rank_at(shape, -1));

    for (int distance = 1; distance < shape->rank_count; distance *= 2) {
        const int missing = shape->rank_count - distance;
        const int chunk_count = distance < missing ? distance : missing;
        if (distance > 1) {
            in_ranges(send_range, builder, shape->rank, chunk_count, rank_at(shape, -distance));
        }
        const int peer = rank_at(shape, distance);
        in_ranges(receive_range, builder, peer, chunk_count, peer);
    }
}

void doubling_barrier(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 0, FORM_INPUT);
    for (int distance = 1; distance < shape->rank_count; distance *= 2) {
        plan_to_link(builder, rank_at(shape, -distance));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, rank_at(shape, distance), FORM_INPUT);
    }
}
