/* Links that stall, lose large packets or are reset: what is survived, and who gets the blame. */
#include "support/expect.h"
#include "support/namespaces.h"
#include "support/plugins.h"
#include "support/process.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    BYTES = 8000, /* several packets, which any socket takes at once */
    BULK_BYTES = 4 << 20,
    LONGER_THAN_A_VERDICT_MS = 1300,
    LONGER_THAN_NEWS_MS = 2500
};

#define DROP_LARGE "meta length gt 1000 drop"

static void make_hosts(const char *names, const char *net_timeout) {
    hosts_make(names);
    if (access("/usr/sbin/nft", X_OK) != 0) {
        test_skip("it needs nftables");
    }
    setenv("RONDO_NET_TIMEOUT", net_timeout, 1);
}

static void make_two_hosts(const char *net_timeout) {
    make_hosts("01", net_timeout);
}

static void run_on(const char *hosts, void (*body)(struct rank *rank), const void *argument,
                   uint64_t dying_ranks) {
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .enter_host = hosts_enter,
                          .argument = argument,
                          .dying_ranks = dying_ranks,
                          .body = body});
}

/* The hook is "input" or "output". */
static void filter(char host, const char *hook, const char *rule) {
    hosts_run(host,
              "nft 'add table inet t; add chain inet t c { type filter hook %s priority 0; }; "
              "add rule inet t c %s'",
              hook, rule);
}

static void heal(char host) {
    hosts_run(host, "nft flush ruleset");
}

/* Rank 0 sets the filter while no call is under way. */
static void filter_between_calls(const struct rank *rank, char host, const char *hook,
                                 const char *rule) {
    rank_barrier(rank);
    if (rank->rank == 0) {
        filter(host, hook, rule);
    }
    rank_barrier(rank);
}

struct outage {
    char host;
    int milliseconds;
    const char *remedy;
    pthread_t thread;
};

static void *end_outage(void *argument) {
    const struct outage *outage = argument;
    sleep_milliseconds(outage->milliseconds);
    hosts_run(outage->host, "%s", outage->remedy ? outage->remedy : "nft flush ruleset");
    return NULL;
}

static void end_later(struct outage *outage) {
    CHECK(pthread_create(&outage->thread, NULL, end_outage, outage) == 0);
}

static rondo_status sum(const struct rank *rank, size_t bytes) {
    char *data = rank->workspace.base;
    memset(data, 1, bytes);
    const rondo_status status =
        rondo_all_reduce(rank->comm, data, data, bytes, RONDO_INT8, RONDO_SUM, NULL);
    CHECK(status != RONDO_OK || (data[0] == rank->size && data[bytes - 1] == rank->size));
    return status;
}

static rondo_status send_to(const struct rank *rank, int peer) {
    memset(rank->workspace.base, 'a' + rank->rank, BYTES);
    return rondo_send(rank->comm, rank->workspace.base, BYTES, RONDO_INT8, peer, NULL);
}

static rondo_status receive_from(const struct rank *rank, int peer) {
    char *data = rank->workspace.base;
    memset(data, 0, BYTES);
    const rondo_status status = rondo_recv(rank->comm, data, BYTES, RONDO_INT8, peer, NULL);
    CHECK(status != RONDO_OK || (data[0] == 'a' + peer && data[BYTES - 1] == 'a' + peer));
    return status;
}

static int count_lost(const struct rank *rank) {
    int lost[8];
    int count = 0;
    CHECK_OK(rondo_comm_lost_ranks(rank->comm, lost, &count));
    return count;
}

static void check_link_is_blamed(rondo_status status, const char *how) {
    CHECK_FAILS(status, RONDO_ERROR_PEER, "the link from rank ");
    const char *text = rondo_last_error();
    CHECK_CONTAINS(text, how);
    CHECK_THAT(!strstr(text, "died") && !strstr(text, "left"), "%s", text);
}

/* ---- What is survived ---- */

/* Rank 0's send is finished, so each rank waits for the other while its bytes are held up. */
static void ping_through_an_outage(struct rank *rank) {
    for (int round = 0; round < 2; round++) {
        struct outage outage = {.host = '0', .milliseconds = LONGER_THAN_A_VERDICT_MS};
        if (round == 1) {
            filter_between_calls(rank, '0', "output", DROP_LARGE);
        }
        if (rank->rank == 1) {
            CHECK_OK(receive_from(rank, 0));
            CHECK_OK(send_to(rank, 0));
            continue;
        }
        if (round == 1) {
            end_later(&outage);
        }
        CHECK_OK(send_to(rank, 1));
        CHECK_OK(receive_from(rank, 1));
        CHECK(round == 0 || pthread_join(outage.thread, NULL) == 0);
    }
}

static void packets_dropped_before_they_leave_are_no_deadlock(void) {
    make_two_hosts("15");
    run_on("01", ping_through_an_outage, NULL, 0);
}

/* The plugin's connections are on loopback, so both ranks are in one namespace. */
static void enter_first_host(char name) {
    hosts_enter('0');
    setenv("NCCL_HOSTID", (char[]){name, '\0'}, 1);
}

static void run_over_plugin(void (*body)(struct rank *rank), const void *argument) {
    use_strict_plugin(6);
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .enter_host = enter_first_host,
                          .argument = argument,
                          .body = body});
}

static void a_stalled_plugin_is_no_deadlock(void) {
    make_two_hosts("15");
    run_over_plugin(ping_through_an_outage, NULL);
}

static void connect_during_an_outage(struct rank *rank) {
    if (rank->rank == 1) {
        rank_barrier(rank);
        CHECK_OK(receive_from(rank, 0));
        return;
    }
    rank_barrier(rank);
    struct outage outage = {'0', LONGER_THAN_NEWS_MS, .remedy = rank->argument};
    hosts_run('0', "ip route add unreachable 10.77.0.2/32");
    end_later(&outage);
    CHECK_OK(send_to(rank, 1));
    CHECK(pthread_join(outage.thread, NULL) == 0);
}

static void a_first_connection_outlasts_an_outage(void) {
    make_two_hosts("15");
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    run_on("01", connect_during_an_outage, "ip route delete unreachable 10.77.0.2/32", 0);
}

/* Rank 0's wait keeps the control connections busy, and there are no others yet. */
static void have_every_connection_reset(struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_OK(receive_from(rank, 1));
    } else {
        filter('1', "input", "meta l4proto tcp reject with tcp reset");
        hosts_run('0', "while ss -Htn state established | grep -q .; do sleep 0.05; done");
        heal('1');
        CHECK_OK(send_to(rank, 0));
    }
    check_usable(rank->comm);
    CHECK_EQUAL(count_lost(rank), 0);
    rank_barrier(rank);
    if (rank->rank == 1) {
        /* Two for data, and at least two that have been made again. */
        hosts_run('0', "until [ $(ss -Htn state established | wc -l) -ge 4 ]; do sleep 0.05; done");
        raise(SIGKILL);
    }
    CHECK_FAILS(receive_from(rank, 1), RONDO_ERROR_PEER, "died");
}

static void control_connections_that_are_reset_are_made_again(void) {
    make_two_hosts("15");
    run_on("01", have_every_connection_reset, NULL, 1 << 1);
}

/* Each new one is reset by its first news. Rank 0 waits all the while. */
static void have_resets_go_on(struct rank *rank) {
    for (int call = 0; call < 20; call++) {
        CHECK_OK(rondo_barrier(rank->comm, NULL));
    }
    filter_between_calls(rank, '1', "input",
                         "meta l4proto tcp meta length gt 250 reject with tcp reset");
    if (rank->rank == 0) {
        CHECK_OK(receive_from(rank, 4));
    } else if (rank->rank == 4) {
        /* The ranks of this host have 16 peers in all, and a few connections to each. */
        hosts_run('1', "for look in $(seq 30); do sleep 0.1; "
                       "count=$(ss -Htn state established | wc -l); "
                       "[ $count -lt 120 ] || { echo $count connections; exit 1; }; done");
        heal('1');
        CHECK_OK(send_to(rank, 0));
    }
    rank_barrier(rank);
    check_usable(rank->comm);
    CHECK_EQUAL(count_lost(rank), 0);
    rank_barrier(rank);
}

static void endless_resets_do_not_pile_up_connections(void) {
    make_two_hosts("15");
    run_on("00001111", have_resets_go_on, NULL, 0);
}

/* As when a firewall forgets its connections: new ones pass. Rank 0 waits all the while. */
static void have_old_connections_dropped(struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_OK(receive_from(rank, 1));
    } else {
        sleep_milliseconds(500); /* for them to be seen to work */
        hosts_run(
            '1',
            "old=$(ss -Htn state established | awk '{print $3, $4}');"
            "nft 'add table inet t; add chain inet t c { type filter hook input priority 0; }';"
            "echo \"$old\" | while read near far; do "
            "nft add rule inet t c tcp dport ${near##*:} tcp sport ${far##*:} drop; done;"
            "for pair in $(echo \"$old\" | tr ' ' ','); do "
            "while ss -Htn state established | awk '{print $3 \",\" $4}' | grep -qF $pair; "
            "do sleep 0.1; done; done");
        CHECK_OK(send_to(rank, 0));
    }
    check_usable(rank->comm);
    CHECK_EQUAL(count_lost(rank), 0);
    rank_barrier(rank);
}

static void control_connections_that_fall_silent_are_made_again(void) {
    make_two_hosts("1.5");
    run_on("01", have_old_connections_dropped, NULL, 0);
}

/* ---- Who gets the blame ---- */

static void *kill_with_news_unread(void *pid) {
    hosts_run('1', "until ss -Htn | grep -q '^ESTAB *[1-9]'; do sleep 0.05; done");
    sleep_milliseconds(300);
    kill(*(const int *)pid, SIGKILL);
    return NULL;
}

/* The kernel resets the connections of a process that ends with bytes unread. */
static void be_stopped_and_killed(struct rank *rank) {
    int pid = share_pid(rank, 1);
    if (rank->rank == 1) {
        raise(SIGSTOP);
    }
    CHECK_EVENTUALLY(state_of(pid) == 'T');
    pthread_t killer;
    CHECK(pthread_create(&killer, NULL, kill_with_news_unread, &pid) == 0);
    CHECK_FAILS(receive_from(rank, 1), RONDO_ERROR_PEER, "died, or exited");
    CHECK(pthread_join(killer, NULL) == 0);
}

static void a_death_that_resets_the_connections_is_a_death(void) {
    make_two_hosts("0");
    run_on("01", be_stopped_and_killed, NULL, 1 << 1);
}

#define RESET_LARGE "meta l4proto tcp meta length gt 1000 reject with tcp reset"

static void be_reset_in_a_call(struct rank *rank) {
    CHECK_OK(sum(rank, BULK_BYTES));
    filter_between_calls(rank, '1', "input", RESET_LARGE);
    check_link_is_blamed(sum(rank, BULK_BYTES), "was reset");
    rank_barrier(rank);
    if (rank->rank == 0) {
        heal('1');
    }
    rank_barrier(rank);
    CHECK_EQUAL(count_lost(rank), 0);
    rondo_comm *again;
    CHECK_OK(rondo_comm_revoke(rank->comm));
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &again, NULL));
    check_usable(again);
    CHECK_OK(rondo_comm_destroy(again));
}

static void a_reset_names_the_link_and_loses_no_rank(void) {
    make_two_hosts("15");
    run_on("0011", be_reset_in_a_call, NULL, 0);
}

static void lose_the_last_send_to_a_reset(struct rank *rank) {
    CHECK_OK(rank->rank == 0 ? send_to(rank, 1) : receive_from(rank, 0));
    filter_between_calls(rank, '1', "input", RESET_LARGE);
    if (rank->rank == 0) {
        CHECK_OK(send_to(rank, 1));
    } else {
        check_link_is_blamed(receive_from(rank, 0), "was reset");
    }
}

static void a_reset_is_not_taken_for_a_departure(void) {
    make_two_hosts("15");
    run_on("01", lose_the_last_send_to_a_reset, NULL, 0);
}

/* Both stay alive after their errors, so neither learns from the other's end. */
static void fall_into_a_black_hole(struct rank *rank) {
    const char *rule = rank->argument;
    CHECK_OK(sum(rank, BULK_BYTES));
    filter_between_calls(rank, '1', "input", rule);
    check_link_is_blamed(sum(rank, BULK_BYTES), " to rank ");
    rank_barrier(rank);
    if (rank->rank == 0) {
        heal('1');
    }
}

static void large_packets_lost_one_way_fail_both_ends(void) {
    make_two_hosts("1");
    run_on("01", fall_into_a_black_hole, "meta length gt 200 drop", 0);
    run_on("01", fall_into_a_black_hole, "meta length gt 700 drop", 0);
    run_on("01", fall_into_a_black_hole, "meta length gt 1400 drop", 0);
}

/* Rank 0 waits for 2, and 2 for 1, which is idle. News of many calls makes large frames. */
static void lose_only_news(struct rank *rank) {
    for (int call = 0; call < 20; call++) {
        CHECK_OK(rondo_barrier(rank->comm, NULL));
    }
    filter_between_calls(rank, '1', "input", "meta length gt 200 drop");
    if (rank->rank != 1) {
        check_link_is_blamed(receive_from(rank, rank->rank == 0 ? 2 : 1), "is cut");
    }
    rank_barrier(rank);
}

static void a_control_connection_that_fails_one_way_fails_both_ends(void) {
    make_two_hosts("1");
    run_on("001", lose_only_news, NULL, 0);
}

static void lose_a_plugins_messages(struct rank *rank) {
    CHECK_OK(sum(rank, BYTES));
    filter_between_calls(rank, '0', "input", "meta length gt 3000 drop");
    check_link_is_blamed(sum(rank, BYTES), "plugin Strict delivered nothing");
    rank_barrier(rank);
}

static void a_plugin_that_delivers_nothing_fails_both_ends(void) {
    make_two_hosts("0.5");
    run_over_plugin(lose_a_plugins_messages, NULL);
}

/* ---- Last sends. The news of the sender's end gets through, but its data does not yet. ---- */

static void send_and_go(struct rank *rank) {
    const int receiver = rank->size - 1;
    for (int round = 0; round < 2; round++) {
        struct outage outage = {.host = '0', .milliseconds = LONGER_THAN_NEWS_MS};
        if (round == 1) {
            filter_between_calls(rank, '0', "output", DROP_LARGE);
        }
        if (rank->rank != receiver) {
            CHECK_OK(send_to(rank, receiver));
            continue;
        }
        if (round == 1) {
            end_later(&outage);
        }
        for (int sender = receiver - 1; sender >= 0; sender--) {
            CHECK_OK(receive_from(rank, sender));
        }
        CHECK(round == 0 || pthread_join(outage.thread, NULL) == 0);
    }
    if (rank->rank == receiver) {
        CHECK_FAILS(receive_from(rank, 0), RONDO_ERROR_PEER, "destroyed the communicator and left");
    } else if (rank->rank == 1) {
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
    } else if (rank->rank == 2) {
        raise(SIGKILL);
    }
}

static void finished_sends_outlast_an_outage_and_their_senders(void) {
    make_two_hosts("15");
    run_on("0001", send_and_go, NULL, 1 << 2);
}

/* The receiver's kernel has no room for most of it, and the sender's would not keep it for long. */
static void send_to_a_late_rank_and_die(struct rank *rank) {
    enum {
        COUNT = 100000
    };
    int *numbers = (int *)rank->workspace.base;
    for (int i = 0; i < COUNT; i++) {
        numbers[i] = rank->rank == 0 ? i : -1;
    }
    if (rank->rank == 0) {
        CHECK_OK(rondo_send(rank->comm, numbers, COUNT, RONDO_INT32, 1, NULL));
        raise(SIGKILL);
    }
    CHECK_EVENTUALLY(count_lost(rank) == 1);
    hosts_run('0', "while ss -Htn state fin-wait-1 | grep -q .; do sleep 0.05; done");
    hosts_run(SWITCH, "ip link set port0 nomaster");
    CHECK_OK(rondo_recv(rank->comm, numbers, COUNT, RONDO_INT32, 0, NULL));
    for (int i = 0; i < COUNT; i++) {
        CHECK_EQUAL(numbers[i], i);
    }
}

static void a_late_rank_takes_in_what_a_dead_one_had_sent(void) {
    make_two_hosts("15");
    hosts_run('0', "echo 4096 1000000 1000000 > /proc/sys/net/ipv4/tcp_wmem");
    hosts_run('1', "echo 4096 65536 65536 > /proc/sys/net/ipv4/tcp_rmem");
    run_on("01", send_to_a_late_rank_and_die, NULL, 1 << 0);
}

static void a_plugins_finished_send_outlasts_an_outage(void) {
    make_two_hosts("15");
    run_over_plugin(send_and_go, NULL);
}

static void send_and_exit(struct rank *rank) {
    CHECK_OK(rank->rank == 0 ? send_to(rank, 1) : receive_from(rank, 0));
    filter_between_calls(rank, '0', "output", DROP_LARGE);
    if (rank->rank == 0) {
        CHECK_OK(send_to(rank, 1));
        exit(0);
    }
    struct outage outage = {.host = '0', .milliseconds = LONGER_THAN_NEWS_MS};
    end_later(&outage);
    CHECK_OK(receive_from(rank, 0));
    CHECK(pthread_join(outage.thread, NULL) == 0);
    CHECK_FAILS(receive_from(rank, 0), RONDO_ERROR_PEER, "died, or exited");
}

static void a_plugins_finished_send_outlasts_an_exit(void) {
    make_two_hosts("15");
    run_over_plugin(send_and_exit, NULL);
}

static void *kill_all_but_rank_0(void *argument) {
    const struct rank *rank = argument;
    const int *pids = rank->argument;
    hosts_run('2', "until ss -Htn dst 10.77.0.1 | grep -q '^ESTAB *[1-9]'; do sleep 0.05; done");
    kill(pids[1], SIGKILL);
    kill(pids[3], SIGKILL);
    CHECK_EVENTUALLY(count_lost(rank) == 2);
    sleep_milliseconds(300);
    kill(pids[2], SIGKILL);
    CHECK_EVENTUALLY(count_lost(rank) == 3);
    heal('2');
    return NULL;
}

/* Rank 2 ends with news unread, and with those who hold its canaries. Only a call finds it gone. */
static void send_and_end_unseen(struct rank *rank) {
    static int pids[4];
    for (int peer = 1; peer < rank->size; peer++) {
        pids[peer] = share_pid(rank, peer);
    }
    if (rank->rank % 2 == 0) {
        CHECK_OK(rank->rank == 2 ? send_to(rank, 0) : receive_from(rank, 2));
    }
    filter_between_calls(rank, '2', "output", DROP_LARGE);
    if (rank->rank == 2) {
        CHECK_OK(send_to(rank, 0));
    }
    if (rank->rank != 0) {
        raise(SIGSTOP);
    }
    CHECK_EVENTUALLY(state_of(pids[2]) == 'T');
    rank->argument = pids;
    pthread_t killer;
    CHECK(pthread_create(&killer, NULL, kill_all_but_rank_0, rank) == 0);
    CHECK_OK(receive_from(rank, 2));
    CHECK(pthread_join(killer, NULL) == 0);
    CHECK_FAILS(receive_from(rank, 2), RONDO_ERROR_PEER, "rank 2 (");
}

static void a_finished_send_outlasts_a_sender_whose_end_nobody_saw(void) {
    make_hosts("0123", "15");
    run_on("0123", send_and_end_unseen, NULL, 0xe);
}

/* The outage ends only once the abort has returned. */
static void abort_during_an_outage(struct rank *rank) {
    CHECK_OK(rank->rank == 0 ? send_to(rank, 1) : receive_from(rank, 0));
    filter_between_calls(rank, '1', "input", "drop");
    if (rank->rank == 0) {
        CHECK_OK(send_to(rank, 1));
        CHECK_OK(rondo_comm_abort(rank->comm));
        rank->comm = NULL;
        heal('1');
    } else {
        CHECK_OK(receive_from(rank, 0));
        CHECK_FAILS(receive_from(rank, 0), RONDO_ERROR_PEER, "aborted");
    }
}

static void an_abort_waits_for_no_link(void) {
    make_two_hosts("0");
    run_on("01", abort_during_an_outage, NULL, 0);
}

/* ---- rondo status ---- */

static bool status_says(const char *part) {
    char command[1024];
    snprintf(command, sizeof command, "%s status %d", in_build_folder("bin/rondo"), getpid());
    FILE *output = popen(command, "r"); /* NOLINT(cert-env33-c) */
    CHECK(output);
    char text[4096] = "";
    CHECK(fread(text, 1, sizeof text - 1, output) > 0);
    CHECK(pclose(output) == 0);
    CHECK_THAT(!strstr(text, "deadlock"), "%s", text);
    return strstr(text, part) != NULL;
}

static void *ask_status(void *argument) {
    const struct rank *rank = argument;
    CHECK_EVENTUALLY(status_says(rank->argument));
    rank_barrier(rank);
    if (rank->rank == 0) {
        heal('1');
    }
    return NULL;
}

static void be_asked_during_a_stall(struct rank *rank, const char *rule) {
    for (int call = 0; call < 20; call++) {
        CHECK_OK(sum(rank, BYTES));
    }
    filter_between_calls(rank, '1', "input", rule);
    pthread_t asker;
    CHECK(pthread_create(&asker, NULL, ask_status, rank) == 0);
    CHECK_OK(sum(rank, BULK_BYTES));
    CHECK(pthread_join(asker, NULL) == 0);
}

static void be_asked_while_data_stalls(struct rank *rank) {
    be_asked_during_a_stall(rank, "meta length gt 1400 drop");
}

static void be_asked_while_news_stalls_too(struct rank *rank) {
    be_asked_during_a_stall(rank, "meta length gt 200 drop");
}

static void status_shows_a_stalled_link_on_both_hosts(void) {
    make_two_hosts("0");
    run_on("01", be_asked_while_data_stalls, "; both ranks are in call 21 (", 0);
    run_on("01", be_asked_while_news_stalls_too, "no bytes move on the link between rank", 0);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(packets_dropped_before_they_leave_are_no_deadlock),
        CASE(a_stalled_plugin_is_no_deadlock),
        CASE(a_first_connection_outlasts_an_outage),
        CASE(control_connections_that_are_reset_are_made_again),
        CASE(endless_resets_do_not_pile_up_connections),
        CASE(control_connections_that_fall_silent_are_made_again),
        CASE(a_death_that_resets_the_connections_is_a_death),
        CASE(a_reset_names_the_link_and_loses_no_rank),
        CASE(a_reset_is_not_taken_for_a_departure),
        CASE(large_packets_lost_one_way_fail_both_ends),
        CASE(a_control_connection_that_fails_one_way_fails_both_ends),
        CASE(a_plugin_that_delivers_nothing_fails_both_ends),
        CASE(finished_sends_outlast_an_outage_and_their_senders),
        CASE(a_late_rank_takes_in_what_a_dead_one_had_sent),
        CASE(a_plugins_finished_send_outlasts_an_outage),
        CASE(a_plugins_finished_send_outlasts_an_exit),
        CASE(a_finished_send_outlasts_a_sender_whose_end_nobody_saw),
        CASE(an_abort_waits_for_no_link),
        CASE(status_shows_a_stalled_link_on_both_hosts),
    };
    return RUN_CASES(cases, argc, argv);
}
