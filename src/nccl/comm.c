/* Making, asking about and ending communicators. An ncclComm_t is a rondo_comm pointer. */
#include "nccl/mapping.h"

_Static_assert(sizeof(ncclUniqueId) == sizeof(rondo_unique_id), "ids are passed on as they are");
_Static_assert(NCCL_SPLIT_NOCOLOR == RONDO_NO_COLOR, "colors are passed on as they are");

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    return result_of(rondo_unique_id_create((rondo_unique_id *)id));
}
EXPORT_TWIN(ncclGetUniqueId);

static ncclResult_t create(const char *function, ncclComm_t *comm, int nranks,
                           const ncclUniqueId *id, int rank, const ncclConfig_t *given) {
    rondo_comm_config config;
    RETURN_IF_REFUSED(read_comm_config(function, given, &config));
    return result_of(rondo_comm_create((rondo_comm **)comm, (const rondo_unique_id *)id, rank,
                                       nranks, RONDO_DEVICE_AUTO, &config));
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank) {
    return create(__func__, comm, nranks, &id, rank, NULL);
}
EXPORT_TWIN(ncclCommInitRank);

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return create(__func__, comm, nranks, &id, rank, config);
}
EXPORT_TWIN(ncclCommInitRankConfig);

/* Further ids only spread NCCL's load. All ranks list the same ones, so the first is enough. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nids,
                                      ncclUniqueId *ids, ncclConfig_t *config) {
    RETURN_IF_NULL(ids);
    if (nids < 1 || nids > nranks) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: nids is %d, but must be from 1 to nranks (%d)",
                      __func__, nids, nranks);
    }
    return create(__func__, comm, nranks, &ids[0], rank, config);
}
EXPORT_TWIN(ncclCommInitRankScalable);

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices) {
    /* Natively a negative device has a meaning. Here it is a mistake. */
    for (int i = 0; devices && i < nranks; i++) {
        if (devices[i] < 0) {
            return refuse(RONDO_ERROR_ARGUMENT, "%s: devices[%d] is %d, which is no CUDA device",
                          __func__, i, devices[i]);
        }
    }
    int gpus = 0;
    rondo_status status = rondo_gpu_count(&gpus);
    if (status == RONDO_OK) {
        status = rondo_comm_create_all((rondo_comm **)comms, nranks, gpus > 0 ? devices : NULL);
    }
    return result_of(status);
}
EXPORT_TWIN(ncclCommInitAll);

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config) {
    rondo_comm_config child_config;
    RETURN_IF_REFUSED(read_comm_config(__func__, config, &child_config));
    return result_of(rondo_comm_split(native(comm), color, key, (rondo_comm **)child,
                                      config ? &child_config : NULL));
}
EXPORT_TWIN(ncclCommSplit);

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child,
                            ncclConfig_t *config, int flags) {
    rondo_comm_config child_config;
    RETURN_IF_REFUSED(read_comm_config(__func__, config, &child_config));
    return result_of(rondo_comm_shrink(native(comm), excluded, nexcluded,
                                       flags & NCCL_SHRINK_ABORT ? RONDO_SHRINK_REVOKE : 0,
                                       (rondo_comm **)child, &child_config));
}
EXPORT_TWIN(ncclCommShrink);

ncclResult_t ncclCommRevoke(ncclComm_t comm, int flags) {
    if (comm && flags != NCCL_REVOKE_DEFAULT) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: flags is %d, but must be NCCL_REVOKE_DEFAULT",
                      __func__, flags);
    }
    return result_of(rondo_comm_revoke(native(comm)));
}
EXPORT_TWIN(ncclCommRevoke);

ncclResult_t ncclCommFinalize(ncclComm_t comm) {
    return result_of(rondo_comm_finalize(native(comm)));
}
EXPORT_TWIN(ncclCommFinalize);

ncclResult_t ncclCommDestroy(ncclComm_t comm) {
    return result_of(rondo_comm_destroy(native(comm)));
}
EXPORT_TWIN(ncclCommDestroy);

ncclResult_t ncclCommAbort(ncclComm_t comm) {
    return result_of(rondo_comm_abort(native(comm)));
}
EXPORT_TWIN(ncclCommAbort);

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) {
    return result_of(rondo_comm_size(native(comm), count));
}
EXPORT_TWIN(ncclCommCount);

ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) {
    return result_of(rondo_comm_rank(native(comm), rank));
}
EXPORT_TWIN(ncclCommUserRank);

ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) {
    return result_of(rondo_comm_device(native(comm), device));
}
EXPORT_TWIN(ncclCommCuDevice);

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *state) {
    RETURN_IF_FOREIGN(comm);
    RETURN_IF_NULL(state);
    *state = result_of(rondo_comm_error(native(comm)));
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommGetAsyncError);
