/* Version 4 learns of the communicator once, and gets the GPU's times and each step's bytes. */
#include "trace/profiler/versions/adapter.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "see profiler_description_v4");

static int init(struct profiler_binding *binding, int *mask, profiler_logger *log) {
    const struct profiler_comm *comm = &binding->comm;
    return binding->table->init.v4(&binding->context, mask, comm->name, comm->id, comm->host_count,
                                   comm->rank_count, comm->rank, log);
}

static int start(const struct profiler_binding *binding, void **handle,
                 struct profiler_description_v8 *given) {
    struct profiler_description_v4 description = {given->type, profiler_parent_v1(given),
                                                  given->rank, given->details};
    return binding->table->start(binding->context, handle, &description);
}

int profiler_record_state_v4(const struct profiler_binding *binding, void *handle,
                             enum profiler_state state, struct profiler_state_details_v8 *details) {
    return binding->table->record_state(handle, (int)state, &details->value);
}

const struct profiler_adapter profiler_v4 = {PROFILER_EVENTS_V3, init, start, profiler_stop_v1,
                                             profiler_record_state_v4};
