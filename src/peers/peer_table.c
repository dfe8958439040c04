#include "peers/peer_table.h"

#include "peers/segment.h"
#include "util/timeouts.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum text_state {
    TEXT_NONE,
    TEXT_BEING_WRITTEN,
    TEXT_READY,
    TEXT_WITHDRAWN
};

/* The one who moves its state from TEXT_NONE writes it. */
struct text_once {
    _Atomic enum text_state state;
    char string[PEERS_TEXT_BYTES];
};

/* Every release starts the segment with the first three, so that any two can tell each other. */
struct peer_table_header {
    char version[32];
    int rank_count;
    struct text_once refusal;
    struct text_once hint;
    uint64_t host_token;
    _Atomic int64_t queries_since;
    _Atomic int64_t queried_at;
    alignas(PEER_SPACING) struct table_summary summary;
};

static size_t entries_offset(void) {
    return round_up(sizeof(struct peer_table_header), PEER_SPACING);
}

size_t peer_table_bytes(int rank_count) {
    return round_up(entries_offset() + (size_t)rank_count * sizeof(struct peer), SEGMENT_ALIGNMENT);
}

void peer_table_format(void *memory, int rank_count, uint64_t host_token) {
    struct peer_table_header *header = memory;
    snprintf(header->version, sizeof header->version, "%s", rondo_version());
    header->rank_count = rank_count;
    header->host_token = host_token;

    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    struct peer *entries = (struct peer *)((char *)memory + entries_offset());
    for (int rank = 0; rank < rank_count; rank++) {
        pthread_mutex_init(&entries[rank].liveness.life, &attributes);
    }
    pthread_mutexattr_destroy(&attributes);
}

static void write_once(struct text_once *text, const char *string) {
    enum text_state expected = TEXT_NONE;
    if (atomic_compare_exchange_strong(&text->state, &expected, TEXT_BEING_WRITTEN)) {
        snprintf(text->string, sizeof text->string, "%.*s", PEERS_TEXT_BYTES - 1, string);
        atomic_store(&text->state, TEXT_READY);
    }
}

static const char *read_once(const struct text_once *text) {
    return atomic_load(&text->state) == TEXT_READY ? text->string : NULL;
}

void peers_refuse(const struct peer_table *peers, const char *reason) {
    write_once(&peers->header->refusal, reason);
    peers_count_change(peers);
    peers_wake_callers(peers);
}

const char *peers_refusal(const struct peer_table *peers) {
    return read_once(&peers->header->refusal);
}

void peers_hint(const struct peer_table *peers, const char *hint) {
    if (*hint) {
        write_once(&peers->header->hint, hint);
    } else {
        atomic_store(&peers->header->hint.state, TEXT_WITHDRAWN);
    }
}

const char *peers_read_hint(const struct peer_table *peers) {
    return read_once(&peers->header->hint);
}

static bool admits(struct peer_table_header *header, const char *claimant, const char *version,
                   int rank_count, struct text *reason) {
    if (strcmp(header->version, version) != 0) {
        text_add(reason, "%s runs Rondo %s, but the first rank to arrive runs %s", claimant,
                 version, header->version);
    } else if (header->rank_count != rank_count) {
        text_add(reason,
                 "%s gives the communicator's size as %d, but the first rank to arrive gave %d",
                 claimant, rank_count, header->rank_count);
    } else {
        return true;
    }
    write_once(&header->refusal, reason->string);
    atomic_fetch_add(&header->summary.changes, 1);
    return false;
}

bool peer_table_admits(const struct peer_table *peers, const char *claimant, const char *version,
                       int rank_count) {
    struct text reason = {0};
    return admits(peers->header, claimant, version, rank_count, &reason);
}

static struct peer_table table_at(struct peer_table_header *header, int rank, int rank_count) {
    return (struct peer_table){.header = header,
                               .summary = &header->summary,
                               .entries = (struct peer *)((char *)header + entries_offset()),
                               .rank = rank,
                               .rank_count = rank_count};
}

rondo_status peer_table_open(struct peer_table *peers, void *memory, int rank, int rank_count) {
    char claimant[64];
    snprintf(claimant, sizeof claimant, "rank %d (pid %d)", rank, getpid());
    struct text reason = {0};
    if (!admits(memory, claimant, rondo_version(), rank_count, &reason)) {
        return fail(RONDO_ERROR_MISMATCH, "%s", reason.string);
    }
    *peers = table_at(memory, rank, rank_count);
    return RONDO_OK;
}

bool peer_table_view(struct peer_table *peers, const void *memory, size_t bytes) {
    struct peer_table_header *header = (struct peer_table_header *)memory;
    if (bytes < sizeof *header ||
        strncmp(header->version, rondo_version(), sizeof header->version) != 0) {
        return false;
    }
    const int rank_count = header->rank_count;
    *peers = table_at(header, -1, rank_count);
    return rank_count >= 1 && rank_count <= MAX_RANKS && peer_table_bytes(rank_count) <= bytes;
}

/*
 * ThreadSanitizer aborts a process in which a thread holds 64 mutexes, even if only the user's code
 * was built with it. So it is told that a rank's `life` is free. Without it these are NULL.
 */
static int tsan_pre_unlock(void *, unsigned) __attribute__((weakref("__tsan_mutex_pre_unlock")));
static void tsan_post_unlock(void *, unsigned) __attribute__((weakref("__tsan_mutex_post_unlock")));
static void tsan_pre_lock(void *, unsigned) __attribute__((weakref("__tsan_mutex_pre_lock")));
static void tsan_post_lock(void *, unsigned, int)
    __attribute__((weakref("__tsan_mutex_post_lock")));

/* It sees no lock in the child of a process with threads. Only the monitor thread uses this. */
static bool tsan_sees_locks;

static void tsan_record_lock(pthread_mutex_t *mutex) {
    const unsigned reentrant = 1U << 1;
    tsan_pre_lock(mutex, reentrant);
    tsan_post_lock(mutex, reentrant, 0);
}

rondo_status peers_attach(const struct peer_table *peers, const char *comm_name, int device) {
    struct peer *entry = peers_own_entry(peers);
    const int error = pthread_mutex_trylock(&entry->liveness.life);
    if (error == 0 && atomic_load(&entry->liveness.presence) == PRESENCE_AWAITED) {
        entry->identity.pid = getpid();
        entry->identity.pid_scope = process_self().scope;
        entry->identity.host_token = peers->header->host_token;
        gethostname(entry->identity.host, sizeof entry->identity.host - 1);
        snprintf(entry->identity.comm_name, sizeof entry->identity.comm_name, "%s", comm_name);
        entry->identity.device = device;
        atomic_store(&entry->liveness.heartbeat, clock_now());
        atomic_fetch_or(&peers->summary->local_ranks[peers->rank / 64], UINT64_C(1)
                                                                            << peers->rank % 64);
        if (tsan_pre_unlock) {
            const unsigned every_level = 1U << 7;
            tsan_record_lock(&entry->liveness.life);
            tsan_sees_locks = tsan_pre_unlock(&entry->liveness.life, every_level) > 1;
            tsan_post_unlock(&entry->liveness.life, 0);
        }
        atomic_store(&entry->liveness.presence, PRESENCE_HERE);
        peers_count_change(peers);
        return RONDO_OK;
    }
    if (error == 0 || error == EOWNERDEAD) {
        pthread_mutex_unlock(&entry->liveness.life);
    }
    struct text reason = {0};
    text_add(&reason, "duplicate rank: pid %d also claims to be rank %d", getpid(), peers->rank);
    peers_refuse(peers, reason.string);
    return fail(RONDO_ERROR_MISMATCH, "%s", reason.string);
}

void peers_detach(const struct peer_table *peers) {
    struct peer *entry = peers_own_entry(peers);
    atomic_store(&entry->liveness.has_ended, true);
    atomic_fetch_add(&peers->summary->changes, 1);
    if (tsan_sees_locks) {
        tsan_record_lock(&entry->liveness.life);
    }
    pthread_mutex_unlock(&entry->liveness.life);
}

int peers_next_local(const struct peer_table *peers, int rank) {
    for (; rank < peers->rank_count; rank += 64 - rank % 64) {
        const uint64_t later = atomic_load(&peers->summary->local_ranks[rank / 64]) >> rank % 64;
        if (later != 0) {
            return rank + __builtin_ctzll(later);
        }
    }
    return peers->rank_count;
}

void peer_announce(const struct peer_table *peers, int rank, enum presence presence) {
    struct peer *entry = &peers->entries[rank];
    enum presence standing = PRESENCE_HERE;
    if (atomic_compare_exchange_strong(&entry->liveness.presence, &standing, presence)) {
        standing = presence;
    }
    /* Whoever finds it dead does this again, in case it died just here. */
    if (standing == PRESENCE_FAILED && entry->errors.failure.status == RONDO_ERROR_MISMATCH) {
        int none = 0;
        atomic_compare_exchange_strong(&peers->summary->first_mismatch, &none, rank + 1);
    }
    atomic_store(&peers->summary->has_absences, true);
    peers_count_change(peers);
    peers_wake_callers(peers);
}

void peers_depart(const struct peer_table *peers, enum presence presence,
                  const struct failure *failure) {
    if (failure && !peer_is_gone(peers, peers->rank)) {
        peers_own_entry(peers)->errors.failure = *failure;
    }
    peer_announce(peers, peers->rank, presence);
    peers_send_news(peers);
}

void peers_wake_callers(const struct peer_table *peers) {
    FOR_EACH_LOCAL_RANK(rank, peers) {
        doorbell_wake(&peers->entries[rank].caller_doorbell);
    }
}

void peer_mark_no_show(const struct peer_table *peers, int rank, int pid) {
    struct peer *entry = &peers->entries[rank];
    if (atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED) {
        return;
    }
    const int error = pthread_mutex_trylock(&entry->liveness.life);
    if (error != 0 && error != EOWNERDEAD) {
        return;
    }
    if (atomic_load(&entry->liveness.presence) == PRESENCE_AWAITED) {
        entry->identity.pid = pid;
        entry->identity.pid_scope = peers_own_entry(peers)->identity.pid_scope;
        entry->identity.host_token = peers->header->host_token;
        memcpy(entry->identity.host, peers_own_entry(peers)->identity.host,
               sizeof entry->identity.host);
        entry->errors.failure.status = RONDO_ERROR_SYSTEM;
        snprintf(entry->errors.failure.text, sizeof entry->errors.failure.text,
                 "it died or gave up while joining");
        atomic_store(&entry->liveness.presence, PRESENCE_FAILED);
        atomic_store(&entry->liveness.has_ended, true);
        peer_announce(peers, rank, PRESENCE_FAILED);
    }
    pthread_mutex_unlock(&entry->liveness.life);
}

void peer_check_life(const struct peer_table *peers, int rank) {
    struct peer *entry = &peers->entries[rank];
    if (rank == peers->rank || atomic_load(&entry->liveness.presence) == PRESENCE_AWAITED ||
        entry->identity.is_remote || atomic_load(&entry->liveness.has_ended)) {
        return;
    }
    const int error = pthread_mutex_trylock(&entry->liveness.life);
    if (error == EBUSY) {
        return;
    }
    /* A rank that leaves in good order says so before it lets go, and that stands. */
    peer_announce(peers, rank, PRESENCE_DEAD);
    atomic_store(&entry->liveness.has_ended, true);
    peers_count_change(peers);
    if (error == 0 || error == EOWNERDEAD) {
        pthread_mutex_unlock(&entry->liveness.life);
    }
}

void peers_check_lives(const struct peer_table *peers) {
    FOR_EACH_LOCAL_RANK(rank, peers) {
        peer_check_life(peers, rank);
    }
}

int peers_find_process(const struct peer_table *peers, const struct process *process) {
    for (int rank = 0; rank < peers->rank_count; rank++) {
        const struct peer *entry = &peers->entries[rank];
        if (atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED &&
            entry->identity.pid == process->pid &&
            (entry->identity.pid_scope == process->scope || entry->identity.pid_scope == 0 ||
             process->scope == 0)) {
            return rank;
        }
    }
    return -1;
}

int peers_count_awaited(const struct peer_table *peers) {
    int count = 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        count += atomic_load(&peers->entries[rank].liveness.presence) == PRESENCE_AWAITED;
    }
    return count;
}

/* Every rank's heartbeat goes everywhere, so a larger job takes longer over it. */
int64_t peers_query_period(const struct peer_table *peers) {
    return QUERY_PERIOD(peers->rank_count);
}

static int64_t remote_silence(const struct peer_table *peers) {
    return peers_query_period(peers) + PEER_IS_SILENT_AFTER / 2;
}

void peers_record_query(const struct peer_table *peers) {
    const int64_t now = clock_now();
    if (now - atomic_load(&peers->header->queried_at) > remote_silence(peers)) {
        atomic_store(&peers->header->queries_since, now);
    }
    atomic_store(&peers->header->queried_at, now);
}

bool peer_is_silent(const struct peer_table *peers, int rank) {
    const int64_t now = clock_now();
    const int64_t quiet = now - atomic_load(&peers->entries[rank].liveness.heartbeat);
    if (!peer_is_remote(peers, rank)) {
        return quiet > PEER_IS_SILENT_AFTER;
    }
    const int64_t limit = remote_silence(peers);
    return quiet > limit && now - atomic_load(&peers->header->queried_at) <= limit &&
           now - atomic_load(&peers->header->queries_since) > limit;
}

void peers_set_subgroup(struct peer_table *peers, const struct subgroup *subgroup, bool is_first) {
    peers->subgroup = subgroup;
    if (subgroup && is_first) {
        peers->summary->is_subgroup = true;
        for (int rank = 0; rank < peers->rank_count; rank++) {
            peers->entries[rank].job_rank = subgroup->job_ranks[rank];
        }
    }
}

void peer_add_job_rank(const struct peer_table *peers, int rank, struct text *text) {
    if (peers->subgroup) {
        text_add(text, " (rank %d of the job)", peers->subgroup->job_ranks[rank]);
    }
}

void peer_name(const struct peer_table *peers, int rank, struct text *text) {
    const struct peer *entry = &peers->entries[rank];
    const int *parent_ranks = atomic_load(&peers->parent_ranks);
    const struct subgroup *subgroup = peers->subgroup;
    text_add(text, "rank %d", parent_ranks ? parent_ranks[rank] : rank);
    if (atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED) {
        text_add(text, " (host %.63s, pid %d)", entry->identity.host, entry->identity.pid);
    }
    if (parent_ranks) {
        text_add(text, OF_THE_PARENT);
    } else if (subgroup && subgroup->name[0]) {
        text_add(text, " of group \"%s\"", subgroup->name);
    } else if (subgroup) {
        text_add(text, " of a subgroup");
    }
    peer_add_job_rank(peers, rank, text);
}

void peers_name_set(const struct peer_table *peers, const struct rank_set *ranks,
                    struct text *text) {
    const int most_named = 8;
    int count = 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (rank_set_has(ranks, rank) && count++ < most_named) {
            text_add(text, "%s", count > 1 ? ", " : "");
            peer_name(peers, rank, text);
        }
    }
    if (count > most_named) {
        text_add(text, " and %d more", count - most_named);
    }
}

/* With NULL `numbers`, each rank stands for itself. */
static void list_numbers(const struct peer_table *peers, const struct rank_set *ranks,
                         const int *numbers, struct text *text) {
    const char *separator = "";
    for (int first = rank_set_next(ranks, 0); first < peers->rank_count;) {
        int last = first;
        while (last + 1 < peers->rank_count && rank_set_has(ranks, last + 1) &&
               (!numbers || numbers[last + 1] - 1 == numbers[last])) {
            last++;
        }
        text_add(text, "%s%d", separator, numbers ? numbers[first] : first);
        if (last > first) {
            text_add(text, "%s%d", last > first + 1 ? " to " : ", ",
                     numbers ? numbers[last] : last);
        }
        separator = ", ";
        first = rank_set_next(ranks, last + 1);
    }
}

void peers_list_numbers(const struct peer_table *peers, const struct rank_set *ranks,
                        struct text *text) {
    list_numbers(peers, ranks, NULL, text);
    if (peers->subgroup) {
        text_add(text, " (ranks ");
        list_numbers(peers, ranks, peers->subgroup->job_ranks, text);
        text_add(text, " of the job)");
    }
}
