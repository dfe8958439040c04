#include "clients/vllm.h"
#include "support/gpu.h"

#include <stdlib.h>

enum {
    PACKED_ALIGNMENT = 16,
    WITHOUT_TIMING = 2,
    HOST_WORDS = 2 << 20
};

static size_t smaller(size_t a, size_t b) {
    return a < b ? a : b;
}

/* ---- The model ---- */

static char *memory_new(size_t bytes, bool is_from_nccl) {
    char *memory = NULL;
    if (is_from_nccl) {
        CHECK_NCCL(ncclMemAlloc((void **)&memory, bytes));
    } else {
        GPU(cuMemAlloc_v2, &memory, bytes);
    }
    return memory;
}

static void memory_free(char *memory, bool is_from_nccl) {
    if (is_from_nccl) {
        CHECK_NCCL(ncclMemFree(memory));
    } else {
        GPU(cuMemFree_v2, memory);
    }
}

/* vLLM gets its buffers from the caching allocator, which hands out the same ones again. */
struct model model_new(size_t bytes, size_t buffer_bytes, bool is_from_nccl) {
    return (struct model){
        .weights = memory_new(bytes, is_from_nccl),
        .bytes = bytes,
        .buffers = {memory_new(buffer_bytes, is_from_nccl), memory_new(buffer_bytes, is_from_nccl)},
        .buffer_bytes = buffer_bytes,
        .is_from_nccl = is_from_nccl};
}

void model_free(const struct model *model) {
    memory_free(model->weights, model->is_from_nccl);
    for (int i = 0; i < VLLM_BUFFERS; i++) {
        memory_free(model->buffers[i], model->is_from_nccl);
    }
}

/* With buffers of 1 GiB, a layer is like one of 8 billion 16-bit weights, with two small tensors.
 */
static size_t tensor_bytes(const struct model *model, size_t tensor, size_t start) {
    static const size_t mebibytes[] = {32, 8, 8, 32, 0, 112, 112, 112, 0};
    const size_t small_bytes = 8190; /* so that the next tensor needs padding */
    const size_t bytes = mebibytes[tensor % LENGTH(mebibytes)] * (model->buffer_bytes / 2048 * 2);
    return smaller(bytes > 0 ? bytes : small_bytes, model->bytes - start);
}

uint64_t weight_word(size_t index, int version) {
    return (index + 1) * UINT64_C(0x9E3779B97F4A7C15) + (uint64_t)version * 0x0101010101010101;
}

void model_fill(const struct vllm *vllm, const struct model *model, int version) {
    uint64_t *words = malloc(HOST_WORDS * sizeof *words);
    CHECK(words);
    for (size_t first = 0; first < model->bytes / sizeof *words; first += HOST_WORDS) {
        const size_t count = smaller(HOST_WORDS, model->bytes / sizeof *words - first);
        for (size_t i = 0; i < count; i++) {
            words[i] = weight_word(first + i, version);
        }
        GPU(cuMemcpyAsync, model->weights + first * sizeof *words, words, count * sizeof *words,
            vllm->compute_stream);
        GPU(cuStreamSynchronize, vllm->compute_stream);
    }
    free(words);
}

void model_check(const struct vllm *vllm, const struct model *model, int version) {
    uint64_t *words = calloc(HOST_WORDS, sizeof *words);
    CHECK(words);
    for (size_t first = 0; first < model->bytes / sizeof *words; first += HOST_WORDS) {
        const size_t count = smaller(HOST_WORDS, model->bytes / sizeof *words - first);
        GPU(cuMemcpyAsync, words, model->weights + first * sizeof *words, count * sizeof *words,
            vllm->compute_stream);
        GPU(cuStreamSynchronize, vllm->compute_stream);
        for (size_t i = 0; i < count; i++) {
            CHECK_THAT(words[i] == weight_word(first + i, version),
                       "the weights are wrong at byte %zu", (first + i) * sizeof *words);
        }
    }
    free(words);
}

/* ---- Packing ---- */

struct cursor {
    size_t tensor;
    size_t tensor_start;
    size_t position; /* in the weights */
};

/*
 * Moves the cursor over the tensors of one buffer, and gives the bytes that they take there. A
 * tensor may continue in the next buffer. With a stream, it also copies them in or out.
 */
static size_t pass_buffer(const struct model *model, struct cursor *cursor, char *buffer,
                          enum role role, cudaStream_t stream) {
    size_t used = 0;
    while (cursor->position < model->bytes) {
        const size_t offset = (used + PACKED_ALIGNMENT - 1) / PACKED_ALIGNMENT * PACKED_ALIGNMENT;
        if (offset >= model->buffer_bytes) {
            break;
        }
        const size_t tensor_end =
            cursor->tensor_start + tensor_bytes(model, cursor->tensor, cursor->tensor_start);
        const size_t bytes = smaller(tensor_end - cursor->position, model->buffer_bytes - offset);
        char *weights = model->weights + cursor->position;
        if (stream && role == TRAINER) {
            GPU(cuMemcpyAsync, buffer + offset, weights, bytes, stream);
        } else if (stream) {
            GPU(cuMemcpyAsync, weights, buffer + offset, bytes, stream);
        }
        used = offset + bytes;
        cursor->position += bytes;
        if (cursor->position == tensor_end) {
            *cursor = (struct cursor){cursor->tensor + 1, tensor_end, tensor_end};
        }
    }
    return used;
}

/* ---- Weight syncs ---- */

void vllm_broadcast(const struct vllm *vllm, char *data, size_t bytes, cudaStream_t stream) {
    CHECK_NCCL(ncclBroadcast(vllm->role == TRAINER ? data : NULL, data, bytes, ncclUint8, TRAINER,
                             vllm->comm, stream));
}

static void *event_new(void) {
    void *event = NULL;
    GPU(cuEventCreate, &event, WITHOUT_TIMING);
    return event;
}

static void wait_for_stream(cudaStream_t waiting, cudaStream_t other) {
    void *event = event_new();
    GPU(cuEventRecord, event, other);
    GPU(cuStreamWaitEvent, waiting, event, 0);
    GPU(cuEventDestroy_v2, event);
}

static void send_buffer(const struct vllm *vllm, const struct model *model, struct cursor *cursor,
                        int slot, void *is_free) {
    char *buffer = model->buffers[slot];
    cudaStream_t stream = vllm->buffer_streams[slot];
    const size_t bytes = pass_buffer(model, cursor, buffer, TRAINER, vllm->compute_stream);
    wait_for_stream(stream, vllm->compute_stream);
    vllm_broadcast(vllm, buffer, bytes, stream);
    GPU(cuEventRecord, is_free, stream);
}

static void receive_buffer(const struct vllm *vllm, const struct model *model,
                           struct cursor *cursor, int slot, void *is_free) {
    char *buffer = model->buffers[slot];
    cudaStream_t stream = vllm->buffer_streams[slot];
    struct cursor ahead = *cursor;
    vllm_broadcast(vllm, buffer, pass_buffer(model, &ahead, buffer, SERVER, NULL), stream);
    wait_for_stream(vllm->unpack_stream, stream);
    pass_buffer(model, cursor, buffer, SERVER, vllm->unpack_stream);
    GPU(cuEventRecord, is_free, vllm->unpack_stream);
}

/* The buffers take turns, and the CPU waits until the next one is free. */
void sync_packed(const struct vllm *vllm, const struct model *model) {
    void *is_free[VLLM_BUFFERS] = {event_new(), event_new()};
    wait_for_stream(vllm->unpack_stream, vllm->compute_stream);
    struct cursor cursor = {0};
    for (int slot = 0; cursor.position < model->bytes; slot = (slot + 1) % VLLM_BUFFERS) {
        GPU(cuEventSynchronize, is_free[slot]);
        if (vllm->role == TRAINER) {
            send_buffer(vllm, model, &cursor, slot, is_free[slot]);
        } else {
            receive_buffer(vllm, model, &cursor, slot, is_free[slot]);
        }
    }
    for (int slot = 0; slot < VLLM_BUFFERS; slot++) {
        GPU(cuEventSynchronize, is_free[slot]);
        GPU(cuEventDestroy_v2, is_free[slot]);
    }
}

/* The server receives each tensor into a temporary one, and loads it from there. */
void sync_each_tensor(const struct vllm *vllm, const struct model *model) {
    cudaStream_t stream = vllm->compute_stream;
    for (size_t tensor = 0, start = 0; start < model->bytes; tensor++) {
        const size_t bytes = tensor_bytes(model, tensor, start);
        char *data = vllm->role == TRAINER ? model->weights + start : model->buffers[0];
        CHECK_NCCL(ncclBroadcast(vllm->role == TRAINER ? data : NULL, data, bytes / 2, ncclBfloat16,
                                 TRAINER, vllm->comm, stream));
        if (vllm->role == SERVER) {
            GPU(cuMemcpyAsync, model->weights + start, data, bytes, stream);
        }
        start += bytes;
    }
    GPU(cuStreamSynchronize, stream);
}
