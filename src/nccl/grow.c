/*
 * Growing a communicator. NCCL lets every old rank leave the id out, even the one that made it,
 * and PyTorch does so. That rank therefore keeps the id until it grows.
 */
#include "nccl/mapping.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/queue.h>

struct kept_id {
    ncclComm_t comm; /* no handle is ever used again, so one that has ended does no harm */
    ncclUniqueId id;
    TAILQ_ENTRY(kept_id) link;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, kept_id) kept_ids = TAILQ_HEAD_INITIALIZER(kept_ids);

static void keep(struct kept_id *kept) {
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&kept_ids, kept, link);
    pthread_mutex_unlock(&lock);
}

/* Gives NULL if the communicator has none. */
static struct kept_id *take(ncclComm_t comm) {
    pthread_mutex_lock(&lock);
    struct kept_id *kept;
    TAILQ_FOREACH(kept, &kept_ids, link) {
        if (kept->comm == comm) {
            TAILQ_REMOVE(&kept_ids, kept, link);
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    return kept;
}

/* Any fresh id serves for growing. */
ncclResult_t ncclCommGetUniqueId(ncclComm_t comm, ncclUniqueId *id) {
    RETURN_IF_FOREIGN(comm);
    RETURN_IF_REFUSED(ncclGetUniqueId(id));
    free(take(comm));
    struct kept_id *kept = malloc(sizeof *kept);
    if (!kept) {
        return refuse(RONDO_ERROR_SYSTEM, "%s: out of memory", __func__);
    }
    *kept = (struct kept_id){.comm = comm, .id = *id};
    keep(kept);
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommGetUniqueId);

static ncclResult_t grow(ncclComm_t comm, int nranks, const ncclUniqueId *id, ncclComm_t *child,
                         const rondo_comm_config *config) {
    struct kept_id *kept = take(comm);
    if (!id && kept) {
        id = &kept->id;
    }
    const rondo_status status = rondo_comm_grow(native(comm), (const rondo_unique_id *)id, nranks,
                                                (rondo_comm **)child, config);
    if (kept && status == RONDO_ERROR_ARGUMENT) {
        keep(kept); /* such a call does nothing */
    } else {
        free(kept);
    }
    return result_of(status);
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
                          ncclComm_t *child, ncclConfig_t *config) {
    RETURN_IF_NULL(child);
    *child = NULL;
    if (!comm) {
        RETURN_IF_NULL(id);
    } else if (rank != -1) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: rank is %d, but a rank of comm must pass -1",
                      __func__, rank);
    }
    rondo_comm_config child_config;
    RETURN_IF_REFUSED(read_comm_config(__func__, config, &child_config));
    if (comm) {
        return grow(comm, nranks, id, child, &child_config);
    }
    return result_of(rondo_comm_create((rondo_comm **)child, (const rondo_unique_id *)id, rank,
                                       nranks, RONDO_DEVICE_AUTO, &child_config));
}
EXPORT_TWIN(ncclCommGrow);
