/* The public calls that free a communicator's device memory for a while, and that count it. */
#include "comm/bootstrap_calls/call.h"
#include "comm/group.h"

static rondo_status meet(struct bootstrap_call *call) {
    return comm_all_gather(call->comm, &call->deadline, &call->purpose, sizeof call->purpose);
}

static rondo_status leave_if_failed(const struct bootstrap_call *call, rondo_status status) {
    if (status != RONDO_OK) {
        comm_leave_all_gathers(call->comm, status);
    }
    return status;
}

/* Once all have met, no kernel writes any rank's memory. */
static rondo_status drain_and_free(struct bootstrap_call *call) {
    RETURN_IF_FAILED(comm_drain(call->comm));
    RETURN_IF_FAILED(meet(call));
    return executor_suspend(&call->comm->executor, &call->deadline);
}

static rondo_status suspend(struct bootstrap_call *call) {
    do {
        RETURN_IF_FAILED(bootstrap_call_check(call, CALL_COMMUNICATE));
    } while (!life_cycle_advance(&call->comm->state, EVENT_SUSPEND));
    return leave_if_failed(call, drain_and_free(call));
}

static rondo_status resume(struct bootstrap_call *call) {
    RETURN_IF_FAILED(bootstrap_call_check(call, CALL_RESUME));
    RETURN_IF_FAILED(leave_if_failed(call, meet(call)));
    struct text shortage = {0};
    RETURN_IF_FAILED(
        leave_if_failed(call, executor_resume(&call->comm->executor, &call->deadline, &shortage)));
    if (shortage.length > 0) {
        return fail(RONDO_ERROR_CUDA, "comm_resume: comm stays suspended, because of %s",
                    shortage.string);
    }
    life_cycle_advance(&call->comm->state, EVENT_RESUME);
    return RONDO_OK;
}

static rondo_status submit(const rondo_comm *handle, struct bootstrap_call call,
                           enum comm_call what) {
    RETURN_IF_FAILED(group_record(comm_acquire(handle, &call.comm)));
    rondo_status status = bootstrap_call_check(&call, what);
    if (status == RONDO_OK) {
        status = group_run_or_add_bootstrap_call(&call, sizeof call);
    }
    comm_release(call.comm);
    return group_record(status);
}

rondo_status rondo_comm_suspend(rondo_comm *comm) {
    const struct bootstrap_call call = {.purpose = PURPOSE_SUSPEND, .run = suspend};
    return submit(comm, call, CALL_COMMUNICATE);
}

rondo_status rondo_comm_resume(rondo_comm *comm) {
    const struct bootstrap_call call = {.purpose = PURPOSE_RESUME, .run = resume};
    return submit(comm, call, CALL_RESUME);
}

rondo_status rondo_comm_memory(const rondo_comm *comm, rondo_memory_use *use) {
    RETURN_IF_FAILED(check_not_null(use, "comm_memory: use"));
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_check(object, CALL_QUERY);
    if (status == RONDO_OK) {
        *use = executor_memory_use(&object->executor);
        use->is_suspended |= atomic_load(&object->state) == COMM_SUSPENDED;
    }
    return handle_leave(status);
}
