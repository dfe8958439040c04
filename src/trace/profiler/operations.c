/* The events of groups, calls, operations and kernels. */
#include "trace/profiler/names.h"
#include "trace/profiler/state.h"
#include "trace/recorder.h"

#include <stdlib.h>
#include <string.h>

/*
 * Ranks must give an operation the same number. The host sees replays late, so it cannot count them
 * among direct calls. They get the number that the kernel gave them, above this one.
 */
#define REPLAY_NUMBERS (UINT64_C(1) << 32)

enum {
    /* Those that only a kernel's stamps can set off. */
    EVENTS_AFTER_LAUNCH = PROFILER_KERNEL | PROFILER_PROXY_OPERATION
};

static const union profiler_details_v4 no_details;

/* ---- Groups ---- */

static _Thread_local struct {
    bool is_open;
    TAILQ_HEAD(, profiled_group) by_comm;
} this_group;

static void *start_if_wanted(const struct profiled_operation *operation, enum profiler_event type,
                             void *parent, const union profiler_details_v4 *details, int64_t time) {
    return operation->events & type
               ? profiler_plugin_start(&operation->comm->plugin, type, parent, details, time)
               : NULL;
}

static void start_group(struct profiled_group *group, const struct profiled_operation *first,
                        bool is_replay, int64_t now) {
    struct profiled_comm *comm = first->comm;
    const union profiler_details_v4 call = {.group_call = {.is_captured = is_replay, .depth = 1}};
    *group = (struct profiled_group){.comm = comm, .serial = ++comm->group_count};
    group->call = start_if_wanted(first, PROFILER_GROUP_CALL, NULL, &call, now);
    profiler_plugin_record(&comm->plugin, group->call, PROFILER_GROUP_STARTED, 0, now);
    profiler_plugin_record(&comm->plugin, group->call, PROFILER_GROUP_ENDING, 0, now);
    if (comm->is_on_device && !is_replay) {
        const union profiler_details_v4 launch = {.launch_stream = first->call.stream};
        group->launch = start_if_wanted(first, PROFILER_LAUNCH, group->call, &launch, now);
    }
    group->group = start_if_wanted(first, PROFILER_GROUP, NULL, &no_details, now);
}

static void stop_group(struct profiled_group *group, int64_t now) {
    const struct profiler_plugin *plugin = &group->comm->plugin;
    profiler_plugin_stop(plugin, group->group, now);
    profiler_plugin_stop(plugin, group->launch, now);
    profiler_plugin_stop(plugin, group->call, now);
    group->comm = NULL;
}

static const struct profiled_group *find_group(struct profiled_operation *operation, bool is_replay,
                                               int64_t now) {
    struct profiled_group *group = NULL;
    if (this_group.is_open && !is_replay) {
        TAILQ_FOREACH(group, &this_group.by_comm, in_thread) {
            if (group->comm == operation->comm) {
                return group;
            }
        }
        group = malloc(sizeof *group);
    }
    if (!group) {
        start_group(&operation->own_group, operation, is_replay, now);
        return &operation->own_group;
    }
    start_group(group, operation, is_replay, now);
    TAILQ_INSERT_TAIL(&this_group.by_comm, group, in_thread);
    return group;
}

void profiler_begin_group(void) {
    this_group.is_open = true;
    TAILQ_INIT(&this_group.by_comm);
}

void profiler_end_group(void) {
    this_group.is_open = false;
    FOR_EACH_REMOVABLE(struct profiled_group, group, &this_group.by_comm, in_thread) {
        struct profiled_comm *comm = group->comm;
        pthread_mutex_lock(&comm->lock);
        stop_group(group, trace_now());
        pthread_mutex_unlock(&comm->lock);
        free(group);
    }
}

/* ---- Operations. The caller holds the lock. ---- */

static void move_to(struct profiled_operation *operation, struct profiled_operations *list) {
    if (operation->list) {
        TAILQ_REMOVE(operation->list, operation, in_list);
    }
    operation->list = list;
    TAILQ_INSERT_TAIL(list, operation, in_list);
}

static void *start_transfer(const struct profiled_operation *operation,
                            const struct profiled_group *group, bool is_replay, int64_t now) {
    const struct profiled_call *call = &operation->call;
    const char *function = profiler_function_names[call->kind];
    const char *type = profiler_type_names[call->type];
    const union profiler_details_v4 called = {
        .transfer_call = {function, call->count, type, call->stream, is_replay, 0}};
    void *parent = start_if_wanted(operation, PROFILER_TRANSFER_CALL, group->call, &called, now);
    profiler_plugin_stop(&operation->comm->plugin, parent, now);
    const union profiler_details_v4 details = {
        .transfer = {.function = function,
                     .buffer = call->kind == KIND_SEND ? (void *)call->input : call->output,
                     .type = type,
                     .count = call->count,
                     .peer = call->root,
                     .channel_count = 1,
                     .group = group->group}};
    return start_if_wanted(operation, PROFILER_TRANSFER, parent, &details, now);
}

/* NCCL has no collective event for an all-to-all, so that takes the name which Inspector knows. */
static void *start_collective(const struct profiled_operation *operation,
                              const struct profiled_group *group, bool is_replay, int64_t now) {
    const struct profiled_call *call = &operation->call;
    const char *function = profiler_function_names[call->kind];
    const char *type = profiler_type_names[call->type];
    const union profiler_details_v4 called = {
        .collective_call = {function, call->count, type, call->root, call->stream, is_replay, 0}};
    void *parent = start_if_wanted(operation, PROFILER_COLLECTIVE_CALL, group->call, &called, now);
    profiler_plugin_stop(&operation->comm->plugin, parent, now);
    const union profiler_details_v4 details = {
        .collective = {.number = operation->number,
                       .function = call->kind == KIND_ALL_TO_ALL ? "All2All" : function,
                       .input = call->input,
                       .output = call->output,
                       .count = call->count,
                       .root = call->root,
                       .type = type,
                       .channel_count = 1,
                       .algorithm = call->algorithm,
                       .protocol = operation->is_inline ? "LL" : "SIMPLE",
                       .group = group->group}};
    return start_if_wanted(operation, PROFILER_COLLECTIVE, parent, &details, now);
}

static void start(struct profiled_operation *operation, bool is_replay, int64_t now) {
    const struct profiled_group *group = find_group(operation, is_replay, now);
    operation->group_serial = group->serial;
    operation->handle = kind_is_transfer(operation->call.kind)
                            ? start_transfer(operation, group, is_replay, now)
                            : start_collective(operation, group, is_replay, now);
}

static void stop(struct profiled_operation *operation, int64_t now) {
    if (!operation->is_stopped) {
        operation->is_stopped = true;
        profiler_plugin_stop(&operation->comm->plugin, operation->handle, now);
    }
    if (operation->own_group.comm) {
        stop_group(&operation->own_group, now);
    }
}

static void start_kernel(struct profiled_operation *operation, int64_t gpu_time, int64_t time) {
    const union profiler_details_v4 details = {.kernel = {.gpu_time = (uint64_t)gpu_time}};
    operation->kernel =
        start_if_wanted(operation, PROFILER_KERNEL, operation->handle, &details, time);
    move_to(operation, &operation->comm->begun);
}

/* Plugins may reuse an operation's handle once its kernel has stopped, so the proxy's go first. */
static void finish(struct profiled_operation *operation, int64_t now) {
    const struct profiled_comm *comm = operation->comm;
    const int64_t kernel_end = comm->is_on_device ? 0 : now;
    profiled_links_stop(operation, now);
    if (operation->has_ended) {
        profiler_plugin_record(&comm->plugin, operation->kernel, PROFILER_KERNEL_END,
                               (uint64_t)operation->gpu_end, kernel_end);
    }
    profiler_plugin_stop(&comm->plugin, operation->kernel, kernel_end);
    stop(operation, now);
    TAILQ_REMOVE(operation->list, operation, in_list);
    free(operation->links);
    free(operation);
}

/* ---- Describing them ---- */

static bool is_wanted(unsigned events, enum kind kind) {
    const unsigned of_others = kind_is_transfer(kind)
                                   ? PROFILER_COLLECTIVE | PROFILER_COLLECTIVE_CALL
                                   : PROFILER_TRANSFER | PROFILER_TRANSFER_CALL;
    return events & ~of_others;
}

struct profiled_operation *profiler_describe(struct profiled_comm *comm,
                                             const struct profiled_call *call) {
    const unsigned events = profiler_plugin_events(&comm->plugin);
    struct profiled_operation *operation =
        is_wanted(events, call->kind) ? malloc(sizeof *operation) : NULL;
    pthread_mutex_lock(&comm->lock);
    const uint64_t number = comm->call_counts[call->kind]++;
    if (operation) {
        *operation = (struct profiled_operation){
            .comm = comm, .call = *call, .events = events, .number = number};
        if (!profiler_type_names[call->type]) {
            operation->call.count *= type_table[call->type].bytes;
            operation->call.type = RONDO_INT8;
        }
        move_to(operation, &comm->described);
    }
    pthread_mutex_unlock(&comm->lock);
    return operation;
}

void profiler_note_inline(struct profiled_operation *operation) {
    operation->is_inline = true;
}

void profiler_abandon(struct profiled_operation *operation) {
    struct profiled_comm *comm = operation->comm;
    pthread_mutex_lock(&comm->lock);
    if (operation->list != &comm->captured) {
        finish(operation, trace_now());
    }
    pthread_mutex_unlock(&comm->lock);
}

/* ---- On the host ---- */

void profiler_begin_run(struct profiled_operation *operation) {
    pthread_mutex_lock(&operation->comm->lock);
    const int64_t now = trace_now();
    start(operation, false, now);
    start_kernel(operation, now, now);
    pthread_mutex_unlock(&operation->comm->lock);
}

void profiler_end_run(struct profiled_operation *operation) {
    struct profiled_comm *comm = operation->comm;
    pthread_mutex_lock(&comm->lock);
    operation->has_ended = true;
    operation->gpu_end = trace_now();
    finish(operation, operation->gpu_end);
    pthread_mutex_unlock(&comm->lock);
}

/* ---- On a GPU. As in NCCL, an operation's own event stops as soon as it is enqueued. ---- */

void profiler_enqueue(struct profiled_operation *operation, int64_t key) {
    struct profiled_comm *comm = operation->comm;
    pthread_mutex_lock(&comm->lock);
    start(operation, false, trace_now());
    stop(operation, trace_now());
    operation->key = key;
    if (operation->events & EVENTS_AFTER_LAUNCH) {
        move_to(operation, &comm->enqueued);
    } else {
        finish(operation, trace_now());
    }
    pthread_mutex_unlock(&comm->lock);
}

void profiler_capture(struct profiled_operation *operation) {
    pthread_mutex_lock(&operation->comm->lock);
    move_to(operation, &operation->comm->captured);
    pthread_mutex_unlock(&operation->comm->lock);
}

static struct profiled_operation *find_enqueued(const struct profiled_comm *comm, int64_t key) {
    struct profiled_operation *operation;
    TAILQ_FOREACH(operation, &comm->enqueued, in_list) {
        if (operation->key == key) {
            break;
        }
    }
    return operation;
}

/* Groups run in order, so the stamps of what an earlier one has left behind were lost. */
static void abandon_earlier_groups(struct profiled_comm *comm, uint64_t serial) {
    FOR_EACH_REMOVABLE(struct profiled_operation, operation, &comm->enqueued, in_list) {
        if (operation->group_serial >= serial) {
            break;
        }
        finish(operation, trace_now());
    }
}

struct profiled_operation *profiler_begin_kernel(struct profiled_comm *comm, int64_t key,
                                                 uint32_t call, int64_t gpu_time) {
    pthread_mutex_lock(&comm->lock);
    struct profiled_operation *operation = find_enqueued(comm, key);
    if (operation) {
        operation->call_number = call;
        start_kernel(operation, gpu_time, 0);
        abandon_earlier_groups(comm, operation->group_serial);
    }
    pthread_mutex_unlock(&comm->lock);
    return operation;
}

static struct profiled_operation *copy_captured(const struct profiled_operation *captured,
                                                unsigned events, uint32_t call) {
    struct profiled_operation *operation = malloc(sizeof *operation);
    if (!operation) {
        return NULL;
    }
    *operation = (struct profiled_operation){.comm = captured->comm,
                                             .call = captured->call,
                                             .events = events,
                                             .number = REPLAY_NUMBERS + call,
                                             .is_inline = captured->is_inline,
                                             .call_number = call};
    const size_t bytes = (size_t)captured->link_count * sizeof *captured->links;
    operation->links = bytes > 0 && profiler_wants_steps(operation) ? malloc(bytes) : NULL;
    if (operation->links) {
        memcpy(operation->links, captured->links, bytes);
        operation->link_count = captured->link_count;
    }
    return operation;
}

struct profiled_operation *profiler_begin_replay(const struct profiled_operation *captured,
                                                 uint32_t call, int64_t gpu_time) {
    struct profiled_comm *comm = captured->comm;
    const unsigned events = profiler_plugin_events(&comm->plugin);
    pthread_mutex_lock(&comm->lock);
    struct profiled_operation *operation =
        is_wanted(events, captured->call.kind) ? copy_captured(captured, events, call) : NULL;
    if (operation) {
        start(operation, true, trace_now());
        stop(operation, trace_now());
        start_kernel(operation, gpu_time, 0);
    }
    pthread_mutex_unlock(&comm->lock);
    return operation;
}

/*
 * The stamp is that of the kernel's first channel, so others may still have messages to move. A
 * link's only message is on the first, and never shows if it was relayed: one look settles that.
 */
static bool awaits_steps(const struct profiled_operation *operation) {
    for (int i = 0; i < operation->link_count && operation->comm->polling_proxies > 0; i++) {
        const struct profiled_link *link = &operation->links[i];
        if (link->ended < link->expected && (link->expected > 1 || operation->looks_left > 0)) {
            return true;
        }
    }
    return false;
}

void profiler_end_kernel(struct profiled_operation *operation, int64_t gpu_time) {
    struct profiled_comm *comm = operation->comm;
    pthread_mutex_lock(&comm->lock);
    operation->has_ended = true;
    operation->gpu_end = gpu_time;
    operation->looks_left = 2; /* the one under way may be too early */
    if (!awaits_steps(operation)) {
        finish(operation, trace_now());
    }
    pthread_mutex_unlock(&comm->lock);
}

static void finish_ended(struct profiled_comm *comm) {
    FOR_EACH_REMOVABLE(struct profiled_operation, operation, &comm->begun, in_list) {
        operation->looks_left -= operation->looks_left > 0;
        if (operation->has_ended && !awaits_steps(operation)) {
            finish(operation, trace_now());
        }
    }
}

void profiler_proxy_will_poll(struct profiled_comm *comm) {
    pthread_mutex_lock(&comm->lock);
    comm->polling_proxies++;
    pthread_mutex_unlock(&comm->lock);
}

void profiler_proxy_has_looked(struct profiled_comm *comm) {
    pthread_mutex_lock(&comm->lock);
    finish_ended(comm);
    pthread_mutex_unlock(&comm->lock);
}

void profiler_proxy_has_polled(struct profiled_comm *comm) {
    pthread_mutex_lock(&comm->lock);
    comm->polling_proxies--;
    finish_ended(comm);
    pthread_mutex_unlock(&comm->lock);
}

/* ---- Communicators ---- */

struct profiled_comm *profiler_open(const char *setting, const char *network_plugin,
                                    const struct profiler_comm *description, bool is_on_device) {
    struct profiled_comm *comm = calloc(1, sizeof *comm);
    if (!comm || !profiler_plugin_open(&comm->plugin, setting, network_plugin, description)) {
        free(comm);
        return NULL;
    }
    comm->is_on_device = is_on_device;
    pthread_mutex_init(&comm->lock, NULL);
    TAILQ_INIT(&comm->described);
    TAILQ_INIT(&comm->captured);
    TAILQ_INIT(&comm->enqueued);
    TAILQ_INIT(&comm->begun);
    return comm;
}

void profiler_close(struct profiled_comm *comm) {
    struct profiled_operations *lists[] = {&comm->begun, &comm->enqueued, &comm->captured,
                                           &comm->described};
    for (size_t i = 0; i < COUNT_OF(lists); i++) {
        FOR_EACH_REMOVABLE(struct profiled_operation, operation, lists[i], in_list) {
            finish(operation, trace_now());
        }
    }
    profiler_plugin_close(&comm->plugin);
    pthread_mutex_destroy(&comm->lock);
    free(comm);
}
