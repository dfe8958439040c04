/*
 * Functions that Rondo does not support. They must exist all the same: a name missing here would
 * bind to NVIDIA's copy, which frameworks keep mapped, and hand it a communicator of Rondo's.
 */
#include "nccl/device_api.h"

/* What each kind of function returns. */
#define RESULT_TYPE ncclResult_t
#define RESULT_VALUE ncclInvalidUsage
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

UNSUPPORTED(ncclGetMultimemDevicePointer, RESULT, "multimem");
UNSUPPORTED(ncclGinBarrierCreateRequirement, RESULT, "GIN");
UNSUPPORTED(ncclGinInboxA2ACreateRequirement, RESULT, "GIN");
UNSUPPORTED(ncclGinOutboxCreateRequirement, RESULT, "GIN");
UNSUPPORTED(ncclGetCftDeviceLeInfo, RESULT, "CFT");
UNSUPPORTED(ncclGetMultimemDeviceLeInfo, RESULT, "CFT");
UNSUPPORTED(ncclGetPeerDeviceLeInfo, RESULT, "CFT");
UNSUPPORTED(ncclTeamCft, TEAM, "CFT");
UNSUPPORTED(ncclTeamCftMultimem, TEAM, "CFT");
