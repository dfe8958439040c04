/* What the tests of the kernels share. Each defines FOR_EACH_CHECK, then uses MAIN_FOR_EACH_ISA. */
#pragma once

#include "reduce/reduce.h"
#include "support/harness.h"
#include "support/reference.h"
#include "util/util.h"

#include <stdlib.h>
#include <string.h>

enum {
    LONG_COUNT = 256 + 128 + 127 /* whole blocks of any type, then pieces of every size */
};

/* Each case is a process of its own, and sets this first. */
static const struct reduce_kernels *kernels;

static inline void *allocate(size_t bytes) {
    void *data = aligned_alloc(CACHE_LINE, round_up(bytes + 1, CACHE_LINE));
    CHECK(data);
    return data;
}

/* ---- A reduction and what should come of it ---- */

struct problem {
    rondo_type type;
    enum op op;
    int rank_count;
    size_t count;
    size_t bytes; /* of an element */
    char *inputs; /* each rank's in turn */
    char *scalars;
    char *expected;
};

static inline char *input_of(const struct problem *problem, int rank) {
    return problem->inputs + (size_t)rank * problem->count * problem->bytes;
}

static inline void solve(const struct problem *problem) {
    const void **inputs = allocate((size_t)problem->rank_count * sizeof *inputs);
    for (int rank = 0; rank < problem->rank_count; rank++) {
        inputs[rank] = input_of(problem, rank);
    }
    reference_reduce(problem->expected, inputs, problem->rank_count, problem->count, problem->type,
                     (int)problem->op, problem->scalars);
    free(inputs);
}

/* All ranks have the same scalar, since a job has only one. */
static inline struct problem make_problem(rondo_type type, enum op op, int rank_count,
                                          size_t count) {
    const size_t bytes = reference_type_bytes(type);
    const struct problem problem = {
        .type = type,
        .op = op,
        .rank_count = rank_count,
        .count = count,
        .bytes = bytes,
        .inputs = allocate((size_t)rank_count * count * bytes),
        .scalars = allocate((size_t)rank_count * bytes),
        .expected = allocate(count * bytes),
    };
    for (int rank = 0; rank < rank_count; rank++) {
        reference_fill(input_of(&problem, rank), count, type, count + (size_t)rank);
        reference_fill(problem.scalars + (size_t)rank * bytes, 1, type, (uint64_t)rank_count);
    }
    solve(&problem);
    return problem;
}

static inline void free_problem(const struct problem *problem) {
    free(problem->inputs);
    free(problem->scalars);
    free(problem->expected);
}

static inline uint64_t bits_at(const void *data, size_t index, size_t bytes) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * bytes, bytes);
    return bits;
}

/* The one NaN that may be written. The reference's is all ones but for the sign. */
static const uint64_t canonical_nans[TYPE_COUNT] = {
    [RONDO_FLOAT16] = 0x7e00,  [RONDO_FLOAT32] = 0x7fc00000, [RONDO_FLOAT64] = 0x7ff8000000000000,
    [RONDO_BFLOAT16] = 0x7fc0, [RONDO_FLOAT8_E4M3] = 0x7f,   [RONDO_FLOAT8_E5M2] = 0x7e,
};

static inline void check_result(const struct problem *problem, const void *result, size_t count) {
    const uint64_t reference_nan = UINT64_MAX >> (65 - 8 * problem->bytes);
    for (size_t i = 0; i < count; i++) {
        const uint64_t actual = bits_at(result, i, problem->bytes);
        uint64_t expected = bits_at(problem->expected, i, problem->bytes);
        if (type_table[problem->type].is_float && expected == reference_nan) {
            expected = canonical_nans[problem->type];
        }
        CHECK_THAT(actual == expected, "%s %s of %d ranks: element %zu of %zu is %#llx, not %#llx",
                   type_table[problem->type].name, op_names[problem->op], problem->rank_count, i,
                   count, (unsigned long long)actual, (unsigned long long)expected);
    }
}

static inline void list_inputs(const struct problem *problem, struct reduce_source *sources) {
    for (int rank = 0; rank < problem->rank_count; rank++) {
        sources[rank] = (struct reduce_source){input_of(problem, rank), FORM_INPUT};
    }
}

static inline struct reduce_task job_for(const struct problem *problem,
                                         const struct reduce_source *sources, int source_count,
                                         const struct reduce_destination *destination) {
    uint64_t scalar = UINT64_MAX; /* the bits above the element must be ignored */
    memcpy(&scalar, problem->scalars, problem->bytes);
    return (struct reduce_task){
        .sources = sources,
        .destinations = destination,
        .source_count = source_count,
        .destination_count = 1,
        .destination_form = FORM_RESULT,
        .count = problem->count,
        .rank_count = problem->rank_count,
        .scalar = scalar,
    };
}

static inline void run(const struct problem *problem, const struct reduce_task *job) {
    kernels->reduce[problem->type][problem->op](job);
    reduce_fence();
}

static inline void for_each_reduction(int rank_count, size_t count,
                                      void (*check)(const struct problem *)) {
    for (int type = 0; type < NCCL_TYPE_COUNT; type++) {
        for (int op = 0; op < NCCL_OP_COUNT; op++) {
            const struct problem problem = make_problem(type, op, rank_count, count);
            check(&problem);
            free_problem(&problem);
        }
    }
}

/* ---- A case for each check and instruction set ---- */

#if defined(__x86_64__)
#define FOR_EACH_CASE(X)                                                                           \
    FOR_EACH_CHECK(X, portable, ISA_PORTABLE)                                                      \
    FOR_EACH_CHECK(X, avx2, ISA_AVX2)                                                              \
    FOR_EACH_CHECK(X, avx512, ISA_AVX512)
#else
#define FOR_EACH_CASE(X)                                                                           \
    FOR_EACH_CHECK(X, portable, ISA_PORTABLE)                                                      \
    FOR_EACH_CHECK(X, neon, ISA_NEON)
#endif

static inline void use_kernels(enum isa isa, const char *name) {
    kernels = reduce_kernels_for(isa);
    if (!kernels) {
        test_skip("this CPU lacks the instruction set");
    }
    CHECK(strcmp(kernels->name, name) == 0);
}

#define DEFINE_CASE(name, isa, check)                                                              \
    static void name##_##check(void) {                                                             \
        use_kernels(isa, #name);                                                                   \
        check();                                                                                   \
    }

#define LIST_CASE(name, isa, check) CASE(name##_##check),

#define MAIN_FOR_EACH_ISA                                                                          \
    FOR_EACH_CASE(DEFINE_CASE)                                                                     \
    int main(int argc, char **argv) {                                                              \
        static const struct test_case cases[] = {FOR_EACH_CASE(LIST_CASE)};                        \
        return RUN_CASES(cases, argc, argv);                                                       \
    }
