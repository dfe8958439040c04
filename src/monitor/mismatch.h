/*
 * Finds calls on which ranks disagree, and names the odd ones out. Signatures in the traffic find
 * most. Disagreeing messages may never meet, so the ranks' call histories are compared as well.
 *
 * A CUDA graph's call is made once and runs any number of times, and one rank may replay what
 * another calls directly. So once a rank has captured a call, the order of calls proves nothing,
 * and the executions at which the ranks' streams wait are compared instead.
 */
#pragma once

#include "monitor/health.h"

/* What one rank called. */
struct rank_call {
    int rank;
    struct signature signature;
};

/* A disagreement whose report waits for the other ranks' calls, which show who is the culprit. */
struct dispute {
    int64_t report_at; /* at the latest; 0 if there is none */
    uint32_t call;
    bool is_of_executions;
    struct rank_call pair[2]; /* they stand if the histories are overwritten meanwhile */
};

/* ---- Looking for one ---- */

/* Whether any history has a call that nobody has compared. It reads only this host's entries. */
bool mismatch_has_new_calls(const struct peer_table *peers);

/*
 * For the monitor: it never waits. It takes on a mismatch that a peer has reported, and if it
 * `compares`, it reads the calls that nobody has compared yet. True while the dispute is open.
 */
bool mismatch_poll(struct health *health, struct dispute *dispute, bool compares);

/* Likewise for any other thread, which waits a little for late ranks if there is a dispute. */
void mismatch_check(struct health *health);

/* For a peer that is gone: it may have left because it thought that it was done. */
rondo_status mismatch_fail_for_absence(struct health *health, int peer, const char *what,
                                       bool may_wait);

/* This rank's stream waits in a collective, whose signature is numbered by execution. */
void mismatch_post_execution(const struct peer_table *peers, const struct signature *signature);

/* For a message that a kernel has refused. It does nothing if the dispute is open already. */
void mismatch_open_dispute(const struct peer_table *peers, struct dispute *dispute,
                           const struct rank_call *ours, const struct rank_call *theirs);

/* ---- Reporting one that the traffic showed. These return the error that stands. ---- */

/* For a collective it waits a little for late ranks. */
rondo_status mismatch_fail_on_message(struct health *health, const struct signature *ours,
                                      bool is_transfer, int peer, const struct signature *theirs);

rondo_status mismatch_fail_on_transfer(struct health *health, const struct rank_call *sender,
                                       const struct rank_call *receiver);

rondo_status mismatch_fail_on_tag(struct health *health, uint32_t tag,
                                  const struct rank_call *sender, const struct rank_call *receiver);
