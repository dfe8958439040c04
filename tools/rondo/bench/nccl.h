/* The backend for any libnccl.so.2. It is loaded by its path, so that two can be in one process. */
#pragma once

#include "nccl/nccl.h"
#include "rondo/bench/library.h"

#include <limits.h>

/* Columns: member, symbol, whether the benchmark always needs it. */
#define FOR_EACH_NCCL_FUNCTION(X)                                                                  \
    X(version, ncclGetVersion, true)                                                               \
    X(error_string, ncclGetErrorString, true)                                                      \
    X(last_error, ncclGetLastError, false)                                                         \
    X(unique_id, ncclGetUniqueId, true)                                                            \
    X(init_rank, ncclCommInitRank, true)                                                           \
    X(destroy, ncclCommDestroy, true)                                                              \
    X(async_error, ncclCommGetAsyncError, true)                                                    \
    X(group_start, ncclGroupStart, true)                                                           \
    X(group_end, ncclGroupEnd, true)                                                               \
    X(all_reduce, ncclAllReduce, true)                                                             \
    X(reduce_scatter, ncclReduceScatter, true)                                                     \
    X(reduce, ncclReduce, true)                                                                    \
    X(all_gather, ncclAllGather, true)                                                             \
    X(broadcast, ncclBroadcast, true)                                                              \
    X(gather, ncclGather, false)                                                                   \
    X(scatter, ncclScatter, false)                                                                 \
    X(all_to_all, ncclAlltoAll, false)                                                             \
    X(send, ncclSend, true)                                                                        \
    X(recv, ncclRecv, true)                                                                        \
    X(op_create, ncclRedOpCreatePreMulSum, true)                                                   \
    X(op_destroy, ncclRedOpDestroy, true)                                                          \
    X(mem_alloc, ncclMemAlloc, false)                                                              \
    X(mem_free, ncclMemFree, false)                                                                \
    X(buffer_register, ncclCommRegister, false)                                                    \
    X(buffer_deregister, ncclCommDeregister, false)                                                \
    X(window_register, ncclCommWindowRegister, false)                                              \
    X(window_deregister, ncclCommWindowDeregister, false)

#define NCCL_MEMBER(member, symbol, is_needed) __typeof__(symbol) *member;

struct nccl_api {
    char name[PATH_MAX + 64]; /* what it is, and where */
    void *native;             /* an address in the librondo under it; NULL if it is not Rondo */
    FOR_EACH_NCCL_FUNCTION(NCCL_MEMBER)
};

/* `other` is the library that was loaded before, or NULL. Any failure is fatal. */
void nccl_api_load(struct nccl_api *api, const char *path, const struct nccl_api *other);

/* The library has its buffers, and no communicator yet. */
struct library *nccl_library_create(struct worker *worker, const struct nccl_api *api);
/* Another of the same library, with buffers of its own. */
struct library *nccl_library_create_like(struct library *library);
void nccl_library_destroy(struct library *library);

/* All workers call these three, in this order, for each communicator. */
void nccl_share_id(struct library *library);
void nccl_connect(struct library *library);
void nccl_disconnect(struct library *library);
