#include "clients/torch_group.h"
#include "support/gpu.h"

/* Makes `call` the whole of an operation. It may use `comm` and `stream`. */
#define RETURN_WORK_OF(group, is_async, call)                                                      \
    do {                                                                                           \
        struct work *work = work_begin(group, is_async);                                           \
        if (!work) {                                                                               \
            return NULL;                                                                           \
        }                                                                                          \
        ncclComm_t comm = (group)->comm;                                                           \
        cudaStream_t stream = work->stream;                                                        \
        return work_end(work, call, __func__);                                                     \
    } while (0)

static ncclResult_t first_error(ncclResult_t earlier, ncclResult_t later) {
    return earlier == ncclSuccess || earlier == ncclInProgress ? later : earlier;
}

/* The group is closed even if a call in it has failed. */
static ncclResult_t end_group(ncclResult_t result) {
    return first_error(result, ncclGroupEnd());
}

#define IN_A_GROUP(call) (CHECK_EQUAL(ncclGroupStart(), ncclSuccess), end_group(call))

static ncclRedOp_t operator_new(ncclComm_t comm, float factor) {
    ncclRedOp_t op = ncclSum;
    if (factor != 1) {
        CHECK_EQUAL(
            ncclRedOpCreatePreMulSum(&op, &factor, ncclFloat32, ncclScalarHostImmediate, comm),
            ncclSuccess);
    }
    return op;
}

static void operator_free(ncclComm_t comm, ncclRedOp_t op) {
    if (op != ncclSum) {
        CHECK_EQUAL(ncclRedOpDestroy(op, comm), ncclSuccess);
    }
}

/* ---- Operations on single tensors ---- */

static ncclResult_t all_reduce(float *tensor, size_t count, float factor, ncclComm_t comm,
                               cudaStream_t stream) {
    const ncclRedOp_t op = operator_new(comm, factor);
    const ncclResult_t result = ncclAllReduce(tensor, tensor, count, ncclFloat32, op, comm, stream);
    operator_free(comm, op);
    return result;
}

struct work *torch_all_reduce(struct group *group, float *tensor, size_t count, float factor,
                              bool is_async) {
    RETURN_WORK_OF(group, is_async, all_reduce(tensor, count, factor, comm, stream));
}

struct work *torch_broadcast(struct group *group, float *tensor, size_t count, int root) {
    RETURN_WORK_OF(group, false, ncclBcast(tensor, count, ncclFloat32, root, comm, stream));
}

struct work *torch_reduce(struct group *group, float *tensor, size_t count, int root) {
    float *output = group->rank == root ? tensor : NULL;
    RETURN_WORK_OF(group, false,
                   ncclReduce(tensor, output, count, ncclFloat32, ncclSum, root, comm, stream));
}

struct work *torch_all_gather_single(struct group *group, float *output, const float *input,
                                     size_t count) {
    RETURN_WORK_OF(group, true, ncclAllGather(input, output, count, ncclFloat32, comm, stream));
}

struct work *torch_reduce_scatter_single(struct group *group, float *output, const float *input,
                                         size_t count) {
    RETURN_WORK_OF(group, true,
                   ncclReduceScatter(input, output, count, ncclFloat32, ncclSum, comm, stream));
}

struct work *torch_all_to_all_single(struct group *group, float *output, const float *input,
                                     size_t count) {
    RETURN_WORK_OF(group, false, ncclAlltoAll(input, output, count, ncclFloat32, comm, stream));
}

struct work *torch_send(struct group *group, const float *tensor, size_t count, int peer) {
    RETURN_WORK_OF(group, true,
                   IN_A_GROUP(ncclSend(tensor, count, ncclFloat32, peer, comm, stream)));
}

struct work *torch_recv(struct group *group, float *tensor, size_t count, int peer) {
    RETURN_WORK_OF(group, true,
                   IN_A_GROUP(ncclRecv(tensor, count, ncclFloat32, peer, comm, stream)));
}

bool torch_barrier(struct group *group) {
    if (!group->barrier_tensor) {
        group->barrier_tensor = tensor_new(1);
    }
    if (!work_wait(torch_all_reduce(group, group->barrier_tensor, 1, 1, false))) {
        return false;
    }
    GPU(cuStreamSynchronize, torch_current_stream);
    return true;
}

/* ---- One-sided operations, which all use the first signal of the first context ---- */

struct work *torch_put(struct group *group, const float *tensor, size_t count, int peer,
                       ncclWindow_t window, size_t offset) {
    RETURN_WORK_OF(group, true,
                   IN_A_GROUP(ncclPutSignal(tensor, count, ncclFloat32, peer, window,
                                            offset * sizeof *tensor, 0, 0, 0, comm, stream)));
}

struct work *torch_signal(struct group *group, int peer) {
    RETURN_WORK_OF(group, false, IN_A_GROUP(ncclSignal(peer, 0, 0, 0, comm, stream)));
}

struct work *torch_wait_signal(struct group *group, int peer) {
    ncclWaitSignalDesc_t wait = {.opCnt = 1, .peer = peer};
    RETURN_WORK_OF(group, false, IN_A_GROUP(ncclWaitSignal(1, &wait, comm, stream)));
}

/* ---- Operations on lists, which are groups with a call for each rank ---- */

static ncclResult_t broadcast_from_each(const struct group *group,
                                        const struct tensor_list *outputs, const float *input,
                                        ncclComm_t comm, cudaStream_t stream) {
    ncclResult_t result = ncclSuccess;
    for (int root = 0; root < group->size; root++) {
        float *output = outputs->tensors[root];
        result = first_error(result,
                             ncclBroadcast(root == group->rank ? input : output, output,
                                           outputs->counts[root], ncclFloat32, root, comm, stream));
    }
    return result;
}

struct work *torch_all_gather(struct group *group, const struct tensor_list *outputs,
                              const float *input) {
    RETURN_WORK_OF(group, false,
                   IN_A_GROUP(broadcast_from_each(group, outputs, input, comm, stream)));
}

/* Each operator is destroyed before the group ends. */
static ncclResult_t reduce_to_each(const struct group *group, float *output,
                                   const struct tensor_list *inputs, float factor, ncclComm_t comm,
                                   cudaStream_t stream) {
    ncclResult_t result = ncclSuccess;
    for (int root = 0; root < group->size; root++) {
        const ncclRedOp_t op = operator_new(comm, factor);
        result = first_error(result,
                             ncclReduce(inputs->tensors[root], root == group->rank ? output : NULL,
                                        inputs->counts[root], ncclFloat32, op, root, comm, stream));
        operator_free(comm, op);
    }
    return result;
}

struct work *torch_reduce_scatter(struct group *group, float *output,
                                  const struct tensor_list *inputs, float factor) {
    RETURN_WORK_OF(group, true,
                   IN_A_GROUP(reduce_to_each(group, output, inputs, factor, comm, stream)));
}

static ncclResult_t exchange_with_each(const struct group *group, const struct tensor_list *outputs,
                                       const struct tensor_list *inputs, ncclComm_t comm,
                                       cudaStream_t stream) {
    ncclResult_t result = ncclSuccess;
    for (int peer = 0; peer < group->size; peer++) {
        result = first_error(result, ncclSend(inputs->tensors[peer], inputs->counts[peer],
                                              ncclFloat32, peer, comm, stream));
        result = first_error(result, ncclRecv(outputs->tensors[peer], outputs->counts[peer],
                                              ncclFloat32, peer, comm, stream));
    }
    return result;
}

struct work *torch_all_to_all(struct group *group, const struct tensor_list *outputs,
                              const struct tensor_list *inputs) {
    RETURN_WORK_OF(group, true,
                   IN_A_GROUP(exchange_with_each(group, outputs, inputs, comm, stream)));
}
