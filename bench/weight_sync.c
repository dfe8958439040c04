/* Times a weight sync between two unrelated processes on GPU 0, beside a copy on the device. */
#include "clients/vllm.h"
#include "rondo/arguments.h"
#include "rondo/bench/worker.h"
#include "support/gpu.h"
#include "util/clock.h"
#include "util/util.h"

#include <stdio.h>
#include <unistd.h>

enum {
    WARM_UP_ROUNDS = 2,
    MOST_ROUNDS = 99,
    MICROSECONDS_FOR_MAPPING = 200000
};

static size_t model_bytes = (size_t)8 << 30;
static size_t buffer_bytes = VLLM_BUFFER_BYTES;
static int rounds = 7;

typedef void sync_function(const struct vllm *vllm, const struct model *model);

/* The server's process leaves the GPU alone meanwhile. */
static void copy_on_device(const struct vllm *vllm, const struct model *model) {
    for (size_t start = 0; vllm->role == TRAINER && start < model->bytes; start += buffer_bytes) {
        GPU(cuMemcpyAsync, model->buffers[start / buffer_bytes % VLLM_BUFFERS],
            model->weights + start, min_size(buffer_bytes, model->bytes - start),
            vllm->compute_stream);
    }
    GPU(cuStreamSynchronize, vllm->compute_stream);
}

/* vLLM's broadcasts on vLLM's streams, but straight from weights to weights. */
static void broadcast_alone(const struct vllm *vllm, const struct model *model) {
    for (size_t start = 0; start < model->bytes; start += buffer_bytes) {
        vllm_broadcast(vllm, model->weights + start, min_size(buffer_bytes, model->bytes - start),
                       vllm->buffer_streams[start / buffer_bytes % VLLM_BUFFERS]);
    }
    for (int i = 0; i < VLLM_BUFFERS; i++) {
        GPU(cuStreamSynchronize, vllm->buffer_streams[i]);
    }
}

/* In GB/s of weights, from the start of both processes to the end of the later one. */
static double rate_of(sync_function *run, const struct vllm *vllm, const struct model *model) {
    vllm_meet(vllm);
    const int64_t began = clock_now();
    run(vllm, model);
    vllm_meet(vllm);
    return (double)model->bytes / (double)(clock_now() - began);
}

static void clear_server(const struct vllm *vllm, const struct model *model) {
    if (vllm->role == SERVER) {
        GPU(cuMemsetD8Async, model->weights, 0, model->bytes, vllm->compute_stream);
        GPU(cuStreamSynchronize, vllm->compute_stream);
    }
}

static void print_row(const struct vllm *vllm, const struct model *model, sync_function *sync,
                      const char *name) {
    for (int round = 0; round < WARM_UP_ROUNDS; round++) {
        sync(vllm, model);
        usleep(MICROSECONDS_FOR_MAPPING);
    }
    double copies[MOST_ROUNDS];
    double syncs[MOST_ROUNDS];
    for (int round = 0; round < rounds; round++) {
        clear_server(vllm, model);
        copies[round] = rate_of(copy_on_device, vllm, model);
        syncs[round] = rate_of(sync, vllm, model);
    }
    model_check(vllm, model, 1);
    vllm_meet(vllm);
    if (vllm->role == TRAINER) {
        const double rate = median(syncs, rounds);
        const double copy = median(copies, rounds);
        printf("%-13s %-17s %9.1f %9.1f %7.1f%%\n",
               model->is_from_nccl ? "ncclMemAlloc" : "cudaMalloc", name, rate, copy,
               100 * rate / copy);
        fflush(stdout);
    }
}

static void run_worker(void) {
    const struct vllm vllm = vllm_connect();
    if (vllm.role == TRAINER) {
        printf("%-13s %-17s %9s %9s %8s\n", "memory", "sync", "GB/s", "copy GB/s", "of copy");
    }
    for (int is_from_nccl = 0; is_from_nccl <= 1; is_from_nccl++) {
        const struct model model = model_new(model_bytes, buffer_bytes, is_from_nccl);
        if (vllm.role == TRAINER) {
            model_fill(&vllm, &model, 1);
        }
        print_row(&vllm, &model, broadcast_alone, "broadcasts alone");
        print_row(&vllm, &model, sync_packed, "packed");
        print_row(&vllm, &model, sync_each_tensor, "each tensor");
        model_free(&model);
    }
    vllm_disconnect(&vllm);
}

int main(int argc, char **argv) {
    const struct flag flags[] = {
        {0, "bytes", SIZE(&model_bytes), "the size of the weights (8G)"},
        {0, "buffer", SIZE(&buffer_bytes), "the size of each of the two buffers (1G)"},
        {0, "rounds", NUMBER("N", &rounds, 1, MOST_ROUNDS), "the rounds of each row (7)"},
        {0}};
    parse_flags(argc, argv,
                "usage: rondo-weight-sync [OPTIONS]\n\n"
                "Times vLLM's weight sync between two processes on GPU 0, and checks the data.\n",
                flags, ANYWHERE);
    refuse_operands(argv + optind);
    if (model_bytes == 0 || model_bytes % 8 != 0 || buffer_bytes < MIB || buffer_bytes % 16 != 0) {
        die(EXIT_USAGE, "--bytes must be a multiple of 8, and --buffer one of 16, from 1M on");
    }
    if (vllm_is_in_pair()) {
        run_worker();
        return EXIT_SUCCESS;
    }
    int statuses[2];
    vllm_run_pair(argv, statuses);
    return statuses[TRAINER] == 0 && statuses[SERVER] == 0 ? EXIT_SUCCESS : EXIT_FAILURE;
}
