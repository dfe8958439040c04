/* Puts, signals and waits. Each of NCCL's contexts has a share of Rondo's signals. */
#include "nccl/mapping.h"

enum {
    SIGNALS_OF_A_CONTEXT = 16,
    CONTEXT_COUNT = RONDO_SIGNAL_COUNT / SIGNALS_OF_A_CONTEXT
};

static ncclResult_t find_signal(const char *function, int index, int context, unsigned flags,
                                int *signal) {
    if (index < 0 || index >= SIGNALS_OF_A_CONTEXT) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: sigIdx is %d, but must be from 0 to %d", function,
                      index, SIGNALS_OF_A_CONTEXT - 1);
    }
    if (context < 0 || context >= CONTEXT_COUNT) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: ctx is %d, but must be from 0 to %d", function,
                      context, CONTEXT_COUNT - 1);
    }
    if (flags != 0) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: flags is %u, but must be 0", function, flags);
    }
    *signal = context * SIGNALS_OF_A_CONTEXT + index;
    return ncclSuccess;
}

ncclResult_t ncclPutSignal(const void *input, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int index, int context,
                           unsigned flags, ncclComm_t comm, cudaStream_t stream) {
    int signal = 0;
    RETURN_IF_REFUSED(find_signal(__func__, index, context, flags, &signal));
    if ((unsigned)type >= ncclNumTypes) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: datatype is %d, which is not a type", __func__,
                      (int)type);
    }
    return result_of(rondo_put_signal(native(comm), input, count, (rondo_type)type, peer,
                                      (rondo_window *)window, offset, signal, stream));
}
EXPORT_TWIN(ncclPutSignal);

ncclResult_t ncclSignal(int peer, int index, int context, unsigned flags, ncclComm_t comm,
                        cudaStream_t stream) {
    int signal = 0;
    RETURN_IF_REFUSED(find_signal(__func__, index, context, flags, &signal));
    return result_of(rondo_signal(native(comm), peer, signal, stream));
}
EXPORT_TWIN(ncclSignal);

static ncclResult_t wait_for(const ncclWaitSignalDesc_t *wait, ncclComm_t comm,
                             cudaStream_t stream) {
    int signal = 0;
    RETURN_IF_REFUSED(find_signal("ncclWaitSignal", wait->sigIdx, wait->ctx, 0, &signal));
    return result_of(rondo_wait_signal(native(comm), wait->peer, signal, wait->opCnt, stream));
}

ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *waits, ncclComm_t comm,
                            cudaStream_t stream) {
    if (count < 1) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: nDesc is %d, but must be at least 1", __func__,
                      count);
    }
    RETURN_IF_NULL(waits);
    if (count == 1) {
        return wait_for(waits, comm, stream);
    }
    ncclResult_t result = result_of(rondo_group_start());
    for (int i = 0; i < count && result == ncclSuccess; i++) {
        result = wait_for(&waits[i], comm, stream);
    }
    const ncclResult_t ended = result_of(rondo_group_end());
    return result != ncclSuccess ? result : ended;
}
EXPORT_TWIN(ncclWaitSignal);
