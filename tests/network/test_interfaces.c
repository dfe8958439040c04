/* Which interface data takes, and which addresses are found, on hosts that have many. */
#include "support/capture.h"
#include "support/expect.h"
#include "support/namespaces.h"

#include <linux/capability.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    HOST = RONDO_DEVICE_HOST,
    BULK_BYTES = 4 << 20
};

static rondo_unique_id *shared_id;

static rondo_status join(struct rank *rank) {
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
    CHECK_OK(join(rank));
    check_usable(rank->comm);
}

/* ---- The named interface ---- */

static void drop_capabilities(void) {
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[_LINUX_CAPABILITY_U32S_3] = {0};
    CHECK(syscall(SYS_capset, &header, none) == 0);
}

/* The late rank takes the call, so each sends on a connection that it made and one that it took. */
static void send_both_ways(struct rank *rank) {
    for (int turn = 0; turn < 2; turn++) {
        sleep_milliseconds(rank->rank == 1 ? 50 : 0);
        void *data = rank->workspace.base;
        const int peer = 1 - rank->rank;
        CHECK_OK(rank->rank == turn
                     ? rondo_send(rank->comm, data, BULK_BYTES, RONDO_INT8, peer, NULL)
                     : rondo_recv(rank->comm, data, BULK_BYTES, RONDO_INT8, peer, NULL));
        rank_barrier(rank);
    }
}

static void use_only_eth1(struct rank *rank) {
    const bool *is_privileged = rank->argument;
    if (!*is_privileged) {
        drop_capabilities();
    }
    CHECK_OK(join(rank));
    const uint64_t before[] = {hosts_bytes_sent("eth0"), hosts_bytes_sent("eth1")};
    send_both_ways(rank);
    CHECK(hosts_bytes_sent("eth0") - before[0] < BULK_BYTES / 1000);
    CHECK(hosts_bytes_sent("eth1") - before[1] >= BULK_BYTES);
}

/* The routes prefer eth0, which came first. */
static void put_eth1_in_eth0s_subnet(int prefix) {
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host,
                  "ip address flush dev eth1 scope global; "
                  "ip address add 10.77.0.10%c/%d dev eth1; ip address add fd77::10%c/64 dev eth1",
                  *host, prefix, *host);
    }
}

static void the_named_nic_carries_the_data_in_a_shared_subnet(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    setenv("NCCL_SOCKET_IFNAME", "=eth1,switch0", 1);
    put_eth1_in_eth0s_subnet(24);
    run_on("01", use_only_eth1, &(bool){true});
    run_on("01", use_only_eth1, &(bool){false});
    put_eth1_in_eth0s_subnet(16);
    setenv("NCCL_SOCKET_IFNAME", "^eth0", 1);
    run_on("01", use_only_eth1, &(bool){false});
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    run_on("01", use_only_eth1, &(bool){false});
}

/* Gloo takes whole names, so "eth" names nothing. */
static void gloos_setting_counts_if_nccls_is_unset(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    setenv("GLOO_SOCKET_IFNAME", "eth,eth1,switch0", 1);
    run_on("01", use_only_eth1, &(bool){true});
    setenv("GLOO_SOCKET_IFNAME", "eth0", 1);
    setenv("NCCL_SOCKET_IFNAME", "eth1,switch0", 1);
    run_on("01", use_only_eth1, &(bool){true});
}

static void put_both_nics_on_one_switch(void) {
    hosts_make("01");
    hosts_add_second_nics("01");
    hosts_run(SWITCH, "ip link set second0 master switch0; ip link set second1 master switch0");
    put_eth1_in_eth0s_subnet(24);
    setenv("NCCL_SOCKET_IFNAME", "=eth1,switch0", 1);
    setenv("NCCL_SOCKET_FAMILY", "AF_INET", 1);
}

static void the_named_nic_carries_the_data_on_a_shared_switch(void) {
    put_both_nics_on_one_switch();
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host,
                  "cd /proc/sys/net/ipv4/conf/all; echo 1 >arp_ignore; echo 2 >arp_announce");
    }
    run_on("01", use_only_eth1, &(bool){false});
}

static void sum_and_warn_of_detour(struct rank *rank) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    join_and_sum(rank);
    CHECK_CONTAINS(capture_end(capture), "a connection does not use eth1");
}

/* As after eth0 has answered ARP for eth1's address. */
static void a_job_goes_on_where_the_named_nic_cannot_be_heard(void) {
    put_both_nics_on_one_switch();
    for (const char *host = "01"; *host; host++) {
        const char other = *host == '0' ? '1' : '0';
        hosts_run(*host,
                  "ip link set eth0 address 02:00:00:00:00:0%c; for nic in eth0 eth1; do "
                  "ip neighbour replace 10.77.0.10%c lladdr 02:00:00:00:00:0%c dev $nic; done",
                  *host, other, other);
    }
    run_on("01", sum_and_warn_of_detour, NULL);
}

/* ---- An absent interface ---- */

static void sum_and_warn(struct rank *rank) {
    const struct capture capture = capture_begin(STDERR_FILENO);
    join_and_sum(rank);
    CHECK_CONTAINS(capture_end(capture), rank->argument);
}

static void an_absent_interface_is_only_a_warning_on_one_host(void) {
    hosts_make("0");
    setenv("NCCL_SOCKET_IFNAME", "switch0", 1);
    run_on("00", sum_and_warn, "NCCL_SOCKET_IFNAME (\"switch0\")");
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("GLOO_SOCKET_IFNAME", "switch0", 1);
    run_on("00", sum_and_warn, "GLOO_SOCKET_IFNAME (\"switch0\")");
    unsetenv("GLOO_SOCKET_IFNAME");
    hosts_run('0', "ip -6 address flush dev eth0; ip -6 address flush dev lo");
    setenv("NCCL_SOCKET_FAMILY", "AF_INET6", 1);
    run_on("00", sum_and_warn, "NCCL_SOCKET_FAMILY (AF_INET6)");
}

static void join_while_one_lacks_the_interface(struct rank *rank) {
    const int *culprit = rank->argument;
    if (rank->rank == *culprit) {
        setenv("NCCL_SOCKET_IFNAME", "ib", 1);
    }
    CHECK_FAILS(join(rank), rank->rank == *culprit ? RONDO_ERROR_SYSTEM : RONDO_ERROR_PEER,
                "no network interface is up that NCCL_SOCKET_IFNAME (\"ib\")");
    rank_barrier(rank);
}

static void on_several_hosts_every_rank_hears_of_an_absent_interface(void) {
    hosts_make("01");
    for (int culprit = 0; culprit < 3; culprit++) {
        run_on("011", join_while_one_lacks_the_interface, &culprit);
    }
}

/* ---- Many addresses ---- */

/* They look as good as eth0, and come before it. */
static void add_private_nics(char host) {
    hosts_run(host,
              "for n in $(seq 40); do echo link add a$n index $((n + 100)) up type veth peer name "
              "b$n; echo link set b$n up; echo address add 10.1%c.$n.1/24 dev a$n; "
              "echo address add fd1%c:$n::1/64 dev a$n; done | ip -batch -",
              host, host);
}

static void add_last_nic(char host, const char *address) {
    hosts_run(host,
              "ip address flush dev eth0 scope global; ip link add last index 999 link eth0 up "
              "type macvlan; ip address add %s dev last",
              address);
}

static void a_shared_subnet_is_found_among_many(void) {
    hosts_make("01");
    add_private_nics('0');
    add_private_nics('1');
    add_last_nic('0', "10.77.0.1/24");
    add_last_nic('1', "10.77.0.2/24");
    run_on("0011", join_and_sum, NULL);
    hosts_run('0', "ip -4 address flush dev last; ip address add fd77::1/64 dev last");
    hosts_run('1', "ip -4 address flush dev last; ip address add fd77::2/64 dev last");
    run_on("01", join_and_sum, NULL);
}

static void a_routed_address_is_found_among_many(void) {
    hosts_make("01");
    add_private_nics('0');
    add_private_nics('1');
    add_last_nic('0', "10.80.0.1/24");
    add_last_nic('1', "10.81.0.1/24");
    hosts_run(SWITCH, "ip address add 10.80.0.254/24 dev switch0; "
                      "ip address add 10.81.0.254/24 dev switch0; cd /proc/sys/net/ipv4; "
                      "echo 1 >ip_forward; echo 0 | tee conf/*/send_redirects >/dev/null");
    hosts_run('0', "ip route add 10.81.0.0/24 via 10.80.0.254");
    hosts_run('1', "ip route add 10.80.0.0/24 via 10.81.0.254");
    run_on("01", join_and_sum, NULL);
}

/* ---- Behind a NAT ---- */

static void offer_public_address(struct rank *rank) {
    setenv("RONDO_PUBLIC_ADDRESS", rank->rank == 0 ? "10.77.0.1" : "10.77.0.2", 1);
    join_and_sum(rank);
}

/* As in two containers: both have one private address, and no interface has the public one. */
static void a_public_address_is_offered(void) {
    hosts_make("01");
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host,
                  "ip address flush dev eth0; ip address add 172.17.0.2/16 dev eth0; "
                  "ip route add local 10.77.0.%c dev eth0; "
                  "ip route add 10.77.0.0/24 dev eth0 src 10.77.0.%c",
                  *host + 1, *host + 1);
    }
    run_on("01", offer_public_address, NULL);
    rondo_unique_id id;
    setenv("RONDO_PUBLIC_ADDRESS", "10.77.0.1:5000", 1);
    CHECK_FAILS(rondo_unique_id_create(&id), RONDO_ERROR_ARGUMENT, "RONDO_PUBLIC_ADDRESS names");
}

/* ---- An address that cannot be reached ---- */

static void wait_and_say_where(struct rank *rank) {
    setenv("RONDO_INIT_TIMEOUT", "9", 1);
    setenv("RONDO_PORTS", "6000", 1);
    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_comm_config nonblocking = {.size = sizeof nonblocking, .nonblocking = 1};
    if (rank->rank == 0) {
        CHECK_OK(rondo_unique_id_create(shared_id));
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        rondo_comm_create(&rank->comm, shared_id, 1, 2, HOST, &nonblocking);
        CHECK_EVENTUALLY(lseek(STDERR_FILENO, 0, SEEK_CUR) > 0);
        rondo_comm_abort(rank->comm);
        rank->comm = NULL;
        CHECK_CONTAINS(capture_end(capture), "goes on calling 10.77.0.1:6000 (no answer yet)");
    }
    rank_barrier(rank);
}

static void a_rank_soon_says_where_it_is_calling(void) {
    hosts_make("01");
    hosts_run('0', "ip route add blackhole 10.77.0.2; ip route add blackhole fd77::2");
    run_on("01", wait_and_say_where, NULL);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(the_named_nic_carries_the_data_in_a_shared_subnet),
        CASE(gloos_setting_counts_if_nccls_is_unset),
        CASE(the_named_nic_carries_the_data_on_a_shared_switch),
        CASE(a_job_goes_on_where_the_named_nic_cannot_be_heard),
        CASE(an_absent_interface_is_only_a_warning_on_one_host),
        CASE(on_several_hosts_every_rank_hears_of_an_absent_interface),
        CASE(a_shared_subnet_is_found_among_many),
        CASE(a_routed_address_is_found_among_many),
        CASE(a_public_address_is_offered),
        CASE_ON_CLOCK(a_rank_soon_says_where_it_is_calling),
    };
    return RUN_CASES(cases, argc, argv);
}
