#include "monitor/stall.h"

#include "util/hash_table.h"
#include "util/log.h"
#include "util/timeouts.h"

#include <stdio.h>

static _Thread_local struct {
    int (*check)(void *context);
    void *context;
} interrupt;

/* ---- The words ---- */

static const char *const condition_names[] = {[RANK_ALIVE] = "is alive",
                                              [RANK_ABSENT] = "has not arrived",
                                              [RANK_SILENT] = "is not responding",
                                              [RANK_LINK_STALLED] =
                                                  "is behind a link on which no bytes move"};

static bool is_in_trouble(enum rank_condition condition) {
    return condition == RANK_SILENT || condition == RANK_LINK_STALLED;
}

/* Of several ranks, one that is in trouble tells most, and then one that waits itself. */
static int choose_suspect(const struct wait_table *table, const struct rank_set *ranks) {
    int waiting = -1;
    FOR_EACH_RANK_IN(rank, ranks, table->peers->rank_count) {
        if (is_in_trouble(wait_table_condition(table, rank))) {
            return rank;
        }
        if (waiting < 0 && wait_record_since(&table->peers->entries[rank].waits.call) != 0) {
            waiting = rank;
        }
    }
    return waiting >= 0 ? waiting : rank_set_next(ranks, 0);
}

/* For a sentence that ends in the suspect's name. */
static void add_condition(const struct stall_report *report, enum rank_condition condition,
                          struct text *text) {
    if (condition == RANK_LINK_STALLED) {
        text_add(text, ", and no bytes move on the link to it");
        return;
    }
    text_add(text, ", which %s", condition_names[condition]);
    if (condition == RANK_ALIVE && report->kind == STALL_OF_CALL) {
        text_add(text, report->waits->ranks_have_called ? " and has made that call"
                                                        : " but has not called");
    }
}

static void add_trouble(const char *rank_name, enum rank_condition condition, struct text *text) {
    if (condition == RANK_SILENT) {
        text_add(text, "; %s %s", rank_name, condition_names[condition]);
    } else {
        text_add(text, "; no bytes move on the link to %s", rank_name);
    }
}

/* A key's ranks are those of the user's communicator, so there the number is enough. */
static void add_suspect(const struct stall_report *report, int suspect, struct text *text) {
    const enum rank_condition condition = wait_table_condition(&report->table, suspect);
    const struct rank_set *ranks = &report->waits->ranks;
    const bool is_alone = rank_set_next(ranks, rank_set_next(ranks, 0) + 1) == MAX_RANKS;
    if (report->kind != STALL_OF_KEY && is_alone) {
        add_condition(report, condition, text);
    } else if (report->kind == STALL_OF_START_UP && condition == RANK_ABSENT) {
        text_add(text, ", which have not arrived");
    } else if (is_in_trouble(condition)) {
        struct text name = {0};
        if (report->kind == STALL_OF_KEY) {
            text_add(&name, "rank %d", suspect);
        } else {
            peer_name(report->table.peers, suspect, &name);
        }
        add_trouble(name.string, condition, text);
    }
}

/* A group waits for several ranks, so a chain can miss one that is in trouble. */
static void add_bystander(const struct stall_report *report, enum rank_condition condition,
                          struct text *text) {
    const struct peer_table *peers = report->table.peers;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (rank != report->rank && !peer_is_gone(peers, rank) &&
            wait_table_condition(&report->table, rank) == condition) {
            struct text name = {0};
            peer_name(peers, rank, &name);
            add_trouble(name.string, condition, text);
            return;
        }
    }
}

/* Says how the rank that is waited for fares, and what holds that one up in turn. */
static void add_cause(const struct stall_report *report, struct text *text) {
    const struct wait_table *table = &report->table;
    const int suspect = choose_suspect(table, &report->waits->ranks);
    if (suspect >= table->peers->rank_count) {
        return; /* the last of them has come just now */
    }
    add_suspect(report, suspect, text);
    const int last = wait_table_end_of_chain(table, suspect);
    const bool has_chain = last >= 0 && last != suspect && last != report->rank;
    const enum rank_condition condition = wait_table_condition(table, has_chain ? last : suspect);
    if (has_chain) {
        text_add(text, "; the chain of waits ends at ");
        peer_name(table->peers, last, text);
        text_add(text, ", which %s", condition_names[condition]);
    }
    if (!is_in_trouble(condition)) {
        add_bystander(report, RANK_SILENT, text);
    }
    if (condition != RANK_LINK_STALLED) {
        add_bystander(report, RANK_LINK_STALLED, text);
    }
}

struct stalled_wait stalled_call(const struct wait_record *record) {
    struct stalled_wait wait = {.since = record->since,
                                .name = record->call,
                                .ranks_have_called = record->suspect_has_called,
                                .collective = record->collective};
    rank_set_add(&wait.ranks, record->suspect);
    return wait;
}

static double seconds_since(int64_t time) {
    return (double)(clock_now() - time) / SECOND;
}

static void add_key(const struct stall_report *report, const struct stalled_wait *key,
                    struct text *text) {
    text_add(text, "%s%s has waited %.1f s for ", key == report->waits ? "" : "; ", key->name,
             seconds_since(key->since));
    peers_name_set(report->table.peers, &key->ranks, text);
    text_add(text, " to %s", key->ranks_have_called ? "answer" : "submit it");
}

/* The suspect is only the first of the ranks that have yet to make a collective call. */
static void add_late_ranks(const struct peer_table *peers, uint32_t call, struct text *text) {
    struct rank_set late = {0};
    int count = 0;
    for (int rank = 0; rank < peers->rank_count; rank++) {
        if (call_is_before(history_latest(&peers->entries[rank].calls.collectives), call)) {
            rank_set_add(&late, rank);
            count++;
        }
    }
    if (count > 1) {
        text_add(text, "; in all, ranks ");
        peers_list_numbers(peers, &late, text);
        text_add(text, " have not called");
    }
}

/* For a sentence that ends in "for ". */
static void add_awaited(const struct stall_report *report, struct text *text) {
    if (!report->table.peers) {
        text_add(text, "%s", report->detail);
        return;
    }
    peers_name_set(report->table.peers, &report->waits->ranks, text);
    add_cause(report, text);
    if (report->waits->collective != 0) {
        add_late_ranks(report->table.peers, report->waits->collective, text);
    }
    if (report->detail) {
        text_add(text, " (%s)", report->detail);
    }
}

void stall_describe(const struct stall_report *report, struct text *text) {
    if (report->kind == STALL_OF_KEY) {
        for (size_t i = 0; i < report->wait_count; i++) {
            add_key(report, &report->waits[i], text);
        }
        if (report->waits_left_out > 0) {
            text_add(text, "; %zu more are waiting", report->waits_left_out);
        }
        add_cause(report, text);
        return;
    }
    if (report->kind == STALL_OF_START_UP && report->table.peers) {
        peer_name(report->table.peers, report->rank, text); /* its number alone may mislead */
    } else {
        text_add(text, "rank %d", report->rank);
    }
    if (report->kind == STALL_OF_CALL) {
        peer_add_job_rank(report->table.peers, report->rank, text);
    }
    text_add(text, " has waited %.1f s in %s for ", seconds_since(report->waits->since),
             report->waits->name);
    add_awaited(report, text);
}

/* ---- When to warn, and when to time out ---- */

static rondo_status warn_or_time_out(const struct stall_report *report, int64_t *warn_at,
                                     int64_t give_up_at, struct text *error) {
    const int64_t now = clock_now();
    if (now >= give_up_at && report->kind == STALL_OF_START_UP) {
        text_add(error, "RONDO_INIT_TIMEOUT ran out while waiting for ");
        add_awaited(report, error);
        return RONDO_ERROR_TIMEOUT;
    }
    if (now >= give_up_at) {
        stall_describe(report, error);
        text_add(error, " (RONDO_TIMEOUT)");
        return RONDO_ERROR_TIMEOUT;
    }
    if (now >= *warn_at) {
        *warn_at = now + (now - report->waits->since);
        struct text warning = {0};
        if (report->kind == STALL_OF_KEY) {
            text_add(&warning, "on rank %d: ", report->rank);
        }
        stall_describe(report, &warning);
        log_warn("%s", warning.string);
    }
    return RONDO_OK;
}

rondo_status stall_review(const struct stall_report *report, double warn_after, double timeout,
                          int64_t *warn_at, struct text *error) {
    const int64_t since = report->waits->since;
    const int64_t first_warning = time_after(since, warn_after);
    /* While one overdue key follows another, their warnings grow as seldom as one key's would. */
    if (clock_now() < first_warning || *warn_at < first_warning) {
        *warn_at = first_warning;
    }
    return warn_or_time_out(report, warn_at, time_after(since, timeout), error);
}

/* ---- Calls ---- */

void rondo_thread_set_interrupt(int (*is_interrupted)(void *context), void *context) {
    interrupt.check = is_interrupted;
    interrupt.context = context;
}

bool stall_may_be_interrupted(void) {
    return interrupt.check != NULL;
}

bool stall_is_interrupted(void) {
    return interrupt.check && interrupt.check(interrupt.context);
}

rondo_status stall_interrupt(struct stall *stall, const char *call) {
    struct text text = {0};
    text_add(&text, "rank %d was interrupted in %s", stall->health->peers->rank, call);
    return health_record(stall->health, RONDO_ERROR_ABORTED, text.string);
}

static void begin_epoch(struct stall *stall, uint64_t links_hash, int64_t now) {
    stall->epoch++;
    stall->epochs_seen = 0;
    stall->links_hash = links_hash;
    stall->settled_since = now;
}

/* Begins a new epoch unless the rank is still settled, and its links are as they were. */
static void settle(struct stall *stall, struct wait_record *record, int64_t now) {
    uint64_t links_hash = 0;
    if (stall->survey_links && now - stall->since < SURVEY_LINKS_AFTER) {
        record->is_settled = false;
    } else if (stall->survey_links) {
        stall->survey_links(stall->links, &record->links);
        links_hash = hash_bytes(0, &record->links, sizeof record->links);
    }
    if (!record->is_settled || links_hash != stall->links_hash) {
        begin_epoch(stall, links_hash, now);
    }
    record->epoch = stall->epoch;
    record->epochs_seen = stall->epochs_seen;
    record->settled_since = stall->settled_since;
    if (now - stall->settled_since > READ_EPOCHS_AFTER) {
        stall->epochs_seen = deadlock_sum_epochs(stall->health->peers, &record->blockers);
    }
}

static struct stall_report report_of_call(const struct peer_table *peers,
                                          const struct stalled_wait *wait) {
    return (struct stall_report){.kind = STALL_OF_CALL,
                                 .rank = peers->rank,
                                 .table.peers = peers,
                                 .waits = wait,
                                 .wait_count = 1};
}

rondo_status stall_update(struct stall *stall, struct wait_record *record, double timeout) {
    if (stall->wait_hooks->check) {
        peers_wake_monitor(stall->health->peers);
        return stall->wait_hooks->check(stall->wait_hooks->context, record->suspect);
    }
    const struct peer_table *peers = stall->health->peers;
    const int64_t now = clock_now();
    if (stall->since == 0) {
        stall->since = stall->looked_at = now;
        stall->warn_at = 0;
        begin_epoch(stall, 0, now);
    }
    settle(stall, record, now);
    const int64_t timed_since = record->since != 0 ? record->since : stall->since;
    record->since = stall->since;
    record->looked_at = stall->looked_at;
    stall->looked_at = now;
    wait_record_post(&peers_own_entry(peers)->waits.call, record);
    peers_wake_monitor(peers);

    struct text cycle = {0};
    if (deadlock_find(peers, peers->rank, &cycle)) {
        return health_fail(stall->health, RONDO_ERROR_MISMATCH, cycle.string);
    }
    if (stall_is_interrupted()) {
        return stall_interrupt(stall, record->call);
    }
    struct stalled_wait wait = stalled_call(record);
    const bool is_overdue = now >= time_after(timed_since, timeout);
    wait.since = is_overdue ? timed_since : wait.since;
    const struct stall_report report = report_of_call(peers, &wait);
    struct text error = {0};
    const rondo_status status =
        stall_review(&report, stall->warn_after, is_overdue ? timeout : 0, &stall->warn_at, &error);
    return status == RONDO_OK ? RONDO_OK : health_fail(stall->health, status, error.string);
}

bool stall_peer_has_called(const struct peer_table *peers, int rank, uint32_t call) {
    const struct peer_calls *calls = &peers->entries[rank].calls;
    const bool has_captured = atomic_load(&peers->summary->has_captured);
    return !call_is_before(history_latest(has_captured ? &calls->executions : &calls->collectives),
                           call);
}

/* After a capture only ranks that wait show their calls, so one that has finished would seem late.
 */
void stall_find_suspect(const struct peer_table *peers, uint32_t call, struct wait_record *record) {
    const bool has_captured = atomic_load(&peers->summary->has_captured);
    record->collective = has_captured ? 0 : call;
    for (int peer = 0; record->suspect_has_called && peer < peers->rank_count; peer++) {
        if (peer == peers->rank) {
            continue;
        }
        if (!has_captured && !stall_peer_has_called(peers, peer, call)) {
            record->suspect = peer;
            record->suspect_has_called = false;
        } else if (peer_is_silent(peers, peer) && !peer_is_gone(peers, peer)) {
            record->suspect = peer;
        }
    }
}

void stall_reset(struct stall *stall) {
    if (stall->since != 0) {
        stall->since = 0;
        wait_record_withdraw(&peers_own_entry(stall->health->peers)->waits.call);
    }
}

void stall_report_ending(const struct health *health, const char *deed) {
    struct wait_record record;
    if (!health_is_ok(health) ||
        !wait_record_read(&peers_own_entry(health->peers)->waits.call, &record) ||
        clock_now() - record.since < ENDED_WAIT_IS_REPORTED_AFTER) {
        return;
    }
    const struct stalled_wait wait = stalled_call(&record);
    const struct stall_report report = report_of_call(health->peers, &wait);
    struct text text = {0};
    stall_describe(&report, &text);
    text_add(&text, " (%s by the program)", deed);
    health_report(health, text.string);
}

/* ---- Keys ---- */

void stall_post_key(const struct peer_table *peers, const struct stalled_wait *key) {
    struct posted_wait *posted = &peers_own_entry(peers)->waits.key;
    const int first = key ? rank_set_next(&key->ranks, 0) : MAX_RANKS;
    if (!key || first >= peers->rank_count) {
        wait_record_withdraw(posted);
        return;
    }
    struct wait_record record = {.since = key->since,
                                 .looked_at = clock_now(),
                                 .blocker = first,
                                 .suspect = first,
                                 .suspect_has_called = key->ranks_have_called,
                                 .blockers = key->ranks};
    snprintf(record.call, sizeof record.call, "%s", key->name);
    wait_record_post(posted, &record);
    peers_wake_monitor(peers);
}

/* ---- Start-up ---- */

static rondo_status report_start_up(struct deadline *deadline, const struct peer_table *peers,
                                    const struct rank_set *missing, const char *detail) {
    struct stalled_wait wait = {.since = deadline->since,
                                .name = deadline->call ? deadline->call : "start-up"};
    if (peers) {
        wait.ranks = *missing;
    }
    const struct stall_report report = {.kind = STALL_OF_START_UP,
                                        .rank = peers ? peers->rank : deadline->rank,
                                        .table.peers = peers,
                                        .waits = &wait,
                                        .wait_count = 1,
                                        .detail = detail};
    struct text error = {0};
    const rondo_status status =
        warn_or_time_out(&report, &deadline->warn_at, deadline->give_up_at, &error);
    return status == RONDO_OK ? RONDO_OK : fail(status, "%s", error.string);
}

struct deadline stall_make_deadline(const struct settings *settings, int rank) {
    const int64_t now = clock_now();
    return (struct deadline){.report = report_start_up,
                             .rank = rank,
                             .since = now,
                             .warn_at = time_after(now, settings->warn_after),
                             .give_up_at = time_after(now, settings->init_timeout)};
}
