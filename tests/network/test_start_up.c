/* Hosts find each other on awkward networks, and say what they tried when they cannot. */
#include "support/expect.h"
#include "support/namespaces.h"
#include "support/process.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum {
    HOST = RONDO_DEVICE_HOST,
    BULK_BYTES = 8 << 20
};

static rondo_unique_id *shared_id;

static rondo_status join_with_id_of_rank_0(struct rank *rank) {
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(shared_id));
    }
    rank_barrier(rank);
    return rondo_comm_create(&rank->comm, shared_id, rank->rank, rank->size, HOST, NULL);
}

static void run_on(const char *hosts, void (*body)(struct rank *rank), const void *argument) {
    shared_id =
        mmap(NULL, sizeof *shared_id, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(shared_id != MAP_FAILED);
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .body = body,
                          .argument = argument});
}

static void join_and_sum(struct rank *rank) {
    CHECK_OK(join_with_id_of_rank_0(rank));
    check_usable(rank->comm);
}

/* All have one host name, too. */
static void with_nothing_set(void) {
    hosts_make("01");
    run_on("0011", join_and_sum, NULL);
    run_on("00011", join_and_sum, NULL);
    run_on("0101", join_and_sum, NULL);
}

/* The second bridge has a name that gives nothing away, and comes first. */
static void with_one_address_on_both_hosts(void) {
    hosts_make("01");
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host,
                  "ip link add docker0 up type bridge; ip address add 172.17.0.1/16 dev "
                  "docker0; ip link add a0 up type veth peer name a1; ip link set a1 up; "
                  "ip address add 172.18.0.1/16 dev a0; ip address flush dev eth0 label eth0 "
                  "to 10.77.0.0/24; ip address add 10.77.0.%c/24 dev eth0",
                  *host + 1);
    }
    run_on("0011", join_and_sum, NULL);
    setenv("RONDO_PORTS", "5000-5001", 1); /* so the wrong address answers as well */
    run_on("0011", join_and_sum, NULL);
}

static void with_an_address_that_swallows_calls(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    hosts_run(SWITCH, "ip link set port0 nomaster");
    hosts_run('1', "ip neighbour replace 10.77.0.1 lladdr 02:00:00:00:00:01 dev eth0");
    run_on("01", join_and_sum, NULL);
}

static void with_ipv6_alone(void) {
    hosts_make("01");
    hosts_run('0', "ip -4 address flush dev eth0");
    hosts_run('1', "ip -4 address flush dev eth0");
    run_on("0011", join_and_sum, NULL);
    hosts_run('0', "ip -6 address flush dev eth0 scope global");
    hosts_run('1', "ip -6 address flush dev eth0 scope global");
    run_on("0011", join_and_sum, NULL);
}

static void rename_and_join(struct rank *rank) {
    const char *name = rank->rank == 0 ? "localhost" : "no-such-host.invalid";
    CHECK(unshare(CLONE_NEWUTS) == 0 && sethostname(name, strlen(name)) == 0);
    join_and_sum(rank);
}

static void with_host_names_that_lead_nowhere(void) {
    hosts_make("01");
    run_on("01", rename_and_join, NULL);
}

/* The argument says which of eth0 and eth1 must carry a good share, and the other next to nothing.
 */
static void measure_nics(struct rank *rank) {
    const bool *carries = rank->argument;
    CHECK_OK(join_with_id_of_rank_0(rank));
    const char *const nics[] = {"eth0", "eth1"};
    const uint64_t before[] = {hosts_bytes_sent(nics[0]), hosts_bytes_sent(nics[1])};
    int32_t *values = (int32_t *)rank->workspace.base;
    const size_t count = BULK_BYTES / sizeof *values;
    for (size_t i = 0; i < count; i++) {
        values[i] = (int32_t)i * (rank->rank + 1);
    }
    CHECK_OK(rondo_all_reduce(rank->comm, values, values, count, RONDO_INT32, RONDO_SUM, NULL));
    for (size_t i = 0; i < count; i++) {
        CHECK_EQUAL(values[i], 3 * (int32_t)i);
    }
    rank_barrier(rank);
    for (int nic = 0; nic < 2; nic++) {
        const uint64_t sent = hosts_bytes_sent(nics[nic]) - before[nic];
        CHECK_THAT(carries[nic] ? sent > BULK_BYTES / 3 : sent < BULK_BYTES / 100,
                   "%s carried %llu bytes", nics[nic], (unsigned long long)sent);
    }
}

static void two_nics_share_a_large_transfer(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    run_on("01", measure_nics, (const bool[]){true, true});
}

static void the_interface_can_be_named(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    setenv("NCCL_SOCKET_IFNAME", "=eth1,switch0", 1);
    run_on("01", measure_nics, (const bool[]){false, true});
    setenv("NCCL_SOCKET_IFNAME", "^eth1", 1);
    run_on("01", measure_nics, (const bool[]){true, false});
}

/* Gives the number of connections in the table, after checking every listener's port. */
static int check_sockets(const char *table) {
    enum {
        ESTABLISHED = 1,
        LISTENING = 10
    };
    FILE *file = fopen(table, "r");
    CHECK(file);
    int connections = 0;
    char line[512];
    for (int row = 0; fgets(line, sizeof line, file); row++) {
        if (row > 0) {
            char *next = strchr(strchr(line, ':') + 1, ':') + 1;
            const long port = strtol(next, &next, 16);
            strtol(strchr(next, ':') + 1, &next, 16);
            const long state = strtol(next, NULL, 16);
            CHECK_THAT(state != LISTENING || (port >= 6000 && port <= 6001), "%s", line);
            connections += state == ESTABLISHED;
        }
    }
    fclose(file);
    return connections;
}

static void look_at_sockets(struct rank *rank) {
    const bool *is_v6 = rank->argument;
    join_and_sum(rank);
    CHECK_EQUAL(check_sockets("/proc/self/net/tcp") > 0, !*is_v6);
    CHECK_EQUAL(check_sockets("/proc/self/net/tcp6") > 0, *is_v6);
    rank_barrier(rank);
}

static void the_family_and_ports_can_be_fixed(void) {
    hosts_make("01");
    setenv("RONDO_PORTS", "6000-6001", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    run_on("0011", look_at_sockets, &(bool){true});
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    run_on("0011", look_at_sockets, &(bool){false});
}

static void fail_to_join(struct rank *rank) {
    const char *const *parts = rank->argument;
    CHECK(join_with_id_of_rank_0(rank) != RONDO_OK);
    for (; rank->rank == rank->size - 1 && *parts; parts++) {
        CHECK_CONTAINS(rondo_last_error(), *parts);
    }
    rank_barrier(rank);
}

static void too_few_ports(void) {
    hosts_make("01");
    setenv("RONDO_PORTS", "6000", 1);
    run_on("011", fail_to_join, (const char *[]){"cannot listen on TCP port 6000", NULL});
}

static void a_failure_lists_what_was_tried(void) {
    hosts_make("01");
    hosts_run('1', "ip route add prohibit 10.77.0.1; ip -6 address flush dev eth0");
    setenv("RONDO_INIT_TIMEOUT", "1.5", 1);
    setenv("RONDO_PORTS", "6000-6009", 1);
    run_on("011", fail_to_join,
           (const char *[]){"waiting for rank 0", "10.77.0.1:6000 (Permission denied)",
                            "[fd77::1]:6000 (", NULL});
}

/* The first one's lines are made only once the second exists. */
static void hold_two_at_one_root(struct rank *rank) {
    rondo_comm *comms[2];
    setenv("RANK", rank->rank == 0 ? "0" : "1", 1);
    for (int i = 0; i < 2; i++) {
        CHECK_OK(rondo_comm_create_from_environment(&comms[i], HOST, NULL));
    }
    rank_barrier(rank);
    for (int32_t i = 0; i < 2; i++) {
        const int32_t which = rank->rank == 0 ? i : 1 - i;
        int32_t value = rank->rank == 0 ? which : -1;
        CHECK_OK(rank->rank == 0 ? rondo_send(comms[which], &value, 1, RONDO_INT32, 1, NULL)
                                 : rondo_recv(comms[which], &value, 1, RONDO_INT32, 0, NULL));
        CHECK_EQUAL(value, which);
    }
    for (int i = 0; i < 2; i++) {
        check_usable(comms[i]);
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void communicators_with_one_id_stay_apart(void) {
    hosts_make("01");
    setenv("WORLD_SIZE", "2", 1);
    setenv("RONDO_ROOT", "10.77.0.1:7000", 1);
    setenv("RONDO_SECRET", "open sesame", 1);
    setenv("RONDO_TIMEOUT", "20", 1);
    run_on("01", hold_two_at_one_root, NULL);
}

/* Rank 0 comes last, so another rank is the local root that speaks to its root. */
static void fail_beside_the_root(struct rank *rank) {
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(shared_id));
        setenv("NCCL_NET", "no-such-network", 1);
    }
    rank_barrier(rank);
    sleep_milliseconds(rank->rank == 0 ? 300 : 0);
    CHECK(rondo_comm_create(&rank->comm, shared_id, rank->rank, rank->size, HOST, NULL) !=
          RONDO_OK);
    CHECK_CONTAINS(rondo_last_error(), "no-such-network");
    rank_barrier(rank);
}

static void the_makers_failure_reaches_other_hosts(void) {
    hosts_make("01");
    setenv("RONDO_INIT_TIMEOUT", "20", 1);
    run_on("001", fail_beside_the_root, NULL);
    run_on("01", fail_beside_the_root, NULL);
}

static void join_with_own_secret(struct rank *rank) {
    setenv("RONDO_SECRET", rank->rank == 0 ? "one" : "another", 1);
    rondo_unique_id id;
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_FAILS(rondo_comm_create(&rank->comm, &id, rank->rank, 2, HOST, NULL), RONDO_ERROR_TIMEOUT,
                rank->rank == 0 ? "waiting for rank 1" : "or another secret");
    rank_barrier(rank);
}

static void a_wrong_secret_is_not_let_in(void) {
    hosts_make("01");
    setenv("NCCL_COMM_ID", "10.77.0.1:7000", 1);
    setenv("RONDO_INIT_TIMEOUT", "3", 1);
    run_on("01", join_with_own_secret, NULL);
}

static void make_and_split(struct rank *rank) {
    CHECK_OK(join_with_id_of_rank_0(rank));
    rondo_comm *child;
    CHECK_OK(rondo_comm_split(rank->comm, 0, -rank->rank, &child, NULL));
    check_usable(child);
    CHECK_OK(rondo_comm_destroy(child));
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    rank_barrier(rank);
}

/* Blocks in glibc's cache for this thread count as used, and timing decides which those are. */
static void fill_malloc_cache(void) {
    enum {
        LARGEST_CACHED = 1032,
        SIZE_STEP = 16,
        BLOCKS = 32 /* it keeps 7, but some requests get a larger block */
    };
    for (size_t bytes = SIZE_STEP / 2; bytes <= LARGEST_CACHED; bytes += SIZE_STEP) {
        void *volatile blocks[BLOCKS];
        for (int i = 0; i < BLOCKS; i++) {
            blocks[i] = malloc(bytes);
        }
        for (int i = 0; i < BLOCKS; i++) {
            free(blocks[i]);
        }
    }
}

static void make_many(struct rank *rank) {
    const int descriptors = count_descriptors();
    size_t heap = 0;
    for (int turn = 0; turn < (UNDER_SANITIZER ? 24 : 120); turn++) {
        make_and_split(rank);
        if (turn == 19) { /* the C library's caches have filled */
            check_nothing_is_held(descriptors);
            fill_malloc_cache();
            heap = heap_bytes();
        }
    }
    check_nothing_is_held(descriptors);
    fill_malloc_cache();
    /* The smallest block, lost by each communicator, would make 6,400 bytes. */
    CHECK_THAT(heap_bytes() < heap + 6000, "the heap grew by %zu bytes", heap_bytes() - heap);
}

static void communicators_leak_nothing(void) {
    hosts_make("01");
    run_on("001", make_many, NULL);
    run_on("00", make_many, NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(with_nothing_set),
        CASE(with_one_address_on_both_hosts),
        CASE(with_an_address_that_swallows_calls),
        CASE(with_ipv6_alone),
        CASE(with_host_names_that_lead_nowhere),
        CASE(two_nics_share_a_large_transfer),
        CASE(the_interface_can_be_named),
        CASE(the_family_and_ports_can_be_fixed),
        CASE(too_few_ports),
        CASE_ON_CLOCK(a_failure_lists_what_was_tried),
        CASE_ON_CLOCK(communicators_with_one_id_stay_apart),
        CASE_ON_CLOCK(the_makers_failure_reaches_other_hosts),
        CASE_ON_CLOCK(a_wrong_secret_is_not_let_in),
        CASE(communicators_leak_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
