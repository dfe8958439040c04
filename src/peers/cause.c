#include "peers/cause.h"

#include "peers/peer_table.h"

#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, peer_table) rosters = LIST_HEAD_INITIALIZER(rosters);

static void forget_rosters(void) {
    pthread_mutex_init(&lock, NULL);
    LIST_INIT(&rosters);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_rosters);
}

void cause_add_peers(struct peer_table *peers) {
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&rosters, peers, in_process);
    pthread_mutex_unlock(&lock);
}

void cause_remove_peers(struct peer_table *peers) {
    pthread_mutex_lock(&lock);
    LIST_REMOVE(peers, in_process);
    pthread_mutex_unlock(&lock);
}

static bool is_here(const struct peer_table *peers) {
    return !peer_is_gone(peers, peers->rank);
}

static void announce_change(const struct peer_table *peers) {
    atomic_fetch_add(&peers_own_entry(peers)->cause_state, 1);
    peers_send_news(peers);
}

void cause_post(const struct peer_table *origin, const char *error) {
    pthread_mutex_lock(&lock);
    struct peer_table *peers;
    LIST_FOREACH(peers, &rosters, in_process) {
        if (is_here(peers) && !cause_stands(peers, peers->rank)) {
            snprintf(peers_own_entry(peers)->cause, PEERS_TEXT_BYTES, "%s%.*s",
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
    LIST_FOREACH(peers, &rosters, in_process) {
        if (is_here(peers) && cause_stands(peers, peers->rank)) {
            announce_change(peers);
        }
    }
    pthread_mutex_unlock(&lock);
}

bool cause_stands(const struct peer_table *peers, int rank) {
    return cause_state_stands(atomic_load(&peers->entries[rank].cause_state));
}

void cause_describe(const struct peer_table *peers, int rank, struct text *text) {
    if (cause_stands(peers, rank)) {
        text_add(text, "%.*s. After that error, ", PEERS_TEXT_BYTES - 1,
                 peers->entries[rank].cause);
    }
}
