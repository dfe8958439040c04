#include "peers/cause.h"

#include "peers/peer_table.h"

#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, peer_table) tables = TAILQ_HEAD_INITIALIZER(tables);

static void forget_tables(void) {
    pthread_mutex_init(&lock, NULL);
    TAILQ_INIT(&tables);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_tables);
}

void cause_add_peers(struct peer_table *peers) {
    pthread_mutex_lock(&lock);
    TAILQ_INSERT_TAIL(&tables, peers, in_process);
    pthread_mutex_unlock(&lock);
}

void cause_remove_peers(struct peer_table *peers) {
    pthread_mutex_lock(&lock);
    TAILQ_REMOVE(&tables, peers, in_process);
    pthread_mutex_unlock(&lock);
}

static bool is_here(const struct peer_table *peers) {
    return !peer_is_gone(peers, peers->rank);
}

static void announce_change(const struct peer_table *peers) {
    atomic_fetch_add(&peers_own_entry(peers)->errors.cause_state, 1);
    peers_send_news(peers);
}

void cause_post(const struct peer_table *origin, const char *error) {
    pthread_mutex_lock(&lock);
    struct peer_table *peers;
    TAILQ_FOREACH(peers, &tables, in_process) {
        if (is_here(peers) && !cause_stands(peers, peers->rank)) {
            snprintf(peers_own_entry(peers)->errors.cause, PEERS_TEXT_BYTES, "%s%.*s",
                     peers == origin ? "" : "in another communicator, ", PEERS_TEXT_BYTES - 32,
                     error);
            announce_change(peers);
        }
    }
    pthread_mutex_unlock(&lock);
}

void cause_withdraw(void) {
    pthread_mutex_lock(&lock);
    struct peer_table *peers;
    TAILQ_FOREACH(peers, &tables, in_process) {
        if (is_here(peers) && cause_stands(peers, peers->rank)) {
            announce_change(peers);
        }
    }
    pthread_mutex_unlock(&lock);
}

bool cause_stands(const struct peer_table *peers, int rank) {
    return cause_state_stands(atomic_load(&peers->entries[rank].errors.cause_state));
}

void cause_describe(const struct peer_table *peers, int rank, struct text *text) {
    if (cause_stands(peers, rank)) {
        text_add(text, "%.*s. After that error, ", PEERS_TEXT_BYTES - 1,
                 peers->entries[rank].errors.cause);
    }
}

rondo_status peer_explain_absence(const struct peer_table *peers, int rank, struct text *text) {
    const struct peer *entry = &peers->entries[rank];
    const enum presence presence = atomic_load(&entry->liveness.presence);
    if (presence == PRESENCE_FAILED && status_names_culprit(entry->errors.failure.status)) {
        text_add(text, "%s", entry->errors.failure.text);
        return entry->errors.failure.status;
    }
    if (presence != PRESENCE_UNREACHABLE) {
        cause_describe(peers, rank, text);
    }
    peer_name(peers, rank, text);
    if (presence == PRESENCE_FAILED) {
        text_add(text, " failed: %s", entry->errors.failure.text);
    } else if (presence == PRESENCE_UNREACHABLE) {
        text_add(text, " cannot be reached: %s", entry->errors.failure.text);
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
