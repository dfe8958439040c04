/* The calling thread's open group. */
#pragma once

#include "exec/operation.h"
#include "progress/request.h"
#include "util/status.h"
#include "util/util.h"

struct bootstrap_call;
struct setup;
struct task;

static inline bool group_is_open(void) {
    return group_depth > 0;
}

void group_fail(rondo_status status);

/* Passes a call's result through. An error also dooms the open group, if there is one. */
static inline rondo_status group_record(rondo_status status) {
    if (UNLIKELY(status > RONDO_IN_PROGRESS)) {
        group_fail(status);
    }
    return status;
}

rondo_status group_add_operation(rondo_comm *comm, const struct operation *operation);

/* The second makes the transfers that were added since the first into one uneven collective. */
size_t group_size(void);
void group_make_one_call(size_t first, enum kind kind);

/* Takes the set-up over, even on failure. */
rondo_status group_add_setup(struct setup *setup);

/* An open group keeps a copy of the `bytes` that begin with the call. */
rondo_status group_run_or_add_bootstrap_call(struct bootstrap_call *call, size_t bytes);

/* `end` is called after the group's other work, even if that fails. */
rondo_status group_add_ending(rondo_comm *comm, rondo_status (*end)(rondo_comm *comm));

/* group_run.c: runs the tasks as one group. With a `request`, host tasks are only started. */
rondo_status group_run(struct task *tasks, size_t task_count, rondo_request **request);

/* group_run.c: refuses what group_run would, and runs nothing. */
rondo_status group_check(struct task *tasks, size_t task_count);
