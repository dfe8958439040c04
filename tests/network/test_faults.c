/* What only a network can do to a job: cuts, strays, and news that must travel. */
#include "support/expect.h"
#include "support/namespaces.h"
#include "support/process.h"

#include <arpa/inet.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    BULK_BYTES = 16 << 20,
    PORT = 6000
};

static void run_on(const char *hosts, void (*body)(struct rank *rank), uint64_t dying_ranks) {
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .dying_ranks = dying_ranks,
                          .body = body});
}

static rondo_status sum_bulk(const struct rank *rank) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(rank->comm, data, data, BULK_BYTES, RONDO_INT8, RONDO_SUM, NULL);
}

static void check_cut(rondo_status status) {
    CHECK_FAILS(status, RONDO_ERROR_PEER, "the link from rank ");
    CHECK_CONTAINS(rondo_last_error(), "10.77.0.1:");
    CHECK_CONTAINS(rondo_last_error(), "10.77.0.2:");
    CHECK_CONTAINS(rondo_last_error(), "is cut");
}

static void *cut_when_data_flows(void *unused) {
    CHECK_EVENTUALLY(hosts_bytes_sent("eth0") > BULK_BYTES / 16);
    hosts_run(SWITCH, "ip link set port1 nomaster");
    return unused;
}

static void be_cut_in_mid_transfer(struct rank *rank) {
    const bool cuts = rank->rank == 0;
    pthread_t cutter;
    CHECK(!cuts || pthread_create(&cutter, NULL, cut_when_data_flows, NULL) == 0);
    rondo_status status = RONDO_OK;
    while (status == RONDO_OK) {
        status = sum_bulk(rank);
    }
    check_cut(status);
    CHECK(!cuts || pthread_join(cutter, NULL) == 0);

    /* Each side can carry on alone. */
    int lost[4];
    int count = 0;
    CHECK_EVENTUALLY(rondo_comm_lost_ranks(rank->comm, lost, &count) == RONDO_OK && count == 2);
    CHECK_EQUAL(lost[0], rank->rank < 2 ? 2 : 0);
    rondo_comm *side;
    CHECK_OK(rondo_comm_shrink(rank->comm, lost, count, 0, &side, NULL));
    check_usable(side);
    CHECK_OK(rondo_comm_destroy(side));
}

static void a_partition_in_mid_transfer_names_the_link(void) {
    hosts_make("01");
    hosts_run('0', "tc qdisc add dev eth0 root tbf rate 200mbit burst 64k latency 20ms");
    setenv("RONDO_NET_TIMEOUT", "1.5", 1);
    run_on("0011", be_cut_in_mid_transfer, 0);
}

/* No data is under way, and no line has been made, so only heartbeats can tell. */
static void be_cut_while_waiting(struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == 0) {
        hosts_run(SWITCH, "ip link set port1 nomaster");
        check_cut(rondo_recv(rank->comm, rank->workspace.base, 1, RONDO_INT8, 1, NULL));
    }
    rank_barrier(rank);
}

static void heartbeats_find_a_silent_cut(void) {
    hosts_make("01");
    setenv("RONDO_NET_TIMEOUT", "1.5", 1);
    run_on("01", be_cut_while_waiting, 0);
}

static void *continue_later(void *pid) {
    sleep_milliseconds(4000);
    kill(*(const int *)pid, SIGCONT);
    return NULL;
}

/* The stopped rank's window fills, and stays full for longer than the limit. */
static void send_to_a_stopped_rank(struct rank *rank) {
    int pid = share_pid(rank, 1);
    char *data = rank->workspace.base;
    if (rank->rank == 1) {
        CHECK_OK(rondo_recv(rank->comm, data, 1, RONDO_INT8, 0, NULL));
        raise(SIGSTOP);
        CHECK_OK(rondo_recv(rank->comm, data, BULK_BYTES, RONDO_INT8, 0, NULL));
        CHECK_EQUAL(data[BULK_BYTES - 1], 7);
        return;
    }
    memset(data, 7, BULK_BYTES);
    CHECK_OK(rondo_send(rank->comm, data, 1, RONDO_INT8, 1, NULL));
    CHECK_EVENTUALLY(state_of(pid) == 'T');
    pthread_t waker;
    CHECK(pthread_create(&waker, NULL, continue_later, &pid) == 0);
    CHECK_OK(rondo_send(rank->comm, data, BULK_BYTES, RONDO_INT8, 1, NULL));
    pthread_join(waker, NULL);
}

static void a_stopped_rank_is_not_a_cut(void) {
    hosts_make("01");
    setenv("RONDO_NET_TIMEOUT", "1.5", 1);
    run_on("01", send_to_a_stopped_rank, 0);
}

/* The link is so slow that the sender has exited long before its bytes are through. */
static void send_and_exit(struct rank *rank) {
    enum {
        BYTES = 60000
    };
    char *data = rank->workspace.base;
    if (rank->rank == 0) {
        memset(data, 7, BYTES);
        CHECK_OK(rondo_send(rank->comm, data, BYTES, RONDO_INT8, 1, NULL));
        raise(SIGKILL);
    }
    CHECK_OK(rondo_recv(rank->comm, data, BYTES, RONDO_INT8, 0, NULL));
    CHECK_EQUAL(data[BYTES - 1], 7);
    CHECK_FAILS(rondo_recv(rank->comm, data, 1, RONDO_INT8, 0, NULL), RONDO_ERROR_PEER, "died");
}

static void what_was_sent_outlives_its_sender(void) {
    hosts_make("01");
    hosts_run('0', "tc qdisc add dev eth0 root tbf rate 500kbit burst 4k limit 1m");
    run_on("01", send_and_exit, 1);
}

/* Each waits for the other for over a second at a time, but bytes are always on their way. */
static void exchange_slowly(struct rank *rank) {
    enum {
        BYTES = 100000
    };
    char *data = rank->workspace.base;
    for (int sender = 0; sender < 2; sender++) {
        CHECK_OK(rank->rank == sender
                     ? rondo_send(rank->comm, data, BYTES, RONDO_INT8, !sender, NULL)
                     : rondo_recv(rank->comm, data, BYTES, RONDO_INT8, sender, NULL));
    }
}

static void a_slow_link_is_no_deadlock(void) {
    hosts_make("01");
    hosts_run('0', "tc qdisc add dev eth0 root tbf rate 400kbit burst 4k limit 1m");
    run_on("01", exchange_slowly, 0);
}

static int connect_as_stray(void) {
    const int stray = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(PORT)};
    CHECK(inet_pton(AF_INET, "10.77.0.1", &address.sin_addr) == 1);
    CHECK(connect(stray, (struct sockaddr *)&address, sizeof address) == 0);
    return stray;
}

/* Silent ones stay for the rest of the job, more than a listener keeps. */
static void pester(void) {
    for (int i = 0; i < 200; i++) {
        connect_as_stray();
    }
    unsigned char junk[4096];
    for (unsigned i = 0; i < 200; i++) {
        for (size_t at = 0; at < sizeof junk; at++) {
            junk[at] = (unsigned char)(at * 131 + i * 17);
        }
        if (i % 2) {
            memcpy(junk, "Rondocp1", sizeof "Rondocp1"); /* the opening of a true hello */
        }
        const int stray = connect_as_stray();
        send(stray, junk, i * i % sizeof junk, MSG_NOSIGNAL);
        close(stray);
    }
}

/* Another job's id leads to this job's port. Then this job's own, with one bit of its secret wrong.
 */
static void call_with_wrong_ids(const rondo_unique_id *id) {
    enum {
        NAME_AT = 80,
        SECRET_AT = 96
    };
    setenv("RONDO_INIT_TIMEOUT", "0.5", 1);
    for (int place = NAME_AT; place <= SECRET_AT; place += SECRET_AT - NAME_AT) {
        rondo_unique_id wrong = *id;
        wrong.bytes[place] ^= 1;
        rondo_comm *comm;
        CHECK_FAILS(rondo_comm_create(&comm, &wrong, 1, 2, RONDO_DEVICE_HOST, NULL),
                    RONDO_ERROR_TIMEOUT, "waiting for rank 0");
    }
    unsetenv("RONDO_INIT_TIMEOUT");
}

static void work_among_strays(struct rank *rank) {
    rondo_unique_id id = {0};
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(&id));
    }
    CHECK_OK(rondo_broadcast(rank->comm, &id, &id, sizeof id, RONDO_UINT8, 0, NULL));
    if (rank->rank == 1) {
        pester();
        call_with_wrong_ids(&id);
    }
    rondo_comm *second;
    CHECK_OK(rondo_comm_create(&second, &id, rank->rank, 2, RONDO_DEVICE_HOST, NULL));
    check_usable(second);
    check_usable(rank->comm);
    CHECK_OK(rondo_comm_destroy(second));
}

static void strays_change_nothing(void) {
    hosts_make("01");
    setenv("RONDO_PORTS", "6000", 1);
    run_on("01", work_among_strays, 0);
}

/* Ranks 1, 2 and 4 are all of rank 0's own neighbours, and 7, 6 and 4 are all who call it. */
static void outlive_all_neighbours(struct rank *rank) {
    const int pid = share_pid(rank, 3);
    rank_barrier(rank);
    if (rank->rank != 0 && rank->rank != 3) {
        return;
    }
    int lost[8];
    int count = 0;
    CHECK_EVENTUALLY(rondo_comm_lost_ranks(rank->comm, lost, &count) == RONDO_OK && count == 6);
    char byte = 0;
    if (rank->rank == 3) {
        CHECK_OK(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, 0, NULL));
        raise(SIGKILL);
    }
    CHECK_OK(rondo_send(rank->comm, &byte, 1, RONDO_INT8, 3, NULL));
    CHECK_FAILS(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, 3, NULL), RONDO_ERROR_PEER,
                name_of_rank(3, pid));
}

static void the_overlay_mends_itself(void) {
    run_job(&(struct job){
        .size = 8, .hosts = "01234567", .dying_ranks = 1 << 3, .body = outlive_all_neighbours});
}

/* Only rank 0 waits. It is the first on its host, and the late rank is the second on its own. */
static void wait_for_another_place(struct rank *rank) {
    const int pid = share_pid(rank, 3);
    if (rank->rank == 0) {
        CHECK_FAILS(rondo_recv(rank->comm, rank->workspace.base, 1, RONDO_INT8, 3, NULL),
                    RONDO_ERROR_TIMEOUT, name_of_rank(3, pid));
        CHECK_CONTAINS(rondo_last_error(), "alive but has not called");
    }
    rank_barrier(rank);
}

static void a_query_reaches_every_rank(void) {
    setenv("RONDO_TIMEOUT", "1.5", 1);
    run_job(&(struct job){.size = 4, .hosts = "0011", .body = wait_for_another_place});
}

static void *die_once_called(void *unused) {
    hosts_run('1', "until ss -Htn state syn-sent dport = :%d | grep -q .; do sleep 0.01; done",
              PORT);
    raise(SIGKILL);
    return unused;
}

/* The ranks have each other's address_lists but no control connection, so only the root's end can
 * tell of the death. */
static void lose_the_root_before_any_control(struct rank *rank) {
    pthread_t killer;
    CHECK(rank->rank != 0 || pthread_create(&killer, NULL, die_once_called, NULL) == 0);
    setenv("RANK", rank->rank == 0 ? "0" : "1", 1);
    CHECK_FAILS(rondo_comm_create_from_environment(&rank->comm, RONDO_DEVICE_HOST, NULL),
                RONDO_ERROR_PEER, "rank 0 (");
    CHECK_CONTAINS(rondo_last_error(), "died");
}

static void a_death_before_any_control_is_known_at_once(void) {
    hosts_make("01");
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host, "ip rule add ipproto tcp sport %d dport 10000-65534 blackhole", PORT);
    }
    setenv("WORLD_SIZE", "2", 1);
    setenv("RONDO_ROOT", "10.77.0.1:7000", 1);
    setenv("RONDO_SECRET", "open sesame", 1);
    setenv("RONDO_PORTS", "6000", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .enter_host = hosts_enter,
                          .without_comm = true,
                          .dying_ranks = 1,
                          .body = lose_the_root_before_any_control});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_partition_in_mid_transfer_names_the_link),
        CASE(heartbeats_find_a_silent_cut),
        CASE(a_stopped_rank_is_not_a_cut),
        CASE(what_was_sent_outlives_its_sender),
        CASE(a_slow_link_is_no_deadlock),
        CASE(strays_change_nothing),
        CASE(the_overlay_mends_itself),
        CASE_ON_CLOCK(a_query_reaches_every_rank),
        CASE(a_death_before_any_control_is_known_at_once),
    };
    return RUN_CASES(cases, argc, argv);
}
