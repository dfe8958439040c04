/*
 * The NCCL interface, as Rondo's libnccl.so.2 provides it. Names, values and layouts are those of
 * NCCL 2.32, so a program built with this header also runs on NVIDIA's library. It needs no CUDA.
 *
 * The device API is not declared here: it needs NVIDIA's nccl_device.h.
 * docs/reference/nccl.md says what each function does in Rondo.
 */
#ifndef NCCL_H_
#define NCCL_H_

#include <limits.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* Programs count on nccl.h to bring in CUDA's headers, so it does where there are any. */
#if defined(__has_include)
#if __has_include(<cuda_runtime.h>)
#include <cuda_runtime.h>
#ifdef __cplusplus
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#if CUDART_VERSION >= 11080
#include <cuda_fp8.h>
#endif
#endif
#endif
#endif

#ifndef CUDART_VERSION
typedef struct CUstream_st *cudaStream_t;
typedef struct CUevent_st *cudaEvent_t;
#endif

/* ---- Versions ---- */

/* What ncclGetVersion gives, and the version of the structs below. */
#define RONDO_NCCL_ABI_VERSION 23203

/* Programs take 2.28 or later as a promise of nccl_device.h, which Rondo lacks. */
#define NCCL_MAJOR 2
#define NCCL_MINOR 27
#define NCCL_PATCH 7
#define NCCL_SUFFIX ""
#define NCCL_VERSION_CODE 22707

/* Up to 2.8 the minor number had one digit. */
#define NCCL_VERSION(major, minor, patch)                                                          \
    ((major) * ((major) <= 2 && (minor) <= 8 ? 1000 : 10000) + 100 * (minor) + (patch))

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Handles, results, types and operators ---- */

typedef struct ncclComm *ncclComm_t;
typedef struct ncclWindow_vidmem *ncclWindow_t;
typedef struct ncclParamHandle *ncclParamHandle_t;

#define NCCL_COMM_NULL NULL
#define NCCL_UNIQUE_ID_BYTES 128

typedef struct {
    char internal[NCCL_UNIQUE_ID_BYTES];
} ncclUniqueId;

typedef enum {
    ncclSuccess = 0,
    ncclUnhandledCudaError = 1,
    ncclSystemError = 2,
    ncclInternalError = 3,
    ncclInvalidArgument = 4,
    ncclInvalidUsage = 5,
    ncclRemoteError = 6,
    ncclInProgress = 7,
    ncclTimeout = 8,
    ncclNumResults = 9
} ncclResult_t;

typedef enum {
    ncclInt8 = 0,
    ncclUint8 = 1,
    ncclInt32 = 2,
    ncclUint32 = 3,
    ncclInt64 = 4,
    ncclUint64 = 5,
    ncclFloat16 = 6,
    ncclFloat32 = 7,
    ncclFloat64 = 8,
    ncclBfloat16 = 9,
    ncclFloat8e4m3 = 10,
    ncclFloat8e5m2 = 11,
    ncclNumTypes = 12,
    ncclChar = ncclInt8,
    ncclInt = ncclInt32,
    ncclHalf = ncclFloat16,
    ncclFloat = ncclFloat32,
    ncclDouble = ncclFloat64
} ncclDataType_t;

/* Operators from ncclRedOpCreatePreMulSum lie between ncclNumOps and ncclMaxRedOp. */
typedef enum {
    ncclSum = 0,
    ncclProd = 1,
    ncclMax = 2,
    ncclMin = 3,
    ncclAvg = 4,
    ncclNumOps = 5,
    ncclMaxRedOp = INT_MAX
} ncclRedOp_t;

typedef enum {
    ncclScalarDevice = 0,       /* read each time the operation runs */
    ncclScalarHostImmediate = 1 /* copied when the operator is made */
} ncclScalarResidence_t;

typedef enum {
    ncclStatGpuMemSuspend = 0,
    ncclStatGpuMemSuspended = 1,
    ncclStatGpuMemPersist = 2,
    ncclStatGpuMemTotal = 3
} ncclCommMemStat_t;

/* ---- Flags ---- */

#define NCCL_SPLIT_NOCOLOR (-1)

#define NCCL_WIN_DEFAULT 0
#define NCCL_WIN_COLL_SYMMETRIC 1
#define NCCL_WIN_STRICT_ORDERING 2
#define NCCL_WIN_REQUIRED_ALIGNMENT 4096

#define NCCL_CTA_POLICY_DEFAULT 0
#define NCCL_CTA_POLICY_EFFICIENCY 1
#define NCCL_CTA_POLICY_ZERO 2

#define NCCL_SHRINK_DEFAULT 0
#define NCCL_SHRINK_ABORT 1
#define NCCL_REVOKE_DEFAULT 0
#define NCCL_SUSPEND_MEM 1

/* ---- Structs that grow. Start each from its initializer, and leave its first three fields. ----
 */

#define NCCL_API_MAGIC 0xcafebeef
#define RONDO_NCCL_SIM_INFO_MAGIC 0x74685283

#define NCCL_CONFIG_UNDEF_INT INT_MIN
#define NCCL_CONFIG_UNDEF_PTR NULL
#define NCCL_UNDEF_FLOAT (-1.0F)

/* Rondo uses blocking, maxCTAs and commName. */
typedef struct ncclConfig_v23100 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int blocking;
    int cgaClusterSize;
    int minCTAs;
    int maxCTAs;
    const char *netName;
    int splitShare;
    int trafficClass;
    const char *commName;
    int collnetEnable;
    int CTAPolicy;
    int shrinkShare;
    int nvlsCTAs;
    int nChannelsPerNetPeer;
    int nvlinkCentricSched;
    int graphUsageMode;
    int numRmaCtx;
    int maxP2pPeers;
    int graphStreamOrdering;
    int launchOrderImplicit;
    int numRmaSig;
    int rmaEagerInit;
    int hostCftMode;
    int nvlsHostMode;
} ncclConfig_t;

#define NCCL_CONFIG_INITIALIZER                                                                    \
    {                                                                                              \
        sizeof(ncclConfig_t), NCCL_API_MAGIC, RONDO_NCCL_ABI_VERSION, INT_MIN, INT_MIN, INT_MIN,   \
            INT_MIN, NULL, INT_MIN, INT_MIN, NULL, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,    \
            INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN, INT_MIN,       \
            INT_MIN                                                                                \
    }

/* One entry in a list of vendors' own options. */
typedef struct ncclConfigExt {
    struct ncclConfigExt *next;
    struct {
        int vendorId;
        int optionId;
    } key;
    union {
        int i;
        const char *s;
        void *raw;
    } val;
} ncclConfigExt_t;

/* Options for one call. */
typedef struct ncclCollConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    ncclConfigExt_t *ext;
    int minCTAs;
    int maxCTAs;
    int nvlsCTAs;
    int cgaClusterSize;
    const char *algSelection;
    int forceAlgSelection;
    int CTAPolicy;
    uint64_t userProfilerTag;
    cudaEvent_t launchCompletionEvent;
} ncclCollConfig_t;

#define NCCL_COLLCONFIG_INITIALIZER                                                                \
    {                                                                                              \
        sizeof(ncclCollConfig_t), NCCL_API_MAGIC, RONDO_NCCL_ABI_VERSION, NULL, INT_MIN, INT_MIN,  \
            INT_MIN, INT_MIN, NULL, 1, INT_MIN, 0, NULL                                            \
    }

typedef struct ncclSimInfo_v22200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    float estimatedTime; /* microseconds */
} ncclSimInfo_t;

#define NCCL_SIM_INFO_INITIALIZER                                                                  \
    { sizeof(ncclSimInfo_t), RONDO_NCCL_SIM_INFO_MAGIC, RONDO_NCCL_ABI_VERSION, NCCL_UNDEF_FLOAT }

typedef enum {
    NCCL_ENCRYPTION_MODE_NONE = 0,
    NCCL_ENCRYPTION_MODE_PSK = 1
} ncclEncryptionMode_t;

typedef struct ncclEncryptionConfig_v23200 {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int mode;
    const char *psk; /* a random text of at least 32 bytes, the same in all ranks */
} ncclEncryptionConfig_t;

#define NCCL_ENCRYPTION_CONFIG_INITIALIZER                                                         \
    {                                                                                              \
        sizeof(ncclEncryptionConfig_t), NCCL_API_MAGIC, RONDO_NCCL_ABI_VERSION,                    \
            NCCL_ENCRYPTION_MODE_NONE, NULL                                                        \
    }

typedef struct ncclCommProperties {
    size_t size;
    unsigned int magic;
    unsigned int version;
    int rank;
    int nRanks;
    int cudaDev;
    int nvmlDev;
    bool deviceApiSupport;
    bool multimemSupport;
    int ginType;
    int nLsaTeams;
    bool hostRmaSupport;
    int railedGinType;
    uint64_t commHash;
    int ginMinStride;
    int ginConnectionType;
    bool ginSupport[64];
    size_t devCommRuntimeVersionSize;
    bool cftSupport;
    bool cftMulticastSupport;
    bool cftCountedSupport;
} ncclCommProperties_t;

#define NCCL_COMM_PROPERTIES_INITIALIZER                                                           \
    {                                                                                              \
        sizeof(ncclCommProperties_t), NCCL_API_MAGIC, RONDO_NCCL_ABI_VERSION, 0, 0, 0, 0, 0, 0, 0, \
            0, 0, 0, 0, 0, 0, {0}, 0, 0, 0, 0                                                      \
    }

/* So many more signals from one peer. */
typedef struct {
    int opCnt;
    int peer;
    int sigIdx;
    int ctx;
} ncclWaitSignalDesc_t;

#pragma GCC visibility push(default)

/* ---- The library ---- */

ncclResult_t ncclGetVersion(int *version);
const char *ncclGetErrorString(ncclResult_t result);

/* The text of the latest error. `comm` is not used and may be NULL. */
const char *ncclGetLastError(ncclComm_t comm);

/* ---- Making and ending communicators ---- */

ncclResult_t ncclGetUniqueId(ncclUniqueId *id);
ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank);
ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config);

/* Every rank passes the same ids in the same order. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nids,
                                      ncclUniqueId *ids, ncclConfig_t *config);

/* Makes every rank in this process. With NULL `devices`, rank i is on device i. */
ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices);

/* Ranks of one color form a child, ordered by key. What `config` leaves unset is inherited. */
ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config);

/* Only the ranks that remain call it. NCCL_SHRINK_ABORT first ends what `comm` waits for. */
ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child,
                            ncclConfig_t *config, int flags);

/*
 * One rank of `comm` gets an id and passes it to ncclCommGrow, where the others pass NULL. They all
 * give -1 as `rank`. A new rank passes a NULL `comm`, that id, and its rank.
 */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id);
ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
                          ncclComm_t *child, ncclConfig_t *config);

/* Ends this rank's waits. `comm` can then only be split, shrunk, grown, destroyed or aborted. */
ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags);

ncclResult_t ncclCommFinalize(ncclComm_t comm);
ncclResult_t ncclCommDestroy(ncclComm_t comm);
ncclResult_t ncclCommAbort(ncclComm_t comm);

/* ---- Queries ---- */

ncclResult_t ncclCommCount(ncclComm_t comm, int *count);
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank);

/* Gives -1 for a host communicator. */
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device);

/* Puts ncclSuccess, ncclInProgress or the communicator's first error in `state`. */
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state);

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties);

/* ---- Memory ---- */

ncclResult_t ncclMemAlloc(void **memory, size_t bytes);
ncclResult_t ncclMemFree(void *memory);
ncclResult_t ncclCommRegister(ncclComm_t comm, void *buffer, size_t bytes, void **handle);
ncclResult_t ncclCommDeregister(ncclComm_t comm, void *handle);
ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *buffer, size_t bytes,
                                    ncclWindow_t *window, int flags);
ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window);
ncclResult_t ncclWinGetUserPtr(ncclComm_t comm, ncclWindow_t window, void **buffer);

/* Every rank calls them. In between, the communicator holds almost no device memory. */
ncclResult_t ncclCommSuspend(ncclComm_t comm, int flags);
ncclResult_t ncclCommResume(ncclComm_t comm);
ncclResult_t ncclCommMemStats(ncclComm_t comm, ncclCommMemStat_t stat, uint64_t *value);

/* ---- Operators ---- */

/* A sum in which this rank's input is first multiplied by `*scalar`. */
ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm);
ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm);

/* ---- Data. Where a buffer has a block for each rank, `count` is the elements in one block. ----
 */

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream);
ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream);

/* ---- The same collectives with options. `config` may be NULL. ---- */

ncclResult_t ncclAllReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclReduceScatterConfig(const void *input, void *output, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config);
ncclResult_t ncclReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclAllGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclBroadcastConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config);
ncclResult_t ncclGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config);
ncclResult_t ncclScatterConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t *config);
ncclResult_t ncclAlltoAllConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config);

/* ---- One-sided calls. `index` is below 16, `context` below 4, and `flags` 0. ---- */

/* `offset` is in bytes. */
ncclResult_t ncclPutSignal(const void *input, size_t count, ncclDataType_t type, int peer,
                           ncclWindow_t window, size_t offset, int index, int context,
                           unsigned flags, ncclComm_t comm, cudaStream_t stream);
ncclResult_t ncclSignal(int peer, int index, int context, unsigned flags, ncclComm_t comm,
                        cudaStream_t stream);
ncclResult_t ncclWaitSignal(int count, ncclWaitSignalDesc_t *waits, ncclComm_t comm,
                            cudaStream_t stream);

/* ---- Groups. A thread's calls are queued, and run together at the outermost end. ---- */

ncclResult_t ncclGroupStart(void);
ncclResult_t ncclGroupEnd(void);

/* Ends the group without running it, and estimates its time. */
ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info);

/* ---- Encryption between hosts, for the ids and communicators that the process makes next ---- */

ncclResult_t ncclSetEncryption(const ncclEncryptionConfig_t *config);

/* ---- Settings. A key is the name of a variable, such as NCCL_DEBUG or RONDO_TIMEOUT. ---- */

/* The handle needs no freeing. */
ncclResult_t ncclParamBind(ncclParamHandle_t *handle, const char *key);

/* For flags and whole numbers that fit the type. */
ncclResult_t ncclParamGetI8(ncclParamHandle_t handle, int8_t *value);
ncclResult_t ncclParamGetI16(ncclParamHandle_t handle, int16_t *value);
ncclResult_t ncclParamGetI32(ncclParamHandle_t handle, int32_t *value);
ncclResult_t ncclParamGetI64(ncclParamHandle_t handle, int64_t *value);
ncclResult_t ncclParamGetU8(ncclParamHandle_t handle, uint8_t *value);
ncclResult_t ncclParamGetU16(ncclParamHandle_t handle, uint16_t *value);
ncclResult_t ncclParamGetU32(ncclParamHandle_t handle, uint32_t *value);
ncclResult_t ncclParamGetU64(ncclParamHandle_t handle, uint64_t *value);

/* The bytes of an int32_t for a flag or a whole number, and else the text with its zero. */
ncclResult_t ncclParamGet(ncclParamHandle_t handle, void *value, int capacity, int *length);

/* The text lasts until this thread calls the same function again. */
ncclResult_t ncclParamGetStr(ncclParamHandle_t handle, const char **value);
ncclResult_t ncclParamGetParameter(const char *key, const char **value, int *length);

ncclResult_t ncclParamGetAllParameterKeys(const char ***table, int *count);

/* Writes a line KEY=VALUE for each to stdout. */
void ncclParamDumpAll(void);

/* ---- In Rondo this returns ncclInvalidUsage. ---- */

#pragma GCC visibility pop

#ifdef __cplusplus
}
#endif

#endif
