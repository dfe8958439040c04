/* Each instruction set's kernels against the scalar reference. */
#include "base/util.h"
#include "reduce/reduce.h"
#include "support/harness.h"
#include "support/reference.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

enum {
    MAX_DESTINATIONS = 3,
    GUARD_BYTES = 320, /* more than any kernel writes at once */
    GUARD = 0xa5,
    LONG_COUNT = 256 + 128 + 127 /* whole blocks of any type, then pieces of every size */
};

/* Each case is a process of its own, and sets this first. */
static const struct reduce_kernels *kernels;

static void *allocate(size_t bytes) {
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

static char *input_of(const struct problem *problem, int rank) {
    return problem->inputs + (size_t)rank * problem->count * problem->bytes;
}

static void solve(const struct problem *problem) {
    const void **inputs = allocate((size_t)problem->rank_count * sizeof *inputs);
    for (int rank = 0; rank < problem->rank_count; rank++) {
        inputs[rank] = input_of(problem, rank);
    }
    reference_reduce(problem->expected, inputs, problem->rank_count, problem->count, problem->type,
                     (int)problem->op, problem->scalars);
    free(inputs);
}

/* All ranks have the same scalar, since a job has only one. */
static struct problem make_problem(rondo_type type, enum op op, int rank_count, size_t count) {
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

static void free_problem(const struct problem *problem) {
    free(problem->inputs);
    free(problem->scalars);
    free(problem->expected);
}

static uint64_t bits_at(const void *data, size_t index, size_t bytes) {
    uint64_t bits = 0;
    memcpy(&bits, (const char *)data + index * bytes, bytes);
    return bits;
}

/* The one NaN that may be written. The reference's is all ones but for the sign. */
static const uint64_t canonical_nans[TYPE_COUNT] = {
    [RONDO_FLOAT16] = 0x7e00,  [RONDO_FLOAT32] = 0x7fc00000, [RONDO_FLOAT64] = 0x7ff8000000000000,
    [RONDO_BFLOAT16] = 0x7fc0, [RONDO_FLOAT8_E4M3] = 0x7f,   [RONDO_FLOAT8_E5M2] = 0x7e,
};

static void check_result(const struct problem *problem, const void *result, size_t count) {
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

static struct reduce_job job_for(const struct problem *problem, const struct reduce_source *sources,
                                 int source_count, const struct reduce_destination *destination) {
    uint64_t scalar = UINT64_MAX; /* the bits above the element must be ignored */
    memcpy(&scalar, problem->scalars, problem->bytes);
    return (struct reduce_job){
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

static void run(const struct problem *problem, const struct reduce_job *job) {
    kernels->reduce[problem->type][problem->op](job);
    reduce_fence();
}

/* Reduces all ranks in one job. */
static void check_problem(const struct problem *problem) {
    struct reduce_source *sources = allocate((size_t)problem->rank_count * sizeof *sources);
    for (int rank = 0; rank < problem->rank_count; rank++) {
        sources[rank] = (struct reduce_source){input_of(problem, rank), FORM_INPUT};
    }
    const struct reduce_destination result = {allocate(problem->count * problem->bytes), false};
    const struct reduce_job job = job_for(problem, sources, problem->rank_count, &result);
    run(problem, &job);
    check_result(problem, result.data, problem->count);
    free(result.data);
    free(sources);
}

static void for_each_reduction(int rank_count, size_t count,
                               void (*check)(const struct problem *)) {
    for (int type = 0; type < TYPE_COUNT; type++) {
        for (int op = 0; op < OP_COPY; op++) {
            const struct problem problem = make_problem(type, op, rank_count, count);
            check(&problem);
            free_problem(&problem);
        }
    }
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
    for (int rank = 0; rank < rank_count; rank++) {
        held[rank] = (struct reduce_source){input_of(problem, rank), FORM_INPUT};
    }
    const struct reduce_destination result = {allocate(problem->count * problem->bytes), false};
    for (int distance = 1; distance < rank_count; distance *= 2) {
        for (int rank = 0; rank + distance < rank_count; rank += 2 * distance) {
            const struct reduce_source sources[] = {held[rank], held[rank + distance]};
            const struct reduce_destination partial = {partials + (size_t)rank * stride, true};
            const bool is_last = 2 * distance >= rank_count;
            struct reduce_job job = job_for(problem, sources, 2, is_last ? &result : &partial);
            job.destination_form = is_last ? FORM_RESULT : FORM_PARTIAL;
            run(problem, &job);
            held[rank] = (struct reduce_source){partial.data, FORM_PARTIAL};
        }
    }
    check_result(problem, result.data, problem->count);
    free(result.data);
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
        struct reduce_job job = job_for(problem, &input, 1, &partial);
        job.destination_form = FORM_PARTIAL;
        job.scalar = bits_at(problem->scalars, (size_t)rank, problem->bytes);
        const struct reduce_kernels *maker = rank % 2 ? reduce_kernels_for(ISA_PORTABLE) : kernels;
        maker->reduce[problem->type][problem->op](&job);
        sources[rank] = (struct reduce_source){partial.data, FORM_PARTIAL};
    }
    const struct reduce_destination result = {allocate(problem->count * problem->bytes), false};
    const struct reduce_job job = job_for(problem, sources, rank_count, &result);
    run(problem, &job);
    check_result(problem, result.data, problem->count);
    free(result.data);
    free(sources);
    free(partials);
}

static void partials(void) {
    for_each_reduction(3, LONG_COUNT, check_halving);
    for_each_reduction(11, LONG_COUNT, check_halving);
    for_each_reduction(3, LONG_COUNT, check_partial_from_each_rank);
}

/* ---- Edges of buffers ---- */

struct guarded {
    char *allocation;
    char *data;
    size_t bytes;
};

/* The data starts `offset` bytes into a cache line. */
static struct guarded make_guarded(size_t bytes, size_t offset) {
    const size_t before = GUARD_BYTES + offset % CACHE_LINE;
    char *allocation = allocate(before + bytes + GUARD_BYTES);
    memset(allocation, GUARD, before + bytes + GUARD_BYTES);
    return (struct guarded){allocation, allocation + before, bytes};
}

static void check_and_free_guarded(struct guarded buffer) {
    unsigned char guard[GUARD_BYTES];
    memset(guard, GUARD, sizeof guard);
    CHECK(memcmp(buffer.data - GUARD_BYTES, guard, GUARD_BYTES) == 0);
    CHECK(memcmp(buffer.data + buffer.bytes, guard, GUARD_BYTES) == 0);
    free(buffer.allocation);
}

/* A copy of the data that ends where an unreadable page starts. It lasts until the next call. */
static const void *before_unreadable_page(const void *data, size_t bytes) {
    const size_t room = 64 * KIB; /* a multiple of any page size */
    static char *pages;
    if (!pages) {
        pages = mmap(NULL, 2 * room, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        CHECK(pages != MAP_FAILED);
        CHECK(mprotect(pages, room, PROT_READ | PROT_WRITE) == 0);
    }
    return memcpy(pages + room - bytes, data, bytes);
}

/* `shape` picks the number of destinations, their alignments, and which of them are streaming. */
static int make_destinations(size_t shape, size_t bytes, size_t element_bytes,
                             struct guarded *buffers, struct reduce_destination *destinations) {
    const int destination_count = 1 + (int)(shape % MAX_DESTINATIONS);
    const size_t stagger = shape % 5 < 2 ? 0 : 3;
    for (int i = 0; i < destination_count; i++) {
        buffers[i] = make_guarded(bytes, (shape / 7 + stagger * (size_t)i) * element_bytes);
        destinations[i] = (struct reduce_destination){buffers[i].data, (shape >> i) & 1};
    }
    return destination_count;
}

/* The first destination is also the first source. */
static void check_result_edges(const struct problem *problem, size_t count, size_t shape) {
    const size_t bytes = count * problem->bytes;
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, problem->bytes, buffers, destinations);
    const struct reduce_source sources[] = {
        {memcpy(buffers[0].data, input_of(problem, 0), bytes), FORM_INPUT},
        {before_unreadable_page(input_of(problem, 1), bytes), FORM_INPUT},
    };
    struct reduce_job job = job_for(problem, sources, 2, destinations);
    job.destination_count = made;
    job.count = count;
    run(problem, &job);
    for (int i = 0; i < made; i++) {
        check_result(problem, buffers[i].data, count);
        check_and_free_guarded(buffers[i]);
    }
}

static void check_partial_edges(const struct problem *problem, size_t count, size_t shape) {
    const size_t partial_bytes = type_table[problem->type].partial_bytes;
    const size_t bytes = count * partial_bytes;
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, partial_bytes, buffers, destinations);
    const struct reduce_source inputs[] = {{input_of(problem, 0), FORM_INPUT},
                                           {input_of(problem, 1), FORM_INPUT}};
    struct reduce_job job = job_for(problem, inputs, 2, destinations);
    job.destination_count = made;
    job.destination_form = FORM_PARTIAL;
    job.count = count;
    run(problem, &job);

    for (int i = 0; i < made; i++) {
        const struct reduce_source partial = {before_unreadable_page(buffers[i].data, bytes),
                                              FORM_PARTIAL};
        job = job_for(problem, &partial, 1, &destinations[i]);
        job.count = count;
        run(problem, &job);
        check_result(problem, buffers[i].data, count);
        check_and_free_guarded(buffers[i]);
    }
}

static void check_edges(const struct problem *problem) {
    /* The edges are the same code for every operator, so only sums try every count. */
    const size_t step = problem->op == OP_SUM ? 1 : 13;
    for (size_t count = 0; count <= problem->count; count += step) {
        const size_t shape = count * 11 + problem->op;
        check_result_edges(problem, count, shape);
        check_partial_edges(problem, count, shape);
    }
}

static void edges(void) {
    for_each_reduction(2, LONG_COUNT, check_edges);
}

static void check_copy(const char *original, size_t bytes, size_t shape) {
    struct guarded buffers[MAX_DESTINATIONS];
    struct reduce_destination destinations[MAX_DESTINATIONS];
    const int made = make_destinations(shape, bytes, 1, buffers, destinations);
    kernels->copy(before_unreadable_page(original, bytes), destinations, made, bytes);
    reduce_fence();
    for (int i = 0; i < made; i++) {
        CHECK_THAT(memcmp(buffers[i].data, original, bytes) == 0,
                   "copy %d of %zu bytes differs, in shape %zu", i, bytes, shape);
        check_and_free_guarded(buffers[i]);
    }
}

static void copies(void) {
    const size_t longest = 32 * KIB;
    char *original = allocate(longest);
    reference_fill(original, longest, RONDO_UINT8, 1);
    for (size_t bytes = 0; bytes < 700; bytes++) {
        for (size_t shape = bytes * 11; shape < bytes * 11 + 12; shape++) {
            check_copy(original, bytes, shape);
        }
    }
    for (size_t shape = 0; shape < 450; shape++) {
        check_copy(original, longest - shape % 17, shape);
    }
    free(original);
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
    for (int type = 0; type < TYPE_COUNT; type++) {
        if (type_table[type].bytes > 2) {
            continue;
        }
        check_all_values(type, OP_SUM, 1);
        for (int op = 0; op < OP_COPY; op++) {
            check_all_values(type, op, 2);
        }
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

/* ---- Cases ---- */

static void use(enum isa isa) {
    kernels = reduce_kernels_for(isa);
    if (!kernels) {
        test_skip("this CPU lacks the instruction set");
    }
}

#define FOR_EACH_CHECK(X, name, isa)                                                               \
    X(name, isa, source_counts)                                                                    \
    X(name, isa, partials)                                                                         \
    X(name, isa, edges)                                                                            \
    X(name, isa, copies)                                                                           \
    X(name, isa, conversions)                                                                      \
    X(name, isa, modes)

#define FOR_EACH_CASE(X)                                                                           \
    FOR_EACH_CHECK(X, portable, ISA_PORTABLE)                                                      \
    FOR_EACH_CHECK(X, avx2, ISA_AVX2)                                                              \
    FOR_EACH_CHECK(X, avx512, ISA_AVX512)                                                          \
    FOR_EACH_CHECK(X, neon, ISA_NEON)

#define DEFINE_CASE(name, isa, check)                                                              \
    static void name##_##check(void) {                                                             \
        use(isa);                                                                                  \
        check();                                                                                   \
    }
#define LIST_CASE(name, isa, check) CASE(name##_##check),

FOR_EACH_CASE(DEFINE_CASE)

int main(int argc, char **argv) {
    static const struct test_case cases[] = {FOR_EACH_CASE(LIST_CASE)};
    return RUN_CASES(cases, argc, argv);
}
