#include "socket/handshake.h"

#include "socket/siphash.h"
#include "socket/tcp.h"

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

static size_t bytes_before(const struct handshake *handshake, const uint64_t *proof) {
    return (size_t)((const char *)proof - (const char *)handshake);
}

bool handshake_mix_in_key(uint64_t secret[2], const struct encryption *encryption) {
    uint8_t derived[ENCRYPTION_KEY_BYTES];
    if (!tls_derive(encryption->key, secret, 2 * sizeof *secret, derived)) {
        return false;
    }
    memcpy(secret, derived, 2 * sizeof *secret);
    return true;
}

void handshake_prove(struct handshake *handshake, uint64_t proof[2], const uint64_t secret[2]) {
    siphash(secret, handshake, bytes_before(handshake, proof), proof);
}

bool handshake_is_proven(const struct handshake *handshake, const uint64_t proof[2],
                         const uint64_t secret[2]) {
    uint64_t expected[2];
    siphash(secret, handshake, bytes_before(handshake, proof), expected);
    return ((expected[0] ^ proof[0]) | (expected[1] ^ proof[1])) == 0;
}

struct tls *handshake_start_tls(const struct handshake *handshake, int socket, bool is_caller,
                                const uint64_t secret[2], const struct encryption *encryption) {
    uint8_t context[offsetof(struct handshake, answer) + 2 * sizeof *secret];
    memcpy(mempcpy(context, handshake, offsetof(struct handshake, answer)), secret,
           2 * sizeof *secret);
    return tls_new(socket, is_caller, encryption->key, context, sizeof context);
}

enum progress handshake_receive(int socket, void *part, size_t bytes, size_t *received) {
    errno = 0;
    const ssize_t count = recv(socket, (char *)part + *received, bytes - *received, 0);
    if (count <= 0) {
        return count < 0 && tcp_would_block() ? PROGRESS_PARTIAL : PROGRESS_FAILED;
    }
    *received += (size_t)count;
    return *received == bytes ? PROGRESS_COMPLETE : PROGRESS_PARTIAL;
}

bool handshake_send(int socket, const void *part, size_t bytes) {
    return send(socket, part, bytes, MSG_NOSIGNAL) == (ssize_t)bytes;
}
