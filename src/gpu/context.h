/* Driver calls are made during a visit to a context, which leaves the thread as it found it. */
#ifndef RONDO_GPU_CONTEXT_H
#define RONDO_GPU_CONTEXT_H

#include "gpu/driver.h"

struct context_visit {
    cu_context home;
    int capture_mode;
};

/* The relaxed mode keeps our calls from spoiling a graph that any thread is capturing. */
static inline struct context_visit context_enter(cu_context context) {
    struct context_visit visit = {.capture_mode = CU_CAPTURE_MODE_RELAXED};
    cuda.context_current(&visit.home);
    cuda.context_set(context);
    cuda.exchange_capture_mode(&visit.capture_mode);
    return visit;
}

static inline void context_leave(struct context_visit visit) {
    cuda.exchange_capture_mode(&visit.capture_mode);
    cuda.context_set(visit.home);
}

static inline cu_address cuda_address(const void *pointer) {
    return (uintptr_t)pointer;
}

static inline void *cuda_pointer(cu_address address) {
    return (void *)(uintptr_t)address;
}

#endif
