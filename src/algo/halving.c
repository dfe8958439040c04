/*
 * Recursive halving and doubling. At distance 1, 2, 4, ... a rank gives half of its chunks to its
 * partner and combines the other half, which is the contract's order. Doubling retraces the way.
 *
 * Ranks form blocks whose sizes are the binary digits of the rank count, and the contract adds the
 * blocks up from the right:
 *
 *     11 ranks:    0 1 2 3 4 5 6 7  <-  8 9  <-  10
 *
 * Member i of a block hands its share to member i of the block on its left. That share, the tail,
 * may only be added last, so it is halved alongside the block's own sums until then. This keeps a
 * rank to O(log n) links however unequal the blocks are.
 */
#include "algo/algorithm.h"

/* One rank's view. */
struct member {
    struct plan_builder *builder;
    int rank;
    int chunk_count;
    int block_size;
    int index;     /* in its block */
    int left;      /* member `index` of the block on the left; -1 in the first block */
    int tail_size; /* of the block on the right; 0 in the last block */
};

/* The scratch has a region of chunk_count chunks for each of these. */
enum region {
    REGION_SUMS,
    REGION_TAIL,
    REGION_RESULTS
};

static int highest_bit(int value) {
    return (1 << doublings(value + 1)) / 2;
}

static int chunk_count_for(enum kind kind, int rank_count) {
    return kind == KIND_ALL_REDUCE ? highest_bit(rank_count) : rank_count;
}

/* A block of one rank has nobody to halve with, and sends everything at once. */
static int message_chunks_for(enum kind kind, int rank_count) {
    const int chunk_count = chunk_count_for(kind, rank_count);
    return rank_count % 2 == 1 ? chunk_count : chunk_count / 2;
}

static struct member join_block(struct plan_builder *builder, const struct plan_shape *shape) {
    const int chunk_count = chunk_count_for(shape->kind, shape->rank_count);
    plan_declare_chunks(builder, chunk_count, message_chunks_for(shape->kind, shape->rank_count));
    plan_declare_partials(builder, shape->rank_count > 2);

    const int block_size = highest_bit(shape->rank ^ shape->rank_count);
    const int index = shape->rank & (block_size - 1);
    const int first_rank = shape->rank - index;
    const int left_size = first_rank & -first_rank;
    return (struct member){
        .builder = builder,
        .rank = shape->rank,
        .chunk_count = chunk_count,
        .block_size = block_size,
        .index = index,
        .left = first_rank == 0 ? -1 : shape->rank - left_size,
        .tail_size = highest_bit(shape->rank_count & (block_size - 1)),
    };
}

/* The chunks that member `index` holds when groups of `group_size` share the data. */
static struct range share(const struct member *self, int index, int group_size) {
    struct range range = {0, self->chunk_count};
    for (int distance = 1; distance < group_size; distance *= 2) {
        const int half = range.count / 2;
        if (index & distance) {
            range = (struct range){range.first + half, range.count - half};
        } else {
            range.count = half;
        }
    }
    return range;
}

static int in_scratch(const struct member *self, enum region region, int chunk) {
    return (int)region * self->chunk_count + chunk;
}

static void receive_tail(const struct member *self, int peer, int group_size) {
    const struct range range = share(self, self->index, group_size);
    plan_add_step(self->builder, range.first, range.count, FORM_PARTIAL);
    plan_from_link(self->builder, peer, FORM_PARTIAL);
    plan_to_scratch(self->builder, in_scratch(self, REGION_TAIL, range.first));
}

/* The members below `distance` hold the tail, and each gives half to its partner. */
static void give_tail(const struct member *self, int distance) {
    if (distance == self->tail_size) {
        receive_tail(self, self->rank + self->block_size, distance);
    }
    const struct range given = share(self, self->index + distance, 2 * distance);
    plan_add_step(self->builder, given.first, given.count, FORM_PARTIAL);
    plan_from_scratch(self->builder, in_scratch(self, REGION_TAIL, given.first), FORM_PARTIAL);
    plan_to_link(self->builder, self->rank + distance);
}

/* Adds as a source what this rank, or its partner, has combined before the level `distance`. */
static void from_sums(const struct member *self, int rank, int distance, int chunk) {
    if (rank != self->rank) {
        plan_from_link(self->builder, rank, distance == 1 ? FORM_INPUT : FORM_PARTIAL);
    } else if (distance == 1) {
        plan_from_input(self->builder, chunk);
    } else {
        plan_from_scratch(self->builder, in_scratch(self, REGION_SUMS, chunk), FORM_PARTIAL);
    }
}

/* One level. The step that combines is left open, and its chunks are returned. */
static struct range halve(const struct member *self, int distance, enum form form) {
    const int partner = self->rank ^ distance;
    const bool halves_tail =
        self->tail_size > 0 && distance >= self->tail_size && self->index < 2 * distance;

    if (halves_tail && self->rank < partner) {
        give_tail(self, distance);
    }
    const struct range given = share(self, self->index ^ distance, 2 * distance);
    plan_add_step(self->builder, given.first, given.count,
                  distance == 1 ? FORM_INPUT : FORM_PARTIAL);
    from_sums(self, self->rank, distance, given.first);
    plan_to_link(self->builder, partner);

    if (halves_tail && self->rank > partner) {
        receive_tail(self, partner, 2 * distance);
    }
    const struct range kept = share(self, self->index, 2 * distance);
    plan_add_step(self->builder, kept.first, kept.count, form);
    from_sums(self, self->rank & ~distance, distance, kept.first);
    from_sums(self, self->rank | distance, distance, kept.first);
    return kept;
}

/* In the first block the step that yields the result is left open. Returns this rank's chunks. */
static struct range halve_all(const struct member *self) {
    struct range kept = share(self, 0, 1);
    if (self->block_size == 1) {
        plan_add_step(self->builder, kept.first, kept.count, FORM_PARTIAL);
        plan_from_input(self->builder, kept.first);
    } else {
        const int last = self->block_size / 2;
        for (int distance = 1; distance < last; distance *= 2) {
            kept = halve(self, distance, FORM_PARTIAL);
            plan_to_scratch(self->builder, in_scratch(self, REGION_SUMS, kept.first));
        }
        kept = halve(self, last, self->left < 0 ? FORM_RESULT : FORM_PARTIAL);
    }
    if (self->tail_size > 0) {
        plan_from_scratch(self->builder, in_scratch(self, REGION_TAIL, kept.first), FORM_PARTIAL);
    }
    if (self->left >= 0) {
        plan_to_link(self->builder, self->left);
    }
    return kept;
}

static bool feeds_right_block(const struct member *self, int group_size) {
    return group_size == self->tail_size && self->index < self->tail_size;
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct member self = join_block(builder, shape);
    const struct range own = halve_all(&self);
    if (self.left < 0) {
        plan_to_output(builder, own.first);
    } else {
        receive_chunks(builder, self.left, own.first, own.count);
    }

    /* Each pass starts with an open step that yields all the results that this rank has. */
    for (int distance = self.block_size / 2; distance >= 1; distance /= 2) {
        const int partner = self.rank ^ distance;
        plan_to_link(builder, partner);
        const struct range missing = share(&self, self.index ^ distance, 2 * distance);
        receive_chunks(builder, partner, missing.first, missing.count);

        if (distance > 1 || feeds_right_block(&self, distance)) {
            const struct range held = share(&self, self.index, distance);
            plan_add_step(builder, held.first, held.count, FORM_RESULT);
            from_store(builder, output_store(builder, 0), held.first);
        }
        if (feeds_right_block(&self, distance)) {
            plan_to_link(builder, self.rank + self.block_size);
        }
    }
}

/* The member of the first block that finishes `chunk`. */
static int finisher_of(const struct member *self, int chunk, int rank_count) {
    int index = 0;
    for (int distance = 1; 2 * distance <= rank_count; distance *= 2) {
        if (chunk >= share(self, index + distance, 2 * distance).first) {
            index += distance;
        }
    }
    return index;
}

static void to_owner(const struct member *self, int chunk) {
    if (chunk == self->rank) {
        plan_to_output(self->builder, 0);
    } else {
        plan_to_link(self->builder, chunk);
    }
}

/* Halving leaves each member of the first block with one or two chunks, mostly other ranks'. */
static void reduce_scatter(struct plan_builder *builder, const struct plan_shape *shape) {
    const struct member self = join_block(builder, shape);
    const struct range own = halve_all(&self);
    if (self.left < 0 && own.count == 1) {
        to_owner(&self, own.first);
    } else if (self.left < 0) {
        plan_to_scratch(builder, in_scratch(&self, REGION_RESULTS, 0));
        for (int i = 0; i < own.count; i++) {
            plan_add_step(builder, own.first + i, 1, FORM_RESULT);
            plan_from_scratch(builder, in_scratch(&self, REGION_RESULTS, i), FORM_RESULT);
            to_owner(&self, own.first + i);
        }
    }

    const int finisher = finisher_of(&self, self.rank, shape->rank_count);
    if (finisher != self.rank) {
        plan_add_step(builder, self.rank, 1, FORM_RESULT);
        plan_from_link(builder, finisher, FORM_RESULT);
        plan_to_output(builder, 0);
    }
}

/*
 * With nothing to reduce, ranks double round the circle: one that knows of d ranks, starting with
 * itself, hears from the rank d places on, and then knows of 2d.
 */

static void send_chunks(struct plan_builder *builder, int peer, int first, int count) {
    if (count > 0) {
        plan_add_step(builder, first, count, FORM_INPUT);
        from_store(builder, output_store(builder, 0), first);
        plan_to_link(builder, peer);
    }
}

/* Chunks that wrap past the last rank travel as two messages. */
static void doubling_all_gather(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_declare_chunks(builder, shape->rank_count, shape->rank_count / 2);

    plan_add_step(builder, shape->rank, 1, FORM_INPUT);
    plan_from_input(builder, 0);
    plan_to_output(builder, shape->rank);
    plan_to_link(builder, rank_at(shape, -1));

    for (int distance = 1; distance < shape->rank_count; distance *= 2) {
        const int count = min_int(distance, shape->rank_count - distance);
        if (distance > 1) {
            const int before_end = min_int(count, shape->rank_count - shape->rank);
            send_chunks(builder, rank_at(shape, -distance), shape->rank, before_end);
            send_chunks(builder, rank_at(shape, -distance), 0, count - before_end);
        }
        const int peer = rank_at(shape, distance);
        const int before_end = min_int(count, shape->rank_count - peer);
        receive_chunks(builder, peer, peer, before_end);
        receive_chunks(builder, peer, 0, count - before_end);
    }
}

static void doubling_barrier(struct plan_builder *builder, const struct plan_shape *shape) {
    plan_add_step(builder, 0, 0, FORM_INPUT);
    for (int distance = 1; distance < shape->rank_count; distance *= 2) {
        plan_to_link(builder, rank_at(shape, -distance));
        plan_add_step(builder, 0, 0, FORM_INPUT);
        plan_from_link(builder, rank_at(shape, distance), FORM_INPUT);
    }
}

static struct algo_load load(const struct algo_call *call) {
    const int n = call->rank_count;
    const int halves = kind_table[call->kind].reduces;
    const int doubles = call->kind != KIND_REDUCE_SCATTER;
    const int has_tail = halves && n != highest_bit(n);
    const int hops = (halves + doubles) * doublings(n) + !doubles;

    /* The levels' halves add up to nearly all the data. Scratch and tail each add a pass. */
    const int parts = call->kind == KIND_ALL_REDUCE ? 1 : n;
    const double data = parts * call->bytes;
    const double partials = parts * call->partial_bytes;
    const int partial_passes = halves * (3 + 2 * has_tail);
    return (struct algo_load){
        .hops = hops,
        .links = halves ? doublings(n) + 1 : 2 * doublings(n),
        .messages = 2 * hops,
        .message_chunks = halves ? message_chunks_for(call->kind, n) : n / 2,
        .message_bytes = partials / 2,
        .moved_bytes = partial_passes * partials + 2 * doubles * data,
        .combined_bytes = halves * (data + partials),
        .busy_ranks = n,
    };
}

static struct network_load network_load(const struct algo_call *call,
                                        const struct algo_load *whole) {
    const struct placement *placement = call->placement;
    const int n = call->rank_count;
    const int senders = placement->largest_host;
    const double data = call->kind == KIND_ALL_REDUCE ? call->bytes : n * call->bytes;
    if (!kind_table[call->kind].reduces) {
        /* Round the circle, some rank of each host has a remote partner at every distance. */
        const int links = min_int(whole->links, n - placement->smallest_host);
        return (struct network_load){whole->hops, links, whole->messages, senders, senders * data};
    }

    /* A reduce-scatter ends with a hop to each chunk's owner. A tail is a second set of sums. */
    const int levels = levels_across_hosts(call);
    const int hops = call->kind == KIND_ALL_REDUCE ? 2 * levels : levels + 1;
    const double halved = blocks_on_host(placement) * (1 - 1.0 / (1 << levels));
    const double sums = (n == highest_bit(n) ? 2 : 4) * whole->message_bytes * halved;
    const double results = call->kind == KIND_ALL_REDUCE ? data * halved : senders * call->bytes;
    return (struct network_load){hops, levels + 1, 2 * hops, senders, sums + results};
}

const struct algorithm_info algo_halving = {
    .build =
        {
            [KIND_ALL_REDUCE] = all_reduce,
            [KIND_REDUCE_SCATTER] = reduce_scatter,
            [KIND_ALL_GATHER] = doubling_all_gather,
            [KIND_BARRIER] = doubling_barrier,
        },
    .load = load,
    .network_load = network_load,
};
