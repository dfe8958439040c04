/* The bits that each instruction set's kernels give. */
#include "support/further_types.h"
#include "unit/reduce_fixture.h"

#include <math.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

_Static_assert((int)REFERENCE_TYPE_COUNT == (int)NCCL_TYPE_COUNT,
               "tests/support/reference.c knows every type of NCCL's");

/* Combines the sources in one job, and checks the result. */
static void check_from(const struct problem *problem, const struct reduce_source *sources,
                       int source_count) {
    const struct reduce_destination result = {allocate(problem->count * problem->bytes), false};
    const struct reduce_task job = job_for(problem, sources, source_count, &result);
    run(problem, &job);
    check_result(problem, result.data, problem->count);
    free(result.data);
}

static void check_problem(const struct problem *problem) {
    struct reduce_source *sources = allocate((size_t)problem->rank_count * sizeof *sources);
    list_inputs(problem, sources);
    check_from(problem, sources, problem->rank_count);
    free(sources);
}

/* ---- Order ---- */

static void source_counts(void) {
    for (int rank_count = 1; rank_count <= 17; rank_count++) {
        for_each_reduction(rank_count, LONG_COUNT, check_problem);
    }
    for_each_reduction(300, 67, check_problem);

    const struct problem thousands = make_problem(RONDO_FLOAT32, OP_AVG, 4099, 67);
    check_problem(&thousands);
    free_problem(&thousands);
}

/* Halving at distances 1, 2, 4, …: an odd one out stays an input until it meets a partial. */
static void check_halving(const struct problem *problem) {
    const int rank_count = problem->rank_count;
    const size_t stride = problem->count * type_table[problem->type].partial_bytes;
    char *partials = allocate((size_t)rank_count * stride);
    struct reduce_source *held = allocate((size_t)rank_count * sizeof *held);
    list_inputs(problem, held);
    int distance = 1;
    for (; 2 * distance < rank_count; distance *= 2) {
        for (int rank = 0; rank + distance < rank_count; rank += 2 * distance) {
            const struct reduce_source sources[] = {held[rank], held[rank + distance]};
            const struct reduce_destination partial = {partials + (size_t)rank * stride, true};
            struct reduce_task job = job_for(problem, sources, 2, &partial);
            job.destination_form = FORM_PARTIAL;
            run(problem, &job);
            held[rank] = (struct reduce_source){partial.data, FORM_PARTIAL};
        }
    }
    check_from(problem, (struct reduce_source[]){held[0], held[distance]}, 2);
    free(held);
    free(partials);
}

/* Each rank has its own scalar, and the portable kernels make the partials of the odd ranks. */
static void check_partial_from_each_rank(const struct problem *problem) {
    const int rank_count = problem->rank_count;
    reference_fill(problem->scalars, (size_t)rank_count, problem->type, 7);
    solve(problem);

    const size_t stride = problem->count * type_table[problem->type].partial_bytes;
    char *partials = allocate((size_t)rank_count * stride);
    struct reduce_source *sources = allocate((size_t)rank_count * sizeof *sources);
    for (int rank = 0; rank < rank_count; rank++) {
        const struct reduce_source input = {input_of(problem, rank), FORM_INPUT};
        const struct reduce_destination partial = {partials + (size_t)rank * stride, false};
        struct reduce_task job = job_for(problem, &input, 1, &partial);
        job.destination_form = FORM_PARTIAL;
        job.scalar = bits_at(problem->scalars, (size_t)rank, problem->bytes);
        const struct reduce_kernels *maker = rank % 2 ? reduce_kernels_for(ISA_PORTABLE) : kernels;
        maker->reduce[problem->type][problem->op](&job);
        sources[rank] = (struct reduce_source){partial.data, FORM_PARTIAL};
    }
    check_from(problem, sources, rank_count);
    free(sources);
    free(partials);
}

static void partials(void) {
    for_each_reduction(3, LONG_COUNT, check_halving);
    for_each_reduction(11, LONG_COUNT, check_halving);
    for_each_reduction(3, LONG_COUNT, check_partial_from_each_rank);
}

/* ---- Conversions ---- */

/* Every pair of 8-bit values, and every 16-bit value beside some other. */
static void check_all_values(rondo_type type, enum op op, int rank_count) {
    const struct problem problem = make_problem(type, op, rank_count, (size_t)1 << 16);
    for (size_t i = 0; i < problem.count; i++) {
        memcpy(input_of(&problem, 0) + i * problem.bytes, &i, problem.bytes);
        if (problem.bytes == 1 && rank_count == 2) {
            input_of(&problem, 1)[i] = (char)(i >> 8);
        }
    }
    solve(&problem);
    check_problem(&problem);
    free_problem(&problem);
}

static void conversions(void) {
    for (int type = 0; type < NCCL_TYPE_COUNT; type++) {
        if (type_table[type].bytes > 2) {
            continue;
        }
        check_all_values(type, OP_SUM, 1);
        for (int op = 0; op < NCCL_OP_COUNT; op++) {
            check_all_values(type, op, 2);
        }
    }
}

struct narrow_type {
    rondo_type type;
    int mantissa_bits;
    int bias;
    uint32_t largest;
    uint32_t overflow;
};

/* It carries on past the largest finite value, as rounding does. */
static double value_of(const struct narrow_type *narrow, uint32_t bits) {
    const int exponent = (int)(bits >> narrow->mantissa_bits);
    const double fraction = ldexp(bits % (1U << narrow->mantissa_bits), -narrow->mantissa_bits);
    return exponent ? ldexp(1 + fraction, exponent - narrow->bias)
                    : ldexp(fraction, 1 - narrow->bias);
}

/* Partials at, just below and just above the midpoint of every two neighbours, of both signs. */
static void check_rounding(const struct narrow_type *narrow) {
    const size_t count = 6 * ((size_t)narrow->largest + 1);
    const struct problem problem = make_problem(narrow->type, OP_SUM, 1, count);
    float *partials = allocate(count * sizeof *partials);
    for (size_t i = 0; i < count; i++) {
        const uint32_t below = (uint32_t)(i / 6);
        const uint32_t above = below < narrow->largest ? below + 1 : narrow->overflow;
        const float tie = (float)((value_of(narrow, below) + value_of(narrow, below + 1)) / 2);
        const float values[] = {nextafterf(tie, 0), tie, nextafterf(tie, INFINITY)};
        const uint32_t rounded[] = {below, below % 2 ? above : below, above};
        const uint32_t is_negative = i % 2;
        partials[i] = is_negative ? -values[i % 3] : values[i % 3];
        const uint32_t answer = rounded[i % 3] | is_negative << (8 * problem.bytes - 1);
        memcpy(problem.expected + i * problem.bytes, &answer, problem.bytes);
    }
    check_from(&problem, &(struct reduce_source){partials, FORM_PARTIAL}, 1);
    free(partials);
    free_problem(&problem);
}

static void rounding(void) {
    static const struct narrow_type narrow_types[] = {
        {RONDO_FLOAT16, 10, 15, 0x7bff, 0x7c00},
        {RONDO_BFLOAT16, 7, 127, 0x7f7f, 0x7f80},
        {RONDO_FLOAT8_E4M3, 3, 7, 0x7e, 0x7e},
        {RONDO_FLOAT8_E5M2, 2, 15, 0x7b, 0x7b},
    };
    for (size_t i = 0; i < LENGTH(narrow_types); i++) {
        check_rounding(&narrow_types[i]);
    }
}

/* ---- Answers worked out from the contract, which check the reference too ---- */

struct answer {
    rondo_type type;
    enum op op;
    int rank_count;
    uint64_t result;
    uint64_t inputs[9];
    uint64_t scalar;
};

static void check_answer(const struct answer *answer) {
    const struct problem problem =
        make_problem(answer->type, answer->op, answer->rank_count, LONG_COUNT);
    const size_t bytes = problem.bytes;
    for (int rank = 0; rank < problem.rank_count; rank++) {
        memcpy(problem.scalars + (size_t)rank * bytes, &answer->scalar, bytes);
        for (size_t i = 0; i < problem.count; i++) {
            memcpy(input_of(&problem, rank) + i * bytes, &answer->inputs[rank], bytes);
        }
    }
    solve(&problem);
    const uint64_t reference = bits_at(problem.expected, 0, bytes);
    CHECK_THAT(reference == answer->result, "the reference's %s %s is %#llx, not %#llx",
               type_table[answer->type].name, op_names[answer->op], (unsigned long long)reference,
               (unsigned long long)answer->result);
    check_problem(&problem);
    free_problem(&problem);
}

static const struct answer answers[] = {
    /* ((2^24 + 1) + (1 + 1)) + 2 = 2^24 + 4. From the left it is 2^24 + 2. */
    {RONDO_FLOAT32, OP_SUM, 5, 0x4b800002,
     .inputs = {0x4b800000, 0x3f800000, 0x3f800000, 0x3f800000, 0x40000000}},
    /* (1 + 1) + 2^24 = 2^24 + 2. From the right it is 2^24. */
    {RONDO_FLOAT32, OP_SUM, 3, 0x4b800001, .inputs = {0x3f800000, 0x3f800000, 0x4b800000}},
    /* Subnormals are kept, and so is the sign of zero. */
    {RONDO_FLOAT32, OP_SUM, 2, 3, .inputs = {1, 2}},
    {RONDO_BFLOAT16, OP_SUM, 2, 3, .inputs = {1, 2}},
    {RONDO_FLOAT16, OP_SUM, 3, 0x8000, .inputs = {0x8000, 0x8000, 0x8000}},
    /* 5 / 3 rounds down, where 5 * (1 / 3) would round up. */
    {RONDO_FLOAT32, OP_AVG, 3, 0x3fd55555, .inputs = {0x40a00000, 0, 0}},
    /* 65504 twice overflows, but not before the division. */
    {RONDO_FLOAT16, OP_SUM, 2, 0x7c00, .inputs = {0x7bff, 0x7bff}},
    {RONDO_FLOAT16, OP_AVG, 2, 0x7bff, .inputs = {0x7bff, 0x7bff}},
    /* x * x - x * x for x = 1 + 2^-12 is 0, unless a multiplication is fused with the sum. */
    {RONDO_FLOAT32, OP_PREMUL_SUM, 2, 0, {0x3f800800, 0xbf800800}, .scalar = 0x3f800800},
    /* Half the least subnormal, twice: the products are not rounded to float16. */
    {RONDO_FLOAT16, OP_PREMUL_SUM, 2, 1, {1, 1}, .scalar = 0x3800},
    /* 448 + 448 saturates, as does a lone infinity. */
    {RONDO_FLOAT8_E4M3, OP_SUM, 2, 0x7e, .inputs = {0x7e, 0x7e}},
    {RONDO_FLOAT8_E5M2, OP_MAX, 1, 0xfb, .inputs = {0xfc}},
    /* A number beats a signalling NaN, and -0 is less than +0. */
    {RONDO_FLOAT32, OP_MAX, 3, 0xff800000, .inputs = {0x7f800001, 0xff800000, 0xff800001}},
    {RONDO_FLOAT16, OP_MIN, 3, 0x3c00, .inputs = {0x7c01, 0x3c00, 0xfc01}},
    {RONDO_FLOAT64, OP_MIN, 3, 0x8000000000000000, .inputs = {0, 0x8000000000000000, 0}},
    {RONDO_BFLOAT16, OP_MAX, 3, 0, .inputs = {0x8000, 0, 0x8000}},
    /* 100 + 101 wraps to -55, and half of that is -27. Unsigned, 200 + 101 wraps to 45. */
    {RONDO_INT8, OP_AVG, 2, 256 - 27, .inputs = {100, 101}},
    {RONDO_UINT8, OP_AVG, 2, 22, .inputs = {200, 101}},
    {RONDO_UINT64, OP_AVG, 3, 0x5555555555555555, .inputs = {UINT64_MAX, 0, 0}},
    {RONDO_INT32, OP_PROD, 2, 0x10000, .inputs = {0x10001, 0x10000}},
    {RONDO_INT64, OP_MAX, 2, 1, .inputs = {UINT64_MAX, 1}},
    {RONDO_UINT32, OP_MAX, 2, UINT32_MAX, .inputs = {UINT32_MAX, 1}},
};

static void known_answers(void) {
    for (size_t i = 0; i < LENGTH(answers); i++) {
        check_answer(&answers[i]);
    }
    /* 256 and eight ones make 264. Rounding to bfloat16 on the way would lose some of the ones. */
    for (int place = 0; place < 9; place++) {
        struct answer answer = {RONDO_BFLOAT16, OP_SUM, 9, .result = 0x4384};
        for (int rank = 0; rank < 9; rank++) {
            answer.inputs[rank] = rank == place ? 0x4380 : 0x3f80;
        }
        check_answer(&answer);
    }
}

/* ---- Floating-point modes ---- */

#if defined(__x86_64__)
/* Rounding down, up and to zero; flushing results; flushing operands; every trap. */
static const uint64_t hostile_modes[] = {0x3f80, 0x5f80, 0x7f80, 0x9f80, 0x1fc0, 0};

static uint64_t swap_mode(uint64_t mode) {
    const uint64_t previous = _mm_getcsr() & ~0x3fU;
    _mm_setcsr((unsigned)mode);
    return previous;
}
#else
/* Rounding up, down and to zero; flushing; the alternative float16 format. */
static const uint64_t hostile_modes[] = {1 << 22, 2 << 22, 3 << 22, 1 << 24, 1 << 26};

static uint64_t swap_mode(uint64_t mode) {
    uint64_t previous;
    __asm__ volatile("mrs %0, fpcr\n\tmsr fpcr, %1" : "=&r"(previous) : "r"(mode) : "memory");
    return previous;
}
#endif

/* Only the kernel computes with floats here, since the reference has already run. */
static void check_in_hostile_modes(const struct problem *problem) {
    for (size_t i = 0; i < LENGTH(hostile_modes); i++) {
        const uint64_t usual = swap_mode(hostile_modes[i]);
        check_problem(problem);
        CHECK_EQUAL(swap_mode(usual), hostile_modes[i]);
    }
}

static void modes(void) {
    for_each_reduction(2, LONG_COUNT, check_in_hostile_modes);
    for_each_reduction(3, 7, check_in_hostile_modes);
}

/* The output is streamed, and has no more alignment than it needs. */
static void solve_further_problem(const struct further_problem *problem, void *context) {
    (void)context;
    const struct lowered_op lowered = lower_op(problem->type, op_built_in(problem->op));
    const size_t bytes = problem->count * type_table[problem->type].bytes;
    char *memory = allocate(bytes + CACHE_LINE);
    const struct reduce_destination output = {memory + further_alignment(problem->type), true};
    struct reduce_source sources[FURTHER_MOST_RANKS];
    for (int rank = 0; rank < problem->size; rank++) {
        sources[rank] = (struct reduce_source){problem->inputs[rank], FORM_INPUT};
    }
    const struct reduce_task job = {.sources = sources,
                                    .destinations = &output,
                                    .source_count = problem->size,
                                    .destination_count = 1,
                                    .destination_form = FORM_RESULT,
                                    .count = bytes / type_table[lowered.type].bytes,
                                    .rank_count = problem->size};
    kernels->reduce[lowered.type][lowered.op](&job);
    reduce_fence();
    check_further_result(problem, "the kernel", output.data);
    free(memory);
}

static void further_types(void) {
    for (int size = 1; size <= FURTHER_MOST_RANKS; size++) {
        for_each_further_problem(size, LONG_COUNT, solve_further_problem, NULL);
    }
}

#define FOR_EACH_CHECK(X, name, isa)                                                               \
    X(name, isa, source_counts)                                                                    \
    X(name, isa, partials)                                                                         \
    X(name, isa, conversions)                                                                      \
    X(name, isa, rounding)                                                                         \
    X(name, isa, known_answers)                                                                    \
    X(name, isa, further_types)                                                                    \
    X(name, isa, modes)

MAIN_FOR_EACH_ISA
