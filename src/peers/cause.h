/*
 * A rank that gets an error from a peer often leaves all its communicators, or ends. Those who then
 * miss it should hear of the first culprit. So before the error shows, it is posted as the cause on
 * each of the process's entries, and stands there until the process has recovered.
 *
 * Ordering. An entry's `cause_state` rises by one with each posting and each withdrawal, so it is
 * odd while a cause stands. `cause` is written before it turns odd, and never once the rank has
 * gone, which is when peers read it.
 */
#pragma once

#include "util/text.h"

#include <stdbool.h>
#include <stdint.h>

static inline bool cause_state_stands(uint32_t state) {
    return state % 2 == 1;
}

struct peer_table;

/* For as long as the rank is attached. */
void cause_add_peers(struct peer_table *peers);
void cause_remove_peers(struct peer_table *peers);

/* Whether an error with this status names its culprit. */
static inline bool status_names_culprit(rondo_status status) {
    return status == RONDO_ERROR_MISMATCH || status == RONDO_ERROR_PEER ||
           status == RONDO_ERROR_TIMEOUT;
}

/* The error has the rank numbers of `origin`. */
void cause_post(const struct peer_table *origin, const char *error);
void cause_withdraw(void);

bool cause_stands(const struct peer_table *peers, int rank);

/* If the rank has a cause, adds it and then "After that error, ". */
void cause_describe(const struct peer_table *peers, int rank, struct text *text);

/* Says what became of a rank that is gone, and gives the status for those who needed it. */
rondo_status peer_explain_absence(const struct peer_table *peers, int rank, struct text *text);
