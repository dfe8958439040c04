/*
 * A store to a mapped file raises SIGBUS if the file was cut short or the file system lacks room,
 * which space set aside beforehand does not rule out: a snapshot or a reflink takes it away. The
 * guard handles that signal for one range of memory, and passes any other on to the program.
 */
#ifndef RONDO_TRACE_GUARD_H
#define RONDO_TRACE_GUARD_H

#include <stdbool.h>
#include <stddef.h>

/* It runs in the signal handler, and gives whether the access can now be repeated. */
typedef bool guard_repair(void);

/* Only the first call counts, and the range is guarded for good. Callers must not overlap. */
void guard_install(const void *start, size_t bytes, guard_repair *repair);

/* False once the program has set a handler of its own, or has had a SIGBUS of its own. */
bool guard_is_in_place(void);

/* For a thread that is about to touch the range: a fault that is blocked ends the process. */
void guard_this_thread(void);

#endif
