/*
 * A libnccl.so.2 whose float32 all-reduce goes wrong on rank 1, in the way that FAULT names. It is
 * linked to the drop-in, which supplies everything else.
 */
#include "nccl/nccl.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static bool has_fault(const char *name) {
    const char *fault = getenv("FAULT");
    return fault && strcmp(fault, name) == 0;
}

/*
 * Weak, and called from within the library, as NVIDIA's functions are. If the call went to another
 * library's function of this name, the fault "last" would not happen.
 */
__attribute__((weak)) ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type,
                                             int root, ncclComm_t comm, cudaStream_t stream) {
    (void)type, (void)root, (void)comm, (void)stream;
    ((float *)buffer)[count - 1] += 1;
    return ncclSuccess;
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    float *elements = output;
    const float middle = elements[count / 2];
    const ncclResult_t result =
        ncclAllReduceConfig(input, output, count, type, op, comm, stream, NULL);
    int rank = 0;
    if (ncclCommUserRank(comm, &rank) != ncclSuccess || rank != 1) {
        return result;
    }
    if (has_fault("last") || (has_fault("in_place") && input == output)) {
        ncclBcast(output, count, type, 0, comm, stream);
    } else if (has_fault("unwritten")) {
        elements[count / 2] = middle;
    } else if (has_fault("misplaced")) {
        memcpy(elements + count / 2, elements, count / 2 * sizeof *elements);
    } else if (has_fault("error")) {
        return ncclInternalError;
    } else if (has_fault("crash")) {
        raise(SIGKILL);
    } else if (has_fault("hang")) {
        pause();
    }
    return result;
}
