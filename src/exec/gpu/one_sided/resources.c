/* What a rank's one-sided calls need on its GPU, and the thread that has incoming puts landed. */
#include "exec/gpu/one_sided/one_sided.h"
#include "exec/gpu/state.h"
#include "exec/one_sided/put_thread.h"
#include "util/backoff.h"
#include "util/system.h"
#include "util/timeouts.h"

static void release(struct remains *remains) {
    struct gpu_one_sided *own = (struct gpu_one_sided *)remains;
    pinned_close(&own->boards);
    pinned_close(&own->rings);
    free(own);
}

void gpu_one_sided_release(struct gpu_one_sided *own) {
    if (own && atomic_fetch_sub(&own->references, 1) == 1) {
        release(&own->remains);
    }
}

void gpu_one_sided_close(struct gpu_one_sided *own) {
    if (own) {
        atomic_store(&own->is_closed, true);
        doorbell_wake(&own->landing_doorbell);
    }
}

void gpu_one_sided_open_gates(const struct gpu_one_sided *own) {
    if (!own) {
        return;
    }
    char *board = (char *)own->boards.memory + (own->own_board - own->first_board);
    struct signal_counts *counts = (struct signal_counts *)(board + sizeof(struct signal_board));
    for (int rank = 0; rank < own->rank_count; rank++) {
        STORE(counts[rank].is_gate_closed, false);
    }
}

/* ---- The landing thread. The driver may hold it up for any time, so nobody waits for it. ---- */

/* A kernel that cannot be launched leaves the packets to the next wait. */
static void land(struct gpu_one_sided *own, cu_stream stream) {
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    if (launch_kernel(own->landing_kernel, 1, GPU_BLOCK_THREADS, stream, &own->for_kernels,
                      sizeof own->for_kernels) != RONDO_OK) {
        atomic_store(&own->is_closed, true);
    }
    while (cuda.stream_query(stream) == CU_ERROR_NOT_READY) {
        backoff_pause(&backoff);
    }
}

static void serve(struct gpu_one_sided *own, cu_stream stream) {
    const struct put_ring *ring = own->staging.incoming;
    for (doorbell_arm(&own->landing_doorbell); !atomic_load(&own->is_closed);
         doorbell_arm(&own->landing_doorbell)) {
        const uint64_t emptied = LOAD(ring->emptied);
        if (emptied == LOAD(ring->filled)) {
            doorbell_sleep(&own->landing_doorbell, ENDLESS_SLEEP);
            continue;
        }
        land(own, stream);
        if (emptied == LOAD(ring->emptied)) {
            clock_sleep(POLL_PERIOD); /* another kernel is at it, or the windows are closed */
        }
    }
}

static void *landing_main(void *argument) {
    struct gpu_one_sided *own = argument;
    const struct saved_context saved = context_enter(own->remains.context);
    cu_stream stream;
    if (cuda.stream_create(&stream, CU_STREAM_NONBLOCKING) == CU_SUCCESS) {
        serve(own, stream);
        cuda.stream_destroy(stream);
    }
    context_leave(saved);
    if (atomic_fetch_sub(&own->references, 1) == 1) {
        deferred_free_later(&own->remains);
    }
    return NULL;
}

static rondo_status start_landing(struct gpu_one_sided *own) {
    pthread_t thread;
    atomic_fetch_add(&own->references, 1);
    const rondo_status status = thread_start(&thread, "rondo-gpu-land", landing_main, own);
    if (status == RONDO_OK) {
        pthread_detach(thread);
    } else {
        atomic_fetch_sub(&own->references, 1);
    }
    return status;
}

/* ---- Opening ---- */

static bool needs_links(const struct executor *executor) {
    return executor->rank_count > 1 &&
           (!executor->windows.maps_peers || placement_spans_hosts(executor->one_sided.placement));
}

static rondo_status pin_memory(struct executor *executor, struct gpu_one_sided *own) {
    const struct gpu_executor *gpu = executor->gpu;
    const struct one_sided *shared = &executor->one_sided;
    const bool maps_peers = executor->windows.maps_peers;
    own->own_board = one_sided_board_offset(shared, executor->rank);
    own->first_board = maps_peers ? 0 : own->own_board;
    const size_t board_count = maps_peers ? (size_t)gpu->peers.local_count : 1;
    const size_t offset = (size_t)(shared->boards - gpu->segment->base) + own->first_board;
    RETURN_IF_FAILED(pinned_open(&own->boards, gpu->segment->file, offset,
                                 board_count * one_sided_board_bytes(executor->rank_count)));
    own->for_kernels = (struct gpu_one_sided_rank){
        .signals =
            gpu->signals.address + (size_t)gpu->peers.local_index * sizeof(struct gpu_signals),
        .board = own->boards.address + (own->own_board - own->first_board),
        .landing_lock = gpu->kernels.landing_lock,
        .failures = gpu->kernels.failures};
    if (!needs_links(executor)) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(
        pinned_open(&own->rings, -1, 0, round_up(2 * sizeof(struct put_ring), SEGMENT_ALIGNMENT)));
    own->staging.outgoing = own->rings.memory;
    own->staging.incoming = own->staging.outgoing + 1;
    own->for_kernels.incoming = own->rings.address + sizeof(struct put_ring);
    return RONDO_OK;
}

/* A device executor has no other use for the host executor's links. */
static rondo_status open_links(struct executor *executor, struct gpu_one_sided *own) {
    struct gpu_executor *gpu = executor->gpu;
    struct one_sided *shared = &executor->one_sided;
    struct links *ends = &executor->host.links;
    RETURN_IF_FAILED(links_open(ends, executor->peers));
    RETURN_IF_FAILED(links_attach(ends, shared->placement, gpu->links_region, gpu->network));
    own->packet_bytes = min_size(ends->slot_bytes, PUT_RING_PACKET_BYTES);
    own->landing_kernel = gpu->kernels.land;
    own->staging.landing_doorbell = &own->landing_doorbell;
    own->staging.graphs = &gpu->remains.users;
    TAILQ_INIT(&own->staging.spilled);
    RETURN_IF_FAILED(start_landing(own));
    RETURN_IF_FAILED(put_thread_start(shared, ends, &own->staging));
    return executor->windows.maps_peers ? RONDO_OK : put_thread_listen_to_host(shared);
}

/* After a failure the communicator must fail, so that nothing uses what is half made. */
rondo_status gpu_one_sided_open(struct executor *executor) {
    struct gpu_executor *gpu = executor->gpu;
    if (atomic_load(&gpu->one_sided)) {
        return RONDO_OK;
    }
    struct gpu_one_sided *own = calloc(1, sizeof *own);
    if (!own) {
        return fail_no_memory("one-sided calls");
    }
    own->remains.context = gpu->peers.context;
    own->remains.release = release;
    own->references = 1;
    own->shared = &executor->one_sided;
    own->rank_count = executor->rank_count;
    const struct saved_context saved = context_enter(gpu->peers.context);
    const rondo_status status = pin_memory(executor, own);
    context_leave(saved);
    if (status != RONDO_OK) {
        deferred_free_later(&own->remains);
        return status;
    }
    atomic_store(&gpu->one_sided, own);
    return needs_links(executor) ? open_links(executor, own) : RONDO_OK;
}
