/* Memory from rondo_mem_alloc: peers use it in place, and give it back. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"
#include "support/trial.h"

#include <glob.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/resource.h>
#include <unistd.h>

#define MIB ((size_t)1 << 20)
#define LARGE (4 * MIB) /* from which an operation may run in place */

enum {
    MOST_TRIES = 200
};

static char folder[PATH_MAX];
static int threads_per_process;

static void run(struct job job) {
    snprintf(folder, sizeof folder, "/tmp/rondo-mapped-XXXXXX");
    CHECK(mkdtemp(folder));
    setenv("NCCL_P2P_LEVEL", "SYS", 1);
    setenv("RONDO_TRACE_MEMORY", "1", 1);
    /* Processes that take turns would stage operations of this size. */
    if (!getenv("RONDO_GPU_WAIT")) {
        setenv("RONDO_ALGO", "mapped", 1);
    }
    threads_per_process = MAX(job.threads_per_process, 1);
    job.memory = MEMORY_GPU_HEAP;
    job.workspace_bytes = 16 * MIB;
    run_job(&job);
    CHECK(rmdir(folder) == 0);
}

/* ---- Which algorithm ran ---- */

static void begin_trace(const struct rank *rank) {
    if (rank->rank % threads_per_process == 0) {
        CHECK_OK(rondo_trace_start(folder));
    }
    rank_barrier(rank);
}

/* Ends the trace, and counts its operations that ran in place. */
static int count_mapped(const struct rank *rank) {
    rank_synchronize(rank);
    rank_barrier(rank);
    if (rank->rank % threads_per_process == 0) {
        CHECK_OK(rondo_trace_stop());
    }
    rank_barrier(rank);
    char pattern[2 * PATH_MAX];
    glob_t found;
    snprintf(pattern, sizeof pattern, "%s/rank%d-*.json", folder, rank->rank);
    CHECK(glob(pattern, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* for text_of_file */
    pthread_mutex_lock(&lock);
    const int count = occurrences(text_of_file(found.gl_pathv[0]), "\"mapped\"");
    pthread_mutex_unlock(&lock);
    CHECK(unlink(found.gl_pathv[0]) == 0);
    globfree(&found);
    return count;
}

static bool broadcast_is_mapped(const struct rank *rank, char *buffer) {
    begin_trace(rank);
    CHECK_OK(rondo_broadcast(rank->comm, buffer, buffer, LARGE / 8, RONDO_INT64, 0, rank->stream));
    return count_mapped(rank) > 0;
}

static void skip_without_peer_access(void) {
    int device = 0;
    GPU(cuCtxGetDevice, &device);
    for (int peer = 0; peer < count_gpus(); peer++) {
        int has_access = peer == device;
        if (!has_access) {
            GPU(cuDeviceCanAccessPeer, &has_access, device, peer);
        }
        if (!has_access) {
            test_skip("some GPUs have no peer access");
        }
    }
}

/* The first calls are staged while the peers map the memory. All ranks take the same path. */
static void use_until_mapped(const struct rank *rank, char *buffer) {
    skip_without_peer_access();
    for (int tries = 0; !broadcast_is_mapped(rank, buffer); tries++) {
        CHECK_THAT(tries < MOST_TRIES, "no operation ran in place");
        sleep_milliseconds(tries);
    }
}

static void use_a_window(struct rank *rank) {
    skip_without_peer_access();
    struct workspace memory = workspace_new(MEMORY_EXPORTABLE, LARGE);
    const int64_t own = 5 + rank->rank;
    int64_t *last = (int64_t *)(memory.base + LARGE) - 1;
    workspace_copy(&memory, last, &own, sizeof own);
    CHECK(!broadcast_is_mapped(rank, memory.base));
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, memory.base, LARGE, 0, &window));
    workspace_copy(&memory, last, &own, sizeof own);
    use_until_mapped(rank, memory.base);
    int64_t found;
    workspace_copy(&memory, &found, last, sizeof found);
    CHECK_EQUAL(found, 5);
    CHECK_OK(rondo_window_deregister(rank->comm, window));
    CHECK(!broadcast_is_mapped(rank, memory.base));
    workspace_free(&memory);
}

static void other_memory_is_used_in_place_while_it_is_a_window(void) {
    run((struct job){.size = 2, .body = use_a_window});
}

/* ---- Results ---- */

static struct trial_shape large(const struct rank *rank, enum trial_kind kind, uint64_t seed) {
    const bool has_blocks =
        kind != TRIAL_ALL_REDUCE && kind != TRIAL_REDUCE && kind != TRIAL_BROADCAST;
    const size_t count = LARGE / sizeof(double) / (size_t)(has_blocks ? rank->size : 1) + 1;
    return (struct trial_shape){.kind = kind,
                                .type = RONDO_FLOAT64,
                                .count = count,
                                .root = 1,
                                .in_place = (seed + (uint64_t)rank->rank) % 2,
                                .misalignment = (size_t)rank->rank,
                                .seed = seed};
}

static void try_collectives(struct rank *rank) {
    static const enum trial_kind kinds[] = {TRIAL_ALL_REDUCE, TRIAL_REDUCE_SCATTER,
                                            TRIAL_ALL_GATHER};
    use_until_mapped(rank, rank->workspace.base);
    begin_trace(rank);
    for (size_t i = 0; i < LENGTH(kinds); i++) {
        trial_run(rank, large(rank, kinds[i], i));
    }
    CHECK_EQUAL(count_mapped(rank), LENGTH(kinds));
}

static void try_a_shift(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    begin_trace(rank);
    trial_run(rank, (struct trial_shape){.kind = TRIAL_SHIFT,
                                         .type = RONDO_FLOAT32,
                                         .count = LARGE / sizeof(float) + 1,
                                         .root = 1,
                                         .misalignment = (size_t)rank->rank});
    CHECK_EQUAL(count_mapped(rank), 2);
}

static void sends_and_receives(void) {
    setenv("RONDO_GPU_WAIT", "kernel", 1); /* a stream waits for all of a group, so that stages */
    run((struct job){.size = 3, .body = try_a_shift});
}

static void among_processes(void) {
    run((struct job){.size = 3, .body = try_collectives});
}

/*
 * In a group the first channel goes on to decline the later calls, which rank 0 offers, while the
 * other channels still work in place.
 */
static void try_groups(struct rank *rank) {
    const bool is_grouped = rank->rank > 0;
    use_until_mapped(rank, rank->workspace.base);
    for (uint64_t round = 0; round < 2 * (uint64_t)TRIAL_SHIFT; round++) {
        struct trial trials[3];
        for (size_t i = 0; i < LENGTH(trials); i++) {
            trials[i] = trial_prepare(
                rank, (struct trial_shape){.kind = (enum trial_kind)((round + i) % TRIAL_SHIFT),
                                           .type = RONDO_INT32,
                                           .count = i == 0 ? 20000 : 100,
                                           .root = 1,
                                           .seed = round});
        }
        CHECK_OK(is_grouped ? rondo_group_start() : RONDO_OK);
        for (size_t i = 0; i < LENGTH(trials); i++) {
            CHECK_OK(trial_issue(&trials[i], rank->stream));
        }
        CHECK_OK(is_grouped ? rondo_group_end() : RONDO_OK);
        rank_synchronize(rank);
        for (size_t i = 0; i < LENGTH(trials); i++) {
            trial_verify(&trials[i]);
        }
        rank->workspace.used = 0;
    }
}

static void in_groups(void) {
    run((struct job){.size = 4, .body = try_groups});
}

static void try_one_sum(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    trial_run(rank, large(rank, TRIAL_ALL_REDUCE, 1));
}

static void among_threads(void) {
    run((struct job){.size = 2, .threads_per_process = 2, .body = try_one_sum});
}

/* The capture is the first to use its allocation. */
static void replay_a_sum(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    workspace_free(&rank->workspace);
    rank->workspace = workspace_new(MEMORY_GPU_HEAP, 16 * MIB);
    begin_trace(rank);
    struct trial trial = trial_prepare(rank, large(rank, TRIAL_ALL_REDUCE, 0));
    gpu_capture_begin(rank->stream);
    CHECK_OK(trial_issue(&trial, rank->stream));
    void *graph = gpu_capture_end(rank->stream);
    for (uint64_t seed = 1; seed <= 2; seed++) {
        trial_refill(&trial, seed);
        GPU(cuGraphLaunch, graph, rank->stream);
        rank_synchronize(rank);
        trial_verify(&trial);
    }
    CHECK_EQUAL(count_mapped(rank), 2);
    GPU(cuGraphExecDestroy, graph);
}

static void in_a_graph(void) {
    run((struct job){.size = 2, .body = replay_a_sum});
}

/*
 * Rank 1 offers and is stopped, which stops a simulated GPU too. Rank 0 gives up with a second call
 * enqueued. An answer to that one would look to rank 1 as if the first had been declined.
 */
static void revoke_before_the_offer_is_read(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    int32_t pid = getpid();
    char *shared = workspace_take(&rank->workspace, sizeof pid);
    workspace_copy(&rank->workspace, shared, &pid, sizeof pid);
    CHECK_OK(rondo_broadcast(rank->comm, shared, shared, 1, RONDO_INT32, 1, rank->stream));
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, &pid, shared, sizeof pid);
    struct trial trial = trial_prepare(
        rank,
        (struct trial_shape){.kind = TRIAL_ALL_GATHER, .type = RONDO_INT64, .count = 1 << 16});
    if (rank->rank == 1) {
        CHECK_OK(trial_issue(&trial, rank->stream));
        sleep_milliseconds(100);
        (void)raise(SIGSTOP);
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK ||
                         GPU_RESULT(cuStreamQuery, rank->stream) == 0);
        if (GPU_RESULT(cuStreamQuery, rank->stream) == 0) {
            trial_verify(&trial);
        } else {
            CHECK_EQUAL(rondo_comm_error(rank->comm), RONDO_ERROR_PEER);
        }
    } else {
        CHECK_EVENTUALLY(state_of(pid) == 'T');
        CHECK_OK(trial_issue(&trial, rank->stream));
        CHECK_OK(trial_issue(&trial, rank->stream));
        sleep_milliseconds(200);
        CHECK_OK(rondo_comm_revoke(rank->comm));
        rank_synchronize(rank);
        CHECK(kill(pid, SIGCONT) == 0);
    }
    free(trial.before);
    rank_barrier(rank);
}

static void a_rank_that_has_given_up_answers_no_more(void) {
    run((struct job){.size = 2, .body = revoke_before_the_offer_is_read});
}

/* Only kernels can compare replays, and over links neither of these would receive anything. */
static void replay_two_roots(struct rank *rank) {
    char *data = rank->workspace.base;
    use_until_mapped(rank, data);
    gpu_capture_begin(rank->stream);
    CHECK_OK(rondo_broadcast(rank->comm, data, data, 1000, RONDO_INT32, rank->rank, rank->stream));
    void *graph = gpu_capture_end(rank->stream);
    GPU(cuGraphLaunch, graph, rank->stream);
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, "root");
    rank_barrier(rank);
    CHECK_OK(rondo_comm_revoke(rank->comm));
    rank_synchronize(rank);
    GPU(cuGraphExecDestroy, graph);
}

static void offers_with_different_roots(void) {
    run((struct job){.size = 2, .body = replay_two_roots});
}

static void check_staged_sum(struct rank *rank) {
    begin_trace(rank);
    trial_run(rank, large(rank, TRIAL_ALL_REDUCE, 1));
    CHECK_EQUAL(count_mapped(rank), 0);
}

static void change_one_ranks_memory(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    if (rank->rank == 1) {
        workspace_free(&rank->workspace);
        rank->workspace = workspace_new(MEMORY_DEVICE, 16 * MIB);
    }
    check_staged_sum(rank);
}

static void one_rank_with_other_memory_stages_all(void) {
    run((struct job){.size = 2, .body = change_one_ranks_memory});
}

static void a_gpu_without_virtual_memory(void) {
    if (!gpu_is_simulated()) {
        test_skip("only the simulator can do without");
    }
    setenv("SIM_NO_VIRTUAL_MEMORY", "1", 1);
    run((struct job){.size = 2, .body = check_staged_sum});
}

/* ---- Giving it back. The ranks share a GPU, so that each sees what the other holds. ---- */

/* Other programs may share the GPU, so the amount is large and the margins are wide. */
static size_t large_amount(void) {
    return MIN(8192 * MIB, gpu_free_bytes() / 2);
}

/* Only rank 0's is of that size. */
static char *allocate(const struct rank *rank, size_t bytes) {
    char *buffer;
    CHECK_OK(rondo_mem_alloc((void **)&buffer, rank->rank == 0 ? bytes : LARGE, rank->device));
    return buffer;
}

/* The peer's stream waits meanwhile. An address that comes again must lead to the new memory. */
static void free_after_use(struct rank *rank) {
    const size_t bytes = large_amount();
    for (int round = 1; round <= 3; round++) {
        char *buffer = allocate(rank, bytes);
        use_until_mapped(rank, buffer);
        GPU(cuMemsetD8Async, buffer, rank->rank == 0 ? round : 0, LARGE, rank->stream);
        CHECK(broadcast_is_mapped(rank, buffer));
        char last;
        workspace_copy(&rank->workspace, &last, buffer + LARGE - 1, 1);
        CHECK_EQUAL(last, round);

        if (rank->rank == 1) {
            CHECK_OK(rondo_barrier(rank->comm, rank->stream));
        }
        rank_barrier(rank);
        const size_t while_held = gpu_free_bytes();
        CHECK_OK(rondo_mem_free(buffer));
        if (rank->rank == 0) {
            CHECK_EVENTUALLY(gpu_free_bytes() > while_held + bytes / 2);
            CHECK_OK(rondo_barrier(rank->comm, rank->stream));
        }
    }
    rank_synchronize(rank);
}

static void freed_memory_comes_back(void) {
    run((struct job){.size = 2, .shares_one_gpu = true, .body = free_after_use});
}

/* Rank 1 does nothing to bring that about. */
static void lose_the_owner(struct rank *rank) {
    const bool *dies = rank->argument;
    const size_t bytes = large_amount();
    rank_barrier(rank);
    char *buffer = allocate(rank, bytes);
    use_until_mapped(rank, buffer);
    const size_t while_held = gpu_free_bytes();
    rank_barrier(rank);
    if (rank->rank == 1) {
        CHECK_EVENTUALLY(gpu_free_bytes() > while_held + bytes / 2);
    } else if (*dies) {
        (void)raise(SIGKILL);
    }
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    CHECK_OK(rondo_mem_free(buffer));
    CHECK_EVENTUALLY(count_threads_named("rondo-gpu-map") == 0);
    if (!*dies) {
        rank_barrier(rank);
    }
}

static void a_dead_ranks_memory_comes_back(void) {
    run((struct job){.size = 2,
                     .shares_one_gpu = true,
                     .dying_ranks = 1,
                     .body = lose_the_owner,
                     .argument = &(bool){true}});
}

static void an_aborted_ranks_memory_comes_back(void) {
    run((struct job){
        .size = 2, .shares_one_gpu = true, .body = lose_the_owner, .argument = &(bool){false}});
}

/* The simulator fails a GPU that touches freed memory, and a real one fails the context. */
static void *release_later(void *flag) {
    sleep_milliseconds(100);
    *(atomic_uint *)flag = 1;
    return NULL;
}

static void a_free_waits_for_pending_work(void) {
    const int device = gpu_enter(0);
    rondo_stream stream = gpu_stream_new();
    char *buffer;
    CHECK_OK(rondo_mem_alloc((void **)&buffer, 1000, device));
    GPU(cuMemsetD8Async, buffer, 0, 1000, stream);
    GPU(cuStreamSynchronize, stream);
    atomic_uint *flag = gpu_stream_hold(stream);
    GPU(cuMemsetD8Async, buffer, 1, 1000, stream);
    pthread_t thread;
    CHECK_EQUAL(pthread_create(&thread, NULL, release_later, flag), 0);
    CHECK_OK(rondo_mem_free(buffer));
    CHECK_EQUAL(*flag, 1);
    GPU(cuStreamSynchronize, stream);
    pthread_join(thread, NULL);
    CHECK_FAILS(rondo_mem_free(buffer), RONDO_ERROR_ARGUMENT, "not allocated by Rondo");
}

/* ---- Descriptors ---- */

static void use_many_allocations(struct rank *rank) {
    char *buffers[16]; /* more than a socket's queue holds by default */
    use_until_mapped(rank, rank->workspace.base);
    const int descriptors = count_descriptors();
    CHECK_OK(rondo_group_start());
    for (size_t i = 0; i < LENGTH(buffers); i++) {
        buffers[i] = allocate(rank, LARGE);
        CHECK_OK(rondo_broadcast(rank->comm, buffers[i], buffers[i], LARGE, RONDO_INT8, 0,
                                 rank->stream));
    }
    CHECK_OK(rondo_group_end());
    use_until_mapped(rank, buffers[LENGTH(buffers) - 1]);
    CHECK_EVENTUALLY(count_descriptors() <= descriptors);
    for (size_t i = 0; i < LENGTH(buffers); i++) {
        CHECK_OK(rondo_mem_free(buffers[i]));
    }
}

static void allocations_keep_no_descriptors(void) {
    run((struct job){.size = 2, .body = use_many_allocations});
}

/* A capture waits for the peers' answers, so both allocations meet the lack. */
static void map_without_descriptors(struct rank *rank) {
    use_until_mapped(rank, rank->workspace.base);
    char *buffer = allocate(rank, LARGE);
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (rank->rank == 1) {
        CHECK(setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, limit.rlim_max}) == 0);
    }
    rank_barrier(rank);
    gpu_capture_begin(rank->stream);
    CHECK_OK(rondo_broadcast(rank->comm, buffer, buffer, LARGE, RONDO_INT8, 0, rank->stream));
    GPU(cuGraphExecDestroy, gpu_capture_end(rank->stream));
    rank_barrier(rank);
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
    CHECK(!broadcast_is_mapped(rank, buffer));
    CHECK(broadcast_is_mapped(rank, rank->workspace.base));
    CHECK_OK(rondo_mem_free(buffer));
}

static void without_descriptors_the_data_is_staged(void) {
    if (!gpu_is_simulated()) {
        test_skip("a real driver needs descriptors of its own");
    }
    run((struct job){.size = 2, .body = map_without_descriptors});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(among_processes),
        CASE(other_memory_is_used_in_place_while_it_is_a_window),
        CASE(sends_and_receives),
        CASE(in_groups),
        CASE(among_threads),
        CASE(in_a_graph),
        CASE(a_rank_that_has_given_up_answers_no_more),
        CASE(offers_with_different_roots),
        CASE(one_rank_with_other_memory_stages_all),
        CASE(a_gpu_without_virtual_memory),
        CASE(freed_memory_comes_back),
        CASE(a_dead_ranks_memory_comes_back),
        CASE(an_aborted_ranks_memory_comes_back),
        CASE(a_free_waits_for_pending_work),
        CASE(allocations_keep_no_descriptors),
        CASE(without_descriptors_the_data_is_staged),
    };
    return RUN_CASES(cases, argc, argv);
}
