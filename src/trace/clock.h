/* The monotonic clock, at under half the cost of asking for it. */
#ifndef RONDO_TRACE_CLOCK_H
#define RONDO_TRACE_CLOCK_H

#include <stdint.h>

/* Before tracing starts, from one thread at a time. The first call may take a millisecond. */
void trace_calibrate_clock(void);

/* Within some tens of nanoseconds of clock_now. On any one thread it always rises. */
int64_t trace_now(void);

#endif
