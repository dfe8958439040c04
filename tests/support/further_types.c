#include "support/further_types.h"

#include "support/reference.h"

#include <stdlib.h>
#include <string.h>

struct pairing {
    rondo_type type;
    rondo_op op;
};

static const struct pairing pairings[] = {
    {RONDO_INT16, RONDO_SUM},      {RONDO_INT16, RONDO_PROD},     {RONDO_INT16, RONDO_MAX},
    {RONDO_INT16, RONDO_MIN},      {RONDO_INT16, RONDO_AVG},      {RONDO_UINT16, RONDO_SUM},
    {RONDO_UINT16, RONDO_PROD},    {RONDO_UINT16, RONDO_MAX},     {RONDO_UINT16, RONDO_MIN},
    {RONDO_UINT16, RONDO_AVG},     {RONDO_BOOL, RONDO_SUM},       {RONDO_BOOL, RONDO_PROD},
    {RONDO_BOOL, RONDO_MAX},       {RONDO_BOOL, RONDO_MIN},       {RONDO_BOOL, RONDO_AND},
    {RONDO_BOOL, RONDO_OR},        {RONDO_BOOL, RONDO_XOR},       {RONDO_INT8, RONDO_AND},
    {RONDO_UINT16, RONDO_OR},      {RONDO_INT32, RONDO_XOR},      {RONDO_UINT64, RONDO_AND},
    {RONDO_INT64, RONDO_OR},       {RONDO_COMPLEX64, RONDO_SUM},  {RONDO_COMPLEX64, RONDO_PROD},
    {RONDO_COMPLEX64, RONDO_AVG},  {RONDO_COMPLEX128, RONDO_SUM}, {RONDO_COMPLEX128, RONDO_PROD},
    {RONDO_COMPLEX128, RONDO_AVG},
};

static bool is_complex(rondo_type type) {
    return type == RONDO_COMPLEX64 || type == RONDO_COMPLEX128;
}

static size_t bytes_of(rondo_type type) {
    static const size_t sizes[] = {2, 2, 1, 8, 16};
    return type >= RONDO_INT16 ? sizes[type - RONDO_INT16] : reference_type_bytes(type);
}

/* What the reference fills and compares the type as. */
static rondo_type part_of(rondo_type type) {
    if (is_complex(type)) {
        return type == RONDO_COMPLEX64 ? RONDO_FLOAT32 : RONDO_FLOAT64;
    }
    return RONDO_UINT8;
}

static size_t parts_in(rondo_type type, size_t count) {
    return count * bytes_of(type) / reference_type_bytes(part_of(type));
}

static char *make_input(rondo_type type, size_t count, int rank) {
    char *input = malloc(count * bytes_of(type));
    CHECK(input);
    reference_fill(input, parts_in(type, count), part_of(type), (uint64_t)rank);
    for (size_t i = 0; type == RONDO_BOOL && i < count; i++) {
        input[i] = (char)(input[i] >> 3 & 1);
    }
    return input;
}

/* ---- The reference ---- */

static uint64_t read_integer(rondo_type type, const char *data, size_t index) {
    uint64_t bits = 0;
    memcpy(&bits, data + index * bytes_of(type), bytes_of(type));
    return type == RONDO_INT16 ? (uint64_t)(int16_t)bits : bits;
}

static uint64_t combine_integers(struct pairing pairing, uint64_t a, uint64_t b) {
    switch (pairing.op) {
    case RONDO_PROD:
        return a * b;
    case RONDO_MAX:
        return (int64_t)a < (int64_t)b ? b : a;
    case RONDO_MIN:
        return (int64_t)a < (int64_t)b ? a : b;
    case RONDO_AND:
        return a & b;
    case RONDO_OR:
        return a | b;
    case RONDO_XOR:
        return a ^ b;
    default:
        return pairing.type == RONDO_BOOL ? a || b : a + b;
    }
}

static void reduce_integers(char *output, char *const *inputs, int size, size_t index,
                            struct pairing pairing) {
    uint64_t total = read_integer(pairing.type, inputs[0], index);
    for (int rank = 1; rank < size; rank++) {
        total = combine_integers(pairing, total, read_integer(pairing.type, inputs[rank], index));
    }
    if (pairing.op == RONDO_AVG) {
        total = (uint64_t)((pairing.type == RONDO_INT16 ? (int16_t)total : (uint16_t)total) / size);
    }
    memcpy(output + index * bytes_of(pairing.type), &total, bytes_of(pairing.type));
}

/* Each product is stored, so that no compiler fuses it with the sum. */
#define DEFINE_PRODUCT(part)                                                                       \
    static void multiply_##part(void *product, char *const *inputs, int size, size_t index) {      \
        part left[2];                                                                              \
        part right[2];                                                                             \
        if (size == 1) {                                                                           \
            memcpy(product, inputs[0] + index * sizeof left, sizeof left);                         \
            return;                                                                                \
        }                                                                                          \
        const int split = 1 << (31 - __builtin_clz((unsigned)size - 1));                           \
        multiply_##part(left, inputs, split, index);                                               \
        multiply_##part(right, inputs + split, size - split, index);                               \
        const volatile part terms[] = {left[0] * right[0], left[1] * right[1], left[0] * right[1], \
                                       left[1] * right[0]};                                        \
        const part result[] = {terms[0] - terms[1], terms[2] + terms[3]};                          \
        memcpy(product, result, sizeof result);                                                    \
    }

DEFINE_PRODUCT(float)
DEFINE_PRODUCT(double)

static void reduce(char *output, char *const *inputs, int size, size_t count,
                   struct pairing pairing) {
    const rondo_type type = pairing.type;
    if (is_complex(type) && pairing.op != RONDO_PROD) {
        reference_reduce(output, (const void *const *)inputs, size, 2 * count, part_of(type),
                         pairing.op, NULL);
        return;
    }
    for (size_t i = 0; i < count; i++) {
        if (type == RONDO_COMPLEX64) {
            multiply_float(output + i * bytes_of(type), inputs, size, i);
        } else if (type == RONDO_COMPLEX128) {
            multiply_double(output + i * bytes_of(type), inputs, size, i);
        } else {
            reduce_integers(output, inputs, size, i, pairing);
        }
    }
}

/* ---- Trials ---- */

static struct further_problem make_problem(struct pairing pairing, int size, size_t count) {
    struct further_problem problem = {.type = pairing.type,
                                      .op = pairing.op,
                                      .size = size,
                                      .count = count,
                                      .expected = malloc(count * bytes_of(pairing.type))};
    CHECK(problem.expected && size >= 1 && size <= FURTHER_MOST_RANKS);
    for (int rank = 0; rank < size; rank++) {
        problem.inputs[rank] = make_input(pairing.type, count, rank);
    }
    reduce(problem.expected, problem.inputs, size, count, pairing);
    return problem;
}

void for_each_further_problem(int size, size_t count, further_solver *solve, void *context) {
    for (size_t i = 0; i < LENGTH(pairings); i++) {
        const struct further_problem problem = make_problem(pairings[i], size, count);
        solve(&problem, context);
        for (int rank = 0; rank < size; rank++) {
            free(problem.inputs[rank]);
        }
        free(problem.expected);
    }
}

void check_further_result(const struct further_problem *problem, const char *name,
                          const char *result) {
    const size_t parts = parts_in(problem->type, problem->count);
    const size_t first =
        reference_first_difference(result, problem->expected, parts, part_of(problem->type));
    CHECK_THAT(first == parts, "%s of type %d with op %d is wrong at part %zu of %zu", name,
               (int)problem->type, problem->op, first, parts);
}

size_t further_alignment(rondo_type type) {
    return bytes_of(type) / (is_complex(type) ? 2 : 1);
}

static void check_output(const struct rank *rank, const struct further_problem *problem,
                         const char *name, const char *output) {
    const size_t bytes = problem->count * bytes_of(problem->type);
    CHECK(bytes > 0);
    char *result = malloc(bytes);
    CHECK(result);
    workspace_copy(&rank->workspace, result, output, bytes);
    check_further_result(problem, name, result);
    free(result);
}

static void solve_with_collectives(const struct further_problem *problem, void *context) {
    struct rank *rank = context;
    const rondo_type type = problem->type;
    const size_t count = problem->count;
    const size_t block_count = count / (size_t)rank->size;
    const size_t bytes = count * bytes_of(type);
    const size_t offset = rank->rank % 2 * further_alignment(type);
    rank->workspace.used = 0;
    char *input = workspace_take(&rank->workspace, bytes);
    char *block = workspace_take(&rank->workspace, bytes + offset) + offset;
    char *gathered = workspace_take(&rank->workspace, bytes);
    workspace_copy(&rank->workspace, input, problem->inputs[rank->rank], bytes);
    CHECK_OK(rondo_reduce_scatter(rank->comm, input, block, block_count, type, problem->op,
                                  rank->stream));
    CHECK_OK(rondo_all_gather(rank->comm, block, gathered, block_count, type, rank->stream));
    CHECK_OK(rondo_all_reduce(rank->comm, input, input, count, type, problem->op, rank->stream));
    rank_synchronize(rank);
    check_output(rank, problem, "reduce_scatter and all_gather", gathered);
    check_output(rank, problem, "all_reduce", input);
}

void try_further_types(struct rank *rank, size_t count) {
    for_each_further_problem(rank->size, count * (size_t)rank->size, solve_with_collectives, rank);
}
