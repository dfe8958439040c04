/* Rondo looks every function up, so those that the mock lacks must exist. */
#include "mock.h"

#pragma GCC diagnostic ignored "-Wunused-parameter"

#define UNSUPPORTED(member, symbol, parameters)                                                    \
    __attribute__((weak)) cu_result symbol parameters {                                            \
        return MOCK_NOT_SUPPORTED;                                                                 \
    }

FOR_EACH_CUDA_FUNCTION(UNSUPPORTED) /* NOLINT: parameters are unused, and cannot be made const */
