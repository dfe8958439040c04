/*
 * The loops of a reduction, said once. They are inlined for each type and operator, where
 * everything in `struct variant` is a constant.
 *
 * A loop advances by a span: a whole block of BLOCK_VECTORS vectors in the combining precision or,
 * at the edges of a buffer, a piece of one vector of elements. Every source's span is read before
 * any destination's is written, which is what lets a destination be a source.
 */
#ifndef RONDO_REDUCE_LOOPS_H
#define RONDO_REDUCE_LOOPS_H

#include "reduce/arithmetic.h"

enum {
    BLOCK_VECTORS = 4,
    BLOCK_BYTES = BLOCK_VECTORS * VECTOR_BYTES,
    TREE_DEPTH = 30 /* enough for INT_MAX sources */
};

struct variant {
    const struct codec *codec;
    size_t bytes;
    size_t partial_bytes;
    combine_function *combine;
    bool sums; /* it also serves OP_AVG and OP_PREMUL_SUM */
    bool whole_blocks;
};

/* What OP_AVG and OP_PREMUL_SUM add to a sum. */
struct scaling {
    bool multiplies;
    bool divides;
    int rank_count;
    vector factor;
};

struct span {
    size_t first;
    size_t count; /* of a piece; unused for a block */
};

struct block {
    vector parts[BLOCK_VECTORS];
};

static ALWAYS_INLINE size_t parts_per_vector(struct variant variant) {
    return variant.partial_bytes / variant.bytes;
}

static ALWAYS_INLINE size_t parts_per_span(struct variant variant) {
    return variant.whole_blocks ? BLOCK_VECTORS : parts_per_vector(variant);
}

static ALWAYS_INLINE size_t vectors_per_span(struct variant variant) {
    return parts_per_span(variant) / parts_per_vector(variant);
}

static ALWAYS_INLINE struct scaling scaling_of(struct variant variant, enum op op,
                                               const struct reduce_job *job) {
    struct scaling scaling = {
        .multiplies = variant.sums && op == OP_PREMUL_SUM,
        .divides = variant.sums && op == OP_AVG,
        .rank_count = job->rank_count,
    };
    if (scaling.multiplies) {
        const uint64_t element_mask = UINT64_MAX >> (64 - 8 * variant.bytes);
        const uint64_t repeated = (job->scalar & element_mask) * (UINT64_MAX / element_mask);
        struct block factors;
        variant.codec->widen((vector)((uint64_vector){0} + repeated), factors.parts);
        scaling.factor = factors.parts[0];
    }
    return scaling;
}

/* ---- Reading and writing a span, which takes `count` vectors at `bytes` an element ---- */

static ALWAYS_INLINE void read_span(struct variant variant, struct span span, const void *data,
                                    size_t bytes, vector *vectors, size_t count) {
    const char *address = (const char *)data + span.first * bytes;
    UNROLLED for (size_t i = 0; i < count; i++) {
        if (variant.whole_blocks) {
            vectors[i] = load(address + i * VECTOR_BYTES);
        } else if (i == 0 || i * VECTOR_BYTES < span.count * bytes) {
            vectors[i] = load_piece(address + i * VECTOR_BYTES, span.count * bytes);
        } else {
            vectors[i] = splat(0);
        }
    }
}

static ALWAYS_INLINE void write_span(struct variant variant, struct span span,
                                     const struct reduce_job *job, size_t bytes,
                                     const vector *vectors, size_t count) {
    for (int d = 0; d < job->destination_count; d++) {
        char *address = (char *)job->destinations[d].data + span.first * bytes;
        if (variant.whole_blocks) {
            const bool streaming = job->destinations[d].streaming && can_stream(address);
            store_all(address, vectors, count, streaming);
            continue;
        }
        UNROLLED for (size_t i = 0; i < count; i++) {
            if (i == 0 || i * VECTOR_BYTES < span.count * bytes) {
                store_piece(address + i * VECTOR_BYTES, vectors[i], span.count * bytes);
            }
        }
    }
}

/* ---- One span's arithmetic ---- */

static ALWAYS_INLINE void read_input(struct variant variant, const struct scaling *scaling,
                                     struct span span, const void *data, struct block *block) {
    vector elements[BLOCK_VECTORS];
    read_span(variant, span, data, variant.bytes, elements, vectors_per_span(variant));
    UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
        variant.codec->widen(elements[i], &block->parts[i * parts_per_vector(variant)]);
    }
    if (UNLIKELY(scaling->multiplies)) {
        UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
            block->parts[i] = variant.codec->arithmetic->prod(block->parts[i], scaling->factor);
        }
    }
}

static ALWAYS_INLINE void read_source(struct variant variant, const struct scaling *scaling,
                                      struct span span, const struct reduce_source *source,
                                      struct block *block) {
    if (source->form == FORM_INPUT) {
        read_input(variant, scaling, span, source->data, block);
        return;
    }
    read_span(variant, span, source->data, variant.partial_bytes, block->parts,
              parts_per_span(variant));
    if (variant.codec->unzips) {
        UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
            unzip_parts(&block->parts[i * parts_per_vector(variant)], parts_per_vector(variant));
        }
    }
}

/* `result` may be either operand. */
static ALWAYS_INLINE void combine_blocks(struct variant variant, const struct block *left,
                                         const struct block *right, struct block *result) {
    UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
        result->parts[i] = variant.combine(left->parts[i], right->parts[i]);
    }
}

/*
 * The contract's tree, without recursion. Sources are taken two at a time, and `waiting` holds the
 * finished subtrees that still lack a right-hand side, like the set bits of a binary counter.
 */
static ALWAYS_INLINE void combine_sources(struct variant variant, const struct scaling *scaling,
                                          struct span span, const struct reduce_job *job,
                                          struct block *total) {
    struct block waiting[TREE_DEPTH];
    int waiting_count = 0;
    int taken = 0;
    for (;;) {
        read_source(variant, scaling, span, &job->sources[taken++], total);
        if (taken < job->source_count) {
            struct block right;
            read_source(variant, scaling, span, &job->sources[taken++], &right);
            combine_blocks(variant, total, &right, total);
        }
        const bool is_last = taken == job->source_count;
        const int still_waiting = is_last ? 0 : waiting_count - __builtin_ctz((unsigned)taken / 2);
        while (waiting_count > still_waiting) {
            combine_blocks(variant, &waiting[--waiting_count], total, total);
        }
        if (is_last) {
            return;
        }
        UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
            waiting[waiting_count].parts[i] = total->parts[i];
        }
        waiting_count++;
    }
}

static ALWAYS_INLINE void finish(struct variant variant, const struct scaling *scaling,
                                 struct block *total, vector *elements) {
    if (UNLIKELY(scaling->divides)) {
        UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
            total->parts[i] =
                variant.codec->arithmetic->divide(total->parts[i], scaling->rank_count);
        }
    }
    UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
        elements[i] = variant.codec->narrow(&total->parts[i * parts_per_vector(variant)]);
    }
}

static ALWAYS_INLINE void reduce_span(struct variant variant, const struct scaling *scaling,
                                      struct span span, const struct reduce_job *job) {
    struct block total;
    combine_sources(variant, scaling, span, job, &total);
    if (job->destination_form == FORM_RESULT) {
        vector elements[BLOCK_VECTORS];
        finish(variant, scaling, &total, elements);
        write_span(variant, span, job, variant.bytes, elements, vectors_per_span(variant));
        return;
    }
    if (variant.codec->unzips) {
        UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
            zip_parts(&total.parts[i * parts_per_vector(variant)], parts_per_vector(variant));
        }
    }
    write_span(variant, span, job, variant.partial_bytes, total.parts, parts_per_span(variant));
}

/* ---- The loops, each over the elements from `first` up to `end` ---- */

static ALWAYS_INLINE void reduce_pieces(struct variant variant, const struct reduce_job *job,
                                        enum op op, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op, job);
    while (first < end) {
        const size_t most = min_size(end - first, VECTOR_BYTES / variant.bytes);
        const size_t power_of_two = (size_t)1 << (63 - __builtin_clzll(most));
        reduce_span(variant, &scaling, (struct span){first, power_of_two}, job);
        first += power_of_two;
    }
}

static inline bool is_pair(const struct reduce_job *job) {
    return job->source_count == 2 && job->sources[0].form == FORM_INPUT &&
           job->sources[1].form == FORM_INPUT && job->destination_form == FORM_RESULT &&
           job->destination_count <= 2;
}

/* The commonest job, with all that describes it kept in registers. */
static ALWAYS_INLINE void reduce_pair_blocks(struct variant variant, const struct scaling *scaling,
                                             const struct reduce_job *job, size_t first,
                                             size_t end) {
    const void *left_data = job->sources[0].data;
    const void *right_data = job->sources[1].data;
    const bool has_two = job->destination_count == 2;
    const struct reduce_destination one = job->destinations[0];
    const struct reduce_destination two = job->destinations[has_two];
    const bool streams_one = one.streaming && can_stream((char *)one.data + first * variant.bytes);
    const bool streams_two = two.streaming && can_stream((char *)two.data + first * variant.bytes);

    for (; first < end; first += BLOCK_BYTES / variant.partial_bytes) {
        struct block left;
        struct block right;
        vector elements[BLOCK_VECTORS];
        read_input(variant, scaling, (struct span){.first = first}, left_data, &left);
        read_input(variant, scaling, (struct span){.first = first}, right_data, &right);
        combine_blocks(variant, &left, &right, &left);
        finish(variant, scaling, &left, elements);

        const size_t offset = first * variant.bytes;
        store_all((char *)one.data + offset, elements, vectors_per_span(variant), streams_one);
        if (has_two) {
            store_all((char *)two.data + offset, elements, vectors_per_span(variant), streams_two);
        }
    }
}

static ALWAYS_INLINE void reduce_blocks(struct variant variant, const struct reduce_job *job,
                                        enum op op, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op, job);
    if (variant.sums && is_pair(job)) {
        reduce_pair_blocks(variant, &scaling, job, first, end);
        return;
    }
    /* No store can change a copy, so its fields stay in registers. */
    const struct reduce_job copy = *job;
    for (; first < end; first += BLOCK_BYTES / variant.partial_bytes) {
        reduce_span(variant, &scaling, (struct span){.first = first}, &copy);
    }
}

#endif
