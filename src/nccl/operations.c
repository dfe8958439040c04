/* Data calls, operators and groups. The native library checks their arguments. */
#include "nccl/mapping.h"

#define SAME(nccl, rondo) ((int)(nccl) == (int)(rondo))

_Static_assert(SAME(ncclInt8, RONDO_INT8) && SAME(ncclUint8, RONDO_UINT8) &&
                   SAME(ncclInt32, RONDO_INT32) && SAME(ncclUint32, RONDO_UINT32) &&
                   SAME(ncclInt64, RONDO_INT64) && SAME(ncclUint64, RONDO_UINT64) &&
                   SAME(ncclFloat16, RONDO_FLOAT16) && SAME(ncclFloat32, RONDO_FLOAT32) &&
                   SAME(ncclFloat64, RONDO_FLOAT64) && SAME(ncclBfloat16, RONDO_BFLOAT16) &&
                   SAME(ncclFloat8e4m3, RONDO_FLOAT8_E4M3) &&
                   SAME(ncclFloat8e5m2, RONDO_FLOAT8_E5M2),
               "types are passed on as they are");
_Static_assert(SAME(ncclSum, RONDO_SUM) && SAME(ncclProd, RONDO_PROD) && SAME(ncclMax, RONDO_MAX) &&
                   SAME(ncclMin, RONDO_MIN) && SAME(ncclAvg, RONDO_AVG),
               "operators are passed on as they are");

/* Rondo's further types and operators have numbers that NCCL may yet give other meanings. */
static inline ncclResult_t check_type(ncclDataType_t type) {
    if ((unsigned)type >= ncclNumTypes) {
        return refuse(RONDO_ERROR_ARGUMENT, "datatype is %d, which is not a type", (int)type);
    }
    return ncclSuccess;
}

static inline ncclResult_t check_reduction(ncclDataType_t type, ncclRedOp_t op) {
    if ((int)op >= ncclNumOps && (int)op <= RONDO_XOR) {
        return refuse(RONDO_ERROR_ARGUMENT,
                      "op is %d, which is neither built in nor made on this communicator", (int)op);
    }
    return check_type(type);
}

ncclResult_t ncclAllReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_reduction(type, op));
    return result_of(rondo_all_reduce(native(comm), input, output, count, (rondo_type)type,
                                      (rondo_op)op, stream));
}
EXPORT_TWIN(ncclAllReduce);

ncclResult_t ncclReduceScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_reduction(type, op));
    return result_of(rondo_reduce_scatter(native(comm), input, output, count, (rondo_type)type,
                                          (rondo_op)op, stream));
}
EXPORT_TWIN(ncclReduceScatter);

ncclResult_t ncclReduce(const void *input, void *output, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_reduction(type, op));
    return result_of(rondo_reduce(native(comm), input, output, count, (rondo_type)type,
                                  (rondo_op)op, root, stream));
}
EXPORT_TWIN(ncclReduce);

ncclResult_t ncclAllGather(const void *input, void *output, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(
        rondo_all_gather(native(comm), input, output, count, (rondo_type)type, stream));
}
EXPORT_TWIN(ncclAllGather);

ncclResult_t ncclBroadcast(const void *input, void *output, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(
        rondo_broadcast(native(comm), input, output, count, (rondo_type)type, root, stream));
}
EXPORT_TWIN(ncclBroadcast);

ncclResult_t ncclGather(const void *input, void *output, size_t count, ncclDataType_t type,
                        int root, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(
        rondo_gather(native(comm), input, output, count, (rondo_type)type, root, stream));
}
EXPORT_TWIN(ncclGather);

ncclResult_t ncclScatter(const void *input, void *output, size_t count, ncclDataType_t type,
                         int root, ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(
        rondo_scatter(native(comm), input, output, count, (rondo_type)type, root, stream));
}
EXPORT_TWIN(ncclScatter);

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(
        rondo_all_to_all(native(comm), input, output, count, (rondo_type)type, stream));
}
EXPORT_TWIN(ncclAlltoAll);

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
    return ncclBroadcast(buffer, buffer, count, type, root, comm, stream);
}
EXPORT_TWIN(ncclBcast);

ncclResult_t ncclSend(const void *input, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(rondo_send(native(comm), input, count, (rondo_type)type, peer, stream));
}
EXPORT_TWIN(ncclSend);

ncclResult_t ncclRecv(void *output, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
    RETURN_IF_REFUSED(check_type(type));
    return result_of(rondo_recv(native(comm), output, count, (rondo_type)type, peer, stream));
}
EXPORT_TWIN(ncclRecv);

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *scalar, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
    RETURN_IF_NULL(op);
    RETURN_IF_REFUSED(check_type(type));
    if (residence != ncclScalarDevice && residence != ncclScalarHostImmediate) {
        return refuse(
            RONDO_ERROR_ARGUMENT,
            "%s: residence is %d, which is neither ncclScalarDevice nor ncclScalarHostImmediate",
            __func__, (int)residence);
    }
    rondo_op created = 0;
    RETURN_IF_REFUSED(result_of(rondo_op_create_premul_sum(
        native(comm), &created, scalar, (rondo_type)type, residence == ncclScalarDevice)));
    *op = (ncclRedOp_t)created;
    return ncclSuccess;
}
EXPORT_TWIN(ncclRedOpCreatePreMulSum);

ncclResult_t ncclRedOpDestroy(ncclRedOp_t op, ncclComm_t comm) {
    return result_of(rondo_op_destroy(native(comm), (rondo_op)op));
}
EXPORT_TWIN(ncclRedOpDestroy);

ncclResult_t ncclGroupStart(void) {
    return result_of(rondo_group_start());
}
EXPORT_TWIN(ncclGroupStart);

ncclResult_t ncclGroupEnd(void) {
    return result_of(rondo_group_end());
}
EXPORT_TWIN(ncclGroupEnd);

ncclResult_t ncclGroupSimulateEnd(ncclSimInfo_t *info) {
    /* As in NCCL, the group really runs when there is nowhere to put an estimate. */
    if (!info) {
        return ncclGroupEnd();
    }
    double microseconds = NCCL_UNDEF_FLOAT;
    RETURN_IF_REFUSED(result_of(rondo_group_simulate_end(&microseconds)));
    if (info->magic != RONDO_NCCL_SIM_INFO_MAGIC || info->size < sizeof *info) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: info must start from NCCL_SIM_INFO_INITIALIZER",
                      __func__);
    }
    info->estimatedTime = (float)microseconds;
    return ncclSuccess;
}
EXPORT_TWIN(ncclGroupSimulateEnd);

/* ---- The collectives that take options for one call ---- */

ncclResult_t ncclAllReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclAllReduce(input, output, count, type, op, comm, stream);
}
EXPORT_TWIN(ncclAllReduceConfig);

ncclResult_t ncclReduceScatterConfig(const void *input, void *output, size_t count,
                                     ncclDataType_t type, ncclRedOp_t op, ncclComm_t comm,
                                     cudaStream_t stream, const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclReduceScatter(input, output, count, type, op, comm, stream);
}
EXPORT_TWIN(ncclReduceScatterConfig);

ncclResult_t ncclReduceConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclReduce(input, output, count, type, op, root, comm, stream);
}
EXPORT_TWIN(ncclReduceConfig);

ncclResult_t ncclAllGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclAllGather(input, output, count, type, comm, stream);
}
EXPORT_TWIN(ncclAllGatherConfig);

ncclResult_t ncclBroadcastConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                 int root, ncclComm_t comm, cudaStream_t stream,
                                 const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclBroadcast(input, output, count, type, root, comm, stream);
}
EXPORT_TWIN(ncclBroadcastConfig);

ncclResult_t ncclGatherConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                              int root, ncclComm_t comm, cudaStream_t stream,
                              const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclGather(input, output, count, type, root, comm, stream);
}
EXPORT_TWIN(ncclGatherConfig);

ncclResult_t ncclScatterConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                               int root, ncclComm_t comm, cudaStream_t stream,
                               const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclScatter(input, output, count, type, root, comm, stream);
}
EXPORT_TWIN(ncclScatterConfig);

ncclResult_t ncclAlltoAllConfig(const void *input, void *output, size_t count, ncclDataType_t type,
                                ncclComm_t comm, cudaStream_t stream,
                                const ncclCollConfig_t *config) {
    RETURN_IF_REFUSED(check_call_config(__func__, config));
    return ncclAlltoAll(input, output, count, type, comm, stream);
}
EXPORT_TWIN(ncclAlltoAllConfig);
