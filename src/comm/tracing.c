/* What the profiler knows of a communicator, and the ranges that users mark on its streams. */
#include "comm/setup.h"
#include "trace/profiler/versions/adapter.h"
#include "trace/recorder.h"
#include "transport/plugin/instance.h"
#include "util/hash_table.h"

#include <stdio.h>

_Static_assert((int)ALGO_COUNT <= (int)UNKNOWN_ALGORITHM && (int)MAX_RANKS <= UINT16_MAX,
               "events have room for them");

static int64_t refresh(void *owner) {
    const rondo_comm *comm = owner;
    executor_read_stamps(&comm->executor);
    return atomic_load(&peers_own_entry(&comm->peers)->network.clock_offset);
}

static bool is_remote(void *owner, int peer) {
    return peer_is_remote(&((const rondo_comm *)owner)->peers, peer);
}

static void name_transports(const rondo_comm *comm, struct ring_comm *facts) {
    const char *local = comm->executor.local_transport;
    for (int peer = 0; peer < comm->rank_count; peer++) {
        if (peer_is_remote(&comm->peers, peer)) {
            snprintf(facts->remote_transport, RING_NAME_BYTES, "%s",
                     comm->remote.network.ops->kind);
        } else if (peer != comm->rank) {
            snprintf(facts->local_transport, RING_NAME_BYTES, "%s", local);
        }
    }
}

/* An inner communicator's operations without a key are the library's own chatter. */
static const char *current_key(void *owner) {
    return ((const rondo_comm *)owner)->key;
}

/* A communicator of one rank has no unique id. */
static uint64_t identify(const rondo_comm *comm) {
    const int64_t now = clock_now();
    return comm->rank_count > 1 ? hash_bytes(0, comm->id.name, sizeof comm->id.name)
                                : hash_bytes((uintptr_t)comm, &now, sizeof now);
}

/* Plugins ask CUDA for the current device, to learn which is the communicator's. */
void comm_open_profiler(rondo_comm *comm) {
    const struct placement *placement = comm->remote.placement;
    const struct plugin_instance *network = comm->remote.plugin;
    const struct profiler_comm description = {.id = identify(comm),
                                              .name = comm->options.name,
                                              .host_count = placement ? placement->host_count : 1,
                                              .rank_count = comm->rank_count,
                                              .rank = comm->rank};
    const bool is_on_device = executor_is_on_device(&comm->executor);
    const struct saved_context saved =
        is_on_device ? context_enter(comm->options.device.context) : (struct saved_context){0};
    comm->traced.is_on_device = is_on_device;
    comm->traced.profiled =
        profiler_open(comm->options.settings.profiler_plugin,
                      network ? network->plugin->path : NULL, &description, is_on_device);
    if (is_on_device) {
        context_leave(saved);
    }
}

void comm_join_trace(rondo_comm *comm, const rondo_comm *parent) {
    struct ring_comm facts = {.id = identify(comm),
                              .rank = comm->rank,
                              .size = comm->rank_count,
                              .device = comm->options.device.ordinal};
    snprintf(facts.name, sizeof facts.name, "%s", comm->options.name);
    name_transports(comm, &facts);
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        trace_name_algorithm(algorithm, algo_name(algorithm));
    }
    comm->traced.owner = comm;
    comm->traced.refresh = refresh;
    comm->traced.is_remote = facts.remote_transport[0] ? is_remote : NULL;
    comm->traced.current_key = comm->options.is_inner ? current_key : NULL;
    trace_join(&comm->traced, &facts, parent ? &parent->traced : NULL, &comm->options.settings);
}

/* A communicator that has failed or ended, or is not yet made, leaves the stream alone. */
static rondo_status stamp_range(const rondo_comm *handle, rondo_stream stream, const char *name) {
    const struct span *range = trace_is_on() ? marks_innermost_range() : NULL;
    rondo_comm *comm;
    if (!range || comm_enter(handle, &comm) != RONDO_OK) {
        return RONDO_OK;
    }
    if (!health_is_ok(&comm->health) || !comm_is_of_this_process(comm)) {
        return handle_leave(RONDO_OK);
    }
    return handle_leave(executor_stamp_range(&comm->executor, stream, name ? range : NULL, name));
}

rondo_status rondo_trace_stream_range_begin(rondo_comm *comm, const char *name,
                                            rondo_stream stream) {
    RETURN_IF_FAILED(rondo_comm_check(comm));
    RETURN_IF_FAILED(rondo_trace_range_begin(name));
    const rondo_status status = stamp_range(comm, stream, name);
    if (status != RONDO_OK) {
        rondo_trace_range_end();
    }
    return status;
}

rondo_status rondo_trace_stream_range_end(rondo_comm *comm, rondo_stream stream) {
    RETURN_IF_FAILED(rondo_comm_check(comm));
    const rondo_status status = stamp_range(comm, stream, NULL);
    RETURN_IF_FAILED(rondo_trace_range_end());
    return status;
}
