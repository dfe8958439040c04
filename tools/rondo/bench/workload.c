#include "rondo/bench/workload.h"

#include "util/util.h"

#include <math.h>
#include <string.h>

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

/* ---- The inputs of a workload, and the results that they must give ---- */

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is a word's low bytes");

enum {
    MAX_VALUE_BITS = 24,
    MAX_SCALAR = 2
};

static const struct float_format {
    int fraction_bits;
    int least_exponent;
} float_formats[TYPE_COUNT] = {
    [RONDO_FLOAT16] = {10, -14},  [RONDO_FLOAT32] = {23, -126},  [RONDO_FLOAT64] = {52, -1022},
    [RONDO_BFLOAT16] = {7, -126}, [RONDO_FLOAT8_E4M3] = {3, -6}, [RONDO_FLOAT8_E5M2] = {2, -14},
};

/* For each element, `ranks` ranks hold one of `choices` values, and the others the identity. */
struct input_range {
    int ranks;
    int choices;
};

/* `value` is not negative. Floats round to nearest even, and integers toward zero. */
static uint64_t encode(rondo_type type, double value) {
    if (!type_table[type].is_float || value == 0) {
        return (uint64_t)value;
    }
    const struct float_format *format = &float_formats[type];
    const int exponent = (int)fmax(ilogb(value), format->least_exponent);
    const double significand = rint(ldexp(value, format->fraction_bits - exponent));
    return ((uint64_t)(exponent - format->least_exponent) << format->fraction_bits) +
           (uint64_t)significand;
}

/* The type holds every whole number up to 2 to this power. */
static int value_bits(rondo_type type) {
    const int bits = type_table[type].is_float ? float_formats[type].fraction_bits + 1
                                               : 8 * (int)type_table[type].bytes - 2;
    return bits < MAX_VALUE_BITS ? bits : MAX_VALUE_BITS;
}

static int scalar_of(int rank) {
    return 1 + rank % MAX_SCALAR;
}

uint64_t pattern_scalar(rondo_type type, int rank) {
    return encode(type, scalar_of(rank));
}

/* NCCL averages by multiplying each input by a rounded reciprocal. */
uint64_t pattern_tolerance(const struct workload *workload) {
    const bool reciprocal_is_exact = (workload->rank_count & (workload->rank_count - 1)) == 0;
    const bool is_float = type_table[workload->type].is_float;
    return workload->op == OP_AVG && is_float && !reciprocal_is_exact ? 2 : 0;
}

static struct input_range range_for_sum(int ranks, int largest_sum) {
    ranks = ranks < largest_sum ? ranks : largest_sum;
    return (struct input_range){.ranks = ranks, .choices = largest_sum / ranks + 1};
}

static struct input_range range_for(const struct workload *workload) {
    const int bits = value_bits(workload->type);
    const int largest = 1 << bits;
    switch (workload->op) {
    case OP_SUM:
    case OP_AVG:
        /* With one term, the error of an inexact average does not grow with the rank count. */
        return range_for_sum(pattern_tolerance(workload) ? 1 : workload->rank_count, largest);
    case OP_PREMUL_SUM:
        return range_for_sum(workload->rank_count, largest / MAX_SCALAR);
    case OP_PROD:
        return (struct input_range){.ranks = bits, .choices = 2};
    default:
        return (struct input_range){.ranks = workload->rank_count, .choices = largest + 1};
    }
}

static uint64_t scramble(uint64_t value) {
    for (int round = 0; round < 3; round++) {
        value = (value + 1) * UINT64_C(0x9e3779b97f4a7c15);
        value ^= value >> 32;
    }
    return value;
}

static double input_value(const struct workload *workload, struct input_range range,
                          uint64_t element, int rank) {
    const double identity = workload->op == OP_PROD ? 1 : 0;
    const uint64_t turn = (element + (uint64_t)rank) % (uint64_t)workload->rank_count;
    if (turn >= (uint64_t)range.ranks) {
        return identity;
    }
    return identity + (double)(scramble(element + (uint64_t)rank) % (uint64_t)range.choices);
}

static double combined_value(const struct workload *workload, struct input_range range,
                             uint64_t element) {
    double result = 0;
    for (int rank = 0; rank < workload->rank_count; rank++) {
        double value = input_value(workload, range, element, rank);
        if (workload->op == OP_PREMUL_SUM) {
            value *= scalar_of(rank);
        }
        if (rank == 0) {
            result = value;
        } else if (workload->op == OP_PROD) {
            result *= value;
        } else if (workload->op == OP_MAX) {
            result = fmax(result, value);
        } else if (workload->op == OP_MIN) {
            result = fmin(result, value);
        } else {
            result += value;
        }
    }
    return workload->op == OP_AVG ? result / workload->rank_count : result;
}

void pattern_tile(const struct workload *workload, uint64_t seed, struct origin origin,
                  void *tile) {
    const struct input_range range = range_for(workload);
    const size_t width = type_table[workload->type].bytes;
    for (size_t i = 0; i < TILE_COUNT; i++) {
        const uint64_t element = scramble(seed * TILE_COUNT + (origin.first + i) % TILE_COUNT) / 2;
        const double value = origin.rank == ALL_RANKS
                                 ? combined_value(workload, range, element)
                                 : input_value(workload, range, element, origin.rank);
        const uint64_t bits = encode(workload->type, value);
        memcpy((char *)tile + i * width, &bits, width);
    }
}
