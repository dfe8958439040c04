#include "comm/comm.h"

rondo_status stall_check(rondo_comm *comm, struct wait_record *record, double timeout) {
    return stall_update(&comm->stall, record, timeout);
}

void stall_end(rondo_comm *comm) {
    stall_reset(&comm->stall);
}

rondo_status stall_fail_as_interrupted(rondo_comm *comm, const char *call) {
    return stall_interrupt(&comm->stall, call);
}
