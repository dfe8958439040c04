/* The GPU executor's life cycle. */
#include "bootstrap/all_gather.h"
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "monitor/monitor.h"

#include <stdlib.h>

/* The executors' part of the segment. Most of it stays untouched. */
struct region {
    size_t signals_bytes; /* they come first */
    size_t launch_positions;
    size_t mappings;
    size_t host_inboxes;
    size_t relay_board;
    size_t bundles;
    size_t links; /* of proxies on one host */
};

static struct region region_for(int rank_count) {
    const int most_local = min_int(rank_count, GPU_MAX_RANKS);
    const size_t locals = (size_t)most_local;
    struct region region;
    region.signals_bytes = round_up(locals * sizeof(struct gpu_signals), SEGMENT_ALIGNMENT);
    region.launch_positions = region.signals_bytes;
    region.mappings =
        region.launch_positions +
        round_up((size_t)rank_count * launch_positions_bytes(rank_count), SEGMENT_ALIGNMENT);
    region.host_inboxes =
        region.mappings + round_up(gpu_mappings_region_bytes(most_local), SEGMENT_ALIGNMENT);
    region.relay_board = region.host_inboxes + locals * layout_largest_inbox(2);
    region.bundles = region.relay_board + round_up(sizeof(struct relay_board), SEGMENT_ALIGNMENT);
    region.links = region.bundles + proxy_bundles_bytes(rank_count);
    return region;
}

size_t gpu_region_bytes(int rank_count, bool may_span_hosts) {
    return region_for(rank_count).links + links_region_bytes(rank_count, may_span_hosts);
}

bool gpu_has_proxy(const struct executor_setup *setup) {
    const int rank_count = setup->peers->rank_count;
    return gpu_largest_local_count(setup->placement, rank_count, setup->settings) < rank_count;
}

const char *gpu_local_transport(const struct gpu_executor *executor) {
    return executor->peers.local_count > 1 ? "cuda" : "shm";
}

bool gpu_host_has_peer_access(const struct gpu_executor *executor) {
    return executor->peers.largest_local_count > 1 && executor->inboxes.all_have_peer_access;
}

bool gpu_all_hosts_have_peer_access(const struct gpu_executor *executor) {
    return executor->all_hosts_have_peer_access;
}

struct algo_device gpu_executor_describe(const struct gpu_executor *executor) {
    return executor->for_choice;
}

static void destroy_event(cu_event event) {
    if (event) {
        cuda.event_destroy(event);
    }
}

/* The communicator and its segment are gone by now. */
static void release_executor(struct remains *remains) {
    struct gpu_executor *executor = (struct gpu_executor *)remains;
    if (executor->latest_work.event) {
        deferred_free_unwatch(&executor->latest_work);
    }
    if (executor->side_stream) {
        cuda.stream_destroy(executor->side_stream);
    }
    destroy_event(executor->latest_work.event);
    destroy_event(executor->latest_captured);
    destroy_event(executor->handoff);
    state_close(executor);
    gpu_one_sided_release(atomic_load(&executor->one_sided));
    gpu_inboxes_close(&executor->inboxes, &executor->peers);
    proxy_links_free(&executor->proxy_links);
    stamps_close(&executor->stamps);
    pinned_close(&executor->signals);
    programs_free(&executor->programs);
    plan_free(&executor->copy_to_self);
    free(executor->work.data);
    free(executor->work.proxy_gates);
    free(executor->courtesies);
    free(executor);
}

static rondo_status open_own_resources(struct gpu_executor *executor,
                                       const struct executor_setup *setup) {
    cu_context context = setup->device.context;
    RETURN_IF_FAILED(gpu_kernels_load(context, &executor->kernels));
    executor->courtesies = calloc(queue_count_for(executor->rank_count), sizeof(struct courtesy));
    if (!executor->courtesies) {
        return fail_no_memory("a communicator");
    }
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_work.event, CU_EVENT_NO_TIMING));
    executor->latest_work.context = context;
    deferred_free_watch(&executor->latest_work);
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_captured, CU_EVENT_NO_TIMING));
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->handoff, CU_EVENT_NO_TIMING));
    return stamps_open(&executor->stamps, setup->traced);
}

static rondo_status open_signals(struct gpu_executor *executor,
                                 const struct executor_setup *setup) {
    const bool are_shared = executor->peers.local_count > 1;
    const size_t bytes = (size_t)executor->peers.local_count * sizeof(struct gpu_signals);
    RETURN_IF_FAILED(pinned_open(&executor->signals, are_shared ? setup->file : -1,
                                 are_shared ? peer_table_bytes(executor->rank_count) : 0,
                                 round_up(bytes, SEGMENT_ALIGNMENT)));
    const struct gpu_alerts *alerts = &own_signals(executor)->alerts;
    monitor_poll_alerts(setup->peers, (struct alert_words){(const uint32_t *)alerts,
                                                           sizeof *alerts / sizeof(uint32_t)});
    return RONDO_OK;
}

static rondo_status open_proxy_links(struct gpu_executor *executor,
                                     const struct executor_setup *setup) {
    const struct region region = region_for(executor->rank_count);
    const size_t start = peer_table_bytes(executor->rank_count);
    char *shared = setup->segment->base + start;
    const struct proxy_links_setup links = {.layout = &executor->layout,
                                            .peers = &executor->peers,
                                            .placement = setup->placement,
                                            .settings = setup->settings,
                                            .network = setup->network,
                                            .ordinal = executor->ordinal,
                                            .may_relay = !setup->policy->never_relays,
                                            .links_region = shared + region.links,
                                            .board =
                                                (struct relay_board *)(shared + region.relay_board),
                                            .file = setup->file,
                                            .bundles_offset = start + region.bundles};
    return proxy_links_open(&executor->proxy_links, &links);
}

static rondo_status open_links(struct gpu_executor *executor, const struct executor_setup *setup) {
    const struct gpu_peers *peers = &executor->peers;
    const int rank_count = executor->rank_count;
    executor->layout = peers->has_proxy
                           ? layout_with_proxy(rank_count, peers->largest_local_count,
                                               peers->channel_count, peers->streams_wait)
                           : layout_for(rank_count, peers->channel_count, peers->streams_wait,
                                        peers->on_one_gpu && !peers->acts_as_a_gpu_each);
    if (peers->has_proxy) {
        RETURN_IF_FAILED(open_proxy_links(executor, setup));
    }
    const struct inbox_setup inboxes = {.peers = peers,
                                        .deadline = setup->deadline,
                                        .settings = setup->settings,
                                        .ordinal = executor->ordinal,
                                        .inbox_bytes = executor->layout.inbox_bytes,
                                        .file = setup->file,
                                        .offset = peer_table_bytes(rank_count) +
                                                  region_for(rank_count).host_inboxes,
                                        .probe = executor->kernels.probe};
    RETURN_IF_FAILED(gpu_inboxes_open(&executor->inboxes, &inboxes));
    if (peers->has_proxy) {
        RETURN_IF_FAILED(proxy_links_place_bundles(
            &executor->proxy_links, executor->inboxes.all_have_peer_access, setup->deadline));
    }
    const struct plan_shape alone = {.kind = KIND_BROADCAST, .rank_count = 1};
    RETURN_IF_FAILED(algo_build(ALGO_ONE_SHOT, &alone, &executor->copy_to_self));
    return state_open(executor);
}

static rondo_status meet_peers(struct gpu_executor *executor, const struct executor_setup *setup) {
    const int most_channels = layout_most_channels(executor->rank_count);
    const struct meeting_setup meeting = {
        .peer_table = setup->peers,
        .placement = setup->placement,
        .deadline = setup->deadline,
        .settings = setup->settings,
        .ordinal = executor->ordinal,
        .process_token = setup->segment->process_token,
        .most_channels =
            setup->max_blocks > 0 ? min_int(most_channels, setup->max_blocks) : most_channels};
    return gpu_peers_meet(&executor->peers, &meeting);
}

static rondo_status agree_on_peer_access(struct gpu_executor *executor,
                                         const struct executor_setup *setup) {
    bool has_access = gpu_host_has_peer_access(executor);
    RETURN_IF_FAILED(all_gather_run(setup->peers, setup->deadline, &has_access, sizeof has_access));
    for (int rank = 0; has_access && rank < executor->rank_count; rank++) {
        all_gather_read(setup->peers, rank, &has_access, sizeof has_access);
    }
    executor->all_hosts_have_peer_access = has_access;
    return RONDO_OK;
}

static rondo_status open_in_context(struct gpu_executor *executor,
                                    const struct executor_setup *setup) {
    RETURN_IF_FAILED(open_own_resources(executor, setup));
    const struct gpu_peers *peers = &executor->peers;
    const struct region region = region_for(executor->rank_count);
    char *shared = setup->segment->base + peer_table_bytes(executor->rank_count);
    executor->launch_positions = shared + region.launch_positions;
    executor->segment = setup->segment;
    executor->links_region = shared + region.links;
    executor->network = setup->network;

    RETURN_IF_FAILED(meet_peers(executor, setup));
    RETURN_IF_FAILED(open_signals(executor, setup));
    RETURN_IF_FAILED(open_links(executor, setup));
    /* Both add pieces that siblings do not count on, which would put their launches out of step. */
    const bool has_peer_memory = !peers->has_proxy && executor->inboxes.all_have_peer_access &&
                                 !peers->acts_as_a_gpu_each &&
                                 !(peers->streams_wait && peers->some_are_siblings);
    executor->may_reply = has_peer_memory && peers->on_one_gpu;
    executor->for_choice = (struct algo_device){
        .streams_wait = peers->streams_wait,
        .take_turns = peers->some_take_turns,
        .may_reply = executor->may_reply,
        .tile_bytes = layout_tile_bytes(&executor->layout, GPU_COLLECTIVES),
        .sent_tile_bytes = layout_tile_bytes(&executor->layout, GPU_TRANSFERS)};
    executor->may_use_offers = has_peer_memory && !peers->forces_staging;
    if (executor->may_use_offers && peers->ranks_in_context < executor->rank_count) {
        RETURN_IF_FAILED(gpu_mappings_open(&executor->mappings, peers, executor->ordinal,
                                           setup->segment, shared + region.mappings));
    }
    const enum gpu_waiter waiter = setup->settings->gpu_waiter;
    executor->yields = peers->take_turns && waiter == GPU_WAITER_YIELD;
    executor->may_come_to_yield = peers->take_turns && waiter == GPU_WAITER_AUTO;

    /* This comes last, since a stream that waits could block a sibling that is still setting up. */
    return agree_on_peer_access(executor, setup);
}

rondo_status gpu_executor_open(struct gpu_executor **executor, const struct executor_setup *setup) {
    struct gpu_executor *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    made->remains.context = setup->device.context;
    made->remains.release = release_executor;
    made->peer_table = setup->peers;
    made->rank = setup->peers->rank;
    made->rank_count = setup->peers->rank_count;
    made->ordinal = setup->device.ordinal;
    made->may_fail_context = gpu_mps_state(made->ordinal) == MPS_OFF;
    made->programs = (struct programs){.peers = &made->peers, .proxy_links = &made->proxy_links};
    *executor = made;

    const struct saved_context saved = context_enter(setup->device.context);
    const rondo_status status = open_in_context(made, setup);
    context_leave(saved);
    return status;
}

void gpu_executor_close(struct gpu_executor *executor) {
    gpu_one_sided_close(atomic_load(&executor->one_sided));
    proxy_links_close(&executor->proxy_links);
    gpu_mappings_close(executor->mappings);
    /* A graph that is replayed from now on gets no result. An abort's release stands. */
    if (atomic_load(&executor->remains.users) > 0 && executor->may_fail_context) {
        gpu_executor_fail_context(executor, clock_now());
    }
    /* Freeing waits for the user's kernels too, and an abort must not. */
    if (atomic_load(&peers_own_entry(executor->peer_table)->liveness.presence) != PRESENCE_LEFT) {
        deferred_free_later(&executor->remains);
    } else {
        deferred_free_when_safe(&executor->remains);
    }
}
