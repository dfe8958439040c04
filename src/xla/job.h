/* This process's part in a JAX job: its communicators, and the failure that ends them all. */
#pragma once

#include "xla/abi.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/queue.h>

/* A device's rank in one group, or the process's rank in the world. */
struct member {
    rondo_comm *comm;
    int rank;
    int size;
    int color;
    bool is_handed_out;
    atomic_bool is_busy; /* a thread is in an operation */
    TAILQ_ENTRY(member) link;
};

/* A rank for each process. It only serves to make the groups. */
extern struct member job_world;

/* Takes over a member from malloc, for a split to hand out. */
int job_add(struct member *member);

/* Whether XLA has split off every member that was added. */
bool job_is_all_handed_out(void);

/* These fail the job, and give MPI_FAILED. The first takes the text of rondo_last_error. */
int job_fail(void) __attribute__((cold));
int job_refuse(const char *format, ...) __attribute__((format(printf, 1, 2), cold));

static inline int job_result(rondo_status status) {
    return status == RONDO_OK ? MPI_SUCCESS : job_fail();
}
