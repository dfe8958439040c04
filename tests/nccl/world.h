/* Host communicators made through the NCCL interface. */
#pragma once

#include "support/harness.h"
#include "support/ranks.h"

#include <nccl.h>
#include <sched.h>
#include <stdlib.h>

#define CHECK_RESULT(call, expected)                                                               \
    CHECK_THAT((call) == (expected), "%s is not %s; the last error is: %s", #call, #expected,      \
               ncclGetLastError(NULL))
#define CHECK_SUCCESS(call) CHECK_RESULT(call, ncclSuccess)
#define CHECK_REFUSED(call, expected, part)                                                        \
    (CHECK_RESULT(call, expected), CHECK_CONTAINS(ncclGetLastError(NULL), part))

/* The suite also runs where there is a GPU. */
#define RUN_HOST_CASES(cases, argc, argv)                                                          \
    (setenv("RONDO_DEVICE", "host", 1), RUN_CASES(cases, argc, argv))

static inline ncclUniqueId new_id(void) {
    ncclUniqueId id;
    CHECK_SUCCESS(ncclGetUniqueId(&id));
    return id;
}

static inline ncclComm_t comm_of_one(void) {
    ncclComm_t comm = NULL;
    CHECK_SUCCESS(ncclCommInitRank(&comm, 1, new_id(), 0));
    return comm;
}

static inline ncclResult_t state_of(ncclComm_t comm) {
    ncclResult_t state = ncclInternalError;
    CHECK_SUCCESS(ncclCommGetAsyncError(comm, &state));
    return state;
}

/* For a call on a non-blocking communicator. */
static inline ncclResult_t awaited(ncclResult_t result, const ncclComm_t *comm) {
    while (result == ncclInProgress) {
        sched_yield();
        result = state_of(*comm);
    }
    return result;
}

static inline int sum_over(ncclComm_t comm, int value) {
    CHECK_SUCCESS(awaited(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comm, NULL), &comm));
    return value;
}

struct world {
    ncclUniqueId id;
    void (*body)(ncclComm_t comm, int rank);
};

static inline void join_world(struct rank *rank) {
    const struct world *world = rank->argument;
    ncclComm_t comm = NULL;
    CHECK_SUCCESS(ncclCommInitRank(&comm, rank->size, world->id, rank->rank));
    world->body(comm, rank->rank);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

/* Runs `body` in a process for each rank. */
static inline void in_world(int size, void (*body)(ncclComm_t comm, int rank)) {
    const struct world world = {new_id(), body};
    run_job(
        &(struct job){.size = size, .body = join_world, .argument = &world, .without_comm = true});
}
