/* TLS on a pair of local sockets, between which the test carries the bytes. */
#include "socket/tls/tls.h"
#include "support/harness.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

struct pair {
    int sockets[2];
    struct tls *client;
    struct tls *server;
};

static const uint8_t key[ENCRYPTION_KEY_BYTES] = {1, 2, 3};

static struct pair pair_new(const uint8_t *server_key, const char *server_context) {
    CHECK_THAT(!tls_problem(), "%s", tls_problem());
    struct pair pair;
    CHECK(socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, pair.sockets) == 0);
    pair.client = tls_new(pair.sockets[0], true, key, "job", 3);
    pair.server = tls_new(pair.sockets[1], false, server_key, server_context, 3);
    CHECK(pair.client && pair.server);
    char answer = 0;
    CHECK(!tls_await_answer(pair.client, &answer, 1) && errno == EAGAIN);
    return pair;
}

static struct pair pair_connect(void) {
    const struct pair pair = pair_new(key, "job");
    char answer = 0;
    CHECK(!tls_shake_hands(pair.server) && errno == EAGAIN);
    CHECK(!tls_await_answer(pair.client, &answer, 1) && errno == EAGAIN);
    CHECK(tls_shake_hands(pair.server) && tls_answer(pair.server, "y", 1));
    CHECK(tls_await_answer(pair.client, &answer, 1) && answer == 'y');
    return pair;
}

static void pair_free(struct pair *pair) {
    tls_free(&pair->client);
    tls_free(&pair->server);
    close(pair->sockets[0]);
    close(pair->sockets[1]);
}

static ssize_t send_on(struct tls *tls, const void *from, size_t bytes) {
    return tls_send(tls, &(struct iovec){(void *)from, bytes}, 1);
}

static ssize_t receive_on(struct tls *tls, void *to, size_t bytes) {
    return tls_receive(tls, &(struct iovec){to, bytes}, 1);
}

static void check_refused(const uint8_t *server_key, const char *server_context) {
    struct pair pair = pair_new(server_key, server_context);
    char answer;
    CHECK(!tls_shake_hands(pair.server) && errno == TLS_ERROR);
    CHECK(!tls_await_answer(pair.client, &answer, 1) && errno == TLS_ERROR);
    pair_free(&pair);
}

static void both_ends_refuse_another_key_or_context(void) {
    check_refused((uint8_t[ENCRYPTION_KEY_BYTES]){1, 2, 3, [31] = 1}, "job");
    check_refused(key, "jog");
}

/* Bytes that lie unread at a close would turn it into a reset. */
static void the_handshake_leaves_nothing_unread(void) {
    struct pair pair = pair_connect();
    char byte;
    CHECK(recv(pair.sockets[0], &byte, 1, 0) < 0 && recv(pair.sockets[1], &byte, 1, 0) < 0);
    pair_free(&pair);
}

/* A changed length must not leave the receiver waiting either. */
static void any_changed_byte_fails_both_ends(void) {
    for (ssize_t place = 0, wire_bytes = 1; place < wire_bytes; place++) {
        struct pair pair = pair_connect();
        char wire[256];
        CHECK_EQUAL(send_on(pair.client, "abc", 3), 3);
        wire_bytes = recv(pair.sockets[1], wire, sizeof wire, 0);
        CHECK(wire_bytes > 3 + 16);
        wire[place] ^= 0x20;
        CHECK_EQUAL(send(pair.sockets[0], wire, (size_t)wire_bytes, 0), wire_bytes);
        CHECK_THAT(receive_on(pair.server, wire, sizeof wire) < 0 && errno == TLS_ERROR,
                   "byte %zd was changed", place);
        CHECK(receive_on(pair.client, wire, sizeof wire) < 0 && errno == TLS_ERROR);
        pair_free(&pair);
    }
}

/* So a sender may leave after its last send, and never waits for what its peer already has. */
static void what_counts_as_sent_is_what_can_be_received(void) {
    static char sent[1 << 20];
    static char received[sizeof sent + 5000];
    for (size_t i = 0; i < sizeof sent; i++) {
        sent[i] = (char)(i % 251);
    }
    struct pair pair = pair_connect();
    CHECK(setsockopt(pair.sockets[0], SOL_SOCKET, SO_SNDBUF, &(int){23000}, sizeof(int)) == 0);
    size_t sent_bytes = 0;
    size_t received_bytes = 0;
    int times_held = 0;
    while (sent_bytes < sizeof sent) {
        const size_t rest = sizeof sent - sent_bytes;
        const size_t first = rest < 40 ? rest : 40;
        const struct iovec parts[] = {
            {sent + sent_bytes, first}, {NULL, 0}, {sent + sent_bytes + first, rest - first}};
        ssize_t moved = tls_send(pair.client, parts, LENGTH(parts));
        CHECK(moved > 0 || errno == EAGAIN);
        sent_bytes += moved > 0 ? (size_t)moved : 0;
        times_held += tls_has_unsent_bytes(pair.client);
        while ((moved = receive_on(pair.server, received + received_bytes, 5000)) > 0) {
            received_bytes += (size_t)moved;
        }
        CHECK_EQUAL(received_bytes, sent_bytes);
        CHECK_EQUAL(tls_unread_bytes(pair.server), 0);
    }
    CHECK(times_held > 0 && !tls_has_unsent_bytes(pair.client));
    CHECK(memcmp(sent, received, sizeof sent) == 0);
    pair_free(&pair);
}

static void the_end_comes_after_the_last_byte_and_in_one_direction(void) {
    struct pair pair = pair_connect();
    char byte;
    CHECK_EQUAL(send_on(pair.client, "ab", 2), 2);
    shutdown(pair.sockets[0], SHUT_WR);
    CHECK(receive_on(pair.server, &byte, 1) == 1 && tls_unread_bytes(pair.server) > 0);
    CHECK(receive_on(pair.server, &byte, 1) == 1 && byte == 'b');
    CHECK_EQUAL(receive_on(pair.server, &byte, 1), 0);
    CHECK_EQUAL(send_on(pair.server, "c", 1), 1);
    CHECK(receive_on(pair.client, &byte, 1) == 1 && byte == 'c');
    pair_free(&pair);
}

/* The message that changes them makes one record's bytes longer than the others'. */
static void keys_change_on_a_long_connection(void) {
    struct pair pair = pair_connect();
    ssize_t usual_bytes = 0;
    int changes = 0;
    for (int i = 0; i < 66000; i++) {
        char wire[256];
        int received = -1;
        CHECK_EQUAL(send_on(pair.client, &i, sizeof i), sizeof i);
        const ssize_t wire_bytes = recv(pair.sockets[1], wire, sizeof wire, MSG_PEEK);
        usual_bytes = i == 0 ? wire_bytes : usual_bytes;
        changes += wire_bytes > usual_bytes;
        CHECK(receive_on(pair.server, &received, sizeof received) > 0 && received == i);
    }
    CHECK_EQUAL(changes, 1);
    pair_free(&pair);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(both_ends_refuse_another_key_or_context),
        CASE(the_handshake_leaves_nothing_unread),
        CASE(any_changed_byte_fails_both_ends),
        CASE(what_counts_as_sent_is_what_can_be_received),
        CASE(the_end_comes_after_the_last_byte_and_in_one_direction),
        CASE(keys_change_on_a_long_connection),
    };
    return RUN_CASES(cases, argc, argv);
}
