/* The proxy's events: an operation for each peer on another host and direction, and its steps. */
#include "trace/profiler/state.h"

#include <stdlib.h>
#include <unistd.h>

/* Plugins keep an operation's links in arrays of these sizes, and do not check the bounds. */
enum {
    CHANNELS = 32,
    LINKS_PER_CHANNEL = 16 /* in each direction */
};

bool profiler_wants_steps(const struct profiled_operation *operation) {
    return operation->events & PROFILER_PROXY_OPERATION;
}

static struct profiled_link *find_link(const struct profiled_operation *operation, int peer,
                                       bool is_send) {
    for (int i = 0; operation && i < operation->link_count; i++) {
        if (operation->links[i].peer == peer && operation->links[i].is_send == is_send) {
            return &operation->links[i];
        }
    }
    return NULL;
}

static struct profiled_link *add_link(struct profiled_operation *operation, int peer,
                                      bool is_send) {
    int place = 0;
    for (int i = 0; i < operation->link_count; i++) {
        place += operation->links[i].is_send == is_send;
    }
    const size_t bytes = (size_t)(operation->link_count + 1) * sizeof *operation->links;
    struct profiled_link *links =
        place < CHANNELS * LINKS_PER_CHANNEL ? realloc(operation->links, bytes) : NULL;
    if (!links) {
        return NULL;
    }
    operation->links = links;
    links[operation->link_count] = (struct profiled_link){
        .peer = peer, .is_send = is_send, .channel = (uint8_t)(place / LINKS_PER_CHANNEL)};
    return &links[operation->link_count++];
}

void profiler_expect_steps(struct profiled_operation *operation, int peer, bool is_send,
                           size_t count) {
    struct profiled_link *link = find_link(operation, peer, is_send);
    link = link ? link : add_link(operation, peer, is_send);
    if (link) {
        link->expected += (int)count;
    }
}

static struct profiled_operation *find_operation(const struct profiled_comm *comm,
                                                 const struct profiled_message *message,
                                                 bool is_send) {
    if (!comm->is_on_device) {
        return message->operation;
    }
    const enum kind transfer = is_send ? KIND_SEND : KIND_RECV;
    struct profiled_operation *operation;
    TAILQ_FOREACH(operation, &comm->begun, in_list) {
        const struct profiled_call *call = &operation->call;
        const bool is_of_its_queue = message->is_for_transfer
                                         ? call->kind == transfer && call->root == message->peer
                                         : !kind_is_transfer(call->kind);
        if (is_of_its_queue && operation->call_number == message->call) {
            break;
        }
    }
    return operation;
}

/* The link's own event starts with its first step. */
static void *start_step(struct profiled_operation *operation, struct profiled_link *link,
                        const struct profiled_message *message) {
    const struct profiler_plugin *plugin = &operation->comm->plugin;
    if (link->begun == 0) {
        const union profiler_details_v4 details = {
            .proxy_operation = {.pid = getpid(),
                                .channel = link->channel,
                                .peer = link->peer,
                                .step_count = link->expected,
                                .step_bytes = (int)message->bytes,
                                .is_send = link->is_send}};
        link->handle = profiler_plugin_start(plugin, PROFILER_PROXY_OPERATION, operation->handle,
                                             &details, message->start);
        profiler_plugin_record(plugin, link->handle, PROFILER_PROXY_IN_PROGRESS, 0, message->start);
    }
    const union profiler_details_v4 details = {.step = link->begun++};
    return operation->events & PROFILER_PROXY_STEP
               ? profiler_plugin_start(plugin, PROFILER_PROXY_STEP, link->handle, &details,
                                       message->start)
               : NULL;
}

static void stop_step(struct profiled_operation *operation, struct profiled_link *link, void *step,
                      int64_t time) {
    const struct profiler_plugin *plugin = &operation->comm->plugin;
    profiler_plugin_stop(plugin, step, time);
    if (++link->ended == link->expected) {
        profiler_plugin_stop(plugin, link->handle, time);
        link->handle = NULL;
    }
}

void profiler_begin_send(struct profiled_comm *comm, const struct profiled_message *message) {
    const struct profiler_plugin *plugin = &comm->plugin;
    pthread_mutex_lock(&comm->lock);
    struct profiled_operation *operation = find_operation(comm, message, true);
    struct profiled_link *link = find_link(operation, message->peer, true);
    if (link) {
        void *step = start_step(operation, link, message);
        const uint32_t bytes = message->bytes;
        profiler_plugin_record(plugin, step, PROFILER_SEND_GPU_WAIT, bytes, message->start);
        profiler_plugin_record(plugin, step, PROFILER_SEND_PEER_WAIT, bytes, message->filled_at);
        profiler_plugin_record(plugin, step, PROFILER_SEND_WAIT, bytes, message->filled_at);
        link->sends[message->number % PROFILER_OPEN_STEPS] = step;
    }
    pthread_mutex_unlock(&comm->lock);
}

void profiler_end_send(struct profiled_comm *comm, const struct profiled_message *message) {
    pthread_mutex_lock(&comm->lock);
    struct profiled_operation *operation = find_operation(comm, message, true);
    struct profiled_link *link = find_link(operation, message->peer, true);
    if (link && link->ended < link->begun) {
        void **step = &link->sends[message->number % PROFILER_OPEN_STEPS];
        stop_step(operation, link, *step, message->end);
        *step = NULL;
    }
    pthread_mutex_unlock(&comm->lock);
}

void profiler_add_receive(struct profiled_comm *comm, const struct profiled_message *message) {
    const struct profiler_plugin *plugin = &comm->plugin;
    pthread_mutex_lock(&comm->lock);
    struct profiled_operation *operation = find_operation(comm, message, false);
    struct profiled_link *link = find_link(operation, message->peer, false);
    if (link) {
        void *step = start_step(operation, link, message);
        const uint32_t bytes = message->bytes;
        profiler_plugin_record(plugin, step, PROFILER_RECV_WAIT, bytes, message->start);
        profiler_plugin_record(plugin, step, PROFILER_RECV_FLUSH_WAIT, bytes, message->filled_at);
        profiler_plugin_record(plugin, step, PROFILER_RECV_GPU_WAIT, bytes, message->flushed_at);
        stop_step(operation, link, step, message->end);
    }
    pthread_mutex_unlock(&comm->lock);
}

void profiled_links_stop(struct profiled_operation *operation, int64_t time) {
    const struct profiler_plugin *plugin = &operation->comm->plugin;
    for (int i = 0; i < operation->link_count; i++) {
        const struct profiled_link *link = &operation->links[i];
        for (size_t step = 0; step < PROFILER_OPEN_STEPS; step++) {
            profiler_plugin_stop(plugin, link->sends[step], time);
        }
        profiler_plugin_stop(plugin, link->handle, time);
    }
}
