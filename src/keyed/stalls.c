/* Keys that wait: they are posted for `rondo status`, warned of, and timed out. */
#include "keyed/session.h"
#include "peers/remote/mirror.h"
#include "util/log.h"

#include <stdio.h>

#define REVIEW_PERIOD (50 * MILLISECOND)

enum {
    MOST_KEYS_SHOWN = 3
};

struct stalled_key {
    int64_t since;
    bool is_own;
    bool is_only_named;     /* as a dependency */
    bool lacks_submissions; /* else the ranks have not been heard from */
    struct rank_set missing;
    struct text name;
};

/* The oldest, with this rank's own oldest among them. */
struct stalled_keys {
    size_t count; /* of all */
    size_t shown_count;
    struct stalled_key shown[MOST_KEYS_SHOWN];
};

static void describe_use(const struct use *use, int rank_count, struct stalled_key *stalled) {
    *stalled = (struct stalled_key){.since = use->since,
                                    .is_own = use->own != NULL,
                                    .is_only_named = use->arrival_count == 0,
                                    .lacks_submissions = true};
    handle_name_key(use->own ? use->own->owner : NULL, use->key->name, &stalled->name);
    for (int rank = 0; rank < rank_count; rank++) {
        if (!use_has_arrival(use, rank)) {
            rank_set_add(&stalled->missing, rank);
        }
    }
}

static void find_in_agenda(const struct agenda *agenda, struct stalled_keys *keys) {
    bool shows_own = false;
    for (const struct use *use = agenda->keys.earliest; use; use = use->later) {
        if (use->arrival_count == agenda->keys.rank_count) {
            continue;
        }
        keys->count++;
        const bool has_room = keys->shown_count < MOST_KEYS_SHOWN;
        if (has_room || (use->own && !shows_own)) {
            keys->shown_count += has_room;
            describe_use(use, agenda->keys.rank_count, &keys->shown[keys->shown_count - 1]);
            shows_own |= use->own != NULL;
        }
    }
}

/* The oldest of those that the agenda does not hold: they wait for a round, or are running. */
static void find_outside_agenda(struct session *session, const struct rank_set *unheard,
                                struct stalled_keys *keys) {
    struct manager *manager = session->manager;
    pthread_mutex_lock(&manager->lock);
    const struct queue *queues[] = {&session->batch.members, &session->announced,
                                    &session->unannounced, &manager->inbox};
    for (size_t i = 0; i < COUNT_OF(queues) && keys->count == 0; i++) {
        const struct submission *oldest = queues[i]->first;
        if (oldest && oldest->owner) {
            struct stalled_key *stalled = keys->shown;
            *stalled = (struct stalled_key){
                .since = max_time(oldest->since, session->heard_at),
                .is_own = true,
                .lacks_submissions = atomic_load(&session->control->status) == RONDO_IN_PROGRESS,
                .missing = *unheard};
            handle_name_key(oldest->owner, submission_key(oldest), &stalled->name);
            keys->count = keys->shown_count = 1;
        }
    }
    pthread_mutex_unlock(&manager->lock);
}

static void describe(const struct session *session, const struct stalled_keys *keys, int64_t now,
                     struct text *text) {
    const struct peer_table *peers = &session->manager->parent->peers;
    const struct peer_table *control = session->control && atomic_load(&session->control->is_set_up)
                                           ? &session->control->peers
                                           : NULL;
    for (const struct stalled_key *key = keys->shown; key < keys->shown + keys->shown_count;
         key++) {
        text_add(text, "%s%s%s has waited %.1f s for ", key == keys->shown ? "" : "; ",
                 key->name.string, key->is_only_named ? ", on which another depends," : "",
                 (double)(now - key->since) / SECOND);
        peers_name_set(peers, &key->missing, text);
        text_add(text, " to %s", key->lacks_submissions ? "submit it" : "answer");
    }
    if (keys->count > keys->shown_count) {
        text_add(text, "; %zu more are waiting", keys->count - keys->shown_count);
    }
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (!rank_set_has(&keys->shown->missing, rank)) {
            continue;
        }
        if (mirror_is_stalled(peers, rank) || (control && mirror_is_stalled(control, rank))) {
            text_add(text, "; no bytes move on the link to rank %d", rank);
            return;
        }
        if (peer_is_silent(peers, rank)) {
            text_add(text, "; rank %d is not responding", rank);
            return;
        }
    }
}

static void post(const struct stalled_keys *keys, const rondo_comm *parent, int64_t now) {
    const struct stalled_key *key = keys->shown;
    for (size_t i = 1; !key->is_own && i < keys->shown_count; i++) {
        key = keys->shown[i].is_own ? &keys->shown[i] : key;
    }
    struct wait_record record = {.since = key->since, .looked_at = now, .blockers = key->missing};
    snprintf(record.call, sizeof record.call, "%.127s", key->name.string);
    while (record.blocker < parent->rank_count && !rank_set_has(&key->missing, record.blocker)) {
        record.blocker++;
    }
    record.suspect = record.blocker;
    wait_record_post(&parent->entry->stalled_key, &record);
}

void stalls_withdraw(const struct session *session) {
    wait_record_withdraw(&session->manager->parent->entry->stalled_key);
}

static void report(struct session *session, const struct stalled_keys *keys, int64_t now) {
    struct manager *manager = session->manager;
    const rondo_comm *parent = manager->parent;
    const double waited = (double)(now - keys->shown->since) / SECOND;
    const double timeout = atomic_load(&manager->timeout);
    const double warn_after = manager->options.settings.warn_after;
    const double since_warning = (double)(now - session->last_warning) / SECOND;
    struct text text = {0};
    if (timeout > 0 && waited >= timeout) {
        describe(session, keys, now, &text);
        text_add(&text, " (RONDO_TIMEOUT)");
        manager_fail(manager, atomic_load(&manager->generation), RONDO_ERROR_TIMEOUT, text.string);
    } else if (waited < warn_after) {
        session->warnings = 0;
    } else if (warn_after > 0 && since_warning >= warn_after * session->warnings) {
        session->warnings = 2 * session->warnings + 2; /* ever more seldom */
        session->last_warning = now;
        describe(session, keys, now, &text);
        log_warn("on rank %d: %s", parent->rank, text.string);
    }
}

void stalls_review(struct session *session, const struct rank_set *unheard) {
    const int64_t now = clock_now();
    if (now < session->next_review) {
        return;
    }
    session->next_review = now + REVIEW_PERIOD;
    struct stalled_keys keys;
    keys.count = keys.shown_count = 0;
    find_in_agenda(&session->agenda, &keys);
    if (keys.count == 0 && unheard) {
        find_outside_agenda(session, unheard, &keys);
    }
    if (keys.count == 0) {
        session->warnings = 0;
        stalls_withdraw(session);
        return;
    }
    post(&keys, session->manager->parent, now);
    report(session, &keys, now);
}
