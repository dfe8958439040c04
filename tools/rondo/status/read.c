/*
 * Copies a peer table out of a job's memory, which may change or hold anything. Only this file
 * looks at that memory. It writes nothing there and takes no lock.
 */
#include "peers/remote/mirror.h"
#include "peers/segment.h"
#include "rondo/status/status.h"

#include <errno.h>
#include <linux/futex.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

/* Both arrays are `bytes` long, and the source need not end. */
static void copy_string(char *copy, const char *source, size_t bytes) {
    memcpy(copy, source, bytes - 1);
    copy[bytes - 1] = '\0';
}

/* Peers mark a dead rank, but they may all be stopped. The kernel's mark is there in any case. */
static bool kernel_saw_death(const struct peer *entry) {
#ifdef __GLIBC__
    return __atomic_load_n(&entry->life.__data.__lock, __ATOMIC_ACQUIRE) & FUTEX_OWNER_DIED;
#else
    (void)entry;
    return false;
#endif
}

static enum presence read_presence(const struct peer *entry) {
    const bool has_died = !entry->is_mirror && kernel_saw_death(entry);
    const enum presence presence = atomic_load(&entry->presence);
    if ((unsigned)presence > PRESENCE_UNREACHABLE) {
        return PRESENCE_AWAITED;
    }
    return presence == PRESENCE_HERE && has_died ? PRESENCE_DEAD : presence;
}

static void name_latest_call(const struct history *history, char *name) {
    struct signature signature;
    if (history_find(history, history_latest(history), &signature)) {
        signature_name_call(&signature, signature_kind(&signature), name, CALL_NAME_BYTES);
    }
}

static bool is_a_rank(const struct peer_table *peers, int rank) {
    return rank >= 0 && rank < peers->rank_count;
}

static bool read_wait_record(const struct peer_table *peers, const struct posted_wait *board,
                             struct wait_record *record) {
    if (!wait_record_read(board, record)) {
        return false;
    }
    record->call[sizeof record->call - 1] = '\0';
    return is_a_rank(peers, record->blocker) && is_a_rank(peers, record->suspect) &&
           record->since > 0 && record->since <= clock_now() && record->looked_at >= 0;
}

static void copy_rank(struct comm_view *view, const struct peer_table *shared, int rank) {
    const struct peer *entry = &shared->entries[rank];
    struct peer *copy = &view->peers.entries[rank];
    struct rank_view *seen = &view->ranks[rank];
    const enum presence presence = read_presence(entry);
    atomic_store(&copy->presence, presence);
    seen->stalled_with = NO_RANK;
    if (presence == PRESENCE_AWAITED) {
        return;
    }
    view->is_hidden |= atomic_load(&entry->hiding) == PEER_HIDDEN;
    copy->pid = entry->pid;
    copy->host_token = entry->host_token;
    copy->comm.device = entry->comm.device;
    copy_string(copy->host, entry->host, sizeof copy->host);
    if (!view->name[0]) {
        copy_string(view->name, entry->comm.name, sizeof view->name);
    }
    name_latest_call(&entry->history, seen->latest_collective);
    name_latest_call(&entry->transfers, seen->latest_transfer);
    if (presence == PRESENCE_FAILED || presence == PRESENCE_UNREACHABLE) {
        copy->failure.status = entry->failure.status;
        copy_string(copy->failure.text, entry->failure.text, sizeof copy->failure.text);
    }
    if (presence != PRESENCE_HERE) {
        return;
    }
    atomic_store(&copy->in_call, atomic_load(&entry->in_call));
    if (mirror_is_stalled(shared, rank)) {
        const int local_rank = atomic_load(&entry->link_stall.local_rank);
        seen->stalled_with = is_a_rank(shared, local_rank) ? local_rank : NO_RANK;
    }
    seen->is_silent = seen->stalled_with == NO_RANK && peer_is_silent(shared, rank);
    seen->has_stalled_key = read_wait_record(shared, &entry->stalled_key, &seen->stalled_key) &&
                            strncmp(seen->stalled_key.call, "key ", strlen("key ")) == 0;
    if (seen->has_stalled_key) {
        seen->stalled_seconds = (double)(clock_now() - seen->stalled_key.since) / SECOND;
    }
    seen->is_waiting = read_wait_record(shared, &entry->wait, &seen->record);
    if (seen->is_waiting) {
        seen->waited_seconds = (double)(clock_now() - seen->record.since) / SECOND;
        wait_record_post(&copy->wait, &seen->record);
    }
}

static void copy_peers(struct comm_view *view, const struct peer_table *shared) {
    const size_t entry_bytes = (size_t)shared->rank_count * sizeof(struct peer);
    view->peers.entries = aligned_alloc(alignof(struct peer), entry_bytes);
    view->ranks = calloc((size_t)shared->rank_count, sizeof *view->ranks);
    if (!view->peers.entries || !view->ranks) {
        text_add(&view->unreadable, "out of memory");
        return;
    }
    memset(view->peers.entries, 0, entry_bytes);
    view->peers.rank = shared->rank;
    view->peers.rank_count = shared->rank_count;
    for (int rank = 0; rank < shared->rank_count; rank++) {
        copy_rank(view, shared, rank);
    }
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

void view_read(struct comm_view *view, int file, size_t file_bytes) {
    if (file_bytes < SEGMENT_ALIGNMENT) {
        text_add(&view->unreadable, "its memory is not set up yet");
        return;
    }
    for (size_t tried = 0, needed = SEGMENT_ALIGNMENT; needed > tried;) {
        tried = needed;
        needed = read_within(view, file, file_bytes, tried);
    }
}
