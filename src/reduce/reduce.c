/* Chooses an instruction set. This file is compiled for the baseline, unlike those it points to. */
#include "reduce/reduce.h"

#include "util/util.h"

static bool always(void) {
    return true;
}

#if defined(__x86_64__)

/* Every CPU with AVX2 has F16C, and asking CPUID again is slow in a virtual machine. */
static bool has_avx2(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx2");
}

static bool has_avx512(void) {
    __builtin_cpu_init();
    return __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
           __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
}

static bool has_intel_avx512(void) {
    return has_avx512() && __builtin_cpu_is("intel");
}

#endif

/* The fastest comes first. */
static const struct {
    enum isa isa;
    bool (*is_supported)(void);
    const struct reduce_kernels *kernels;
} choices[] = {
#if defined(__x86_64__)
    {ISA_AVX512, has_intel_avx512, &reduce_avx512_on_intel},
    {ISA_AVX512, has_avx512, &reduce_avx512},
    {ISA_AVX2, has_avx2, &reduce_avx2},
#elif defined(__aarch64__)
    {ISA_NEON, always, &reduce_neon},
#endif
    {ISA_PORTABLE, always, &reduce_portable},
};

const struct reduce_kernels *reduce_kernels_for(enum isa isa) {
    for (size_t i = 0; i < COUNT_OF(choices); i++) {
        if ((isa == ISA_AUTO || isa == choices[i].isa) && choices[i].is_supported()) {
            return choices[i].kernels;
        }
    }
    return NULL;
}
