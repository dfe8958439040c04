/*
 * The loops of a reduction, and their steps. They are inlined for each type and operator, where
 * everything in `struct variant` is a constant.
 *
 * A loop advances by a span: a whole block of BLOCK_VECTORS vectors in the combining precision or,
 * at the edges of a buffer, a piece of one vector of elements. Every source's span is read before
 * any destination's is written, which is what lets a destination be a source.
 */
#pragma once

#include "reduce/arithmetic.h"
#include "reduce/copy.h"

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
                                               const struct reduce_task *task) {
    struct scaling scaling = {
        .multiplies = variant.sums && op == OP_PREMUL_SUM,
        .divides = variant.sums && op == OP_AVG && task->destination_form == FORM_RESULT,
        .rank_count = task->rank_count,
    };
    if (scaling.multiplies) {
        const uint64_t element_mask = UINT64_MAX >> (64 - 8 * variant.bytes);
        const uint64_t repeated = (task->scalar & element_mask) * (UINT64_MAX / element_mask);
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

enum {
    TREE_DEPTH = 30, /* enough for INT_MAX sources */
    COMMON_SOURCES = 8
};

/* ---- The loop for any task. Each loop covers the elements from `first` up to `end`. ---- */

/*
 * The contract's tree, without recursion. Sources are taken two at a time, and `waiting` holds the
 * finished subtrees that still lack a right-hand side, like the set bits of a binary counter.
 */
static ALWAYS_INLINE void combine_sources(struct variant variant, const struct scaling *scaling,
                                          struct span span, const struct reduce_task *task,
                                          struct block *total) {
    struct block waiting[TREE_DEPTH];
    int waiting_count = 0;
    int taken = 0;
    for (;;) {
        read_source(variant, scaling, span, &task->sources[taken++], total);
        if (taken < task->source_count) {
            struct block right;
            read_source(variant, scaling, span, &task->sources[taken++], &right);
            combine_blocks(variant, total, &right, total);
        }
        const bool is_last = taken == task->source_count;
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

static ALWAYS_INLINE void reduce_span(struct variant variant, const struct scaling *scaling,
                                      struct span span, const struct reduce_task *task) {
    struct block total;
    combine_sources(variant, scaling, span, task, &total);
    if (task->destination_form == FORM_RESULT) {
        vector elements[BLOCK_VECTORS];
        finish(variant, scaling, &total, elements);
        for (int i = 0; i < task->destination_count; i++) {
            write_span(variant, span,
                       settle_streaming(task->destinations[i], span.first, variant.bytes),
                       variant.bytes, elements, vectors_per_span(variant));
        }
        return;
    }
    if (variant.codec->unzips) {
        UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
            zip_parts(&total.parts[i * parts_per_vector(variant)], parts_per_vector(variant));
        }
    }
    for (int i = 0; i < task->destination_count; i++) {
        write_span(variant, span,
                   settle_streaming(task->destinations[i], span.first, variant.partial_bytes),
                   variant.partial_bytes, total.parts, parts_per_span(variant));
    }
}

static ALWAYS_INLINE void reduce_any(struct variant variant, const struct reduce_task *task,
                                     enum op op, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op, task);
    /* No store can change a copy, so its fields stay in registers. */
    const struct reduce_task copy = *task;
    while (first < end) {
        const struct span span = next_span(variant, first, end);
        reduce_span(variant, &scaling, span, &copy);
        first += span.count;
    }
}

/* ---- The common task: a sum or average of a few inputs, into one or two results ---- */

/* Forms differ only for the types that widen. */
static ALWAYS_INLINE bool is_common(const struct reduce_task *task, enum op op, bool widens) {
    if ((op != OP_SUM && op != OP_AVG) || task->source_count < 2 ||
        task->source_count > COMMON_SOURCES || task->destination_count > 2) {
        return false;
    }
    for (int i = 0; widens && i < task->source_count; i++) {
        if (task->sources[i].form != FORM_INPUT) {
            return false;
        }
    }
    return !widens || task->destination_form == FORM_RESULT;
}

/* Takes the first two sources, or the one if there is only one. */
static ALWAYS_INLINE void combine_two(struct variant variant, struct span span,
                                      const struct reduce_source *sources, int source_count,
                                      struct block *total) {
    read_input(variant, span, sources[0].data, total);
    if (source_count > 1) {
        struct block right;
        read_input(variant, span, sources[1].data, &right);
        combine_blocks(variant, total, &right, total);
    }
}

static ALWAYS_INLINE void combine_four(struct variant variant, struct span span,
                                       const struct reduce_source *sources, int source_count,
                                       struct block *total) {
    combine_two(variant, span, sources, source_count, total);
    if (source_count > 2) {
        struct block right;
        combine_two(variant, span, sources + 2, source_count - 2, &right);
        combine_blocks(variant, total, &right, total);
    }
}

static ALWAYS_INLINE void combine_eight(struct variant variant, struct span span,
                                        const struct reduce_source *sources, int source_count,
                                        struct block *total) {
    combine_four(variant, span, sources, source_count, total);
    if (source_count > 4) {
        struct block right;
        combine_four(variant, span, sources + 4, source_count - 4, &right);
        combine_blocks(variant, total, &right, total);
    }
}

static ALWAYS_INLINE void reduce_inputs(struct variant variant, const struct reduce_task *task,
                                        enum op op, const struct reduce_source *sources,
                                        int source_count, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op == OP_AVG ? OP_AVG : OP_SUM, task);
    const bool has_two = task->destination_count == 2;
    const struct reduce_destination one =
        settle_streaming(task->destinations[0], first, variant.bytes);
    const struct reduce_destination two =
        settle_streaming(task->destinations[has_two], first, variant.bytes);
    struct walk walk = walk_start(first, end, variant.bytes);
    FOR_EACH_RUN(run, walk) {
        while (run.first < run.end) {
            const struct span span = next_span(variant, run.first, run.end);
            struct block total;
            vector elements[BLOCK_VECTORS];
            combine_eight(variant, span, sources, source_count, &total);
            finish(variant, &scaling, &total, elements);
            write_span(variant, span, one, variant.bytes, elements, vectors_per_span(variant));
            if (has_two) {
                write_span(variant, span, two, variant.bytes, elements, vectors_per_span(variant));
            }
            run.first += span.count;
        }
    }
}

static ALWAYS_INLINE void reduce_few(struct variant variant, const struct reduce_task *task,
                                     enum op op, size_t first, size_t end) {
    reduce_inputs(variant, task, op, task->sources, task->source_count, first, end);
}

static ALWAYS_INLINE void reduce_pair(struct variant variant, const struct reduce_task *task,
                                      enum op op, size_t first, size_t end) {
    const struct reduce_source pair[] = {task->sources[0], task->sources[1]};
    if (op == OP_AVG) {
        reduce_inputs(variant, task, OP_AVG, pair, 2, first, end);
    } else {
        reduce_inputs(variant, task, OP_SUM, pair, 2, first, end);
    }
}
