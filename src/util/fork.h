/* A forked child has copies of its parent's communicators, which it must leave alone. */
#ifndef RONDO_UTIL_FORK_H
#define RONDO_UTIL_FORK_H

/* Differs between a process and its children. It changes only while there is one thread. */
extern unsigned fork_generation;

#endif
