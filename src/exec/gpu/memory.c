/*
 * The executor's device memory, and its suspension.
 *
 * A suspension saves the state and the inboxes in host memory, and a resume restores them bit for
 * bit, so a send that has not been received yet survives. Graphs hold the state's address, which
 * therefore stays reserved. The inboxes come back elsewhere, since only the state has their
 * addresses.
 */
#include "bootstrap/all_gather.h"
#include "exec/gpu/state.h"
#include "util/timeouts.h"

#include <stdio.h>
#include <stdlib.h>

#define STORED_WORK_BYTES (448 * KIB)
#define STORED_WORK_FOR_A_PROXIED_RANK ((size_t)256) /* whose links and steps programs name */

/* ---- The state ---- */

static struct state_layout lay_out_state(const struct gpu_executor *executor) {
    const struct gpu_layout *links = &executor->layout;
    const size_t proxied_ranks = executor->peers.has_proxy ? (size_t)executor->rank_count : 0;
    const size_t count_bytes =
        proxied_ranks * (size_t)links->channel_count * sizeof(struct gpu_proxy_counts);
    struct state_layout layout = {.proxy_counts = sizeof(struct gpu_state)};
    layout.stored_work = round_up(layout.proxy_counts + count_bytes, GPU_TILE_ALIGNMENT);
    const size_t stored_bytes = STORED_WORK_BYTES + proxied_ranks * STORED_WORK_FOR_A_PROXIED_RANK;
    layout.kept_programs = layout.stored_work + stored_bytes;
    layout.scratch = layout.kept_programs + (proxied_ranks > 0 ? 2 * stored_bytes : 0);
    layout.bytes = layout.scratch + links->links[GPU_COLLECTIVES].count * links->scratch_bytes;
    return layout;
}

static bool has_virtual_state(const struct gpu_executor *executor) {
    return executor->virtual_state.address != 0;
}

static rondo_status allocate_state(struct gpu_executor *executor) {
    const size_t bytes = executor->state_layout.bytes;
    if (virtual_memory_create(&executor->virtual_state, executor->ordinal, bytes) != CU_SUCCESS) {
        return device_memory_alloc(&executor->state, bytes);
    }
    executor->state = executor->virtual_state.address;
    return RONDO_OK;
}

static rondo_status write_inbox_addresses(const struct gpu_executor *executor) {
    struct gpu_inbox_pair inboxes[GPU_MAX_RANKS];
    for (int rank = 0; rank < GPU_MAX_RANKS; rank++) {
        inboxes[rank] =
            (struct gpu_inbox_pair){executor->inboxes.own[rank], executor->inboxes.theirs[rank]};
    }
    cu_stream stream;
    RETURN_IF_CUDA_FAILED(cuda.stream_create(&stream, CU_STREAM_NONBLOCKING));
    const rondo_status status =
        upload(executor, stream, executor->state + offsetof(struct gpu_state, inboxes), inboxes,
               sizeof inboxes);
    const cu_result result = cuda.stream_synchronize(stream);
    cuda.stream_destroy(stream);
    return result == CU_SUCCESS ? status : fail_cuda(result, "cannot write device memory");
}

rondo_status state_open(struct gpu_executor *executor) {
    executor->state_layout = lay_out_state(executor);
    RETURN_IF_FAILED(allocate_state(executor));
    RETURN_IF_FAILED(device_memory_clear(executor->state, executor->state_layout.stored_work));
    RETURN_IF_FAILED(write_inbox_addresses(executor));
    return device_memory_copy(executor->state + offsetof(struct gpu_state, earlier_failures),
                              executor->kernels.failures, sizeof(uint32_t));
}

void state_close(struct gpu_executor *executor) {
    if (has_virtual_state(executor)) {
        virtual_memory_destroy(&executor->virtual_state);
    } else if (executor->state) {
        cuda.free(executor->state);
    }
    free(executor->saved);
}

/*
 * A graph that is replayed afterwards faults. It must not write where the inboxes were, which may
 * by then be the program's memory.
 */
static void withdraw_state(struct gpu_executor *executor) {
    if (has_virtual_state(executor)) {
        virtual_memory_empty(&executor->virtual_state);
    } else {
        device_memory_clear(executor->state + offsetof(struct gpu_state, inboxes),
                            GPU_MAX_RANKS * sizeof(struct gpu_inbox_pair));
    }
}

rondo_memory_use gpu_memory_use(const struct gpu_executor *executor) {
    const size_t plain_state = has_virtual_state(executor) ? 0 : executor->state_layout.bytes;
    return (rondo_memory_use){
        .suspendable_bytes = executor->inboxes.on_devices.bytes + executor->virtual_state.bytes,
        .persistent_bytes = plain_state + proxy_links_device_bytes(&executor->proxy_links),
        .is_suspended = atomic_load(&executor->is_suspended)};
}

/* ---- Saving and restoring. The scratch is left out: nothing stays there between calls. ---- */

static cu_address own_inboxes(const struct gpu_executor *executor) {
    return executor->inboxes.on_devices.starts[executor->peers.local_index];
}

static rondo_status save(struct gpu_executor *executor) {
    const size_t state_bytes = executor->state_layout.scratch;
    const size_t inbox_bytes = executor->inboxes.on_devices.bytes;
    executor->saved = malloc(state_bytes + inbox_bytes);
    if (!executor->saved) {
        return fail_no_memory("a suspended communicator");
    }
    const cu_address saved = cuda_address(executor->saved);
    RETURN_IF_FAILED(device_memory_copy(saved, executor->state, state_bytes));
    return inbox_bytes > 0
               ? device_memory_copy(saved + state_bytes, own_inboxes(executor), inbox_bytes)
               : RONDO_OK;
}

static rondo_status restore(const struct gpu_executor *executor) {
    const size_t state_bytes = executor->state_layout.scratch;
    const size_t inbox_bytes = executor->inboxes.on_devices.bytes;
    const cu_address saved = cuda_address(executor->saved);
    RETURN_IF_FAILED(device_memory_copy(executor->state, saved, state_bytes));
    RETURN_IF_FAILED(write_inbox_addresses(executor));
    return inbox_bytes > 0
               ? device_memory_copy(own_inboxes(executor), saved + state_bytes, inbox_bytes)
               : RONDO_OK;
}

/* ---- Suspending ---- */

/* It waits, as a free would, until no communicator of this process has work enqueued. */
static rondo_status free_inboxes(struct gpu_executor *executor, struct deadline *deadline,
                                 void (*free_them)(struct shared_memory *memory,
                                                   const struct gpu_peers *peers)) {
    while (!deferred_free_try_alone()) {
        RETURN_IF_FAILED(deadline_error(deadline));
        if (deadline_is_due(deadline)) {
            RETURN_IF_FAILED(deadline->report(deadline, NULL, NULL,
                                              "the work of this process's other communicators"));
        }
        clock_sleep(SET_UP_POLL_PERIOD);
    }
    free_them(&executor->inboxes.on_devices, &executor->peers);
    deferred_free_resume();
    return RONDO_OK;
}

/* CUDA lets an owner free its memory only after every other process has unmapped it. */
static rondo_status suspend(struct gpu_executor *executor, struct deadline *deadline) {
    RETURN_IF_FAILED(save(executor));
    atomic_store(&executor->is_suspended, true);
    withdraw_state(executor);
    RETURN_IF_FAILED(free_inboxes(executor, deadline, shared_memory_unmap_peers));
    RETURN_IF_FAILED(all_gather_run(executor->peer_table, deadline, "", 0));
    return free_inboxes(executor, deadline, shared_memory_free);
}

rondo_status gpu_suspend(struct gpu_executor *executor, struct deadline *deadline) {
    const struct saved_context saved = context_enter(executor->peers.context);
    const rondo_status status = suspend(executor, deadline);
    context_leave(saved);
    return status;
}

/* ---- Resuming ---- */

static rondo_status allocate_again(struct gpu_executor *executor) {
    RETURN_IF_FAILED(shared_memory_allocate(&executor->inboxes.on_devices, &executor->peers));
    const cu_result result =
        has_virtual_state(executor)
            ? virtual_memory_refill(&executor->virtual_state, executor->ordinal)
            : CU_SUCCESS;
    return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "cannot allocate device memory");
}

static rondo_status allocate_on_all_ranks(struct gpu_executor *executor, struct deadline *deadline,
                                          struct text *shortage) {
    char trouble[ALL_GATHER_BYTES] = "";
    if (allocate_again(executor) != RONDO_OK) {
        snprintf(trouble, sizeof trouble, "%s", rondo_last_error());
    }
    RETURN_IF_FAILED(all_gather_run(executor->peer_table, deadline, trouble, sizeof trouble));
    for (int rank = 0; rank < executor->rank_count && shortage->length == 0; rank++) {
        all_gather_read(executor->peer_table, rank, trouble, sizeof trouble);
        if (trouble[0]) {
            peer_name(executor->peer_table, rank, shortage);
            text_add(shortage, ": %.*s", (int)sizeof trouble, trouble);
        }
    }
    return RONDO_OK;
}

/* No rank sends before all have restored their inboxes. */
static rondo_status resume(struct gpu_executor *executor, struct deadline *deadline,
                           struct text *shortage) {
    RETURN_IF_FAILED(allocate_on_all_ranks(executor, deadline, shortage));
    if (shortage->length > 0) {
        return free_inboxes(executor, deadline, shared_memory_free);
    }
    RETURN_IF_FAILED(gpu_inboxes_map_again(&executor->inboxes, &executor->peers, deadline));
    RETURN_IF_FAILED(restore(executor));
    RETURN_IF_FAILED(all_gather_run(executor->peer_table, deadline, "", 0));
    free(executor->saved);
    executor->saved = NULL;
    atomic_store(&executor->is_suspended, false);
    return RONDO_OK;
}

rondo_status gpu_resume(struct gpu_executor *executor, struct deadline *deadline,
                        struct text *shortage) {
    const struct saved_context saved = context_enter(executor->peers.context);
    const rondo_status status = resume(executor, deadline, shortage);
    if (atomic_load(&executor->is_suspended)) {
        withdraw_state(executor);
    }
    context_leave(saved);
    return status;
}
