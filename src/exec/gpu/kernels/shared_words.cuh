/* Words that kernels share with other kernels, streams and CPUs while they run. */
#pragma once

#include <stdint.h>

#define RARELY(condition) __builtin_expect(bool(condition), false)

template <class T> __device__ __forceinline__ T load_shared(const T &word) {
    return *const_cast<const volatile T *>(&word);
}

template <class T, class Value> __device__ __forceinline__ void store_shared(T &word, Value value) {
    *const_cast<volatile T *>(&word) = T(value);
}

/* Copies a struct that another kernel wrote, past this SM's cache. */
template <class T> __device__ __forceinline__ T load_struct(const T &source) {
    static_assert(sizeof(T) % 8 == 0, "whole words");
    uint64_t words[sizeof(T) / 8];
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / 8; i++) {
        words[i] = load_shared(reinterpret_cast<const uint64_t *>(&source)[i]);
    }
    T copy;
    memcpy(&copy, words, sizeof copy);
    return copy;
}

/* One thread or several copy to where another kernel, or a CPU, may be reading. */
__device__ __forceinline__ void copy_words(void *to, const void *from, unsigned bytes,
                                           unsigned thread = 0, unsigned thread_count = 1) {
#pragma unroll 1
    for (unsigned i = thread; i < bytes / 8; i += thread_count) {
        store_shared(static_cast<uint64_t *>(to)[i], static_cast<const uint64_t *>(from)[i]);
    }
}

template <class T> __device__ __forceinline__ T &at_address(uint64_t address) {
    return *reinterpret_cast<T *>(address);
}

#ifdef __CUDACC__ /* the simulator has its own forms of these */
/* A kernel's argument, which is read where it lies. */
#define ARGUMENT(Type) const __grid_constant__ Type

/* Later accesses stay after it. That costs much less than a fence. */
__device__ __forceinline__ uint64_t load_acquire(const uint64_t &word) {
    uint64_t value;
    asm volatile("ld.acquire.sys.u64 %0, [%1];" : "=l"(value) : "l"(&word) : "memory");
    return value;
}

/* Earlier accesses of the block stay before later stores. That costs less than a full fence. */
__device__ __forceinline__ void release_fence(bool leaves_the_gpu) {
    if (leaves_the_gpu) {
        asm volatile("fence.acq_rel.sys;" ::: "memory");
    } else {
        asm volatile("fence.acq_rel.gpu;" ::: "memory");
    }
}

/* Two words in one access. Each of them is read or written at once, but not both together. */
__device__ __forceinline__ ulonglong2 load_pair(uint64_t address) {
    ulonglong2 pair;
    asm volatile("ld.acquire.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(pair.x), "=l"(pair.y)
                 : "l"(address)
                 : "memory");
    return pair;
}

__device__ __forceinline__ void store_pair(uint64_t address, ulonglong2 pair) {
    asm volatile("st.volatile.global.v2.u64 [%0], {%1, %2};"
                 :
                 : "l"(address), "l"(pair.x), "l"(pair.y)
                 : "memory");
}

/* In nanoseconds. All contexts on one GPU share this clock. */
__device__ __forceinline__ int64_t gpu_time() {
    int64_t time;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(time));
    return time;
}
#endif
