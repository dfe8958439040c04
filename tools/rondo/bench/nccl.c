#include "rondo/bench/nccl.h"

#include "util/util.h"

#include <dlfcn.h>
#include <errno.h>
#include <gnu/lib-names.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

_Static_assert(sizeof(ncclUniqueId) <= BROADCAST_BYTES, "the workers can broadcast an id");

struct nccl_rank {
    ncclComm_t comm;
    ncclRedOp_t op;
};

union registration_handle {
    void *buffer;
    ncclWindow_t window;
};

struct nccl_library {
    struct library library;
    const struct nccl_api *api;
    ncclUniqueId id;
    struct nccl_rank *locals;
    union registration_handle (*handles)[ALLOCATION_COUNT];
};

/* ---- Loading ---- */

/*
 * With RTLD_LOCAL neither library sees the other's names. A preloaded one, as under `rondo run`,
 * would still capture the calls that this one makes to itself, unless it binds deeply. That is not
 * done otherwise, since sanitizers forbid it. It would also answer to any NCCL's path through its
 * own dlopen, so this calls the C library's.
 */
static void *open_apart(const char *path) {
    const int binding = dlsym(RTLD_DEFAULT, "ncclGetVersion") ? RTLD_DEEPBIND : 0;
    typedef void *open_function(const char *file, int mode);
    open_function *true_dlopen = (open_function *)dlsym(dlopen(LIBDL_SO, RTLD_NOW), "dlopen");
    void *handle = true_dlopen(path, RTLD_NOW | RTLD_LOCAL | binding);
    if (!handle) {
        fatal("cannot load %s", dlerror());
    }
    return handle;
}

static void *find_function(void *handle, const char *path, const char *name, bool is_needed) {
    void *function = dlsym(handle, name);
    if (!function && is_needed) {
        fatal("%s is not an NCCL library: it lacks %s", path, name);
    }
    return function;
}

void nccl_api_load(struct nccl_api *api, const char *path, const struct nccl_api *other) {
    /* A bare file name would match the SONAME of whichever library came first. */
    char full_path[PATH_MAX];
    if (!realpath(path, full_path)) {
        fatal("cannot load %s: %s", path, strerror(errno));
    }
    void *handle = open_apart(full_path);
#define BIND(member, symbol, is_needed)                                                            \
    api->member = (__typeof__(api->member))find_function(handle, path, #symbol, is_needed);
    FOR_EACH_NCCL_FUNCTION(BIND)

    api->native = dlsym(handle, "rondo_version");
    if (other && api->native && api->native == other->native && api->version != other->version) {
        fatal("%s is another build of Rondo, and would run the first one's librondo: time it in a "
              "run of its own, with --library",
              path);
    }
    int version = 0;
    api->version(&version);
    snprintf(api->name, sizeof api->name, "%s %d.%d.%d (%s)",
             api->native ? "Rondo, as NCCL" : "NCCL", version / 10000, version / 100 % 100,
             version % 100, full_path);
}

/* ---- Calls ---- */

static _Noreturn void fail(const struct nccl_api *api, const char *what, ncclResult_t result) {
    const char *detail = api->last_error ? api->last_error(NULL) : "";
    fatal("%s failed in %s: %s%s%s", what, api->name, api->error_string(result),
          *detail ? ": " : "", detail);
}

#define CALL(api, member, ...) check((api), #member, (api)->member(__VA_ARGS__))

static inline void check(const struct nccl_api *api, const char *what, ncclResult_t result) {
    if (UNLIKELY(result != ncclSuccess)) {
        fail(api, what, result);
    }
}

static struct nccl_library *nccl_of(struct library *library) {
    return (struct nccl_library *)library;
}

static void group_start(const struct nccl_api *api) {
    check(api, "group_start", api->group_start());
}

static void group_end(const struct nccl_api *api) {
    check(api, "group_end", api->group_end());
}

static void select_rank(const struct library *library, int local) {
    library->worker->device->select(&library->worker->locals[local]);
}

/* Sendrecv, and the collectives that NCCL lacks before 2.28. */
static void issue_transfers(const struct nccl_library *self, const struct buffer_set *set) {
    const struct nccl_api *api = self->api;
    const struct workload *workload = &self->library.workload;
    const struct local_rank *local = &self->library.worker->locals[set->local];
    ncclComm_t comm = self->locals[set->local].comm;
    const ncclDataType_t type = (ncclDataType_t)workload->type;
    const size_t count = workload->count;
    const size_t block_bytes = count * type_table[type].bytes;

    group_start(api);
    if (workload->kind == KIND_SENDRECV) {
        CALL(api, send, set->input, count, type, workload_next_rank(workload, local->rank), comm,
             local->stream);
        CALL(api, recv, set->output, count, type, workload_previous_rank(workload, local->rank),
             comm, local->stream);
    } else {
        const bool gathers = workload->kind == KIND_GATHER;
        const bool scatters = workload->kind == KIND_SCATTER;
        for (int peer = 0; peer < workload->rank_count; peer++) {
            const size_t offset = (size_t)peer * block_bytes;
            const bool is_root = local->rank == workload->root;
            const bool peer_is_root = peer == workload->root;
            if ((!gathers || peer_is_root) && (!scatters || is_root)) {
                CALL(api, send, set->input + (gathers ? 0 : offset), count, type, peer, comm,
                     local->stream);
            }
            if ((!gathers || is_root) && (!scatters || peer_is_root)) {
                CALL(api, recv, set->output + (scatters ? 0 : offset), count, type, peer, comm,
                     local->stream);
            }
        }
    }
    group_end(api);
}

static inline void issue_call(const struct nccl_library *self, const struct buffer_set *set) {
    const struct nccl_api *api = self->api;
    const enum kind kind = self->library.workload.kind;
    const size_t count = self->library.workload.count;
    const ncclDataType_t type = (ncclDataType_t)self->library.workload.type;
    const int root = self->library.workload.root;
    const ncclRedOp_t op = self->locals[set->local].op;
    ncclComm_t comm = self->locals[set->local].comm;
    cudaStream_t stream = self->library.worker->locals[set->local].stream;

    if (kind == KIND_ALL_REDUCE) {
        CALL(api, all_reduce, set->input, set->output, count, type, op, comm, stream);
    } else if (kind == KIND_REDUCE_SCATTER) {
        CALL(api, reduce_scatter, set->input, set->output, count, type, op, comm, stream);
    } else if (kind == KIND_REDUCE) {
        CALL(api, reduce, set->input, set->output, count, type, op, root, comm, stream);
    } else if (kind == KIND_ALL_GATHER) {
        CALL(api, all_gather, set->input, set->output, count, type, comm, stream);
    } else if (kind == KIND_BROADCAST) {
        CALL(api, broadcast, set->input, set->output, count, type, root, comm, stream);
    } else if (kind == KIND_GATHER && api->gather) {
        CALL(api, gather, set->input, set->output, count, type, root, comm, stream);
    } else if (kind == KIND_SCATTER && api->scatter) {
        CALL(api, scatter, set->input, set->output, count, type, root, comm, stream);
    } else if (kind == KIND_ALL_TO_ALL && api->all_to_all) {
        CALL(api, all_to_all, set->input, set->output, count, type, comm, stream);
    } else {
        issue_transfers(self, set);
    }
}

static void issue(struct library *library) {
    const struct nccl_library *self = nccl_of(library);
    const bool is_group = library->set_count > 1;
    if (is_group) {
        group_start(self->api);
    }
    for (int i = 0; i < library->set_count; i++) {
        issue_call(self, &library->buffer_sets[i]);
    }
    if (is_group) {
        group_end(self->api);
    }
}

static void begin(struct library *library) {
    const struct nccl_library *self = nccl_of(library);
    const struct workload *workload = &library->workload;
    for (int i = 0; i < library->worker->local_count; i++) {
        struct nccl_rank *local = &self->locals[i];
        if (workload->op == OP_PREMUL_SUM) {
            uint64_t scalar = pattern_scalar(workload->type, library->worker->locals[i].rank);
            CALL(self->api, op_create, &local->op, &scalar, (ncclDataType_t)workload->type,
                 ncclScalarHostImmediate, local->comm);
        } else {
            local->op = (ncclRedOp_t)workload->op;
        }
    }
}

static void end(struct library *library) {
    const struct nccl_library *self = nccl_of(library);
    for (int i = 0; i < library->worker->local_count; i++) {
        ncclResult_t state = ncclSuccess;
        CALL(self->api, async_error, self->locals[i].comm, &state);
        check(self->api, "the communicator", state);
        if (library->workload.op == OP_PREMUL_SUM) {
            CALL(self->api, op_destroy, self->locals[i].op, self->locals[i].comm);
        }
    }
}

static void *alloc_memory(struct library *library, size_t bytes) {
    void *memory = NULL;
    CALL(nccl_of(library)->api, mem_alloc, &memory, bytes);
    return memory;
}

static void free_memory(struct library *library, void *memory) {
    CALL(nccl_of(library)->api, mem_free, memory);
}

static const struct backend nccl_backend = {
    .issue = issue, .begin = begin, .end = end, .alloc = alloc_memory, .free = free_memory};

/* ---- Communicators and registration ---- */

static bool can_register(const struct nccl_api *api, enum registration registration) {
    const bool has_calls = registration == REGISTER_WINDOWS
                               ? api->window_register && api->window_deregister
                               : api->buffer_register && api->buffer_deregister;
    return has_calls && api->mem_alloc && api->mem_free;
}

struct library *nccl_library_create(struct worker *worker, const struct nccl_api *api) {
    const int registration = worker->options->registration;
    if (registration && !can_register(api, registration)) {
        fatal("%s is too old for -R %d", api->name, registration);
    }
    struct nccl_library *self = allocate_or_die(1, sizeof *self);
    self->library = (struct library){.backend = &nccl_backend, .name = api->name, .worker = worker};
    self->api = api;
    library_alloc_buffers(&self->library);
    self->locals = allocate_or_die((size_t)worker->local_count, sizeof *self->locals);
    self->handles = allocate_or_die((size_t)self->library.set_count, sizeof *self->handles);
    return &self->library;
}

struct library *nccl_library_create_like(struct library *library) {
    return nccl_library_create(library->worker, nccl_of(library)->api);
}

void nccl_library_destroy(struct library *library) {
    struct nccl_library *self = nccl_of(library);
    library_free_buffers(library);
    free(self->handles);
    free(self->locals);
    free(self);
}

static void change_registration(struct nccl_library *self, int set, int allocation, bool wanted) {
    const struct nccl_api *api = self->api;
    const struct library *library = &self->library;
    const bool is_window = library->worker->options->registration == REGISTER_WINDOWS;
    const int local = library->buffer_sets[set].local;
    ncclComm_t comm = self->locals[local].comm;
    void *buffer = library->buffer_sets[set].allocations[allocation];
    const size_t bytes = library->allocation_bytes;
    union registration_handle *handle = &self->handles[set][allocation];

    select_rank(library, local);
    if (wanted && is_window) {
        CALL(api, window_register, comm, buffer, bytes, &handle->window, NCCL_WIN_COLL_SYMMETRIC);
    } else if (wanted) {
        CALL(api, buffer_register, comm, buffer, bytes, &handle->buffer);
    } else if (is_window) {
        CALL(api, window_deregister, comm, handle->window);
    } else {
        CALL(api, buffer_deregister, comm, handle->buffer);
    }
}

static void change_registrations(struct nccl_library *self, bool wanted) {
    for (int set = 0; set < self->library.set_count; set++) {
        for (int allocation = 0; allocation < ALLOCATION_COUNT; allocation++) {
            change_registration(self, set, allocation, wanted);
        }
    }
}

void nccl_share_id(struct library *library) {
    struct nccl_library *self = nccl_of(library);
    struct worker *worker = library->worker;
    fatal_after(worker->options->timeout);
    if (worker->index == 0) {
        CALL(self->api, unique_id, &self->id);
    }
    workers_broadcast(worker, &self->id, sizeof self->id);
}

void nccl_connect(struct library *library) {
    struct nccl_library *self = nccl_of(library);
    const struct worker *worker = library->worker;
    group_start(self->api);
    for (int i = 0; i < worker->local_count; i++) {
        select_rank(library, i);
        CALL(self->api, init_rank, &self->locals[i].comm, options_rank_count(worker->options),
             self->id, worker->locals[i].rank);
    }
    group_end(self->api);
    if (worker->options->registration) {
        group_start(self->api);
        change_registrations(self, true);
        group_end(self->api);
    }
}

void nccl_disconnect(struct library *library) {
    struct nccl_library *self = nccl_of(library);
    struct worker *worker = library->worker;
    fatal_after(worker->options->timeout);
    workers_barrier(worker);
    if (worker->options->registration) {
        change_registrations(self, false);
    }
    for (int i = 0; i < worker->local_count; i++) {
        CALL(self->api, destroy, self->locals[i].comm);
    }
    /* Peers may have mapped our buffers until now. */
    workers_barrier(worker);
}
