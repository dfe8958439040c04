/* What ends a wait for other ranks while a communicator is being made. */
#pragma once

#include "peers/wait_record.h"
#include "rondo.h"
#include "util/clock.h"

struct peer_table;

struct deadline {
    /* Gives an error if the wait has become pointless, as after an abort. */
    rondo_status (*check)(const void *context);
    const void *context;
    const char *call;            /* for messages; NULL in a set-up */
    bool waits_for_failed_ranks; /* they may yet revoke the communicator, and then take part */

    /*
     * The stall reporter (monitor/stall.h) sets the rest. When the deadline is due, a wait tells it
     * which ranks are missing, and it warns or times out. `detail` may say why they are. Before
     * there is a peer table, `detail` alone names what is waited for.
     */
    rondo_status (*report)(struct deadline *deadline, const struct peer_table *peers,
                           const struct rank_set *missing, const char *detail);
    int rank;
    int64_t since;
    int64_t warn_at;
    int64_t give_up_at;
};

/* 0 seconds means never. */
static inline int64_t time_after(int64_t time, double seconds) {
    const double longest = 1e9;
    return seconds > 0 && seconds < longest ? time + (int64_t)(seconds * SECOND) : INT64_MAX;
}

static inline int64_t time_after_seconds(double seconds) {
    return time_after(clock_now(), seconds);
}

static inline rondo_status deadline_error(const struct deadline *deadline) {
    return deadline->check(deadline->context);
}

static inline bool deadline_is_due(const struct deadline *deadline) {
    return clock_now() >= min_time(deadline->warn_at, deadline->give_up_at);
}
