/* The collectives that take options for one call. */
#include "nccl/config.h"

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
