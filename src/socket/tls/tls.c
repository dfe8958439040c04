#include "socket/tls/tls.h"

#include "socket/tcp.h"
#include "socket/tls/openssl.h"
#include "util/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/socket.h>

#define IDENTITY "rondo"

/*
 * After the handshake, each record follows a prefix. TLS can check a record's length only once that
 * many bytes have come, so a changed length would leave the receiver waiting for ever.
 */
struct prefix {
    uint16_t bytes;
    uint16_t complement;
};

enum {
    RECORD_DATA_BYTES = 16384, /* the most that TLS allows */
    /* With its prefix, its header and tag, and a change of keys before it. */
    RECORD_WIRE_BYTES = RECORD_DATA_BYTES + 512,
    RECORDS_AT_ONCE = 8, /* in one system call */
    BUFFER_BYTES = RECORDS_AT_ONCE * RECORD_WIRE_BYTES,
    RECORDS_PER_KEY = 1 << 16 /* RFC 8446 allows AES-GCM about 2^24 */
};

struct buffer {
    size_t start;
    size_t end;
    int error; /* the socket gives it only once */
    char bytes[BUFFER_BYTES];
};

struct unsent_record {
    size_t end; /* in the buffer */
    size_t data_bytes;
};

struct tls {
    pthread_mutex_t lock; /* OpenSSL lets one thread at a time use a connection */
    struct ssl *ssl;
    int socket;
    uint8_t key[ENCRYPTION_KEY_BYTES];
    bool is_established;
    bool has_failed;
    bool has_ended;
    unsigned records_sent;
    struct unsent_record unsent[RECORDS_AT_ONCE];
    int first_unsent;
    int unsent_end;
    size_t record_rest; /* what OpenSSL may yet take from `in` */

    /* These are stored under the lock, and order nothing. */
    atomic_size_t unread_bytes;
    atomic_bool has_unsent_bytes;

    struct buffer *in;
    struct buffer *out;
};

/* ---- OpenSSL's side of the buffers ---- */

/* It never has to wait, so OpenSSL holds no part of a record back. */
static int write_for_openssl(struct bio *bio, const char *from, int bytes) {
    struct buffer *out = ((struct tls *)openssl.BIO_get_data(bio))->out;
    if ((size_t)bytes > BUFFER_BYTES - out->end) {
        return -1;
    }
    memcpy(out->bytes + out->end, from, (size_t)bytes);
    out->end += (size_t)bytes;
    return bytes;
}

/* Keeps the socket's end or error. Gives the number of bytes. */
static size_t read_socket(struct tls *tls, char *to, size_t bytes) {
    const ssize_t received = recv(tls->socket, to, bytes, 0);
    if (received == 0 || (received < 0 && !tcp_would_block())) {
        tls->has_ended = true;
        tls->in->error = received < 0 ? errno : 0;
    }
    return received > 0 ? (size_t)received : 0;
}

/* OpenSSL never hears of the socket's end, which would also end its other direction. */
static int read_for_openssl(struct bio *bio, char *to, int most) {
    struct tls *tls = openssl.BIO_get_data(bio);
    if (tls->is_established) {
        const size_t bytes = min_size((size_t)most, tls->record_rest);
        memcpy(to, tls->in->bytes + tls->in->start, bytes);
        tls->in->start += bytes;
        tls->record_rest -= bytes;
        return bytes > 0 ? (int)bytes : -1;
    }
    openssl.BIO_clear_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    const size_t bytes = read_socket(tls, to, (size_t)most);
    if (bytes == 0) {
        openssl.BIO_set_flags(bio, BIO_FLAGS_READ | BIO_FLAGS_SHOULD_RETRY);
    }
    return bytes > 0 ? (int)bytes : -1;
}

static long control_for_openssl(struct bio *bio, int command, long number, void *pointer) {
    (void)bio;
    (void)number;
    (void)pointer;
    return command == BIO_CTRL_FLUSH;
}

static unsigned give_server_key(struct ssl *ssl, const char *identity, unsigned char *key,
                                unsigned key_room) {
    const struct tls *tls = openssl.BIO_get_data(openssl.SSL_get_rbio(ssl));
    if (key_room < sizeof tls->key || !identity || strcmp(identity, IDENTITY) != 0) {
        return 0;
    }
    memcpy(key, tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned give_client_key(struct ssl *ssl, const char *hint, char *identity,
                                unsigned identity_room, unsigned char *key, unsigned key_room) {
    (void)hint;
    if (identity_room < sizeof IDENTITY) {
        return 0;
    }
    memcpy(identity, IDENTITY, sizeof IDENTITY);
    return give_server_key(ssl, identity, key, key_room);
}

/* ---- What all connections share ---- */

static struct ssl_context *ssl_context;
static struct bio_method *bio_method;
static const char *problem;

/*
 * If the program started OpenSSL first, that frees its tables at exit, while the network thread
 * still runs. Records need none of them, but all else does, and so holds this lock.
 */
static pthread_mutex_t exit_lock = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_exiting;

static void note_exit(void) {
    pthread_mutex_lock(&exit_lock);
    atomic_store(&is_exiting, true);
    pthread_mutex_unlock(&exit_lock);
}

bool tls_process_is_exiting(void) {
    return atomic_load(&is_exiting);
}

/* False, without the lock, if it is too late. */
static bool hold_off_exit(void) {
    pthread_mutex_lock(&exit_lock);
    if (atomic_load(&is_exiting)) {
        pthread_mutex_unlock(&exit_lock);
        return false;
    }
    return true;
}

static void allow_exit(void) {
    openssl.ERR_clear_error(); /* the thread may be the program's, which must not find ours */
    pthread_mutex_unlock(&exit_lock);
}

/*
 * A ticket would lie unread, and turn a close into a reset. Every build of OpenSSL has P-256,
 * and with one group the handshake needs no second try.
 */
static bool make_context(void) {
    struct ssl_context *context = ssl_context = openssl.SSL_CTX_new(openssl.TLS_method());
    if (!context) {
        return false;
    }
    openssl.SSL_CTX_set_psk_client_callback(context, give_client_key);
    openssl.SSL_CTX_set_psk_server_callback(context, give_server_key);
    openssl.SSL_CTX_ctrl(context, SSL_CTRL_MODE, SSL_MODE_AUTO_RETRY, NULL);
    return openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_MIN_PROTO_VERSION, TLS1_3_VERSION, NULL) &&
           openssl.SSL_CTX_ctrl(context, SSL_CTRL_SET_GROUPS_LIST, 0, (char[]){"P-256"}) &&
           openssl.SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") &&
           openssl.SSL_CTX_set_num_tickets(context, 0);
}

static bool make_bio_method(void) {
    bio_method = openssl.BIO_meth_new(BIO_TYPE_SOURCE_SINK, "rondo");
    return bio_method && openssl.BIO_meth_set_write(bio_method, write_for_openssl) &&
           openssl.BIO_meth_set_read(bio_method, read_for_openssl) &&
           openssl.BIO_meth_set_ctrl(bio_method, control_for_openssl);
}

/* Handlers run last first, so ours comes before OpenSSL's. */
static void start(void) {
    problem = openssl_problem();
    if (!problem && !(make_context() && make_bio_method() && atexit(note_exit) == 0)) {
        problem = "OpenSSL, as it is set up here, has no TLS 1.3 with AES-128-GCM and P-256";
        openssl.ERR_clear_error();
    }
}

const char *tls_problem(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    return problem;
}

bool tls_derive(const uint8_t key[ENCRYPTION_KEY_BYTES], const void *data, size_t bytes,
                uint8_t derived[ENCRYPTION_KEY_BYTES]) {
    return !atomic_load(&is_exiting) &&
           openssl.EVP_Q_mac(NULL, "HMAC", NULL, "SHA256", NULL, key, ENCRYPTION_KEY_BYTES, data,
                             bytes, derived, ENCRYPTION_KEY_BYTES, NULL);
}

/* ---- A connection's life ---- */

static struct buffer *buffer_new(void) {
    struct buffer *buffer = malloc(sizeof *buffer);
    if (buffer) {
        buffer->start = buffer->end = 0;
        buffer->error = 0;
    }
    return buffer;
}

static bool make_ssl(struct tls *tls, bool is_client) {
    tls->ssl = openssl.SSL_new(ssl_context);
    struct bio *bio = tls->ssl ? openssl.BIO_new(bio_method) : NULL;
    if (!bio) {
        return false;
    }
    openssl.BIO_set_data(bio, tls);
    openssl.BIO_set_init(bio, true);
    openssl.SSL_set_bio(tls->ssl, bio, bio);
    if (is_client) {
        openssl.SSL_set_verify(tls->ssl, SSL_VERIFY_PEER, NULL); /* and no certificate is trusted */
        openssl.SSL_set_connect_state(tls->ssl);
    } else {
        openssl.SSL_set_accept_state(tls->ssl);
    }
    return true;
}

struct tls *tls_new(int socket, bool is_client, const uint8_t key[ENCRYPTION_KEY_BYTES],
                    const void *context, size_t context_bytes) {
    struct tls *tls = malloc(sizeof *tls);
    if (!tls) {
        return NULL;
    }
    *tls = (struct tls){.lock = PTHREAD_MUTEX_INITIALIZER,
                        .socket = socket,
                        .in = buffer_new(),
                        .out = buffer_new()};
    bool is_made = false;
    if (tls->in && tls->out && hold_off_exit()) {
        is_made = tls_derive(key, context, context_bytes, tls->key) && make_ssl(tls, is_client);
        allow_exit();
    }
    if (!is_made) {
        tls_free(&tls);
    }
    return tls;
}

void tls_free(struct tls **tls) {
    if (!*tls) {
        return;
    }
    if (hold_off_exit()) {
        openssl.SSL_free((*tls)->ssl);
        allow_exit();
    }
    explicit_bzero((*tls)->key, sizeof(*tls)->key);
    free((*tls)->in);
    free((*tls)->out);
    free(*tls);
    *tls = NULL;
}

static void write_socket(struct tls *tls) {
    struct buffer *out = tls->out;
    if (out->start == out->end || out->error != 0) {
        return;
    }
    const ssize_t sent =
        send(tls->socket, out->bytes + out->start, out->end - out->start, MSG_NOSIGNAL);
    if (sent > 0) {
        out->start += (size_t)sent;
    } else if (!tcp_would_block()) {
        out->error = errno;
    }
}

/* ---- The handshake ---- */

/* Sends what a call of OpenSSL's has written, for which a new connection always has room. */
static bool conclude_step(struct tls *tls, int result) {
    int error = 0;
    if (result <= 0 && openssl.SSL_get_error(tls->ssl, result) != SSL_ERROR_WANT_READ) {
        error = TLS_ERROR;
    } else if (result <= 0) {
        error = tls->has_ended ? tls->in->error : EAGAIN;
    }
    allow_exit();
    write_socket(tls);
    const bool is_sent = tls->out->start == tls->out->end;
    tls->out->start = tls->out->end = 0;
    errno = is_sent || error == TLS_ERROR ? error : tls->out->error;
    return result > 0 && is_sent;
}

static bool begin_step(void) {
    const bool may_begin = hold_off_exit();
    errno = 0;
    return may_begin;
}

/* OpenSSL counts a pre-shared key as a session that is used again. */
bool tls_shake_hands(struct tls *tls) {
    if (!begin_step() || !conclude_step(tls, openssl.SSL_do_handshake(tls->ssl))) {
        return false;
    }
    errno = TLS_ERROR;
    return openssl.SSL_session_reused(tls->ssl);
}

bool tls_answer(struct tls *tls, const void *answer, size_t bytes) {
    tls->is_established =
        begin_step() && conclude_step(tls, openssl.SSL_write(tls->ssl, answer, (int)bytes));
    return tls->is_established;
}

/* The answer is one record, and so comes whole. */
bool tls_await_answer(struct tls *tls, void *answer, size_t bytes) {
    if (!tls_shake_hands(tls) || !begin_step()) {
        return false;
    }
    const int received = openssl.SSL_read(tls->ssl, answer, (int)bytes);
    if (!conclude_step(tls, received)) {
        return false;
    }
    errno = TLS_ERROR;
    tls->is_established = (size_t)received == bytes;
    return tls->is_established;
}

/* ---- Records, under the lock ---- */

/* A place in a list of parts. */
struct cursor {
    const struct iovec *part;
    const struct iovec *end;
    size_t offset;
};

/* Moves past the parts that are used up. Gives what is left of the next, or 0 at the end. */
static size_t cursor_rest(struct cursor *cursor) {
    while (cursor->part < cursor->end && cursor->offset == cursor->part->iov_len) {
        cursor->part++;
        cursor->offset = 0;
    }
    return cursor->part < cursor->end ? cursor->part->iov_len - cursor->offset : 0;
}

static char *cursor_address(const struct cursor *cursor) {
    return (char *)cursor->part->iov_base + cursor->offset;
}

/*
 * OpenSSL's alert is dropped for a prefix that fails its check. The peer then blames the link too,
 * where a plain close would look like this process's death.
 */
static void fail_connection(struct tls *tls, size_t sound_end) {
    openssl.ERR_clear_error();
    tls->has_failed = true;
    tls->out->end = sound_end;
    if (sound_end + sizeof(struct prefix) <= BUFFER_BYTES) {
        memset(tls->out->bytes + sound_end, 0, sizeof(struct prefix));
        tls->out->end += sizeof(struct prefix);
    }
    write_socket(tls);
}

static void encrypt_record(struct tls *tls, const char *data, size_t bytes) {
    struct buffer *out = tls->out;
    const size_t start = out->end;
    out->end += sizeof(struct prefix);
    const bool changes_keys =
        ++tls->records_sent % RECORDS_PER_KEY == 0 && !atomic_load(&is_exiting);
    if ((changes_keys && !openssl.SSL_key_update(tls->ssl, SSL_KEY_UPDATE_NOT_REQUESTED)) ||
        openssl.SSL_write(tls->ssl, data, (int)bytes) != (int)bytes) {
        fail_connection(tls, start);
        return;
    }
    const size_t wire_bytes = out->end - start - sizeof(struct prefix);
    const struct prefix prefix = {(uint16_t)wire_bytes, (uint16_t)~wire_bytes};
    memcpy(out->bytes + start, &prefix, sizeof prefix);
    tls->unsent[tls->unsent_end++] = (struct unsent_record){out->end, bytes};
}

/* Short parts share a record, which costs far more than copying them does. */
static void encrypt_next(struct tls *tls, struct cursor *cursor) {
    const size_t rest = cursor_rest(cursor);
    if (rest >= RECORD_DATA_BYTES || cursor->part + 1 == cursor->end) {
        const size_t bytes = min_size(rest, RECORD_DATA_BYTES);
        encrypt_record(tls, cursor_address(cursor), bytes);
        cursor->offset += bytes;
        return;
    }
    char joined[RECORD_DATA_BYTES];
    size_t filled = 0;
    for (size_t bytes; (bytes = min_size(cursor_rest(cursor), sizeof joined - filled)) > 0;) {
        memcpy(joined + filled, cursor_address(cursor), bytes);
        cursor->offset += bytes;
        filled += bytes;
    }
    encrypt_record(tls, joined, filled);
}

/* Gives the data's bytes in the records that the kernel has got whole since the last call. */
static size_t send_records(struct tls *tls, struct cursor cursor) {
    if (tls->first_unsent == tls->unsent_end) {
        tls->first_unsent = tls->unsent_end = 0;
        tls->out->start = tls->out->end = 0;
        while (!tls->has_failed && tls->unsent_end < RECORDS_AT_ONCE && cursor_rest(&cursor) > 0) {
            encrypt_next(tls, &cursor);
        }
    }
    write_socket(tls);
    size_t sent = 0;
    while (tls->first_unsent < tls->unsent_end &&
           tls->unsent[tls->first_unsent].end <= tls->out->start) {
        sent += tls->unsent[tls->first_unsent++].data_bytes;
    }
    atomic_store_explicit(&tls->has_unsent_bytes, tls->first_unsent < tls->unsent_end,
                          memory_order_relaxed);
    return sent;
}

ssize_t tls_send(struct tls *tls, const struct iovec *parts, size_t part_count) {
    pthread_mutex_lock(&tls->lock);
    const size_t sent =
        tls->has_failed ? 0 : send_records(tls, (struct cursor){parts, parts + part_count, 0});
    const int error = tls->has_failed ? TLS_ERROR : tls->out->error;
    pthread_mutex_unlock(&tls->lock);
    errno = error != 0 ? error : EAGAIN;
    return sent > 0 ? (ssize_t)sent : -1;
}

static bool is_sound(struct prefix prefix) {
    return (prefix.bytes ^ prefix.complement) == UINT16_MAX &&
           prefix.bytes + sizeof prefix <= RECORD_WIRE_BYTES;
}

/* Whether the buffer begins with a whole record, or with a prefix that has been changed. */
static bool holds_record(const struct buffer *in, struct prefix *prefix) {
    if (in->end - in->start < sizeof *prefix) {
        return false;
    }
    memcpy(prefix, in->bytes + in->start, sizeof *prefix);
    return !is_sound(*prefix) || in->end - in->start >= sizeof *prefix + prefix->bytes;
}

/* Gives whether the socket may have more. */
static bool refill(struct tls *tls) {
    struct buffer *in = tls->in;
    if (in->start > 0) {
        in->end -= in->start;
        memmove(in->bytes, in->bytes + in->start, in->end);
        in->start = 0;
    }
    in->end += read_socket(tls, in->bytes + in->end, BUFFER_BYTES - in->end);
    return in->end == BUFFER_BYTES;
}

/* Offers OpenSSL the next record, if that has come whole. */
static bool open_record(struct tls *tls, bool *may_read) {
    struct prefix prefix;
    while (!holds_record(tls->in, &prefix)) {
        if (!*may_read || tls->has_ended) {
            return false;
        }
        *may_read = refill(tls);
    }
    if (!is_sound(prefix)) {
        fail_connection(tls, tls->out->end);
        return false;
    }
    tls->in->start += sizeof prefix;
    tls->record_rest = prefix.bytes;
    return true;
}

/* OpenSSL gives no byte of a record before it has checked all of it. */
static size_t receive_records(struct tls *tls, struct cursor cursor) {
    bool may_read = true;
    size_t received = 0;
    for (size_t room; (room = min_size(cursor_rest(&cursor), RECORD_DATA_BYTES)) > 0;) {
        if (openssl.SSL_pending(tls->ssl) == 0 && !open_record(tls, &may_read)) {
            break;
        }
        const size_t sound_end = tls->out->end;
        const int bytes = openssl.SSL_read(tls->ssl, cursor_address(&cursor), (int)room);
        if (bytes <= 0 || tls->record_rest > 0 || tls->out->end != sound_end) {
            fail_connection(tls, sound_end);
            break;
        }
        cursor.offset += (size_t)bytes;
        received += (size_t)bytes;
    }
    return received;
}

/* An end or a failure that has yet to be told counts as a byte. */
static size_t count_unread(const struct tls *tls) {
    if (tls->has_failed) {
        return 1;
    }
    struct prefix prefix;
    const size_t in_records = holds_record(tls->in, &prefix) ? tls->in->end - tls->in->start : 0;
    return in_records + (size_t)openssl.SSL_pending(tls->ssl) + tls->has_ended;
}

ssize_t tls_receive(struct tls *tls, const struct iovec *parts, size_t part_count) {
    pthread_mutex_lock(&tls->lock);
    const size_t received =
        tls->has_failed ? 0 : receive_records(tls, (struct cursor){parts, parts + part_count, 0});
    int error = tls->has_ended ? tls->in->error : EAGAIN;
    error = tls->has_failed ? TLS_ERROR : error;
    atomic_store_explicit(&tls->unread_bytes, count_unread(tls), memory_order_relaxed);
    pthread_mutex_unlock(&tls->lock);
    errno = error;
    return received > 0 || error == 0 ? (ssize_t)received : -1;
}

size_t tls_unread_bytes(const struct tls *tls) {
    return atomic_load_explicit(&tls->unread_bytes, memory_order_relaxed);
}

bool tls_has_unsent_bytes(const struct tls *tls) {
    return atomic_load_explicit(&tls->has_unsent_bytes, memory_order_relaxed);
}
