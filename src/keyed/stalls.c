/* Finds the keys that wait, and hands them to the stall reporter. */
#include "keyed/coordinator.h"
#include "monitor/stall.h"
#include "util/timeouts.h"

enum {
    MOST_KEYS_SHOWN = 3
};

/* The oldest, with this rank's own oldest among them. */
struct stalled_keys {
    size_t visits;
    size_t count; /* of all */
    size_t shown_count;
    struct stalled_wait shown[MOST_KEYS_SHOWN];
    struct text names[MOST_KEYS_SHOWN];
    bool is_only_named[MOST_KEYS_SHOWN]; /* as a dependency */
    const struct stalled_wait *own;      /* or NULL */
};

/* Fills in the last of those shown, but for its ranks. */
static struct stalled_wait *show(struct stalled_keys *keys, const struct submission *own,
                                 const char *name, int64_t since) {
    const size_t place = keys->shown_count - 1;
    keys->names[place].length = 0;
    handle_name_key(own ? own->owner : NULL, name, &keys->names[place]);
    keys->shown[place] = (struct stalled_wait){.since = since, .name = keys->names[place].string};
    keys->is_only_named[place] = false;
    if (own && !keys->own) {
        keys->own = &keys->shown[place];
    }
    return &keys->shown[place];
}

static void find_in_scheduler(const struct scheduler *scheduler, struct stalled_keys *keys) {
    const int rank_count = scheduler->peers->rank_count;
    const struct use *use;
    TAILQ_FOREACH(use, &scheduler->keys.uses, in_table) {
        keys->visits++;
        if (use->arrival_count == rank_count) {
            continue;
        }
        keys->count++;
        const bool has_room = keys->shown_count < MOST_KEYS_SHOWN;
        if (!has_room && (!use->own || keys->own)) {
            continue;
        }
        keys->shown_count += has_room;
        struct stalled_wait *wait = show(keys, use->own, use->key->name, use->since);
        keys->is_only_named[keys->shown_count - 1] = use->arrival_count == 0;
        for (int rank = 0; rank < rank_count; rank++) {
            if (!use_has_arrival(use, rank)) {
                rank_set_add(&wait->ranks, rank);
            }
        }
    }
}

/* The oldest of those that the scheduler does not hold: they wait for a round, or are running. */
static void find_outside_scheduler(struct keyed_worker *worker, const struct rank_set *unheard,
                                   struct stalled_keys *keys) {
    struct coordinator *coordinator = worker->coordinator;
    const bool have_met = comm_is_set_up(worker->control);
    pthread_mutex_lock(&coordinator->lock);
    const struct submissions *lists[] = {&worker->batch.members, &worker->sent, &worker->unsent,
                                         &coordinator->posted};
    for (size_t i = 0; i < COUNT_OF(lists) && keys->count == 0; i++) {
        const struct submission *oldest = TAILQ_FIRST(lists[i]);
        if (oldest && oldest->owner) {
            keys->count = keys->shown_count = 1;
            struct stalled_wait *wait = show(keys, oldest, submission_key(oldest),
                                             max_time(oldest->since, worker->last_round));
            wait->ranks = *unheard;
            wait->ranks_have_called = have_met;
        }
    }
    pthread_mutex_unlock(&coordinator->lock);
}

static void report(struct keyed_worker *worker, struct stalled_keys *keys) {
    struct coordinator *coordinator = worker->coordinator;
    stall_post_key(coordinator->peers, keys->own ? keys->own : keys->shown);
    for (size_t i = 0; i < keys->shown_count; i++) {
        text_add(&keys->names[i], "%s",
                 keys->is_only_named[i] ? ", on which another depends," : "");
    }
    const struct stall_report stall = {
        .kind = STALL_OF_KEY,
        .rank = coordinator->peers->rank,
        .table = {.peers = coordinator->peers,
                  .inner = comm_is_set_up(worker->control) ? comm_peers(worker->control) : NULL},
        .waits = keys->shown,
        .wait_count = keys->shown_count,
        .waits_left_out = keys->count - keys->shown_count};
    struct text error = {0};
    const rondo_status status =
        stall_review(&stall, comm_settings(coordinator->parent)->warn_after,
                     atomic_load(&coordinator->timeout), &worker->warn_at, &error);
    if (status != RONDO_OK) {
        coordinator_fail(coordinator, atomic_load(&coordinator->generation), status, error.string);
    }
}

void stalls_withdraw(struct keyed_worker *worker) {
    worker->warn_at = 0;
    stall_post_key(worker->coordinator->peers, NULL);
}

void stalls_review(struct keyed_worker *worker, const struct rank_set *unheard) {
    const int64_t now = clock_now();
    if (now < worker->next_review) {
        return;
    }
    struct stalled_keys keys;
    keys.visits = keys.count = keys.shown_count = 0;
    keys.own = NULL;
    find_in_scheduler(&worker->scheduler, &keys);
    worker->next_review =
        now + max_time(KEY_REVIEW_PERIOD, (int64_t)keys.visits * KEY_REVIEW_PERIOD_PER_USE);
    if (keys.count == 0 && unheard) {
        find_outside_scheduler(worker, unheard, &keys);
    }
    if (keys.count == 0) {
        stalls_withdraw(worker);
    } else {
        report(worker, &keys);
    }
}
