#include "rondo/bench/nccl.h"

#include "rondo/bench/fatal.h"
#include "util/util.h"

#include <stdlib.h>

_Static_assert(sizeof(ncclUniqueId) <= TEAM_MESSAGE_BYTES, "the team can share an id");

struct nccl_seat {
    ncclComm_t comm;
    ncclRedOp_t op;
};

union registration_handle {
    void *buffer;
    ncclWindow_t window;
};

struct nccl_contender {
    struct contender contender;
    const struct library *library;
    ncclUniqueId id;
    struct nccl_seat *seats;
    union registration_handle (*handles)[ALLOCATIONS_PER_LANE];
};

#define CALL(library, member, ...) check((library), #member, (library)->member(__VA_ARGS__))

static inline void check(const struct library *library, const char *what, ncclResult_t result) {
    if (UNLIKELY(result != ncclSuccess)) {
        library_fail(library, what, result);
    }
}

static struct nccl_contender *nccl_of(struct contender *contender) {
    return (struct nccl_contender *)contender;
}

static void group_start(const struct library *library) {
    check(library, "group_start", library->group_start());
}

static void group_end(const struct library *library) {
    check(library, "group_end", library->group_end());
}

static void select_seat(const struct contender *contender, int seat) {
    contender->worker->device->select(&contender->worker->seats[seat]);
}

/* Sendrecv, and the collectives that NCCL lacks before 2.28. */
static void issue_transfers(const struct nccl_contender *self, const struct lane *lane) {
    const struct library *library = self->library;
    const struct workload *workload = &self->contender.workload;
    const struct seat *seat = &self->contender.worker->seats[lane->seat];
    ncclComm_t comm = self->seats[lane->seat].comm;
    const ncclDataType_t type = (ncclDataType_t)workload->type;
    const size_t count = workload->count;
    const size_t block_bytes = count * type_table[type].bytes;

    group_start(library);
    if (workload->kind == KIND_SENDRECV) {
        CALL(library, send, lane->input, count, type, workload_next_rank(workload, seat->rank),
             comm, seat->stream);
        CALL(library, recv, lane->output, count, type, workload_previous_rank(workload, seat->rank),
             comm, seat->stream);
    } else {
        const bool gathers = workload->kind == KIND_GATHER;
        const bool scatters = workload->kind == KIND_SCATTER;
        for (int peer = 0; peer < workload->rank_count; peer++) {
            const size_t offset = (size_t)peer * block_bytes;
            const bool is_root = seat->rank == workload->root;
            const bool peer_is_root = peer == workload->root;
            if ((!gathers || peer_is_root) && (!scatters || is_root)) {
                CALL(library, send, lane->input + (gathers ? 0 : offset), count, type, peer, comm,
                     seat->stream);
            }
            if ((!gathers || is_root) && (!scatters || peer_is_root)) {
                CALL(library, recv, lane->output + (scatters ? 0 : offset), count, type, peer, comm,
                     seat->stream);
            }
        }
    }
    group_end(library);
}

static inline void issue_lane(const struct nccl_contender *self, const struct lane *lane) {
    const struct library *library = self->library;
    const enum kind kind = self->contender.workload.kind;
    const size_t count = self->contender.workload.count;
    const ncclDataType_t type = (ncclDataType_t)self->contender.workload.type;
    const int root = self->contender.workload.root;
    const ncclRedOp_t op = self->seats[lane->seat].op;
    ncclComm_t comm = self->seats[lane->seat].comm;
    cudaStream_t stream = self->contender.worker->seats[lane->seat].stream;

    if (kind == KIND_ALL_REDUCE) {
        CALL(library, all_reduce, lane->input, lane->output, count, type, op, comm, stream);
    } else if (kind == KIND_REDUCE_SCATTER) {
        CALL(library, reduce_scatter, lane->input, lane->output, count, type, op, comm, stream);
    } else if (kind == KIND_REDUCE) {
        CALL(library, reduce, lane->input, lane->output, count, type, op, root, comm, stream);
    } else if (kind == KIND_ALL_GATHER) {
        CALL(library, all_gather, lane->input, lane->output, count, type, comm, stream);
    } else if (kind == KIND_BROADCAST) {
        CALL(library, broadcast, lane->input, lane->output, count, type, root, comm, stream);
    } else if (kind == KIND_GATHER && library->gather) {
        CALL(library, gather, lane->input, lane->output, count, type, root, comm, stream);
    } else if (kind == KIND_SCATTER && library->scatter) {
        CALL(library, scatter, lane->input, lane->output, count, type, root, comm, stream);
    } else if (kind == KIND_ALL_TO_ALL && library->all_to_all) {
        CALL(library, all_to_all, lane->input, lane->output, count, type, comm, stream);
    } else {
        issue_transfers(self, lane);
    }
}

static void issue(struct contender *contender) {
    const struct nccl_contender *self = nccl_of(contender);
    const bool is_group = contender->lane_count > 1;
    if (is_group) {
        group_start(self->library);
    }
    for (int i = 0; i < contender->lane_count; i++) {
        issue_lane(self, &contender->lanes[i]);
    }
    if (is_group) {
        group_end(self->library);
    }
}

static void begin(struct contender *contender) {
    const struct nccl_contender *self = nccl_of(contender);
    const struct workload *workload = &contender->workload;
    for (int i = 0; i < contender->worker->seat_count; i++) {
        struct nccl_seat *seat = &self->seats[i];
        if (workload->op == OP_PREMUL_SUM) {
            uint64_t scalar = pattern_scalar(workload->type, contender->worker->seats[i].rank);
            CALL(self->library, op_create, &seat->op, &scalar, (ncclDataType_t)workload->type,
                 ncclScalarHostImmediate, seat->comm);
        } else {
            seat->op = (ncclRedOp_t)workload->op;
        }
    }
}

static void end(struct contender *contender) {
    const struct nccl_contender *self = nccl_of(contender);
    for (int i = 0; i < contender->worker->seat_count; i++) {
        ncclResult_t state = ncclSuccess;
        CALL(self->library, async_error, self->seats[i].comm, &state);
        check(self->library, "the communicator", state);
        if (contender->workload.op == OP_PREMUL_SUM) {
            CALL(self->library, op_destroy, self->seats[i].op, self->seats[i].comm);
        }
    }
}

static void *alloc_memory(struct contender *contender, size_t bytes) {
    void *memory = NULL;
    CALL(nccl_of(contender)->library, mem_alloc, &memory, bytes);
    return memory;
}

static void free_memory(struct contender *contender, void *memory) {
    CALL(nccl_of(contender)->library, mem_free, memory);
}

static const struct backend nccl_backend = {
    .issue = issue, .begin = begin, .end = end, .alloc = alloc_memory, .free = free_memory};

static bool can_register(const struct library *library, enum registration registration) {
    const bool has_calls = registration == REGISTER_WINDOWS
                               ? library->window_register && library->window_deregister
                               : library->buffer_register && library->buffer_deregister;
    return has_calls && library->mem_alloc && library->mem_free;
}

struct contender *nccl_contender_create(struct worker *worker, const struct library *library) {
    const int registration = worker->options->registration;
    if (registration && !can_register(library, registration)) {
        fatal("%s is too old for -R %d", library->name, registration);
    }
    struct nccl_contender *self = allocate_or_die(1, sizeof *self);
    self->contender =
        (struct contender){.backend = &nccl_backend, .name = library->name, .worker = worker};
    self->library = library;
    contender_alloc_lanes(&self->contender);
    self->seats = allocate_or_die((size_t)worker->seat_count, sizeof *self->seats);
    self->handles = allocate_or_die((size_t)self->contender.lane_count, sizeof *self->handles);
    return &self->contender;
}

void nccl_contender_destroy(struct contender *contender) {
    struct nccl_contender *self = nccl_of(contender);
    contender_free_lanes(contender);
    free(self->handles);
    free(self->seats);
    free(self);
}

static void set_registered(struct nccl_contender *self, int lane, int allocation, bool wanted) {
    const struct library *library = self->library;
    const struct contender *contender = &self->contender;
    const bool is_window = contender->worker->options->registration == REGISTER_WINDOWS;
    const int seat = contender->lanes[lane].seat;
    ncclComm_t comm = self->seats[seat].comm;
    void *buffer = contender->lanes[lane].allocations[allocation];
    const size_t bytes = contender->allocation_bytes;
    union registration_handle *handle = &self->handles[lane][allocation];

    select_seat(contender, seat);
    if (wanted && is_window) {
        CALL(library, window_register, comm, buffer, bytes, &handle->window,
             NCCL_WIN_COLL_SYMMETRIC);
    } else if (wanted) {
        CALL(library, buffer_register, comm, buffer, bytes, &handle->buffer);
    } else if (is_window) {
        CALL(library, window_deregister, comm, handle->window);
    } else {
        CALL(library, buffer_deregister, comm, handle->buffer);
    }
}

static void set_all_registered(struct nccl_contender *self, bool wanted) {
    for (int lane = 0; lane < self->contender.lane_count; lane++) {
        for (int allocation = 0; allocation < ALLOCATIONS_PER_LANE; allocation++) {
            set_registered(self, lane, allocation, wanted);
        }
    }
}

void nccl_share_id(struct contender *contender) {
    struct nccl_contender *self = nccl_of(contender);
    struct worker *worker = contender->worker;
    fatal_after(worker->options->timeout);
    if (worker->team.index == 0) {
        CALL(self->library, unique_id, &self->id);
    }
    team_share(&worker->team, &self->id, sizeof self->id);
}

void nccl_connect(struct contender *contender) {
    struct nccl_contender *self = nccl_of(contender);
    const struct worker *worker = contender->worker;
    group_start(self->library);
    for (int i = 0; i < worker->seat_count; i++) {
        select_seat(contender, i);
        CALL(self->library, init_rank, &self->seats[i].comm, options_rank_count(worker->options),
             self->id, worker->seats[i].rank);
    }
    group_end(self->library);
    if (worker->options->registration) {
        group_start(self->library);
        set_all_registered(self, true);
        group_end(self->library);
    }
}

void nccl_disconnect(struct contender *contender) {
    struct nccl_contender *self = nccl_of(contender);
    struct worker *worker = contender->worker;
    fatal_after(worker->options->timeout);
    team_barrier(&worker->team);
    if (worker->options->registration) {
        set_all_registered(self, false);
    }
    for (int i = 0; i < worker->seat_count; i++) {
        CALL(self->library, destroy, self->seats[i].comm);
    }
    /* Peers may have mapped our buffers until now. */
    team_barrier(&worker->team);
}
