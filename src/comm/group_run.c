/* What the end of a group does: it sorts the tasks into queues, checks them, and runs them. */
#include "comm/comm.h"
#include "util/util.h"

enum {
    FEW_QUEUES = 8 /* which are quicker to scan than to hash */
};

struct sorted_tasks {
    struct task_queue *queues;
    size_t count;
    struct hash_table later_queues; /* all but the first few */
    struct queue_list list;
    bool has_devices;
};

/* An executor has a counter for each queue, whose address tells the queue from all others. */
static uintptr_t queue_key(const struct executor *executor, size_t number) {
    return (uintptr_t)&executor->call_counts[number];
}

static uintptr_t key_of(const struct task *task) {
    const struct operation *operation = &task->operation;
    return operation->is_tagged
               ? (uintptr_t)task
               : queue_key(task->executor, queue_number_of(operation, task->executor->rank_count));
}

static struct task_queue *find_queue(const struct sorted_tasks *sorted, uintptr_t key) {
    for (size_t i = 0; i < sorted->count && i < FEW_QUEUES; i++) {
        if (key_of(queue_first(&sorted->queues[i])) == key) {
            return &sorted->queues[i];
        }
    }
    return sorted->count > FEW_QUEUES ? hash_table_find(&sorted->later_queues, key, NULL, NULL)
                                      : NULL;
}

static rondo_status sort_into_queues(struct sorted_tasks *sorted, struct task *tasks,
                                     size_t task_count) {
    *sorted = (struct sorted_tasks){
        .queues = malloc(max_size(task_count, 1) * sizeof(struct task_queue))};
    TAILQ_INIT(&sorted->list);
    if (!sorted->queues) {
        return fail_no_memory("a group");
    }
    for (size_t i = task_count; i-- > 0;) {
        const uintptr_t key = key_of(&tasks[i]);
        struct task_queue *queue = find_queue(sorted, key);
        if (!queue) {
            queue = &sorted->queues[sorted->count++];
            sorted->has_devices |= executor_is_on_device(tasks[i].executor);
            TAILQ_INIT(&queue->tasks);
            if (tasks[i].operation.is_tagged) {
                TAILQ_INSERT_HEAD(&sorted->list, queue, link); /* so they keep their order */
            } else {
                TAILQ_INSERT_TAIL(&sorted->list, queue, link);
            }
            if (sorted->count > FEW_QUEUES && !hash_table_add(&sorted->later_queues, key, queue)) {
                return fail_no_memory("a group");
            }
        }
        TAILQ_INSERT_HEAD(&queue->tasks, &tasks[i], link);
    }
    return RONDO_OK;
}

static void free_queues(struct sorted_tasks *sorted) {
    hash_table_free(&sorted->later_queues);
    free(sorted->queues);
}

static rondo_status pair_up(struct task *send, struct task *receive) {
    for (; send && receive; send = TAILQ_NEXT(send, link), receive = TAILQ_NEXT(receive, link)) {
        const struct operation *sent = &send->operation;
        const struct operation *expected = &receive->operation;
        if (sent->input_bytes != expected->output_bytes ||
            !moved_types_match(sent->type, expected->type)) {
            return fail(RONDO_ERROR_USAGE, "rank %d sends itself %zu %s, but receives %zu %s",
                        send->executor->rank, sent->count, type_table[sent->type].name,
                        expected->count, type_table[expected->type].name);
        }
        send->operation.output = expected->output;
        send->operation.output_bytes = expected->output_bytes;
        receive->operation.input = sent->input;
        receive->call = max_size(receive->call, send->call);
    }
    if (send || receive) {
        return fail(RONDO_ERROR_USAGE,
                    "a send to oneself and its receive must be in the same group");
    }
    return RONDO_OK;
}

static struct task *first_with_self(const struct sorted_tasks *sorted,
                                    const struct executor *executor, enum kind kind) {
    const size_t number = queue_number(kind, executor->rank, executor->rank_count);
    const struct task_queue *queue = find_queue(sorted, queue_key(executor, number));
    return queue ? queue_first(queue) : NULL;
}

/* Each send to oneself becomes a copy into the output of its receive, which then does nothing. */
static rondo_status pair_own_transfers(const struct sorted_tasks *sorted) {
    const struct task_queue *queue;
    TAILQ_FOREACH(queue, &sorted->list, link) {
        const struct task *task = queue_first(queue);
        if (task_is_with_self(task)) {
            RETURN_IF_FAILED(pair_up(first_with_self(sorted, task->executor, KIND_SEND),
                                     first_with_self(sorted, task->executor, KIND_RECV)));
        }
    }
    return RONDO_OK;
}

static bool is_alone(const struct task *task) {
    return task->executor->rank_count == 1 && !task->operation.is_tagged &&
           !task->operation.is_one_sided;
}

/* Runs the chosen queues one after another, and takes them off the list. */
static rondo_status run_in_turn(struct queue_list *queues, bool (*is_chosen)(const struct task *)) {
    FOR_EACH_REMOVABLE(struct task_queue, queue, queues, link) {
        if (is_chosen(queue_first(queue))) {
            struct queue_list one = TAILQ_HEAD_INITIALIZER(one);
            TAILQ_REMOVE(queues, queue, link);
            TAILQ_INSERT_TAIL(&one, queue, link);
            RETURN_IF_FAILED(executor_run_group(&one));
        }
    }
    return RONDO_OK;
}

/* Free the queues even if this fails. */
static rondo_status sort_and_check(struct sorted_tasks *sorted, struct task *tasks,
                                   size_t task_count, struct remedy *remedy) {
    RETURN_IF_FAILED(sort_into_queues(sorted, tasks, task_count));
    RETURN_IF_FAILED(pair_own_transfers(sorted));
    return overlap_resolve(sorted->queues, sorted->count, task_count, remedy);
}

static rondo_status run(struct sorted_tasks *sorted, struct remedy *remedy,
                        rondo_request **request) {
    struct queue_list *queues = &sorted->list;
    RETURN_IF_FAILED(sorted->has_devices ? executor_enqueue_group(queues) : RONDO_OK);
    if (remedy->runs_local_first) {
        RETURN_IF_FAILED(run_in_turn(queues, task_is_with_self));
        RETURN_IF_FAILED(run_in_turn(queues, is_alone));
    }
    return request ? async_start(queues, &remedy->saved.on_host, request)
                   : executor_run_group(queues);
}

rondo_status group_run(struct task *tasks, size_t task_count, rondo_request **request) {
    struct sorted_tasks sorted;
    struct remedy remedy = {0};
    saved_inputs_init(&remedy.saved);
    rondo_status status = sort_and_check(&sorted, tasks, task_count, &remedy);
    if (status == RONDO_OK) {
        status = run(&sorted, &remedy, request);
    }
    saved_inputs_free(&remedy.saved);
    free_queues(&sorted);
    return status;
}

rondo_status group_check(struct task *tasks, size_t task_count) {
    struct sorted_tasks sorted;
    const rondo_status status = sort_and_check(&sorted, tasks, task_count, NULL);
    free_queues(&sorted);
    return status;
}
