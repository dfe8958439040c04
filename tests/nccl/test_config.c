/* The structs that grow, laid out here by NCCL's offsets and not by Rondo's header. */
#include "support/capture.h"
#include "world.h"

#include <string.h>
#include <unistd.h>

enum {
    BLOCKING_OFFSET = 16
};

static const struct release {
    unsigned version;
    size_t bytes;
    size_t bytes_of_fields; /* the rest is padding */
} releases[] = {
    {21403, 24, 20}, {21701, 40, 40},   {21805, 48, 44},   {22605, 48, 48},
    {22707, 72, 72}, {22809, 80, 80},   {22907, 88, 88},   {23003, 96, 92},
    {23007, 96, 96}, {23203, 120, 116}, {29900, 200, 116}, /* one yet to come */
};

static void put_int(void *config, size_t offset, int value) {
    memcpy((char *)config + offset, &value, sizeof value);
}

static void put_header(void *config, size_t bytes, unsigned version) {
    memcpy(config, &bytes, sizeof bytes);
    put_int(config, 8, (int)0xcafebeef);
    put_int(config, 12, (int)version);
}

/* Allocated to its exact size, so that a sanitizer sees any read past it. */
static ncclConfig_t *unset_config(const struct release *release) {
    char *config = malloc(release->bytes);
    CHECK(config);
    memset(config, 0xa5, release->bytes);
    put_header(config, release->bytes, release->version);
    for (size_t offset = 16; offset < release->bytes_of_fields; offset += sizeof(int)) {
        const bool in_pointer = offset / 8 == 4 || offset / 8 == 6;
        put_int(config, offset, in_pointer ? 0 : INT_MIN);
    }
    return (ncclConfig_t *)config;
}

static ncclResult_t try_config(ncclConfig_t *config) {
    ncclComm_t comm = NULL;
    const ncclResult_t result =
        awaited(ncclCommInitRankConfig(&comm, 1, new_id(), 0, config), &comm);
    if (result == ncclSuccess) {
        CHECK_EQUAL(sum_over(comm, 7), 7);
        CHECK_SUCCESS(ncclCommDestroy(comm));
    }
    return result;
}

static void the_initializer_has_nccls_layout(void) {
    const ncclConfig_t ours = NCCL_CONFIG_INITIALIZER;
    ncclConfig_t *theirs = unset_config(&(struct release){23203, 120, 116});
    CHECK(memcmp(&ours, theirs, 116) == 0);
    free(theirs);
}

/* A lone rank of two can only return if it was read as non-blocking. */
static void every_release_is_read(void) {
    for (size_t i = 0; i < LENGTH(releases); i++) {
        ncclConfig_t *config = unset_config(&releases[i]);
        CHECK_SUCCESS(try_config(config));
        put_int(config, BLOCKING_OFFSET, 0);
        ncclComm_t comm = NULL;
        CHECK_RESULT(ncclCommInitRankConfig(&comm, 2, new_id(), 0, config), ncclInProgress);
        free(config);
        CHECK_EQUAL(state_of(comm), ncclInProgress);
        CHECK_SUCCESS(ncclCommAbort(comm));
    }
}

static void a_bad_field_counts_only_in_releases_that_have_it(void) {
    static const struct {
        const char *name;
        size_t offset;
        int value;
    } bad_fields[] = {
        {"blocking", 16, 2},
        {"cgaClusterSize", 20, -1},
        {"minCTAs", 24, 0},
        {"maxCTAs", 28, -4},
        {"splitShare", 40, 2},
        {"collnetEnable", 56, 2},
        {"CTAPolicy", 60, 4},
        {"shrinkShare", 64, -1},
        {"nvlsCTAs", 68, 0},
        {"nChannelsPerNetPeer", 72, 0},
        {"nvlinkCentricSched", 76, 2},
        {"graphUsageMode", 80, 3},
        {"numRmaCtx", 84, -1},
        {"maxP2pPeers", 88, 0},
        {"graphStreamOrdering", 92, 2},
    };
    setenv("RONDO_LOG", "error", 1);
    for (size_t i = 0; i < LENGTH(releases); i++) {
        for (size_t j = 0; j < LENGTH(bad_fields) && bad_fields[j].offset < releases[i].bytes;
             j++) {
            ncclConfig_t *config = unset_config(&releases[i]);
            put_int(config, bad_fields[j].offset, bad_fields[j].value);
            if (bad_fields[j].offset < releases[i].bytes_of_fields) {
                CHECK_REFUSED(try_config(config), ncclInvalidArgument, bad_fields[j].name);
            } else {
                CHECK_SUCCESS(try_config(config));
            }
            free(config);
        }
    }
}

static void min_ctas_may_not_exceed_max_ctas(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.minCTAs = 8;
    CHECK_SUCCESS(try_config(&config));
    config.maxCTAs = 8;
    CHECK_SUCCESS(try_config(&config));
    config.maxCTAs = 7;
    CHECK_REFUSED(try_config(&config), ncclInvalidArgument, "minCTAs is 8");
}

static void a_config_needs_its_initializer(void) {
    ncclConfig_t config = {0};
    CHECK_REFUSED(try_config(&config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
    config.size = sizeof config;
    CHECK_REFUSED(try_config(&config), ncclInvalidArgument, "NCCL_CONFIG_INITIALIZER");
}

static void the_name_appears_in_errors(void) {
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.commName = "gradients %s";
    const ncclUniqueId id = new_id();
    ncclComm_t comms[2];
    CHECK_SUCCESS(ncclGroupStart());
    for (int rank = 0; rank < 2; rank++) {
        CHECK_SUCCESS(ncclCommInitRankConfig(&comms[rank], 2, id, rank, &config));
    }
    CHECK_SUCCESS(ncclGroupEnd());

    int value = 0;
    const struct capture capture = capture_begin(STDERR_FILENO);
    ncclCommDestroy(comms[1]);
    const ncclResult_t result = ncclRecv(&value, 1, ncclInt, 1, comms[0], NULL);
    CHECK_CONTAINS(capture_end(capture), "gradients %s");
    CHECK_EQUAL(result, ncclRemoteError);
    CHECK_SUCCESS(ncclCommDestroy(comms[0]));
}

static void the_environment_outranks_the_config(void) {
    setenv("NCCL_COMM_BLOCKING", "0", 1);
    ncclConfig_t config = NCCL_CONFIG_INITIALIZER;
    config.blocking = 1;
    ncclComm_t comm = NULL;
    CHECK_RESULT(ncclCommInitRankConfig(&comm, 2, new_id(), 0, &config), ncclInProgress);
    CHECK_SUCCESS(ncclCommAbort(comm));
}

static void query_properties(ncclComm_t comm, int rank) {
    /* The sizes of 2.29.2, 2.30.7 and 2.32.3. */
    static const size_t sizes[] = {40, 56, 152};
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        _Alignas(size_t) int words[64];
        int expected[64];
        memset(words, 0xa5, sizeof words);
        put_header(words, sizes[i], 23203);
        memcpy(expected, words, sizeof words);
        const int fields[60] = {rank, 3, -1, -1, [6] = 3, [7] = 1, [30] = 248};
        memcpy(expected + 4, fields, sizes[i] - 16);
        CHECK_SUCCESS(ncclCommQueryProperties(comm, (ncclCommProperties_t *)words));
        CHECK(memcmp(words, expected, sizeof words) == 0);
    }
    ncclCommProperties_t properties = NCCL_COMM_PROPERTIES_INITIALIZER;
    CHECK_SUCCESS(ncclCommQueryProperties(comm, &properties));
    CHECK(properties.rank == rank && properties.nRanks == 3 && properties.hostRmaSupport);
    properties.magic = 0;
    CHECK_REFUSED(ncclCommQueryProperties(comm, &properties), ncclInvalidUsage, "INITIALIZER");
}

static void properties_fill_the_callers_size_and_no_more(void) {
    in_world(3, query_properties);
}

static void a_call_config_is_checked(void) {
    ncclComm_t comm = comm_of_one();
    int value = 0;
    ncclCollConfig_t config = NCCL_COLLCONFIG_INITIALIZER;
    config.launchCompletionEvent = (cudaEvent_t)&value;
    CHECK_REFUSED(ncclAllGatherConfig(&value, &value, 1, ncclInt, comm, NULL, &config),
                  ncclInvalidUsage, "launchCompletionEvent");
    config.size = 64; /* before that field */
    CHECK_SUCCESS(ncclAllGatherConfig(&value, &value, 1, ncclInt, comm, NULL, &config));
    config.magic = 0;
    CHECK_REFUSED(ncclAllGatherConfig(&value, &value, 1, ncclInt, comm, NULL, &config),
                  ncclInvalidArgument, "NCCL_COLLCONFIG_INITIALIZER");
    CHECK_SUCCESS(ncclCommDestroy(comm));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(the_initializer_has_nccls_layout),
        CASE(every_release_is_read),
        CASE(a_bad_field_counts_only_in_releases_that_have_it),
        CASE(min_ctas_may_not_exceed_max_ctas),
        CASE(a_config_needs_its_initializer),
        CASE(the_name_appears_in_errors),
        CASE(the_environment_outranks_the_config),
        CASE(properties_fill_the_callers_size_and_no_more),
        CASE(a_call_config_is_checked),
    };
    return RUN_HOST_CASES(cases, argc, argv);
}
