/* One operation to be timed: where its data lies, and where each part of a result comes from. */
#ifndef RONDO_BENCH_WORKLOAD_H
#define RONDO_BENCH_WORKLOAD_H

#include "rondo/bench/options.h"

struct workload {
    enum kind kind;
    rondo_type type;
    enum op op; /* OP_COPY if the kind does not reduce */
    int root;   /* -1 if the kind has none */
    int rank_count;
    size_t count; /* as the call takes it */
    enum placement placement;
};

/* Elements of one rank's input or output, counted from the start of the buffer that holds them. */
struct region {
    size_t first;
    size_t count;
};

enum {
    ALL_RANKS = -1
};

/* What `count` elements of an output should be: an input's, or all inputs' combined. */
struct origin {
    int rank;
    size_t first;
};

/* Sets the largest count whose whole array fits in `bytes`. */
void workload_set_size(struct workload *workload, size_t bytes);

/* The size of the whole array, which is the larger of input and output. */
size_t workload_bytes(const struct workload *workload);

bool workload_is_defined(const struct workload *workload);

/* Bus bandwidth over algorithm bandwidth, as nccl-tests defines it. */
double workload_bus_factor(const struct workload *workload);

/* The count is 0 on a rank that has no such buffer. In place, both lie in one buffer. */
struct region workload_input(const struct workload *workload, int rank);
struct region workload_output(const struct workload *workload, int rank);

/* The origin of the output's `block`th run of `count` elements. */
struct origin workload_origin(const struct workload *workload, int rank, int block);

static inline int workload_next_rank(const struct workload *workload, int rank) {
    return (rank + 1) % workload->rank_count;
}

static inline int workload_previous_rank(const struct workload *workload, int rank) {
    return (rank + workload->rank_count - 1) % workload->rank_count;
}

#endif
