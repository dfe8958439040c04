/* A group's queues run side by side, so this looks for memory that one writes and another uses. */
#include "comm/comm.h"

#include <stdlib.h>
#include <string.h>

enum {
    FEW_TASKS = 16,        /* which are quicker to compare in pairs than to sort */
    ACCESSES_PER_TASK = 3, /* its input, and its output on either side of its own block */
    SORTS = 4              /* of access: a read or a write, plain or not */
};

/* A range that a queue reads or writes. Overlapping ones of one queue and sort are merged. */
struct access {
    uintptr_t start;
    uintptr_t end;
    const struct task *task; /* the one that reaches furthest */
    size_t queue;
    size_t place_in_queue;
    size_t first_call;
    size_t last_call;
    bool is_write;
    bool is_plain; /* the user's own send or receive, and no part of a collective */
    bool must_be_saved;
    bool follows_own_copy; /* it sends what an earlier transfer with oneself writes */
    struct access *next_open;
};

struct conflict {
    const struct access *write; /* NULL if there is none */
    const struct access *other;
};

struct survey {
    struct access *accesses; /* by their starts, once they are all there */
    size_t count;
    bool runs_local_first;
    bool saves;
    /* Each is a transfer with oneself, and a later send of what it writes. */
    struct conflict uneven_copy; /* the send needs its result, being part of an uneven collective */
    struct conflict device_copy; /* on a device, where the transfer cannot come first */
};

/* ---- The usual case: a few tasks that share nothing ---- */

static bool writes_into(const struct operation *writer, const char *buffer, size_t bytes) {
    return writer->kind != KIND_SEND &&
           buffers_overlap(writer->output, writer->output_bytes, buffer, bytes);
}

static bool may_disturb(const struct operation *a, const struct operation *b) {
    return writes_into(a, b->input, b->input_bytes) || writes_into(b, a->input, a->input_bytes) ||
           (b->kind != KIND_SEND && writes_into(a, b->output, b->output_bytes));
}

/* They hold at most FEW_TASKS. */
static bool are_apart(const struct task_queue *queues, size_t queue_count) {
    const struct operation *seen[FEW_TASKS];
    size_t count = 0;
    for (size_t queue = 0; queue < queue_count; queue++) {
        const size_t in_other_queues = count;
        const struct task *task;
        TAILQ_FOREACH(task, &queues[queue].tasks, link) {
            for (size_t i = 0; i < in_other_queues; i++) {
                if (may_disturb(seen[i], &task->operation)) {
                    return false;
                }
            }
            seen[count++] = &task->operation;
        }
    }
    return true;
}

/* ---- What each task reads and writes ---- */

static void add(struct survey *survey, struct access access, const char *start, size_t bytes,
                bool is_write) {
    if (bytes > 0) {
        access.start = (uintptr_t)start;
        access.end = access.start + bytes;
        access.is_write = is_write;
        survey->accesses[survey->count++] = access;
    }
}

/* In place, a collective that only moves data leaves this rank's own block as it is. */
static void add_output(struct survey *survey, const struct access *blank) {
    const struct operation *operation = &blank->task->operation;
    const struct kind_info *kind = &kind_table[operation->kind];
    const int rank = blank->task->executor->rank;
    size_t before = operation->output_bytes;
    size_t kept = 0;
    if (!kind->reduces && operation->input_bytes > 0 && operation->output_bytes > 0 &&
        operation_is_in_place(operation, kind, rank)) {
        kept = operation->count * type_table[operation->type].bytes;
        before = kind->output == EXTENT_COUNT_PER_RANK ? (size_t)rank * kept : 0;
    }
    add(survey, *blank, operation->output, before, true);
    if (kept > 0) {
        add(survey, *blank, operation->output + before + kept,
            operation->output_bytes - before - kept, true);
    }
}

static bool rewrites_the_same_values(const struct task *task) {
    const struct operation *operation = &task->operation;
    return !executor_is_on_device(task->executor) && task->executor->rank_count == 1 &&
           kind_table[operation->kind].reduces && operation->op != OP_PREMUL_SUM &&
           operation->input == operation->output;
}

static void add_task(struct survey *survey, const struct access *blank) {
    const struct operation *operation = &blank->task->operation;
    if (rewrites_the_same_values(blank->task)) {
        survey->runs_local_first = true;
    } else if (task_is_with_self(blank->task) && operation->input == operation->output) {
        /* Nothing moves, but another block of the same call must not land there. */
        if (operation->kind == KIND_RECV && !blank->is_plain) {
            add(survey, *blank, operation->output, operation->output_bytes, false);
        }
    } else {
        add(survey, *blank, operation->input, operation->input_bytes, false);
        if (operation->kind != KIND_SEND) {
            add_output(survey, blank);
        }
    }
}

static int compare_starts(const void *left, const void *right) {
    const struct access *a = left;
    const struct access *b = right;
    return (a->start > b->start) - (a->start < b->start);
}

static void list_accesses(struct survey *survey, const struct task_queue *queues,
                          size_t queue_count) {
    for (size_t queue = 0; queue < queue_count; queue++) {
        size_t place = 0;
        const struct task *task;
        TAILQ_FOREACH(task, &queues[queue].tasks, link) {
            const struct access blank = {.task = task,
                                         .queue = queue,
                                         .place_in_queue = place++,
                                         .first_call = task->call,
                                         .last_call = task->call,
                                         .is_plain = task->called_as >= KIND_SEND};
            add_task(survey, &blank);
        }
    }
    qsort(survey->accesses, survey->count, sizeof *survey->accesses, compare_starts);
}

/* ---- Two accesses of different queues that overlap, and of which the first writes ---- */

static enum kind kind_of(const struct access *access) {
    return access->task->operation.kind;
}

static bool is_on_host(const struct access *access) {
    return !executor_is_on_device(access->task->executor);
}

/* A send that follows a collective might be meant to send its result, which is not there yet. */
static bool sends_old_values(const struct access *write, const struct access *other) {
    return kind_of(other) == KIND_SEND &&
           (other->last_call <= write->first_call || (other->is_plain && write->is_plain));
}

static cu_context context_of(const struct access *access) {
    const rondo_comm *comm = access->task->executor->owner;
    return comm->options.device.context;
}

/* On a device, another communicator waits for the copy only if the two have a stream in common. */
static bool can_be_saved_before(const struct access *send, const struct access *write) {
    if (is_on_host(send) || send->task->executor == write->task->executor) {
        return true;
    }
    return !is_on_host(write) && context_of(send) == context_of(write) &&
           send->task->operation.stream == write->task->operation.stream;
}

static bool is_earlier_own_copy(const struct access *copy, const struct access *other) {
    const bool is_in_step =
        kind_of(other) == KIND_SEND && other->task->executor == copy->task->executor;
    return task_is_with_self(copy->task) && kind_of(copy) == KIND_RECV && copy->is_write &&
           copy->last_call < other->first_call && (is_in_step || !task_is_with_self(other->task));
}

static bool is_idle_in_another_call(const struct access *write, const struct access *other) {
    return kind_of(other) == KIND_RECV && !other->is_write &&
           (other->last_call < write->first_call || write->last_call < other->first_call);
}

static bool are_of_one_communicator(const struct executor *a, const struct executor *b) {
    const rondo_comm *one = a->owner;
    const rondo_comm *other = b->owner;
    return memcmp(one->id.name, other->id.name, sizeof one->id.name) == 0;
}

/* One thread may drive several ranks, and give them one buffer for a result that they share. */
static bool is_one_result(const struct access *write, const struct access *other) {
    const struct task *a = write->task;
    const struct task *b = other->task;
    const enum kind kind = a->operation.kind;
    const bool is_one_call =
        a->executor->rank != b->executor->rank &&
        are_of_one_communicator(a->executor, b->executor) &&
        write->first_call == write->last_call && other->first_call == other->last_call &&
        write->place_in_queue == other->place_in_queue && kind == kind_of(other);
    if (!is_one_call || a->operation.output != b->operation.output) {
        return false;
    }
    if (kind == KIND_ALL_REDUCE) {
        return other->is_write;
    }
    return (kind == KIND_ALL_GATHER || kind == KIND_BROADCAST) &&
           (other->is_write ||
            operation_is_in_place(&b->operation, &kind_table[kind], b->executor->rank));
}

static void describe(const struct access *access, struct text *text) {
    const struct task *task = access->task;
    const struct operation *operation = &task->operation;
    const bool is_output = access->is_write || operation->kind == KIND_RECV;
    const bool is_uneven = task->called_as != operation->kind;
    text_add(text, "the %s of %s%s", is_output ? "output (recvbuff)" : "input (sendbuff)",
             is_uneven ? kind_table[task->called_as].name : operation_name(operation),
             is_uneven ? "_v" : "");
    if (operation->root == RONDO_ANY_RANK) {
        text_add(text, " from any rank");
    } else if (kind_is_transfer(operation->kind)) {
        text_add(text, " %s rank %d", is_output ? "from" : "to", operation->root);
    }
    text_add(text, " (%zu bytes at %p)",
             is_output ? operation->output_bytes : operation->input_bytes,
             (const void *)(is_output ? operation->output : operation->input));
}

static rondo_status refuse(const struct access *write, const struct access *other) {
    struct text text = {0};
    describe(write, &text);
    text_add(&text, " overlaps ");
    describe(other, &text);
    if (write->task->executor != other->task->executor) {
        text_add(&text, " on another communicator");
    }
    if (write->task->call != other->task->call) {
        text_add(&text, ". In one group they run side by side, so give them separate buffers or "
                        "separate groups");
    }
    return fail(RONDO_ERROR_ARGUMENT, "%s", text.string);
}

static void follow_own_copy(struct survey *survey, const struct access *copy, struct access *send) {
    send->follows_own_copy = true;
    if (!sends_old_values(copy, send)) {
        survey->uneven_copy = (struct conflict){copy, send};
    }
}

static rondo_status judge(struct survey *survey, struct access *write, struct access *other) {
    if (is_idle_in_another_call(write, other)) {
        return RONDO_OK;
    }
    const bool uses_own_copy =
        is_earlier_own_copy(write, other) || is_earlier_own_copy(other, write);
    if (uses_own_copy && is_on_host(write) && is_on_host(other)) {
        survey->runs_local_first = true;
        if (kind_of(other) == KIND_SEND) {
            follow_own_copy(survey, write, other);
        }
    } else if (sends_old_values(write, other) && can_be_saved_before(other, write)) {
        other->must_be_saved = true;
        if (uses_own_copy && !is_on_host(other)) {
            survey->device_copy = (struct conflict){write, other};
        } else {
            survey->saves = true;
        }
    } else if (!is_one_result(write, other)) {
        return refuse(write, other);
    }
    return RONDO_OK;
}

/* ---- Finding those, in the order of their addresses ---- */

/* `open` lists earlier accesses. Those that have ended are dropped from it on the way. */
static rondo_status judge_against(struct survey *survey, struct access **open,
                                  struct access *access) {
    while (*open) {
        struct access *earlier = *open;
        if (earlier->end <= access->start) {
            *open = earlier->next_open;
            continue;
        }
        if (earlier->queue != access->queue) {
            RETURN_IF_FAILED(earlier->is_write ? judge(survey, earlier, access)
                                               : judge(survey, access, earlier));
        }
        open = &earlier->next_open;
    }
    return RONDO_OK;
}

static void merge(struct access *into, const struct access *access) {
    if (access->end > into->end) {
        into->end = access->end;
        into->task = access->task;
    }
    into->first_call = min_size(into->first_call, access->first_call);
    into->last_call = max_size(into->last_call, access->last_call);
    into->must_be_saved |= access->must_be_saved;
    into->follows_own_copy |= access->follows_own_copy;
}

/* `latest` has room for each sort in each queue. Merging keeps no more than those open. */
static rondo_status judge_all(struct survey *survey, struct access **latest) {
    struct access *open_reads = NULL;
    struct access *open_writes = NULL;
    for (size_t i = 0; i < survey->count; i++) {
        struct access *access = &survey->accesses[i];
        RETURN_IF_FAILED(judge_against(survey, &open_writes, access));
        if (access->is_write) {
            RETURN_IF_FAILED(judge_against(survey, &open_reads, access));
        }
        struct access **own =
            &latest[SORTS * access->queue + 2 * (size_t)access->is_plain + access->is_write];
        if (*own && access->start < (*own)->end) {
            merge(*own, access);
            continue;
        }
        struct access **open = access->is_write ? &open_writes : &open_reads;
        access->next_open = *open;
        *open = access;
        *own = access;
    }
    /* In an exchange in place all sends read the old values, and otherwise they pass on a copy. */
    const struct conflict *conflict = survey->saves ? &survey->uneven_copy : &survey->device_copy;
    return conflict->write ? refuse(conflict->write, conflict->other) : RONDO_OK;
}

/* ---- Saving what sends read ---- */

static rondo_status save_inputs(const struct survey *survey, const struct task_queue *queues,
                                size_t queue_count, struct saved_inputs *saved) {
    if (!survey->saves) {
        return RONDO_OK;
    }
    struct saved_range *ranges = malloc(survey->count * sizeof *ranges);
    if (!ranges) {
        return fail_no_memory("a group");
    }
    size_t count = 0;
    for (size_t i = 0; i < survey->count; i++) {
        const struct access *access = &survey->accesses[i];
        if (access->must_be_saved || access->follows_own_copy) {
            ranges[count++] =
                (struct saved_range){.executor = is_on_host(access) ? NULL : access->task->executor,
                                     .start = access->start,
                                     .end = access->end};
        }
    }
    const rondo_status status = saved_inputs_make(saved, ranges, count, queues, queue_count);
    free(ranges);
    return status;
}

rondo_status overlap_resolve(const struct task_queue *queues, size_t queue_count, size_t task_count,
                             struct remedy *remedy) {
    if (queue_count < 2 || (task_count <= FEW_TASKS && are_apart(queues, queue_count))) {
        return RONDO_OK;
    }
    struct survey survey = {.accesses =
                                malloc(task_count * ACCESSES_PER_TASK * sizeof(struct access))};
    struct access **latest = calloc(SORTS * queue_count, sizeof(struct access *));
    rondo_status status = survey.accesses && latest ? RONDO_OK : fail_no_memory("a group");
    if (status == RONDO_OK) {
        list_accesses(&survey, queues, queue_count);
        status = judge_all(&survey, latest);
    }
    if (status == RONDO_OK && remedy) {
        remedy->runs_local_first = survey.runs_local_first;
        status = save_inputs(&survey, queues, queue_count, &remedy->saved);
    }
    free((void *)latest);
    free(survey.accesses);
    return status;
}
