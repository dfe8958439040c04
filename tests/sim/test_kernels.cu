/* Kernels that try the simulator itself, and that stand for a program's own. */
#include "sim/cuda/on_cpu.cuh"
#include "sim/device_api.h"

#include <assert.h>

extern "C" __global__ void copy_words(uint4 *to, const uint4 *from, size_t count) {
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
        __stcg(to + i, __ldcg(from + i));
    }
}

extern "C" __global__ void poll(const volatile unsigned *word, size_t times) {
    for (size_t i = 0; i < times; i++) {
        (void)*word;
    }
}

/* Each block says that it has come, and stays until the flag is set. */
extern "C" __global__ void occupy(unsigned *arrivals, const volatile unsigned *flag) {
    if (threadIdx.x == 0) {
        atomicAdd(arrivals, 1);
        while (!*flag) {
        }
    }
    __syncthreads();
}

/* The blocks' shared memory holds their values until every block has written its own. */
extern "C" __global__ void reverse_and_vote(unsigned *values, unsigned *votes, unsigned *arrivals) {
    __shared__ unsigned shared[1024];
    unsigned *own = values + blockIdx.x * blockDim.x;
    shared[threadIdx.x] = own[threadIdx.x];
    if (threadIdx.x == 0) {
        atomicAdd(arrivals, 1);
        while (*const_cast<volatile unsigned *>(arrivals) < gridDim.x) {
        }
    }
    __syncthreads();
    const unsigned value = shared[blockDim.x - 1 - threadIdx.x];
    own[threadIdx.x] = value;
    const unsigned ballot = __ballot_sync(~0U, value % 3 == 0);
    if (threadIdx.x % 32 == 0) {
        votes[(blockIdx.x * blockDim.x + threadIdx.x) / 32] = ballot;
    }
}

extern "C" __global__ void copy_struct(char *to, const char *from) {
    memcpy(to, from, 24);
}

/* Two blocks spin, in ways that are no volatile loads, until the third has run. */
extern "C" __global__ void spin_on_a_later_block(unsigned *flag) {
    if (blockIdx.x == 2) {
        *flag = 1;
    }
    while (blockIdx.x == 0 ? atomicAdd(flag, 0) == 0 : __ldcg(flag) == 0) {
        __threadfence();
    }
}

extern "C" __global__ void part_ways() {
    if (threadIdx.x == 0) {
        __syncwarp();
    } else {
        __syncthreads();
    }
}

extern "C" __global__ void require_zero(const unsigned *word) {
    assert(*word == 0);
}

/* ---- What NVIDIA's inline functions do with a device communicator ---- */

template <class T> static T field_of(const dev_comm &comm, size_t offset) {
    T value;
    memcpy(&value, reinterpret_cast<const char *>(&comm) + offset, sizeof value);
    return value;
}

/* `barriers` has a buffer's handle and, above that, the number of barriers. */
static volatile uint32_t *barrier_words(const dev_comm &comm, uint64_t barriers, int peer) {
    const char *window = field_of<const char *>(comm, COMM_RESOURCE_WINDOW);
    const int64_t delta = FIELD(const int *, window, WINDOW_PEER_DELTAS)[peer];
    assert(delta == peer * field_of<int64_t>(comm, COMM_STRIDE));
    char *buffer = field_of<char *>(comm, COMM_FLAT_BASE) + (delta << 32);
    return reinterpret_cast<uint32_t *>(buffer + 128 * size_t{uint32_t(barriers)});
}

/* Each block has a barrier. Its words hold its epoch, and the latest epoch of each peer. */
static void meet_team(const dev_comm &comm, uint64_t barriers) {
    const int rank = field_of<int>(comm, COMM_LSA_RANK);
    const int size = field_of<int>(comm, COMM_LSA_SIZE);
    const size_t count = barriers >> 32;
    const size_t inboxes = 3 * count + blockIdx.x * size;
    volatile uint32_t *own = barrier_words(comm, barriers, rank);
    const uint32_t epoch = own[count + blockIdx.x] + 1;
    __threadfence_system();
    __syncthreads();
    const int peer = threadIdx.x;
    if (peer < size && peer != rank) {
        barrier_words(comm, barriers, peer)[inboxes + rank] = epoch;
        const volatile uint32_t *is_aborted = field_of<uint32_t *>(comm, COMM_ABORT_FLAG);
        while (own[inboxes + peer] < epoch && !*is_aborted) {
        }
    }
    if (threadIdx.x == 0) {
        own[count + blockIdx.x] = epoch;
    }
    __threadfence_system();
    __syncthreads();
}

/* A table has 32 entries, each of a buffer's address, its size and its window. */
static const char *find_window(const dev_comm &comm, const void *buffer) {
    const uint64_t *entry = field_of<const uint64_t *>(comm, COMM_WINDOW_TABLE);
    for (int i = 0; reinterpret_cast<uint64_t>(buffer) - entry[0] >= entry[1]; i++, entry += 3) {
        assert(i < 31);
    }
    return reinterpret_cast<const char *>(entry[2]);
}

static int *peer_buffer(const char *window, int peer) {
    const uint64_t distance = uint64_t{FIELD(uint32_t, window, WINDOW_STRIDE)} * peer << 32;
    return reinterpret_cast<int *>(FIELD(char *, window, WINDOW_FLAT_BASE) + distance);
}

/* An all-reduce in place. Each rank sums a share, and writes that to all. */
extern "C" __global__ void sum_over_team(dev_comm comm, uint64_t barriers, int *buffer, int count) {
    const int rank = field_of<int>(comm, COMM_LSA_RANK);
    const int size = field_of<int>(comm, COMM_LSA_SIZE);
    const char *window = find_window(comm, buffer);
    meet_team(comm, barriers);
    const int threads = gridDim.x * blockDim.x;
    for (int i = rank * threads + blockIdx.x * blockDim.x + threadIdx.x; i < count;
         i += size * threads) {
        int sum = 0;
        for (int peer = 0; peer < size; peer++) {
            sum += peer_buffer(window, peer)[i];
        }
        for (int peer = 0; peer < size; peer++) {
            peer_buffer(window, peer)[i] = sum;
        }
    }
    meet_team(comm, barriers);
}

SIM_KERNELS(SIM_KERNEL(copy_words), SIM_KERNEL(poll), SIM_KERNEL(occupy),
            SIM_KERNEL(reverse_and_vote), SIM_KERNEL(copy_struct),
            SIM_KERNEL(spin_on_a_later_block), SIM_KERNEL(part_ways), SIM_KERNEL(require_zero),
            SIM_KERNEL(sum_over_team));
