#include "support/ranks.h"

#include "support/gpu.h"

#include <signal.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_RANKS = 64,
    DEFAULT_WORKSPACE_BYTES = 32 << 20
};

struct start {
    const struct job *job;
    struct rank rank;
    pthread_barrier_t *siblings;
};

void check_ok(const char *file, int line, const char *call, int status) {
    if (status != RONDO_OK) {
        test_fail(file, line, "%s gave %d: %s", call, status, rondo_last_error());
    }
}

void rank_barrier(const struct rank *rank) {
    pthread_barrier_wait(rank->barrier);
}

void rank_synchronize(const struct rank *rank) {
    if (rank->device != RONDO_DEVICE_HOST) {
        GPU(cuStreamSynchronize, rank->stream);
    }
}

void sleep_milliseconds(int milliseconds) {
    struct timespec left = {milliseconds / 1000, milliseconds % 1000 * 1000000L};
    while (nanosleep(&left, &left) != 0) {
    }
}

static void *rank_main(void *argument) {
    struct start *start = argument;
    const struct job *job = start->job;
    struct rank *rank = &start->rank;
    if (rank->device != RONDO_DEVICE_HOST) {
        gpu_start();
        rank->stream = gpu_stream_new();
    }
    rank->workspace = workspace_new(job->memory, job->workspace_bytes ? job->workspace_bytes
                                                                      : DEFAULT_WORKSPACE_BYTES);
    if (!job->without_comm) {
        CHECK_OK(
            rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    }
    job->body(rank);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    pthread_barrier_wait(start->siblings); /* freeing GPU memory would block their work */
    workspace_free(&rank->workspace);
    return NULL;
}

static _Noreturn void process_main(const struct job *job, struct rank first, int thread_count) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    pthread_barrier_t siblings;
    pthread_barrier_init(&siblings, NULL, (unsigned)thread_count);
    static struct start starts[MOST_RANKS];
    pthread_t threads[MOST_RANKS];
    for (int i = 0; i < thread_count; i++) {
        starts[i] = (struct start){.job = job, .rank = first, .siblings = &siblings};
        starts[i].rank.rank += i;
        CHECK(i == 0 || pthread_create(&threads[i], NULL, rank_main, &starts[i]) == 0);
    }
    rank_main(&starts[0]);
    for (int i = 1; i < thread_count; i++) {
        pthread_join(threads[i], NULL);
    }
    exit(0);
}

static pthread_barrier_t *shared_barrier_new(int count) {
    pthread_barrier_t *barrier =
        mmap(NULL, sizeof *barrier, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(barrier != MAP_FAILED);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &attributes, (unsigned)count);
    return barrier;
}

/* On a failure the harness ends the other ranks, which are in this process group. */
static void await_process(const struct job *job, const pid_t *pids) {
    int status;
    const pid_t pid = wait(&status);
    int rank = 0;
    while (rank < job->size && pids[rank] != pid) {
        rank++;
    }
    CHECK(rank < job->size);
    if (WIFEXITED(status) && WEXITSTATUS(status) == TEST_SKIPPED) {
        _exit(TEST_SKIPPED);
    }
    const bool was_killed = WIFSIGNALED(status) && WTERMSIG(status) == SIGKILL;
    CHECK_THAT(job->dying_ranks >> rank & 1 ? was_killed : status == 0,
               "rank %d of %d ended with wait status %#x", rank, job->size, (unsigned)status);
}

void run_job(const struct job *job) {
    CHECK(job->size <= MOST_RANKS);
    struct rank rank = {.size = job->size,
                        .argument = job->argument,
                        .device = memory_is_for_gpu(job->memory) ? 0 : RONDO_DEVICE_HOST,
                        .barrier = shared_barrier_new(job->size)};
    CHECK_OK(rondo_unique_id_create(&rank.id));

    const int per_process = job->threads_per_process ? job->threads_per_process : 1;
    pid_t pids[MOST_RANKS] = {0};
    int process_count = 0;
    for (; rank.rank < job->size; rank.rank += per_process, process_count++) {
        pids[rank.rank] = fork();
        CHECK(pids[rank.rank] >= 0);
        if (pids[rank.rank] == 0) {
            const int left = job->size - rank.rank;
            process_main(job, rank, left < per_process ? left : per_process);
        }
    }
    for (; process_count > 0; process_count--) {
        await_process(job, pids);
    }
    munmap(rank.barrier, sizeof *rank.barrier);
}
