/*
 * The steps of a reduction, said once. They are inlined for each type and operator, where
 * everything in `struct variant` is a constant.
 *
 * A loop advances by a span: a whole block of BLOCK_VECTORS vectors in the combining precision or,
 * at the edges of a buffer, a piece of one vector of elements. Every source's span is read before
 * any destination's is written, which is what lets a destination be a source.
 */
#ifndef RONDO_REDUCE_SPAN_H
#define RONDO_REDUCE_SPAN_H

#include "reduce/arithmetic.h"

enum {
    BLOCK_VECTORS = 4,
    BLOCK_BYTES = BLOCK_VECTORS * VECTOR_BYTES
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
    size_t count;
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

static ALWAYS_INLINE struct span next_span(struct variant variant, size_t first, size_t end) {
    if (variant.whole_blocks) {
        return (struct span){first, BLOCK_BYTES / variant.partial_bytes};
    }
    const size_t most = min_size(end - first, VECTOR_BYTES / variant.bytes);
    return (struct span){first, (size_t)1 << (63 - __builtin_clzll(most))};
}

static ALWAYS_INLINE struct scaling scaling_of(struct variant variant, enum op op,
                                               const struct reduce_job *job) {
    struct scaling scaling = {
        .multiplies = variant.sums && op == OP_PREMUL_SUM,
        .divides = variant.sums && op == OP_AVG && job->destination_form == FORM_RESULT,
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

/* A store past the cache needs an aligned address. If the block at `first` has one, all have. */
static ALWAYS_INLINE struct reduce_destination
settle_streaming(struct reduce_destination destination, size_t first, size_t bytes) {
    destination.streaming &= ((uintptr_t)destination.data + first * bytes) % VECTOR_BYTES == 0;
    return destination;
}

static ALWAYS_INLINE void write_span(struct variant variant, struct span span,
                                     struct reduce_destination destination, size_t bytes,
                                     const vector *vectors, size_t count) {
    char *address = (char *)destination.data + span.first * bytes;
    if (variant.whole_blocks) {
        store_all(address, vectors, count, destination.streaming);
        return;
    }
    UNROLLED for (size_t i = 0; i < count; i++) {
        if (i == 0 || i * VECTOR_BYTES < span.count * bytes) {
            store_piece(address + i * VECTOR_BYTES, vectors[i], span.count * bytes);
        }
    }
}

/* ---- One span's arithmetic ---- */

static ALWAYS_INLINE void read_input(struct variant variant, struct span span, const void *data,
                                     struct block *block) {
    vector elements[BLOCK_VECTORS];
    read_span(variant, span, data, variant.bytes, elements, vectors_per_span(variant));
    UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
        variant.codec->widen(elements[i], &block->parts[i * parts_per_vector(variant)]);
    }
}

static ALWAYS_INLINE void read_source(struct variant variant, const struct scaling *scaling,
                                      struct span span, const struct reduce_source *source,
                                      struct block *block) {
    if (LIKELY(source->form == FORM_INPUT)) {
        read_input(variant, span, source->data, block);
        if (UNLIKELY(scaling->multiplies)) {
            UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
                block->parts[i] = variant.codec->arithmetic->prod(block->parts[i], scaling->factor);
            }
        }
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

static ALWAYS_INLINE void finish(struct variant variant, const struct scaling *scaling,
                                 struct block *total, vector *elements) {
    if (UNLIKELY(scaling->divides)) {
        UNROLLED for (size_t i = 0; i < parts_per_span(variant); i++) {
            total->parts[i] =
                variant.codec->arithmetic->divide(total->parts[i], scaling->rank_count);
        }
    }
    variant.codec->arithmetic->canonicalize(total->parts, parts_per_span(variant));
    UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
        elements[i] = variant.codec->narrow(&total->parts[i * parts_per_vector(variant)]);
    }
}

#endif
