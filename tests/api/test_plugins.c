/* Ranks on several hosts, joined by network plugins. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/plugins.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LARGE = 1 << 20
};

static void operations(struct rank *rank) {
    try_every_kind(rank);
    try_transfers(rank, LARGE);
}

static void operations_over_strict_plugin(struct rank *rank) {
    operations(rank);
    CHECK(strict_traffic(-1).bytes_sent > LARGE);
}

static int count_in_strict_plugin(const char *name) {
    return atomic_load((const atomic_int *)in_strict_plugin(name));
}

/* More messages than a ring has buffers, and connections to two peers. */
static void use_one_endpoint(struct rank *rank) {
    for (int round = 0; round < 10; round++) {
        check_usable(rank->comm);
    }
    CHECK(strict_traffic(-1).bytes_sent > 100);
    CHECK_EQUAL(count_in_strict_plugin("strict_net_endpoint_count"), 1);
    CHECK_EQUAL(count_threads_named("rondo-connect"), 1);
}

static void one_thread_makes_the_connections_from_version_5(void) {
    for (int version = 5; version <= 12; version++) {
        use_strict_plugin(version);
        run_job(&(struct job){.size = 3, .hosts = "012", .body = use_one_endpoint});
    }
}

static void old_and_new_versions_carry_every_operation(void) {
    static const char *const placements[] = {"01", "012", "0101"};
    static const int versions[] = {4, 6, 12};
    for (size_t i = 0; i < LENGTH(versions); i++) {
        const char *hosts = placements[i];
        use_strict_plugin(versions[i]);
        run_job(&(struct job){
            .size = (int)strlen(hosts), .hosts = hosts, .body = operations_over_strict_plugin});
    }
}

/* The first rank to add a thread may free the other. */
static void use_several_threads(struct rank *rank) {
    int most = count_threads_named("rondo-connect");
    CHECK_OK(rondo_all_reduce(rank->comm, &most, &most, 1, RONDO_INT32, RONDO_MAX, NULL));
    CHECK(most > 1);
}

static void a_plugin_whose_calls_wait_for_the_peer_gets_more_threads(void) {
    use_strict_plugin(7);
    setenv("STRICT_NET_WAIT", "1", 1);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = use_several_threads});
}

static void sum_once(struct rank *rank) {
    check_usable(rank->comm);
}

static void ucx_carries_every_operation(void) {
    use_ucx_plugin();
    run_job(&(struct job){.size = 3, .hosts = "010", .body = operations});
}

static void ucx_says_which_transport_it_chose(void) {
    use_ucx_plugin();
    setenv("RONDO_LOG", "info", 1);
    const struct capture capture = capture_begin(STDERR_FILENO);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = sum_once});
    CHECK_EQUAL(occurrences(capture_end(capture), "UCX chose tcp/lo for lo"), 2);
}

/* The receiver makes no call until the sender has destroyed its communicator. */
static void send_and_leave(struct rank *rank) {
    enum {
        COUNT = 3000,
        SENDS = 4
    };
    static int numbers[COUNT];
    for (int send = 0; rank->rank == 0 && send < SENDS; send++) {
        numbers[COUNT - 1] = send + 1;
        CHECK_OK(rondo_send(rank->comm, numbers, COUNT, RONDO_INT32, 1, NULL));
    }
    if (rank->rank == 0) {
        CHECK_OK(rondo_comm_destroy(rank->comm));
        rank->comm = NULL;
    }
    rank_barrier(rank);
    for (int send = 0; rank->rank == 1 && send < SENDS; send++) {
        CHECK_OK(rondo_recv(rank->comm, numbers, COUNT, RONDO_INT32, 0, NULL));
        CHECK_EQUAL(numbers[COUNT - 1], send + 1);
    }
    if (rank->rank == 1) {
        CHECK_FAILS(rondo_recv(rank->comm, numbers, 1, RONDO_INT32, 0, NULL), RONDO_ERROR_PEER,
                    "rank 0");
    }
}

static void die_between_calls(struct rank *rank) {
    static float values[LARGE];
    check_usable(rank->comm);
    rank_barrier(rank);
    if (rank->rank == 1) {
        raise(SIGKILL);
    }
    CHECK_FAILS(rondo_all_reduce(rank->comm, values, values, LARGE, RONDO_FLOAT32, RONDO_SUM, NULL),
                RONDO_ERROR_PEER, "rank 1 (");
}

static void try_departures(void) {
    run_job(&(struct job){.size = 2, .hosts = "01", .body = send_and_leave});
    run_job(&(struct job){.size = 2, .hosts = "01", .dying_ranks = 2, .body = die_between_calls});
}

static void peers_leave_and_die(void) {
    use_strict_plugin(12);
    try_departures();
}

static void peers_leave_and_die_over_ucx(void) {
    use_ucx_plugin();
    try_departures();
}

/* The order comes into force once the communicator is made. */
static void create_with_order_on_rank_1(struct rank *rank, const char *variable) {
    if (rank->rank == 1) {
        setenv(variable, rank->argument, 1);
    }
    atomic_bool *ignores_orders = in_strict_plugin("strict_net_ignores_orders");
    atomic_store(ignores_orders, true);
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, RONDO_DEVICE_HOST, NULL));
    atomic_store(ignores_orders, false);
    rank_barrier(rank);
}

static void fail_on_rank_1(struct rank *rank) {
    const char *order = rank->argument;
    create_with_order_on_rank_1(rank, "STRICT_NET_FAIL");
    rondo_status status = RONDO_OK;
    for (int call = 0; status == RONDO_OK && call < 100; call++) {
        status = rondo_barrier(rank->comm, NULL);
    }
    CHECK_EQUAL(status, rank->rank == 1 ? RONDO_ERROR_SYSTEM : RONDO_ERROR_PEER);
    char expected[64];
    snprintf(expected, sizeof expected, "(told to fail in %.*s)", (int)strcspn(order, ":"), order);
    CHECK_CONTAINS(rondo_last_error(), expected);
    CHECK_CONTAINS(rondo_last_error(), "plugin Strict failed on strict0, on the link from rank 1");
    rank_barrier(rank);
}

static void a_plugins_error_reaches_every_rank(void) {
    static const char *const orders[] = {"listen",  "connect",  "accept", "regMr",
                                         "isend:3", "irecv:12", "test:20"};
    use_strict_plugin(12);
    for (size_t i = 0; i < LENGTH(orders); i++) {
        run_job(&(struct job){.size = 2,
                              .hosts = "01",
                              .without_comm = true,
                              .argument = orders[i],
                              .body = fail_on_rank_1});
    }
}

static void be_blocked_on_rank_1(struct rank *rank) {
    create_with_order_on_rank_1(rank, "STRICT_NET_BLOCK");
    if (rank->rank == 0) {
        CHECK_FAILS(rondo_barrier(rank->comm, NULL), RONDO_ERROR_PEER, "aborted");
        return;
    }
    rondo_request *request;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_barrier(rank->comm, NULL));
    CHECK_OK(rondo_group_end_async(&request));
    CHECK_EVENTUALLY(atomic_load((const atomic_bool *)in_strict_plugin("strict_net_is_blocked")));
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    CHECK_FAILS(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0), RONDO_ERROR_ABORTED, "aborted");
    rondo_request_free(request);

    /* The blocked thread closes what is left. The context that stays is the process's own. */
    CHECK_EQUAL(count_in_strict_plugin("strict_net_context_count"), 2);
    atomic_store((atomic_bool *)in_strict_plugin("strict_net_may_go_on"), true);
    CHECK_EVENTUALLY(count_in_strict_plugin("strict_net_context_count") == 1);
}

static void a_call_that_blocks_holds_up_no_abort(void) {
    static const char *const calls[] = {"listen", "connect", "accept"};
    use_strict_plugin(12);
    for (size_t i = 0; i < LENGTH(calls); i++) {
        run_job(&(struct job){.size = 2,
                              .hosts = "01",
                              .without_comm = true,
                              .argument = calls[i],
                              .body = be_blocked_on_rank_1});
    }
}

static void *abort_comm(void *comm) {
    pthread_setname_np(pthread_self(), "aborter");
    CHECK_OK(rondo_comm_abort(comm));
    return NULL;
}

/* Rank 1's progress thread blocks as it answers a first send, and so does that one's abort. */
static void abort_beside_a_blocked_abort(struct rank *rank) {
    create_with_order_on_rank_1(rank, "STRICT_NET_BLOCK");
    rondo_comm *blocked;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &blocked, NULL));
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_FAILS(rondo_send(blocked, &rank->rank, 1, RONDO_INT32, 1, NULL), RONDO_ERROR_PEER,
                    "aborted");
        CHECK_OK(rondo_comm_abort(blocked));
        return;
    }
    CHECK_EVENTUALLY(atomic_load((const atomic_bool *)in_strict_plugin("strict_net_is_blocked")));
    pthread_t aborter;
    CHECK_EQUAL(pthread_create(&aborter, NULL, abort_comm, blocked), 0);
    CHECK_EVENTUALLY(count_threads_named("aborter") == 1 && thread_stays_asleep("aborter"));
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    atomic_store((atomic_bool *)in_strict_plugin("strict_net_may_go_on"), true);
    pthread_join(aborter, NULL);
}

static void a_blocked_communicator_holds_up_no_other_ones_abort(void) {
    use_strict_plugin(12);
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .without_comm = true,
                          .argument = "regMr",
                          .body = abort_beside_a_blocked_abort});
}

static rondo_status create_with_no_device_on_rank_1(struct rank *rank) {
    if (rank->rank == 1) {
        unsetenv("NCCL_NET");
        setenv("STRICT_NET_DEVICES", "0", 1);
    }
    return rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, RONDO_DEVICE_HOST, NULL);
}

static void fall_back(struct rank *rank) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_status status = create_with_no_device_on_rank_1(rank);
    const char *log = capture_end(capture);
    CHECK_OK(status);
    CHECK_CONTAINS(log, rank->rank == 0 ? "all ranks use TCP" : "it found no device");
    check_usable(rank->comm);
    CHECK_EQUAL(strict_traffic(-1).bytes_sent, 0);
}

static void refuse_to_fall_back(struct rank *rank) {
    CHECK(create_with_no_device_on_rank_1(rank) != RONDO_OK);
    CHECK_CONTAINS(rondo_last_error(), "has Strict through ABI v12, but rank 1");
}

static void ranks_with_different_networks_use_tcp_unless_one_is_required(void) {
    setenv("NCCL_NET_PLUGIN", in_build_folder(STRICT_PLUGIN), 1);
    setenv("NCCL_IB_DISABLE", "1", 1);
    run_job(&(struct job){.size = 2, .hosts = "01", .without_comm = true, .body = fall_back});
    setenv("NCCL_NET", "Strict", 1);
    run_job(
        &(struct job){.size = 2, .hosts = "01", .without_comm = true, .body = refuse_to_fall_back});
}

struct defect {
    const char *variable;
    const char *value;
    const char *cause;
};

static rondo_status create_with_defect_on_last_rank(struct rank *rank) {
    const struct defect *defect = rank->argument;
    if (rank->rank == rank->size - 1) {
        setenv(defect->variable, defect->value, 1);
    }
    return rondo_comm_create(&rank->comm, &rank->id, rank->rank, rank->size, RONDO_DEVICE_HOST,
                             NULL);
}

static void fall_back_from_defect(struct rank *rank) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_status status = create_with_defect_on_last_rank(rank);
    const char *log = capture_end(capture);
    CHECK_OK(status);
    if (rank->rank == 0) {
        CHECK_CONTAINS(log, "all ranks use TCP, since the network plugin Strict does not work");
        CHECK_CONTAINS(log, ((const struct defect *)rank->argument)->cause);
    }
    const long long sent = strict_traffic(-1).bytes_sent;
    const int listens = count_in_strict_plugin("strict_net_listen_count");
    rondo_comm *child;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &child, NULL));
    check_usable(child);
    CHECK_OK(rondo_comm_destroy(child));
    check_usable(rank->comm);
    CHECK_EQUAL(strict_traffic(-1).bytes_sent, sent);
    CHECK_EQUAL(count_in_strict_plugin("strict_net_listen_count"), listens);
}

static void refuse_defect(struct rank *rank) {
    CHECK(create_with_defect_on_last_rank(rank) != RONDO_OK);
    CHECK_CONTAINS(rondo_last_error(), ((const struct defect *)rank->argument)->cause);
}

static void run_with_defect(const char *hosts, struct defect defect, void (*body)(struct rank *)) {
    setenv("NCCL_NET_PLUGIN", in_build_folder(STRICT_PLUGIN), 1);
    run_job(&(struct job){.size = (int)strlen(hosts),
                          .hosts = hosts,
                          .without_comm = true,
                          .argument = &defect,
                          .body = body});
}

static void a_plugin_that_cannot_connect_is_found_at_the_start(void) {
    static const char *const calls[] = {"listen", "connect", "accept", "regMr",
                                        "isend",  "irecv",   "test"};
    static const char *const placements[] = {"01", "0001", "0101"};
    for (size_t i = 0; i < LENGTH(calls); i++) {
        char cause[64];
        snprintf(cause, sizeof cause, "(told to fail in %s)", calls[i]);
        run_with_defect(placements[i % LENGTH(placements)],
                        (struct defect){"STRICT_NET_FAIL", calls[i], cause}, fall_back_from_defect);
    }
    setenv("NCCL_NET", "Strict", 1);
    run_with_defect("012", (struct defect){"STRICT_NET_FAIL", "connect", "its connect gave"},
                    refuse_defect);
    run_with_defect("01", (struct defect){"STRICT_NET_FAIL", "init:1", "Strict did not start"},
                    refuse_defect);
}

static void a_plugin_that_delivers_nothing_is_found_at_the_start(void) {
    setenv("RONDO_NET_TIMEOUT", "5", 1);
    run_with_defect("01", (struct defect){"STRICT_NET_LOSE", "1", "delivered nothing within"},
                    fall_back_from_defect);
}

static void split_without_listening(struct rank *rank) {
    CHECK_EQUAL(count_in_strict_plugin("strict_net_listen_count"), 1);
    rondo_comm *child;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &child, NULL));
    CHECK_EQUAL(count_in_strict_plugin("strict_net_listen_count"), 1);
    CHECK_EQUAL(count_in_strict_plugin("strict_net_context_count"), 3);
    rank_barrier(rank);
    check_usable(child);
    CHECK_OK(rondo_comm_destroy(child));
    CHECK_EVENTUALLY(count_in_strict_plugin("strict_net_context_count") == 2);
}

static void a_child_has_its_own_context_and_relies_on_its_parents_probe(void) {
    use_strict_plugin(11);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = split_without_listening});
}

static void create_use_and_destroy(struct rank *rank) {
    const int descriptors = count_descriptors();
    CHECK_OK(rondo_comm_create(&rank->comm, &rank->id, rank->rank, 2, RONDO_DEVICE_HOST, NULL));
    check_usable(rank->comm);
    CHECK_EQUAL(count_threads_named("rondo-plugin"), 1);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    check_nothing_is_held(descriptors);
}

static void nothing_is_held_afterwards(void) {
    use_strict_plugin(5);
    run_job(&(struct job){
        .size = 2, .hosts = "01", .without_comm = true, .body = create_use_and_destroy});
}

static void await_idleness(struct rank *rank) {
    CHECK_EVENTUALLY(thread_stays_asleep("rondo-plugin"));
    rank_barrier(rank);
}

/* The first send comes on a new link, and the others on one that has gone idle. */
static void send_to_an_idle_rank(struct rank *rank) {
    enum {
        COMMS = 20,
        SENDS = 2
    };
    rondo_comm *comms[COMMS];
    for (int i = 0; i < COMMS; i++) {
        CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &comms[i], NULL));
        check_usable(comms[i]);
    }
    CHECK_EQUAL(count_threads_named("rondo-plugin"), 1);
    const int64_t before = strict_traffic(-1).messages_received;
    for (int send = 1; send <= SENDS; send++) {
        await_idleness(rank);
        if (rank->rank == 0) {
            CHECK_OK(rondo_send(comms[0], &send, 1, RONDO_INT32, 1, NULL));
        } else {
            CHECK_EVENTUALLY(strict_traffic(-1).messages_received == before + send);
        }
        rank_barrier(rank);
    }
    for (int send = 1; rank->rank == 1 && send <= SENDS; send++) {
        int number = 0;
        CHECK_OK(rondo_recv(comms[0], &number, 1, RONDO_INT32, 0, NULL));
        CHECK_EQUAL(number, send);
    }
    await_idleness(rank);
    for (int i = 0; i < COMMS; i++) {
        check_usable(comms[i]);
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
}

static void idle_communicators_share_a_thread_that_sleeps_until_a_send(void) {
    use_strict_plugin(12);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = send_to_an_idle_rank});
}

static void check_no_plugin_is_loaded(struct rank *rank) {
    check_usable(rank->comm);
    CHECK_EQUAL(find_mappings("libnccl-net").count + find_mappings("libhwloc").count, 0);
}

static void one_host_loads_nothing(void) {
    use_strict_plugin(12);
    run_job(&(struct job){.size = 2, .hosts = "00", .body = check_no_plugin_is_loaded});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(old_and_new_versions_carry_every_operation),
        CASE(one_thread_makes_the_connections_from_version_5),
        CASE(a_plugin_whose_calls_wait_for_the_peer_gets_more_threads),
        CASE(ucx_carries_every_operation),
        CASE(ucx_says_which_transport_it_chose),
        CASE(peers_leave_and_die),
        CASE(peers_leave_and_die_over_ucx),
        CASE(a_plugins_error_reaches_every_rank),
        CASE(a_call_that_blocks_holds_up_no_abort),
        CASE(a_blocked_communicator_holds_up_no_other_ones_abort),
        CASE(ranks_with_different_networks_use_tcp_unless_one_is_required),
        CASE(a_plugin_that_cannot_connect_is_found_at_the_start),
        CASE(a_plugin_that_delivers_nothing_is_found_at_the_start),
        CASE(a_child_has_its_own_context_and_relies_on_its_parents_probe),
        CASE(nothing_is_held_afterwards),
        CASE(idle_communicators_share_a_thread_that_sleeps_until_a_send),
        CASE(one_host_loads_nothing),
    };
    return RUN_CASES(cases, argc, argv);
}
