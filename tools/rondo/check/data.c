#include "rondo/check/data.h"

#include "reduce/reduce.h"
#include "rondo/arguments.h"
#include "util/util.h"

#include <math.h>
#include <string.h>

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "an element is a word's low bytes");

enum {
    SUBNORMAL_EVERY = 16,
    EXPONENTS = 8
};

static uint64_t random_bits(uint64_t seed, int rank, size_t index) {
    const uint64_t words[] = {seed, (uint64_t)rank, index, 0};
    uint64_t bits = 0;
    for (size_t i = 0; i < COUNT_OF(words); i++) {
        bits = (bits + words[i] + 1) * UINT64_C(0x9e3779b97f4a7c15);
        bits ^= bits >> 32;
    }
    return bits;
}

static void combine(rondo_type type, enum op op, struct reduce_task task, void *output) {
    const struct reduce_destination destination = {.data = output};
    task.destinations = &destination;
    task.destination_count = 1;
    reduce_portable.reduce[type][op](&task);
}

static uint64_t encode_float(rondo_type type, double value) {
    const float narrow = (float)value;
    const void *partial = type == RONDO_FLOAT64 ? (const void *)&value : &narrow;
    const struct reduce_source source = {partial, FORM_PARTIAL};
    const struct reduce_task task = {
        .sources = &source, .source_count = 1, .destination_form = FORM_RESULT, .count = 1};
    uint64_t bits = 0;
    combine(type, OP_SUM, task, &bits);
    return bits;
}

/* Factors stay near 1. Otherwise a product could meet 0 and infinity, and give a NaN. */
static uint64_t random_float(const struct pattern *pattern, uint64_t bits, size_t index) {
    const size_t width = type_table[pattern->type].bytes;
    if (index % SUBNORMAL_EVERY == 0) {
        const uint64_t sign = UINT64_C(1) << (8 * width - 1);
        const uint64_t low_bits = (UINT64_C(1) << (4 * width - 2)) - 1;
        return bits & (sign | low_bits);
    }
    const double fraction = (double)bits / (double)UINT64_MAX;
    const int exponent = (int)(bits / 2 % EXPONENTS) - EXPONENTS / 2;
    const double size =
        pattern->op == OP_PROD ? 0.75 + fraction / 2 : ldexp(1 + fraction, exponent);
    return encode_float(pattern->type, bits % 2 ? -size : size);
}

void pattern_input(const struct pattern *pattern, int rank, void *elements) {
    const struct type_info *type = &type_table[pattern->type];
    for (size_t i = 0; i < PATTERN_COUNT; i++) {
        uint64_t bits = random_bits(pattern->seed, rank, i);
        if (type->is_float) {
            bits = random_float(pattern, bits, i);
        } else if (pattern->op == OP_PROD) {
            bits |= 1; /* many even factors would wrap to 0 */
        }
        memcpy((char *)elements + i * type->bytes, &bits, type->bytes);
    }
}

uint64_t pattern_factor(rondo_type type, int rank) {
    const int whole = 3 + rank % 5;
    return type_table[type].is_float ? encode_float(type, whole / 10.0) : (uint64_t)whole;
}

/* Each input first becomes a partial result, since each has a factor of its own. */
void pattern_result(const struct pattern *pattern, int rank_count, void *elements) {
    char *partials = allocate_or_die((size_t)rank_count, MOST_PATTERN_BYTES);
    struct reduce_source *sources = allocate_or_die((size_t)rank_count, sizeof *sources);
    for (int rank = 0; rank < rank_count; rank++) {
        uint64_t input[PATTERN_COUNT];
        pattern_input(pattern, rank, input);
        char *partial = partials + (size_t)rank * MOST_PATTERN_BYTES;
        const struct reduce_source source = {input, FORM_INPUT};
        const struct reduce_task widen = {.sources = &source,
                                          .source_count = 1,
                                          .destination_form = FORM_PARTIAL,
                                          .count = PATTERN_COUNT,
                                          .scalar = pattern_factor(pattern->type, rank)};
        combine(pattern->type, pattern->op, widen, partial);
        sources[rank] = (struct reduce_source){partial, FORM_PARTIAL};
    }
    const struct reduce_task finish = {.sources = sources,
                                       .source_count = rank_count,
                                       .destination_form = FORM_RESULT,
                                       .count = PATTERN_COUNT,
                                       .rank_count = rank_count};
    combine(pattern->type, pattern->op, finish, elements);
    free(sources);
    free(partials);
}
