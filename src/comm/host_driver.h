/* What a lone host call and a sweep of lanes have in common. */
#ifndef RONDO_COMM_HOST_DRIVER_H
#define RONDO_COMM_HOST_DRIVER_H

#include "comm/comm.h"
#include "util/backoff.h"

/* Before this, a wait looks only at the rank that blocks it. */
#define LONG_WAIT (1 * MILLISECOND)

/* Finds the operation's schedule, reads its scalar, and saves its input if need be. */
rondo_status host_prepare(rondo_comm *comm, struct operation *operation,
                          const struct host_schedule **schedule);

/* Advances a blocked run, with the checks that are too dear to make while spinning. */
enum run_outcome host_advance_warily(rondo_comm *comm, struct host_run *run, bool is_long);

/*
 * `blockers` are those of all the communicator's runs, of which this is one. The wait is settled if
 * nothing else can end it, as new work from the user could.
 */
rondo_status host_check_long_wait(rondo_comm *comm, const struct host_run *run,
                                  const struct rank_set *blockers, bool is_settled, double timeout);

rondo_status host_fail_run(rondo_comm *comm, const struct host_run *run, enum run_outcome outcome);

/* How every host wait passes its time. Ringing the entry's `caller_doorbell` ends a pause. */
struct backoff host_start_waiting(const rondo_comm *comm);
void host_pause(rondo_comm *comm, struct backoff *backoff);

#endif
