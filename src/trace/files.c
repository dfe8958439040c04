#include "trace/files.h"

#include "util/system.h"

#include <ctype.h>
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define JSON_SUFFIX ".json"

enum {
    TAG_BYTES = 128
};

__attribute__((format(printf, 2, 3))) static bool format_path(char *path, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const int length = vsnprintf(path, PATH_MAX, format, arguments);
    va_end(arguments);
    if (length >= PATH_MAX) {
        errno = ENAMETOOLONG;
    }
    return length < PATH_MAX;
}

static bool ends_with(const char *text, const char *end) {
    return strlen(text) >= strlen(end) && strcmp(text + strlen(text) - strlen(end), end) == 0;
}

bool files_make_folder(const char *folder, char *absolute) {
    if (!format_path(absolute, "%s", folder)) {
        return false;
    }
    for (char *slash = absolute; (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        mkdir(absolute, 0777);
        *slash = '/';
    }
    char resolved[PATH_MAX];
    return (mkdir(folder, 0777) == 0 || errno == EEXIST) && realpath(folder, resolved) &&
           format_path(absolute, "%s", resolved);
}

void files_split_path(const char *path, char *folder, char *prefix, size_t prefix_bytes) {
    const char *slash = strrchr(path, '/');
    const char *name = slash ? slash + 1 : path;
    const size_t stem = strlen(name) - (ends_with(name, JSON_SUFFIX) ? strlen(JSON_SUFFIX) : 0);
    format_path(folder, "%.*s.", (int)(name - path), path);
    snprintf(prefix, prefix_bytes, "%.*s%s", (int)stem, name, stem > 0 ? "." : "");
}

/* "HOST-PID", and then "-2" and so on for later traces. */
static void make_tag(const struct ring_catalog *catalog, char tag[TAG_BYTES]) {
    const int length = snprintf(tag, TAG_BYTES, "%s-%d", catalog->host, catalog->pid);
    if (catalog->trace_number > 1) {
        snprintf(tag + length, TAG_BYTES - (size_t)length, "-%d", catalog->trace_number);
    }
    for (; *tag; tag++) {
        *tag = isalnum((unsigned char)*tag) || *tag == '.' ? *tag : '-';
    }
}

bool files_name_ring(const char *folder, const struct ring_catalog *catalog, char *path) {
    char tag[TAG_BYTES];
    make_tag(catalog, tag);
    return format_path(path, "%s/%s%s" RING_SUFFIX, folder, catalog->file_prefix, tag);
}

bool files_is_ring(const char *path) {
    return ends_with(path, RING_SUFFIX);
}

/* Ranks of different communicators in one process can have the same number. */
static int count_earlier_duplicates(const struct ring_catalog *catalog, int owner) {
    int count = 0;
    for (int earlier = 0; earlier < owner; earlier++) {
        count += catalog->ranks[earlier].number == catalog->ranks[owner].number;
    }
    return count;
}

static bool name_trace(const char *folder, const struct ring_catalog *catalog, int rank,
                       int duplicates, char *path) {
    char tag[TAG_BYTES];
    char ordinal[16] = "";
    make_tag(catalog, tag);
    if (duplicates > 0) {
        snprintf(ordinal, sizeof ordinal, ".%d", duplicates + 1);
    }
    return format_path(path, "%s/%srank%d%s-%s" JSON_SUFFIX, folder, catalog->file_prefix, rank,
                       ordinal, tag);
}

static bool is_taken(const char *folder, const struct ring_catalog *catalog) {
    char tag[TAG_BYTES];
    char end[PATH_MAX];
    make_tag(catalog, tag);
    format_path(end, "-%s" JSON_SUFFIX, tag);
    char ring[PATH_MAX];
    bool is_found = files_name_ring(folder, catalog, ring) && access(ring, F_OK) == 0;
    DIR *entries = opendir(folder);
    for (const struct dirent *entry; entries && !is_found && (entry = readdir(entries));) {
        is_found = ends_with(entry->d_name, end);
    }
    if (entries) {
        closedir(entries);
    }
    return is_found;
}

void files_choose_number(const char *folder, struct ring_catalog *catalog) {
    catalog->trace_number = 1;
    while (is_taken(folder, catalog)) {
        catalog->trace_number++;
    }
}

static bool write_trace(const char *path, const struct ring *ring, int owner, bool is_complete) {
    char draft[PATH_MAX];
    if (!format_path(draft, "%s.%d.part", path, getpid())) {
        return false;
    }
    /* In a shared folder, another user may have left a link or a pipe under that name. */
    unlink(draft);
    FILE *file = fopen(draft, "wxe");
    if (!file) {
        return false;
    }
    const bool is_printed = chrome_print(file, file_size_limit(), ring, owner, is_complete);
    const int printing_error = errno;
    if (fclose(file) == 0 && is_printed && rename(draft, path) == 0) {
        return true;
    }
    const int error = is_printed ? errno : printing_error;
    unlink(draft);
    errno = error;
    return false;
}

/* A rank that has since joined a larger communicator had another number then. */
static void remove_outdated(const char *folder, const struct ring_catalog *catalog) {
    for (int i = 0; catalog->rank_count == 1 && i < catalog->comm_count; i++) {
        char path[PATH_MAX];
        const int rank = catalog->comms[i].rank;
        if (rank != catalog->ranks[0].number && name_trace(folder, catalog, rank, 0, path)) {
            unlink(path);
        }
    }
}

#define END_STRING(array) ((array)[sizeof(array) - 1] = '\0')

static int clamp_count(int count, int most) {
    return count < 0 || count > most ? 0 : count;
}

/* Another process's catalog may have been caught changing, or be damaged. */
static void make_safe(struct ring_catalog *catalog) {
    catalog->rank_count = clamp_count(catalog->rank_count, RING_RANKS);
    catalog->comm_count = clamp_count(catalog->comm_count, RING_COMMS);
    END_STRING(catalog->host);
    END_STRING(catalog->file_prefix);
    catalog->file_prefix[strcspn(catalog->file_prefix, "/")] = '\0';
    for (int i = 0; i < RING_ALGORITHMS; i++) {
        END_STRING(catalog->algorithms[i]);
    }
    for (int i = 0; i < catalog->comm_count; i++) {
        END_STRING(catalog->comms[i].name);
        END_STRING(catalog->comms[i].local_transport);
        END_STRING(catalog->comms[i].remote_transport);
    }
    catalog_ensure_rank(catalog);
}

bool files_write(const char *folder, const struct ring *ring, bool is_complete,
                 file_visitor *written) {
    const size_t bytes = ring_bytes(ring->capacity);
    struct ring *copy =
        mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (copy == MAP_FAILED) {
        return false;
    }
    ring_copy(copy, ring);
    const struct ring_catalog *catalog = &copy->catalog;
    make_safe(&copy->catalog);
    bool is_fine = true;
    for (int owner = 0; is_fine && owner < catalog->rank_count; owner++) {
        char path[PATH_MAX];
        is_fine = name_trace(folder, catalog, catalog->ranks[owner].number,
                             count_earlier_duplicates(catalog, owner), path) &&
                  write_trace(path, copy, owner, is_complete);
        if (is_fine && written) {
            written(path);
        }
    }
    if (is_fine) {
        remove_outdated(folder, catalog);
    }
    munmap(copy, bytes);
    return is_fine;
}

static bool is_locked(int file) {
    struct flock lock = {.l_type = F_RDLCK};
    return fcntl(file, F_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

static bool is_well_formed(const struct ring *ring, size_t bytes) {
    const uint64_t capacity = ring->capacity;
    return ring->magic == RING_MAGIC && ring->version == RING_VERSION && capacity > 0 &&
           (capacity & (capacity - 1)) == 0 &&
           capacity == (bytes - RING_HEADER_BYTES) / sizeof(struct cell);
}

static enum ring_outcome write_from_file(int file, const char *folder, file_visitor *written) {
    struct stat info;
    if (fstat(file, &info) != 0) {
        return RING_FAILED;
    }
    const size_t bytes = (size_t)info.st_size;
    if (!S_ISREG(info.st_mode) || bytes < RING_HEADER_BYTES) {
        return RING_FOREIGN;
    }
    struct ring *ring = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
    if (ring == MAP_FAILED) {
        return RING_FAILED;
    }
    enum ring_outcome outcome = RING_FOREIGN;
    if (is_well_formed(ring, bytes)) {
        outcome = files_write(folder, ring, false, written) ? RING_WRITTEN : RING_FAILED;
    }
    munmap(ring, bytes);
    return outcome;
}

enum ring_outcome files_write_from(const char *ring_path, bool if_ended, file_visitor *written) {
    char folder[PATH_MAX];
    const int file = format_path(folder, "%s", ring_path)
                         ? open(ring_path, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY)
                         : -1;
    if (file < 0) {
        return errno == ENOENT ? RING_SKIPPED : RING_FAILED;
    }
    const bool lives = is_locked(file);
    const enum ring_outcome outcome =
        if_ended && lives ? RING_SKIPPED : write_from_file(file, dirname(folder), written);
    if (outcome == RING_WRITTEN && if_ended) {
        unlink(ring_path);
    }
    close(file);
    return outcome == RING_FOREIGN && lives ? RING_SKIPPED : outcome;
}
