/*
 * Each rank launches a small kernel of its own before every call, as a real program would. Without
 * one, ranks that share a GPU could get by with no context switch.
 *
 * While a stream waits for a peer, many driver calls block. So kernels are loaded at the start, and
 * barriers keep every other use of the driver apart from the collectives.
 */
#include "rondo/bench/cuda.h"

#include "gpu/driver.h"
#include "rondo/bench/fatal.h"
#include "util/clock.h"
#include "util/util.h"

#include <stdlib.h>

enum {
    COMPARE_BLOCKS = 1024,
    COMPARE_THREADS = 256
};

/* As PTX, which the driver compiles: the benchmark builds without the toolkit. */
static const char kernels[] =
    ".version 7.0\n"
    ".target sm_60\n"
    ".address_size 64\n"
    /* *word += 1 */
    ".visible .entry own_work(.param .u64 word_in) {\n"
    "    .reg .u64 %word;\n"
    "    ld.param.u64 %word, [word_in];\n"
    "    red.add.u32 [%word], 1;\n"
    "    ret;\n"
    "}\n"
    /* if (left[i] != right[i]) *word = 1, for each i below bytes */
    ".visible .entry compare(.param .u64 left_in, .param .u64 right_in, .param .u64 bytes_in,\n"
    "                        .param .u64 word_in) {\n"
    "    .reg .pred %leave, %differ;\n"
    "    .reg .u32 %block, %blocks, %thread, %threads, %a, %b;\n"
    "    .reg .u64 %left, %right, %bytes, %word, %i, %stride, %at;\n"
    "    ld.param.u64 %left, [left_in];\n"
    "    ld.param.u64 %right, [right_in];\n"
    "    ld.param.u64 %bytes, [bytes_in];\n"
    "    ld.param.u64 %word, [word_in];\n"
    "    mov.u32 %block, %ctaid.x;\n"
    "    mov.u32 %blocks, %nctaid.x;\n"
    "    mov.u32 %thread, %tid.x;\n"
    "    mov.u32 %threads, %ntid.x;\n"
    "    cvt.u64.u32 %i, %thread;\n"
    "    mad.wide.u32 %i, %block, %threads, %i;\n"
    "    mul.wide.u32 %stride, %blocks, %threads;\n"
    "next:\n"
    "    setp.ge.u64 %leave, %i, %bytes;\n"
    "    @%leave ret;\n"
    "    add.u64 %at, %left, %i;\n"
    "    ld.u8 %a, [%at];\n"
    "    add.u64 %at, %right, %i;\n"
    "    ld.u8 %b, [%at];\n"
    "    setp.ne.u32 %differ, %a, %b;\n"
    "    @%differ st.u32 [%word], 1;\n"
    "    add.u64 %i, %i, %stride;\n"
    "    bra next;\n"
    "}\n";

struct gpu_seat {
    int gpu_count;
    cu_context context;
    cu_function own_work;
    cu_function compare;
    cu_address word; /* for either kernel to write */
    cu_graph graph;
    cu_graph_exec graph_exec;
};

#define CUDA(member, ...) check(#member, cuda.member(__VA_ARGS__))

static void check(const char *what, cu_result result) {
    if (result != CU_SUCCESS) {
        fatal("CUDA's %s failed: %s", what, cuda_error_text(result));
    }
}

static cu_address address_of(const void *pointer) {
    return (cu_address)(uintptr_t)pointer;
}

static void cuda_select(const struct seat *seat) {
    CUDA(context_set, seat->gpu->context);
}

static void launch_own_work(const struct seat *seat) {
    void *arguments[] = {&seat->gpu->word};
    CUDA(launch, seat->gpu->own_work, 1, 1, 1, 1, 1, 1, 0, seat->stream, arguments, NULL);
}

static void cuda_read(const struct seat *seat, char *to_host, const char *buffer, size_t bytes) {
    cuda_select(seat);
    CUDA(copy_async, address_of(to_host), address_of(buffer), bytes, seat->stream);
    CUDA(stream_synchronize, seat->stream);
}

static bool cuda_repeats(const struct seat *seat, const char *buffer, size_t bytes, size_t period) {
    cu_address left = address_of(buffer);
    cu_address right = left + period;
    uint64_t compared_bytes = bytes - period;
    uint32_t differs = 1;
    void *arguments[] = {&left, &right, &compared_bytes, &seat->gpu->word};
    cuda_select(seat);
    CUDA(fill_async, seat->gpu->word, 0, sizeof differs, seat->stream);
    CUDA(launch, seat->gpu->compare, COMPARE_BLOCKS, 1, 1, COMPARE_THREADS, 1, 1, 0, seat->stream,
         arguments, NULL);
    CUDA(copy_async, address_of(&differs), seat->gpu->word, sizeof differs, seat->stream);
    CUDA(stream_synchronize, seat->stream);
    return !differs;
}

static void cuda_open(struct seat *seat) {
    struct gpu_seat *gpu = allocate_or_die(1, sizeof *gpu);
    cu_module module = NULL;
    cu_stream stream = NULL;
    seat->gpu = gpu;
    CUDA(device_count, &gpu->gpu_count);
    CUDA(primary_retain, &gpu->context, seat->rank % gpu->gpu_count);
    cuda_select(seat);
    CUDA(stream_create, &stream, CU_STREAM_NONBLOCKING);
    seat->stream = stream;
    CUDA(alloc, &gpu->word, sizeof(uint32_t));
    CUDA(module_load, &module, kernels);
    CUDA(module_function, &gpu->own_work, module, "own_work");
    CUDA(module_function, &gpu->compare, module, "compare");
    /* A kernel is surely loaded only once it has run. */
    launch_own_work(seat);
    cuda_repeats(seat, NULL, 0, 0);
}

static void cuda_close(struct seat *seat) {
    cuda_select(seat);
    CUDA(free, seat->gpu->word);
    CUDA(stream_destroy, seat->stream);
    free(seat->gpu);
}

static void *cuda_alloc(const struct seat *seat, size_t bytes) {
    cu_address address = 0;
    cuda_select(seat);
    CUDA(alloc, &address, bytes);
    return (void *)(uintptr_t)address;
}

static void cuda_free(const struct seat *seat, void *memory) {
    cuda_select(seat);
    CUDA(free, address_of(memory));
}

/* One tile crosses the bus, and the GPU doubles it. */
static void cuda_fill(const struct seat *seat, char *buffer, size_t bytes, const char *tile,
                      size_t tile_bytes) {
    const cu_address start = address_of(buffer);
    if (bytes == 0) {
        return;
    }
    cuda_select(seat);
    CUDA(copy_async, start, address_of(tile), min_size(bytes, tile_bytes), seat->stream);
    for (size_t done = tile_bytes; done < bytes; done *= 2) {
        CUDA(copy_async, start + done, start, min_size(done, bytes - done), seat->stream);
    }
    CUDA(stream_synchronize, seat->stream);
}

static void for_each_seat(const struct worker *worker, void (*act)(const struct seat *seat)) {
    for (int i = 0; i < worker->seat_count; i++) {
        if (worker->seat_count > 1) {
            cuda_select(&worker->seats[i]);
        }
        act(&worker->seats[i]);
    }
}

static void synchronize(const struct seat *seat) {
    CUDA(stream_synchronize, seat->stream);
}

static void begin_capture(const struct seat *seat) {
    CUDA(capture_begin, seat->stream, CU_CAPTURE_MODE_THREAD_LOCAL);
}

static void end_capture(const struct seat *seat) {
    CUDA(capture_end, seat->stream, &seat->gpu->graph);
}

static void instantiate_graph(const struct seat *seat) {
    CUDA(graph_instantiate, &seat->gpu->graph_exec, seat->gpu->graph, 0);
}

static void launch_graph(const struct seat *seat) {
    CUDA(graph_launch, seat->gpu->graph_exec, seat->stream);
}

static void destroy_graph(const struct seat *seat) {
    CUDA(graph_exec_destroy, seat->gpu->graph_exec);
    CUDA(graph_destroy, seat->gpu->graph);
}

static void enqueue_iteration(struct contender *contender) {
    for_each_seat(contender->worker, launch_own_work);
    contender->backend->issue(contender);
}

static void enqueue_replay(struct contender *contender) {
    for_each_seat(contender->worker, launch_graph);
}

/* Gives nanoseconds for each `enqueue`. */
static double time_series(struct contender *contender, void (*enqueue)(struct contender *),
                          int count) {
    struct worker *worker = contender->worker;
    team_barrier(&worker->team);
    const int64_t began = clock_now();
    for (int i = 0; i < count; i++) {
        enqueue(contender);
        if (worker->options->blocking || i == count - 1) {
            for_each_seat(worker, synchronize);
        }
    }
    const int64_t time = clock_now() - began;
    team_barrier(&worker->team);
    return (double)time / count;
}

/* The first replay also uploads the graph, so it is not among the `timed_replays`. */
static double time_graph(struct contender *contender, int iterations, int timed_replays) {
    const struct worker *worker = contender->worker;
    for_each_seat(worker, begin_capture);
    for (int i = 0; i < iterations; i++) {
        enqueue_iteration(contender);
    }
    for_each_seat(worker, end_capture);
    for_each_seat(worker, instantiate_graph);
    double time = time_series(contender, enqueue_replay, 1);
    if (timed_replays) {
        time = time_series(contender, enqueue_replay, timed_replays);
    }
    for_each_seat(worker, destroy_graph);
    return time / iterations;
}

static double cuda_time(struct contender *contender, int iterations) {
    const int replays = contender->worker->options->graph_replays;
    return replays ? time_graph(contender, iterations, replays)
                   : time_series(contender, enqueue_iteration, iterations);
}

static void cuda_run_once(struct contender *contender) {
    if (contender->worker->options->graph_replays) {
        time_graph(contender, 1, 0);
    } else {
        time_series(contender, enqueue_iteration, 1);
    }
}

double cuda_used_bytes_per_rank(const struct seat *seat, int rank_count) {
    const int gpu_count = seat->gpu->gpu_count;
    const int sharers = rank_count / gpu_count + (seat->rank % gpu_count < rank_count % gpu_count);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    cuda_select(seat);
    CUDA(memory_info, &free_bytes, &total_bytes);
    return (double)(total_bytes - free_bytes) / sharers;
}

const struct device cuda_device = {
    .name = "cuda",
    .passes = 3,
    .pass_bytes = 1024 * MIB,
    .least_iterations = 10,
    .most_iterations = 50,
    .open = cuda_open,
    .close = cuda_close,
    .select = cuda_select,
    .alloc = cuda_alloc,
    .free = cuda_free,
    .fill = cuda_fill,
    .repeats = cuda_repeats,
    .read = cuda_read,
    .time = cuda_time,
    .run_once = cuda_run_once,
};
