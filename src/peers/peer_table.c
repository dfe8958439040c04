#include "peers/peer_table.h"

#include "peers/segment.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define SILENCE (250 * MILLISECOND)

enum text_state {
    TEXT_NONE,
    TEXT_BEING_WRITTEN,
    TEXT_READY,
    TEXT_WITHDRAWN
};

/* The one who moves its state from TEXT_NONE writes it. */
struct text_once {
    _Atomic enum text_state state;
    char string[ROSTER_TEXT_BYTES];
};

/* Every release starts the segment with the first three, so that any two can tell each other apart.
 */
struct roster_header {
    char version[32];
    int rank_count;
    struct text_once refusal;
    struct text_once hint;
    uint64_t host_token;
    _Atomic int64_t roll_calls_since;
    _Atomic int64_t roll_called_at;
};

static size_t cards_offset(void) {
    return round_up(sizeof(struct roster_header), CARD_SPACING);
}

size_t roster_bytes(int rank_count) {
    return round_up(cards_offset() + (size_t)rank_count * sizeof(struct card), SEGMENT_ALIGNMENT);
}

void roster_format(void *memory, int rank_count, uint64_t host_token) {
    struct roster_header *header = memory;
    snprintf(header->version, sizeof header->version, "%s", rondo_version());
    header->rank_count = rank_count;
    header->host_token = host_token;

    pthread_mutexattr_t attributes;
    pthread_mutexattr_init(&attributes);
    pthread_mutexattr_setpshared(&attributes, PTHREAD_PROCESS_SHARED);
    pthread_mutexattr_setrobust(&attributes, PTHREAD_MUTEX_ROBUST);
    struct card *cards = (struct card *)((char *)memory + cards_offset());
    for (int rank = 0; rank < rank_count; rank++) {
        pthread_mutex_init(&cards[rank].life, &attributes);
    }
    pthread_mutexattr_destroy(&attributes);
}

static void write_once(struct text_once *text, const char *string) {
    enum text_state expected = TEXT_NONE;
    if (atomic_compare_exchange_strong(&text->state, &expected, TEXT_BEING_WRITTEN)) {
        snprintf(text->string, sizeof text->string, "%.*s", ROSTER_TEXT_BYTES - 1, string);
        atomic_store(&text->state, TEXT_READY);
    }
}

static const char *read_once(const struct text_once *text) {
    return atomic_load(&text->state) == TEXT_READY ? text->string : NULL;
}

void roster_refuse(const struct roster *roster, const char *reason) {
    write_once(&roster->header->refusal, reason);
}

const char *roster_refusal(const struct roster *roster) {
    return read_once(&roster->header->refusal);
}

void roster_hint(const struct roster *roster, const char *hint) {
    if (*hint) {
        write_once(&roster->header->hint, hint);
    } else {
        atomic_store(&roster->header->hint.state, TEXT_WITHDRAWN);
    }
}

const char *roster_read_hint(const struct roster *roster) {
    return read_once(&roster->header->hint);
}

static bool admits(struct roster_header *header, const char *claimant, const char *version,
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
    return false;
}

bool roster_admits(const struct roster *roster, const char *claimant, const char *version,
                   int rank_count) {
    struct text reason = {0};
    return admits(roster->header, claimant, version, rank_count, &reason);
}

rondo_status roster_open(struct roster *roster, void *memory, int rank, int rank_count) {
    char claimant[64];
    snprintf(claimant, sizeof claimant, "rank %d (pid %d)", rank, getpid());
    struct text reason = {0};
    if (!admits(memory, claimant, rondo_version(), rank_count, &reason)) {
        return fail(RONDO_ERROR_MISMATCH, "%s", reason.string);
    }
    *roster = (struct roster){.header = memory,
                              .cards = (struct card *)((char *)memory + cards_offset()),
                              .rank = rank,
                              .rank_count = rank_count};
    return RONDO_OK;
}

bool roster_view(struct roster *roster, const void *memory, size_t bytes) {
    struct roster_header *header = (struct roster_header *)memory;
    if (bytes < sizeof *header ||
        strncmp(header->version, rondo_version(), sizeof header->version) != 0) {
        return false;
    }
    const int rank_count = header->rank_count;
    *roster = (struct roster){.header = header,
                              .cards = (struct card *)((char *)memory + cards_offset()),
                              .rank = -1,
                              .rank_count = rank_count};
    return rank_count >= 1 && rank_count <= MAX_RANKS && roster_bytes(rank_count) <= bytes;
}

rondo_status roster_sign_in(const struct roster *roster, const char *comm_name, int device) {
    struct card *card = roster_own_card(roster);
    const int error = pthread_mutex_trylock(&card->life);
    if (error == 0 && atomic_load(&card->presence) == PRESENCE_AWAITED) {
        card->pid = getpid();
        card->pid_scope = process_self().scope;
        card->host_token = roster->header->host_token;
        gethostname(card->host, sizeof card->host - 1);
        snprintf(card->comm.name, sizeof card->comm.name, "%s", comm_name);
        card->comm.device = device;
        atomic_store(&card->heartbeat, clock_now());
        atomic_store(&card->presence, PRESENCE_HERE);
        return RONDO_OK;
    }
    if (error == 0 || error == EOWNERDEAD) {
        pthread_mutex_unlock(&card->life);
    }
    struct text reason = {0};
    text_add(&reason, "duplicate rank: pid %d also claims to be rank %d", getpid(), roster->rank);
    roster_refuse(roster, reason.string);
    return fail(RONDO_ERROR_MISMATCH, "%s", reason.string);
}

void roster_sign_out(const struct roster *roster) {
    atomic_store(&roster_own_card(roster)->has_ended, true);
    pthread_mutex_unlock(&roster_own_card(roster)->life);
}

void roster_announce(const struct roster *roster, int rank, enum presence presence) {
    enum presence expected = PRESENCE_HERE;
    if (!atomic_compare_exchange_strong(&roster->cards[rank].presence, &expected, presence)) {
        return;
    }
    for (int peer = 0; peer < roster->rank_count; peer++) {
        bell_ring(&roster->cards[peer].caller_bell);
    }
}

void roster_depart(const struct roster *roster, enum presence presence,
                   const struct failure *failure) {
    if (failure && !roster_is_gone(roster, roster->rank)) {
        roster_own_card(roster)->failure = *failure;
    }
    roster_announce(roster, roster->rank, presence);
    roster_send_news(roster);
}

void roster_wake_callers(const struct roster *roster) {
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (!roster_is_remote(roster, rank)) {
            bell_wake(&roster->cards[rank].caller_bell);
        }
    }
}

void roster_mark_no_show(const struct roster *roster, int rank, int pid) {
    struct card *card = &roster->cards[rank];
    if (atomic_load(&card->presence) != PRESENCE_AWAITED) {
        return;
    }
    const int error = pthread_mutex_trylock(&card->life);
    if (error != 0 && error != EOWNERDEAD) {
        return;
    }
    if (atomic_load(&card->presence) == PRESENCE_AWAITED) {
        card->pid = pid;
        card->pid_scope = roster_own_card(roster)->pid_scope;
        card->host_token = roster->header->host_token;
        memcpy(card->host, roster_own_card(roster)->host, sizeof card->host);
        card->failure.status = RONDO_ERROR_SYSTEM;
        snprintf(card->failure.text, sizeof card->failure.text, "it died or gave up while joining");
        atomic_store(&card->presence, PRESENCE_FAILED);
        atomic_store(&card->has_ended, true);
    }
    pthread_mutex_unlock(&card->life);
}

void roster_check_lives(const struct roster *roster) {
    for (int rank = 0; rank < roster->rank_count; rank++) {
        struct card *card = &roster->cards[rank];
        if (rank == roster->rank || atomic_load(&card->presence) == PRESENCE_AWAITED ||
            card->is_mirror || atomic_load(&card->has_ended)) {
            continue;
        }
        const int error = pthread_mutex_trylock(&card->life);
        if (error == EBUSY) {
            continue;
        }
        /* A rank that leaves in good order says so before it lets go, and then this does nothing.
         */
        roster_announce(roster, rank, PRESENCE_DEAD);
        atomic_store(&card->has_ended, true);
        if (error == 0 || error == EOWNERDEAD) {
            pthread_mutex_unlock(&card->life);
        }
    }
}

int roster_find_process(const struct roster *roster, const struct process *process) {
    for (int rank = 0; rank < roster->rank_count; rank++) {
        const struct card *card = &roster->cards[rank];
        if (atomic_load(&card->presence) != PRESENCE_AWAITED && card->pid == process->pid &&
            (card->pid_scope == process->scope || card->pid_scope == 0 || process->scope == 0)) {
            return rank;
        }
    }
    return -1;
}

int roster_count_awaited(const struct roster *roster) {
    int count = 0;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        count += atomic_load(&roster->cards[rank].presence) == PRESENCE_AWAITED;
    }
    return count;
}

/* Every rank's pulse goes everywhere, so a larger job takes longer over it. */
int64_t roster_roll_call_period(const struct roster *roster) {
    return (100 + 8 * roster->rank_count) * MILLISECOND;
}

static int64_t remote_silence(const struct roster *roster) {
    return roster_roll_call_period(roster) + SILENCE / 2;
}

void roster_note_roll_call(const struct roster *roster) {
    const int64_t now = clock_now();
    if (now - atomic_load(&roster->header->roll_called_at) > remote_silence(roster)) {
        atomic_store(&roster->header->roll_calls_since, now);
    }
    atomic_store(&roster->header->roll_called_at, now);
}

bool roster_is_silent(const struct roster *roster, int rank) {
    const int64_t now = clock_now();
    const int64_t quiet = now - atomic_load(&roster->cards[rank].heartbeat);
    if (!roster_is_remote(roster, rank)) {
        return quiet > SILENCE;
    }
    const int64_t limit = remote_silence(roster);
    return quiet > limit && now - atomic_load(&roster->header->roll_called_at) <= limit &&
           now - atomic_load(&roster->header->roll_calls_since) > limit;
}

void roster_name(const struct roster *roster, int rank, struct text *text) {
    const struct card *card = &roster->cards[rank];
    const int *parent_ranks = atomic_load(&roster->parent_ranks);
    const struct subgroup *subgroup = roster->subgroup;
    text_add(text, "rank %d", parent_ranks ? parent_ranks[rank] : rank);
    if (atomic_load(&card->presence) != PRESENCE_AWAITED) {
        text_add(text, " (host %.63s, pid %d)", card->host, card->pid);
    }
    if (parent_ranks) {
        text_add(text, OF_THE_PARENT);
    } else if (subgroup && subgroup->name[0]) {
        text_add(text, " of group \"%s\"", subgroup->name);
    } else if (subgroup) {
        text_add(text, " of a subgroup");
    }
    if (subgroup) {
        text_add(text, " (rank %d of the job)", subgroup->job_ranks[rank]);
    }
}

void roster_name_set(const struct roster *roster, const struct rank_set *ranks, struct text *text) {
    const int most_named = 8;
    int count = 0;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (rank_set_has(ranks, rank) && count++ < most_named) {
            text_add(text, "%s", count > 1 ? ", " : "");
            roster_name(roster, rank, text);
        }
    }
    if (count > most_named) {
        text_add(text, " and %d more", count - most_named);
    }
}

rondo_status roster_explain_absence(const struct roster *roster, int rank, struct text *text) {
    const struct card *card = &roster->cards[rank];
    const enum presence presence = atomic_load(&card->presence);
    if (presence == PRESENCE_FAILED && status_names_culprit(card->failure.status)) {
        text_add(text, "%s", card->failure.text);
        return card->failure.status;
    }
    if (presence != PRESENCE_UNREACHABLE) {
        cause_describe(roster, rank, text);
    }
    roster_name(roster, rank, text);
    if (presence == PRESENCE_FAILED) {
        text_add(text, " failed: %s", card->failure.text);
    } else if (presence == PRESENCE_UNREACHABLE) {
        text_add(text, " cannot be reached: %s", card->failure.text);
    } else if (presence == PRESENCE_REVOKED) {
        text_add(text, " revoked the communicator");
    } else if (presence == PRESENCE_ABORTED) {
        text_add(text, " aborted the communicator");
    } else if (presence == PRESENCE_LEFT) {
        text_add(text, " destroyed the communicator and left");
    } else {
        text_add(text, " died, or exited without destroying the communicator");
    }
    return RONDO_ERROR_PEER;
}
