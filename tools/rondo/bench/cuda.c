/*
 * Ranks on GPUs. By default each launches a small kernel before every call, as a real program
 * would. Without one, ranks that share a GPU could get by with no context switch.
 *
 * While a stream waits for a peer, many driver calls block. So kernels are loaded at the start, and
 * barriers keep every other use of the driver apart from the collectives.
 */
#include "gpu/driver.h"
#include "rondo/bench/library.h"
#include "util/clock.h"
#include "util/util.h"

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

struct gpu_state {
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

static void cuda_select(const struct local_rank *local) {
    CUDA(context_set, local->gpu->context);
}

static void launch_own_work(const struct local_rank *local) {
    void *arguments[] = {&local->gpu->word};
    CUDA(launch, local->gpu->own_work, 1, 1, 1, 1, 1, 1, 0, local->stream, arguments, NULL);
}

static void cuda_read(const struct local_rank *local, char *to_host, const char *buffer,
                      size_t bytes) {
    cuda_select(local);
    CUDA(copy_async, address_of(to_host), address_of(buffer), bytes, local->stream);
    CUDA(stream_synchronize, local->stream);
}

static bool cuda_repeats(const struct local_rank *local, const char *buffer, size_t bytes,
                         size_t period) {
    cu_address left = address_of(buffer);
    cu_address right = left + period;
    uint64_t compared_bytes = bytes - period;
    uint32_t differs = 1;
    void *arguments[] = {&left, &right, &compared_bytes, &local->gpu->word};
    cuda_select(local);
    CUDA(fill_async, local->gpu->word, 0, sizeof differs, local->stream);
    CUDA(launch, local->gpu->compare, COMPARE_BLOCKS, 1, 1, COMPARE_THREADS, 1, 1, 0, local->stream,
         arguments, NULL);
    CUDA(copy_async, address_of(&differs), local->gpu->word, sizeof differs, local->stream);
    CUDA(stream_synchronize, local->stream);
    return !differs;
}

static void cuda_open(struct local_rank *local) {
    struct gpu_state *gpu = allocate_or_die(1, sizeof *gpu);
    cu_module module = NULL;
    cu_stream stream = NULL;
    local->gpu = gpu;
    CUDA(device_count, &gpu->gpu_count);
    CUDA(primary_retain, &gpu->context, local->rank % gpu->gpu_count);
    cuda_select(local);
    CUDA(stream_create, &stream, CU_STREAM_NONBLOCKING);
    local->stream = stream;
    CUDA(alloc, &gpu->word, sizeof(uint32_t));
    CUDA(module_load, &module, kernels);
    CUDA(module_function, &gpu->own_work, module, "own_work");
    CUDA(module_function, &gpu->compare, module, "compare");
    /* A kernel is surely loaded only once it has run. */
    launch_own_work(local);
    cuda_repeats(local, NULL, 0, 0);
}

static void cuda_close(const struct local_rank *local) {
    cuda_select(local);
    CUDA(free, local->gpu->word);
    CUDA(stream_destroy, local->stream);
    free(local->gpu);
}

static void *cuda_alloc(size_t bytes) {
    cu_address address = 0;
    CUDA(alloc, &address, bytes);
    return (void *)(uintptr_t)address;
}

static void cuda_free(void *memory) {
    CUDA(free, address_of(memory));
}

/* One tile crosses the bus, and the GPU doubles it. */
static void cuda_fill(const struct local_rank *local, char *buffer, size_t bytes, const char *tile,
                      size_t tile_bytes) {
    const cu_address start = address_of(buffer);
    if (bytes == 0) {
        return;
    }
    cuda_select(local);
    CUDA(copy_async, start, address_of(tile), min_size(bytes, tile_bytes), local->stream);
    for (size_t done = tile_bytes; done < bytes; done *= 2) {
        CUDA(copy_async, start + done, start, min_size(done, bytes - done), local->stream);
    }
    CUDA(stream_synchronize, local->stream);
}

static void for_each_rank(const struct worker *worker,
                          void (*act)(const struct local_rank *local)) {
    for (int i = 0; i < worker->local_count; i++) {
        if (worker->local_count > 1) {
            cuda_select(&worker->locals[i]);
        }
        act(&worker->locals[i]);
    }
}

static void synchronize(const struct local_rank *local) {
    CUDA(stream_synchronize, local->stream);
}

static void begin_capture(const struct local_rank *local) {
    CUDA(capture_begin, local->stream, CU_CAPTURE_MODE_THREAD_LOCAL);
}

static void end_capture(const struct local_rank *local) {
    CUDA(capture_end, local->stream, &local->gpu->graph);
}

static void instantiate_graph(const struct local_rank *local) {
    CUDA(graph_instantiate, &local->gpu->graph_exec, local->gpu->graph, 0);
}

static void launch_graph(const struct local_rank *local) {
    CUDA(graph_launch, local->gpu->graph_exec, local->stream);
}

static void destroy_graph(const struct local_rank *local) {
    CUDA(graph_exec_destroy, local->gpu->graph_exec);
    CUDA(graph_destroy, local->gpu->graph);
}

static void enqueue_iteration(struct library *library) {
    if (library->worker->options->between == BETWEEN_KERNEL) {
        for_each_rank(library->worker, launch_own_work);
    }
    library->backend->issue(library);
}

static void enqueue_replay(struct library *library) {
    for_each_rank(library->worker, launch_graph);
}

/* Gives nanoseconds for each `enqueue`. */
static double time_series(struct library *library, void (*enqueue)(struct library *), int count) {
    struct worker *worker = library->worker;
    workers_barrier(worker);
    const int64_t began = clock_now();
    for (int i = 0; i < count; i++) {
        enqueue(library);
        if (worker->options->blocking || i == count - 1) {
            for_each_rank(worker, synchronize);
        }
    }
    const int64_t time = clock_now() - began;
    workers_barrier(worker);
    return (double)time / count;
}

/* The first replay also uploads the graph, so it is not among the `timed_replays`. */
static double time_graph(struct library *library, int iterations, int timed_replays) {
    const struct worker *worker = library->worker;
    for_each_rank(worker, begin_capture);
    for (int i = 0; i < iterations; i++) {
        enqueue_iteration(library);
    }
    for_each_rank(worker, end_capture);
    for_each_rank(worker, instantiate_graph);
    double time = time_series(library, enqueue_replay, 1);
    if (timed_replays) {
        time = time_series(library, enqueue_replay, timed_replays);
    }
    for_each_rank(worker, destroy_graph);
    return time / iterations;
}

static double cuda_time(struct library *library, int iterations) {
    const int replays = library->worker->options->graph_replays;
    return replays ? time_graph(library, iterations, replays)
                   : time_series(library, enqueue_iteration, iterations);
}

static void cuda_run_once(struct library *library) {
    if (library->worker->options->graph_replays) {
        time_graph(library, 1, 0);
    } else {
        time_series(library, enqueue_iteration, 1);
    }
}

double cuda_used_bytes_per_rank(const struct local_rank *local, int rank_count) {
    const int gpu_count = local->gpu->gpu_count;
    const int sharers = rank_count / gpu_count + (local->rank % gpu_count < rank_count % gpu_count);
    size_t free_bytes = 0;
    size_t total_bytes = 0;
    cuda_select(local);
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
