/* The GPU executor's life cycle. */
#include "bootstrap/all_gather.h"
#include "exec/gpu/ferry/state.h"
#include "monitor/monitor.h"

#include <stdlib.h>

enum {
    FERRY_BLOCKS_PER_SM = 4
};

_Static_assert(sizeof(struct gpu_state) <= STORED_WORK_OFFSET, "the state fits");

/* The executors' part of the segment. */
struct region {
    size_t signals_bytes; /* they come first */
    size_t launch_positions;
    size_t mappings;
    size_t host_inboxes; /* untouched unless they are needed */
    size_t bytes;
};

static struct region region_for(int rank_count) {
    const size_t ranks = (size_t)rank_count;
    struct region region;
    region.signals_bytes = round_up(ranks * sizeof(struct gpu_signals), SEGMENT_ALIGNMENT);
    region.launch_positions = region.signals_bytes;
    region.mappings = region.launch_positions +
                      round_up(ranks * sizeof(struct launch_positions), SEGMENT_ALIGNMENT);
    region.host_inboxes =
        region.mappings + round_up(gpu_mappings_region_bytes(rank_count), SEGMENT_ALIGNMENT);
    region.bytes = region.host_inboxes + ranks * (ranks - 1) * layout_largest_inbox(rank_count);
    return region;
}

size_t gpu_region_bytes(int rank_count) {
    return region_for(rank_count).bytes;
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
    for (int queue = 0; queue < GPU_QUEUES; queue++) {
        if (executor->side_streams[queue]) {
            cuda.stream_destroy(executor->side_streams[queue]);
        }
    }
    destroy_event(executor->latest_work.event);
    destroy_event(executor->latest_captured);
    destroy_event(executor->handoff);
    if (executor->state) {
        cuda.free(executor->state);
    }
    gpu_inboxes_close(&executor->inboxes);
    if (executor->ferry) {
        ferry_close(executor->ferry);
    }
    stamps_close(&executor->stamps);
    pinned_close(&executor->signals);
    programs_free(&executor->programs);
    plan_free(&executor->copy_to_self);
    free(executor->work.data);
    free(executor);
}

static rondo_status open_own_resources(struct gpu_executor *executor,
                                       const struct executor_setup *setup) {
    cu_context context = setup->device.context;
    RETURN_IF_FAILED(gpu_kernels_load(context, &executor->kernels));
    int sm_count;
    RETURN_IF_CUDA_FAILED(
        cuda.device_attribute(&sm_count, CU_DEVICE_MULTIPROCESSOR_COUNT, executor->ordinal));
    const int most_blocks = sm_count * FERRY_BLOCKS_PER_SM;
    const bool is_capped = setup->max_blocks > 0 && setup->max_blocks < most_blocks;
    executor->max_blocks = (unsigned)(is_capped ? setup->max_blocks : most_blocks);

    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_work.event, CU_EVENT_NO_TIMING));
    executor->latest_work.context = context;
    deferred_free_watch(&executor->latest_work);
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->latest_captured, CU_EVENT_NO_TIMING));
    RETURN_IF_CUDA_FAILED(cuda.event_create(&executor->handoff, CU_EVENT_NO_TIMING));
    return stamps_open(&executor->stamps, setup->traced);
}

static rondo_status open_signals(struct gpu_executor *executor,
                                 const struct executor_setup *setup) {
    RETURN_IF_FAILED(pinned_open(&executor->signals, setup->file,
                                 peer_table_bytes(executor->rank_count),
                                 region_for(executor->rank_count).signals_bytes));
    const struct gpu_alerts *alerts = &signals_of(executor, executor->rank)->alerts;
    monitor_poll_alerts(setup->peers, (struct alert_words){(const uint32_t *)alerts,
                                                           sizeof *alerts / sizeof(uint32_t)});
    return RONDO_OK;
}

static rondo_status write_state(const struct gpu_executor *executor, cu_stream stream) {
    struct gpu_inbox_pair inboxes[GPU_MAX_RANKS];
    for (int rank = 0; rank < GPU_MAX_RANKS; rank++) {
        inboxes[rank] =
            (struct gpu_inbox_pair){executor->inboxes.own[rank], executor->inboxes.theirs[rank]};
    }
    RETURN_IF_FAILED(upload(executor, stream, executor->state + offsetof(struct gpu_state, inboxes),
                            inboxes, sizeof inboxes));
    RETURN_IF_CUDA_FAILED(
        cuda.copy_async(executor->state + offsetof(struct gpu_state, earlier_failures),
                        executor->kernels.failures, sizeof(uint32_t), stream));
    RETURN_IF_CUDA_FAILED(cuda.stream_synchronize(stream));
    return RONDO_OK;
}

static rondo_status open_state(struct gpu_executor *executor) {
    RETURN_IF_FAILED(device_memory_alloc(&executor->state, SCRATCH_OFFSET + SCRATCH_BYTES,
                                         offsetof(struct gpu_state, cursors)));
    cu_stream stream;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&stream, CU_STREAM_NONBLOCKING));
    const rondo_status status = write_state(executor, stream);
    cuda.stream_destroy(stream);
    return status;
}

static rondo_status open_links(struct gpu_executor *executor, const struct executor_setup *setup) {
    const struct gpu_peers *peers = &executor->peers;
    const int rank_count = executor->rank_count;
    executor->layout = layout_for(rank_count, peers->channel_count, peers->streams_wait,
                                  peers->on_one_gpu && !peers->acts_as_a_gpu_each);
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
    const struct plan_shape alone = {.kind = KIND_BROADCAST, .rank_count = 1};
    RETURN_IF_FAILED(algo_build(ALGO_ONE_SHOT, &alone, &executor->copy_to_self));
    return open_state(executor);
}

static rondo_status open_in_context(struct gpu_executor *executor,
                                    const struct executor_setup *setup, size_t message_bytes) {
    RETURN_IF_FAILED(open_own_resources(executor, setup));
    struct gpu_peers *peers = &executor->peers;
    if (message_bytes > 0) {
        peers->context = setup->device.context;
        peers->hardware_queues = gpu_hardware_queues(executor->ordinal);
        RETURN_IF_FAILED(ferry_open(executor, message_bytes));
        RETURN_IF_FAILED(ferry_siblings_join(executor, setup->segment));
        return all_gather_run(setup->peers, setup->deadline, "", 0);
    }
    const struct region region = region_for(executor->rank_count);
    char *shared = setup->segment->base + peer_table_bytes(executor->rank_count);
    executor->launch_positions = (struct launch_positions *)(shared + region.launch_positions);

    RETURN_IF_FAILED(open_signals(executor, setup));
    const int most_channels =
        min_int(layout_most_channels(executor->rank_count), (int)executor->max_blocks);
    RETURN_IF_FAILED(gpu_peers_meet(peers, setup->peers, setup->deadline, setup->settings,
                                    executor->ordinal, setup->segment->process_token,
                                    most_channels));
    RETURN_IF_FAILED(open_links(executor, setup));
    /* Both add pieces that siblings do not count on, which would put their launches out of step. */
    const bool has_peer_memory = executor->inboxes.all_have_peer_access &&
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
