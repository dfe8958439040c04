#include "clients/torch_group.h"

#include "support/expect.h"
#include "support/gpu.h"

#include <stdlib.h>

enum {
    WITHOUT_TIMING = 2
};

/* ---- Set-up ---- */

static void store_set(struct store *store, int generation, const ncclUniqueId *id) {
    store->ids[generation] = *id;
    atomic_store(&store->is_set[generation], true);
}

static ncclUniqueId store_get(struct store *store, int generation) {
    CHECK_EVENTUALLY(atomic_load(&store->is_set[generation]));
    return store->ids[generation];
}

static ncclUniqueId share_new_id(struct store *store, int generation, int rank) {
    if (rank == 0) {
        ncclUniqueId id;
        CHECK_EQUAL(ncclGetUniqueId(&id), ncclSuccess);
        store_set(store, generation, &id);
    }
    return store_get(store, generation);
}

/* Gives -1 for a process that is no member. */
static int rank_of(const struct membership *members, int process) {
    for (int rank = 0; rank < members->size; rank++) {
        if (members->processes[rank] == process) {
            return rank;
        }
    }
    return -1;
}

static ncclConfig_t config_for(const char *name, bool is_nonblocking) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = name;
    config.blocking = !is_nonblocking;
    return config;
}

static struct group *allocate_group(const struct group_options *options) {
    struct group *group = calloc(1, sizeof *group);
    CHECK(group);
    group->options = *options;
    pthread_mutex_init(&group->lock, NULL);
    pthread_mutex_init(&group->failure_lock, NULL);
    pthread_cond_init(&group->watchdog_wake, NULL);
    TAILQ_INIT(&group->works);
    GPU(cuCtxGetCurrent, &group->context);
    group->internal_stream = gpu_stream_new();
    GPU(cuEventCreate, &group->dependency_event, WITHOUT_TIMING);
    return group;
}

struct group *group_new(const struct group_options *options) {
    if (options->encryption_key) {
        ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
        config.mode = NCCL_ENCRYPTION_MODE_PSK;
        config.psk = options->encryption_key;
        if (!torch_check(NULL, ncclSetEncryption(&config), "ncclSetEncryption failed")) {
            return NULL;
        }
    }
    return allocate_group(options);
}

static void adopt(struct group *group, ncclComm_t comm) {
    group->comm = comm;
    CHECK_EQUAL(ncclCommUserRank(comm, &group->rank), ncclSuccess);
    CHECK_EQUAL(ncclCommCount(comm, &group->size), ncclSuccess);
    watchdog_start(group);
    allocator_attach(group);
}

static ncclComm_t await_or_abort(ncclComm_t comm, ncclResult_t result, const char *what) {
    if (torch_await(comm, result, what)) {
        return comm;
    }
    CHECK_EQUAL(ncclCommAbort(comm), ncclSuccess);
    return NULL;
}

static ncclComm_t init_rank(int size, ncclUniqueId id, int rank, ncclConfig_t config) {
    ncclComm_t comm = NULL;
    const ncclResult_t result = ncclCommInitRankConfig(&comm, size, id, rank, &config);
    return await_or_abort(comm, result, "the initialization failed");
}

bool group_connect(struct group *group, const struct membership *members, int process) {
    const int rank = rank_of(members, process);
    const ncclUniqueId id = share_new_id(group->options.store, members->generation, rank);
    ncclComm_t comm =
        init_rank(members->size, id, rank, config_for("0", group->options.is_nonblocking));
    if (comm) {
        group->members = *members;
        adopt(group, comm);
    }
    return comm != NULL;
}

/* ---- Children ---- */

/* The parent is polled first, and then the child. A failure costs both. */
static bool await_child(ncclComm_t parent, ncclComm_t child, ncclResult_t result,
                        const char *what) {
    if (torch_await(parent, result, what) && (!child || torch_await(child, ncclInProgress, what))) {
        return true;
    }
    CHECK_EQUAL(ncclCommAbort(parent), ncclSuccess);
    CHECK_EQUAL(ncclCommAbort(child), ncclSuccess);
    return false;
}

static struct group *adopt_child(const struct group *parent, ncclComm_t comm) {
    struct group *child = allocate_group(&parent->options);
    adopt(child, comm);
    return child;
}

bool group_split(struct group *parent, const int *ranks, int count, struct group **child) {
    int lowest = parent->size;
    int place = -1;
    for (int i = 0; i < count; i++) {
        lowest = ranks[i] < lowest ? ranks[i] : lowest;
        place = ranks[i] == parent->rank ? i : place;
    }
    if (!group_check(parent)) {
        return false;
    }
    ncclConfig_t config = config_for("0:split", parent->options.is_nonblocking);
    ncclComm_t comm = NULL;
    const ncclResult_t result =
        place < 0 ? ncclCommSplit(parent->comm, NCCL_SPLIT_NOCOLOR, parent->rank, &comm, &config)
                  : ncclCommSplit(parent->comm, lowest, place, &comm, &config);
    if (!await_child(parent->comm, comm, result, "NCCL split failed")) {
        return false;
    }
    CHECK((comm != NULL) == (place >= 0));
    *child = comm ? adopt_child(parent, comm) : NULL;
    return true;
}

static ncclComm_t shrink(ncclComm_t parent, int *excluded, int count, ncclConfig_t config,
                         int flags) {
    ncclComm_t child = NULL;
    const ncclResult_t result = ncclCommShrink(parent, excluded, count, &child, &config, flags);
    return await_child(parent, child, result, "NCCL commShrink failed") ? child : NULL;
}

struct group *group_shrink(struct group *parent, int excluded, int flags) {
    if (!group_check(parent)) {
        return NULL;
    }
    const ncclConfig_t config = config_for("0:shrunk", parent->options.is_nonblocking);
    ncclComm_t comm = shrink(parent->comm, &excluded, 1, config, flags);
    return comm ? adopt_child(parent, comm) : NULL;
}

/* ---- Reconfiguration ---- */

/* Rank 0 gives the id to the store alone. No rank of the parent passes it to ncclCommGrow. */
static ncclComm_t grow(ncclComm_t parent, struct store *store, const struct membership *members,
                       int rank, ncclConfig_t config) {
    if (rank == 0) {
        ncclUniqueId id;
        CHECK_EQUAL(ncclCommGetUniqueId(parent, &id), ncclSuccess);
        store_set(store, members->generation, &id);
    }
    store_get(store, members->generation);
    ncclComm_t child = NULL;
    const ncclResult_t result = ncclCommGrow(parent, members->size, NULL, -1, &child, &config);
    if (!await_child(parent, child, result, "NCCL commGrow failed")) {
        return NULL;
    }
    CHECK_EQUAL(ncclCommAbort(parent), ncclSuccess);
    return child;
}

static ncclComm_t shrink_and_grow(struct group *group, const struct membership *members, int rank,
                                  ncclConfig_t config) {
    int excluded[TORCH_MOST_RANKS];
    int excluded_count = 0;
    for (int old_rank = 0; old_rank < group->size; old_rank++) {
        const int new_rank = rank_of(members, group->members.processes[old_rank]);
        if (new_rank < 0 || new_rank >= members->kept) {
            excluded[excluded_count++] = old_rank;
        }
    }
    ncclComm_t comm = atomic_exchange(&group->comm, NULL);
    if (excluded_count > 0) {
        ncclComm_t parent = comm;
        comm = shrink(parent, excluded, excluded_count, config, NCCL_SHRINK_ABORT);
        CHECK_EQUAL(ncclCommAbort(parent), ncclSuccess);
    }
    if (comm && members->size > members->kept) {
        comm = grow(comm, group->options.store, members, rank, config);
    }
    return comm;
}

static ncclComm_t join(int size, ncclUniqueId id, int rank, ncclConfig_t config) {
    ncclComm_t comm = NULL;
    const ncclResult_t result = ncclCommGrow(NULL, size, &id, rank, &comm, &config);
    return await_or_abort(comm, result == ncclSuccess ? ncclInProgress : result, "joining failed");
}

static bool has_pending_work(struct group *group) {
    struct work *latest = NULL;
    struct work *work;
    TAILQ_FOREACH(work, &group->works, link) {
        latest = work;
    }
    return latest && work_poll(latest) == WORK_PENDING;
}

static void end_generation(struct group *group, bool keeps_comm) {
    watchdog_stop(group);
    if (has_pending_work(group)) {
        group_revoke(group);
    }
    allocator_detach(group);
    works_finish(group);
    if (!keeps_comm) {
        group_abort(group);
    }
    group->failure = WORK_PENDING;
    group->is_revoked = false;
}

/* The new communicator is non-blocking whatever the options say, so that its set-up can time out.
 */
bool group_reconfigure(struct group *group, const struct membership *members, int process) {
    struct store *store = group->options.store;
    const int rank = rank_of(members, process);
    const ncclConfig_t config = config_for("0", true);
    ncclComm_t comm;
    if (members->kept == 0) {
        const ncclUniqueId id = share_new_id(store, members->generation, rank);
        end_generation(group, false);
        comm = init_rank(members->size, id, rank, config);
    } else if (rank < members->kept) {
        end_generation(group, true);
        comm = shrink_and_grow(group, members, rank, config);
    } else {
        end_generation(group, false);
        comm = join(members->size, store_get(store, members->generation), rank, config);
    }
    if (!comm) {
        return false;
    }
    group->members = *members;
    adopt(group, comm);
    CHECK(group->rank == rank && group->size == members->size);
    return true;
}

/* ---- Memory. Even on a non-blocking communicator, ncclInProgress would raise. ---- */

bool group_suspend(struct group *group) {
    return torch_check(group->comm, ncclCommSuspend(group->comm, NCCL_SUSPEND_MEM), __func__);
}

bool group_resume(struct group *group) {
    return torch_check(group->comm, ncclCommResume(group->comm), __func__);
}

bool group_memory_stats(struct group *group, uint64_t stats[4]) {
    for (ncclCommMemStat_t stat = ncclStatGpuMemSuspend; stat <= ncclStatGpuMemTotal; stat++) {
        if (!torch_check(group->comm, ncclCommMemStats(group->comm, stat, &stats[stat]),
                         __func__)) {
            return false;
        }
    }
    return true;
}

/* ---- The end ---- */

/* PyTorch destroys without ncclCommFinalize, and aborts instead after a failure. */
bool group_destroy(struct group *group) {
    watchdog_stop(group);
    bool is_clean = works_finish(group);
    if (is_clean) {
        tensor_free(group->barrier_tensor);
        allocator_detach(group);
        is_clean = torch_await(group->comm, ncclCommDestroy(group->comm), "NCCL Destroy failed");
    } else {
        group_abort(group);
        tensor_free(group->barrier_tensor);
    }
    GPU(cuEventDestroy_v2, group->dependency_event);
    free(group);
    return is_clean;
}
