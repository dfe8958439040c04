/* When a control connection counts as having worked, on loopback. */
#include "peers/remote/control.h"
#include "support/expect.h"

static char data[1 << 16];

/* It first sends until some bytes must wait for the reader. */
static bool has_worked_while_busy(struct control *control) {
    while (send(control->watched.socket, data, sizeof data, MSG_DONTWAIT) > 0) {
    }
    CHECK(tcp_state_of(control->watched.socket).backlog != BACKLOG_NONE);
    control_check_health(control);
    return control_has_worked(control);
}

static void a_connection_that_is_never_at_rest_has_worked_all_the_same(void) {
    union address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address.v4;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(bind(listener, &address.any, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address.any, &length) == 0);
    static struct control control;
    const int sender = control.watched.socket = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(connect(sender, &address.any, length) == 0);
    const int receiver = accept(listener, NULL, NULL);
    tcp_tracker_start(&control.tracker, sender, 0);

    CHECK(!has_worked_while_busy(&control));
    CHECK(!has_worked_while_busy(&control));
    while (tcp_state_of(sender).backlog != BACKLOG_NONE) {
        recv(receiver, data, sizeof data, MSG_DONTWAIT);
    }
    CHECK(has_worked_while_busy(&control));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_connection_that_is_never_at_rest_has_worked_all_the_same),
    };
    return RUN_CASES(cases, argc, argv);
}
