/* Version 8 may ask for the time of each event, on a clock of its choice. */
#include "trace/profiler/versions/adapter.h"

static int init(struct profiler_binding *binding, int *mask, profiler_logger *log) {
    const struct profiler_comm *comm = &binding->comm;
    return binding->table->init.v8(&binding->context, comm->id, mask, comm->name, comm->host_count,
                                   comm->rank_count, comm->rank, log, &binding->config);
}

static int start(const struct profiler_binding *binding, void **handle,
                 struct profiler_description_v8 *description) {
    return binding->table->start(binding->context, handle, description);
}

static int stop(const struct profiler_binding *binding, void *handle, uint64_t time) {
    return binding->table->stop.v8(handle, &(struct profiler_description_v8){.time = time});
}

static int record_state(const struct profiler_binding *binding, void *handle,
                        enum profiler_state state, struct profiler_state_details_v8 *details) {
    return binding->table->record_state(handle, (int)state, details);
}

const struct profiler_adapter profiler_v8 = {PROFILER_EVENTS_V5, init, start, stop, record_state};
