/* What a run does besides its steps when peers read its buffers in place, or it reads theirs. */
#ifndef RONDO_EXEC_HOST_LENDING_H
#define RONDO_EXEC_HOST_LENDING_H

#include "exec/host/move.h"

/* Writes a loan into the next message of each link, if all of them can take one. */
bool lending_try(struct host_run *run, const struct move *move);

/* After a move that has read loans: an error if one may have changed meanwhile. */
rondo_status lending_check_lenders(const struct host_run *run, const struct move *move);

/* The caller may change its buffers once we return, so every loan must have been read by then. */
enum run_outcome lending_await_readers(struct host_run *run);

#endif
