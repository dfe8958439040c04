/* A job is the host work behind one request. Its lanes run on their communicators' proxies. */
#ifndef RONDO_COMM_JOBS_H
#define RONDO_COMM_JOBS_H

#include "comm/task.h"

/* The job has its own copy of the tasks. It takes `*memory` over, and frees that at its end. */
rondo_status jobs_start(struct task **lanes, size_t lane_count, char **memory,
                        rondo_request **request);

/* For a blocking group or call that must take its place behind requests. */
rondo_status jobs_run_lanes(struct task **lanes, size_t lane_count);
rondo_status jobs_run_call(rondo_comm *comm, const struct operation *operation);

/* Returns when the communicator has no unfinished job. */
void jobs_finish(rondo_comm *comm);

#endif
