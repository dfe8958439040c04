/*
 * Each rank sums a vector in GPU memory with the others. Ranks share GPUs if there are too few.
 *
 *     rondo run -n 2 build/examples/gpu_all_reduce
 */
#include <cuda_runtime_api.h>
#include <rondo.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    COUNT = 1 << 20
};

static void check(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "%s\n", rondo_last_error());
        exit(1);
    }
}

static void check_cuda(cudaError_t error) {
    if (error != cudaSuccess) {
        fprintf(stderr, "CUDA failed: %s\n", cudaGetErrorString(error));
        exit(1);
    }
}

/* `rondo run` and torchrun number the ranks of each host in LOCAL_RANK. */
static int choose_gpu(void) {
    int count = 0;
    const cudaError_t error = cudaGetDeviceCount(&count);
    if (error != cudaSuccess) {
        fprintf(stderr, "This example needs a GPU, and found none: %s\n",
                cudaGetErrorString(error));
        exit(1);
    }
    const char *local_rank = getenv("LOCAL_RANK");
    return local_rank ? (int)(strtol(local_rank, NULL, 10) % count) : 0;
}

int main(void) {
    const int gpu = choose_gpu();
    static float values[COUNT];
    void *buffer;
    cudaStream_t stream;
    check_cuda(cudaSetDevice(gpu));
    check_cuda(cudaMalloc(&buffer, sizeof values));
    check_cuda(cudaStreamCreate(&stream));

    rondo_comm *comm;
    int rank;
    int size;
    check(rondo_comm_create_from_environment(&comm, gpu, NULL));
    check(rondo_comm_rank(comm, &rank));
    check(rondo_comm_size(comm, &size));
    for (int i = 0; i < COUNT; i++) {
        values[i] = (float)(rank + i % 100);
    }

    /* The all-reduce is queued on the stream like a kernel, after the copy of its input. */
    check_cuda(cudaMemcpyAsync(buffer, values, sizeof values, cudaMemcpyHostToDevice, stream));
    check(rondo_all_reduce(comm, buffer, buffer, COUNT, RONDO_FLOAT32, RONDO_SUM, stream));
    check_cuda(cudaStreamSynchronize(stream));
    check_cuda(cudaMemcpy(values, buffer, sizeof values, cudaMemcpyDeviceToHost));

    int wrong = 0;
    for (int i = 0; i < COUNT; i++) {
        const int expected = size * (size - 1) / 2 + size * (i % 100);
        wrong += values[i] != (float)expected;
    }
    printf("rank %d of %d on GPU %d: %d of %d sums are wrong\n", rank, size, gpu, wrong, COUNT);

    check(rondo_comm_destroy(comm));
    check_cuda(cudaStreamDestroy(stream));
    check_cuda(cudaFree(buffer));
    return wrong == 0 ? 0 : 1;
}
