/* Starts the processes of a PyTorch-like job, as torchrun does, and gives them data to work on. */
#pragma once

#include "clients/torch_group.h"
#include "support/harness.h"

enum {
    JOB_SIZE = 4
};

/* It lies in memory that all the processes share. */
struct torch_job {
    void (*body)(struct torch_job *job, int process);
    const void *argument;
    const char *hosts;       /* such as "0011", or NULL for one host */
    bool kills_last_process; /* once all others have ended */

    /* torch_job_run sets the rest. */
    struct store store;
    pthread_barrier_t barrier_of_all;
    pthread_barrier_t barrier_of_all_but_one;
    atomic_int pids[JOB_SIZE];
    int stderr_files[JOB_SIZE];
    bool has_ended[JOB_SIZE];
    int wait_statuses[JOB_SIZE];
};

/* Returns when all processes have ended. It fails unless each has exited with 0, aborted or been
 * killed. */
const struct torch_job *torch_job_run(const struct torch_job *description);

/* All that a process has written to stderr so far. */
const char *torch_job_stderr(const struct torch_job *job, int process);

/* Generation 0, in which each process has the rank of its own number. */
extern const struct membership all_processes;

#define CHECK_TORCH(call) CHECK_THAT(call, "%s raised: %s", #call, torch_exception())

/*
 * Element i of a tensor that is filled with `base` and `slope` is base + slope * (i % 251). Sums of
 * such tensors are exact, and of the same form. These use the current stream, and wait for it.
 */
void tensor_fill(float *tensor, size_t count, int base, int slope);
void tensor_check(const float *tensor, size_t count, int base, int slope);

/* Whether all its bytes are 0xFF, as in the output of an operation that failed. */
bool tensor_is_marked_as_failed(const float *tensor, size_t count);
