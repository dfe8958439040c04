/* 64 ranks on 16 hosts. */
#include "support/expect.h"
#include "support/namespaces.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <signal.h>

enum {
    RANKS = 64,
    HOSTS = 16,
    CULPRIT = 37
};

static void run(void (*body)(struct rank *rank), uint64_t dying_ranks) {
    if (UNDER_SANITIZER) {
        test_skip("a sanitizer makes this many processes too slow");
    }
    char hosts[RANKS + 1] = "";
    for (int rank = 0; rank < RANKS; rank++) {
        hosts[rank] = (char)('0' + rank / (RANKS / HOSTS));
    }
    hosts_make(hosts);
    run_job(&(struct job){.size = RANKS,
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .workspace_bytes = 8 << 20,
                          .dying_ranks = dying_ranks,
                          .body = body});
}

static void try_shape(struct rank *rank, struct trial_shape shape) {
    shape.type = RONDO_BFLOAT16;
    shape.root = CULPRIT;
    shape.seed = shape.count;
    trial_run(rank, shape);
}

static void run_every_kind(struct rank *rank) {
    for (size_t count = 1; count <= 1 << 14; count *= 128) {
        try_shape(rank, (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .count = count / 2 + 1});
    }
    /* Ties to four hosts and from four, lines for four rounds, and a few of each process's own. */
    CHECK_THAT(count_descriptors() < HOSTS + 32, "%d descriptors", count_descriptors());
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        try_shape(rank, (struct trial_shape){.kind = kind, .count = 37});
    }
    rondo_comm *column;
    CHECK_OK(rondo_comm_split(rank->comm, rank->rank % 4, 0, &column, NULL));
    check_usable(column);
    CHECK_OK(rondo_comm_destroy(column));
}

static void every_kind_of_operation(void) {
    run(run_every_kind, 0);
}

static void disagree(struct rank *rank) {
    const int pid = share_pid(rank, CULPRIT);
    rank_barrier(rank);
    char *data = rank->workspace.base;
    const size_t count = rank->rank == CULPRIT ? 101 : 100;
    CHECK_FAILS(rondo_all_reduce(rank->comm, data, data, count, RONDO_INT8, RONDO_SUM, NULL),
                RONDO_ERROR_MISMATCH, name_of_rank(CULPRIT, pid));
}

static void a_mismatch_names_its_rank_everywhere(void) {
    run(disagree, 0);
}

static void lose_a_rank(struct rank *rank) {
    const int pid = share_pid(rank, CULPRIT);
    rank_barrier(rank);
    CHECK(rank->rank != CULPRIT || raise(SIGKILL));
    CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, name_of_rank(CULPRIT, pid));
    rondo_comm *survivors;
    CHECK_OK(rondo_comm_shrink(rank->comm, (const int[]){CULPRIT}, 1, 0, &survivors, NULL));
    check_usable(survivors);
    CHECK_OK(rondo_comm_destroy(survivors));
}

static void a_death_is_named_and_survived(void) {
    run(lose_a_rank, UINT64_C(1) << CULPRIT);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(every_kind_of_operation),
        CASE(a_mismatch_names_its_rank_everywhere),
        CASE(a_death_is_named_and_survived),
    };
    return RUN_CASES(cases, argc, argv);
}
