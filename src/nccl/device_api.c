/*
 * The host's side of the device API. Programs' kernels inline NVIDIA's headers, so all that they
 * need of Rondo is memory in the layout of NCCL 2.32.
 */
#include "nccl/device_api.h"

#include <string.h>

enum {
    BUFFER_UNIT = 128,           /* a buffer's handle is its offset in these */
    MOST_ALIGNMENT = 2 << 20,    /* a window starts at a multiple of it */
    BARRIER_WORDS_OF_A_RANK = 3, /* two epochs, and a counter for multimem */
    SLOT_BYTES = 16,             /* of a low-latency all-to-all, of which half is data */
};

#define MOST_BUFFER_BYTES ((size_t)UINT32_MAX * BUFFER_UNIT)

/* ---- Teams. The functions that give one have no way to fail, so they give a team of one. ---- */

struct team ncclTeamWorld(ncclComm_t comm) {
    struct team team = {.stride = 1};
    const bool is_known = rondo_comm_rank(native(comm), &team.rank) == RONDO_OK &&
                          rondo_comm_size(native(comm), &team.size) == RONDO_OK;
    return is_known ? team : this_rank_alone;
}
EXPORT_TWIN(ncclTeamWorld);

struct team ncclTeamLsa(ncclComm_t comm) {
    int size;
    if (rondo_comm_team_size(native(comm), &size) != RONDO_OK || size == 0) {
        return this_rank_alone;
    }
    return (struct team){.size = size, .rank = ncclTeamWorld(comm).rank % size, .stride = 1};
}
EXPORT_TWIN(ncclTeamLsa);

struct team ncclTeamRail(ncclComm_t comm) {
    const struct team world = ncclTeamWorld(comm);
    const int stride = ncclTeamLsa(comm).size;
    return (struct team){
        .size = world.size / stride, .rank = world.rank / stride, .stride = stride};
}
EXPORT_TWIN(ncclTeamRail);

int ncclTeamRankToWorld(ncclComm_t comm, struct team team, int rank) {
    return ncclTeamWorld(comm).rank + (rank - team.rank) * team.stride;
}
EXPORT_TWIN(ncclTeamRankToWorld);

int ncclTeamRankToLsa(ncclComm_t comm, struct team team, int rank) {
    return ncclTeamLsa(comm).rank + (rank - team.rank) * team.stride;
}
EXPORT_TWIN(ncclTeamRankToLsa);

/* ---- Pointers ---- */

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int peer, void **address) {
    return result_of(
        rondo_window_address((rondo_window *)window, peer, RONDO_RANK_IN_TEAM, offset, address));
}
EXPORT_TWIN(ncclGetLsaDevicePointer);

ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer,
                                      void **address) {
    return result_of(rondo_window_address((rondo_window *)window, peer, 0, offset, address));
}
EXPORT_TWIN(ncclGetPeerDevicePointer);

/* NULL is how NCCL says that there is no multimem. */
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void **address) {
    RETURN_IF_REFUSED(ncclGetLsaDevicePointer(window, 0, 0, address));
    (void)offset;
    *address = NULL;
    return ncclSuccess;
}
EXPORT_TWIN(ncclGetLsaMultimemDevicePointer);

/* ---- Requirements ---- */

static ncclResult_t check_count(const char *function, const char *name, int count) {
    return count < 0 ? refuse(RONDO_ERROR_ARGUMENT, "%s: %s is %d, but must not be negative",
                              function, name, count)
                     : ncclSuccess;
}

ncclResult_t ncclLsaBarrierCreateRequirement(struct team team, int count,
                                             struct buffer_handle *handle,
                                             struct buffer_requirement *requirement) {
    RETURN_IF_NULL(handle);
    RETURN_IF_NULL(requirement);
    RETURN_IF_REFUSED(check_count(__func__, "the number of barriers", count));
    RETURN_IF_REFUSED(check_count(__func__, "the team's size", team.size));
    const size_t words = (size_t)count * (BARRIER_WORDS_OF_A_RANK + (size_t)team.size);
    handle->count = count;
    *requirement = (struct buffer_requirement){.bytes = words * sizeof(uint32_t),
                                               .alignment = sizeof(uint32_t),
                                               .handle = &handle->buffer};
    return ncclSuccess;
}
EXPORT_TWIN(ncclLsaBarrierCreateRequirement);

int ncclLLA2ACalcSlots(int element_count, int element_bytes) {
    const int data_bytes = SLOT_BYTES / 2;
    return element_count * ((element_bytes + data_bytes - 1) / data_bytes);
}
EXPORT_TWIN(ncclLLA2ACalcSlots);

/* A block has a slot for its epoch, and two sets of slots that it uses in turn. */
ncclResult_t ncclLLA2ACreateRequirement(int block_count, int slot_count,
                                        struct buffer_handle *handle,
                                        struct buffer_requirement *requirement) {
    RETURN_IF_NULL(handle);
    RETURN_IF_NULL(requirement);
    RETURN_IF_REFUSED(check_count(__func__, "nBlocks", block_count));
    RETURN_IF_REFUSED(check_count(__func__, "nSlots", slot_count));
    const size_t slots = (size_t)block_count * (1 + 2 * (size_t)slot_count);
    if (slots > MOST_BUFFER_BYTES / SLOT_BYTES) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: %zu slots are too many", __func__, slots);
    }
    handle->count = slot_count;
    *requirement = (struct buffer_requirement){
        .bytes = slots * SLOT_BYTES, .alignment = SLOT_BYTES, .handle = &handle->buffer};
    return ncclSuccess;
}
EXPORT_TWIN(ncclLLA2ACreateRequirement);

/* ---- Device communicators ---- */

static const char creation[] = "ncclDevCommCreate";

/* `*obstacle` is NULL if there is none. Without GIN, a kernel reaches only its own team. */
static ncclResult_t find_obstacle(ncclComm_t comm, const char **obstacle) {
    int device;
    int team_size;
    *obstacle = NULL;
    RETURN_IF_REFUSED(ncclCommCuDevice(comm, &device));
    RETURN_IF_REFUSED(result_of(rondo_comm_team_size(native(comm), &team_size)));
    if (device == RONDO_DEVICE_HOST) {
        *obstacle = "it is a host communicator";
    } else if (team_size == 0) {
        *obstacle = "its GPU has no virtual memory that can be exported";
    } else if (team_size != ncclTeamWorld(comm).size) {
        *obstacle = "its ranks are on several hosts, or some lack peer access";
    }
    return ncclSuccess;
}

/* A program that compiles its kernels at run time may take the library's layout for its own. */
static ncclResult_t check_layout(const struct requirements *wanted) {
    if (wanted->magic != NCCL_API_MAGIC) {
        return refuse(
            RONDO_ERROR_USAGE,
            "%s: reqs must start from NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER. Rondo has "
            "the device layout of NCCL 2.32, and not that of 2.28, which lacks that macro",
            creation);
    }
    const unsigned version = wanted->version;
    const bool is_whole = wanted->size >= sizeof *wanted;
    if (is_whole && (has_our_device_layout(version) ||
                     (version > RONDO_NCCL_ABI_VERSION && wanted->uses_runtime_version))) {
        return ncclSuccess;
    }
    return refuse(RONDO_ERROR_USAGE,
                  "%s: the program was built for the device layout of NCCL %u.%u.%u, but Rondo has "
                  "only that of 2.32",
                  creation, version / 10000, version / 100 % 100, version % 100);
}

/* The name of one that is wanted, or NULL. */
static const char *find_absent_feature(const struct requirements *wanted) {
    bool wants_multimem = wanted->wants_multimem;
    for (const struct team_requirement *each = wanted->teams; each; each = each->next) {
        wants_multimem |= each->wants_multimem;
    }
    bool wants_gin = wanted->forces_gin || wanted->gin_connection || wanted->gin_signal_count > 0 ||
                     wanted->gin_counter_count > 0 || wanted->rail_barrier_count > 0 ||
                     wanted->world_barrier_count > 0;
    for (const struct buffer_requirement *each = wanted->buffers; each; each = each->next) {
        wants_gin |= each->gin_signal_count > 0 || each->gin_counter_count > 0;
    }
    if (wants_multimem) {
        return "multimem";
    }
    if (wants_gin) {
        return "GIN";
    }
    return wanted->cft_capabilities || wanted->cft_barrier_count > 0 ? "CFT" : NULL;
}

/* Gives each buffer its place in the window, and `*bytes` their end. */
static ncclResult_t place_buffers(const struct buffer_requirement *first, size_t *bytes) {
    for (const struct buffer_requirement *each = first; each; each = each->next) {
        const size_t alignment = each->alignment > BUFFER_UNIT ? each->alignment : BUFFER_UNIT;
        if (alignment > MOST_ALIGNMENT || MOST_ALIGNMENT % alignment != 0) {
            return refuse(RONDO_ERROR_ARGUMENT,
                          "%s: bufferAlign is %zu, but must be a power of two up to %d", creation,
                          alignment, MOST_ALIGNMENT);
        }
        const size_t start = (*bytes + alignment - 1) / alignment * alignment;
        if (start > MOST_BUFFER_BYTES || each->bytes > MOST_BUFFER_BYTES - start) {
            return refuse(RONDO_ERROR_ARGUMENT, "%s: bufferSize is %zu, which is too large",
                          creation, each->bytes);
        }
        if (each->handle) {
            *each->handle = (uint32_t)(start / BUFFER_UNIT);
        }
        *bytes = start + each->bytes;
    }
    return ncclSuccess;
}

/* Kernels divide by multiplying with this, and take 0 for a divisor of 1. */
static uint32_t reciprocal(int divisor) {
    return (uint32_t)((UINT64_C(1) << 32) / (uint64_t)divisor);
}

static ncclResult_t create(ncclComm_t comm, const struct requirements *wanted,
                           struct device_comm *made) {
    const struct team world = ncclTeamWorld(comm);
    *made = (struct device_comm){.magic = NCCL_API_MAGIC,
                                 .version = has_our_device_layout(wanted->version)
                                                ? wanted->version
                                                : RONDO_NCCL_ABI_VERSION,
                                 .rank = world.rank,
                                 .rank_count = world.size,
                                 .rank_count_reciprocal = reciprocal(world.size),
                                 .team_rank = world.rank,
                                 .team_size = world.size,
                                 .team_size_reciprocal = reciprocal(world.size),
                                 .cft_size = 1,
                                 .cft_multimem_size = 1,
                                 .cft_endpoints = {UINT32_MAX, UINT32_MAX}};
    struct buffer_requirement barriers[2];
    RETURN_IF_REFUSED(ncclLsaBarrierCreateRequirement(world, wanted->team_barrier_count,
                                                      &made->barriers, &barriers[0]));
    RETURN_IF_REFUSED(ncclLsaBarrierCreateRequirement(world, wanted->hybrid_barrier_count,
                                                      &made->hybrid_barriers, &barriers[1]));
    barriers[0].next = &barriers[1];
    barriers[1].next = wanted->buffers;
    size_t bytes = 0;
    RETURN_IF_REFUSED(place_buffers(barriers, &bytes));
    /* Kernels look at the window's record even where they have no buffer. */
    return result_of(
        rondo_window_allocate(native(comm), bytes ? bytes : 1, &made->window, &made->abort_flag));
}

ncclResult_t ncclDevCommCreate(ncclComm_t comm, const struct requirements *reqs,
                               struct device_comm *made) {
    RETURN_IF_NULL(reqs);
    RETURN_IF_NULL(made);
    RETURN_IF_REFUSED(check_layout(reqs));
    const char *absent = find_absent_feature(reqs);
    if (absent) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: reqs asks for %s, which Rondo does not have",
                      __func__, absent);
    }
    const char *obstacle;
    RETURN_IF_REFUSED(find_obstacle(comm, &obstacle));
    if (obstacle) {
        return refuse(RONDO_ERROR_USAGE, "%s: comm has no device API, since %s", __func__,
                      obstacle);
    }
    return create(comm, reqs, made);
}
EXPORT_TWIN(ncclDevCommCreate);

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const struct device_comm *devComm) {
    RETURN_IF_NULL(devComm);
    if (devComm->magic != NCCL_API_MAGIC || !has_our_device_layout(devComm->version)) {
        return refuse(RONDO_ERROR_ARGUMENT, "%s: devComm is not from ncclDevCommCreate", __func__);
    }
    return result_of(rondo_window_deregister(native(comm), devComm->window.window));
}
EXPORT_TWIN(ncclDevCommDestroy);

/* ---- Properties ---- */

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties_t *properties) {
    RETURN_IF_NULL(properties);
    const size_t size = properties->size;
    if (properties->magic != NCCL_API_MAGIC || size < offsetof(ncclCommProperties_t, nLsaTeams)) {
        return refuse(RONDO_ERROR_USAGE,
                      "%s: properties must start from NCCL_COMM_PROPERTIES_INITIALIZER", __func__);
    }
    ncclCommProperties_t known;
    memset(&known, 0, sizeof known);
    memcpy(&known, properties, offsetof(ncclCommProperties_t, rank));
    int team_size;
    const char *obstacle;
    RETURN_IF_REFUSED(ncclCommUserRank(comm, &known.rank));
    RETURN_IF_REFUSED(ncclCommCount(comm, &known.nRanks));
    RETURN_IF_REFUSED(ncclCommCuDevice(comm, &known.cudaDev));
    RETURN_IF_REFUSED(result_of(rondo_comm_team_size(native(comm), &team_size)));
    RETURN_IF_REFUSED(find_obstacle(comm, &obstacle));
    known.nvmlDev = -1;
    /* A program with another layout can then fall back, where a creation would fail. */
    known.deviceApiSupport = !obstacle && has_our_device_layout(known.version);
    known.nLsaTeams = ncclTeamRail(comm).size;
    known.hostRmaSupport = team_size > 0;
    known.devCommRuntimeVersionSize = sizeof(struct device_comm);

    /* In the fields that later releases add, zero means "not supported". */
    memset(properties, 0, size);
    memcpy(properties, &known, size < sizeof known ? size : sizeof known);
    return ncclSuccess;
}
EXPORT_TWIN(ncclCommQueryProperties);
