/*
 * One rank has few file descriptors left. Each case gives it one more at a time, until it has
 * enough, so that every place that needs one fails in turn.
 */
#include "support/plugins.h"
#include "support/ranks.h"

#include <fcntl.h>
#include <netinet/in.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    RANKS = 3,
    LIMIT = 256,
    MOST_NEEDED = 64,
    LENT_COUNT = 1 << 18
};

/* Shared by the processes of one job. */
static struct trial {
    rondo_status (*attempt)(struct rank *rank);
    const char *hosts;
    int victim;
    int free_count; /* at first; -1 for a limit of 0, which also voids the library's reserve */
    rondo_unique_id id;
    int port;
    atomic_int failure_count;
} * trial;

static int taken[LIMIT];
static int taken_count;

static void set_limit(rlim_t count) {
    struct rlimit limit;
    CHECK(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = count;
    CHECK(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static void give_back(int count) {
    for (; count > 0 && taken_count > 0; count--) {
        close(taken[--taken_count]);
    }
}

static void use_up_descriptors(const struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == trial->victim) {
        set_limit(trial->free_count < 0 ? 0 : LIMIT);
        for (int file; (file = fcntl(STDERR_FILENO, F_DUPFD_CLOEXEC, 0)) >= 0;) {
            taken[taken_count++] = file;
        }
        give_back(trial->free_count);
    }
    rank_barrier(rank);
}

static rondo_status join(const struct rank *rank, const rondo_unique_id *id, rondo_comm **comm) {
    return rondo_comm_create(comm, id, rank->rank, RANKS, rank->device, NULL);
}

static void await_error_if_none_are_left(const struct rank *rank) {
    while (rank->rank == trial->victim && trial->free_count < 1 &&
           rondo_comm_error(rank->comm) == RONDO_OK) {
        sleep_milliseconds(10);
    }
}

/* Every rank needs every other. A call may get through on the reserve just before the error. */
static rondo_status exchange(const struct rank *rank) {
    rondo_comm *comm = rank->comm;
    const int sent[RANKS] = {rank->rank, rank->rank, rank->rank};
    int received[RANKS];
    const rondo_status status = rondo_all_to_all(comm, sent, received, 1, RONDO_INT32, NULL);
    for (int peer = 0; status == RONDO_OK && peer < RANKS; peer++) {
        CHECK_EQUAL(received[peer], peer);
    }
    await_error_if_none_are_left(rank);
    return status == RONDO_OK ? rondo_barrier(comm, NULL) : status;
}

static rondo_comm *second;

static rondo_status create_first(struct rank *rank) {
    use_up_descriptors(rank);
    return join(rank, &rank->id, &rank->comm);
}

/* Rank 0 is then the root too. */
static rondo_status create_second(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&trial->id));
    }
    use_up_descriptors(rank);
    return join(rank, &trial->id, &second);
}

static rondo_status split(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    use_up_descriptors(rank);
    return rondo_comm_split(rank->comm, 0, 0, &second, NULL);
}

static rondo_status shrink(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    use_up_descriptors(rank);
    const int last = RANKS - 1;
    return rank->rank == last ? RONDO_OK
                              : rondo_comm_shrink(rank->comm, &last, 1, 0, &second, NULL);
}

static rondo_status use_a_key(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    use_up_descriptors(rank);
    rondo_keyed *keyed;
    rondo_request *request = NULL;
    int value = 1;
    rondo_status status = rondo_comm_keyed(rank->comm, &keyed);
    if (status == RONDO_OK) {
        status = rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT("sum"), &value, &value, 1,
                                        RONDO_INT32, RONDO_SUM, NULL, &request);
    }
    if (status == RONDO_OK) {
        status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
        rondo_request_free(request);
    }
    CHECK(status != RONDO_OK || value == RANKS);
    return status;
}

static rondo_status exchange_first(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    use_up_descriptors(rank);
    return exchange(rank);
}

/* So that the victim only takes calls. */
static rondo_status exchange_late(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    use_up_descriptors(rank);
    await_error_if_none_are_left(rank);
    return exchange(rank);
}

static rondo_status read_in_place(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    int *data;
    CHECK_OK(rondo_mem_alloc((void **)&data, sizeof(int[LENT_COUNT]), rank->device));
    data[0] = 1;
    use_up_descriptors(rank);
    const rondo_status status =
        rondo_all_reduce(rank->comm, data, data, LENT_COUNT, RONDO_INT32, RONDO_SUM, NULL);
    CHECK(status != RONDO_OK || data[0] == RANKS);
    rank_barrier(rank);
    CHECK_OK(rondo_mem_free(data));
    return status;
}

/* Nobody leaves before all have an answer, so no error can come of the victim's exit. */
static void attempt(struct rank *rank) {
    const rondo_status status = trial->attempt(rank);
    if (status != RONDO_OK) {
        char cause[64];
        snprintf(cause, sizeof cause, "rank %d has run out of file descriptors", trial->victim);
        CHECK_CONTAINS(rondo_last_error(), cause);
        CHECK_THAT(status == RONDO_ERROR_PEER || status == RONDO_ERROR_SYSTEM, "%d", status);
        atomic_fetch_add(&trial->failure_count, 1);
    }
    rank_barrier(rank);
    set_limit(LIMIT);
    give_back(LIMIT);
    CHECK_OK(rondo_comm_destroy(second));
}

static bool fails(const struct trial *pattern) {
    trial = mmap(NULL, sizeof *trial, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(trial != MAP_FAILED);
    memcpy(trial, pattern, sizeof *trial);
    fprintf(stderr, "rank %d has %d descriptors left\n", trial->victim, trial->free_count);
    run_job(&(struct job){.size = RANKS,
                          .hosts = trial->hosts,
                          .workspace_bytes = 1,
                          .without_comm = true,
                          .body = attempt});
    const bool has_failed = atomic_load(&trial->failure_count) > 0;
    munmap(trial, sizeof *trial);
    return has_failed;
}

static void sweep(rondo_status (*what)(struct rank *), const char *hosts, int victim, int fewest) {
    /* Every wait must end for a better reason. */
    setenv("RONDO_INIT_TIMEOUT", "0", 1);
    setenv("RONDO_NET_TIMEOUT", "0", 1);
    struct trial pattern = {
        .attempt = what, .hosts = hosts, .victim = victim, .free_count = fewest};
    CHECK(fails(&pattern));
    /* With nearly enough, it depends on the order of events. */
    for (int successes = 0; successes < 2; successes += !fails(&pattern)) {
        pattern.free_count++;
        CHECK(pattern.free_count < MOST_NEEDED);
    }
}

/* Before its first communicator a process has no reserve, and needs a few to tell the others. */
static void in_the_first_communicator(void) {
    sweep(create_first, "000", 1, 1);
    sweep(create_first, "012", 1, 4);
}

static void in_a_later_communicator(void) {
    sweep(create_second, "000", 1, 0);
    sweep(create_second, "011", 1, 0);
}

static void in_the_root(void) {
    sweep(create_second, "012", 0, 0);
}

static void in_a_split(void) {
    sweep(split, "000", 1, -1);
    sweep(split, "012", 1, -1);
}

static void in_the_root_of_a_split(void) {
    sweep(split, "012", 0, -1);
}

static void in_a_shrink(void) {
    sweep(shrink, "000", 1, 0);
    sweep(shrink, "012", 1, 0);
    sweep(shrink, "012", 0, 0);
}

static void in_the_first_use_of_a_key(void) {
    sweep(use_a_key, "000", 1, -1);
    sweep(use_a_key, "012", 1, -1);
}

static void in_making_a_connection(void) {
    sweep(exchange_first, "012", 0, -1);
}

static void in_taking_a_connection(void) {
    sweep(exchange_late, "012", 2, -1);
}

static void in_a_plugin(void) {
    use_strict_plugin(6);
    sweep(exchange_first, "011", 1, 0);
}

static void in_receiving_a_peers_memory(void) {
    sweep(read_in_place, "000", 1, 0);
}

static void call_as_a_stranger(int port) {
    const struct sockaddr_in address = {.sin_family = AF_INET,
                                        .sin_port = htons((uint16_t)port),
                                        .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    const int caller = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(caller, (const struct sockaddr *)&address, sizeof address) == 0);
    char challenge;
    CHECK_EQUAL(recv(caller, &challenge, 1, 0), 1);
    close(caller);
}

static int find_listening_port(void) {
    for (int file = 0; file < LIMIT; file++) {
        struct sockaddr_in address = {0};
        socklen_t length = sizeof address;
        int listens = 0;
        getsockopt(file, SOL_SOCKET, SO_ACCEPTCONN, &listens, &(socklen_t){sizeof listens});
        if (listens && getsockname(file, (struct sockaddr *)&address, &length) == 0 &&
            address.sin_family != AF_UNIX) {
            return ntohs(address.sin_port);
        }
    }
    test_fail(__FILE__, __LINE__, "nothing listens");
}

static rondo_status be_called_by_a_stranger(struct rank *rank) {
    CHECK_OK(join(rank, &rank->id, &rank->comm));
    CHECK_OK(rondo_barrier(rank->comm, NULL));
    if (rank->rank == trial->victim) {
        trial->port = find_listening_port();
    }
    use_up_descriptors(rank);
    if (rank->rank == 0) {
        call_as_a_stranger(trial->port);
        sleep_milliseconds(200);
    }
    return rondo_barrier(rank->comm, NULL);
}

static void a_strangers_call_fails_nothing(void) {
    CHECK(!fails(&(struct trial){.attempt = be_called_by_a_stranger, .hosts = "012", .victim = 1}));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(in_the_first_communicator),
        CASE(in_a_later_communicator),
        CASE(in_the_root),
        CASE(in_a_split),
        CASE(in_the_root_of_a_split),
        CASE(in_a_shrink),
        CASE(in_the_first_use_of_a_key),
        CASE(in_making_a_connection),
        CASE(in_taking_a_connection),
        CASE(in_a_plugin),
        CASE(in_receiving_a_peers_memory),
        CASE_ON_CLOCK(a_strangers_call_fails_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
