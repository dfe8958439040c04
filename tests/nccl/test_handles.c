/* A communicator of another copy of NCCL, and one that has been aborted. */
#include "nccl/world.h"

#include <sys/mman.h>

static void a_foreign_communicator_is_refused_unread(void) {
    ncclComm_t foreign = mmap(NULL, 1 << 20, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(foreign != MAP_FAILED);
    const ncclResult_t bad = ncclInvalidArgument;
    const char *part = "not a handle of Rondo's";
    int value = 0;
    ncclResult_t state;
    ncclUniqueId id;
    void *registration;
    ncclWindow_t window;
    CHECK_REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, foreign, NULL), bad, part);
    CHECK_REFUSED(ncclCommCount(foreign, &value), bad, part);
    CHECK_REFUSED(ncclCommGetAsyncError(foreign, &state), bad, part);
    CHECK_REFUSED(ncclCommGetUniqueId(foreign, &id), bad, part);
    CHECK_REFUSED(ncclCommRegister(foreign, &value, sizeof value, &registration), bad, part);
    CHECK_REFUSED(ncclCommWindowRegister(foreign, &value, sizeof value, &window, 0), bad, part);
    CHECK_REFUSED(ncclCommAbort(foreign), bad, part);
    CHECK_REFUSED(ncclCommDestroy(foreign), bad, part);
}

static void a_watchdog_may_poll_an_aborted_communicator(void) {
    ncclComm_t comms[8];
    for (size_t i = 0; i < LENGTH(comms); i++) {
        comms[i] = comm_of_one();
        CHECK_SUCCESS(ncclCommAbort(comms[i]));
    }
    ncclComm_t fresh = comm_of_one();
    for (size_t i = 0; i < LENGTH(comms); i++) {
        CHECK_EQUAL(state_of(comms[i]), ncclInvalidUsage);
        CHECK_SUCCESS(ncclCommDeregister(comms[i], NULL));
    }
    CHECK_SUCCESS(ncclCommDestroy(fresh));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_foreign_communicator_is_refused_unread),
        CASE(a_watchdog_may_poll_an_aborted_communicator),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}
