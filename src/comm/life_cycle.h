/*
 * A communicator's life, as one state machine. The tables in life_cycle.c say how events move it,
 * and which calls each state allows.
 *
 * Ordering. The state is sequentially consistent, and changes by compare-and-swap, so of two
 * threads that race for a transition only one makes it.
 * - COMM_READY is entered last and left first. It is stored after the set-up and after the health
 *   turns OK, and it is replaced before the health shows an error. So a call that loads COMM_READY
 *   needs no other check, and no call starts once any thread has seen the error.
 * - EVENT_SET_UP and EVENT_FAIL happen under the health's lock, the latter after the failure is
 *   written. So whoever loads a failed state may read the failure.
 * - A call sets its hazard pointer and then loads the state. An abort or a revocation changes the
 *   state and then waits for the hazard pointers. So a call is either refused or waited for.
 */
#pragma once

#include "monitor/health.h"

enum comm_state {
    COMM_CREATING,
    COMM_CREATE_FAILED,
    COMM_READY,
    COMM_SUSPENDED,
    COMM_FAILED,
    COMM_REVOKED,
    COMM_SHRUNK, /* revoked by a shrink, which leaves it fit to be finalized */
    COMM_FINALIZED,
    COMM_FINALIZED_FAILED,
    COMM_FINALIZED_REVOKED,
    COMM_CLOSED /* by an abort or a destroy; its memory lasts until the last reference goes */
};

enum comm_event {
    EVENT_SET_UP,
    EVENT_FAIL, /* an abort begins with this too */
    EVENT_SUSPEND,
    EVENT_RESUME,
    EVENT_REVOKE,
    EVENT_REVOKE_BY_SHRINK,
    EVENT_FINALIZE,
    EVENT_CLOSE
};

/* Abort and destroy are missing because every state allows them. */
enum comm_call {
    CALL_COMMUNICATE,
    CALL_CONFIGURE,  /* its timeout, its operators and its keyed handle */
    CALL_QUERY,      /* its rank, size, device and lost ranks */
    CALL_GET_ERROR,  /* where it is refused, the refusal is the answer */
    CALL_SPLIT,      /* or grow */
    CALL_ALL_GATHER, /* a bootstrap call may go on */
    CALL_RESUME,
    CALL_SHRINK,
    CALL_REVOKE,
    CALL_FINALIZE
};

/* False if the event leaves the state as it is. */
bool life_cycle_advance(_Atomic enum comm_state *state, enum comm_event event);

/* Gives the error with which the state refuses the call, if it does. A message may use `name`. */
rondo_status life_cycle_check(enum comm_state state, const struct health *health,
                              enum comm_call call, const char *name);
