/* On the proxy's thread: runs the loads that a ferried communicator's streams post. */
#ifndef RONDO_COMM_FERRY_DRIVER_H
#define RONDO_COMM_FERRY_DRIVER_H

#include "comm/comm.h"

/* Before any work is enqueued. The proxy then serves until the communicator fails or is closed. */
rondo_status ferry_driver_start(rondo_comm *comm);

#endif
