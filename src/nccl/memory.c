/*
 * Allocation, registration and windows. Peers use memory from ncclMemAlloc in place without being
 * told, so ncclCommRegister keeps no state. It gives a NULL handle, as NCCL does when it ignores
 * the hint.
 */
#include "nccl/mapping.h"

ncclResult_t ncclMemAlloc(void **memory, size_t bytes) {
    return result_of(rondo_mem_alloc(memory, bytes, RONDO_DEVICE_AUTO));
}
EXPORT_TWIN(ncclMemAlloc);

ncclResult_t ncclMemFree(void *memory) {
    return result_of(rondo_mem_free(memory));
}
EXPORT_TWIN(ncclMemFree);

static ncclResult_t check_handle(const char *function, const void *handle) {
    if (handle) {
        return refuse(RONDO_ERROR_USAGE, "%s: %p is not a handle that registration gave", function,
                      handle);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle) {
    RETURN_IF_FOREIGN(comm);
    RETURN_IF_NULL(handle);
    (void)buffer;
    (void)bytes;
    *handle = NULL;
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommRegister);

ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle) {
    RETURN_IF_FOREIGN(comm);
    return check_handle(__func__, handle);
}
EXPORT_TWIN(ncclCommDeregister);

/* Programs register on the strength of the version, and are used to getting NULL. */
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, int flags) {
    (void)flags;
    return result_of(rondo_window_register(native(comm), buffer, bytes, RONDO_WINDOW_OPTIONAL,
                                           (rondo_window **)window));
}
EXPORT_TWIN(ncclCommWindowRegister);

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
    return result_of(rondo_window_deregister(native(comm), (rondo_window *)window));
}
EXPORT_TWIN(ncclCommWindowDeregister);

ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer) {
    RETURN_IF_FOREIGN(comm);
    RETURN_IF_NULL(buffer);
    *buffer = NULL;
    return window ? result_of(rondo_window_buffer(native(comm), (rondo_window *)window, buffer))
                  : ncclSuccess;
}
EXPORT_TWIN(ncclWinGetUserPtr);

ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
    RETURN_IF_FOREIGN(comm);
    return flags & NCCL_SUSPEND_MEM ? result_of(rondo_comm_suspend(native(comm))) : ncclSuccess;
}
EXPORT_TWIN(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm) {
    return result_of(rondo_comm_resume(native(comm)));
}
EXPORT_TWIN(ncclCommResume);

ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value) {
    RETURN_IF_NULL(value);
    rondo_memory_use use;
    RETURN_IF_REFUSED(result_of(rondo_comm_memory(native(comm), &use)));
    const uint64_t values[] = {[ncclStatGpuMemSuspend] = use.suspendable_bytes,
                               [ncclStatGpuMemSuspended] = (uint64_t)use.is_suspended,
                               [ncclStatGpuMemPersist] = use.persistent_bytes,
                               [ncclStatGpuMemTotal] =
                                   use.suspendable_bytes + use.persistent_bytes};
    if ((unsigned)stat > ncclStatGpuMemTotal) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: stat is %d, which is unknown", __func__,
                      (int)stat);
    }
    *value = values[stat];
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommMemStats);
