#include "progress/open.h"

#include "exec/gpu/executor.h"
#include "progress/progress.h"

size_t executor_segment_bytes(int rank_count, bool is_on_device, bool may_span_hosts) {
    const size_t bytes = is_on_device ? gpu_region_bytes(rank_count, may_span_hosts)
                                      : links_region_bytes(rank_count, may_span_hosts);
    return round_up(bytes, SEGMENT_ALIGNMENT) + one_sided_region_bytes(rank_count);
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

static int greatest_common_divisor(int a, int b) {
    while (b != 0) {
        const int rest = a % b;
        a = b;
        b = rest;
    }
    return a;
}

/* The largest size at which no aligned block of ranks spans hosts. */
static int largest_team(const struct placement *placement, int rank_count) {
    int size = rank_count;
    for (int rank = 1; rank < rank_count; rank++) {
        if (!placement_shares_host(placement, rank - 1, rank)) {
            size = greatest_common_divisor(size, rank);
        }
    }
    return size;
}

rondo_status executor_open(struct executor *executor, const struct executor_setup *setup) {
    struct windows *windows = &executor->windows;
    windows->peers = setup->peers;
    windows->device = setup->device;
    windows->are_possible =
        !windows_are_on_device(windows) || virtual_memory_is_supported(setup->device.ordinal);
    windows->maps_peers = true;
    windows->team_size = 1;
    struct one_sided *one_sided = &executor->one_sided;
    one_sided->peers = setup->peers;
    one_sided->placement = setup->placement;
    one_sided->health = executor->health;
    one_sided->windows = windows;
    one_sided->boards =
        setup->segment->base + setup->segment->bytes - one_sided_region_bytes(executor->rank_count);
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
    windows->maps_peers = gpu_host_has_peer_access(executor->gpu);
    if (gpu_all_hosts_have_peer_access(executor->gpu)) {
        windows->team_size = largest_team(setup->placement, executor->rank_count);
    }
    return RONDO_OK;
}
