#ifndef RONDO_COMM_GROUP_RUN_H
#define RONDO_COMM_GROUP_RUN_H

#include "exec/task.h"

/* Runs the tasks as one group. With a `request`, those on the host are only started. */
rondo_status group_run(struct task *tasks, size_t task_count, rondo_request **request);

/* Refuses what group_run would, and runs nothing. */
rondo_status group_check(struct task *tasks, size_t task_count);

#endif
