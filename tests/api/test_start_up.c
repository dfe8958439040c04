/* Start-ups that go wrong. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/process.h"

#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

enum {
    HOST = RONDO_DEVICE_HOST,
    PROCESSES = 3
};

static const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};

/* What each process claims, and the error that all of them must get. */
struct bad_start {
    int ranks[PROCESSES];
    int sizes[PROCESSES];
    const char *algorithms[PROCESSES];
    rondo_status status;
    const char *parts[2];
};

static void start_badly(struct rank *process) {
    const struct bad_start *start = process->argument;
    const int own = process->rank;
    if (start->algorithms[own]) {
        setenv("RONDO_ALGO", start->algorithms[own], 1);
    }
    const int descriptors = count_descriptors();
    rank_barrier(process);
    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_status status = rondo_comm_create(&process->comm, &process->id, start->ranks[own],
                                                  start->sizes[own], HOST, NULL);
    const char *printed = capture_end(capture);
    CHECK_FAILS(status, start->status, start->parts[0]);
    CHECK_CONTAINS(rondo_last_error(), start->parts[1]);
    CHECK_THAT(occurrences(printed, rondo_last_error()) == 1, "stderr got: %s", printed);
    CHECK(!process->comm);
    CHECK_EQUAL(count_descriptors(), descriptors);
    CHECK_EQUAL(find_mappings("memfd:rondo").count, 0);
    CHECK_EVENTUALLY(count_library_threads() == 0);
}

static void run(struct bad_start start) {
    const struct job job = {
        .size = PROCESSES, .without_comm = true, .body = start_badly, .argument = &start};
    run_job(&job);
    setenv("RONDO_LOG", "error", 1);
    run_job(&job);
}

static void a_missing_rank(void) {
    setenv("RONDO_INIT_TIMEOUT", "0.5", 1);
    run((struct bad_start){.ranks = {0, 1, 3},
                           .sizes = {4, 4, 4},
                           .status = RONDO_ERROR_TIMEOUT,
                           .parts = {"RONDO_INIT_TIMEOUT", "rank 2"}});
}

static void a_duplicate_rank(void) {
    run((struct bad_start){.ranks = {0, 1, 1},
                           .sizes = {3, 3, 3},
                           .status = RONDO_ERROR_MISMATCH,
                           .parts = {"duplicate", "rank 1"}});
}

static void unequal_sizes(void) {
    run((struct bad_start){.ranks = {0, 1, 2},
                           .sizes = {3, 4, 3},
                           .status = RONDO_ERROR_MISMATCH,
                           .parts = {"size", " 4"}});
}

static void different_algorithms(void) {
    run((struct bad_start){.ranks = {0, 1, 2},
                           .sizes = {3, 3, 3},
                           .algorithms = {[2] = "tree"},
                           .status = RONDO_ERROR_MISMATCH,
                           .parts = {"RONDO_ALGO", "rank 2"}});
}

static void start_in_background(struct rank *rank) {
    CHECK_EQUAL(
        rondo_comm_create(&rank->comm, &rank->id, rank->rank, PROCESSES, HOST, &nonblocking),
        RONDO_IN_PROGRESS);
    CHECK_EVENTUALLY(count_threads_named("rondo-monitor") == 1);
    sleep_milliseconds(100); /* the monitor signs the rank in */
}

static rondo_status finish_in_background(const struct rank *rank) {
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_IN_PROGRESS);
    return rondo_comm_error(rank->comm);
}

/* Rank 2 never comes. Ranks 0 and 1 arrive in that order, and then one of them is killed. */
static void die_while_starting(struct rank *rank) {
    const int victim = *(const int *)rank->argument;
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank->rank) {
            start_in_background(rank);
        }
        rank_barrier(rank);
    }
    CHECK(rank->rank != victim || raise(SIGKILL));
    CHECK_FAILS(finish_in_background(rank), RONDO_ERROR_PEER, victim ? "rank 1 (" : "rank 0 (");
}

static void a_death_while_others_are_awaited(void) {
    for (int victim = 0; victim < 2; victim++) {
        run_job(&(struct job){.size = 2,
                              .without_comm = true,
                              .dying_ranks = UINT64_C(1) << victim,
                              .body = die_while_starting,
                              .argument = &victim});
    }
}

enum lateness {
    AFTER_THE_NEWS,     /* the responder has taken the local root's place */
    BEFORE_THE_NEWS,    /* the latecomer takes it */
    WHILE_A_CHILD_LIVES /* the dead local root's socket stays open */
};

/* In memory that the processes share. */
struct script {
    enum lateness lateness;
    rondo_unique_id id;
    atomic_int pids[PROCESSES];
    atomic_int acts_done;
};

static struct script *script;

static void run_script(enum lateness lateness, void (*body)(struct rank *rank)) {
    script = mmap(NULL, sizeof *script, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(script != MAP_FAILED);
    script->lateness = lateness;
    run_job(&(struct job){.size = PROCESSES, .without_comm = true, .dying_ranks = 1, .body = body});
}

static void await_acts(int count) {
    CHECK_EVENTUALLY(atomic_load(&script->acts_done) >= count);
}

/* Rank 0 is the local root. It meets rank 1, and rank 2 kills it and only then comes. */
static void come_after_the_local_root_died(struct rank *rank) {
    const int descriptors = count_descriptors();
    script->pids[rank->rank] = getpid();
    await_acts(rank->rank);
    if (rank->rank < 2) {
        start_in_background(rank);
        const bool forks = rank->rank == 0 && script->lateness == WHILE_A_CHILD_LIVES;
        if (!forks || fork() != 0) {
            script->acts_done++;
        }
        while (rank->rank == 0) {
            pause(); /* the harness ends the child */
        }
        CHECK_FAILS(finish_in_background(rank), RONDO_ERROR_PEER, name_of_rank(0, script->pids[0]));
        script->acts_done++;
        await_acts(4);
        return;
    }
    if (script->lateness == BEFORE_THE_NEWS) {
        kill(script->pids[1], SIGSTOP);
        CHECK_EVENTUALLY(state_of(script->pids[1]) == 'T');
    }
    kill(script->pids[0], SIGKILL);
    CHECK_EVENTUALLY(kill(script->pids[0], 0) != 0);
    if (script->lateness == BEFORE_THE_NEWS) {
        start_in_background(rank);
        kill(script->pids[1], SIGCONT);
    } else {
        await_acts(3);
        rondo_comm_create(&rank->comm, &rank->id, rank->rank, PROCESSES, HOST, &nonblocking);
    }
    char pid[32];
    snprintf(pid, sizeof pid, "pid %d) died", script->pids[0]);
    CHECK_FAILS(finish_in_background(rank), RONDO_ERROR_PEER, pid);
    script->acts_done++;

    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    CHECK_EVENTUALLY(count_library_threads() == 0); /* a responder does not stay for ever */
    CHECK_EQUAL(count_descriptors(), descriptors);
}

static void a_latecomer_learns_that_the_local_root_died(void) {
    run_script(AFTER_THE_NEWS, come_after_the_local_root_died);
    run_script(BEFORE_THE_NEWS, come_after_the_local_root_died);
    run_script(WHILE_A_CHILD_LIVES, come_after_the_local_root_died);
}

/* Rank 0 makes the id, and is killed while rank 1 waits. Rank 2 comes after that. */
static void lose_the_maker(struct rank *rank) {
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&script->id));
        script->pids[0] = getpid();
        script->acts_done++;
        await_acts(2);
        raise(SIGKILL);
    }
    await_acts(rank->rank == 1 ? 1 : 3);
    rank->id = script->id;
    if (rank->rank == 1) {
        start_in_background(rank);
        script->acts_done++;
    } else {
        rondo_comm_create(&rank->comm, &rank->id, rank->rank, PROCESSES, HOST, &nonblocking);
    }
    char part[64];
    snprintf(part, sizeof part, "made the unique id (pid %d) died", script->pids[0]);
    CHECK_FAILS(finish_in_background(rank), RONDO_ERROR_PEER, part);
    CHECK_CONTAINS(rondo_last_error(), "before the arrival of rank 0");
    script->acts_done++;
}

static void the_maker_of_the_id_dies_before_it_joins(void) {
    run_script(AFTER_THE_NEWS, lose_the_maker);
}

struct address {
    struct sockaddr_un local;
    socklen_t length;
};

/* It looks only among this process's own descriptors, so it finds no one else's local root. */
static bool find_own_local_root(struct address *address) {
    for (int descriptor = 3; descriptor < 256; descriptor++) {
        int listens = 0;
        socklen_t length = sizeof listens;
        *address = (struct address){.length = sizeof address->local};
        if (getsockopt(descriptor, SOL_SOCKET, SO_ACCEPTCONN, &listens, &length) == 0 && listens &&
            getsockname(descriptor, (struct sockaddr *)&address->local, &address->length) == 0 &&
            address->local.sun_family == AF_UNIX &&
            strncmp(address->local.sun_path + 1, "rondo-", strlen("rondo-")) == 0) {
            return true;
        }
    }
    return false;
}

static int connect_to(const struct address *address) {
    const int stray = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    CHECK(stray >= 0);
    CHECK(connect(stray, (const struct sockaddr *)&address->local, address->length) == 0);
    return stray;
}

static void check_gets_nothing(int stray) {
    char byte;
    CHECK_EQUAL(poll(&(struct pollfd){.fd = stray, .events = POLLIN}, 1, 20000), 1);
    CHECK(recv(stray, &byte, 1, 0) <= 0);
    close(stray);
}

static void strays_at_the_local_root_change_nothing(void) {
    rondo_unique_id id;
    rondo_comm *comms[2];
    struct address local_root;
    CHECK(!find_own_local_root(&local_root));
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_EQUAL(rondo_comm_create(&comms[0], &id, 0, 2, HOST, &nonblocking), RONDO_IN_PROGRESS);
    CHECK_EVENTUALLY(find_own_local_root(&local_root));

    int silent[100];
    for (size_t i = 0; i < LENGTH(silent); i++) {
        silent[i] = connect_to(&local_root);
    }
    close(connect_to(&local_root));
    static const size_t junk_sizes[] = {0, 1, 16, sizeof id, 10000};
    static const char junk[10000] = "GET / HTTP/1.0\r\n\r\n";
    for (size_t i = 0; i < LENGTH(junk_sizes); i++) {
        const int stray = connect_to(&local_root);
        CHECK_EQUAL(send(stray, junk, junk_sizes[i], MSG_NOSIGNAL), junk_sizes[i]);
        check_gets_nothing(stray);
    }
    CHECK_EQUAL(rondo_comm_error(comms[0]), RONDO_IN_PROGRESS);

    CHECK_OK(rondo_comm_create(&comms[1], &id, 1, 2, HOST, NULL));
    CHECK_EVENTUALLY(rondo_comm_error(comms[0]) != RONDO_IN_PROGRESS);
    check_all_usable(comms, 2);
    for (size_t i = 0; i < LENGTH(silent); i++) {
        check_gets_nothing(silent[i]);
    }
    CHECK(!find_own_local_root(&local_root));
    CHECK_OK(rondo_comm_destroy(comms[0]));
    CHECK_OK(rondo_comm_destroy(comms[1]));
}

/* Rank 1 gets the shared memory, but cannot start its monitor. It and the id's maker live on.
 */
static void fail_before_signing_in(struct rank *rank) {
    if (rank->rank == 0) {
        const rondo_comm_config config = {.size = sizeof config, .nonblocking = 1};
        rondo_comm_create(&rank->comm, &rank->id, 0, 2, rank->device, &config);
        CHECK_EVENTUALLY(count_threads_named("rondo-monitor") == 1);
        rank_barrier(rank);
        CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_IN_PROGRESS);
        CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_PEER, "rank 1 (");
    } else {
        pthread_attr_t huge;
        pthread_attr_init(&huge);
        pthread_attr_setstacksize(&huge, (size_t)1 << 50);
        pthread_setattr_default_np(&huge);
        rank_barrier(rank);
        CHECK_FAILS(rondo_comm_create(&rank->comm, &rank->id, 1, 2, rank->device, NULL),
                    RONDO_ERROR_SYSTEM, "rondo-monitor");
    }
    rank_barrier(rank);
}

static void a_rank_that_fails_while_joining_is_named(void) {
    if (UNDER_SANITIZER) {
        test_skip("sanitizers choose threads' stacks themselves");
    }
    run_job(&(struct job){
        .size = 2, .hosts = "00", .without_comm = true, .body = fail_before_signing_in});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(a_missing_rank),
        CASE(a_duplicate_rank),
        CASE(unequal_sizes),
        CASE(different_algorithms),
        CASE_ON_CLOCK(a_death_while_others_are_awaited),
        CASE_ON_CLOCK(a_latecomer_learns_that_the_local_root_died),
        CASE_ON_CLOCK(the_maker_of_the_id_dies_before_it_joins),
        CASE(strays_at_the_local_root_change_nothing),
        CASE(a_rank_that_fails_while_joining_is_named),
    };
    return RUN_CASES(cases, argc, argv);
}
