/* The loops of a reduction. Each covers the elements from `first` up to `end`. */
#ifndef RONDO_REDUCE_LOOPS_H
#define RONDO_REDUCE_LOOPS_H

#include "reduce/span.h"
#include "reduce/walk.h"

enum {
    TREE_DEPTH = 30, /* enough for INT_MAX sources */
    COMMON_SOURCES = 8
};

/* ---- Any job ---- */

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

static ALWAYS_INLINE void reduce_span(struct variant variant, const struct scaling *scaling,
                                      struct span span, const struct reduce_job *job) {
    struct block total;
    combine_sources(variant, scaling, span, job, &total);
    if (job->destination_form == FORM_RESULT) {
        vector elements[BLOCK_VECTORS];
        finish(variant, scaling, &total, elements);
        for (int i = 0; i < job->destination_count; i++) {
            write_span(variant, span,
                       settle_streaming(job->destinations[i], span.first, variant.bytes),
                       variant.bytes, elements, vectors_per_span(variant));
        }
        return;
    }
    if (variant.codec->unzips) {
        UNROLLED for (size_t i = 0; i < vectors_per_span(variant); i++) {
            zip_parts(&total.parts[i * parts_per_vector(variant)], parts_per_vector(variant));
        }
    }
    for (int i = 0; i < job->destination_count; i++) {
        write_span(variant, span,
                   settle_streaming(job->destinations[i], span.first, variant.partial_bytes),
                   variant.partial_bytes, total.parts, parts_per_span(variant));
    }
}

static ALWAYS_INLINE void reduce_any(struct variant variant, const struct reduce_job *job,
                                     enum op op, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op, job);
    /* No store can change a copy, so its fields stay in registers. */
    const struct reduce_job copy = *job;
    while (first < end) {
        const struct span span = next_span(variant, first, end);
        reduce_span(variant, &scaling, span, &copy);
        first += span.count;
    }
}

/* ---- The common job: a sum or average of a few inputs, into one or two results ---- */

/* Forms differ only for the types that widen. */
static ALWAYS_INLINE bool is_common(const struct reduce_job *job, enum op op, bool widens) {
    if ((op != OP_SUM && op != OP_AVG) || job->source_count < 2 ||
        job->source_count > COMMON_SOURCES || job->destination_count > 2) {
        return false;
    }
    for (int i = 0; widens && i < job->source_count; i++) {
        if (job->sources[i].form != FORM_INPUT) {
            return false;
        }
    }
    return !widens || job->destination_form == FORM_RESULT;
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

static ALWAYS_INLINE void reduce_inputs(struct variant variant, const struct reduce_job *job,
                                        enum op op, const struct reduce_source *sources,
                                        int source_count, size_t first, size_t end) {
    const struct scaling scaling = scaling_of(variant, op == OP_AVG ? OP_AVG : OP_SUM, job);
    const bool has_two = job->destination_count == 2;
    const struct reduce_destination one =
        settle_streaming(job->destinations[0], first, variant.bytes);
    const struct reduce_destination two =
        settle_streaming(job->destinations[has_two], first, variant.bytes);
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

static ALWAYS_INLINE void reduce_few(struct variant variant, const struct reduce_job *job,
                                     enum op op, size_t first, size_t end) {
    reduce_inputs(variant, job, op, job->sources, job->source_count, first, end);
}

static ALWAYS_INLINE void reduce_pair(struct variant variant, const struct reduce_job *job,
                                      enum op op, size_t first, size_t end) {
    const struct reduce_source pair[] = {job->sources[0], job->sources[1]};
    if (op == OP_AVG) {
        reduce_inputs(variant, job, OP_AVG, pair, 2, first, end);
    } else {
        reduce_inputs(variant, job, OP_SUM, pair, 2, first, end);
    }
}

#endif
