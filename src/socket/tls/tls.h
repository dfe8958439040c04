/*
 * TLS 1.3 with a pre-shared key, on a connected, non-blocking socket that stays its owner's.
 *
 * A byte counts as sent only once the kernel has its whole record. So nothing that a caller takes
 * for sent is held here, and a finished send needs no flush. The end of a connection is the
 * socket's own: what travels inside has lengths, so a cut is never taken for a whole message.
 *
 * Any threads may send and receive at once. All else needs the network thread's lock, which keeps
 * it apart from a fork, unless it says otherwise.
 */
#pragma once

#include "config/settings.h"

#include <errno.h>
#include <stdint.h>
#include <sys/uio.h>

enum {
    TLS_ERROR = EBADMSG /* the errno of a connection on which TLS has failed, for good */
};

/* Follows the name of a link. */
#define TLS_ERROR_TEXT " failed TLS's check: something on the way has changed its bytes"

/* Gives why TLS cannot be had, or NULL. All else may be called only after NULL. It needs no lock.
 */
const char *tls_problem(void);

/* From then on no connection can be made, but those that exist go on. It needs no lock. */
bool tls_process_is_exiting(void);

/* HMAC-SHA-256. It needs no lock. */
bool tls_derive(const uint8_t key[ENCRYPTION_KEY_BYTES], const void *data, size_t bytes,
                uint8_t derived[ENCRYPTION_KEY_BYTES]);

struct tls;

/* The other end must have the same key and `context`. NULL if memory is short, or at exit. */
struct tls *tls_new(int socket, bool is_client, const uint8_t key[ENCRYPTION_KEY_BYTES],
                    const void *context, size_t context_bytes);

/* Sets *tls to NULL, and does nothing if it is. */
void tls_free(struct tls **tls);

/*
 * The handshake ends with an answer of a few bytes from the server. These three never read past
 * it. They give false with errno set: to EAGAIN until more has come, to TLS_ERROR if the keys
 * differ or a byte was changed, and to 0 if the peer hung up.
 */
bool tls_shake_hands(struct tls *tls);
bool tls_answer(struct tls *tls, const void *answer, size_t bytes);
bool tls_await_answer(struct tls *tls, void *answer, size_t bytes); /* it shakes hands first */

/*
 * As sendmsg, though it may take only a part when the socket has room for more. The next call must
 * begin with the bytes that this one did not take.
 */
ssize_t tls_send(struct tls *tls, const struct iovec *parts, size_t part_count);

/* As recvmsg. It reads ahead, so the socket tells of more only after this has given EAGAIN. */
ssize_t tls_receive(struct tls *tls, const struct iovec *parts, size_t part_count);

/* About how much it has read ahead. It is 0 only if tls_receive would need the socket. */
size_t tls_unread_bytes(const struct tls *tls);

/* Whether it has encrypted anything that the kernel has yet to take. */
bool tls_has_unsent_bytes(const struct tls *tls);
