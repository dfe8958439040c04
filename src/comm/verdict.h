/* When ranks disagree on a call: who is the odd one out? Each of these fails the communicator. */
#ifndef RONDO_COMM_VERDICT_H
#define RONDO_COMM_VERDICT_H

#include "comm/comm.h"

/* A message from `peer` did not match `operation`. Waits a little for other ranks to make the call.
 */
rondo_status verdict_on_message(rondo_comm *comm, const struct operation *operation, int peer,
                                const struct signature *theirs);

void verdict_on_device(rondo_comm *comm, const struct gpu_disagreement *disagreement);

/* Finds disagreeing calls whose messages never meet. It fails only if there is one. */
void verdict_compare_histories(rondo_comm *comm);

#endif
