/* The ranks' first exchange: they check that they agree, and learn of each other's machines. */
#ifndef RONDO_COMM_INTRODUCE_H
#define RONDO_COMM_INTRODUCE_H

#include "comm/comm.h"

/* Sets the count of cores, and where loans go if the host executor is open. */
rondo_status comm_introduce(rondo_comm *comm, struct deadline *deadline, bool *is_one_machine);

#endif
