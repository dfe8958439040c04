/* What the monitor makes of a real connection on loopback. */
#include "socket/tcp.h"
#include "support/expect.h"

#include <linux/filter.h>
#include <netinet/tcp.h>

struct pair {
    int sender;
    int receiver;
};

static struct pair connect_pair(void) {
    union address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address.v4;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &address.any, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address.any, &length) == 0);
    struct pair pair = {.sender = socket(AF_INET, SOCK_STREAM, 0)};
    CHECK(connect(pair.sender, &address.any, length) == 0);
    pair.receiver = accept(listener, NULL, NULL);
    tcp_configure(pair.sender);
    tcp_configure(pair.receiver);
    return pair;
}

static struct tcp_info info_of(int socket) {
    struct tcp_info info;
    socklen_t length = sizeof info;
    CHECK(getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &length) == 0);
    return info;
}

static void drop_all_that_comes(int socket) {
    struct sock_filter drop = BPF_STMT(BPF_RET | BPF_K, 0);
    const struct sock_fprog program = {.len = 1, .filter = &drop};
    CHECK(setsockopt(socket, SOL_SOCKET, SO_ATTACH_FILTER, &program, sizeof program) == 0);
}

static enum tcp_health check_later(struct tcp_tracker *monitor, int socket) {
    clock_sleep(TCP_CHECK_EVERY);
    return tcp_tracker_check(monitor, socket);
}

static void a_lost_probe_of_a_late_reader_is_no_stall_while_that_is_heard(void) {
    const struct pair pair = connect_pair();
    static const char data[1 << 16];
    while (send(pair.sender, data, sizeof data, MSG_DONTWAIT) > 0) {
    }
    CHECK_EVENTUALLY(tcp_state_of(pair.sender).backlog == BACKLOG_HELD &&
                     info_of(pair.sender).tcpi_unacked == 0);
    drop_all_that_comes(pair.receiver);
    CHECK_EVENTUALLY(info_of(pair.sender).tcpi_probes > 0);

    struct tcp_tracker monitor;
    tcp_tracker_start(&monitor, pair.sender, SECOND);
    for (int check = 0; check < 15; check++) {
        CHECK_EQUAL(check_later(&monitor, pair.sender), HEALTH_GOOD);
    }
    const int off = 0;
    CHECK(setsockopt(pair.receiver, SOL_SOCKET, SO_KEEPALIVE, &off, sizeof off) == 0);
    CHECK_EVENTUALLY(check_later(&monitor, pair.sender) != HEALTH_GOOD);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_lost_probe_of_a_late_reader_is_no_stall_while_that_is_heard),
    };
    return RUN_CASES(cases, argc, argv);
}
