/*
 * How a connection opens. The listener sends a challenge, the caller a hello, and the listener an
 * answer. Each of the last two carries a proof: a hash, keyed by the job's secret, of all that came
 * before it. Both sides bring a fresh number, so no proof can be used again. No lock is needed.
 *
 * With encryption the first answer only calls for TLS, and the true one comes inside it. TLS's key
 * depends on the challenge and the hello, so nobody can change those either.
 */
#pragma once

#include "socket/tls/tls.h"

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define HANDSHAKE_MAGIC UINT64_C(0x3170636f646e6f52) /* "Rondocp1" */

enum service_kind {
    SERVICE_ROOT,
    SERVICE_OVERLAY,
    SERVICE_LINKS
};

/* What is called. One listener serves all of a process's. */
struct service_name {
    uint64_t comm[2];
    int32_t rank;
    uint32_t kind;
};

enum call_protection {
    CALL_IN_THE_CLEAR,
    CALL_WITH_TLS,
    /*
     * From one who encrypts, if the hello says all. It must pass where TLS's larger packets are
     * lost, so its proofs are keyed by the encryption's key instead. It is never welcomed.
     */
    CALL_IS_NOTICE
};

/* Who calls, and what for. */
struct caller {
    char version[16];
    int32_t rank;
    int32_t rank_count;
    uint32_t use;
    uint32_t channel;
    /* The dial fills in these two. */
    uint32_t uid;
    uint32_t protection;
};

enum answer_kind {
    ANSWER_ABSENT, /* no such service is here, or not now; this one has no proof */
    ANSWER_WELCOME,
    ANSWER_CROSSED, /* the listener is making this very connection, and its attempt stands */
    /* The service is here, but has another key than the caller. These two have no proof either. */
    ANSWER_OTHER_KEY,
    ANSWER_OTHER_USER,
    ANSWER_START_TLS,
    ANSWER_ONE_ENCRYPTS /* and the other does not */
};

struct handshake {
    struct {
        uint64_t magic;
        uint64_t nonce[2];
    } challenge;
    struct {
        uint64_t magic;
        uint64_t nonce[2];
        struct service_name service;
        struct caller caller;
        uint64_t proof[2];
    } hello;
    struct {
        uint64_t kind;
        uint64_t proof[2];
    } answer;
};

/* Turns the job's secret into that for a notice. False if OpenSSL fails. */
bool handshake_mix_in_key(uint64_t secret[2], const struct encryption *encryption);

/* `proof` is one of the two in the handshake. */
void handshake_prove(struct handshake *handshake, uint64_t proof[2], const uint64_t secret[2]);
bool handshake_is_proven(const struct handshake *handshake, const uint64_t proof[2],
                         const uint64_t secret[2]);

/* Once the hello is there. It needs the network thread's lock. NULL if memory is short. */
struct tls *handshake_start_tls(const struct handshake *handshake, int socket, bool is_caller,
                                const uint64_t secret[2], const struct encryption *encryption);

/* Why two ends that know the job's secret could not agree on encryption. */
#define ONLY_ONE_ENCRYPTS "only one end asks for encryption"
#define TLS_KEYS_DIFFER "TLS refused it: the ends have different keys, or a byte was changed"

enum progress {
    PROGRESS_PARTIAL,
    PROGRESS_COMPLETE,
    PROGRESS_FAILED /* errno is 0 if the peer hung up */
};

/* Reads on into one part of a handshake, and never past it. */
enum progress handshake_receive(int socket, void *part, size_t bytes, size_t *received);

/* A new connection always has room for it. */
bool handshake_send(int socket, const void *part, size_t bytes);
