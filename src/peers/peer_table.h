/*
 * The peer table opens a communicator's segment. In it each rank keeps an entry that says who it is
 * and how it fares. An entry's fields are written before the `presence`, or the count of its
 * mailbox, that announces them, and those two are sequentially consistent.
 */
#pragma once

#include "peers/cause.h"
#include "peers/deadline.h"
#include "peers/history.h"
#include "peers/wait_record.h"
#include "util/doorbell.h"
#include "util/process.h"
#include "util/text.h"

#include <pthread.h>
#include <stdalign.h>
#include <sys/queue.h>

enum {
    COMM_NAME_BYTES = 128,
    HOST_NAME_BYTES = 64,
    PEERS_TEXT_BYTES = 1024,
    PEER_HIDDEN = 0x68696465, /* which damaged memory is unlikely to hold */
    ALL_GATHER_BYTES = 512,
    /*
     * Nobody posts to an all-gather before all have posted to the one before. So while a rank
     * passes on another's last two posts, and cannot post itself, that other can write two more at
     * most.
     */
    ALL_GATHERS_KEPT = 4,
    PEER_SPACING = 2 * CACHE_LINE
};

enum presence {
    PRESENCE_AWAITED,
    PRESENCE_HERE,
    /* A rank in any of the states below will move no more data. */
    PRESENCE_FAILED,
    PRESENCE_REVOKED,
    PRESENCE_ABORTED,
    PRESENCE_LEFT,
    PRESENCE_DEAD,
    PRESENCE_UNREACHABLE
};

struct failure {
    rondo_status status;
    bool refuses_calls; /* so an unreachable rank may have ended, with bytes still on their way */
    char text[STATUS_TEXT_BYTES];
};

/* Who a rank is. It is written once, before the presence says that the rank has come. */
struct peer_identity {
    int pid;
    uint64_t pid_scope;  /* as in a struct process: containers often have equal pids */
    uint8_t is_remote;   /* not a bool, since rondo status trusts no byte here */
    uint64_t host_token; /* equal for ranks that share a segment */
    char host[HOST_NAME_BYTES];
    char comm_name[COMM_NAME_BYTES];
    int device;
};

struct peer_liveness {
    _Atomic enum presence presence;
    atomic_bool has_ended; /* it no longer holds the communicator, so it cannot derive another */
    /* Calls read the two above, and monitors keep writing the two below. */
    alignas(PEER_SPACING) _Atomic int64_t heartbeat; /* when its monitor last looked at it */
    /* Held by its monitor. It is robust, so the kernel marks it however the process ends. */
    pthread_mutex_t life;
};

/* What the network thread and the others tell each other. */
struct peer_network {
    atomic_bool lacks_descriptors;   /* for a connection */
    atomic_bool wants_history_query; /* it asks other hosts for their ranks' latest calls */
    _Atomic int64_t clock_offset;    /* rank 0's wall clock, less this host's */

    /* How many groups of sends its host has relayed, as far as this host has heard. */
    atomic_uint bundle_count;

    /* These are for a remote entry. */
    _Atomic int64_t busy_since; /* when its writer was first found in the way, or 0 */
    uint32_t heartbeat_serial;
    struct { /* the latest stall of a link between its rank and one of this host */
        _Atomic int64_t since;
        _Atomic int64_t seen_at;
        atomic_int local_rank;
    } link_stall;
};

struct peer_calls {
    atomic_uint compared[2]; /* how far the monitors have compared collectives, and executions */
    alignas(PEER_SPACING) atomic_bool in_call; /* during a lone host call, for `rondo status` */
    struct history collectives;
    struct history transfers;  /* with their true kinds, and their peers as roots */
    struct history executions; /* the collectives at which its stream has waited; see mismatch.h */
};

struct peer_waits {
    struct posted_wait call;
    struct posted_wait key; /* a stalled one; `blockers` are the ranks that have not submitted it */
    atomic_uint hiding;     /* PEER_HIDDEN if its waits are posted as another entry's key */
};

/* Its part of each all-gather of start-up, and of a split or a growth. */
struct peer_mailbox {
    atomic_uint post_count;
    atomic_bool is_out_of_step; /* it gave up on an all-gather, and takes part in no more */
    char posts[ALL_GATHERS_KEPT][ALL_GATHER_BYTES];
};

struct peer_errors {
    struct failure failure; /* with PRESENCE_FAILED or PRESENCE_UNREACHABLE */
    /* Why its last set-up of a derived communicator failed, or empty. Read it after `has_ended`. */
    char child_failure[STATUS_TEXT_BYTES];
    _Atomic uint32_t cause_state; /* see cause.h */
    char cause[PEERS_TEXT_BYTES];
};

struct peer {
    alignas(PEER_SPACING) struct doorbell caller_doorbell;
    struct doorbell put_doorbell; /* of the thread that takes its incoming puts */
    alignas(PEER_SPACING) struct peer_identity identity;
    int job_rank; /* in a subgroup, for `rondo status` */
    struct peer_liveness liveness;
    struct peer_network network;
    struct peer_calls calls;
    struct peer_waits waits;
    alignas(PEER_SPACING) struct peer_mailbox mailbox;
    struct peer_errors errors;
};

/* A communicator that has not all of the job's ranks in their order. */
struct subgroup {
    char name[COMM_NAME_BYTES];
    int job_ranks[];
};

/* What holds for the whole table, so that no rank has to read every entry to find it out. */
struct table_summary {
    /* It rises after any change of an entry's identity, state or mailbox, and after a refusal. */
    atomic_uint changes;
    atomic_int first_mismatch; /* the first rank to fail with one, plus 1 */
    atomic_bool has_absences;  /* some rank is gone */
    atomic_bool has_captured;  /* some rank has captured a call in a CUDA graph */
    uint8_t is_subgroup;       /* not a bool, since rondo status trusts no byte here */
    atomic_uint latest_call;   /* of any rank, at the last comparison */
    _Atomic int64_t lives_checked_at;
    _Atomic int64_t calls_compared_at;
    atomic_uint remote_calls;          /* it rises after calls have come from another host */
    atomic_uint remote_calls_compared; /* what that was before the last comparison */
    _Atomic uint64_t local_ranks[MAX_RANKS / 64]; /* a bit for each that has come to this host */
};

struct peer_table_header;

struct peer_table {
    struct peer_table_header *header;
    struct table_summary *summary;
    struct peer *entries;
    int rank;
    int rank_count;
    /* If set, it is called after this rank has changed its entry, to tell other hosts. */
    void (*on_news)(void *owner);
    void *owner;
    /* If set, it is called after this process has changed the table. */
    void (*wake_monitor)(void *monitored);
    void *monitored;
    /* While a shrink is under way, each rank's number in the parent: the one that users know. */
    const int *_Atomic parent_ranks;
    const struct subgroup *subgroup; /* or NULL */
    TAILQ_ENTRY(peer_table) in_process;
};

#define OF_THE_PARENT " of the parent communicator"

size_t peer_table_bytes(int rank_count);

/* The local root does this before it shares the memory. */
void peer_table_format(void *memory, int rank_count, uint64_t host_token);

/* Fails, for every rank, if they disagree on the rank count or the version of Rondo. */
rondo_status peer_table_open(struct peer_table *peers, void *memory, int rank, int rank_count);

/* Likewise, for a `claimant` that is described in words. */
bool peer_table_admits(const struct peer_table *peers, const char *claimant, const char *version,
                       int rank_count);

/* `subgroup` may be NULL. The first rank of a host copies it before it shares the memory. */
void peers_set_subgroup(struct peer_table *peers, const struct subgroup *subgroup, bool is_first);

/* For one who is no rank, such as `rondo status`. False if this release cannot read the memory. */
bool peer_table_view(struct peer_table *peers, const void *memory, size_t bytes);

/* The thread that attaches the rank stands for its life, until it detaches it. */
rondo_status peers_attach(const struct peer_table *peers, const char *comm_name, int device);
void peers_detach(const struct peer_table *peers);

/* Tells the others that this rank will do nothing more. Only its first word counts. */
void peers_depart(const struct peer_table *peers, enum presence presence,
                  const struct failure *failure);

/* Sets the presence of a rank that is here, and wakes those that may wait for it. */
void peer_announce(const struct peer_table *peers, int rank, enum presence presence);

/* Wakes this host's ranks. */
void peers_wake_callers(const struct peer_table *peers);

static inline void peers_wake_monitor(const struct peer_table *peers) {
    if (peers->wake_monitor) {
        peers->wake_monitor(peers->monitored);
    }
}

static inline void peers_count_change(const struct peer_table *peers) {
    atomic_fetch_add(&peers->summary->changes, 1);
    peers_wake_monitor(peers);
}

/* Call it before the captured call enters the history. */
static inline void peers_set_captured(const struct peer_table *peers) {
    if (!atomic_load(&peers->summary->has_captured)) {
        atomic_store(&peers->summary->has_captured, true);
    }
}

/* After this rank has changed its own entry. */
static inline void peers_send_news(const struct peer_table *peers) {
    peers_count_change(peers);
    if (peers->on_news) {
        peers->on_news(peers->owner);
    }
}

/* For a rank that was given the peer table and has hung up. It does nothing if that rank came. */
void peer_mark_no_show(const struct peer_table *peers, int rank, int pid);

/* The first rank of this host from `rank` on, or the rank count. It reads no entry. */
int peers_next_local(const struct peer_table *peers, int rank);

#define FOR_EACH_LOCAL_RANK(rank, peers)                                                           \
    for (int rank = peers_next_local(peers, 0); (rank) < (peers)->rank_count;                      \
         (rank) = peers_next_local(peers, (rank) + 1))

/* These mark the ranks of this host that have died. */
void peer_check_life(const struct peer_table *peers, int rank);
void peers_check_lives(const struct peer_table *peers);

static inline struct peer *peers_own_entry(const struct peer_table *peers) {
    return &peers->entries[peers->rank];
}

static inline bool peer_is_gone(const struct peer_table *peers, int rank) {
    return atomic_load(&peers->entries[rank].liveness.presence) > PRESENCE_HERE;
}

static inline bool peer_has_ended(const struct peer_table *peers, int rank) {
    return atomic_load(&peers->entries[rank].liveness.has_ended);
}

/* Whether a peer has made a collective call that this rank has not, or is gone. */
static inline bool peers_need_this_rank(const struct peer_table *peers) {
    return atomic_load(&peers->summary->has_absences) ||
           call_is_before(history_latest(&peers_own_entry(peers)->calls.collectives),
                          atomic_load(&peers->summary->latest_call));
}

/* False for a rank that has yet to come. */
static inline bool peer_is_remote(const struct peer_table *peers, int rank) {
    const struct peer *entry = &peers->entries[rank];
    return atomic_load(&entry->liveness.presence) != PRESENCE_AWAITED && entry->identity.is_remote;
}

/* The first rank that has come and is in that process, or -1. An unknown scope matches any. */
int peers_find_process(const struct peer_table *peers, const struct process *process);

int peers_count_awaited(const struct peer_table *peers);

/*
 * Whether its monitor has not run for a while, as when its process is stopped. Of a rank on
 * another host that can be told only while a query is under way.
 */
bool peer_is_silent(const struct peer_table *peers, int rank);

int64_t peers_query_period(const struct peer_table *peers);
void peers_record_query(const struct peer_table *peers);

/* Why start-up was refused to all ranks, or NULL. */
const char *peers_refusal(const struct peer_table *peers);
void peers_refuse(const struct peer_table *peers, const char *reason);

/* Why ranks may be missing, or NULL. The first text stands, until an empty one withdraws it. */
const char *peers_read_hint(const struct peer_table *peers);
void peers_hint(const struct peer_table *peers, const char *hint);

/*
 * Adds "rank 3 (host gpu7, pid 1234)", during a shrink OF_THE_PARENT, and in a subgroup its name
 * and the rank's number in the job.
 */
void peer_name(const struct peer_table *peers, int rank, struct text *text);

/* Adds "rank 1 (host a, pid 7), rank 4 (host b, pid 9)", or the first few "and 3 more". */
void peers_name_set(const struct peer_table *peers, const struct rank_set *ranks,
                    struct text *text);

/* Adds "1, 4 to 9", and in a subgroup their numbers in the job. */
void peers_list_numbers(const struct peer_table *peers, const struct rank_set *ranks,
                        struct text *text);

/* In a subgroup, adds " (rank 7 of the job)". */
void peer_add_job_rank(const struct peer_table *peers, int rank, struct text *text);
