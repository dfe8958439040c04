#include "bootstrap/user_key.h"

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

enum {
    WORD_DIGITS = 16,
    KEY_DIGITS = 2 * WORD_DIGITS,
    FILE_BYTES = KEY_DIGITS + 1
};

static bool fail_at(const char *action, const char *path, struct text *trouble) {
    text_add(trouble, "cannot %s %s: %s", action, path, strerror(errno));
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
static bool make_key(const char *home, const char *path, struct text *trouble) {
    struct stat facts;
    if (stat(home, &facts) != 0) {
        return fail_at("use the home", home, trouble);
    }
    /* As under sudo. The key would then be in the way of the home's own user. */
    if (facts.st_uid != geteuid() && facts.st_uid != 0) {
        text_add(trouble, "the home %s belongs to uid %u", home, facts.st_uid);
        return false;
    }
    char draft[PATH_MAX + sizeof ".XXXXXX"];
    snprintf(draft, sizeof draft, "%s.XXXXXX", path);
    int file = mkostemp(draft, O_CLOEXEC);
    if (file < 0) {
        return fail_at("make", path, trouble);
    }
    const bool is_linked = write_key(file) && link(draft, path) == 0;
    const int error = errno;
    descriptor_close(&file);
    unlink(draft);
    if (is_linked || error == EEXIST || access(path, F_OK) == 0) {
        return true;
    }
    errno = error;
    return fail_at("make", path, trouble);
}

static bool is_private(const struct stat *facts, const char *path, struct text *trouble) {
    if (!S_ISREG(facts->st_mode)) {
        text_add(trouble, "%s is not a plain file", path);
    } else if (facts->st_uid != geteuid()) {
        text_add(trouble, "%s belongs to uid %u", path, facts->st_uid);
    } else if (facts->st_mode & (S_IRWXG | S_IRWXO)) {
        text_add(trouble, "other users have access to %s (delete it, and a new one is made)", path);
    } else {
        return true;
    }
    return false;
}

static bool read_key(int file, const char *path, uint64_t key[2], struct text *trouble) {
    struct stat facts;
    if (fstat(file, &facts) != 0) {
        return fail_at("read", path, trouble);
    }
    if (!is_private(&facts, path, trouble)) {
        return false;
    }
    char digits[FILE_BYTES + 1] = "";
    if (read(file, digits, FILE_BYTES) < 0) {
        return fail_at("read", path, trouble);
    }
    if (strspn(digits, "0123456789abcdef") != KEY_DIGITS) {
        text_add(trouble, "%s does not hold a key (delete it, and a new one is made)", path);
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

bool user_key_load(uint64_t key[2], struct text *trouble) {
    const char *home = getenv("HOME");
    char path[PATH_MAX];
    if (!home || home[0] != '/' ||
        snprintf(path, sizeof path, "%s/" USER_KEY_FILE, home) >= (int)sizeof path) {
        text_add(trouble, "HOME does not name a folder");
        return false;
    }
    int file = open_key(path);
    if (file < 0 && errno == ENOENT) {
        if (!make_key(home, path, trouble)) {
            return false;
        }
        file = open_key(path);
    }
    if (file < 0 && errno == ELOOP) {
        text_add(trouble, "%s is a symbolic link", path);
        return false;
    }
    if (file < 0) {
        return fail_at("open", path, trouble);
    }
    const bool is_read = read_key(file, path, key, trouble);
    close(file);
    return is_read;
}
