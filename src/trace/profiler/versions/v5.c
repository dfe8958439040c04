/* Version 5 adds the program's calls, which become the parents of operations. */
#include "trace/profiler/versions/adapter.h"

static int init(struct profiler_binding *binding, int *mask, profiler_logger *log) {
    const struct profiler_comm *comm = &binding->comm;
    return binding->table->init.v5(&binding->context, comm->id, mask, comm->name, comm->host_count,
                                   comm->rank_count, comm->rank, log);
}

static int start(const struct profiler_binding *binding, void **handle,
                 struct profiler_description_v8 *given) {
    struct profiler_description_v4 description = {given->type, given->parent, given->rank,
                                                  given->details};
    return binding->table->start(binding->context, handle, &description);
}

const struct profiler_adapter profiler_v5 = {PROFILER_EVENTS_V5, init, start, profiler_stop_v1,
                                             profiler_record_state_v4};
