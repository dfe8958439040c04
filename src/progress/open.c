#include "progress/open.h"

#include "exec/gpu/executor.h"
#include "progress/progress.h"

size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts) {
    const bool may_use_kernels = is_on_device && rank_count <= GPU_MAX_RANKS;
    return max_size(links_region_bytes(rank_count, may_span_hosts),
                    may_use_kernels ? gpu_region_bytes(rank_count) : 0);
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
    return host_executor_link(&executor->host, executor->plans.placement,
                              setup->segment->base + peer_table_bytes(executor->rank_count),
                              setup->network, setup->ranks_per_core);
}

static rondo_status open_staged(struct executor *executor, const struct executor_setup *setup) {
    struct host_executor *host = &executor->host;
    RETURN_IF_FAILED(host_executor_open(host, setup->peers, setup->settings->isa));
    RETURN_IF_FAILED(open_links(executor, setup));
    host->transfer_message_bytes =
        ferry_message_bytes(executor->rank_count, host->links.slot_bytes);
    RETURN_IF_FAILED(staging_open(executor));
    executor->ops = &staging_executor_ops;
    return gpu_executor_open(&executor->gpu, setup, host->transfer_message_bytes);
}

rondo_status executor_open(struct executor *executor, const struct executor_setup *setup) {
    if (setup->device.ordinal == RONDO_DEVICE_HOST) {
        RETURN_IF_FAILED(async_open(executor));
        executor->ops = &host_executor_ops;
        return open_links(executor, setup);
    }
    if (executor->plans.placement || executor->rank_count > GPU_MAX_RANKS ||
        setup->settings->gpu_schedule == GPU_SCHEDULE_PROXY) {
        return open_staged(executor, setup);
    }
    executor->ops = &gpu_executor_ops;
    RETURN_IF_FAILED(gpu_executor_open(&executor->gpu, setup, 0));
    executor->plans.device = gpu_executor_describe(executor->gpu);
    return RONDO_OK;
}
