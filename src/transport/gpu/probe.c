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
static enum probe_state state_of(const struct probe *probe, int step, int rank) {
    const atomic_uint *states = probe->states.memory;
    return atomic_load_explicit(&states[step * GPU_MAX_RANKS + rank], memory_order_acquire);
}

static rondo_status need_stream(cu_stream *stream) {
    if (!*stream) {
        RETURN_IF_CUDA_FAILED(cuda.stream_create(stream, CU_STREAM_NONBLOCKING));
    }
    return RONDO_OK;
}

/* It launches nothing if the job has no targets. */
static rondo_status launch(struct probe *probe, const struct probe_setup *setup,
                           struct probe_job *job, int rank_count, cu_stream *stream) {
    bool has_target = false;
    for (int rank = 0; rank < rank_count; rank++) {
        has_target |= job->targets[rank].inbox != 0;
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
    RETURN_IF_CUDA_FAILED(cuda.launch(setup->kernel, (unsigned)rank_count, 1, 1, PROBE_THREADS, 1,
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
        for (int rank = 0; rank < access->peers->peer_table->rank_count; rank++) {
            if (!job->targets[rank].inbox) {
                continue;
            }
            const enum probe_state state = state_of(probe, PROBE_WRITE, rank);
            if (state == PROBE_STARTED && overdue_at[rank] == 0) {
                overdue_at[rank] = now + PROBE_WRITE_LIMIT;
            }
            const bool is_overdue = state == PROBE_STARTED && now > overdue_at[rank];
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
    const int rank_count = access->peers->peer_table->rank_count;
    /* New memory may hold the pattern of an earlier test. */
    RETURN_IF_FAILED(random_bytes(&written->seed, sizeof written->seed));
    struct probe_job job = {.step = PROBE_WRITE};
    for (int rank = 0; rank < rank_count; rank++) {
        if (peer_access_needs_test(access, rank)) {
            job.targets[rank] = (struct probe_target){setup->theirs[rank], seed_for(written, rank)};
        }
    }
    RETURN_IF_FAILED(launch(probe, setup, &job, rank_count, &probe->writing));
    RETURN_IF_FAILED(await_writes(probe, &job, access));
    for (int rank = 0; rank < rank_count; rank++) {
        if (job.targets[rank].inbox) {
            written->has_pattern[rank] = state_of(probe, PROBE_WRITE, rank) == PROBE_PASSED;
            access->causes[rank] =
                written->has_pattern[rank] ? HOST_CAUSE_NONE : HOST_CAUSE_WRITES_STUCK;
        }
    }
    return RONDO_OK;
}

/* It zeroes all inboxes, since a misdirected write may have landed in any of them. */
static rondo_status check_and_clear(struct probe *probe, const struct probe_setup *setup,
                                    struct peer_access *access) {
    const struct peer_table *peer_table = access->peers->peer_table;
    struct probe_job job = {.step = PROBE_CHECK};
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        struct written theirs;
        all_gather_read(peer_table, rank, &theirs, sizeof theirs);
        if (theirs.has_pattern[peer_table->rank] && peer_access_holds(access, rank)) {
            job.targets[rank] =
                (struct probe_target){setup->own[rank], seed_for(&theirs, peer_table->rank)};
        }
    }
    RETURN_IF_FAILED(launch(probe, setup, &job, peer_table->rank_count, &probe->checking));
    if (setup->allocation) {
        RETURN_IF_FAILED(need_stream(&probe->checking));
        RETURN_IF_CUDA_FAILED(
            cuda.fill_async(setup->allocation, 0, setup->allocation_bytes, probe->checking));
    }
    while (probe->checking) {
        RETURN_IF_FAILED(poll_stream(&probe->checking, access));
    }
    for (int rank = 0; rank < peer_table->rank_count; rank++) {
        if (job.targets[rank].inbox && state_of(probe, PROBE_CHECK, rank) != PROBE_PASSED) {
            access->causes[rank] = HOST_CAUSE_WRITES_LOST;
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
