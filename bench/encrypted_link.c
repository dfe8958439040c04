/*
 * Times encrypted sends from one rank to another over loopback, in turns with a plain OpenSSL
 * stream between the same two processes. Both have one thread at each end, TLS 1.3 and AES-128-GCM.
 */
#include "support/ranks.h"
#include "util/clock.h"

#include <netinet/in.h>
#include <openssl/ssl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    BYTES = 16 << 20,
    SENDS = 32,
    ROUNDS = 9,
    KEY_BYTES = 32
};

static unsigned give_server_key(SSL *ssl, const char *identity, unsigned char *key, unsigned room) {
    (void)ssl;
    (void)identity;
    CHECK(room >= KEY_BYTES);
    memset(key, 1, KEY_BYTES);
    return KEY_BYTES;
}

static unsigned give_client_key(SSL *ssl, const char *hint, char *identity, unsigned identity_room,
                                unsigned char *key, unsigned room) {
    (void)hint;
    snprintf(identity, identity_room, "bench");
    return give_server_key(ssl, identity, key, room);
}

/* Rank 1 listens, and tells rank 0 where. */
static int open_socket(const struct rank *rank) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr.s_addr = htonl(INADDR_LOOPBACK)};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t length = sizeof address;
    const int end = socket(AF_INET, SOCK_STREAM, 0);
    CHECK(rank->rank == 0 || (bind(end, any, length) == 0 && listen(end, 1) == 0 &&
                              getsockname(end, any, &length) == 0));
    CHECK_OK(rondo_broadcast(rank->comm, any, any, length, RONDO_INT8, 1, NULL));
    CHECK(rank->rank == 1 || connect(end, any, length) == 0);
    return rank->rank == 1 ? accept(end, NULL, NULL) : end;
}

static SSL *open_stream(const struct rank *rank) {
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    CHECK(context && SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) &&
          SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256"));
    SSL_CTX_set_psk_client_callback(context, give_client_key);
    SSL_CTX_set_psk_server_callback(context, give_server_key);
    SSL *ssl = SSL_new(context);
    SSL_CTX_free(context);
    CHECK(ssl && SSL_set_fd(ssl, open_socket(rank)));
    CHECK((rank->rank == 0 ? SSL_connect(ssl) : SSL_accept(ssl)) == 1);
    return ssl;
}

/* Through Rondo if `stream` is NULL. */
static void move(const struct rank *rank, SSL *stream) {
    char *data = rank->workspace.base;
    if (!stream) {
        CHECK_OK(rank->rank == 0 ? rondo_send(rank->comm, data, BYTES, RONDO_INT8, 1, NULL)
                                 : rondo_recv(rank->comm, data, BYTES, RONDO_INT8, 0, NULL));
        return;
    }
    for (int done = 0, moved; done < BYTES; done += moved) {
        moved = rank->rank == 0 ? SSL_write(stream, data + done, BYTES - done)
                                : SSL_read(stream, data + done, BYTES - done);
        CHECK(moved > 0);
    }
}

static double gigabytes_a_second(const struct rank *rank, SSL *stream) {
    char *data = rank->workspace.base;
    for (int i = 0; i < BYTES; i++) {
        data[i] = (char)(rank->rank == 0 ? i % 251 : 0);
    }
    rank_barrier(rank);
    const int64_t began = clock_now();
    for (int i = 0; i < SENDS; i++) {
        move(rank, stream);
    }
    rank_barrier(rank);
    const int64_t nanoseconds = clock_now() - began;
    for (int i = 0; i < BYTES; i++) {
        CHECK(data[i] == (char)(i % 251));
    }
    return (double)SENDS * BYTES / (double)nanoseconds;
}

static int compare(const void *one, const void *other) {
    const double difference = *(const double *)one - *(const double *)other;
    return (difference > 0) - (difference < 0);
}

static void measure(struct rank *rank) {
    SSL *stream = open_stream(rank);
    double shares[ROUNDS];
    for (int round = 0; round < ROUNDS; round++) {
        const double stream_rate = gigabytes_a_second(rank, stream);
        const double rate = gigabytes_a_second(rank, NULL);
        shares[round] = 100 * rate / stream_rate;
        if (rank->rank == 0) {
            printf("OpenSSL %.2f GB/s, Rondo %.2f GB/s: %.0f%%\n", stream_rate, rate,
                   shares[round]);
        }
    }
    qsort(shares, ROUNDS, sizeof *shares, compare);
    if (rank->rank == 0) {
        printf("median: %.0f%%, with %s\n", shares[ROUNDS / 2], OpenSSL_version(OPENSSL_VERSION));
    }
    SSL_free(stream);
}

int main(void) {
    setenv("RONDO_ENCRYPT", "1", 1);
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_IFNAME", "=lo", 1);
    setenv("NCCL_SOCKET_NTHREADS", "0", 1);
    run_job(&(struct job){.size = 2, .hosts = "01", .workspace_bytes = BYTES, .body = measure});
    return 0;
}
