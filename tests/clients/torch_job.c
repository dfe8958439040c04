#include "clients/torch_job.h"

#include "support/capture.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/process.h"

#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    PATTERN_LENGTH = 251
};

const struct membership all_processes = {.size = JOB_SIZE, .processes = {0, 1, 2, 3}};

/* ---- Processes ---- */

static _Noreturn void process_main(struct torch_job *job, int process) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    CHECK(setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0}) == 0); /* a watchdog may call abort */
    CHECK(dup2(job->stderr_files[process], STDERR_FILENO) == STDERR_FILENO);
    if (job->hosts) {
        setenv("NCCL_HOSTID", (const char[]){'h', job->hosts[process], '\0'}, 1);
        setenv("RONDO_NETWORK", "1", 1);
    }
    gpu_enter(process);
    job->body(job, process);
    CHECK_EVENTUALLY(count_threads_named("rondo-setup") == 0);
    exit(0);
}

static void share_barrier(pthread_barrier_t *barrier, unsigned count) {
    pthread_barrierattr_t attributes;
    pthread_barrierattr_init(&attributes);
    pthread_barrierattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_barrier_init(barrier, &attributes, count);
}

const char *torch_job_stderr(const struct torch_job *job, int process) {
    char path[64];
    snprintf(path, sizeof path, "/proc/self/fd/%d", job->stderr_files[process]);
    return text_of_file(path);
}

/* On a failure the harness ends the other processes, which are in this process group. */
static void await_process(struct torch_job *job) {
    int status;
    const pid_t pid = wait(&status);
    int process = 0;
    while (process < JOB_SIZE && job->pids[process] != pid) {
        process++;
    }
    CHECK(process < JOB_SIZE);
    job->wait_statuses[process] = status;
    job->has_ended[process] = true;
    if (WIFEXITED(status) && WEXITSTATUS(status) == TEST_SKIPPED) {
        test_skip("no GPU");
    }
    const int signal_number = WIFSIGNALED(status) ? WTERMSIG(status) : 0;
    if (status != 0 && signal_number != SIGKILL && signal_number != SIGABRT) {
        for (int each = 0; each < JOB_SIZE; each++) {
            fprintf(stderr, "---- process %d ----\n%s", each, torch_job_stderr(job, each));
        }
        test_fail(__FILE__, __LINE__, "process %d ended with status %#x", process,
                  (unsigned)status);
    }
}

static void kill_remaining_processes(const struct torch_job *job) {
    for (int process = 0; process < JOB_SIZE; process++) {
        CHECK(job->has_ended[process] || kill(job->pids[process], SIGKILL) == 0);
    }
}

const struct torch_job *torch_job_run(const struct torch_job *description) {
    struct torch_job *job =
        mmap(NULL, sizeof *job, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(job != MAP_FAILED);
    *job = *description;
    share_barrier(&job->barrier_of_all, JOB_SIZE);
    share_barrier(&job->barrier_of_all_but_one, JOB_SIZE - 1);
    for (int process = 0; process < JOB_SIZE; process++) {
        const int file = memfd_create("stderr", 0);
        CHECK(file >= 0 && fcntl(file, F_SETFL, O_APPEND) == 0);
        job->stderr_files[process] = file;
    }
    for (int process = 0; process < JOB_SIZE; process++) {
        const pid_t pid = fork();
        CHECK(pid >= 0);
        if (pid == 0) {
            process_main(job, process);
        }
        job->pids[process] = pid;
    }
    for (int left = JOB_SIZE; left > 0; left--) {
        if (left == 1 && job->kills_last_process) {
            kill_remaining_processes(job);
        }
        await_process(job);
    }
    return job;
}

/* ---- Data ---- */

static float element(size_t index, int base, int slope) {
    return (float)(base + slope * (int)(index % PATTERN_LENGTH));
}

static void copy(void *to, const void *from, size_t count) {
    if (count > 0) {
        GPU(cuMemcpyAsync, to, from, count * sizeof(float), torch_current_stream);
    }
    GPU(cuStreamSynchronize, torch_current_stream);
}

static void *host_array_new(size_t count) {
    void *array = calloc(count + 1, sizeof(float));
    CHECK(array);
    return array;
}

void tensor_fill(float *tensor, size_t count, int base, int slope) {
    float *values = host_array_new(count);
    for (size_t i = 0; i < count; i++) {
        values[i] = element(i, base, slope);
    }
    copy(tensor, values, count);
    free(values);
}

void tensor_check(const float *tensor, size_t count, int base, int slope) {
    float *values = host_array_new(count);
    copy(values, tensor, count);
    for (size_t i = 0; i < count; i++) {
        CHECK_THAT(values[i] == element(i, base, slope), "element %zu of %zu is %g, not %g", i,
                   count, values[i], element(i, base, slope));
    }
    free(values);
}

bool tensor_is_marked_as_failed(const float *tensor, size_t count) {
    uint32_t *words = host_array_new(count);
    copy(words, tensor, count);
    size_t marked = 0;
    while (marked < count && words[marked] == UINT32_MAX) {
        marked++;
    }
    free(words);
    return marked == count;
}
