/* A libnccl.so.2, loaded by its path so that two can be in one process. */
#ifndef RONDO_BENCH_LIBRARY_H
#define RONDO_BENCH_LIBRARY_H

#include "nccl/nccl.h"

#include <limits.h>
#include <stdbool.h>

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

struct library {
    char name[PATH_MAX + 64]; /* what it is, and where */
    void *handle;
    void *native; /* an address in the librondo under it; NULL if it is not Rondo */
    FOR_EACH_NCCL_FUNCTION(NCCL_MEMBER)
};

/* `other` is the library that was loaded before, or NULL. Any failure is fatal. */
void library_load(struct library *library, const char *path, const struct library *other);

_Noreturn void library_fail(const struct library *library, const char *what, ncclResult_t result);

#endif
