/* Start-ups that go wrong. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/process.h"

#include <poll.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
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

/* Rank 2 never comes. Ranks 0 and 1 arrive in that order, and then one of them is killed. */
static void die_while_starting(struct rank *rank) {
    const int victim = *(const int *)rank->argument;
    for (int turn = 0; turn < 2; turn++) {
        if (turn == rank->rank) {
            CHECK_EQUAL(rondo_comm_create(&rank->comm, &rank->id, turn, 3, HOST, &nonblocking),
                        RONDO_IN_PROGRESS);
            CHECK_EVENTUALLY(count_library_threads() == 2);
            sleep_milliseconds(100); /* the second of them signs the rank in */
        }
        rank_barrier(rank);
    }
    CHECK(rank->rank != victim || raise(SIGKILL));
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_IN_PROGRESS);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_PEER, victim ? "rank 1 (" : "rank 0 (");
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

struct address {
    struct sockaddr_un local;
    socklen_t length;
};

/* It looks only among this process's own descriptors, so it finds no one else's hub. */
static bool find_own_hub(struct address *address) {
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

static void strays_at_the_hub_change_nothing(void) {
    rondo_unique_id id;
    rondo_comm *comms[2];
    struct address hub;
    CHECK(!find_own_hub(&hub));
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_EQUAL(rondo_comm_create(&comms[0], &id, 0, 2, HOST, &nonblocking), RONDO_IN_PROGRESS);
    CHECK_EVENTUALLY(find_own_hub(&hub));

    int silent[100];
    for (size_t i = 0; i < LENGTH(silent); i++) {
        silent[i] = connect_to(&hub);
    }
    close(connect_to(&hub));
    static const size_t junk_sizes[] = {0, 1, 16, sizeof id, 10000};
    static const char junk[10000] = "GET / HTTP/1.0\r\n\r\n";
    for (size_t i = 0; i < LENGTH(junk_sizes); i++) {
        const int stray = connect_to(&hub);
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
    CHECK(!find_own_hub(&hub));
    CHECK_OK(rondo_comm_destroy(comms[0]));
    CHECK_OK(rondo_comm_destroy(comms[1]));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_missing_rank),
        CASE(a_duplicate_rank),
        CASE(unequal_sizes),
        CASE(different_algorithms),
        CASE(a_death_while_others_are_awaited),
        CASE(strays_at_the_hub_change_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
