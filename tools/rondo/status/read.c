/*
 * Finds communicators by their memory files, which every rank's process keeps open, and copies
 * their peer tables. That memory may change or hold anything, and only this file looks at it. It
 * writes nothing there and takes no lock.
 */
#include "peers/segment.h"
#include "rondo/arguments.h"
#include "rondo/run/launch.h"
#include "rondo/status/status.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define SEGMENT_LINK "/memfd:" SEGMENT_FILE_NAME " (deleted)"

/* ---- Copying a peer table ---- */

/* Both arrays are `bytes` long, and the source need not end. */
static void copy_string(char *copy, const char *source, size_t bytes) {
    memcpy(copy, source, bytes - 1);
    copy[bytes - 1] = '\0';
}

/* A bool that holds neither 0 nor 1 must not be read as one. */
static bool read_flag(const void *flag) {
    return *(const volatile unsigned char *)flag != 0;
}

/* Peers mark a dead rank, but they may all be stopped. The kernel's mark is there in any case. */
static bool kernel_saw_death(const struct peer *entry) {
#ifdef __GLIBC__
    return __atomic_load_n(&entry->liveness.life.__data.__lock, __ATOMIC_ACQUIRE) &
           FUTEX_OWNER_DIED;
#else
    (void)entry;
    return false;
#endif
}

static enum presence read_presence(const struct peer *entry) {
    const bool has_died = !entry->identity.is_remote && kernel_saw_death(entry);
    const enum presence presence = atomic_load(&entry->liveness.presence);
    if ((unsigned)presence > PRESENCE_UNREACHABLE) {
        return PRESENCE_AWAITED;
    }
    return presence == PRESENCE_HERE && has_died ? PRESENCE_DEAD : presence;
}

static void name_latest_call(const struct history *history, char *name) {
    struct signature signature;
    if (history_find(history, history_latest(history), &signature)) {
        signature_name_call(&signature, signature_kind(&signature), name, WAIT_RECORD_CALL_BYTES);
    }
}

static bool is_a_rank(const struct peer_table *peers, int rank) {
    return rank >= 0 && rank < peers->rank_count;
}

/* Leaves the copy alone unless there is a record, and it makes sense. */
static void copy_wait_record(const struct peer_table *peers, const struct posted_wait *posted,
                             const char *opening, struct wait_record *copy) {
    struct wait_record record;
    if (wait_record_read(posted, &record) && is_a_rank(peers, record.blocker) &&
        is_a_rank(peers, record.suspect) && record.since > 0 && record.since <= clock_now() &&
        record.looked_at >= 0 && strncmp(record.call, opening, strlen(opening)) == 0) {
        record.call[sizeof record.call - 1] = '\0';
        record.is_settled = read_flag(&record.is_settled);
        record.suspect_has_called = read_flag(&record.suspect_has_called);
        *copy = record;
    }
}

static void copy_rank(struct comm_view *view, const struct peer_table *shared, int rank) {
    const struct peer *entry = &shared->entries[rank];
    struct peer *copy = &view->peers.entries[rank];
    struct rank_view *seen = &view->ranks[rank];
    const enum presence presence = read_presence(entry);
    atomic_store(&copy->liveness.presence, presence);
    seen->stalled_with = NO_RANK;
    if (presence == PRESENCE_AWAITED) {
        view->conditions[rank] = RANK_ABSENT;
        return;
    }
    view->is_hidden |= atomic_load(&entry->waits.hiding) == PEER_HIDDEN;
    copy->identity.pid = entry->identity.pid;
    copy->identity.host_token = entry->identity.host_token;
    copy->identity.device = entry->identity.device;
    copy_string(copy->identity.host, entry->identity.host, sizeof copy->identity.host);
    if (!view->name[0]) {
        copy_string(view->name, entry->identity.comm_name, sizeof view->name);
    }
    atomic_store(&copy->calls.collectives.latest, history_latest(&entry->calls.collectives));
    name_latest_call(&entry->calls.collectives, seen->latest_collective);
    name_latest_call(&entry->calls.transfers, seen->latest_transfer);
    if (presence == PRESENCE_FAILED || presence == PRESENCE_UNREACHABLE) {
        copy->errors.failure.status = entry->errors.failure.status;
        copy_string(copy->errors.failure.text, entry->errors.failure.text,
                    sizeof copy->errors.failure.text);
    }
    if (presence != PRESENCE_HERE) {
        return;
    }
    atomic_store(&copy->calls.in_call, read_flag(&entry->calls.in_call));
    view->conditions[rank] = wait_table_condition(&(struct wait_table){.peers = shared}, rank);
    const int local_rank = atomic_load(&entry->network.link_stall.local_rank);
    if (view->conditions[rank] == RANK_LINK_STALLED && is_a_rank(shared, local_rank)) {
        seen->stalled_with = local_rank;
    }
    copy_wait_record(shared, &entry->waits.key, "key ", &seen->stalled_key);
    copy_wait_record(shared, &entry->waits.call, "", &seen->wait);
    wait_record_post(&copy->waits.call, &seen->wait);
}

static const struct subgroup *copy_subgroup(const struct peer_table *shared, const char *name) {
    if (!read_flag(&shared->summary->is_subgroup)) {
        return NULL;
    }
    struct subgroup *copy =
        allocate_or_die(1, sizeof *copy + (size_t)shared->rank_count * sizeof(int));
    copy_string(copy->name, name, sizeof copy->name);
    for (int rank = 0; rank < shared->rank_count; rank++) {
        copy->job_ranks[rank] = shared->entries[rank].job_rank;
    }
    return copy;
}

static void copy_peers(struct comm_view *view, const struct peer_table *shared) {
    const size_t entry_bytes = (size_t)shared->rank_count * sizeof(struct peer);
    view->peers.entries = allocated_or_die(aligned_alloc(alignof(struct peer), entry_bytes));
    view->ranks = allocate_or_die((size_t)shared->rank_count, sizeof *view->ranks);
    view->conditions = allocate_or_die((size_t)shared->rank_count, sizeof *view->conditions);
    memset(view->peers.entries, 0, entry_bytes);
    view->peers.rank = shared->rank;
    view->peers.rank_count = shared->rank_count;
    for (int rank = 0; rank < shared->rank_count; rank++) {
        copy_rank(view, shared, rank);
    }
    view->peers.subgroup = copy_subgroup(shared, view->name);
    const char *refusal = peers_refusal(shared);
    if (refusal) {
        text_add(&view->refusal, "%.511s", refusal);
    }
}

/* In every release the memory starts with the version, in 32 bytes. */
static void explain_unreadable(const char *memory, struct text *text) {
    char version[32];
    copy_string(version, memory, sizeof version);
    if (version[0] && strcmp(version, rondo_version()) != 0) {
        text_add(text, "it is from Rondo %s, and this is %s; ask with that release's command",
                 version, rondo_version());
    } else {
        text_add(text, "its memory is not set up yet, or is damaged");
    }
}

/* Maps the first `bytes`. If the peer table is longer it reads nothing, and gives that length. */
static size_t read_within(struct comm_view *view, int file, size_t file_bytes, size_t bytes) {
    void *memory = mmap(NULL, bytes, PROT_READ, MAP_SHARED, file, 0);
    if (memory == MAP_FAILED) {
        text_add(&view->unreadable, "cannot map its memory: %s", strerror(errno));
        return bytes;
    }
    struct peer_table shared;
    size_t needed = bytes;
    if (!peer_table_view(&shared, memory, file_bytes)) {
        explain_unreadable(memory, &view->unreadable);
    } else if (peer_table_bytes(shared.rank_count) > bytes) {
        needed = peer_table_bytes(shared.rank_count);
    } else {
        copy_peers(view, &shared);
    }
    munmap(memory, bytes);
    return needed;
}

static void read_view(struct comm_view *view, int file, size_t file_bytes) {
    if (file_bytes < SEGMENT_ALIGNMENT) {
        text_add(&view->unreadable, "its memory is not set up yet");
        return;
    }
    for (size_t tried = 0, needed = SEGMENT_ALIGNMENT; needed > tried;) {
        tried = needed;
        needed = read_within(view, file, file_bytes, tried);
    }
}

/* ---- Searching the processes ---- */

/* Gives the folder of the process's descriptors, or NULL and the reason. */
static DIR *open_descriptors(pid_t pid, const char **reason) {
    char path[64];
    snprintf(path, sizeof path, "/proc/%d", pid);
    struct stat facts;
    if (stat(path, &facts) != 0) {
        *reason = errno == ENOENT ? "there is no such process" : strerror(errno);
        return NULL;
    }
    if (facts.st_uid != geteuid()) {
        *reason = "it belongs to another user, and only that user may ask";
        return NULL;
    }
    snprintf(path, sizeof path, "/proc/%d/fd", pid);
    DIR *descriptors = opendir(path);
    if (!descriptors) {
        *reason = strerror(errno);
    }
    return descriptors;
}

/* -1 if the descriptor is anything but a communicator's memory. */
static int open_segment(DIR *descriptors, const char *number, struct stat *facts) {
    char link[sizeof SEGMENT_LINK + 1] = "";
    if (readlinkat(dirfd(descriptors), number, link, sizeof link - 1) < 0 ||
        strcmp(link, SEGMENT_LINK) != 0) {
        return -1;
    }
    /* By now the number may stand for something else, such as a pipe or a terminal. */
    const int file =
        openat(dirfd(descriptors), number, O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_NOCTTY);
    if (file >= 0 && (fstat(file, facts) != 0 || !S_ISREG(facts->st_mode))) {
        close(file);
        return -1;
    }
    return file;
}

static struct comm_view *find_or_add(struct comm_views *views, int file, const struct stat *facts) {
    FOR_EACH_VIEW(view, views) {
        if (view->inode == facts->st_ino && view->device == facts->st_dev) {
            return view;
        }
    }
    views->each =
        allocated_or_die(reallocarray(views->each, views->count + 1, sizeof *views->each));
    struct comm_view *view = &views->each[views->count++];
    *view = (struct comm_view){.device = facts->st_dev, .inode = facts->st_ino};
    read_view(view, file, (size_t)facts->st_size);
    snprintf(view->title, sizeof view->title,
             view->name[0] ? "communicator %ju \"%s\"" : "communicator %ju%s",
             (uintmax_t)view->inode, view->name);
    return view;
}

/* Gets one open descriptor of one of this user's processes. */
typedef void descriptor_visitor(DIR *folder, const char *number, bool is_wanted, void *context);

/* Process `wanted` and its descendants are wanted, or all if that is 0. */
static void visit_descriptors(pid_t wanted, descriptor_visitor *visit, void *context) {
    DIR *processes = opendir("/proc");
    if (!processes) {
        die(EXIT_FAILURE, "cannot read /proc: %s", strerror(errno));
    }
    for (const struct dirent *process; (process = readdir(processes));) {
        const pid_t pid = (pid_t)strtol(process->d_name, NULL, 10);
        const char *reason;
        DIR *folder = pid > 0 ? open_descriptors(pid, &reason) : NULL;
        if (!folder) {
            continue;
        }
        const bool is_wanted = wanted == 0 || pid == wanted || descends_from(pid, wanted);
        for (const struct dirent *entry; (entry = readdir(folder));) {
            visit(folder, entry->d_name, is_wanted, context);
        }
        closedir(folder);
    }
    closedir(processes);
}

static void add_view(DIR *folder, const char *number, bool is_wanted, void *views) {
    struct stat facts;
    const int file = open_segment(folder, number, &facts);
    if (file >= 0) {
        struct comm_view *view = find_or_add(views, file, &facts);
        view->is_shown |= is_wanted && !view->is_hidden;
        close(file);
    }
}

static int compare_inodes(const void *one, const void *other) {
    const ino_t left = ((const struct comm_view *)one)->inode;
    const ino_t right = ((const struct comm_view *)other)->inode;
    return (left > right) - (left < right);
}

void views_find(pid_t pid, struct comm_views *views) {
    if (pid != 0) {
        const char *reason;
        DIR *descriptors = open_descriptors(pid, &reason);
        if (!descriptors) {
            die(EXIT_FAILURE, "cannot look at process %d: %s", pid, reason);
        }
        closedir(descriptors);
    }
    visit_descriptors(pid, add_view, views);
    if (views->count > 0) {
        qsort(views->each, views->count, sizeof *views->each, compare_inodes);
        views->tables = allocate_or_die(views->count, sizeof *views->tables);
    }
    for (size_t i = 0; i < views->count; i++) {
        const struct comm_view *view = &views->each[i];
        views->tables[i] = (struct wait_table){
            .peers = &view->peers, .conditions = view->conditions, .name = view->title};
    }
}

static void dump_trace(DIR *folder, const char *number, bool is_wanted, void *tally) {
    char path[PATH_MAX] = "";
    if (is_wanted && readlinkat(dirfd(folder), number, path, sizeof path - 1) > 0) {
        traces_dump(path, tally);
    }
}

struct trace_tally traces_find_and_dump(pid_t pid) {
    struct trace_tally tally = {0};
    visit_descriptors(pid, dump_trace, &tally);
    return tally;
}
