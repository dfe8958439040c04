#include "peers/cause.h"

#include "peers/peer_table.h"

#include <stdio.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, roster) rosters = LIST_HEAD_INITIALIZER(rosters);

static void forget_rosters(void) {
    pthread_mutex_init(&lock, NULL);
    LIST_INIT(&rosters);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, forget_rosters);
}

void cause_add_roster(struct roster *roster) {
    pthread_mutex_lock(&lock);
    LIST_INSERT_HEAD(&rosters, roster, in_process);
    pthread_mutex_unlock(&lock);
}

void cause_remove_roster(struct roster *roster) {
    pthread_mutex_lock(&lock);
    LIST_REMOVE(roster, in_process);
    pthread_mutex_unlock(&lock);
}

static bool is_here(const struct roster *roster) {
    return !roster_is_gone(roster, roster->rank);
}

static void announce_change(const struct roster *roster) {
    atomic_fetch_add(&roster_own_card(roster)->cause_state, 1);
    roster_send_news(roster);
}

void cause_post(const struct roster *origin, const char *error) {
    pthread_mutex_lock(&lock);
    struct roster *roster;
    LIST_FOREACH(roster, &rosters, in_process) {
        if (is_here(roster) && !cause_stands(roster, roster->rank)) {
            snprintf(roster_own_card(roster)->cause, ROSTER_TEXT_BYTES, "%s%.*s",
                     roster == origin ? "" : "in another communicator, ", ROSTER_TEXT_BYTES - 32,
                     error);
            announce_change(roster);
        }
    }
    pthread_mutex_unlock(&lock);
}

void cause_withdraw(void) {
    pthread_mutex_lock(&lock);
    struct roster *roster;
    LIST_FOREACH(roster, &rosters, in_process) {
        if (is_here(roster) && cause_stands(roster, roster->rank)) {
            announce_change(roster);
        }
    }
    pthread_mutex_unlock(&lock);
}

bool cause_stands(const struct roster *roster, int rank) {
    return cause_state_stands(atomic_load(&roster->cards[rank].cause_state));
}

void cause_describe(const struct roster *roster, int rank, struct text *text) {
    if (cause_stands(roster, rank)) {
        text_add(text, "%.*s. After that error, ", ROSTER_TEXT_BYTES - 1,
                 roster->cards[rank].cause);
    }
}
