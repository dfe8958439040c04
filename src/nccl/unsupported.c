/*
 * Functions that Rondo does not support. They must exist all the same: a name missing here would
 * bind to NVIDIA's copy, which frameworks keep mapped, and hand it a communicator of Rondo's.
 */
#include "nccl/mapping.h"

/* NCCL's ncclTeam_t, which is returned by value. */
struct team {
    int size;
    int rank;
    int stride;
};

/* Clients divide by a team's size, so it is never 0. */
static const struct team this_rank_alone = {.size = 1, .rank = 0, .stride = 1};

/* What each kind of function returns. */
#define RESULT_TYPE ncclResult_t
#define RESULT_VALUE ncclInvalidUsage
#define NUMBER_TYPE int
#define NUMBER_VALUE (-1)
#define TEAM_TYPE struct team
#define TEAM_VALUE this_rank_alone

/* No argument is read, so each is defined without any, under a label that gives it NCCL's name. */
#define UNSUPPORTED(name, kind, feature)                                                           \
    RONDO_API kind##_TYPE unsupported_##name(void) __asm__(#name);                                 \
    kind##_TYPE unsupported_##name(void) {                                                         \
        refuse(RONDO_ERROR_USAGE, "%s: Rondo does not support %s", #name, feature);                \
        return kind##_VALUE;                                                                       \
    }                                                                                              \
    RONDO_API kind##_TYPE p##name(void) __attribute__((alias(#name)))

static const char one_sided[] = "one-sided calls";
static const char device_api[] = "the device API";

UNSUPPORTED(ncclPutSignal, RESULT, one_sided);
UNSUPPORTED(ncclSignal, RESULT, one_sided);
UNSUPPORTED(ncclWaitSignal, RESULT, one_sided);

UNSUPPORTED(ncclDevCommCreate, RESULT, device_api);
UNSUPPORTED(ncclDevCommDestroy, RESULT, device_api);
UNSUPPORTED(ncclGetLsaDevicePointer, RESULT, device_api);
UNSUPPORTED(ncclGetLsaMultimemDevicePointer, RESULT, device_api);
UNSUPPORTED(ncclGetMultimemDevicePointer, RESULT, device_api);
UNSUPPORTED(ncclGetPeerDevicePointer, RESULT, device_api);
UNSUPPORTED(ncclGetCftDeviceLeInfo, RESULT, device_api);
UNSUPPORTED(ncclGetMultimemDeviceLeInfo, RESULT, device_api);
UNSUPPORTED(ncclGetPeerDeviceLeInfo, RESULT, device_api);
UNSUPPORTED(ncclLsaBarrierCreateRequirement, RESULT, device_api);
UNSUPPORTED(ncclGinBarrierCreateRequirement, RESULT, device_api);
UNSUPPORTED(ncclGinInboxA2ACreateRequirement, RESULT, device_api);
UNSUPPORTED(ncclGinOutboxCreateRequirement, RESULT, device_api);
UNSUPPORTED(ncclLLA2ACreateRequirement, RESULT, device_api);
UNSUPPORTED(ncclLLA2ACalcSlots, NUMBER, device_api);
UNSUPPORTED(ncclTeamRankToLsa, NUMBER, device_api);
UNSUPPORTED(ncclTeamRankToWorld, NUMBER, device_api);
UNSUPPORTED(ncclTeamWorld, TEAM, device_api);
UNSUPPORTED(ncclTeamLsa, TEAM, device_api);
UNSUPPORTED(ncclTeamRail, TEAM, device_api);
UNSUPPORTED(ncclTeamCft, TEAM, device_api);
UNSUPPORTED(ncclTeamCftMultimem, TEAM, device_api);
