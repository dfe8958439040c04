/*
 * A bootstrap call is a collective call on a communicator that is made of bootstrap all-gathers,
 * and waits for the other ranks. Such calls take turns with the communicator's splits, and a group
 * runs those of different communicators side by side.
 */
#pragma once

#include "comm/comm.h"

/* Every post of a call's first all-gather begins with it, so that ranks which differ find out. */
enum purpose {
    PURPOSE_SPLIT, /* or grow */
    PURPOSE_WINDOW,
    PURPOSE_ALLOCATION,
    PURPOSE_SUSPEND,
    PURPOSE_RESUME
};

/* The first member of a struct that has the call's arguments. */
struct bootstrap_call {
    rondo_comm *comm;
    enum purpose purpose;
    rondo_status (*run)(struct bootstrap_call *call);
    struct deadline deadline; /* for `run` */
};

/* For messages. */
const char *purpose_name(enum purpose purpose);

/* Whether a communicator's state allows `what`, and whether it is this process's. */
rondo_status bootstrap_call_check(const struct bootstrap_call *call, enum comm_call what);

/* Runs them all, and gives the first error. */
rondo_status bootstrap_calls_run(struct bootstrap_call *const *calls, size_t count);

/* As all_gather_run, of data that begins with an enum purpose, in which the ranks must agree. */
rondo_status comm_all_gather(rondo_comm *comm, struct deadline *deadline, const void *data,
                             size_t bytes);

/* After an all-gather has failed with the thread's last error: fails the communicator for good. */
void comm_leave_all_gathers(rondo_comm *comm, rondo_status status);
