/* What a child of `rondo check` finds out about the job, the machine and its communicator. */
#pragma once

#include "rondo/check/test.h"

/* Fills in the reply's rank, rank count and host. */
rondo_status machine_read_launcher(struct reply *reply);

/* Prints the head of the report. */
rondo_status machine_print(int *gpu_count);

/* Deals the GPUs out to a host's ranks, and makes this one's context current. */
rondo_status machine_open_device(int local_rank, struct location *location);

/* Fills in the reply's path and cause. */
rondo_status machine_find_path(const rondo_comm *comm, int peer, struct reply *reply);
