/*
 * A client that makes the calls of vLLM 0.36 for a weight sync, in its order and on its streams. A
 * trainer sends a model to a server on the same GPU. Like vLLM it never asks for an error. It knows
 * nothing but nccl.h.
 */
#pragma once

#include "support/harness.h"

#include <nccl.h>

enum role {
    TRAINER, /* each is the process's rank too */
    SERVER
};

enum {
    VLLM_BUFFERS = 2
};

#define VLLM_BUFFER_BYTES ((size_t)1 << 30)

#define CHECK_NCCL(call) CHECK_THAT((call) == ncclSuccess, "%s: %s", #call, ncclGetLastError(NULL))

/* ---- vllm_processes.c ---- */

/*
 * Executes this program twice with these arguments, and gives the two wait statuses. The processes
 * share no memory and no descriptor but the standard ones, and meet at a socket.
 */
void vllm_run_pair(char *const *arguments, int statuses[2]);

/* Whether this process is one of such a pair. */
bool vllm_is_in_pair(void);

/* One of the two processes. */
struct vllm {
    enum role role;
    int socket; /* for the id, and for what stands for vLLM's requests */
    ncclComm_t comm;
    cudaStream_t compute_stream;
    cudaStream_t buffer_streams[VLLM_BUFFERS];
    cudaStream_t unpack_stream;
};

/* It makes the communicator, and the all-reduce that warms it up. */
struct vllm vllm_connect(void);

/* Returns once the other process has called it too. */
void vllm_meet(const struct vllm *vllm);

/* vLLM ends a communicator by an abort, from a thread of its own. */
void vllm_disconnect(const struct vllm *vllm);

/* ---- vllm_weights.c ---- */

/* Tensors lie end to end, with the proportions of a transformer's layers. */
struct model {
    char *weights;
    size_t bytes; /* a multiple of 8 */
    char *buffers[VLLM_BUFFERS];
    size_t buffer_bytes; /* the tensors' sizes follow it */
    bool is_from_nccl;
};

struct model model_new(size_t bytes, size_t buffer_bytes, bool is_from_nccl);
void model_free(const struct model *model);

/* Each 8 bytes of the weights depend on their place and on the version. */
uint64_t weight_word(size_t index, int version);
void model_fill(const struct vllm *vllm, const struct model *model, int version);
void model_check(const struct vllm *vllm, const struct model *model, int version);

/* Both processes call one of these. They return with their streams idle. */
void sync_packed(const struct vllm *vllm, const struct model *model);
void sync_each_tensor(const struct vllm *vllm, const struct model *model);

/* From the trainer. Only the root passes an input. */
void vllm_broadcast(const struct vllm *vllm, char *data, size_t bytes, cudaStream_t stream);
