/* The version, errors, the log, and NCCL's structs that grow from release to release. */
#include "nccl/mapping.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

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

/* The fields that NCCL checks. Rondo refuses the same values, even where it ignores the field. */
struct bounded_field {
    const char *name;
    size_t offset;
    unsigned since;
    int least;
    int most;
};

#define FIELD(name) #name, offsetof(ncclConfig_t, name)

static const struct bounded_field bounded_fields[] = {
    {FIELD(blocking), NCCL_VERSION(2, 14, 0), 0, 1},
    {FIELD(cgaClusterSize), NCCL_VERSION(2, 17, 0), 0, INT_MAX},
    {FIELD(minCTAs), NCCL_VERSION(2, 17, 0), 1, INT_MAX},
    {FIELD(maxCTAs), NCCL_VERSION(2, 17, 0), 1, INT_MAX},
    {FIELD(splitShare), NCCL_VERSION(2, 18, 0), 0, 1},
    {FIELD(collnetEnable), NCCL_VERSION(2, 27, 0), 0, 1},
    {FIELD(CTAPolicy), NCCL_VERSION(2, 27, 0), 0,
     NCCL_CTA_POLICY_EFFICIENCY | NCCL_CTA_POLICY_ZERO},
    {FIELD(shrinkShare), NCCL_VERSION(2, 27, 0), 0, 1},
    {FIELD(nvlsCTAs), NCCL_VERSION(2, 27, 0), 1, INT_MAX},
    {FIELD(nChannelsPerNetPeer), NCCL_VERSION(2, 28, 0), 1, INT_MAX},
    {FIELD(nvlinkCentricSched), NCCL_VERSION(2, 28, 0), 0, 1},
    {FIELD(graphUsageMode), NCCL_VERSION(2, 29, 0), 0, 2},
    {FIELD(numRmaCtx), NCCL_VERSION(2, 29, 0), 0, INT_MAX},
    {FIELD(maxP2pPeers), NCCL_VERSION(2, 30, 0), 1, INT_MAX},
    {FIELD(graphStreamOrdering), NCCL_VERSION(2, 30, 5), 0, 1},
};

/* Lays the caller's struct, which begins with its size, over ours. */
static void overlay(void *ours, size_t our_size, const void *given) {
    size_t size = 0;
    memcpy(&size, given, sizeof size);
    memcpy(ours, given, size < our_size ? size : our_size);
}

/* A field newer than the caller's release is unset even if the size covers it: it was padding. */
static ncclResult_t check_field(const char *function, const struct bounded_field *field,
                                ncclConfig_t *config) {
    int *value = (int *)((char *)config + field->offset);
    if (config->version < field->since) {
        *value = NCCL_CONFIG_UNDEF_INT;
    }
    if (*value == NCCL_CONFIG_UNDEF_INT || (*value >= field->least && *value <= field->most)) {
        return ncclSuccess;
    }
    const bool low = *value < field->least;
    return refuse(RONDO_ERROR_ARGUMENT, "%s: config->%s is %d, but must be at %s %d", function,
                  field->name, *value, low ? "least" : "most", low ? field->least : field->most);
}

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config) {
    ncclEncryptionConfig_t full = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    if (config) {
        full.magic = 0;
        overlay(&full, sizeof full, config);
    }
    if (full.magic != NCCL_API_MAGIC) {
        return refuse(RONDO_ERROR_ARGUMENT,
                      "%s: config must start from NCCL_ENCRYPTION_CONFIG_INITIALIZER", __func__);
    }
    if (full.mode == NCCL_ENCRYPTION_MODE_NONE) {
        return result_of(rondo_set_encryption(NULL));
    }
    if (full.mode != NCCL_ENCRYPTION_MODE_PSK) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: config->mode is %d, which is no mode", __func__,
                      full.mode);
    }
    if (!full.psk) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: config->psk is NULL", __func__);
    }
    return result_of(rondo_set_encryption(full.psk));
}
EXPORT_TWIN(ncclSetEncryption);

ncclResult_t read_comm_config(const char *function, const ncclConfig_t *given,
                              rondo_comm_config *config) {
    *config = (rondo_comm_config)RONDO_COMM_CONFIG_INIT;
    if (!given) {
        return ncclSuccess;
    }
    ncclConfig_t full = NCCL_CONFIG_INITIALIZER;
    full.magic = 0;
    overlay(&full, sizeof full, given);
    if (full.magic != NCCL_API_MAGIC) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: config must start from NCCL_CONFIG_INITIALIZER",
                      function);
    }
    for (size_t i = 0; i < sizeof bounded_fields / sizeof *bounded_fields; i++) {
        RETURN_IF_REFUSED(check_field(function, &bounded_fields[i], &full));
    }

    if (full.maxCTAs != NCCL_CONFIG_UNDEF_INT) {
        if (full.minCTAs > full.maxCTAs) {
            return refuse(RONDO_ERROR_ARGUMENT, "%s: config->minCTAs is %d, above maxCTAs (%d)",
                          function, full.minCTAs, full.maxCTAs);
        }
        config->max_blocks = full.maxCTAs;
    }
    if (full.blocking != NCCL_CONFIG_UNDEF_INT) {
        config->nonblocking = !full.blocking;
    }
    if (full.version >= NCCL_VERSION(2, 27, 0)) {
        config->name = full.commName;
    }
    return ncclSuccess;
}

ncclResult_t check_call_config(const char *function, const ncclCollConfig_t *given) {
    if (!given) {
        return ncclSuccess;
    }
    ncclCollConfig_t full = {0};
    overlay(&full, sizeof full, given);
    if (full.magic != NCCL_API_MAGIC) {
        return refuse(RONDO_ERROR_ARGUMENT,
                      "%s: config must start from NCCL_COLLCONFIG_INITIALIZER", function);
    }
    /* Other streams would wait on this event, so ignoring it could reorder the caller's work. */
    if (full.version >= NCCL_VERSION(2, 32, 0) && full.launchCompletionEvent) {
        return refuse(RONDO_ERROR_USAGE, "%s: Rondo does not support config->launchCompletionEvent",
                      function);
    }
    return ncclSuccess;
}
