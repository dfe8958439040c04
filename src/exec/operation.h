/* A call with checked arguments, as the executors take it. */
#pragma once

#include "peers/signature.h"

/* For the profiler: when, and by which of its threads, an operation was put aside to run later. */
struct queueing {
    int64_t time; /* 0 if tracing was off */
    uint16_t thread;
};

/*
 * A put is a send that has one of these, and a bare signal is a put of nothing. A wait is a receive
 * whose count is of signals.
 */
struct one_sided_target {
    uint64_t offset;
    uint32_t window; /* its number */
    uint32_t signal;
};

struct operation {
    enum kind kind;
    rondo_type type;
    enum op op;
    int root; /* the peer of a send or a receive; else 0 where there is none */
    size_t count;
    const char *input; /* NULL where this rank has none; likewise the output */
    char *output;
    size_t input_bytes;
    size_t output_bytes;
    uint64_t scalar; /* for OP_PREMUL_SUM: an element, or its device address */
    bool scalar_on_device;
    rondo_stream stream;
    bool is_uncaptured; /* a device's check found so, which holds unless it is queued */
    union {
        struct signature signature;
        struct one_sided_target target; /* with is_one_sided */
    };
    bool is_queued;
    bool is_tagged;
    bool is_one_sided;
    uint32_t tag;             /* with is_tagged */
    int *source;              /* likewise: where a receive tells its sender, or NULL */
    struct queueing queueing; /* with is_queued */
};

static inline const char *operation_name(const struct operation *operation) {
    if (operation->is_one_sided) {
        return operation->kind == KIND_SEND ? "put_signal" : "wait_signal";
    }
    return kind_table[operation->kind].name;
}

static inline bool buffers_overlap(const char *a, size_t a_bytes, const char *b, size_t b_bytes) {
    return (uintptr_t)a < (uintptr_t)b + b_bytes && (uintptr_t)b < (uintptr_t)a + a_bytes;
}

static inline bool operation_overlaps_itself(const struct operation *operation) {
    return buffers_overlap(operation->input, operation->input_bytes, operation->output,
                           operation->output_bytes);
}

/* Whether the rank's own block is at one address in both buffers. `kind` is the operation's. */
static inline bool operation_is_in_place(const struct operation *operation,
                                         const struct kind_info *kind, int rank) {
    const size_t own_block = (size_t)rank * operation->count * type_table[operation->type].bytes;
    return (uintptr_t)operation->input + (kind->input == EXTENT_COUNT_PER_RANK ? own_block : 0) ==
           (uintptr_t)operation->output + (kind->output == EXTENT_COUNT_PER_RANK ? own_block : 0);
}
