#include "exec/executor.h"

#include <string.h>

rondo_status executor_check_scalar(const struct executor *executor, const void *scalar,
                                   rondo_type type, uint64_t *address) {
    if (executor->gpu) {
        return executor->ops->streams->check_scalar(executor->gpu, scalar, type, address);
    }
    *address = (uintptr_t)scalar;
    return RONDO_OK;
}

rondo_status executor_enqueue_group(struct queue_list *queues) {
    for (enum executor_kind kind = 0; kind < EXECUTOR_HOST; kind++) {
        struct queue_list chosen = TAILQ_HEAD_INITIALIZER(chosen);
        for (struct task_queue *queue = TAILQ_FIRST(queues), *next; queue; queue = next) {
            next = TAILQ_NEXT(queue, link);
            if (queue_executor(queue)->ops->kind == kind) {
                TAILQ_REMOVE(queues, queue, link);
                TAILQ_INSERT_TAIL(&chosen, queue, link);
            }
        }
        RETURN_IF_FAILED(executor_run_group(&chosen));
    }
    return RONDO_OK;
}

rondo_status executor_run_group(struct queue_list *queues) {
    return TAILQ_EMPTY(queues) ? RONDO_OK
                               : queue_executor(TAILQ_FIRST(queues))->ops->run_group(queues);
}

bool executor_is_idle(const struct executor *executor) {
    return !executor->gpu || executor->ops->streams->is_idle(executor->gpu);
}

void executor_finish(struct executor *executor) {
    if (executor->ops && executor->ops->finish) {
        executor->ops->finish(executor);
    }
}

void executor_release_streams(struct executor *executor) {
    if (executor->gpu) {
        executor->ops->streams->release(executor->gpu);
    }
}

void executor_shut_down(struct executor *executor) {
    if (executor->ops && executor->ops->shut_down) {
        executor->ops->shut_down(executor);
    }
}

void executor_close(struct executor *executor) {
    if (executor->ops) {
        executor->ops->close(executor);
    }
    host_executor_close(&executor->host);
    plan_cache_free(&executor->plans);
    free(executor->call_counts);
}

bool executor_watch(struct executor *executor) {
    return executor->gpu && executor->ops->streams->watch(executor);
}

void executor_note_error_query(struct executor *executor) {
    if (atomic_load_explicit(&executor->error_queries_lacking, memory_order_relaxed) > 0) {
        atomic_fetch_sub(&executor->error_queries_lacking, 1);
    }
}

void executor_keep_in_step(struct executor *executor) {
    if (executor->gpu) {
        executor->ops->streams->keep_in_step(executor->gpu);
    }
}

rondo_status executor_stamp_range(struct executor *executor, rondo_stream stream,
                                  const struct span *range, const char *name) {
    return executor->gpu ? executor->ops->streams->stamp_range(executor->gpu, stream, range, name)
                         : RONDO_OK;
}

void executor_read_stamps(const struct executor *executor) {
    if (executor->gpu) {
        executor->ops->streams->read_stamps(executor->gpu);
    }
}

const char *executor_local_transport(const struct executor *executor) {
    return executor->ops->kind == EXECUTOR_GPU ? "cuda" : "shm";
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
