/* The GPU executor's life cycle. */
#include "bootstrap/all_gather.h"
#include "exec/gpu/ferry_state.h"
#include "monitor/monitor.h"

#include <stdlib.h>

/* The executors' part of the segment. */
struct region {
    size_t signals_bytes; /* they come first */
    size_t launch_counts;
    size_t host_arenas; /* untouched unless they are needed */
    size_t bytes;
};

static struct region region_for(int rank_count) {
    const size_t ranks = (size_t)rank_count;
    struct region region;
    region.signals_bytes = round_up(ranks * sizeof(struct gpu_signals), SEGMENT_ALIGNMENT);
    region.launch_counts = region.signals_bytes;
    region.host_arenas =
        region.launch_counts + round_up(ranks * sizeof(struct launch_counts), SEGMENT_ALIGNMENT);
    region.bytes = region.host_arenas + ranks * arena_layout_for(rank_count, STAGING_ON_HOST).bytes;
    return region;
}

size_t gpu_region_bytes(int rank_count) {
    return region_for(rank_count).bytes;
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
    for (int lane = 0; lane < GPU_LANES; lane++) {
        if (executor->side_streams[lane]) {
            cuda.stream_destroy(executor->side_streams[lane]);
        }
    }
    destroy_event(executor->latest_work.event);
    destroy_event(executor->latest_captured);
    destroy_event(executor->handoff);
    if (executor->desks) {
        cuda.free(executor->desks);
    }
    if (executor->arenas) {
        executor->arenas->remains.release(&executor->arenas->remains);
    }
    if (executor->ferry) {
        ferry_close(executor->ferry);
    }
    stamps_close(&executor->stamps);
    pinned_close(&executor->table);
    pinned_close(&executor->signals);
    free(executor);
}

static rondo_status open_own_resources(struct gpu_executor *executor,
                                       const struct executor_setup *setup) {
    cu_context context = setup->device.context;
    RETURN_IF_FAILED(gpu_kernels_load(context, &executor->kernels));
    int sm_count;
    RETURN_IF_CUDA_FAILED(
        cuda.device_attribute(&sm_count, CU_DEVICE_MULTIPROCESSOR_COUNT, executor->ordinal));
    const int most_blocks = sm_count * GPU_BLOCKS_PER_SM;
    executor->resident_blocks = (unsigned)most_blocks;
    const bool is_capped = setup->max_blocks > 0 && setup->max_blocks < most_blocks;
    executor->max_blocks = (unsigned)(is_capped ? setup->max_blocks : most_blocks);

    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_work.event, CU_EVENT_NO_TIMING));
    executor->latest_work.context = context;
    deferred_free_watch(&executor->latest_work);
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_captured, CU_EVENT_NO_TIMING));
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->handoff, CU_EVENT_NO_TIMING));
    return stamps_open(&executor->stamps, setup->traced);
}

static rondo_status open_meetings(struct gpu_executor *executor,
                                  const struct executor_setup *setup) {
    const size_t ranks = (size_t)executor->rank_count;
    const size_t desk_bytes = GPU_LANES * sizeof(struct gpu_desk);
    RETURN_IF_FAILED(device_memory_alloc(&executor->desks, desk_bytes, desk_bytes));
    RETURN_IF_FAILED(pinned_open(&executor->table, -1, 0, ranks * sizeof(cu_address)));
    RETURN_IF_FAILED(pinned_open(&executor->signals, setup->file,
                                 peer_table_bytes(executor->rank_count),
                                 region_for(executor->rank_count).signals_bytes));
    struct gpu_signals *own = signals_of(executor, executor->rank);
    for (int lane = 0; lane < GPU_LANES; lane++) {
        own->gates[lane].open = true;
    }
    monitor_poll_gates(setup->peers, (struct gate_words){(const uint32_t *)own->gates, GPU_LANES,
                                                         &own->disagreeing_lane});
    return RONDO_OK;
}

static rondo_status open_arenas(struct gpu_executor *executor, const struct executor_setup *setup) {
    const struct gpu_peers *peers = &executor->peers;
    const int rank_count = executor->rank_count;
    if (!peers->forbids_peer_memory || rank_count == 1) {
        const bool needs_staging = peers->ranks_in_context < rank_count || peers->forces_staging;
        executor->staging = needs_staging ? STAGING_ON_DEVICE : STAGING_NONE;
        executor->layout = arena_layout_for(rank_count, executor->staging);
        RETURN_IF_FAILED(arenas_open_on_device(&executor->arenas, peers, setup->deadline,
                                               executor->layout.bytes,
                                               executor->layout.eager_slots));
    }
    if (executor->arenas && executor->arenas->are_reachable) {
        return RONDO_OK;
    }
    executor->staging = STAGING_ON_HOST;
    executor->layout = arena_layout_for(rank_count, executor->staging);
    return arenas_open_on_host(&executor->arenas, peers, setup->file,
                               peer_table_bytes(executor->rank_count) +
                                   region_for(rank_count).host_arenas,
                               executor->layout.bytes);
}

static rondo_status open_in_context(struct gpu_executor *executor,
                                    const struct executor_setup *setup, size_t message_bytes) {
    RETURN_IF_FAILED(open_own_resources(executor, setup));
    if (message_bytes > 0) {
        executor->peers.context = setup->device.context;
        RETURN_IF_FAILED(ferry_open(executor, message_bytes));
        RETURN_IF_FAILED(ferry_siblings_join(executor, setup->segment));
        return all_gather_run(setup->peers, setup->deadline, "", 0);
    }
    const struct region region = region_for(executor->rank_count);
    char *shared = setup->segment->base + peer_table_bytes(executor->rank_count);
    struct gpu_peers *peers = &executor->peers;
    executor->launch_counts = (struct launch_counts *)(shared + region.launch_counts);

    RETURN_IF_FAILED(open_meetings(executor, setup));
    RETURN_IF_FAILED(gpu_peers_meet(peers, setup->peers, setup->deadline, setup->settings,
                                    executor->ordinal, setup->segment->process_token));
    RETURN_IF_FAILED(open_arenas(executor, setup));
    executor->shares_out =
        !peers->on_one_gpu || peers->forces_sharing_out || executor->staging == STAGING_ON_HOST;

    const enum gpu_waiter waiter = setup->settings->gpu_waiter;
    executor->yields = peers->take_turns && waiter == GPU_WAITER_YIELD;
    executor->may_come_to_yield = peers->take_turns && waiter == GPU_WAITER_AUTO;

    cu_address *table = executor->table.memory;
    for (size_t rank = 0; rank < (size_t)executor->rank_count; rank++) {
        table[rank] = executor->arenas->addresses[rank];
    }
    /* A stream that waits could block a sibling that is still setting up. */
    return all_gather_run(setup->peers, setup->deadline, "", 0);
}

rondo_status gpu_executor_open(struct gpu_executor **executor, const struct executor_setup *setup,
                               size_t message_bytes) {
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
    made->hardware_queues = hardware_queue_count(made->ordinal);
    made->may_fail_context = gpu_mps_state(made->ordinal) == MPS_OFF;
    *executor = made;

    const struct saved_context saved = context_enter(setup->device.context);
    const rondo_status status = open_in_context(made, setup, message_bytes);
    context_leave(saved);
    return status;
}

void gpu_executor_close(struct gpu_executor *executor) {
    if (executor->ferry) {
        ferry_siblings_leave(executor->ferry);
    }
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
