#include "exec/executor.h"

#include "exec/one_sided/put_thread.h"
#include "util/util.h"

#include <string.h>

/* As in NCCL, the one-sided calls come first. */
rondo_status executor_enqueue_group(struct queue_list *queues) {
    struct queue_list one_sided = TAILQ_HEAD_INITIALIZER(one_sided);
    struct queue_list others = TAILQ_HEAD_INITIALIZER(others);
    FOR_EACH_REMOVABLE(struct task_queue, queue, queues, link) {
        if (executor_is_on_device(queue_executor(queue))) {
            struct queue_list *list =
                queue_first(queue)->operation.is_one_sided ? &one_sided : &others;
            TAILQ_REMOVE(queues, queue, link);
            TAILQ_INSERT_TAIL(list, queue, link);
        }
    }
    RETURN_IF_FAILED(executor_run_group(&one_sided));
    return executor_run_group(&others);
}

void executor_leave_network(struct executor *executor) {
    put_thread_halt(&executor->one_sided);
}

void executor_close(struct executor *executor) {
    put_thread_end(&executor->one_sided);
    windows_close(&executor->windows);
    if (executor->ops) {
        executor->ops->close(executor);
    }
    host_executor_close(&executor->host);
    plan_cache_free(&executor->plans);
    free(executor->call_counts);
}

rondo_status executor_prepare_on_host(struct executor *executor, struct operation *operation,
                                      const struct host_schedule **schedule) {
    rondo_status status = plan_cache_find(&executor->plans, operation, schedule);
    if (UNLIKELY(operation->kind == KIND_ALL_TO_ALL) && status == RONDO_OK &&
        operation->input != operation->output && operation_overlaps_itself(operation)) {
        status = host_executor_save_input(&executor->host, operation);
    }
    if (UNLIKELY(status != RONDO_OK)) {
        const rondo_status standing = health_fail_with_last_error(executor->health, status);
        return standing != RONDO_OK ? standing : status; /* so that analysers see a failure */
    }
    if (UNLIKELY(operation->scalar_on_device)) {
        const void *scalar = (const void *)(uintptr_t)operation->scalar;
        operation->scalar = 0;
        memcpy(&operation->scalar, scalar, type_table[operation->type].bytes);
    }
    return RONDO_OK;
}
