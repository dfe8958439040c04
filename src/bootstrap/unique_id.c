#include "bootstrap/unique_id.h"

#include "bootstrap/root.h"
#include "socket/interfaces.h"
#include "socket/loop.h"
#include "socket/siphash.h"
#include "socket/tls/encryption.h"
#include "util/descriptors.h"
#include "util/log.h"
#include "util/system.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define ID_MAGIC UINT32_C(0x32646e52) /* "Rnd2" */

_Static_assert(sizeof(struct unique_id) == sizeof(rondo_unique_id), "the id fits");

rondo_status unique_id_create(struct unique_id *id) {
    *id = (struct unique_id){.magic = ID_MAGIC};
    RETURN_IF_FAILED(random_bytes(id->name, sizeof id->name));
    return random_bytes(id->secret, sizeof id->secret);
}

void unique_id_agree(const char *words, struct unique_id *id) {
    static const uint64_t public_key[2] = {ID_MAGIC, 0};
    *id = (struct unique_id){.magic = ID_MAGIC};
    siphash(public_key, words, strlen(words), id->secret);
    siphash(id->secret, "name", strlen("name"), id->name);
}

rondo_status unique_id_lock_with_key(struct unique_id *id) {
    uint64_t key[2];
    struct text trouble = {0};
    if (!user_key_load(key, &trouble)) {
        id->proof = PROOF_NO_KEY;
        log_at(id->spans_hosts ? LOG_WARN : LOG_INFO, "there is no key for other hosts: %s",
               trouble.string);
        return random_bytes(id->secret, sizeof id->secret);
    }
    id->proof = PROOF_KEY;
    siphash(key, id->name, sizeof id->name, id->secret);
    return RONDO_OK;
}

rondo_status unique_id_read(const rondo_unique_id *given, struct unique_id *id) {
    RETURN_IF_FAILED(check_not_null(given, "id"));
    memcpy(id, given->bytes, sizeof *id);
    if (id->magic != ID_MAGIC) {
        return fail(RONDO_ERROR_ARGUMENT, "id is not a unique id made by Rondo");
    }
    return RONDO_OK;
}

void unique_id_discard(const rondo_unique_id *given) {
    struct unique_id id;
    memcpy(&id, given->bytes, sizeof id);
    if (id.magic == ID_MAGIC && id.maker.pid != 0 && id.root.port != 0) {
        root_close(&id, false);
    }
}

/*
 * A job on one host needs no network, so only ports that the user has asked for must open. A lack
 * of descriptors says nothing about the network, and stays an error.
 */
static rondo_status create_with_root(const struct settings *settings, struct unique_id *id) {
    RETURN_IF_FAILED(unique_id_create(id));
    id->maker = process_self();
    if (!settings->network) {
        return RONDO_OK;
    }
    interfaces_check(settings);
    const rondo_status status = root_open(id, settings);
    if (status != RONDO_ERROR_SYSTEM || settings->ports.last != 0 || settings->comm_id[0] ||
        !descriptors_are_free(LOOP_DESCRIPTORS + 1)) {
        return status;
    }
    log_once(LOG_WARN, "so all ranks must be on this host; RONDO_NETWORK=0 says that they are");
    id->root = (struct address_list){0};
    return RONDO_OK;
}

rondo_status rondo_unique_id_create(rondo_unique_id *id) {
    RETURN_IF_FAILED(check_not_null(id, "id"));
    struct unique_id contents;
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    RETURN_IF_FAILED(encryption_choose(&settings));
    if (settings.comm_id[0] && settings.network) {
        struct address_list checked;
        RETURN_IF_FAILED(
            address_list_resolve(settings.comm_id, "NCCL_COMM_ID", &settings, &checked));
    }
    RETURN_IF_FAILED(create_with_root(&settings, &contents));
    memcpy(id->bytes, &contents, sizeof contents);
    return RONDO_OK;
}

/* ---- The user's key ---- */

enum {
    WORD_DIGITS = 16,
    KEY_DIGITS = 2 * WORD_DIGITS,
    FILE_BYTES = KEY_DIGITS + 1
};

static bool fail_at(const char *action, const char *path, struct text *error_text) {
    text_add(error_text, "cannot %s %s: %s", action, path, strerror(errno));
    return false;
}

static bool write_key(int file) {
    if (file_size_limit() < FILE_BYTES) {
        errno = EFBIG; /* the write would raise a signal */
        return false;
    }
    uint64_t key[2];
    if (random_bytes(key, sizeof key) != RONDO_OK) {
        return false;
    }
    errno = ENOSPC; /* what a short write means */
    return dprintf(file, "%016" PRIx64 "%016" PRIx64 "\n", key[0], key[1]) == FILE_BYTES &&
           fsync(file) == 0;
}

/*
 * A link gives the name to a whole file, and to only one of many, on NFS too. Its result does not
 * matter to whoever then finds a key, and NFS can report a failure for one that was made.
 */
static bool make_key(const char *home, const char *path, struct text *error_text) {
    struct stat info;
    if (stat(home, &info) != 0) {
        return fail_at("use the home", home, error_text);
    }
    /* As under sudo. The key would then be in the way of the home's own user. */
    if (info.st_uid != geteuid() && info.st_uid != 0) {
        text_add(error_text, "the home %s belongs to uid %u", home, info.st_uid);
        return false;
    }
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0) {
        return fail_at("make", path, error_text);
    }
    const bool is_linked = write_key(file) && link(draft, path) == 0;
    const int error = errno;
    descriptor_close(&file);
    unlink(draft);
    if (is_linked || error == EEXIST || access(path, F_OK) == 0) {
        return true;
    }
    errno = error;
    return fail_at("make", path, error_text);
}

static bool is_private(const struct stat *info, const char *path, struct text *error_text) {
    if (!S_ISREG(info->st_mode)) {
        text_add(error_text, "%s is not a plain file", path);
    } else if (info->st_uid != geteuid()) {
        text_add(error_text, "%s belongs to uid %u", path, info->st_uid);
    } else if (info->st_mode & (S_IRWXG | S_IRWXO)) {
        text_add(error_text, "other users have access to %s (delete it, and a new one is made)",
                 path);
    } else {
        return true;
    }
    return false;
}

static bool read_key(int file, const char *path, uint64_t key[2], struct text *error_text) {
    struct stat info;
    if (fstat(file, &info) != 0) {
        return fail_at("read", path, error_text);
    }
    if (!is_private(&info, path, error_text)) {
        return false;
    }
    char digits[FILE_BYTES + 1] = "";
    if (read(file, digits, FILE_BYTES) < 0) {
        return fail_at("read", path, error_text);
    }
    if (strspn(digits, "0123456789abcdef") != KEY_DIGITS) {
        text_add(error_text, "%s does not hold a key (delete it, and a new one is made)", path);
        return false;
    }
    key[1] = strtoull(digits + WORD_DIGITS, NULL, 16);
    digits[WORD_DIGITS] = '\0';
    key[0] = strtoull(digits, NULL, 16);
    return true;
}

/* In a home that others can write, a link could lead to a file whose contents they know. */
static int open_key(const char *path) {
    return open(path, O_RDONLY | O_CLOEXEC | O_NOFOLLOW | O_NONBLOCK | O_NOCTTY);
}

bool user_key_load(uint64_t key[2], struct text *error_text) {
    const char *home = getenv("HOME");
    char path[PATH_MAX];
    if (!home || home[0] != '/' ||
        snprintf(path, sizeof path, "%s/" USER_KEY_FILE, home) >= (int)sizeof path) {
        text_add(error_text, "HOME does not name a folder");
        return false;
    }
    int file = open_key(path);
    if (file < 0 && errno == ENOENT) {
        if (!make_key(home, path, error_text)) {
            return false;
        }
        file = open_key(path);
    }
    if (file < 0 && errno == ELOOP) {
        text_add(error_text, "%s is a symbolic link", path);
        return false;
    }
    if (file < 0) {
        return fail_at("open", path, error_text);
    }
    const bool is_read = read_key(file, path, key, error_text);
    close(file);
    return is_read;
}
