#include "rondo/bench/workload.h"

#include "util/util.h"

static size_t blocks_in(const struct workload *workload, enum extent extent) {
    return extent == EXTENT_COUNT_PER_RANK ? (size_t)workload->rank_count : 1;
}

static size_t whole_blocks(const struct workload *workload) {
    const struct kind_info *kind = &kind_table[workload->kind];
    return max_size(blocks_in(workload, kind->input), blocks_in(workload, kind->output));
}

void workload_set_size(struct workload *workload, size_t bytes) {
    workload->count = bytes / type_table[workload->type].bytes / whole_blocks(workload);
}

size_t workload_bytes(const struct workload *workload) {
    return workload->count * whole_blocks(workload) * type_table[workload->type].bytes;
}

static struct region region_of(const struct workload *workload, int rank, enum extent extent,
                               enum rooted only_on_root) {
    const size_t blocks = blocks_in(workload, extent);
    const bool is_part = workload->placement == IN_PLACE && blocks < whole_blocks(workload);
    const bool is_absent =
        kind_table[workload->kind].rooted == only_on_root && rank != workload->root;
    return (struct region){.first = is_part ? (size_t)rank * workload->count : 0,
                           .count = is_absent ? 0 : blocks * workload->count};
}

struct region workload_input(const struct workload *workload, int rank) {
    return region_of(workload, rank, kind_table[workload->kind].input, ROOTED_INPUT);
}

struct region workload_output(const struct workload *workload, int rank) {
    return region_of(workload, rank, kind_table[workload->kind].output, ROOTED_OUTPUT);
}

struct origin workload_origin(const struct workload *workload, int rank, int block) {
    const struct kind_info *kind = &kind_table[workload->kind];
    struct origin origin = {.rank = block, .first = 0};
    if (kind->input == EXTENT_COUNT_PER_RANK) {
        origin.first = (size_t)rank * workload->count;
    }
    if (kind->reduces) {
        origin.rank = ALL_RANKS;
    } else if (kind->rooted == ROOTED_INPUT) {
        origin.rank = workload->root;
    } else if (workload->kind == KIND_SENDRECV) {
        origin.rank = workload_previous_rank(workload, rank);
    }
    return origin;
}
