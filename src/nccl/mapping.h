/* What the drop-in's files share: NCCL's handles and results in terms of Rondo's. */
#pragma once

#include "rondo.h"

#include <nccl.h>

/* Follows each function. Profilers that interpose ncclX reach the real one as pncclX. */
#define EXPORT_TWIN(name)                                                                          \
    extern __typeof__(name) p##name __attribute__((alias(#name), visibility("default")))

static inline rondo_comm *native(ncclComm_t comm) {
    return (rondo_comm *)comm;
}

static inline ncclResult_t result_of(rondo_status status) {
    switch (status) {
    case RONDO_OK:
        return ncclSuccess;
    case RONDO_IN_PROGRESS:
        return ncclInProgress;
    case RONDO_ERROR_ARGUMENT:
        return ncclInvalidArgument;
    case RONDO_ERROR_USAGE:
    case RONDO_ERROR_MISMATCH:
    case RONDO_ERROR_ABORTED:
        return ncclInvalidUsage;
    case RONDO_ERROR_SYSTEM:
        return ncclSystemError;
    case RONDO_ERROR_CUDA:
        return ncclUnhandledCudaError;
    case RONDO_ERROR_PEER:
    case RONDO_ERROR_TIMEOUT: /* older clients do not know ncclTimeout */
        return ncclRemoteError;
    case RONDO_ERROR_INTERNAL:
    case RONDO_ERROR_CANCELED: /* no call of NCCL's can be */
        break;
    }
    return ncclInternalError;
}

/* Reports an error that this layer found, as the native library reports its own. */
ncclResult_t refuse(rondo_status status, const char *format, ...)
    __attribute__((format(printf, 2, 3), cold));

#define RETURN_IF_NULL(argument)                                                                   \
    do {                                                                                           \
        if (!(argument)) {                                                                         \
            return refuse(RONDO_ERROR_ARGUMENT, "%s: %s is NULL", __func__, #argument);            \
        }                                                                                          \
    } while (0)

#define RETURN_IF_REFUSED(call)                                                                    \
    do {                                                                                           \
        const ncclResult_t result_of_call = (call);                                                \
        if (result_of_call != ncclSuccess) {                                                       \
            return result_of_call;                                                                 \
        }                                                                                          \
    } while (0)

/* For functions that make no native call which would check it. */
#define RETURN_IF_FOREIGN(comm) RETURN_IF_REFUSED(result_of(rondo_comm_check(native(comm))))

/* Reads an ncclConfig_t of any release, or NULL. `function` is for messages. */
ncclResult_t read_comm_config(const char *function, const ncclConfig_t *given,
                              rondo_comm_config *config);

/* Accepts NULL. No option changes a result, so the caller goes on as if there were none. */
ncclResult_t check_call_config(const char *function, const ncclCollConfig_t *given);
