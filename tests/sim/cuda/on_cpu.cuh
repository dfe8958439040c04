/* The parts of CUDA C++ that Rondo's kernels use, for a compiler that knows only C++. */
#pragma once

#include "sim/cuda/floats.cuh"
#include "sim/cuda/kernel_abi.h"

#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __forceinline__ inline __attribute__((always_inline))
/* A GPU's blocks take turns on one thread of the CPU, and the driver swaps that thread's storage.
 */
#define __shared__ static thread_local

struct uint3 {
    unsigned x, y, z;
};

#define threadIdx (uint3{sim_thread_index(), 0, 0})
#define blockDim (uint3{sim_block_size(), 1, 1})
#define blockIdx (uint3{sim_block_index(0), sim_block_index(1), sim_block_index(2)})
#define gridDim (uint3{sim_grid_size(0), sim_grid_size(1), sim_grid_size(2)})

struct alignas(8) uint2 {
    unsigned x, y;
};

struct alignas(16) uint4 {
    unsigned x, y, z, w;
};

struct alignas(16) ulonglong2 {
    uint64_t x, y;
};

/* ---- Barriers and votes ---- */

inline void __syncthreads() {
    sim_block_barrier(0);
}

inline int __syncthreads_or(int predicate) {
    return sim_block_barrier(predicate);
}

inline void __syncwarp(unsigned mask = ~0U) {
    sim_warp_barrier(mask, 0);
}

inline unsigned __ballot_sync(unsigned mask, int predicate) {
    return sim_warp_barrier(mask, predicate);
}

inline int __any_sync(unsigned mask, int predicate) {
    return sim_warp_barrier(mask, predicate) != 0;
}

inline int __all_sync(unsigned mask, int predicate) {
    return sim_warp_barrier(mask, !predicate) == 0;
}

/* ---- Memory ---- */

inline void __threadfence() {
    sim_fence();
}

inline void __threadfence_system() {
    sim_fence();
}

/* One number, so that the compiler does not split the access. */
template <class T>
using Whole = std::conditional_t<sizeof(T) == 16, unsigned __int128,
                                 std::conditional_t<sizeof(T) == 8, uint64_t, T>>;

/* The driver checks only up to 8 bytes of alignment, since a struct of 16 may need no more. */
template <class T> inline Whole<T> &whole_at(const T *address) {
    if (reinterpret_cast<uintptr_t>(address) % sizeof(T) != 0) {
        sim_misaligned(address, sizeof(T));
    }
    return *reinterpret_cast<Whole<T> *>(const_cast<T *>(address));
}

template <class T> inline T __ldcg(const T *address) {
    return std::bit_cast<T>(whole_at(address));
}

template <class T> inline void __stcg(T *address, T value) {
    whole_at(address) = std::bit_cast<Whole<T>>(value);
}

/* There are no caches. */
#define __ldcs __ldcg
#define __ldcv __ldcg
#define __stcs __stcg

template <class T> __forceinline__ void copy_unaligned(void *to, const void *from) {
    typedef T Unaligned __attribute__((aligned(1)));
    *static_cast<Unaligned *>(to) = *static_cast<const Unaligned *>(from);
}

/* The compiler's own form of memcpy would escape the checks, and a call is too slow for casts. */
__forceinline__ void copy_as_words(void *to, const void *from, size_t bytes) {
    if (__builtin_constant_p(bytes) && bytes == 16) {
        copy_unaligned<unsigned __int128>(to, from);
    } else if (__builtin_constant_p(bytes) && bytes == 8) {
        copy_unaligned<uint64_t>(to, from);
    } else {
        memcpy(to, from, bytes);
    }
}

#define memcpy copy_as_words

template <class T>
__attribute__((no_sanitize_thread)) T atomicAdd(T *address, std::type_identity_t<T> value) {
    sim_before_atomic(address, sizeof(T));
    return __atomic_fetch_add(address, value, __ATOMIC_RELAXED);
}

template <class T>
__attribute__((no_sanitize_thread)) T atomicOr(T *address, std::type_identity_t<T> value) {
    sim_before_atomic(address, sizeof(T));
    return __atomic_fetch_or(address, value, __ATOMIC_RELAXED);
}

template <class T>
__attribute__((no_sanitize_thread)) T atomicCAS(T *address, std::type_identity_t<T> expected,
                                                std::type_identity_t<T> value) {
    sim_before_atomic(address, sizeof(T));
    __atomic_compare_exchange_n(address, &expected, value, false, __ATOMIC_RELAXED,
                                __ATOMIC_RELAXED);
    return expected;
}

template <class T>
__attribute__((no_sanitize_thread)) T atomicMax(T *address, std::type_identity_t<T> value) {
    sim_before_atomic(address, sizeof(T));
    T seen = __atomic_load_n(address, __ATOMIC_RELAXED);
    while (seen < value && !__atomic_compare_exchange_n(address, &seen, value, true,
                                                        __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
    }
    return seen;
}

/* ---- What the kernels write in PTX, or for nvcc alone ---- */

#define ARGUMENT(Type) const Type &

inline uint64_t load_acquire(const uint64_t &word) {
    const uint64_t value = *const_cast<const volatile uint64_t *>(&word);
    sim_fence();
    return value;
}

inline void release_fence(bool) {
    sim_fence();
}

inline ulonglong2 load_pair(uint64_t address) {
    const uint64_t *words =
        reinterpret_cast<const uint64_t *>(&whole_at(reinterpret_cast<ulonglong2 *>(address)));
    return {load_acquire(words[0]), load_acquire(words[1])};
}

inline void store_pair(uint64_t address, ulonglong2 pair) {
    volatile uint64_t *words =
        reinterpret_cast<uint64_t *>(&whole_at(reinterpret_cast<ulonglong2 *>(address)));
    words[0] = pair.x;
    words[1] = pair.y;
}

inline int64_t gpu_time() {
    return sim_nanoseconds();
}

/* ---- Time ---- */

#define clock() sim_cycles()

inline void __nanosleep(unsigned) {
    sim_pause();
}

/* ---- Arithmetic ---- */

template <class A, class B> inline std::common_type_t<A, B> min(A a, B b) {
    return a < b ? a : b;
}

template <class A, class B> inline std::common_type_t<A, B> max(A a, B b) {
    return a < b ? b : a;
}

inline int __popc(unsigned bits) {
    return std::popcount(bits);
}

inline int __popcll(unsigned long long bits) {
    return std::popcount(bits);
}

inline int __ffsll(long long bits) {
    return __builtin_ffsll(bits);
}

inline double __longlong_as_double(long long bits) {
    return std::bit_cast<double>(bits);
}

/* ---- A module's table of kernels ---- */

template <auto kernel> struct KernelEntry;

template <class... Parameter, void (*kernel)(Parameter...)> struct KernelEntry<kernel> {
    template <size_t... i> static void call(void *const *arguments, std::index_sequence<i...>) {
        kernel(*static_cast<const std::remove_reference_t<Parameter> *>(arguments[i])...);
    }

    static void run(void *const *arguments) {
        call(arguments, std::index_sequence_for<Parameter...>());
    }

    static constexpr sim_kernel named(const char *name) {
        return {name, run, {sizeof(Parameter)...}};
    }
};

/* By which the driver finds the shared memory. */
__attribute__((visibility("default"))) thread_local char sim_shared_variable;

#define SIM_KERNEL(kernel) KernelEntry<kernel>::named(#kernel)
#define SIM_KERNELS(...)                                                                           \
    extern "C" __attribute__((visibility("default")))                                              \
    const sim_kernel sim_kernels[] = {__VA_ARGS__, {}}
