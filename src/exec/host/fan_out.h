/*
 * A copy for several peers goes on a tray. A sum does not: it is written over the slots that it has
 * just read, which are in the cache.
 */
#ifndef RONDO_EXEC_HOST_FAN_OUT_H
#define RONDO_EXEC_HOST_FAN_OUT_H

#include "exec/host/move.h"

bool fan_out_is_in(const struct plan *plan);

/* For a copy that writes no route. On success it has set the move's tray. */
bool fan_out_try(const struct host_run *run, struct move *move);

#endif
