#include "support/ranks.h"

#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"

#include <semaphore.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    MOST_RANKS = 256,
    DEFAULT_WORKSPACE_BYTES = 32 << 20
};

/* The id is made after the forks, since it starts a thread. */
struct meeting {
    pthread_barrier_t barrier;
    sem_t id_is_made;
    rondo_unique_id id;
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
    if (memory_is_for_gpu(job->memory)) {
        rank->device = gpu_enter(job->shares_one_gpu ? 0 : rank->rank);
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

bool hosts_are_spread(void) {
    return getenv("TEST_HOSTS") != NULL;
}

static char host_of(const struct job *job, int rank) {
    if (job->hosts) {
        return job->hosts[rank];
    }
    const char *spread = getenv("TEST_HOSTS");
    CHECK(spread);
    if (strcmp(spread, "halves") == 0) {
        return 2 * rank < job->size ? '0' : '1';
    }
    CHECK(strcmp(spread, "interleaved") == 0 || strcmp(spread, "apart") == 0);
    return (char)('0' + (strcmp(spread, "apart") == 0 ? rank : rank % 2));
}

static void enter_host(const struct job *job, int rank) {
    if (job->enter_host) {
        job->enter_host(host_of(job, rank));
    } else if (job->hosts || hosts_are_spread()) {
        const char name[] = {'h', host_of(job, rank), '\0'};
        setenv("NCCL_HOSTID", name, 1);
    }
}

static _Noreturn void process_main(const struct job *job, struct meeting *meeting,
                                   struct rank first, int thread_count) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    enter_host(job, first.rank);
    CHECK(sem_wait(&meeting->id_is_made) == 0);
    first.id = meeting->id;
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
    /* It may be the last to let go of a communicator, and then has the monitor thread to join. */
    CHECK_EVENTUALLY(count_threads_named("rondo-setup") == 0);
    exit(0);
}

static struct meeting *meeting_new(int count) {
    struct meeting *meeting =
        mmap(NULL, sizeof *meeting, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(meeting != MAP_FAILED && sem_init(&meeting->id_is_made, 1, 0) == 0);
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(&meeting->barrier, &attributes, (unsigned)count);
    return meeting;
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
    const bool must_die = rank < 64 && (job->dying_ranks >> rank & 1);
    CHECK_THAT(must_die ? was_killed : status == 0, "rank %d of %d ended with wait status %#x",
               rank, job->size, (unsigned)status);
}

/* The next job's forks must find this process with one thread. A lone rank uses the id up. */
static void close_root(const rondo_unique_id *id) {
    rondo_comm *comm;
    CHECK_OK(rondo_comm_create(&comm, id, 0, 1, RONDO_DEVICE_HOST, NULL));
    CHECK_OK(rondo_comm_destroy(comm));
    CHECK_EVENTUALLY(count_threads_named("rondo-network") == 0);
}

void run_job(const struct job *job) {
    CHECK(job->size <= MOST_RANKS);
    const bool uses_network = job->hosts || hosts_are_spread();
    const char *setting = getenv("RONDO_NETWORK");
    const bool network_was_off = setting && strcmp(setting, "0") == 0;
    if (uses_network) {
        setenv("RONDO_NETWORK", "1", 1);
    }
    struct meeting *meeting = meeting_new(job->size);
    struct rank rank = {.size = job->size,
                        .argument = job->argument,
                        .device = RONDO_DEVICE_HOST,
                        .barrier = &meeting->barrier};

    const int per_process = job->threads_per_process ? job->threads_per_process : 1;
    pid_t pids[MOST_RANKS] = {0};
    int process_count = 0;
    for (; rank.rank < job->size; rank.rank += per_process, process_count++) {
        pids[rank.rank] = fork();
        CHECK(pids[rank.rank] >= 0);
        if (pids[rank.rank] == 0) {
            const int left = job->size - rank.rank;
            process_main(job, meeting, rank, left < per_process ? left : per_process);
        }
    }
    CHECK_OK(rondo_unique_id_create(&meeting->id));
    for (int i = 0; i < process_count; i++) {
        sem_post(&meeting->id_is_made);
    }
    for (; process_count > 0; process_count--) {
        await_process(job, pids);
    }
    if (uses_network) {
        close_root(&meeting->id);
    }
    if (network_was_off) {
        setenv("RONDO_NETWORK", "0", 1);
    }
    munmap(meeting, sizeof *meeting);
}
