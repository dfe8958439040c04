#include "transport/gpu/probe.h"

#include "bootstrap/all_gather.h"
#include "transport/gpu/probe_protocol.h"
#include "util/system.h"
#include "util/timeouts.h"

/* What a rank tells the others once its writes are over. */
struct written {
    uint64_t seed;
    bool has_pattern[GPU_MAX_RANKS]; /* in the inbox of that peer */
};

/* The patterns of one writer have no word in common. */
static uint64_t seed_for(const struct written *written, int reader) {
    return written->seed + (uint64_t)reader * PROBE_THREADS;
}

/* The acquire pairs with the kernel's fence. */
static enum probe_state state_of(const struct probe *probe, int step, int peer) {
    const atomic_uint *states = probe->states.memory;
    return atomic_load_explicit(&states[step * GPU_MAX_RANKS + peer], memory_order_acquire);
}

static rondo_status need_stream(cu_stream *stream) {
    if (!*stream) {
        RETURN_IF_CUDA_FAILED(cuda.stream_create(stream, CU_STREAM_NONBLOCKING));
    }
    return RONDO_OK;
}

/* It launches nothing if the job has no targets. */
static rondo_status launch(struct probe *probe, const struct probe_setup *setup,
                           struct probe_job *job, int local_count, cu_stream *stream) {
    bool has_target = false;
    for (int peer = 0; peer < local_count; peer++) {
        has_target |= job->targets[peer].inbox != 0;
    }
    if (!has_target) {
        return RONDO_OK;
    }
    const size_t step_bytes = GPU_MAX_RANKS * sizeof(uint32_t);
    if (!probe->states.memory) {
        RETURN_IF_FAILED(pinned_open(&probe->states, -1, 0, PROBE_STEP_COUNT * step_bytes));
    }
    RETURN_IF_FAILED(need_stream(stream));
    job->states = probe->states.address + job->step * step_bytes;
    job->inbox_bytes = setup->inbox_bytes;
    void *arguments[] = {job};
    RETURN_IF_CUDA_FAILED(cuda.launch(setup->kernel, (unsigned)local_count, 1, 1, PROBE_THREADS, 1,
                                      1, 0, *stream, arguments, NULL));
    return RONDO_OK;
}

/* Destroys the stream if its work is over, and else sleeps a little. An abort ends the wait. */
static rondo_status poll_stream(cu_stream *stream, const struct peer_access *access) {
    const cu_result result = cuda.stream_query(*stream);
    if (result == CU_SUCCESS) {
        cuda.stream_destroy(*stream);
        *stream = NULL;
        return RONDO_OK;
    }
    if (result != CU_ERROR_NOT_READY) {
        return fail(RONDO_ERROR_CUDA,
                    "the GPU failed while peer access was set up: %s. NCCL_P2P_DISABLE=1 does "
                    "without it",
                    cuda_error_text(result));
    }
    RETURN_IF_FAILED(all_gather_check_next(access->peers->peer_table, access->deadline));
    clock_sleep(SET_UP_POLL_PERIOD);
    return RONDO_OK;
}

/*
 * A block's time limit runs from its start. Until then the GPU is busy with other work, which says
 * nothing of the pair, and the rank is waited for like any that is late.
 */
static rondo_status await_writes(struct probe *probe, const struct probe_job *job,
                                 const struct peer_access *access) {
    int64_t overdue_at[GPU_MAX_RANKS] = {0};
    while (probe->writing) {
        const int64_t now = clock_now();
        bool has_overdue = false;
        bool has_pending = false;
        for (int peer = 0; peer < access->peers->local_count; peer++) {
            if (!job->targets[peer].inbox) {
                continue;
            }
            const enum probe_state state = state_of(probe, PROBE_WRITE, peer);
            if (state == PROBE_STARTED && overdue_at[peer] == 0) {
                overdue_at[peer] = now + PROBE_WRITE_LIMIT;
            }
            const bool is_overdue = state == PROBE_STARTED && now > overdue_at[peer];
            has_overdue |= is_overdue;
            has_pending |= state != PROBE_PASSED && !is_overdue;
        }
        if (has_overdue && !has_pending) {
            break;
        }
        RETURN_IF_FAILED(poll_stream(&probe->writing, access));
    }
    return RONDO_OK;
}

static rondo_status write_patterns(struct probe *probe, const struct probe_setup *setup,
                                   struct peer_access *access, struct written *written) {
    const int local_count = access->peers->local_count;
    /* New memory may hold the pattern of an earlier test. */
    RETURN_IF_FAILED(random_bytes(&written->seed, sizeof written->seed));
    struct probe_job job = {.step = PROBE_WRITE};
    for (int peer = 0; peer < local_count; peer++) {
        if (peer_access_needs_test(access, peer)) {
            job.targets[peer] = (struct probe_target){setup->theirs[peer], seed_for(written, peer)};
        }
    }
    RETURN_IF_FAILED(launch(probe, setup, &job, local_count, &probe->writing));
    RETURN_IF_FAILED(await_writes(probe, &job, access));
    for (int peer = 0; peer < local_count; peer++) {
        if (job.targets[peer].inbox) {
            written->has_pattern[peer] = state_of(probe, PROBE_WRITE, peer) == PROBE_PASSED;
            access->causes[peer] =
                written->has_pattern[peer] ? HOST_CAUSE_NONE : HOST_CAUSE_WRITES_STUCK;
        }
    }
    return RONDO_OK;
}

/* It zeroes all inboxes, since a misdirected write may have landed in any of them. */
static rondo_status check_and_clear(struct probe *probe, const struct probe_setup *setup,
                                    struct peer_access *access) {
    const struct gpu_peers *peers = access->peers;
    struct probe_job job = {.step = PROBE_CHECK};
    for (int peer = 0; peer < peers->local_count; peer++) {
        struct written theirs;
        gpu_peers_read(peers, peer, &theirs, sizeof theirs);
        if (theirs.has_pattern[peers->local_index] && peer_access_holds(access, peer)) {
            job.targets[peer] =
                (struct probe_target){setup->own[peer], seed_for(&theirs, peers->local_index)};
        }
    }
    RETURN_IF_FAILED(launch(probe, setup, &job, peers->local_count, &probe->checking));
    if (setup->allocation) {
        RETURN_IF_FAILED(need_stream(&probe->checking));
        RETURN_IF_CUDA_FAILED(
            cuda.fill_async(setup->allocation, 0, setup->allocation_bytes, probe->checking));
    }
    while (probe->checking) {
        RETURN_IF_FAILED(poll_stream(&probe->checking, access));
    }
    for (int peer = 0; peer < peers->local_count; peer++) {
        if (job.targets[peer].inbox && state_of(probe, PROBE_CHECK, peer) != PROBE_PASSED) {
            access->causes[peer] = HOST_CAUSE_WRITES_LOST;
        }
    }
    return RONDO_OK;
}

rondo_status probe_run(struct probe *probe, const struct probe_setup *setup,
                       struct peer_access *access) {
    struct written written = {0};
    RETURN_IF_FAILED(write_patterns(probe, setup, access, &written));
    RETURN_IF_FAILED(
        all_gather_run(access->peers->peer_table, access->deadline, &written, sizeof written));
    RETURN_IF_FAILED(check_and_clear(probe, setup, access));
    RETURN_IF_FAILED(peer_access_agree(access));
    peer_access_remember(access);
    return RONDO_OK;
}

static void drain(cu_stream stream) {
    if (stream) {
        cuda.stream_synchronize(stream);
        cuda.stream_destroy(stream);
    }
}

void probe_close(struct probe *probe) {
    drain(probe->writing);
    drain(probe->checking);
    pinned_close(&probe->states);
}
