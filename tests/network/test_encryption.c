/* Encryption between hosts, as a relay on loopback sees it, through which all connections go. */
#include "support/expect.h"
#include "support/plugins.h"
#include "support/scenarios.h"

#include <nccl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#define KEY "0123456789abcdef0123456789abcdef"
#define OTHER_KEY "0123456789abcdef0123456789abcdeF"
#define PAYLOAD "a tensor's bytes"
#define CHANGED "failed TLS's check"

enum {
    LARGE_BYTES = 1 << 20,
    SMALL_BYTES = 8000,
    MOST_RECORDED = 16 << 20
};

/* ---- The relay ---- */

struct relay {
    struct sockaddr_in address;
    atomic_size_t change_from; /* a byte is changed in each read that is this long; or 0 */
    atomic_size_t recorded_bytes;
    char error[32]; /* how a rank's error began */
    char recorded[MOST_RECORDED];
};

static struct relay *relay;

/* The library's calls come here. The relay is first told the port that was meant. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
__attribute__((visibility("default"))) int connect(int socket, __CONST_SOCKADDR_ARG to,
                                                   socklen_t length) {
    int type = 0;
    getsockopt(socket, SOL_SOCKET, SO_TYPE, &type, &(socklen_t){sizeof type});
    if (!relay || type != SOCK_STREAM || to.__sockaddr__->sa_family != AF_INET) {
        return (int)syscall(SYS_connect, socket, to.__sockaddr__, length);
    }
    syscall(SYS_connect, socket, &relay->address, sizeof relay->address);
    CHECK(poll(&(struct pollfd){.fd = socket, .events = POLLOUT}, 1, -1) == 1);
    CHECK(send(socket, &to.__sockaddr_in__->sin_port, sizeof(in_port_t), 0) > 0);
    return 0;
}

static void *carry(void *argument) {
    const int *ends = argument;
    char bytes[1 << 16];
    for (ssize_t result; (result = recv(ends[0], bytes, sizeof bytes, 0)) > 0;) {
        const size_t count = (size_t)result;
        const size_t place = atomic_fetch_add(&relay->recorded_bytes, count);
        CHECK(place + count <= MOST_RECORDED);
        memcpy(relay->recorded + place, bytes, count);
        const size_t least = atomic_load(&relay->change_from);
        if (least > 0 && count >= least) {
            bytes[count / 2] ^= 1;
        }
        send(ends[1], bytes, count, MSG_NOSIGNAL);
    }
    shutdown(ends[1], SHUT_WR);
    return NULL;
}

static void carry_both_ways(int caller) {
    struct sockaddr_in callee = relay->address;
    const int onward = socket(AF_INET, SOCK_STREAM, 0);
    if (recv(caller, &callee.sin_port, sizeof callee.sin_port, MSG_WAITALL) <= 0 ||
        syscall(SYS_connect, onward, &callee, sizeof callee) != 0) {
        close(caller);
        close(onward);
        return;
    }
    int *ends = malloc(3 * sizeof *ends);
    CHECK(ends);
    memcpy(ends, (int[]){caller, onward, caller}, 3 * sizeof *ends);
    for (int i = 0; i < 2; i++) {
        pthread_t thread;
        setsockopt(ends[i], IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int));
        CHECK(pthread_create(&thread, NULL, carry, ends + i) == 0);
        pthread_detach(thread);
    }
}

/* It ends with the case. */
static void relay_start(void) {
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    relay = mmap(NULL, sizeof *relay, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    CHECK(relay != MAP_FAILED);
    relay->address =
        (struct sockaddr_in){.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *address = (struct sockaddr *)&relay->address;
    socklen_t length = sizeof relay->address;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, address, length) == 0 && listen(listener, SOMAXCONN) == 0);
    CHECK(getsockname(listener, address, &length) == 0);
    if (fork() == 0) {
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (;;) {
            carry_both_ways(accept(listener, NULL, NULL));
        }
    }
    close(listener);
}

static bool relay_saw(const char *text) {
    return memmem(relay->recorded, atomic_load(&relay->recorded_bytes), text, strlen(text));
}

/* ---- What the network sees ---- */

static void run_on(const char *hosts, void (*body)(struct rank *rank)) {
    run_job(&(struct job){.size = (int)strlen(hosts), .hosts = hosts, .body = body});
}

static rondo_status transfer(const struct rank *rank, size_t bytes) {
    char *data = rank->workspace.base;
    return rank->rank == 0 ? rondo_send(rank->comm, data, bytes, RONDO_INT8, 1, NULL)
                           : rondo_recv(rank->comm, data, bytes, RONDO_INT8, 0, NULL);
}

/* Only control connections carry the text of an error. */
static void send_payloads_and_an_error(struct rank *rank) {
    char *data = rank->workspace.base;
    for (size_t i = 0; rank->rank == 0 && i < LARGE_BYTES; i++) {
        data[i] = PAYLOAD[i % strlen(PAYLOAD)];
    }
    rondo_comm *child;
    CHECK_OK(transfer(rank, LARGE_BYTES));
    CHECK(memcmp(data + LARGE_BYTES - strlen(PAYLOAD), PAYLOAD, strlen(PAYLOAD)) == 0);
    CHECK_OK(transfer(rank, 100));
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &child, NULL));
    CHECK_OK(rondo_all_reduce(child, data, data, LARGE_BYTES, RONDO_INT8, RONDO_MAX, NULL));
    CHECK_OK(rondo_comm_destroy(child));

    const rondo_status status = transfer(rank, 100 + (size_t)rank->rank);
    if (rank->rank == 1) {
        CHECK(status == RONDO_ERROR_MISMATCH);
        snprintf(relay->error, sizeof relay->error, "%s", rondo_last_error());
    }
    CHECK(rondo_barrier(rank->comm, NULL) != RONDO_OK);
}

static void check_what_is_seen(bool is_in_the_clear) {
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    setenv("RONDO_CHANNELS", "2", 1);
    relay_start();
    run_on("01", send_payloads_and_an_error);
    CHECK(atomic_load(&relay->recorded_bytes) > (size_t)3 * LARGE_BYTES);
    CHECK_EQUAL(relay_saw(PAYLOAD), is_in_the_clear);
    CHECK_EQUAL(relay_saw(relay->error), is_in_the_clear);
}

static void set_key_through_nccl(const char *key) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    config.psk = key;
    CHECK(ncclSetEncryption(&config) == ncclSuccess);
}

static void without_encryption_all_is_seen(void) {
    set_key_through_nccl(KEY);
    CHECK(ncclSetEncryption(NULL) == ncclSuccess);
    check_what_is_seen(true);
}

static void a_key_hides_data_and_control_traffic(void) {
    set_key_through_nccl(KEY);
    check_what_is_seen(false);
}

static void so_does_the_setting(void) {
    setenv("RONDO_ENCRYPT", "1", 1);
    CHECK_OK(rondo_set_encryption(NULL));
    check_what_is_seen(false);
}

static void try_all(struct rank *rank) {
    try_each_kind_once(rank, 1000);
    trial_run(rank, (struct trial_shape){.type = RONDO_INT32, .count = 400001});
    try_transfers(rank, LARGE_BYTES);
}

static void results_are_the_references(void) {
    CHECK_OK(rondo_set_encryption(KEY));
    setenv("NCCL_SOCKET_NTHREADS", "0", 1);
    run_on("011", try_all);
    setenv("NCCL_SOCKET_NTHREADS", "2", 1);
    run_on("01", try_all);
}

/* ---- Changed bytes ---- */

static void check_link_is_named(rondo_status status, rondo_status expected, const char *cause) {
    CHECK_FAILS(status, expected, cause);
    CHECK_CONTAINS(rondo_last_error(), "the link from ");
    CHECK_CONTAINS(rondo_last_error(), " to 127.0.0.1:");
}

static void change_data(struct rank *rank) {
    CHECK_OK(transfer(rank, SMALL_BYTES));
    rank_barrier(rank);
    if (rank->rank == 0) {
        atomic_store(&relay->change_from, SMALL_BYTES / 2);
        CHECK_OK(transfer(rank, SMALL_BYTES));
    }
    const rondo_status status =
        rank->rank == 0 ? rondo_barrier(rank->comm, NULL) : transfer(rank, SMALL_BYTES);
    check_link_is_named(status, RONDO_ERROR_PEER, CHANGED);
}

static void a_changed_byte_of_data_names_the_link(void) {
    CHECK_OK(rondo_set_encryption(KEY));
    relay_start();
    run_on("01", change_data);
}

/* Ranks that both receive make no data connection, and tell each other that they wait. */
static void change_control_traffic(struct rank *rank) {
    rank_barrier(rank);
    if (rank->rank == 0) {
        atomic_store(&relay->change_from, 1);
    }
    char byte;
    check_link_is_named(rondo_recv(rank->comm, &byte, 1, RONDO_INT8, 1 - rank->rank, NULL),
                        RONDO_ERROR_PEER, CHANGED);
    rank_barrier(rank);
}

static void a_changed_byte_of_control_traffic_names_the_link(void) {
    CHECK_OK(rondo_set_encryption(KEY));
    relay_start();
    run_on("01", change_control_traffic);
}

/* ---- Where it cannot be had ---- */

struct difference {
    const char *keys[2]; /* the id's maker has the first too */
    const char *cause;
    bool is_on_a_link;
};

static void join_with_own_key(struct rank *rank) {
    const struct difference *difference = rank->argument;
    CHECK_OK(rondo_set_encryption(difference->keys[rank->rank]));
    rondo_comm *comm;
    const rondo_status status =
        rondo_comm_create(&comm, &rank->id, rank->rank, rank->size, RONDO_DEVICE_HOST, NULL);
    if (difference->is_on_a_link) {
        check_link_is_named(status, RONDO_ERROR_MISMATCH, difference->cause);
    } else {
        CHECK_FAILS(status, RONDO_ERROR_MISMATCH, difference->cause);
    }
}

static void check_difference(struct difference difference) {
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
    setenv("RONDO_NETWORK", "0", 1); /* unless the job has hosts */
    CHECK_OK(rondo_set_encryption(difference.keys[0]));
    run_job(&(struct job){.size = 2,
                          .hosts = difference.is_on_a_link ? "01" : NULL,
                          .without_comm = true,
                          .argument = &difference,
                          .body = join_with_own_key});
}

static void a_wrong_key_names_the_link(void) {
    check_difference((struct difference){{KEY, OTHER_KEY}, "different keys", true});
}

static void all_hosts_must_ask_for_it(void) {
    check_difference((struct difference){{KEY, NULL}, "only one end asks for encryption", true});
    check_difference((struct difference){{NULL, KEY}, "only one end asks for encryption", true});
}

static void the_ranks_of_a_host_must_agree_too(void) {
    check_difference((struct difference){{KEY, OTHER_KEY}, "different keys for encryption", false});
    check_difference((struct difference){{NULL, KEY}, "one of them asks for encryption", false});
}

static void join_over_a_plugin(struct rank *rank) {
    rondo_comm *comm;
    CHECK(rondo_comm_create(&comm, &rank->id, rank->rank, rank->size, RONDO_DEVICE_HOST, NULL) !=
          RONDO_OK);
    CHECK_CONTAINS(rondo_last_error(), "whose traffic Rondo cannot encrypt");
}

static void a_plugin_is_refused(void) {
    use_strict_plugin(12);
    CHECK_OK(rondo_set_encryption(KEY));
    run_job(
        &(struct job){.size = 2, .hosts = "01", .without_comm = true, .body = join_over_a_plugin});
}

static void a_public_secret_is_refused(void) {
    rondo_unique_id id;
    setenv("RONDO_ENCRYPT", "1", 1);
    setenv("NCCL_COMM_ID", "127.0.0.1:1", 1);
    CHECK_FAILS(rondo_unique_id_create(&id), RONDO_ERROR_ARGUMENT, "set RONDO_SECRET");
}

static void check_config_is_refused(ncclEncryptionConfig_t config, const char *part) {
    CHECK(ncclSetEncryption(&config) == ncclInvalidArgument);
    CHECK_CONTAINS(ncclGetLastError(NULL), part);
}

static void a_bad_config_is_refused(void) {
    ncclEncryptionConfig_t config = NCCL_ENCRYPTION_CONFIG_INITIALIZER;
    CHECK(sizeof config == 32 && offsetof(ncclEncryptionConfig_t, psk) == 24);
    config.mode = 2;
    check_config_is_refused(config, "mode is 2");
    config.mode = NCCL_ENCRYPTION_MODE_PSK;
    check_config_is_refused(config, "psk is NULL");
    config.psk = &KEY[1];
    check_config_is_refused(config, "has 31 bytes");
    config.magic = 0;
    check_config_is_refused(config, "NCCL_ENCRYPTION_CONFIG_INITIALIZER");
}

/* ---- In a handler that runs after the library's own ---- */

static struct rank exiting;

static void communicate_at_exit(void) {
    char byte = 0;
    check_usable(exiting.comm);
    CHECK_FAILS(exiting.rank == 0 ? rondo_send(exiting.comm, &byte, 1, RONDO_INT8, 1, NULL)
                                  : rondo_recv(exiting.comm, &byte, 1, RONDO_INT8, 0, NULL),
                RONDO_ERROR_PEER, "this process is exiting");
    CHECK_OK(rondo_comm_destroy(exiting.comm));
    _exit(0); /* OpenSSL's objects are not freed this late, which LeakSanitizer would report */
}

static void leave_the_rest_to_a_handler(struct rank *rank) {
    CHECK(atexit(communicate_at_exit) == 0);
    exiting = *rank;
    CHECK_OK(rondo_comm_create(&exiting.comm, &rank->id, rank->rank, 2, RONDO_DEVICE_HOST, NULL));
    check_usable(exiting.comm);
}

static void at_exit_only_new_connections_fail(void) {
    setenv("RONDO_ENCRYPT", "1", 1);
    run_job(&(struct job){
        .size = 2, .hosts = "01", .without_comm = true, .body = leave_the_rest_to_a_handler});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(without_encryption_all_is_seen),
        CASE(a_key_hides_data_and_control_traffic),
        CASE(so_does_the_setting),
        CASE(results_are_the_references),
        CASE(a_changed_byte_of_data_names_the_link),
        CASE(a_changed_byte_of_control_traffic_names_the_link),
        CASE(a_wrong_key_names_the_link),
        CASE(all_hosts_must_ask_for_it),
        CASE(the_ranks_of_a_host_must_agree_too),
        CASE(a_plugin_is_refused),
        CASE(a_public_secret_is_refused),
        CASE(a_bad_config_is_refused),
        CASE_ON_CLOCK(at_exit_only_new_connections_fail),
    };
    return RUN_CASES(cases, argc, argv);
}
