/* Puts and waits on host memory. Each is a host run, so it is driven and waits as any other. */
#pragma once

#include "exec/executor.h"

/* Starts what the operation needs. For the thread that makes the call. */
rondo_status host_one_sided_prepare(struct executor *executor, const struct operation *operation);

/* Likewise, before any peer can put into a window that is not mapped everywhere. */
rondo_status host_one_sided_listen(struct executor *executor, bool to_this_host);

void host_one_sided_start(struct host_run *run, struct executor *executor,
                          struct operation *operation);

/* Fills in the record's call, its blocker and its suspect. */
void host_one_sided_describe(const struct host_run *run, struct wait_record *record);

/* Fails the communicator if a wait, which need not have started, can never end. */
rondo_status host_one_sided_check_wait(const struct executor *executor,
                                       const struct operation *operation);
