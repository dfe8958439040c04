#include "comm/stall.h"

#include "base/log.h"
#include "bootstrap/deadlock.h"
#include "comm/health.h"

static void describe(const rondo_comm *comm, const struct notice *notice, double seconds,
                     struct text *text) {
    text_add(text, "rank %d has waited %.1f s in %s for ", comm->rank, seconds, notice->call);
    roster_name(&comm->roster, notice->suspect, text);
    if (roster_is_silent(&comm->roster, notice->suspect)) {
        text_add(text, ", which is not responding");
    } else if (notice->suspect_has_called) {
        text_add(text, ", which is alive and has made that call");
    } else {
        text_add(text, ", which is alive but has not called");
    }
}

rondo_status stall_check(rondo_comm *comm, struct notice *notice) {
    struct stall *stall = &comm->stall;
    const int64_t now = clock_now();
    if (stall->since == 0) {
        *stall = (struct stall){.since = now, .last_check = now};
    }
    notice->since = stall->since;
    notice->looked_at = stall->last_check;
    stall->last_check = now;
    notice_post(&roster_own_card(&comm->roster)->wait, notice);

    struct text text = {0};
    if (deadlock_find(&comm->roster, comm->rank, &text)) {
        return comm_fail(comm, RONDO_ERROR_MISMATCH, text.string);
    }
    const struct settings *settings = &comm->options.settings;
    const double seconds = (double)(now - stall->since) / SECOND;
    text = (struct text){0};
    if (settings->timeout > 0 && seconds >= settings->timeout) {
        describe(comm, notice, seconds, &text);
        text_add(&text, " (RONDO_TIMEOUT)");
        return comm_fail(comm, RONDO_ERROR_TIMEOUT, text.string);
    }
    if (settings->warn_after > 0 && seconds >= settings->warn_after * (stall->warnings + 1)) {
        stall->warnings = 2 * stall->warnings + 1; /* ever more seldom */
        describe(comm, notice, seconds, &text);
        log_warn("%s", text.string);
    }
    return RONDO_OK;
}

void stall_end(rondo_comm *comm) {
    if (comm->stall.since != 0) {
        comm->stall.since = 0;
        notice_withdraw(&roster_own_card(&comm->roster)->wait);
    }
}
