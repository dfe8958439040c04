/* The types and functions of NCCL 2.32's nccl_device.h that the host uses, with Rondo's names. */
#pragma once

#include "nccl/mapping.h"

/* ncclTeam_t */
struct team {
    int size;
    int rank;
    int stride;
};

/* Clients divide by a team's size, so it is never 0. */
static const struct team this_rank_alone = {.size = 1, .rank = 0, .stride = 1};

/* ncclLsaBarrierHandle_t and ncclLLA2AHandle_t */
struct buffer_handle {
    uint32_t buffer;
    int count; /* of barriers or slots */
};

/* ncclDevResourceRequirements_t */
struct buffer_requirement {
    const struct buffer_requirement *next;
    size_t bytes;
    size_t alignment;
    uint32_t *handle; /* or NULL */
    int gin_signal_count;
    int gin_counter_count;
    void *gin_results[2];
};

/* The first fields of ncclTeamRequirements_t */
struct team_requirement {
    const struct team_requirement *next;
    struct team team;
    bool wants_multimem;
};

/* ncclDevCommRequirements_t, as far as 2.32.3 has it */
struct requirements {
    size_t size;
    unsigned magic;
    unsigned version;
    const struct buffer_requirement *buffers;
    const struct team_requirement *teams;
    bool wants_multimem;
    int hybrid_barrier_count;
    int team_barrier_count;
    int rail_barrier_count;
    int unused[2];
    bool forces_gin;
    int gin_context_count;
    int gin_signal_count;
    int gin_counter_count;
    int gin_connection;
    int gin_options[3];
    int world_barrier_count;
    int further_gin_options[3];
    bool uses_runtime_version;
    int cft_capabilities;
    int cft_barrier_count;
};

/* ncclDevComm_t, which a kernel takes by value */
struct device_comm {
    unsigned magic;
    unsigned version;
    int rank;
    int rank_count;
    uint32_t rank_count_reciprocal;
    int team_rank;
    int team_size;
    uint32_t team_size_reciprocal;
    rondo_device_window window;
    uint64_t for_gin_and_multimem[2];
    struct buffer_handle barriers;
    uint64_t for_gin[10];
    const uint32_t *abort_flag;
    struct buffer_handle hybrid_barriers;
    uint32_t also_for_gin[5];
    int cft_rank;
    int cft_size;
    int cft_multimem_rank;
    int cft_multimem_size;
    uint32_t cft_multimem_size_reciprocal;
    uint32_t cft_endpoints[2];
    struct buffer_handle cft_barriers[2];
};

_Static_assert(sizeof(struct requirements) == 120 && sizeof(struct buffer_requirement) == 56 &&
                   sizeof(struct device_comm) == 248 &&
                   offsetof(struct device_comm, abort_flag) == 168,
               "NCCL's layout");

/* Patch releases keep it. */
static inline bool has_our_device_layout(unsigned version) {
    return version / 100 == RONDO_NCCL_ABI_VERSION / 100;
}

RONDO_API struct team ncclTeamWorld(ncclComm_t comm);
RONDO_API struct team ncclTeamLsa(ncclComm_t comm);
RONDO_API struct team ncclTeamRail(ncclComm_t comm);
RONDO_API int ncclTeamRankToWorld(ncclComm_t comm, struct team team, int rank);
RONDO_API int ncclTeamRankToLsa(ncclComm_t comm, struct team team, int rank);

RONDO_API ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int peer,
                                               void **address);
RONDO_API ncclResult_t ncclGetPeerDevicePointer(ncclWindow_t window, size_t offset, int peer,
                                                void **address);
RONDO_API ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset,
                                                       void **address);

RONDO_API ncclResult_t ncclLsaBarrierCreateRequirement(struct team team, int count,
                                                       struct buffer_handle *handle,
                                                       struct buffer_requirement *requirement);
RONDO_API int ncclLLA2ACalcSlots(int element_count, int element_bytes);
RONDO_API ncclResult_t ncclLLA2ACreateRequirement(int block_count, int slot_count,
                                                  struct buffer_handle *handle,
                                                  struct buffer_requirement *requirement);

RONDO_API ncclResult_t ncclDevCommCreate(ncclComm_t comm, const struct requirements *reqs,
                                         struct device_comm *made);
RONDO_API ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const struct device_comm *devComm);
