#include "sim/jobs.h"

#include "support/capture.h"
#include "support/contract.h"
#include "support/expect.h"
#include "support/gpu.h"
#include "support/plugins.h"
#include "support/scenarios.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/param.h>
#include <unistd.h>

enum {
    MOST_RANKS = 128
};

static uint64_t seed;

void make_machine(struct sim_description description) {
    const char *first = getenv("TEST_SEED");
    seed = seed ? seed + 1 : 1 + (first ? strtoull(first, NULL, 10) : 0);
    description.delay_seed = (unsigned)seed;
    machine_create(&description);
    fprintf(stderr, "%d GPUs, seed %u\n", description.gpus, description.delay_seed);
    test_report_progress();
}

struct job job_of(int size, void (*body)(struct rank *)) {
    return (struct job){.size = size, .memory = MEMORY_DEVICE, .body = body, .argument = &seed};
}

void compute_hashes(struct rank *rank) {
    contract_compute(rank);
    rank_barrier(rank);
}

void compare_every_type(struct rank *rank) {
    try_every_type(rank);
    rank_barrier(rank);
}

void try_properties(struct rank *rank) {
    try_random_groups(rank);
    try_uneven(rank);
    rank_barrier(rank);
}

static rondo_status sum(const struct rank *rank, size_t count) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(rank->comm, data, data, count, RONDO_INT32, RONDO_SUM, rank->stream);
}

int culprit_among(int size) {
    return (int)(seed % (uint64_t)size % 64); /* which a job can name as dying */
}

static void expect_error(struct rank *rank, rondo_status status) {
    char name[32];
    snprintf(name, sizeof name, "rank %d (", culprit_among(rank->size));
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), status, name);
}

static void check_held(const struct rank *rank) {
    CHECK_EQUAL(GPU_RESULT(cuStreamQuery, rank->stream), NOT_READY);
}

void lose_a_rank(struct rank *rank) {
    const int culprit = culprit_among(rank->size);
    const size_t count = seed % 2 ? 1000 : LARGE_COUNT;
    for (int call = 0; call < (rank->rank == culprit ? 2 : 3); call++) {
        CHECK_OK(sum(rank, count));
    }
    rank_barrier(rank);
    if (rank->rank == culprit) {
        raise(SIGKILL);
    }
    expect_error(rank, RONDO_ERROR_PEER);
    check_held(rank);
    struct rank survivor = *rank;
    CHECK_OK(rondo_comm_shrink(rank->comm, &culprit, 1, RONDO_SHRINK_REVOKE, &survivor.comm, NULL));
    rank_synchronize(rank);
    survivor.rank -= rank->rank > culprit;
    survivor.size--;
    trial_run(&survivor, (struct trial_shape){.type = RONDO_BFLOAT16, .count = 10001});
    CHECK_OK(rondo_comm_destroy(survivor.comm));
}

void disagree(struct rank *rank) {
    const size_t count = seed % 2 ? LARGE_COUNT : 1000;
    const rondo_status status = sum(rank, count + (rank->rank == culprit_among(rank->size)));
    CHECK(status == RONDO_OK || status == RONDO_ERROR_MISMATCH);
    expect_error(rank, RONDO_ERROR_MISMATCH);
    if (status == RONDO_OK) {
        check_held(rank);
    }
    rank_barrier(rank);
    CHECK_OK(rondo_comm_revoke(rank->comm));
    rank_synchronize(rank);
}

/* ---- Clusters ---- */

struct job job_on(struct cluster cluster, void (*body)(struct rank *)) {
    static char hosts[MOST_RANKS + 1];
    struct sim_description description = sim_describe(cluster.gpus, SIM_NVLINK);
    description.sms = cluster.sms ? cluster.sms : description.sms;
    make_machine(description);
    struct job job = job_of(cluster.hosts * cluster.gpus - cluster.missing_ranks, body);
    for (int rank = 0; rank < job.size; rank++) {
        hosts[rank] = (char)('a' + rank / cluster.gpus);
    }
    hosts[job.size] = '\0';
    job.hosts = hosts;
    return job;
}

void on_each_network(void (*check)(struct cluster), struct cluster cluster, int brief) {
    if (getenv("TEST_LONG") || brief & TCP) {
        check(cluster);
    }
    if (getenv("TEST_LONG") || brief & GPUDIRECT) {
        use_gpudirect(12);
        setenv("STRICT_NET_DEVICES", (char[]){(char)('0' + cluster.gpus), '\0'}, 1);
        check(cluster);
    }
}

void run_on(struct cluster cluster, void (*body)(struct rank *)) {
    const struct job job = job_on(cluster, body);
    run_job(&job);
    CHECK_EQUAL(machine_host_count(), cluster.hosts);
}

/* By the line that each rank logs at its end. */
struct sent count_sent(struct job job) {
    setenv("NCCL_DEBUG", "INFO", 1);
    const char *log;
    do {
        const struct capture capture = capture_begin(STDOUT_FILENO);
        run_job(&job);
        log = capture_end(capture);
    } while (strstr(log, "since a rank of its host is late"));
    struct sent sent = {0};
    int ranks = 0;
    for (const char *line = log; (line = strstr(line, " sent ")); line++) {
        char *end;
        const uint64_t messages = strtoull(line + strlen(" sent "), &end, 10);
        if (strncmp(end, " messages with ", strlen(" messages with ")) == 0) {
            sent.messages += messages;
            sent.most_bytes =
                MAX(sent.most_bytes, strtoull(end + strlen(" messages with "), NULL, 10));
            ranks++;
        }
    }
    CHECK_EQUAL(ranks, job.size);
    return sent;
}
