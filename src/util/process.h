/* Which process this is, and whether another has ended. It needs no right but to read /proc. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct process {
    uint64_t scope; /* stands for the host and the pid namespace; 0 if that is unknown */
    int64_t pid;
};

struct process process_self(void);

/* False if /proc is that of another pid namespace, whose numbers mean other processes here. */
bool process_owns_proc(void);

/* The same for processes under one kernel, whatever their containers. 0 if it is unknown. */
uint64_t process_machine(void);

/* False whenever it cannot be told, as for a process in another scope. */
bool process_has_ended(const struct process *process);

/*
 * A forked child has copies of its parent's communicators, which it must leave alone. This differs
 * between a process and its children, and changes only while there is one thread.
 */
extern unsigned fork_generation;
