/* Checks on calls that fail, and on what takes a while to come true. */
#pragma once

#include "support/clock.h"
#include "support/ranks.h"

/* The call must give `status`, with `part` in the error's text. */
#define CHECK_FAILS(call, status, part) check_fails(__FILE__, __LINE__, #call, (call), status, part)
void check_fails(const char *file, int line, const char *call, rondo_status actual,
                 rondo_status expected, const char *part);

/* It has no limit. The message says where a case hung, if the harness has to end it. */
#define CHECK_EVENTUALLY(condition)                                                                \
    for (long tries = 0; !(condition); tries++) {                                                  \
        await_next_try(__FILE__, __LINE__, #condition, tries);                                     \
    }
void await_next_try(const char *file, int line, const char *condition, long tries);

/* An all-reduce on the host must give the right sum. Every rank calls it. */
void check_usable(rondo_comm *comm);

/* The same, for all the ranks of a communicator from one thread. */
void check_all_usable(rondo_comm *const *comms, int size);

/*
 * The library must come to hold no thread, mapping, or descriptor beyond the `descriptors` that the
 * process had. A responder, which stays for some seconds after a death in start-up, is allowed for.
 */
void check_nothing_is_held(int descriptors);

/* How messages name a rank that runs in process `pid`. It lasts until the next call. */
const char *name_of_rank(int rank, int pid);

/* Every rank calls it, and gets the process id of `whose`. */
int share_pid(const struct rank *rank, int whose);
