#ifndef RONDO_RUN_DESCENDANTS_H
#define RONDO_RUN_DESCENDANTS_H

#include <stdbool.h>
#include <sys/types.h>

bool descends_from(pid_t pid, pid_t ancestor);

/* Signals this process's children, their children and so on. Gives how many were signalled. */
int signal_descendants(int signal_number);

#endif
