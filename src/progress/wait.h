/* A host run that waits for a peer: how it sleeps, and how it learns that it waits in vain. */
#ifndef RONDO_PROGRESS_WAIT_H
#define RONDO_PROGRESS_WAIT_H

#include "exec/executor.h"
#include "monitor/stall.h"
#include "util/backoff.h"

/* Before this, a wait looks only at the rank that blocks it. */
#define LONG_WAIT (1 * MILLISECOND)
/* Peers ring the doorbell, but a ring can be missed, and time limits ring none. */
#define SLEEP_WITH_DOORBELL (50 * MILLISECOND)

/* Ringing the entry's `caller_doorbell` ends a pause. */
static inline struct backoff wait_start(const struct executor *executor) {
    return backoff_start(&executor->entry->caller_doorbell, SLEEP_WITH_DOORBELL,
                         executor->shares_its_core);
}

/* Advances a blocked run, with the checks that are too dear to make while spinning. */
enum run_outcome wait_advance_warily(struct executor *executor, struct host_run *run, bool is_long);

/*
 * Posts the wait, and looks for a deadlock or a timeout. `blockers` are those of all the rank's
 * runs, of which this is one. The wait is settled if nothing else can end it, as a new request
 * could.
 */
rondo_status wait_check_long(struct executor *executor, const struct host_run *run,
                             const struct rank_set *blockers, bool is_settled, double timeout);

/* Fails the communicator, after RUN_MISMATCH or RUN_FAILED. */
rondo_status wait_fail(struct executor *executor, const struct host_run *run,
                       enum run_outcome outcome);

#endif
