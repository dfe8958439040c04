/* What ranks on different GPUs make of their NVLinks, with stand-ins for CUDA and NVML. */
#include "support/capture.h"
#include "support/harness.h"
#include "support/plugins.h"
#include "transport/gpu/peers.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    RANKS = 3
};

struct member {
    pthread_t thread;
    struct peer_table peer_table;
    struct gpu_peers peers;
};

static cu_result give_uuid(cu_uuid *uuid, int device) {
    *uuid = (cu_uuid){{(char)device}};
    return CU_SUCCESS;
}

/* Device n is on bus n + 1. */
static cu_result give_attribute(int *value, int attribute, int device) {
    *value = attribute == CU_DEVICE_PCI_BUS ? device + 1 : 0;
    return CU_SUCCESS;
}

static cu_result give_context(cu_context *context) {
    *context = NULL;
    return CU_SUCCESS;
}

static rondo_status never_give_up(const void *context) {
    (void)context;
    return RONDO_OK;
}

static void *meet(void *argument) {
    struct member *member = argument;
    const int rank = member->peer_table.rank;
    const struct settings settings = {0};
    struct deadline deadline = {
        .check = never_give_up, .warn_at = INT64_MAX, .give_up_at = INT64_MAX};
    CHECK_EQUAL(gpu_peers_meet(&member->peers, &member->peer_table, &deadline, &settings, rank,
                               (uint64_t)rank),
                RONDO_OK);
    return NULL;
}

static int count_ranks_that_avoid_peer_memory(const char *links) {
    setenv("MOCK_NVML", links, 1);
    CHECK(dlopen(in_build_folder("tests/mocks/libnvidia-ml.so.1"), RTLD_NOW));
    cuda.device_uuid = give_uuid;
    cuda.device_attribute = give_attribute;
    cuda.context_current = give_context;
    void *memory = mmap(NULL, peer_table_bytes(RANKS), PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(memory != MAP_FAILED);
    peer_table_format(memory, RANKS, 1);
    static struct member members[RANKS];
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_EQUAL(peer_table_open(&members[rank].peer_table, memory, rank, RANKS), RONDO_OK);
        CHECK_EQUAL(pthread_create(&members[rank].thread, NULL, meet, &members[rank]), 0);
    }
    int count = 0;
    for (int rank = 0; rank < RANKS; rank++) {
        pthread_join(members[rank].thread, NULL);
        count += members[rank].peers.forbids_peer_memory;
    }
    return count;
}

static void one_working_link_is_enough(void) {
    CHECK_EQUAL(count_ranks_that_avoid_peer_memory("1=2,!2 2=1,!1 3=-"), 0);
}

static void a_pair_whose_links_are_down_sends_all_through_the_host(void) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    const int count = count_ranks_that_avoid_peer_memory("1=!2,3 2=!1,3 3=1,2");
    const char *log = capture_end(capture);
    CHECK_EQUAL(count, RANKS);
    CHECK_CONTAINS(log, "between GPUs 0000:01:00.0 and 0000:02:00.0 is down");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(one_working_link_is_enough),
        CASE(a_pair_whose_links_are_down_sends_all_through_the_host),
    };
    return RUN_CASES(cases, argc, argv);
}
