/* Starts the ranks of a test, as real processes or as threads. */
#pragma once

#include "rondo.h"
#include "support/harness.h"
#include "support/memory.h"

#include <pthread.h>
#include <stdint.h>

#define CHECK_OK(call) check_ok(__FILE__, __LINE__, #call, (int)(call))
void check_ok(const char *file, int line, const char *call, int status);

struct rank;

struct job {
    int size;
    void (*body)(struct rank *rank);
    const void *argument;

    int threads_per_process; /* 0 means 1 */
    enum memory memory;      /* which also decides between the host and GPUs */
    bool shares_one_gpu;     /* else the ranks spread over all that there are */
    size_t workspace_bytes;  /* 0 means a default */
    bool without_comm;       /* the body makes its own, if any */
    /*
     * A character for each rank, such as "0011": ranks that differ in it are on different hosts.
     * If it is NULL, TEST_HOSTS may say halves, interleaved or apart.
     */
    const char *hosts;
    void (*enter_host)(char host); /* in place of setting NCCL_HOSTID */
    uint64_t dying_ranks; /* a bit for each rank whose process is expected to get SIGKILL */
};

struct rank {
    int rank;
    int size;
    const void *argument;
    rondo_unique_id id;
    int device;
    rondo_comm *comm; /* destroyed afterwards, unless the body sets it to NULL */
    rondo_stream stream;
    struct workspace workspace;
    pthread_barrier_t *barrier;
};

/* Fails if any rank does. */
void run_job(const struct job *job);

/* Among all ranks, without Rondo's help. */
void rank_barrier(const struct rank *rank);

/* Waits for the rank's stream, if it has one. */
void rank_synchronize(const struct rank *rank);

/* Whether TEST_HOSTS spreads jobs over hosts. */
bool hosts_are_spread(void);

void sleep_milliseconds(int milliseconds);
