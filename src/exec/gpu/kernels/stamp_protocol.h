/*
 * While tracing is on, a one-thread kernel before and after each operation writes the GPU's time
 * into a log in pinned memory. It takes its place in the log when it runs, so replays do too.
 *
 * Ordering. The kernel writes a stamp, fences, and writes its number. The reader loads the number
 * with acquire before it copies the stamp. It keeps half a log away from the writers, and gives up
 * the stamps that it has fallen further behind on.
 */
#pragma once

#include <stdint.h>

enum {
    STAMP_LOG_LENGTH = 16384
};

struct gpu_stamp {
    uint64_t number; /* from 1 */
    int64_t time;    /* of the GPU's clock */
    int64_t arrived; /* as read at the job's address for it */
    uint32_t call;   /* likewise */

    /* The rest comes from the launch. */
    uint16_t track; /* pairs an end with its beginning */
    uint8_t is_end;
    uint8_t is_range;
    uint64_t origin;     /* the position of the call's event, or the address of a captured copy */
    int64_t origin_time; /* of that event; 0 for a captured one */
};

struct stamp_log {
    int64_t clock_reading; /* the answer to a job with no counter */
    struct gpu_stamp stamps[STAMP_LOG_LENGTH];
};

/* The kernel's argument. Addresses are device addresses, and all but `log` may be 0. */
struct stamp_job {
    uint64_t log;
    uint64_t counter;
    uint64_t arrived;
    uint64_t call;
    struct gpu_stamp stamp;
};
