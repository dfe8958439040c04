/* Result codes, their texts, and the functions that are not supported. */
#include "support/capture.h"
#include "support/expect.h"
#include "world.h"

#include <dlfcn.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

static void the_banner_gives_the_version(void) {
    int version = 0;
    CHECK_SUCCESS(ncclGetVersion(&version));
    CHECK_EQUAL(version, 23203);
    setenv("NCCL_DEBUG", "VERSION", 1);
    setenv("NCCL_DEBUG_FILE", "", 1);
    const struct capture capture = capture_begin(STDOUT_FILENO);
    CHECK_SUCCESS(ncclCommDestroy(comm_of_one()));
    CHECK_CONTAINS(capture_end(capture), "NCCL version 2.32.3 interface, served by Rondo");
}

static void each_result_has_its_own_text(void) {
    for (int result = ncclSuccess; result <= ncclNumResults; result++) {
        for (int other = ncclSuccess; other < result; other++) {
            CHECK(strcmp(ncclGetErrorString(result), ncclGetErrorString(other)) != 0);
        }
    }
    CHECK_CONTAINS(ncclGetErrorString(ncclInvalidUsage), "invalid usage");
    CHECK_CONTAINS(ncclGetErrorString((ncclResult_t)-1), "unknown");
}

#define CHECK_BAD(call, argument) CHECK_REFUSED(call, ncclInvalidArgument, argument)

static void bad_arguments_are_named(void) {
    ncclComm_t comm = comm_of_one();
    ncclComm_t other = NULL;
    ncclResult_t state = ncclSuccess;
    ncclRedOp_t op = ncclSum;
    ncclWindow_t window = NULL;
    void *pointer = NULL;
    int value = 0;
    CHECK_BAD(ncclGetVersion(NULL), "version");
    CHECK_BAD(ncclGetUniqueId(NULL), "id");
    CHECK_BAD(ncclCommInitRank(NULL, 1, new_id(), 0), "comm");
    CHECK_BAD(ncclCommInitRank(&other, 2, new_id(), 2), "rank");
    CHECK_BAD(ncclCommInitAll(&other, 1, (const int[]){-1}), "devices[0]");
    CHECK_BAD(ncclCommCount(NULL, &value), "comm");
    CHECK_BAD(ncclCommUserRank(comm, NULL), "rank");
    CHECK_BAD(ncclCommGetAsyncError(NULL, &state), "comm");
    CHECK_BAD(ncclCommGetAsyncError(comm, NULL), "state");
    CHECK_BAD(ncclCommQueryProperties(comm, NULL), "properties");
    CHECK_BAD(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, NULL, NULL), "comm");
    CHECK_BAD(ncclAllReduce(&value, &value, 1, ncclNumTypes, ncclSum, comm, NULL), "type");
    CHECK_BAD(ncclAllReduce(&value, &value, 1, ncclInt, ncclNumOps, comm, NULL), "op");
    CHECK_BAD(ncclAllReduce(&value, &value, SIZE_MAX, ncclInt, ncclSum, comm, NULL), "count");
    CHECK_BAD(ncclBcast(&value, 1, ncclInt, 1, comm, NULL), "root");
    CHECK_BAD(ncclSend(&value, 1, ncclInt, -1, comm, NULL), "peer");
    CHECK_BAD(ncclRedOpCreatePreMulSum(NULL, &value, ncclInt, ncclScalarDevice, comm), "op");
    CHECK_BAD(ncclRedOpCreatePreMulSum(&op, &value, ncclInt, 2, comm), "residence");
    CHECK_BAD(ncclRedOpDestroy(ncclSum, comm), "op");
    CHECK_BAD(ncclMemAlloc(NULL, 1), "memory");
    CHECK_BAD(ncclCommRegister(NULL, &value, 1, &pointer), "comm");
    CHECK_BAD(ncclCommRegister(comm, &value, 1, NULL), "handle");
    CHECK_BAD(ncclCommWindowRegister(comm, NULL, 1, &window, 0), "buffer");
    CHECK_BAD(ncclCommWindowRegister(comm, &value, 0, &window, 0), "bytes");
    CHECK_REFUSED(ncclCommDeregister(comm, &value), ncclInvalidUsage, "not a handle");
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "group");

    CHECK_EQUAL(state_of(comm), ncclSuccess);
    CHECK_EQUAL(sum_over(comm, 7), 7);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

static void a_malformed_setting_is_named(void) {
    const ncclUniqueId id = new_id();
    setenv("RONDO_ALGO", "Rign", 1);
    ncclComm_t comm = NULL;
    CHECK_BAD(ncclCommInitRank(&comm, 1, id, 0), "RONDO_ALGO");
}

static void a_refused_call_fails_its_group(void) {
    ncclComm_t comm = comm_of_one();
    CHECK_SUCCESS(ncclGroupStart());
    CHECK_RESULT(ncclCommDeregister(comm, &comm), ncclInvalidUsage);
    CHECK_REFUSED(ncclGroupEnd(), ncclInvalidUsage, "ncclCommDeregister");
    CHECK_EQUAL(sum_over(comm, 7), 7);
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

static void disagree(ncclComm_t comm, int rank) {
    int values[2] = {0};
    CHECK_REFUSED(ncclAllReduce(values, values, rank == 1 ? 2 : 1, ncclInt, ncclSum, comm, NULL),
                  ncclInvalidUsage, "rank 1");
    CHECK_EQUAL(state_of(comm), ncclInvalidUsage);
}

static void a_mismatch_is_invalid_usage(void) {
    in_world(3, disagree);
}

static void wait_for_a_rank_that_leaves(ncclComm_t comm, int rank) {
    int value = 0;
    if (rank == 0) {
        CHECK_REFUSED(ncclRecv(&value, 1, ncclInt, 1, comm, NULL), ncclRemoteError, "rank 1");
        CHECK_EQUAL(state_of(comm), ncclRemoteError);
    }
}

static void a_departure_is_a_remote_error(void) {
    in_world(2, wait_for_a_rank_that_leaves);
}

static void a_timeout_is_a_remote_error(void) {
    setenv("RONDO_INIT_TIMEOUT", "0.05", 1);
    ncclComm_t comm = NULL;
    CHECK_REFUSED(ncclCommInitRank(&comm, 2, new_id(), 0), ncclRemoteError, "rank 1");
}

static void wait_for_a_rank_that_dies(struct rank *rank) {
    ncclComm_t comm = NULL;
    CHECK_SUCCESS(ncclCommInitRank(&comm, 2, *(const ncclUniqueId *)rank->argument, rank->rank));
    int pid = getpid();
    CHECK_SUCCESS(ncclBcast(&pid, 1, ncclInt, 1, comm, NULL));
    CHECK(rank->rank == 0 || raise(SIGKILL));
    const char *name = name_of_rank(1, pid);
    CHECK_REFUSED(ncclAllReduce(&pid, &pid, 1, ncclInt, ncclSum, comm, NULL), ncclRemoteError,
                  name);
    CHECK_CONTAINS(ncclGetLastError(comm), "died");
    CHECK_EQUAL(state_of(comm), ncclRemoteError);
    CHECK_SUCCESS(ncclCommAbort(comm));
}

static void a_death_is_a_remote_error(void) {
    const ncclUniqueId id = new_id();
    run_job(&(struct job){.size = 2,
                          .without_comm = true,
                          .dying_ranks = 1 << 1,
                          .body = wait_for_a_rank_that_dies,
                          .argument = &id});
}

static void a_late_rank_is_a_remote_error_under_a_timeout(void) {
    setenv("RONDO_TIMEOUT", "0.1", 1);
    ncclComm_t comms[2];
    int value = 0;
    CHECK_SUCCESS(ncclCommInitAll(comms, 2, (const int[]){0, 1})); /* which the host ignores */
    CHECK_REFUSED(ncclAllReduce(&value, &value, 1, ncclInt, ncclSum, comms[0], NULL),
                  ncclRemoteError, name_of_rank(1, getpid()));
    CHECK_CONTAINS(ncclGetLastError(comms[0]), "RONDO_TIMEOUT");
    CHECK_EQUAL(state_of(comms[0]), ncclRemoteError);
    CHECK_SUCCESS(ncclCommAbort(comms[0]));
    CHECK_SUCCESS(ncclCommAbort(comms[1]));
}

struct team {
    int size;
    int rank;
    int stride;
};

static void check_unsupported(const char *name, const char *row) {
    void *function = dlsym(RTLD_DEFAULT, name);
    CHECK_THAT(function, "%s is missing", name);
    if (strstr(row, "a team of one")) {
        const struct team team = ((struct team(*)(void))function)();
        CHECK(team.size == 1 && team.rank == 0 && team.stride == 1);
    } else {
        CHECK_EQUAL(((int (*)(void))function)(), ncclInvalidUsage);
    }
    char message[128];
    snprintf(message, sizeof message, "%s: Rondo does not support", name);
    CHECK_CONTAINS(ncclGetLastError(NULL), message);
}

static void what_the_manual_calls_unsupported_fails_cleanly(void) {
    char *manual = strdup(text_of_file("docs/reference/nccl.md"));
    CHECK(manual);
    int checked = 0;
    char *rows = manual;
    for (char *row = strsep(&rows, "\n"); row; row = strsep(&rows, "\n")) {
        char *status = strstr(row, "| unsupported |");
        if (!status) {
            continue;
        }
        *status = '\0';
        for (char *name = strsep(&row, "|`, "); name; name = strsep(&row, "|`, ")) {
            if (name[0]) {
                check_unsupported(name, status + 1);
                checked++;
            }
        }
    }
    free(manual);
    CHECK_EQUAL(checked, occurrences(text_of_file("src/nccl/unsupported.c"), "\nUNSUPPORTED("));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(the_banner_gives_the_version),
        CASE(each_result_has_its_own_text),
        CASE(bad_arguments_are_named),
        CASE(a_malformed_setting_is_named),
        CASE(a_refused_call_fails_its_group),
        CASE(a_mismatch_is_invalid_usage),
        CASE(a_departure_is_a_remote_error),
        CASE_ON_CLOCK(a_timeout_is_a_remote_error),
        CASE(a_death_is_a_remote_error),
        CASE_ON_CLOCK(a_late_rank_is_a_remote_error_under_a_timeout),
        CASE(what_the_manual_calls_unsupported_fails_cleanly),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}
