/*
 * While tracing is on, kernels write the GPU's time into a log in pinned memory before and after
 * each operation. A stamp takes its place in the log when it is written, so replays do too.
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
    int64_t arrived; /* when the last of the peers was heard from, or 0 */
    uint32_t call;   /* 0 while it is unknown */
    uint16_t track;  /* pairs an end with its beginning */
    uint8_t algorithm;
    uint8_t is_end : 1;
    uint8_t is_range : 1;
    uint64_t origin;     /* the position of the call's event, or the address of a captured copy */
    int64_t origin_time; /* of that event; 0 for a captured one */
};

struct stamp_log {
    int64_t clock_reading; /* the answer to a job with no counter */
    struct gpu_stamp stamps[STAMP_LOG_LENGTH];
};

/* The argument of the kernel that only stamps. Addresses are device addresses. */
struct stamp_job {
    uint64_t log;
    uint64_t counter;
    struct gpu_stamp stamp;
};
