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

/* These free nothing. Programs call them on the strength of the version, and end on an error. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags) {
    RETURN_IF_FOREIGN(comm);
    (void)flags;
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommSuspend);

ncclResult_t ncclCommResume(ncclComm_t comm) {
    RETURN_IF_FOREIGN(comm);
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommResume);
