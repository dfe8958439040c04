#include "progress/open.h"

#include "exec/gpu/executor.h"
#include "progress/progress.h"

size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts) {
    return is_on_device ? gpu_region_bytes(rank_count, may_span_hosts)
                        : links_region_bytes(rank_count, may_span_hosts);
}

rondo_status executor_begin_open(struct executor *executor, bool is_on_device) {
    executor->rank = executor->plans.rank = executor->peers->rank;
    executor->rank_count = executor->plans.rank_count = executor->peers->rank_count;
    executor->entry = peers_own_entry(executor->peers);
    executor->call_counts =
        calloc(queue_count_for(executor->rank_count), sizeof *executor->call_counts);
    if (!executor->call_counts) {
        return fail_no_memory("a communicator");
    }
    return is_on_device
               ? RONDO_OK
               : host_executor_open(&executor->host, executor->peers, executor->settings->isa);
}

static rondo_status open_links(struct executor *executor, const struct executor_setup *setup) {
    executor->plans.host = &executor->host;
    return host_executor_link(&executor->host, setup->placement,
                              setup->segment->base + peer_table_bytes(executor->rank_count),
                              setup->network, setup->ranks_per_core);
}

rondo_status executor_open(struct executor *executor, const struct executor_setup *setup) {
    if (setup->device.ordinal == RONDO_DEVICE_HOST) {
        RETURN_IF_FAILED(async_open(executor));
        executor->ops = &host_executor_ops;
        executor->local_transport = "shm";
        return open_links(executor, setup);
    }
    if (gpu_has_proxy(setup)) {
        RETURN_IF_FAILED(device_open_proxy(executor, setup));
    }
    executor->ops = &device_executor_ops;
    RETURN_IF_FAILED(gpu_executor_open(&executor->gpu, setup));
    executor->plans.device = gpu_executor_describe(executor->gpu);
    executor->local_transport = gpu_local_transport(executor->gpu);
    return RONDO_OK;
}
