#ifndef RONDO_COMM_SHORTAGE_H
#define RONDO_COMM_SHORTAGE_H

#include "rondo.h"

/* Fails if the network thread has lacked a descriptor for one of this rank's connections. */
rondo_status shortage_check_connections(const rondo_comm *comm);

#endif
