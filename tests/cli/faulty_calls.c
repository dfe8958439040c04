/* Stands between `rondo check` and the library, and adds the fault that TEST_FAULT names. */
#include "rondo.h"

#include <signal.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define WRAP(name, parameters)                                                                     \
    rondo_status __real_##name parameters;                                                         \
    rondo_status __wrap_##name parameters;                                                         \
    rondo_status __wrap_##name parameters

static bool has_fault(const char *name, const rondo_comm *comm, int faulty_rank) {
    const char *fault = getenv("TEST_FAULT");
    int rank = -1;
    return fault && strcmp(fault, name) == 0 && rondo_comm_rank(comm, &rank) == RONDO_OK &&
           rank == faulty_rank;
}

WRAP(rondo_recv, (rondo_comm * comm, void *output, size_t count, rondo_type type, int peer,
                  rondo_stream stream)) {
    while (peer == 1 && has_fault("hang", comm, 2)) {
        pause();
    }
    if (peer == 1 && has_fault("crash", comm, 2)) {
        raise(SIGKILL);
    }
    void *elsewhere = NULL;
    if (peer == 1 && has_fault("lost_data", comm, 2)) {
        rondo_mem_alloc(&elsewhere, count * sizeof(uint64_t), RONDO_DEVICE_AUTO);
    }
    return __real_rondo_recv(comm, elsewhere ? elsewhere : output, count, type, peer, stream);
}

/* The wrong order is that of the ranks in reverse, whose sums differ only in their rounding. */
WRAP(rondo_all_reduce, (rondo_comm * comm, const void *input, void *output, size_t count,
                        rondo_type type, rondo_op op, rondo_stream stream)) {
    static rondo_comm *reversed;
    int rank = 0;
    rondo_comm_rank(comm, &rank);
    if (!reversed && has_fault("wrong_order", comm, rank)) {
        rondo_comm_split(comm, 0, -rank, &reversed, NULL);
    }
    /* Only the last all-reduce has its output right after that of the one before. */
    static uintptr_t previous_end;
    const bool is_last = (uintptr_t)output == previous_end;
    previous_end = (uintptr_t)output + count * sizeof(float);
    if (is_last && has_fault("no_fill", comm, 0)) {
        rondo_mem_alloc(&output, count * sizeof(float), RONDO_DEVICE_AUTO);
    }
    rondo_comm *used = reversed && op == RONDO_SUM ? reversed : comm;
    return __real_rondo_all_reduce(used, input, output, count, type, op, stream);
}
