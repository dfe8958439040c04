/* Loops for the commonest small plans. They send what the general loop would, so ranks may mix. */
#ifndef RONDO_EXEC_HOST_SHORTCUTS_H
#define RONDO_EXEC_HOST_SHORTCUTS_H

#include "exec/host/executor.h"

/* NULL if the schedule needs the general loop. */
advance_function *shortcut_for(const struct host_schedule *schedule);

#endif
