/* The stall reporter, for callers that hold a communicator. */
#ifndef RONDO_COMM_STALL_H
#define RONDO_COMM_STALL_H

#include "monitor/stall.h"

rondo_status stall_check(rondo_comm *comm, struct wait_record *record, double timeout);
void stall_end(rondo_comm *comm);
rondo_status stall_fail_as_interrupted(rondo_comm *comm, const char *call);

#endif
