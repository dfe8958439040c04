/*
 * Makes the kernels of one instruction set. Its file defines VECTOR_BYTES and
 * HAS_FLOAT16_INSTRUCTIONS, includes this one, defines the few functions that vector.h and
 * convert.h leave open, and fills its table with KERNELS.
 */
#pragma once

#include "reduce/loops.h"

/* The thread's floating-point control register: rounding, flushing to zero, and traps. */

#if defined(__x86_64__)

typedef uint32_t float_mode;

enum {
    FLOAT_MODE_DEFAULT = 0x1f80,
    FLOAT_MODE_FLAGS = 0x3f /* they record exceptions and control nothing */
};

static inline float_mode float_mode_get(void) {
    float_mode mode;
    __asm__ volatile("stmxcsr %0" : "=m"(mode));
    return mode;
}

static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("ldmxcsr %0" : : "m"(mode) : "memory");
}

#elif defined(__aarch64__) && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__

typedef uint64_t float_mode;

enum {
    FLOAT_MODE_DEFAULT = 0,
    FLOAT_MODE_FLAGS = 0
};

static inline float_mode float_mode_get(void) {
    float_mode mode;
    __asm__ volatile("mrs %0, fpcr" : "=r"(mode));
    return mode;
}

static inline void float_mode_set(float_mode mode) {
    __asm__ volatile("msr fpcr, %0" : : "r"(mode) : "memory");
}

#else
#error "Rondo needs x86-64 or little-endian AArch64"
#endif

static inline bool float_mode_is_default(float_mode mode) {
    return (mode & ~(float_mode)FLOAT_MODE_FLAGS) == FLOAT_MODE_DEFAULT;
}

typedef void loop_function(const struct reduce_task *task, enum op op, size_t first, size_t end);

struct loops {
    loop_function *pieces;
    loop_function *blocks;
    size_t bytes;
    size_t partial_bytes;
    size_t block_elements;
};

/* Pieces up to where streaming can start, then blocks, then pieces again. */
static NEVER_INLINE void run_long(const struct reduce_task *task, enum op op,
                                  const struct loops *loops) {
    const size_t bytes =
        task->destination_form == FORM_RESULT ? loops->bytes : loops->partial_bytes;
    const size_t head_bytes = bytes_before_streaming(task->destinations, task->destination_count);
    const size_t head = min_size(head_bytes >> __builtin_ctzll(bytes), task->count);
    const size_t tail = task->count - ((task->count - head) & (loops->block_elements - 1));
    prefetch_ragged_ends(task->destinations, task->destination_count, task->count * bytes);
    if (head > 0) {
        loops->pieces(task, op, 0, head);
    }
    loops->blocks(task, op, head, tail);
    if (tail < task->count) {
        loops->pieces(task, op, tail, task->count);
    }
}

static NEVER_INLINE void run_in_default_mode(const struct reduce_task *task, enum op op,
                                             const struct loops *loops) {
    const float_mode callers_mode = float_mode_get();
    float_mode_set(FLOAT_MODE_DEFAULT);
    run_long(task, op, loops);
    float_mode_set(callers_mode);
}

/* The loops are never inlined, so no arithmetic can move ahead of the check of the mode. */
static ALWAYS_INLINE void run_loops(const struct reduce_task *task, enum op op,
                                    const struct loops *loops, bool is_float) {
    const bool uses_floats = is_float || op == OP_AVG;
    if (uses_floats && UNLIKELY(!float_mode_is_default(float_mode_get()))) {
        run_in_default_mode(task, op, loops);
    } else if (task->count < loops->block_elements) {
        loops->pieces(task, op, 0, task->count);
    } else {
        run_long(task, op, loops);
    }
}

#define DEFINE_LOOP(name, loop, member, whole_blocks, type, bytes, partial_bytes)                  \
    static NEVER_INLINE INLINES_ALL void name(const struct reduce_task *task, enum op op,          \
                                              size_t first, size_t end) {                          \
        const struct arithmetic *arithmetic = codecs[type].arithmetic;                             \
        const bool sums = arithmetic->member == arithmetic->sum;                                   \
        const struct variant variant = {&codecs[type],      bytes, partial_bytes,                  \
                                        arithmetic->member, sums,  whole_blocks};                  \
        loop(variant, task, op, first, end);                                                       \
    }

/* `member` is the one of `struct arithmetic` that combines. */
#define DEFINE_LOOPS(name, loop, member, type, bytes, partial_bytes)                               \
    DEFINE_LOOP(name##_pieces, loop, member, false, type, bytes, partial_bytes)                    \
    DEFINE_LOOP(name##_blocks, loop, member, true, type, bytes, partial_bytes)                     \
    static const struct loops name = {name##_pieces, name##_blocks, bytes, partial_bytes,          \
                                      BLOCK_BYTES / (partial_bytes)};

/* Columns: the operator, and the loops that serve any task of it. */
#define FOR_EACH_REDUCTION(X, ...)                                                                 \
    X(OP_SUM, sum_loops, __VA_ARGS__)                                                              \
    X(OP_PROD, prod_loops, __VA_ARGS__)                                                            \
    X(OP_MAX, max_loops, __VA_ARGS__)                                                              \
    X(OP_MIN, min_loops, __VA_ARGS__)                                                              \
    X(OP_AVG, sum_loops, __VA_ARGS__)                                                              \
    X(OP_PREMUL_SUM, sum_loops, __VA_ARGS__)

#define DEFINE_KERNEL(op, loops, name, widens, is_float)                                           \
    static void name##_##op(const struct reduce_task *task) {                                      \
        if (!is_common(task, op, widens)) {                                                        \
            run_loops(task, op, &name##_##loops, is_float);                                        \
        } else if (task->source_count == 2) {                                                      \
            run_loops(task, op, &name##_pair_loops, is_float);                                     \
        } else {                                                                                   \
            run_loops(task, op, &name##_few_loops, is_float);                                      \
        }                                                                                          \
    }

#define DEFINE_KERNELS(type, name, bytes, partial_bytes, is_float)                                 \
    DEFINE_LOOPS(name##_pair_loops, reduce_pair, sum, type, bytes, partial_bytes)                  \
    DEFINE_LOOPS(name##_few_loops, reduce_few, sum, type, bytes, partial_bytes)                    \
    DEFINE_LOOPS(name##_sum_loops, reduce_any, sum, type, bytes, partial_bytes)                    \
    DEFINE_LOOPS(name##_prod_loops, reduce_any, prod, type, bytes, partial_bytes)                  \
    DEFINE_LOOPS(name##_max_loops, reduce_any, max, type, bytes, partial_bytes)                    \
    DEFINE_LOOPS(name##_min_loops, reduce_any, min, type, bytes, partial_bytes)                    \
    FOR_EACH_REDUCTION(DEFINE_KERNEL, name, (bytes) < (partial_bytes), is_float)

FOR_EACH_REAL_TYPE(DEFINE_KERNELS)

/* Columns: type, operator, name, the member that combines, bytes, whether it is floating-point. */
#define FOR_EACH_FURTHER_REDUCTION(X)                                                              \
    X(RONDO_UINT8, OP_AND, uint8_and, bitwise_and, 1, false)                                       \
    X(RONDO_UINT8, OP_OR, uint8_or, bitwise_or, 1, false)                                          \
    X(RONDO_UINT8, OP_XOR, uint8_xor, bitwise_xor, 1, false)                                       \
    X(RONDO_COMPLEX64, OP_PROD, complex64_product, prod, 8, true)                                  \
    X(RONDO_COMPLEX128, OP_PROD, complex128_product, prod, 16, true)

#define DEFINE_FURTHER_KERNEL(type, op, name, member, bytes, is_float)                             \
    DEFINE_LOOPS(name##_loops, reduce_any, member, type, bytes, bytes)                             \
    static void name(const struct reduce_task *task) {                                             \
        run_loops(task, op, &name##_loops, is_float);                                              \
    }

FOR_EACH_FURTHER_REDUCTION(DEFINE_FURTHER_KERNEL)

#define KERNEL_CELL(op, loops, type, name) [type][op] = name##_##op,
#define FURTHER_KERNEL_CELL(type, op, name, ...) [type][op] = (name),
#define KERNEL_ROW(type, name, ...) FOR_EACH_REDUCTION(KERNEL_CELL, type, name)
#define TUNED_KERNELS(isa_name, copier, cache)                                                     \
    {                                                                                              \
        .name = (isa_name), .cache_bytes = (cache), .copy = (copier),                              \
        .reduce = {FOR_EACH_REAL_TYPE(KERNEL_ROW)                                                  \
                       FOR_EACH_FURTHER_REDUCTION(FURTHER_KERNEL_CELL)},                           \
    }
#define KERNELS(isa_name) TUNED_KERNELS(isa_name, copy_bytes, 8 * MIB)
