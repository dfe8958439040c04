/* A dial, against a listener that the test plays by hand. */
#include "socket/dial.h"
#include "support/harness.h"
#include "util/clock.h"

#include <stdatomic.h>
#include <unistd.h>

static _Atomic int64_t first_report = -1;

static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    (void)owner;
    (void)tried;
    int64_t none = -1;
    atomic_compare_exchange_strong(&first_report, &none, failing_for > 0 ? failing_for : 0);
}

static int listen_on_loopback(struct address_list *address_list) {
    union address address = {
        .v4 = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)}};
    socklen_t length = sizeof address.v4;
    const int listener = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(listener >= 0);
    CHECK(bind(listener, &address.any, length) == 0 && listen(listener, 1) == 0);
    CHECK(getsockname(listener, &address.any, &length) == 0);
    address_list->port = ntohs(address.v4.sin_port);
    address_list_add(address_list, &address.any);
    return listener;
}

static void a_stop_in_mid_handshake_is_not_counted_as_failing(void) {
    static const struct interfaces none;
    struct dial_order order = {.own = &none, .on_failure = on_failure};
    const int listener = listen_on_loopback(&order.address_list);
    struct dial *dial;
    loop_lock();
    CHECK(loop_hold() == RONDO_OK && dial_start(&order, &dial) == RONDO_OK);
    loop_unlock();

    const int caller = accept(listener, NULL, NULL);
    CHECK(caller >= 0);
    struct handshake handshake = {.challenge.magic = HANDSHAKE_MAGIC};
    CHECK(handshake_send(caller, &handshake.challenge, sizeof handshake.challenge));
    CHECK(recv(caller, &handshake.hello, sizeof handshake.hello, MSG_WAITALL) > 0);
    clock_sleep(50 * MILLISECOND);
    const int64_t hung_up_at = clock_now();
    close(caller);
    while (atomic_load(&first_report) < 0) {
        clock_sleep(MILLISECOND);
    }
    CHECK(atomic_load(&first_report) <= clock_now() - hung_up_at);

    loop_lock();
    dial_cancel(&dial);
    loop_release();
    loop_unlock();
    close(listener);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(a_stop_in_mid_handshake_is_not_counted_as_failing),
    };
    return RUN_CASES(cases, argc, argv);
}
