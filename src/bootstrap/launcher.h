/* What torchrun, mpirun, Slurm and `rondo run` tell a process through its environment. */
#ifndef RONDO_BOOTSTRAP_LAUNCHER_H
#define RONDO_BOOTSTRAP_LAUNCHER_H

#include "bootstrap/unique_id.h"

/* Without a launcher, the process is rank 0 of 1. */
rondo_status launcher_read(const struct settings *settings, int *rank, int *rank_count,
                           struct unique_id *id);

#endif
