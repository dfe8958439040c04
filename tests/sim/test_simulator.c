/* The simulator itself: what it runs, what it counts, and what it must not let pass. */
#include "sim/launch.h"
#include "sim/machine.h"
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)

enum {
    OUT_OF_MEMORY = 2,
    NO_PEER_ACCESS = 217,
    INVALID_HANDLE = 400,
    NOT_READY = 600,
    ASSERTION_FAILED = 710,
    FORBIDDEN_BY_CAPTURE = 900,
    CAPTURE_FAILED = 901,
    WORD_BYTES = 16,
    THREADS = 256,
    BLOCKS_PER_SM = SIM_THREADS_PER_SM / THREADS,
    SETTLING_MS = 100 /* in which what must not run would have */
};

typedef struct {
    char bytes[64];
} ipc_handle;

static void make_machine(int gpus, enum sim_link links) {
    const struct sim_description description = sim_describe(gpus, links);
    machine_create(&description);
}

static void copy_by_kernel(void *to, const void *from, size_t bytes) {
    size_t words = bytes / WORD_BYTES;
    launch_test_kernel("copy_words", 3, THREADS, NULL,
                       (void *[]){(void *)&to, (void *)&from, &words});
    GPU(cuStreamSynchronize, NULL);
}

static char *memory_of(enum memory memory) {
    return workspace_new(memory, 2 * MIB).base;
}

/* It ends in the other GPU's context. */
static char *memory_of_a_peer(enum memory memory, bool enables_access) {
    void *context = NULL;
    gpu_enter(1);
    GPU(cuCtxGetCurrent, &context);
    char *made = memory_of(memory);
    gpu_enter(0);
    if (enables_access) {
        GPU(cuCtxEnablePeerAccess, context, 0);
    }
    return made;
}

static void *shared_page(void) {
    void *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(page != MAP_FAILED);
    return page;
}

static pid_t start_process(void (*body)(void)) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        body();
        _exit(0);
    }
    return child;
}

static int wait_status_of(pid_t child) {
    int status;
    CHECK(waitpid(child, &status, 0) == child);
    return status;
}

static void expect_failure(void (*body)(void), const char *words) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    const int status = wait_status_of(start_process(body));
    CHECK_CONTAINS(capture_end(capture), words);
    CHECK(WIFSIGNALED(status) && WTERMSIG(status) == SIGABRT);
}

/* ---- Kernels ---- */

static void reverse_and_vote(void) {
    enum {
        BLOCKS = 5,
        BLOCK_THREADS = 96,
        COUNT = BLOCKS * BLOCK_THREADS
    };
    gpu_enter(0);
    unsigned *values = (unsigned *)memory_of(MEMORY_PINNED);
    unsigned *votes = values + COUNT;
    unsigned *arrivals = votes + COUNT;
    for (unsigned i = 0; i < COUNT; i++) {
        values[i] = i;
    }
    launch_test_kernel("reverse_and_vote", BLOCKS, BLOCK_THREADS, NULL,
                       (void *[]){(void *)&values, (void *)&votes, (void *)&arrivals});
    GPU(cuStreamSynchronize, NULL);
    for (unsigned i = 0; i < COUNT; i++) {
        const unsigned expected = i - i % BLOCK_THREADS + (BLOCK_THREADS - 1 - i % BLOCK_THREADS);
        CHECK_EQUAL(values[i], expected);
        CHECK_EQUAL(votes[i / 32] >> i % 32 & 1, expected % 3 == 0);
    }
}

static void blocks_have_their_own_barriers_and_shared_memory(void) {
    struct sim_description description = sim_describe(1, SIM_NVLINK);
    for (; description.delay_seed < 4; description.delay_seed++) {
        machine_create(&description);
        CHECK_EQUAL(wait_status_of(start_process(reverse_and_vote)), 0);
    }
}

static void a_thread_that_spins_lets_other_blocks_run(void) {
    gpu_enter(0);
    unsigned *flag = (unsigned *)memory_of(MEMORY_PINNED);
    launch_test_kernel("spin_on_a_later_block", 3, 1, NULL, (void *[]){(void *)&flag});
    GPU(cuStreamSynchronize, NULL);
    CHECK_EQUAL(*flag, 1);
}

static void new_device_memory_is_not_zeroed(void) {
    gpu_enter(0);
    char *pinned = memory_of(MEMORY_PINNED);
    copy_by_kernel(pinned, memory_of(MEMORY_DEVICE), WORD_BYTES);
    CHECK(pinned[0] != 0);
}

static void part_ways(void) {
    gpu_enter(0);
    launch_test_kernel("part_ways", 1, THREADS, NULL, NULL);
    GPU(cuStreamSynchronize, NULL);
}

static void threads_at_different_barriers_fail(void) {
    expect_failure(part_ways, "part_ways wait at different barriers");
}

static void an_assertion_fails_its_context_alone(void) {
    gpu_enter(0);
    unsigned *words = (unsigned *)memory_of(MEMORY_PINNED);
    words[0] = 1;
    const struct capture capture = capture_begin(STDERR_FILENO);
    launch_test_kernel("require_zero", 2, THREADS, NULL, (void *[]){(void *)&words});
    GPU_RESULT(cuMemsetD32Async, words + 1, 7, 1, NULL);
    const int result = GPU_RESULT(cuStreamSynchronize, NULL);
    CHECK_CONTAINS(capture_end(capture), "Assertion `*word == 0` failed");
    CHECK_EQUAL(result, ASSERTION_FAILED);
    CHECK_EQUAL(words[1], 0);
    gpu_enter(1);
    copy_by_kernel(words + 4, words, WORD_BYTES);
    CHECK_EQUAL(words[4], 1);
}

/* ---- Who may touch what ---- */

static void read_on_the_cpu(void) {
    gpu_enter(0);
    (void)*(volatile char *)memory_of(MEMORY_DEVICE);
}

static void write_on_the_cpu(void) {
    gpu_enter(0);
    *(volatile char *)memory_of(MEMORY_VIRTUAL) = 1;
}

static void read_byte(void *memory) {
    (void)*(volatile char *)memory;
}

static void read_in_a_host_function(void) {
    gpu_enter(0);
    GPU(cuLaunchHostFunc, NULL, read_byte, memory_of(MEMORY_POOL));
    GPU(cuStreamSynchronize, NULL);
}

static void the_cpu_cannot_touch_device_memory(void) {
    if (pkey_alloc(0, PKEY_DISABLE_ACCESS) < 0) {
        test_skip("this CPU has no protection keys");
    }
    expect_failure(read_on_the_cpu, "the CPU touched device memory");
    expect_failure(write_on_the_cpu, "the CPU touched device memory");
    expect_failure(read_in_a_host_function, "the CPU touched device memory");
}

static void write_pageable_memory(void) {
    gpu_enter(0);
    copy_by_kernel(memory_of(MEMORY_MALLOC), memory_of(MEMORY_DEVICE), WORD_BYTES);
}

static void write_unregistered_memory(void) {
    gpu_enter(0);
    char *device = memory_of(MEMORY_DEVICE);
    char *host = shared_page();
    GPU(cuMemHostRegister_v2, host, WORD_BYTES, 0);
    copy_by_kernel(device, host, WORD_BYTES);
    GPU(cuMemHostUnregister, host);
    copy_by_kernel(host, device, WORD_BYTES);
}

static void write_freed_memory(void) {
    gpu_enter(0);
    char *kept = memory_of(MEMORY_DEVICE);
    char *freed = memory_of(MEMORY_DEVICE);
    copy_by_kernel(kept, freed, WORD_BYTES);
    GPU(cuMemFree_v2, freed);
    copy_by_kernel(freed, kept, WORD_BYTES);
}

static void copy_a_struct_to_pageable_memory(void) {
    gpu_enter(0);
    char *to = memory_of(MEMORY_MALLOC);
    char *from = memory_of(MEMORY_DEVICE);
    launch_test_kernel("copy_struct", 1, 1, NULL, (void *[]){(void *)&to, (void *)&from});
    GPU(cuStreamSynchronize, NULL);
}

static void write_past_the_end(void) {
    gpu_enter(0);
    char *small = NULL;
    GPU(cuMemAlloc_v2, &small, WORD_BYTES + 15);
    copy_by_kernel(small, memory_of(MEMORY_DEVICE), (size_t)2 * WORD_BYTES);
}

static void read_misaligned(void) {
    gpu_enter(0);
    char *data = memory_of(MEMORY_DEVICE);
    copy_by_kernel(data, data + 8, WORD_BYTES);
}

static void write_to_peer(enum memory memory, bool enables_access) {
    char *theirs = memory_of_a_peer(memory, enables_access);
    copy_by_kernel(theirs, memory_of(MEMORY_DEVICE), WORD_BYTES);
}

static void write_without_peer_access(void) {
    write_to_peer(MEMORY_DEVICE, false);
}

static void write_with_peer_access(void) {
    write_to_peer(MEMORY_DEVICE, true);
}

static void write_to_a_peer_s_pool(void) {
    write_to_peer(MEMORY_POOL, true);
}

static void write_to_a_peer_s_virtual_memory(void) {
    write_to_peer(MEMORY_VIRTUAL, true);
}

static void copy_from_a_peer(void) {
    char *theirs = memory_of_a_peer(MEMORY_DEVICE, false);
    GPU(cuMemcpyAsync, memory_of(MEMORY_DEVICE), theirs, WORD_BYTES, NULL);
    GPU(cuStreamSynchronize, NULL);
}

static void a_gpu_cannot_touch_what_it_cannot_reach(void) {
    expect_failure(write_pageable_memory, "in copy_words: that is pageable memory");
    expect_failure(write_unregistered_memory, "GPU 0 wrote 16 bytes");
    expect_failure(write_freed_memory, "GPU 0 wrote 16 bytes");
    expect_failure(copy_a_struct_to_pageable_memory, "GPU 0 wrote 24 bytes");
    expect_failure(write_past_the_end, "past the end of an allocation");
    expect_failure(read_misaligned, "misaligned");
    expect_failure(write_without_peer_access, "with peer access off");
    expect_failure(write_to_a_peer_s_pool, "only another context has mapped");
    expect_failure(write_to_a_peer_s_virtual_memory, "it was given no access");
    CHECK_EQUAL(wait_status_of(start_process(write_with_peer_access)), 0);
    make_machine(2, SIM_LINK_DOWN);
    expect_failure(write_with_peer_access, "a link that is down");
    expect_failure(copy_from_a_peer, "a link that is down");
}

static void only_pairs_with_peer_access_can_turn_it_on(void) {
    struct sim_description description = sim_describe(3, SIM_PCIE);
    sim_set_link(&description, 0, 2, SIM_NO_PEER_ACCESS);
    machine_create(&description);
    void *contexts[3];
    for (int device = 2; device >= 0; device--) {
        gpu_enter(device);
        GPU(cuCtxGetCurrent, &contexts[device]);
    }
    CHECK_EQUAL(GPU_RESULT(cuCtxEnablePeerAccess, contexts[1], 0), 0);
    CHECK_EQUAL(GPU_RESULT(cuCtxEnablePeerAccess, contexts[2], 0), NO_PEER_ACCESS);
}

static void read_while_a_kernel_writes(void) {
    gpu_enter(0);
    char *pinned = memory_of(MEMORY_PINNED);
    char *source = pinned + WORD_BYTES;
    size_t words = 1;
    *source = 1;
    launch_test_kernel("copy_words", 1, 1, NULL,
                       (void *[]){(void *)&pinned, (void *)&source, &words});
    while (!*(volatile char *)pinned) {
        sleep_milliseconds(1);
    }
}

static void thread_sanitizer_sees_a_kernel_s_accesses(void) {
#ifndef __SANITIZE_THREAD__
    test_skip("it needs ThreadSanitizer");
#endif
    const struct capture capture = capture_begin(STDERR_FILENO);
    wait_status_of(start_process(read_while_a_kernel_writes));
    const char *report = capture_end(capture);
    CHECK_CONTAINS(report, "data race");
    CHECK_CONTAINS(report, "test_kernels");
}

/* ---- Traffic ---- */

static void check_traffic(int gpu, int place, size_t read, size_t written, size_t polls) {
    const struct sim_traffic traffic = machine_traffic(0, gpu, place);
    CHECK_EQUAL(traffic.bytes_read, read);
    CHECK_EQUAL(traffic.bytes_written, written);
    CHECK_EQUAL(traffic.polls, polls);
}

static void use_every_link(void) {
    char *theirs = memory_of_a_peer(MEMORY_DEVICE, true);
    char *own = memory_of(MEMORY_DEVICE);
    char *pinned = memory_of(MEMORY_PINNED);
    copy_by_kernel(theirs, own, MIB);
    copy_by_kernel(pinned, theirs, 4000);
    GPU(cuMemcpyAsync, own, pinned, 123, NULL);
    size_t times = 11;
    launch_test_kernel("poll", 1, 3, NULL, (void *[]){(void *)&theirs, &times});
    GPU(cuStreamSynchronize, NULL);
}

static void each_link_s_traffic_is_counted(void) {
    make_machine(2, SIM_PCIE);
    CHECK_EQUAL(wait_status_of(start_process(use_every_link)), 0);
    check_traffic(0, 0, MIB, 123, 0);
    check_traffic(0, 1, 4000, MIB, 33);
    check_traffic(0, SIM_HOST_MEMORY, 123, 4000, 0);
    check_traffic(1, 0, 0, 0, 0);
    make_machine(2, SIM_NO_PEER_ACCESS);
    CHECK_EQUAL(wait_status_of(start_process(copy_from_a_peer)), 0);
    check_traffic(0, SIM_HOST_MEMORY, WORD_BYTES, 0, 0);
}

/* ---- SMs and hardware queues ---- */

static struct occupation {
    unsigned arrivals;
    unsigned flag;
} * occupation;

static unsigned arrivals(void) {
    return __atomic_load_n(&occupation->arrivals, __ATOMIC_SEQ_CST);
}

static void occupy_two_sms(void) {
    gpu_enter(0);
    GPU(cuMemHostRegister_v2, occupation, sizeof *occupation, 0);
    unsigned *counter = &occupation->arrivals;
    unsigned *flag = &occupation->flag;
    launch_test_kernel("occupy", 2 * BLOCKS_PER_SM, THREADS, NULL,
                       (void *[]){(void *)&counter, (void *)&flag});
    GPU(cuStreamSynchronize, NULL);
}

static void check_resident_blocks(int sms, bool has_mps, unsigned expected) {
    struct sim_description description = sim_describe(1, SIM_NVLINK);
    description.sms = sms;
    description.has_mps = has_mps;
    machine_create(&description);
    occupation = shared_page();
    const pid_t processes[] = {start_process(occupy_two_sms), start_process(occupy_two_sms)};
    CHECK_EVENTUALLY(arrivals() >= expected);
    sleep_milliseconds(SETTLING_MS);
    CHECK_EQUAL(arrivals(), expected);
    __atomic_store_n(&occupation->flag, 1, __ATOMIC_SEQ_CST);
    CHECK_EQUAL(wait_status_of(processes[0]) | wait_status_of(processes[1]), 0);
    CHECK_EQUAL(arrivals(), 4 * BLOCKS_PER_SM);
}

static void blocks_wait_for_a_free_sm(void) {
    check_resident_blocks(1, false, 2 * BLOCKS_PER_SM);
    check_resident_blocks(3, false, 4 * BLOCKS_PER_SM);
    check_resident_blocks(3, true, 3 * BLOCKS_PER_SM);
}

static void fill_beside_a_held_stream(void) {
    gpu_enter(0);
    rondo_stream other = gpu_stream_new();
    char *data = memory_of(MEMORY_DEVICE);
    atomic_uint *flag = gpu_stream_hold(gpu_stream_new());
    GPU(cuMemsetD8Async, data, 1, 1, other);
    if (getenv("CUDA_DEVICE_MAX_CONNECTIONS")) {
        sleep_milliseconds(SETTLING_MS);
        CHECK_EQUAL(GPU_RESULT(cuStreamQuery, other), NOT_READY);
        *flag = 1;
    }
    GPU(cuStreamSynchronize, other);
}

static void a_waiting_stream_blocks_its_hardware_queue(void) {
    unsetenv("CUDA_DEVICE_MAX_CONNECTIONS");
    CHECK_EQUAL(wait_status_of(start_process(fill_beside_a_held_stream)), 0);
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1);
    CHECK_EQUAL(wait_status_of(start_process(fill_beside_a_held_stream)), 0);
}

/* ---- Graphs ---- */

static void a_graph_holds_the_streams_that_joined_its_capture(void) {
    gpu_enter(0);
    rondo_stream streams[] = {gpu_stream_new(), gpu_stream_new()};
    unsigned *words = (unsigned *)memory_of(MEMORY_PINNED);
    void *event = NULL;
    GPU(cuEventCreate, &event, 0);
    gpu_capture_begin(streams[0]);
    for (int i = 0; i < 2; i++) {
        GPU(cuMemcpyAsync, words + i + 1, words + i, sizeof *words, streams[i]);
        GPU(cuEventRecord, event, streams[i]);
        GPU(cuStreamWaitEvent, streams[1 - i], event, 0);
    }
    void *graph = gpu_capture_end(streams[0]);
    for (unsigned value = 1; value <= 2; value++) {
        words[0] = value;
        GPU(cuCtxSynchronize, 0);
        CHECK_EQUAL(words[2], value - 1);
        GPU(cuGraphLaunch, graph, streams[1]);
        GPU(cuStreamSynchronize, streams[1]);
        CHECK_EQUAL(words[2], value);
    }
    GPU(cuGraphExecDestroy, graph);
    GPU(cuEventDestroy_v2, event);
    GPU(cuStreamDestroy_v2, streams[0]);
    GPU(cuStreamDestroy_v2, streams[1]);
}

static void an_allocation_spoils_a_capture(void) {
    gpu_enter(0);
    rondo_stream stream = gpu_stream_new();
    void *result = NULL;
    gpu_capture_begin(stream);
    CHECK_EQUAL(GPU_RESULT(cuMemAlloc_v2, &result, 1), FORBIDDEN_BY_CAPTURE);
    CHECK_EQUAL(GPU_RESULT(cuStreamEndCapture, stream, &result), CAPTURE_FAILED);
}

/* ---- Processes and hosts ---- */

static struct export {
    ipc_handle handle;
    atomic_bool is_ready;
}
*export;

static void export_and_wait(void) {
    gpu_enter(1);
    char *memory = workspace_new(MEMORY_DEVICE, 3072 * MIB).base;
    GPU(cuMemsetD8Async, memory, 42, WORD_BYTES, NULL);
    GPU(cuStreamSynchronize, NULL);
    GPU(cuIpcGetMemHandle, &export->handle, memory);
    export->is_ready = true;
    pause();
}

static int open_export(char **memory) {
    typedef int function(char **, ipc_handle, unsigned);
    return ((function *)(void (*)(void))gpu_function("cuIpcOpenMemHandle_v2"))(memory,
                                                                               export->handle, 1);
}

static void open_from_another_host(void) {
    setenv("NCCL_HOSTID", "elsewhere", 1);
    gpu_enter(1);
    char *memory;
    CHECK_EQUAL(open_export(&memory), INVALID_HANDLE);
    CHECK_EQUAL(gpu_free_bytes(), 4096 * MIB);
}

static void a_mapping_keeps_memory_allocated_on_its_host(void) {
    make_machine(2, SIM_NVLINK);
    export = shared_page();
    const pid_t owner = start_process(export_and_wait);
    CHECK_EVENTUALLY(export->is_ready);
    CHECK_EQUAL(wait_status_of(start_process(open_from_another_host)), 0);

    setenv("CUDA_VISIBLE_DEVICES", "1", 1);
    CHECK_EQUAL(count_gpus(), 1);
    gpu_enter(0);
    char *mapped = NULL;
    char *more = NULL;
    CHECK_EQUAL(open_export(&mapped), 0);
    CHECK(kill(owner, SIGKILL) == 0 && WIFSIGNALED(wait_status_of(owner)));
    CHECK_EQUAL(GPU_RESULT(cuMemAlloc_v2, &more, 2048 * MIB), OUT_OF_MEMORY);
    char *pinned = memory_of(MEMORY_PINNED);
    copy_by_kernel(pinned, mapped, WORD_BYTES);
    CHECK_EQUAL(pinned[WORD_BYTES - 1], 42);
    GPU(cuIpcCloseMemHandle, mapped);
    CHECK_EQUAL(gpu_free_bytes(), 4096 * MIB);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(blocks_have_their_own_barriers_and_shared_memory),
        CASE(a_thread_that_spins_lets_other_blocks_run),
        CASE(new_device_memory_is_not_zeroed),
        CASE(threads_at_different_barriers_fail),
        CASE(an_assertion_fails_its_context_alone),
        CASE(the_cpu_cannot_touch_device_memory),
        CASE(a_gpu_cannot_touch_what_it_cannot_reach),
        CASE(only_pairs_with_peer_access_can_turn_it_on),
        CASE(thread_sanitizer_sees_a_kernel_s_accesses),
        CASE(each_link_s_traffic_is_counted),
        CASE(blocks_wait_for_a_free_sm),
        CASE(a_waiting_stream_blocks_its_hardware_queue),
        CASE(a_graph_holds_the_streams_that_joined_its_capture),
        CASE(an_allocation_spoils_a_capture),
        CASE(a_mapping_keeps_memory_allocated_on_its_host),
    };
    return RUN_CASES(cases, argc, argv);
}
