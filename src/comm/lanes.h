#ifndef RONDO_COMM_LANES_H
#define RONDO_COMM_LANES_H

#include "comm/task.h"

/* Sorts a group's tasks into lanes, and runs them. With a `request` the host lanes are only
 * started. */
rondo_status lanes_run(struct task *tasks, size_t task_count, rondo_request **request);

/* Refuses what lanes_run would, of a send to each rank and then a receive from each. */
rondo_status lanes_check_uneven(const rondo_comm *comm, enum kind kind,
                                const struct operation *transfers);

#endif
