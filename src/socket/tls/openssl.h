/*
 * OpenSSL 3 or 4, which is loaded at run time. These declarations follow its ABI, so that every
 * build can encrypt, with or without its headers. No lock is needed.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

struct ssl;
struct ssl_context;
struct ssl_method;
struct bio;
struct bio_method;

typedef unsigned ssl_client_key_callback(struct ssl *ssl, const char *hint, char *identity,
                                         unsigned identity_room, unsigned char *key,
                                         unsigned key_room);
typedef unsigned ssl_server_key_callback(struct ssl *ssl, const char *identity, unsigned char *key,
                                         unsigned key_room);

enum {
    BIO_CTRL_FLUSH = 11,
    BIO_FLAGS_READ = 0x01,
    BIO_FLAGS_SHOULD_RETRY = 0x08,
    BIO_TYPE_SOURCE_SINK = 0x0400,
    OPENSSL_INIT_NO_ATEXIT = 0x80000,
    OPENSSL_VERSION = 0,
    SSL_CTRL_MODE = 33,
    SSL_CTRL_SET_GROUPS_LIST = 92,
    SSL_CTRL_SET_MIN_PROTO_VERSION = 123,
    SSL_ERROR_WANT_READ = 2,
    SSL_KEY_UPDATE_NOT_REQUESTED = 0,
    SSL_MODE_AUTO_RETRY = 0x04,
    SSL_VERIFY_PEER = 0x01,
    TLS1_3_VERSION = 0x0304
};

/* The result, the name, and the parameters. */
#define FOR_EACH_OPENSSL_FUNCTION(X)                                                               \
    X(void, BIO_clear_flags, struct bio *, int)                                                    \
    X(void *, BIO_get_data, struct bio *)                                                          \
    X(struct bio_method *, BIO_meth_new, int, const char *)                                        \
    X(int, BIO_meth_set_ctrl, struct bio_method *, long (*)(struct bio *, int, long, void *))      \
    X(int, BIO_meth_set_read, struct bio_method *, int (*)(struct bio *, char *, int))             \
    X(int, BIO_meth_set_write, struct bio_method *, int (*)(struct bio *, const char *, int))      \
    X(struct bio *, BIO_new, const struct bio_method *)                                            \
    X(void, BIO_set_data, struct bio *, void *)                                                    \
    X(void, BIO_set_flags, struct bio *, int)                                                      \
    X(void, BIO_set_init, struct bio *, int)                                                       \
    X(void, ERR_clear_error, void)                                                                 \
    X(unsigned char *, EVP_Q_mac, void *, const char *, const char *, const char *, const void *,  \
      const void *, size_t, const unsigned char *, size_t, unsigned char *, size_t, size_t *)      \
    X(int, OPENSSL_init_ssl, uint64_t, const void *)                                               \
    X(const char *, OpenSSL_version, int)                                                          \
    X(long, SSL_CTX_ctrl, struct ssl_context *, int, long, void *)                                 \
    X(struct ssl_context *, SSL_CTX_new, const struct ssl_method *)                                \
    X(int, SSL_CTX_set_ciphersuites, struct ssl_context *, const char *)                           \
    X(int, SSL_CTX_set_num_tickets, struct ssl_context *, size_t)                                  \
    X(void, SSL_CTX_set_psk_client_callback, struct ssl_context *, ssl_client_key_callback *)      \
    X(void, SSL_CTX_set_psk_server_callback, struct ssl_context *, ssl_server_key_callback *)      \
    X(int, SSL_do_handshake, struct ssl *)                                                         \
    X(void, SSL_free, struct ssl *)                                                                \
    X(int, SSL_get_error, const struct ssl *, int)                                                 \
    X(struct bio *, SSL_get_rbio, const struct ssl *)                                              \
    X(int, SSL_key_update, struct ssl *, int)                                                      \
    X(struct ssl *, SSL_new, struct ssl_context *)                                                 \
    X(int, SSL_pending, const struct ssl *)                                                        \
    X(int, SSL_read, struct ssl *, void *, int)                                                    \
    X(int, SSL_session_reused, const struct ssl *)                                                 \
    X(void, SSL_set_accept_state, struct ssl *)                                                    \
    X(void, SSL_set_bio, struct ssl *, struct bio *, struct bio *)                                 \
    X(void, SSL_set_connect_state, struct ssl *)                                                   \
    X(void, SSL_set_verify, struct ssl *, int, void *)                                             \
    X(int, SSL_write, struct ssl *, const void *, int)                                             \
    X(const struct ssl_method *, TLS_method, void)

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define OPENSSL_MEMBER(result, name, ...) result (*name)(__VA_ARGS__);

struct openssl {
    FOR_EACH_OPENSSL_FUNCTION(OPENSSL_MEMBER)
};

extern struct openssl openssl;

/* Fills `openssl` on the first call. Gives why it cannot be used, or NULL. */
const char *openssl_problem(void);
