#ifndef RONDO_TRACE_MARKS_H
#define RONDO_TRACE_MARKS_H

#include "trace/recorder.h"

/* The calling thread's innermost range, or NULL if that is not being recorded. */
const struct span *marks_innermost_range(void);

#endif
