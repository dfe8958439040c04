#include "comm/group.h"

#include "comm/bootstrap_calls/call.h"
#include "comm/setup.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct ending {
    rondo_comm *comm;
    rondo_status (*end)(rondo_comm *comm);
};

/* Each task, bootstrap call and ending holds a reference to its communicator. */
struct group {
    struct task *tasks;
    size_t task_count;
    size_t task_capacity;
    struct setup **setups;
    size_t setup_count;
    struct bootstrap_call **calls;
    size_t call_count;
    struct ending *endings;
    size_t ending_count;
    rondo_status status;
};

static _Thread_local struct group open_group;
static _Thread_local char failure_text[STATUS_TEXT_BYTES];

void group_fail(rondo_status status) {
    if (group_is_open() && open_group.status == RONDO_OK) {
        open_group.status = status;
        snprintf(failure_text, sizeof failure_text, "%s", rondo_last_error());
    }
}

rondo_status rondo_report_error(rondo_status status, const char *message) {
    return group_record(fail(status, "%s", message ? message : rondo_status_string(status)));
}

static rondo_status refuse_mixing(void) {
    return fail(RONDO_ERROR_USAGE, "one group cannot both make communicators and move data");
}

rondo_status group_add_operation(rondo_comm *comm, const struct operation *operation) {
    struct group *group = &open_group;
    if (group->setups) {
        return refuse_mixing();
    }
    if (!MAKE_ROOM(group->tasks, group->task_capacity, group->task_count + 1)) {
        return fail_no_memory("a group");
    }
    comm_retain(comm);
    group->tasks[group->task_count] = (struct task){.executor = &comm->executor,
                                                    .operation = *operation,
                                                    .called_as = operation->kind,
                                                    .call = group->task_count};
    note_queueing(&group->tasks[group->task_count++].operation);
    return RONDO_OK;
}

size_t group_size(void) {
    return open_group.task_count;
}

void group_make_one_call(size_t first, enum kind kind) {
    for (size_t i = first; i < open_group.task_count; i++) {
        open_group.tasks[i].called_as = kind;
        open_group.tasks[i].call = first;
    }
}

rondo_status group_add_setup(struct setup *setup) {
    struct group *group = &open_group;
    struct setup **setups =
        realloc(group->setups, (group->setup_count + 1) * sizeof(struct setup *));
    if (!setups) {
        const rondo_status status = fail_no_memory("a group");
        setups_discard(&setup, 1);
        return status;
    }
    group->setups = setups;
    setups[group->setup_count++] = setup;
    if (group->task_count > 0) {
        return refuse_mixing();
    }
    if (setup->comm->options.nonblocking != setups[0]->comm->options.nonblocking) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "config: one group cannot make both blocking and non-blocking communicators");
    }
    return RONDO_OK;
}

rondo_status group_run_or_add_bootstrap_call(struct bootstrap_call *call, size_t bytes) {
    if (!group_is_open()) {
        return bootstrap_calls_run(&call, 1);
    }
    struct group *group = &open_group;
    struct bootstrap_call *copy = malloc(bytes);
    struct bootstrap_call **calls =
        copy ? reallocarray(group->calls, group->call_count + 1, sizeof(struct bootstrap_call *))
             : NULL;
    if (!calls) {
        free(copy);
        return fail_no_memory("a group");
    }
    group->calls = calls;
    comm_retain(call->comm);
    group->calls[group->call_count++] = memcpy(copy, call, bytes);
    return RONDO_OK;
}

rondo_status group_add_ending(rondo_comm *comm, rondo_status (*end)(rondo_comm *comm)) {
    struct group *group = &open_group;
    struct ending *endings = realloc(group->endings, (group->ending_count + 1) * sizeof *endings);
    if (!endings) {
        return group_record(fail_no_memory("a group"));
    }
    comm_retain(comm);
    group->endings = endings;
    endings[group->ending_count++] = (struct ending){.comm = comm, .end = end};
    return RONDO_OK;
}

rondo_status rondo_group_start(void) {
    group_depth++;
    return RONDO_OK;
}

/* A request's callback may open another group on this thread while this one ends. */
static struct group take_group(void) {
    const struct group group = open_group;
    open_group = (struct group){0};
    return group;
}

/* Returns `status`, or else the first error of an ending. */
static rondo_status dissolve(const struct group *group, rondo_status status) {
    if (status > RONDO_IN_PROGRESS && group->status == RONDO_OK) {
        snprintf(failure_text, sizeof failure_text, "%s", rondo_last_error());
    }
    setups_discard(group->setups, group->setup_count);
    free(group->setups);
    for (size_t i = 0; i < group->task_count; i++) {
        comm_release(group->tasks[i].executor->owner);
    }
    free(group->tasks);
    for (size_t i = 0; i < group->call_count; i++) {
        comm_release(group->calls[i]->comm);
        free(group->calls[i]);
    }
    free(group->calls);
    for (size_t i = 0; i < group->ending_count; i++) {
        const struct ending *ending = &group->endings[i];
        const rondo_status ended = ending->end(ending->comm);
        if (ended != RONDO_OK && status <= RONDO_IN_PROGRESS) {
            status = ended;
            snprintf(failure_text, sizeof failure_text, "%s", rondo_last_error());
        }
        comm_release(ending->comm);
    }
    free(group->endings);
    if (status > RONDO_IN_PROGRESS) {
        status_remember(failure_text);
    }
    return status;
}

static rondo_status refuse_unopened(void) {
    return fail(RONDO_ERROR_USAGE, "there is no open group to end");
}

static rondo_status end_group(rondo_request **request) {
    struct group group = take_group();
    rondo_status status = group.status;
    if (status == RONDO_OK && group.call_count > 0) {
        status = bootstrap_calls_run(group.calls, group.call_count);
    }
    if (status == RONDO_OK && group.setups) {
        status = setups_run(group.setups, group.setup_count);
        group.setup_count = 0;
    } else if (status == RONDO_OK && (group.task_count > 0 || request)) {
        status = group_run(group.tasks, group.task_count, request);
    }
    return dissolve(&group, status);
}

rondo_status rondo_group_end(void) {
    if (!group_is_open()) {
        return refuse_unopened();
    }
    return --group_depth > 0 ? RONDO_OK : end_group(NULL);
}

static rondo_status check_can_be_request(rondo_request *const *request) {
    RETURN_IF_FAILED(check_not_null(request, "request"));
    if (group_depth > 1) {
        return fail(RONDO_ERROR_USAGE, "only the outermost group can become a request");
    }
    if (open_group.setups || open_group.endings) {
        return fail(
            RONDO_ERROR_USAGE,
            "a group that makes, finalizes or destroys a communicator cannot become a request");
    }
    if (open_group.call_count > 0) {
        return fail(RONDO_ERROR_USAGE, "a group with a call of %s cannot become a request",
                    purpose_name(open_group.calls[0]->purpose));
    }
    return RONDO_OK;
}

rondo_status rondo_group_end_async(rondo_request **request) {
    if (request) {
        *request = NULL;
    }
    if (!group_is_open()) {
        return refuse_unopened();
    }
    const rondo_status refusal = group_record(check_can_be_request(request));
    return --group_depth > 0 ? refusal : end_group(request);
}

rondo_status rondo_group_simulate_end(double *microseconds) {
    if (!group_is_open()) {
        return refuse_unopened();
    }
    const struct group *group = &open_group;
    double total = 0;
    for (size_t i = 0; i < group->task_count; i++) {
        total += plan_cache_estimate(&group->tasks[i].executor->plans, &group->tasks[i].operation);
    }
    if (microseconds) {
        *microseconds = total;
    }
    if (--group_depth > 0) {
        return RONDO_OK;
    }
    const struct group ended = take_group();
    return dissolve(&ended, ended.status);
}
