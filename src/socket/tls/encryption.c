#include "socket/tls/encryption.h"

#include "socket/tls/tls.h"
#include "util/status.h"

#include <pthread.h>
#include <string.h>

enum {
    SHORTEST_KEY = 32 /* as in NCCL */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct encryption of_process;

static void lock_key(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_key(void) {
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_key, unlock_key, unlock_key);
}

static rondo_status turn_on(struct encryption *encryption, const char *words) {
    if (tls_problem()) {
        return fail(RONDO_ERROR_SYSTEM, "encryption is asked for, but %s", tls_problem());
    }
    *encryption = (struct encryption){.is_on = true};
    static const uint8_t no_salt[ENCRYPTION_KEY_BYTES];
    if (!tls_derive(no_salt, words, strlen(words), encryption->key)) {
        return fail(RONDO_ERROR_SYSTEM, "encryption is asked for, but OpenSSL made no key");
    }
    return RONDO_OK;
}

rondo_status rondo_set_encryption(const char *key) {
    struct encryption chosen = {0};
    if (key && strlen(key) < SHORTEST_KEY) {
        return fail(RONDO_ERROR_ARGUMENT, "key (psk) has %zu bytes, but must have at least %d",
                    strlen(key), SHORTEST_KEY);
    }
    if (key) {
        RETURN_IF_FAILED(turn_on(&chosen, key));
    }
    lock_key();
    of_process = chosen;
    unlock_key();
    return RONDO_OK;
}

rondo_status encryption_choose(struct settings *settings) {
    lock_key();
    const struct encryption given = of_process;
    unlock_key();
    if (given.is_on) {
        settings->encryption = given;
        return RONDO_OK;
    }
    if (!settings->encryption.is_on) {
        return RONDO_OK;
    }
    if (settings->comm_id[0] && !settings->secret[0]) {
        return fail(
            RONDO_ERROR_ARGUMENT,
            "RONDO_ENCRYPT needs the job's secret, but ranks that meet at NCCL_COMM_ID have "
            "none: set RONDO_SECRET too");
    }
    return turn_on(&settings->encryption, settings->secret);
}

uint32_t encryption_fingerprint(const struct encryption *encryption) {
    if (!encryption->is_on) {
        return 0;
    }
    uint8_t derived[ENCRYPTION_KEY_BYTES] = {0};
    tls_derive(encryption->key, "fingerprint", strlen("fingerprint"), derived);
    uint32_t fingerprint;
    memcpy(&fingerprint, derived, sizeof fingerprint);
    return fingerprint | 1;
}
