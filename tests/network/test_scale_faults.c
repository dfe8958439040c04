/* Each kind of failure, with 64 ranks on 16 hosts. Every rank must learn who is at fault. */
#include "support/elasticity.h"
#include "support/namespaces.h"
#include "support/process.h"
#include "support/scale.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/mman.h>

enum {
    CULPRIT = 37,
    ACCOMPLICE = 2 /* on another host */
};

static const char *name_of(int rank) {
    return name_of_rank(rank, scale_pid_of(rank));
}

/* Nobody leaves, and so gives the others a second culprit, until all have their error. */
static void check_verdict(struct rank *rank, rondo_status status, const char *part) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), status, name_of(CULPRIT));
    CHECK_CONTAINS(rondo_last_error(), part);
    rank_barrier(rank);
}

/* ---- Mismatches ---- */

struct disagreement {
    const char *field;
    struct trial_shape usual;
    struct trial_shape odd;
};

static void disagree(struct rank *rank) {
    const struct disagreement *disagreement = rank->argument;
    const struct trial trial =
        trial_prepare(rank, rank->rank == CULPRIT ? disagreement->odd : disagreement->usual);
    const rondo_status status = trial_issue(&trial, NULL);
    CHECK(status == RONDO_ERROR_MISMATCH || trial.shape.kind == TRIAL_BROADCAST);
    check_verdict(rank, RONDO_ERROR_MISMATCH, disagreement->field);
    free(trial.before);
}

static void a_mismatch_names_its_rank_and_field(void) {
    static const struct disagreement cases[] = {
        {"count", {.count = 100}, {.count = 400000}},
        /* No message shows this one: the calls must be compared over the overlay. */
        {"root",
         {.kind = TRIAL_BROADCAST, .count = 100},
         {.kind = TRIAL_BROADCAST, .count = 100, .root = CULPRIT}},
        {"count", {.count = 100}, {.count = 101}},
        {"type", {.count = 100}, {.count = 100, .type = RONDO_UINT8}},
        {"operator", {.count = 100}, {.count = 100, .op = RONDO_MAX}},
        {"kind", {.count = 100}, {.kind = TRIAL_BARRIER}},
    };
    for (size_t i = 0; i < (scale_is_long() ? LENGTH(cases) : 2); i++) {
        scale_run((struct job){.body = disagree, .argument = &cases[i]});
    }
}

static void disagree_on_a_transfer(struct rank *rank) {
    char *data = rank->workspace.base;
    if (rank->rank == CULPRIT) {
        rondo_send(rank->comm, data, 3, RONDO_INT8, ACCOMPLICE, NULL);
    } else if (rank->rank == ACCOMPLICE) {
        CHECK_FAILS(rondo_recv(rank->comm, data, 2, RONDO_INT8, CULPRIT, NULL),
                    RONDO_ERROR_MISMATCH, name_of(ACCOMPLICE));
    }
    check_verdict(rank, RONDO_ERROR_MISMATCH, "count");
}

static void a_transfer_mismatch_reaches_every_rank(void) {
    scale_require_long();
    scale_run((struct job){.body = disagree_on_a_transfer});
}

static void wait_in_a_cycle(struct rank *rank) {
    const int peer = rank->rank == CULPRIT ? ACCOMPLICE : CULPRIT;
    if (rank->rank == CULPRIT || rank->rank == ACCOMPLICE) {
        CHECK_FAILS(rondo_recv(rank->comm, rank->workspace.base, 1, RONDO_INT8, peer, NULL),
                    RONDO_ERROR_MISMATCH, name_of(peer));
    } else {
        CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_MISMATCH, name_of(ACCOMPLICE));
    }
    check_verdict(rank, RONDO_ERROR_MISMATCH, "deadlock: ");
}

static void a_deadlock_is_shown(void) {
    scale_run((struct job){.body = wait_in_a_cycle});
}

/* ---- Ranks that go ---- */

static rondo_comm *shrink_after_losing(const struct rank *rank, const char *how) {
    CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, name_of(CULPRIT));
    CHECK_CONTAINS(rondo_last_error(), how);
    rondo_comm *survivors;
    CHECK_OK(rondo_comm_shrink(rank->comm, (const int[]){CULPRIT}, 1, 0, &survivors, NULL));
    check_member(rank, survivors, rank->rank - (rank->rank > CULPRIT), SCALE_RANKS - 1);
    return survivors;
}

static void die(struct rank *rank) {
    CHECK(rank->rank != CULPRIT || raise(SIGKILL));
    CHECK_OK(rondo_comm_destroy(shrink_after_losing(rank, "died")));
}

static void a_death_is_named_and_survived(void) {
    scale_run((struct job){.body = die, .dying_ranks = UINT64_C(1) << CULPRIT});
}

struct departure {
    rondo_status (*call)(rondo_comm *comm);
    const char *words;
};

static void depart(struct rank *rank) {
    const struct departure *departure = rank->argument;
    if (rank->rank != CULPRIT) {
        CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, name_of(CULPRIT));
        CHECK_CONTAINS(rondo_last_error(), departure->words);
    } else {
        CHECK_OK(departure->call(rank->comm));
        rank->comm = departure->call == rondo_comm_revoke ? rank->comm : NULL;
    }
    rank_barrier(rank);
}

static void a_rank_that_aborts_leaves_or_revokes_is_named(void) {
    static const struct departure cases[] = {{rondo_comm_abort, "aborted"},
                                             {rondo_comm_destroy, "left"},
                                             {rondo_comm_revoke, "revoked"}};
    for (size_t i = 0; i < (scale_is_long() ? LENGTH(cases) : 1); i++) {
        scale_run((struct job){.body = depart, .argument = &cases[i]});
    }
}

static void leave_and_come_back(struct rank *rank) {
    rondo_unique_id id = {0};
    CHECK_OK(rank->rank == 0 ? rondo_unique_id_create(&id) : RONDO_OK);
    CHECK_OK(rondo_broadcast(rank->comm, &id, &id, sizeof id, RONDO_UINT8, 0, NULL));
    rank_barrier(rank);
    rondo_comm *grown;
    if (rank->rank == CULPRIT) {
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = NULL;
        CHECK_OK(rondo_comm_create(&grown, &id, SCALE_RANKS - 1, SCALE_RANKS, rank->device, NULL));
        check_member_and_destroy(rank, grown, SCALE_RANKS - 1, SCALE_RANKS);
        return;
    }
    rondo_comm *survivors = shrink_after_losing(rank, "left");
    CHECK_OK(rondo_comm_grow(survivors, rank->rank == 0 ? &id : NULL, SCALE_RANKS, &grown, NULL));
    check_member_and_destroy(rank, grown, rank->rank - (rank->rank > CULPRIT), SCALE_RANKS);
    CHECK_OK(rondo_comm_destroy(survivors));
}

static void a_shrunk_job_grows_again(void) {
    scale_require_long();
    scale_run((struct job){.body = leave_and_come_back});
}

/* ---- Ranks that do not come ---- */

static atomic_int *timeouts; /* shared by the ranks */

static void outlast_the_timeout(struct rank *rank) {
    const bool is_stopped = *(const bool *)rank->argument;
    if (rank->rank == CULPRIT) {
        CHECK(!is_stopped || raise(SIGSTOP) == 0);
    } else {
        CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_TIMEOUT, name_of(CULPRIT));
        CHECK_CONTAINS(rondo_last_error(), is_stopped ? "not responding" : "has not called");
        if (atomic_fetch_add(timeouts, 1) == SCALE_RANKS - 2) {
            atomic_store(timeouts, 0);
            kill(scale_pid_of(CULPRIT), SIGCONT);
        }
    }
    rank_barrier(rank);
}

static void a_timeout_tells_late_from_stopped(void) {
    timeouts =
        mmap(NULL, sizeof *timeouts, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(timeouts != MAP_FAILED);
    setenv("RONDO_TIMEOUT", "3", 1);
    scale_run((struct job){.body = outlast_the_timeout, .argument = &(bool){true}});
    if (scale_is_long()) {
        scale_run((struct job){.body = outlast_the_timeout, .argument = &(bool){false}});
    }
}

static void be_cut_off(struct rank *rank) {
    check_usable(rank->comm);
    rank_barrier(rank);
    if (rank->rank == 0) {
        hosts_run(SWITCH, "ip link set port9 nomaster");
    }
    rank_barrier(rank);
    CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, "is cut");
    CHECK_CONTAINS(rondo_last_error(), "10.77.0.10:");
    rank_barrier(rank);
    if (rank->rank == 0) {
        hosts_run(SWITCH, "ip link set port9 master switch0");
    }
}

static void a_cut_names_the_link(void) {
    setenv("RONDO_NET_TIMEOUT", "3", 1);
    scale_run((struct job){.body = be_cut_off});
}

/* What the culprit claims, and the error that all must get. */
struct bad_start {
    int rank; /* -1 if it stays away */
    int size;
    rondo_status status;
    const char *words;
};

static void start_badly(struct rank *rank) {
    const struct bad_start *start = rank->argument;
    const int number = rank->rank == CULPRIT ? start->rank : rank->rank;
    const int size = rank->rank == CULPRIT ? start->size : rank->size;
    if (number >= 0) {
        CHECK_FAILS(rondo_comm_create(&rank->comm, &rank->id, number, size, rank->device, NULL),
                    start->status, start->words);
    }
    rank_barrier(rank);
}

static void a_bad_start_is_explained(void) {
    static const struct bad_start cases[] = {
        {ACCOMPLICE, SCALE_RANKS, RONDO_ERROR_MISMATCH, "duplicate"},
        {CULPRIT, SCALE_RANKS + 1, RONDO_ERROR_MISMATCH, "65"},
        {-1, 0, RONDO_ERROR_TIMEOUT, "waiting for rank 37"},
    };
    for (size_t i = 0; i < (scale_is_long() ? LENGTH(cases) : 1); i++) {
        setenv("RONDO_INIT_TIMEOUT", cases[i].rank < 0 ? "5" : "60", 1);
        scale_run((struct job){.body = start_badly, .without_comm = true, .argument = &cases[i]});
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_mismatch_names_its_rank_and_field),
        CASE(a_transfer_mismatch_reaches_every_rank),
        CASE(a_deadlock_is_shown),
        CASE(a_death_is_named_and_survived),
        CASE(a_rank_that_aborts_leaves_or_revokes_is_named),
        CASE(a_shrunk_job_grows_again),
        CASE(a_timeout_tells_late_from_stopped),
        CASE(a_cut_names_the_link),
        CASE(a_bad_start_is_explained),
    };
    return RUN_CASES(cases, argc, argv);
}
