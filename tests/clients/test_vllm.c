/* What vLLM does for a weight sync and a sleep, between two unrelated processes on one GPU. */
#include "clients/vllm.h"
#include "support/capture.h"
#include "support/gpu.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    BUFFER_BYTES = 4 << 20, /* enough for peers to use memory from ncclMemAlloc in place */
    MODEL_BYTES = 2 * BUFFER_BYTES + 1000,
    SUMMED_WORDS = 4096,
    ASSERTION_FAILED = 710
};

/* ---- What the two processes do ---- */

static void update(const struct vllm *vllm, const struct model *model, int version,
                   void (*sync)(const struct vllm *, const struct model *)) {
    if (vllm->role == TRAINER) {
        model_fill(vllm, model, version);
    }
    vllm_meet(vllm);
    sync(vllm, model);
    model_check(vllm, model, version);
}

/* The first sync from ncclMemAlloc's memory is staged while the peer maps it. */
static void sync_in_every_way(const struct vllm *vllm) {
    for (int is_from_nccl = 0; is_from_nccl <= 1; is_from_nccl++) {
        const struct model model = model_new(MODEL_BYTES, BUFFER_BYTES, is_from_nccl);
        update(vllm, &model, 1, sync_packed);
        update(vllm, &model, 2, sync_each_tensor);
        update(vllm, &model, 3, sync_packed);
        model_free(&model);
    }
    vllm_meet(vllm);
}

/* It stands for a decoding step, which ends in an all-reduce of what the weights gave. */
static void *capture_step(const struct vllm *vllm, const struct model *model, uint64_t *sums) {
    cudaStream_t stream = vllm->compute_stream;
    gpu_capture_begin(stream);
    GPU(cuMemcpyAsync, sums, model->weights, SUMMED_WORDS * sizeof *sums, stream);
    CHECK_NCCL(ncclAllReduce(sums, sums, SUMMED_WORDS, ncclUint64, ncclSum, vllm->comm, stream));
    return gpu_capture_end(stream);
}

static void check_step(const struct vllm *vllm, void *graph, const uint64_t *sums, int version) {
    static uint64_t results[SUMMED_WORDS];
    GPU(cuGraphLaunch, graph, vllm->compute_stream);
    GPU(cuMemcpyAsync, results, sums, sizeof results, vllm->compute_stream);
    GPU(cuStreamSynchronize, vllm->compute_stream);
    for (size_t i = 0; i < SUMMED_WORDS; i++) {
        CHECK_EQUAL(results[i], 2 * weight_word(i, version));
    }
}

/* Most of the memory of both ranks must come back. */
static void go_to_sleep(const struct vllm *vllm) {
    uint64_t own_bytes = 0;
    CHECK_NCCL(ncclCommMemStats(vllm->comm, ncclStatGpuMemTotal, &own_bytes));
    vllm_meet(vllm);
    const size_t free_before = gpu_free_bytes();
    vllm_meet(vllm);
    CHECK_NCCL(ncclCommSuspend(vllm->comm, NCCL_SUSPEND_MEM));
    GPU(cuCtxSynchronize, 0);
    vllm_meet(vllm);
    CHECK(gpu_free_bytes() >= free_before + 2 * own_bytes * 9 / 10);
    vllm_meet(vllm);
}

static void wake_up(const struct vllm *vllm) {
    CHECK_NCCL(ncclCommResume(vllm->comm));
    GPU(cuCtxSynchronize, 0);
}

/* The server is shut down in its sleep, while its graph exists. */
static void sleep_between_syncs(const struct vllm *vllm) {
    static void *graph;
    static uint64_t *sums;
    const struct model model = model_new(MODEL_BYTES, BUFFER_BYTES, true);
    GPU(cuMemAlloc_v2, &sums, SUMMED_WORDS * sizeof *sums);
    update(vllm, &model, 1, sync_packed);
    graph = capture_step(vllm, &model, sums);
    check_step(vllm, graph, sums, 1);
    for (int version = 1; version <= (int)full_or_brief(3, 1); version++) {
        go_to_sleep(vllm);
        wake_up(vllm);
        check_step(vllm, graph, sums, version);
        update(vllm, &model, version + 1, sync_packed);
        check_step(vllm, graph, sums, version + 1);
    }
    go_to_sleep(vllm);
    vllm_meet(vllm);
}

/* vLLM never asks for errors, so only the CUDA context can keep it from the stale buffer. */
static void lose_the_trainer(const struct vllm *vllm) {
    const struct model model = model_new(MODEL_BYTES, BUFFER_BYTES, false);
    if (gpu_attribute(GPU_IS_UNDER_MPS)) {
        test_skip("under MPS the stream stays held");
    }
    if (vllm->role == SERVER) {
        vllm_broadcast(vllm, model.buffers[0], BUFFER_BYTES, vllm->buffer_streams[0]);
    }
    vllm_meet(vllm);
    if (vllm->role == TRAINER) {
        fprintf(stderr, "the trainer has pid %d\n", getpid());
        raise(SIGKILL);
    }
    CHECK_EQUAL(GPU_RESULT(cuStreamSynchronize, vllm->buffer_streams[0]), ASSERTION_FAILED);
    _exit(0);
}

static const struct {
    char *name;
    void (*run)(const struct vllm *vllm);
} programs[] = {
    {"sync", sync_in_every_way}, {"sleep", sleep_between_syncs}, {"death", lose_the_trainer}};

static int run_worker(const char *program) {
    const struct vllm vllm = vllm_connect();
    for (size_t i = 0; i < LENGTH(programs); i++) {
        if (strcmp(programs[i].name, program) == 0) {
            programs[i].run(&vllm);
            vllm_disconnect(&vllm);
            return EXIT_SUCCESS;
        }
    }
    return EXIT_FAILURE;
}

/* ---- The cases ---- */

/* Gives what both processes wrote to stderr. */
static const char *run_pair(char *program, int status_of_trainer) {
    int statuses[2];
    const struct capture capture = capture_begin(STDERR_FILENO);
    vllm_run_pair((char *[]){"clients_vllm", program, NULL}, statuses);
    const char *text = capture_end(capture);
    if (WEXITSTATUS(statuses[TRAINER]) == TEST_SKIPPED ||
        WEXITSTATUS(statuses[SERVER]) == TEST_SKIPPED) {
        test_skip("no GPU, or one whose context cannot fail");
    }
    CHECK_THAT(statuses[TRAINER] == status_of_trainer && statuses[SERVER] == 0,
               "the processes ended with status %#x and %#x, and wrote: %s",
               (unsigned)statuses[TRAINER], (unsigned)statuses[SERVER], text);
    return text;
}

static void run_quiet_pair(char *program) {
    const char *text = run_pair(program, 0);
    CHECK_THAT(occurrences(text, "\n") == occurrences(text, "share GPU"), "%s", text);
}

static void weight_syncs(void) {
    run_quiet_pair("sync");
}

static void sleeps(void) {
    run_quiet_pair("sleep");
}

static void a_trainer_that_dies(void) {
    setenv("RONDO_HOLD_STREAMS", "0.1", 1);
    const char *text = run_pair("death", SIGKILL);
    static const char announcement[] = "the trainer has pid ";
    const char *pid = strstr(text, announcement);
    CHECK(pid);
    char blame[64];
    snprintf(blame, sizeof blame, "pid %ld) died", strtol(pid + strlen(announcement), NULL, 10));
    CHECK_CONTAINS(text, blame);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(weight_syncs),
        CASE(sleeps),
        CASE(a_trainer_that_dies),
    };
    return vllm_is_in_pair() ? run_worker(argv[1]) : RUN_CASES(cases, argc, argv);
}
