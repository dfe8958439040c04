/* The bit contract's hashes on the host. With --write, it prints the file instead. */
#include "support/capture.h"
#include "support/contract.h"

#include <fenv.h>
#include <float.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

static void the_reference_reproduces_the_file(void) {
    char *text = NULL;
    size_t length = 0;
    FILE *file = open_memstream(&text, &length);
    CHECK(file);
    contract_write(file);
    fclose(file);
    CHECK_THAT(strcmp(text, text_of_file(CONTRACT_FILE)) == 0,
               "%s differs. `api_hashes --write` prints it anew: old lines must not change",
               CONTRACT_FILE);
    free(text);
}

static void check_every_size(void) {
    for (size_t i = 0; i < CONTRACT_SIZE_COUNT; i++) {
        contract_check((struct job){.size = contract_sizes[i], .body = contract_compute});
    }
    run_job(&(struct job){.size = 9, .body = try_ones_beside_256});
}

/* Returns the log, which shows whether the setting took effect. */
static const char *check_with(const char *name, const char *value) {
    setenv(name, value, 1);
    setenv("NCCL_DEBUG", "TRACE", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    check_every_size();
    return capture_end(capture);
}

static void check_instruction_set(const char *name, bool is_supported) {
    if (!is_supported) {
        test_skip("this CPU lacks the instruction set");
    }
    const char *log = check_with("RONDO_ISA", name);
    char ready[64];
    snprintf(ready, sizeof ready, "is ready on %s", name);
    CHECK_CONTAINS(log, ready);
    CHECK_EQUAL(occurrences(log, ready), occurrences(log, "is ready on"));
}

static void portable(void) {
    check_instruction_set("portable", true);
}

#if defined(__x86_64__)
static void avx2(void) {
    check_instruction_set("avx2", __builtin_cpu_supports("avx2"));
}

static void avx512(void) {
    check_instruction_set("avx512", __builtin_cpu_supports("avx512bw"));
}

static void flush_subnormals(void) {
    const unsigned flush_results_and_inputs = 0x8040;
    _mm_setcsr(_mm_getcsr() | flush_results_and_inputs);
}
#else
static void neon(void) {
    check_instruction_set("neon", true);
}

static void flush_subnormals(void) {
    uint64_t control;
    __asm__ volatile("mrs %0, fpcr" : "=r"(control));
    __asm__ volatile("msr fpcr, %0" : : "r"(control | 1 << 24 | 1 << 19));
}
#endif

/* Whether all calls of that kind and type ran the algorithm. */
static bool always_used(const char *log, const char *kind, const char *type,
                        const char *algorithm) {
    char call[128];
    snprintf(call, sizeof call, ": %s of %d %s uses ", kind, CONTRACT_COUNT, type);
    CHECK_CONTAINS(log, call);
    const int calls = occurrences(log, call);
    strncat(call, algorithm, sizeof call - strlen(call) - 1);
    return occurrences(log, call) == calls;
}

static void check_in_order(const char *name, const char *value, const char *algorithm) {
    const char *log = check_with(name, value);
    CHECK(always_used(log, "all_reduce", "bfloat16", algorithm));
    CHECK(always_used(log, "all_reduce", "int64", algorithm));
}

/* These serve integers, and must give way for a sum of floats. */
static void check_reordering(const char *name, const char *algorithm, const char *kind) {
    const char *log = check_with(name, algorithm);
    CHECK(always_used(log, kind, "int64", algorithm));
    CHECK(!always_used(log, kind, "bfloat16", algorithm));
    CHECK_CONTAINS(log, "falls back");
}

static void one_shot(void) {
    check_in_order("RONDO_ALGO", "one_shot", "one_shot");
}

static void direct(void) {
    check_in_order("RONDO_ALGO", "direct", "direct");
}

static void halving(void) {
    check_in_order("RONDO_ALGO", "halving", "halving");
}

static void tree(void) {
    check_in_order("RONDO_ALGO", "tree", "tree");
}

static void ring(void) {
    check_reordering("RONDO_ALGO", "ring", "all_reduce");
}

static void chain(void) {
    check_reordering("RONDO_ALGO", "chain", "reduce");
}

static void nccl_settings(void) {
    setenv("NCCL_PROTO", "Simple", 1);
    check_in_order("NCCL_ALGO", "Tree", "tree");
}

static bool subnormals_are_flushed(void) {
    volatile float value = FLT_MIN;
    value /= 2;
    return value == 0;
}

static void compute_in_other_modes(struct rank *rank) {
    static const int roundings[] = {FE_UPWARD, FE_TOWARDZERO, FE_DOWNWARD};
    const int rounding = roundings[rank->rank % 3];
    CHECK(fesetround(rounding) == 0);
    flush_subnormals();
    CHECK(subnormals_are_flushed());
    contract_compute(rank);
    CHECK_EQUAL(fegetround(), rounding);
    CHECK(subnormals_are_flushed());
}

static void the_callers_modes_have_no_effect(void) {
    contract_check((struct job){.size = 2, .body = compute_in_other_modes});
    contract_check((struct job){.size = 3, .body = compute_in_other_modes});
    setenv("RONDO_ISA", "portable", 1);
    setenv("RONDO_ALGO", "halving", 1);
    contract_check((struct job){.size = 5, .body = compute_in_other_modes});
}

int main(int argc, char **argv) {
    if (argc == 2 && strcmp(argv[1], "--write") == 0) {
        contract_write(stdout);
        return 0;
    }
    static const struct test_case cases[] = {
        CASE(the_reference_reproduces_the_file),
        CASE(portable),
#if defined(__x86_64__)
        CASE(avx2),
        CASE(avx512),
#else
        CASE(neon),
#endif
        CASE(one_shot),
        CASE(direct),
        CASE(halving),
        CASE(tree),
        CASE(ring),
        CASE(chain),
        CASE(nccl_settings),
        CASE(the_callers_modes_have_no_effect),
    };
    return RUN_CASES(cases, argc, argv);
}
