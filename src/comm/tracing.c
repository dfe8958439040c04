#include "comm/tracing.h"

#include "base/hash.h"
#include "comm/comm.h"

#include <stdio.h>

_Static_assert((int)ALGO_COUNT <= (int)RING_ALGORITHMS && (int)MAX_RANKS <= UINT16_MAX,
               "events have room for them");

static int64_t refresh(void *owner) {
    (void)owner;
    return 0;
}

/* An inner communicator's operations without a key are the library's own chatter. */
static bool label(void *owner, struct event *event, const char **key) {
    const rondo_comm *comm = owner;
    (void)event;
    *key = comm->label ? comm->label->key : NULL;
    return comm->label != NULL;
}

/* A communicator of one rank has no unique id. */
static uint64_t identify(const rondo_comm *comm) {
    const int64_t now = clock_now();
    return comm->rank_count > 1 ? hash_bytes(0, comm->id.name, sizeof comm->id.name)
                                : hash_bytes((uintptr_t)comm, &now, sizeof now);
}

void comm_join_trace(rondo_comm *comm, const rondo_comm *parent) {
    struct ring_comm facts = {.id = identify(comm),
                              .rank = comm->rank,
                              .size = comm->rank_count,
                              .device = comm->options.device.ordinal};
    snprintf(facts.name, sizeof facts.name, "%s", comm->options.name);
    snprintf(facts.local_transport, sizeof facts.local_transport, "%s", comm->gpu ? "cuda" : "shm");
    for (int algorithm = 0; algorithm < ALGO_COUNT; algorithm++) {
        trace_name_algorithm(algorithm, algo_name(algorithm));
    }
    comm->traced.owner = comm;
    comm->traced.refresh = refresh;
    comm->traced.label = comm->options.is_inner ? label : NULL;
    comm->host.traced_comm = &comm->traced;
    trace_join(&comm->traced, &facts, parent ? &parent->traced : NULL, &comm->options.settings);
}

static rondo_status check_comm(const rondo_comm *comm, const char *call) {
    return comm ? RONDO_OK : fail(RONDO_ERROR_ARGUMENT, "%s: comm is NULL", call);
}

rondo_status rondo_trace_stream_range_begin(rondo_comm *comm, const char *name,
                                            rondo_stream stream) {
    RETURN_IF_FAILED(check_comm(comm, "trace_stream_range_begin"));
    (void)stream;
    return rondo_trace_range_begin(name);
}

rondo_status rondo_trace_stream_range_end(rondo_comm *comm, rondo_stream stream) {
    RETURN_IF_FAILED(check_comm(comm, "trace_stream_range_end"));
    (void)stream;
    return rondo_trace_range_end();
}
