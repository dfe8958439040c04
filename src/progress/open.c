#include "progress/open.h"

#include "exec/gpu/executor.h"
#include "progress/progress.h"

size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts) {
    const bool may_use_kernels = is_on_device && rank_count <= GPU_MAX_RANKS;
    return max_size(links_region_bytes(rank_count, may_span_hosts),
                    may_use_kernels ? gpu_region_bytes(rank_count) : 0);
}

rondo_status executor_begin_open(struct executor *executor, const struct executor_setup *setup) {
    executor->owner = setup->owner;
    executor->rank = setup->peers->rank;
    executor->rank_count = setup->peers->rank_count;
    executor->health = setup->health;
    executor->settings = setup->settings;
    executor->peers = setup->peers;
    executor->entry = peers_own_entry(setup->peers);
    executor->stall = setup->stall;
    atomic_store(&executor->error_queries_lacking, setup->error_queries);
    executor->host.traced_comm = setup->traced;
    executor->call_counts =
        calloc(queue_count_for(executor->rank_count), sizeof *executor->call_counts);
    if (!executor->call_counts) {
        return fail_no_memory("a communicator");
    }
    return setup->device.ordinal == RONDO_DEVICE_HOST
               ? host_executor_open(&executor->host, setup->peers, setup->settings->isa)
               : RONDO_OK;
}

static rondo_status open_links(struct executor *executor, const struct executor_setup *setup) {
    executor->plans.host = &executor->host;
    return host_executor_link(&executor->host, setup->placement,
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
    /* A plugin may have threads of its own, which need this core to move a message. */
    executor->shares_its_core = setup->ranks_per_core > 1 || setup->has_plugin;
    executor->plans.policy = setup->policy;
    executor->plans.placement = setup->placement;
    executor->plans.rank = executor->rank;
    executor->plans.rank_count = executor->rank_count;
    executor->plans.core_count = setup->core_count;
    if (setup->device.ordinal == RONDO_DEVICE_HOST) {
        RETURN_IF_FAILED(async_open(executor));
        executor->ops = &host_executor_ops;
        return open_links(executor, setup);
    }
    if (setup->placement || executor->rank_count > GPU_MAX_RANKS ||
        setup->settings->gpu_schedule == GPU_SCHEDULE_PROXY) {
        return open_staged(executor, setup);
    }
    executor->ops = &gpu_executor_ops;
    return gpu_executor_open(&executor->gpu, setup, 0);
}
