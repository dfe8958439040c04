/* The version, errors and the log. */
#include "nccl/mapping.h"

#include <stdarg.h>
#include <stdio.h>

ncclResult_t refuse(rondo_status status, const char *format, ...) {
    char message[512];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    rondo_report_error(status, message);
    return result_of(status);
}

ncclResult_t ncclGetVersion(int *version) {
    RETURN_IF_NULL(version);
    *version = RONDO_NCCL_ABI_VERSION;
    return ncclSuccess;
}
EXPORT_TWIN(ncclGetVersion);

/* Each begins as NCCL's does, since people search their logs for those words. */
const char *ncclGetErrorString(ncclResult_t result) {
    static const char *const strings[ncclNumResults] = {
        [ncclSuccess] = "no error",
        [ncclUnhandledCudaError] = "unhandled cuda error",
        [ncclSystemError] = "unhandled system error",
        [ncclInternalError] = "internal error in Rondo",
        [ncclInvalidArgument] = "invalid argument",
        [ncclInvalidUsage] = "invalid usage",
        [ncclRemoteError] = "remote process exited, aborted or did not answer in time",
        [ncclInProgress] = "NCCL operation in progress",
        [ncclTimeout] = "timeout",
    };
    return (unsigned)result < ncclNumResults ? strings[result] : "unknown result code";
}
EXPORT_TWIN(ncclGetErrorString);

const char *ncclGetLastError(ncclComm_t comm) {
    (void)comm;
    return rondo_last_error();
}
EXPORT_TWIN(ncclGetLastError);

/* These have nothing to do: each new communicator reads the log's settings again. */
RONDO_API void ncclResetDebugInit(void);
RONDO_API void ncclResetDebugInitInternal(void);

void ncclResetDebugInit(void) {
}
EXPORT_TWIN(ncclResetDebugInit);

void ncclResetDebugInitInternal(void) {
}
EXPORT_TWIN(ncclResetDebugInitInternal);
