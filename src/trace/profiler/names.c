#include "trace/profiler/names.h"

const char *const profiler_function_names[KIND_COUNT] = {[KIND_ALL_REDUCE] = "AllReduce",
                                                         [KIND_REDUCE_SCATTER] = "ReduceScatter",
                                                         [KIND_REDUCE] = "Reduce",
                                                         [KIND_ALL_GATHER] = "AllGather",
                                                         [KIND_BROADCAST] = "Broadcast",
                                                         [KIND_GATHER] = "Gather",
                                                         [KIND_SCATTER] = "Scatter",
                                                         [KIND_ALL_TO_ALL] = "AlltoAll",
                                                         [KIND_BARRIER] = "Barrier",
                                                         [KIND_SEND] = "Send",
                                                         [KIND_RECV] = "Recv"};

const char *const profiler_type_names[TYPE_COUNT] = {[RONDO_INT8] = "ncclInt8",
                                                     [RONDO_INT32] = "ncclInt32",
                                                     [RONDO_UINT32] = "ncclUint32",
                                                     [RONDO_INT64] = "ncclInt64",
                                                     [RONDO_UINT64] = "ncclUint64",
                                                     [RONDO_FLOAT16] = "ncclFloat16",
                                                     [RONDO_FLOAT32] = "ncclFloat32",
                                                     [RONDO_FLOAT64] = "ncclFloat64",
                                                     [RONDO_BFLOAT16] = "ncclBfloat16",
                                                     [RONDO_FLOAT8_E4M3] = "ncclFloat8e4m3",
                                                     [RONDO_FLOAT8_E5M2] = "ncclFloat8e5m2"};
