#include "comm/stall.h"

#include "comm/health.h"
#include "monitor/deadlock.h"
#include "peers/remote/mirror.h"
#include "util/hash_table.h"
#include "util/log.h"

/* Most waits are over before these, and are spared the cost. */
#define SURVEY_LINKS_AFTER (30 * MILLISECOND)
#define READ_EPOCHS_AFTER (100 * MILLISECOND)

static _Thread_local struct {
    int (*check)(void *context);
    void *context;
} interrupt;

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

rondo_status stall_fail_as_interrupted(rondo_comm *comm, const char *call) {
    struct text text = {0};
    text_add(&text, "rank %d was interrupted in %s", comm->rank, call);
    return comm_record_failure(comm, RONDO_ERROR_ABORTED, text.string);
}

rondo_status rondo_comm_set_timeout(rondo_comm *comm, double seconds) {
    if (!(seconds >= 0)) {
        return fail(RONDO_ERROR_ARGUMENT, "the timeout is %g s, but must be 0 or more", seconds);
    }
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_check_usable(object);
    if (status == RONDO_OK) {
        object->options.settings.timeout = seconds;
    }
    return handle_leave(status);
}

rondo_status rondo_comm_timeout(const rondo_comm *comm, double *seconds) {
    if (!seconds) {
        return fail(RONDO_ERROR_ARGUMENT, "seconds is NULL");
    }
    rondo_comm *object;
    RETURN_IF_FAILED(comm_enter(comm, &object));
    const rondo_status status = comm_check_usable(object);
    if (status == RONDO_OK) {
        *seconds = object->options.settings.timeout;
    }
    return handle_leave(status);
}

/* The rank at the end of the chain of waits that starts at `rank`. */
static int end_of_chain(const struct peer_table *peers, int rank) {
    struct wait_record record;
    for (int hops = 0; hops < peers->rank_count; hops++) {
        if (peer_is_silent(peers, rank) || !wait_record_read(&peers->entries[rank].wait, &record)) {
            break;
        }
        rank = record.suspect;
    }
    return rank;
}

static const char *condition_of(const struct peer_table *peers, int rank) {
    if (mirror_is_stalled(peers, rank)) {
        return "behind a link on which no bytes move";
    }
    return peer_is_silent(peers, rank) ? "not responding" : "alive";
}

/* The suspect may be held up itself. A group waits for several ranks, so chains can miss the cause.
 */
static void add_root_cause(const struct peer_table *peers, int suspect, struct text *text) {
    const int last = end_of_chain(peers, suspect);
    if (last != suspect && last != peers->rank) {
        text_add(text, "; the chain of waits ends at ");
        peer_name(peers, last, text);
        text_add(text, ", which is %s", condition_of(peers, last));
    }
    for (int rank = 0; !peer_is_silent(peers, last) && rank < peers->rank_count; rank++) {
        if (rank != peers->rank && peer_is_silent(peers, rank) && !peer_is_gone(peers, rank)) {
            text_add(text, "; ");
            peer_name(peers, rank, text);
            text_add(text, " is %s", condition_of(peers, rank));
            return;
        }
    }
}

static void describe(const rondo_comm *comm, const struct wait_record *record, double seconds,
                     struct text *text) {
    text_add(text, "rank %d has waited %.1f s in %s for ", comm->rank, seconds, record->call);
    peer_name(&comm->peers, record->suspect, text);
    if (mirror_is_stalled(&comm->peers, record->suspect)) {
        text_add(text, ", and no bytes move on the link to it");
        return;
    }
    if (peer_is_silent(&comm->peers, record->suspect)) {
        text_add(text, ", which is not responding");
    } else if (record->suspect_has_called) {
        text_add(text, ", which is alive and has made that call");
    } else {
        text_add(text, ", which is alive but has not called");
    }
    add_root_cause(&comm->peers, record->suspect, text);
    if (record->blocker != record->suspect && mirror_is_stalled(&comm->peers, record->blocker)) {
        text_add(text, "; no bytes move on the link to ");
        peer_name(&comm->peers, record->blocker, text);
    }
}

/* Begins a new epoch unless the rank is still settled, and its links are as they were. */
static void settle(rondo_comm *comm, struct wait_record *record, int64_t now) {
    struct stall *stall = &comm->stall;
    uint64_t links_hash = 0;
    if (comm->cluster.placement && now - stall->since < SURVEY_LINKS_AFTER) {
        record->is_settled = false;
    } else if (comm->cluster.placement) {
        routes_survey(&comm->cluster.routes, &record->links);
        links_hash = hash_bytes(0, &record->links, sizeof record->links);
    }
    if (!record->is_settled || links_hash != stall->links_hash) {
        stall->epoch++;
        stall->epochs_seen = 0;
        stall->links_hash = links_hash;
        stall->settled_since = now;
    }
    record->epoch = stall->epoch;
    record->epochs_seen = stall->epochs_seen;
    record->settled_since = stall->settled_since;
    if (now - stall->settled_since > READ_EPOCHS_AFTER) {
        stall->epochs_seen = deadlock_sum_epochs(&comm->peers, &record->blockers);
    }
}

rondo_status stall_check(rondo_comm *comm, struct wait_record *record, double timeout) {
    if (comm->supervisor.check) {
        return comm->supervisor.check(comm->supervisor.context, record->suspect);
    }
    struct stall *stall = &comm->stall;
    const int64_t now = clock_now();
    if (stall->since == 0) {
        *stall = (struct stall){
            .since = now, .settled_since = now, .last_check = now, .epoch = stall->epoch + 1};
    }
    settle(comm, record, now);
    record->since = stall->since;
    record->looked_at = stall->last_check;
    stall->last_check = now;
    wait_record_post(&peers_own_entry(&comm->peers)->wait, record);

    struct text text = {0};
    if (deadlock_find(&comm->peers, comm->rank, &text)) {
        return comm_fail(comm, RONDO_ERROR_MISMATCH, text.string);
    }
    const struct settings *settings = &comm->options.settings;
    const double seconds = (double)(now - stall->since) / SECOND;
    text = (struct text){0};
    if (stall_is_interrupted()) {
        return stall_fail_as_interrupted(comm, record->call);
    }
    if (timeout > 0 && seconds >= timeout) {
        describe(comm, record, seconds, &text);
        text_add(&text, " (RONDO_TIMEOUT)");
        return comm_fail(comm, RONDO_ERROR_TIMEOUT, text.string);
    }
    if (settings->warn_after > 0 && seconds >= settings->warn_after * (stall->warnings + 1)) {
        stall->warnings = 2 * stall->warnings + 1; /* ever more seldom */
        describe(comm, record, seconds, &text);
        log_warn("%s", text.string);
    }
    return RONDO_OK;
}

void stall_end(rondo_comm *comm) {
    if (comm->stall.since != 0) {
        comm->stall.since = 0;
        wait_record_withdraw(&peers_own_entry(&comm->peers)->wait);
    }
}
