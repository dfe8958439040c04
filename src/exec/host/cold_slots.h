/*
 * Data that flows one way goes into cold slots, whose lines the peer's cache holds. Between cores
 * that share a cache it is fastest to write them as usual, and between those that do not, to stream
 * past the caches. Threads move, so a rank times its copies and now and then tries the other way.
 */
#pragma once

#include "util/util.h"

#include <stdbool.h>
#include <stdint.h>

#define SMALLEST_TIMED_COPY (4 * KIB)

enum {
    COPIES_PER_TRIAL = 32
};

/* Starts as zeros. */
struct cold_slots {
    int64_t cost[2]; /* nanoseconds for a MiB, without and with streaming */
    unsigned copies;
};

/* Streaming must win by a quarter, since the peer then reads from memory. */
static inline bool cold_slots_should_stream(struct cold_slots *slots) {
    const bool is_faster = slots->cost[true] + slots->cost[true] / 4 < slots->cost[false];
    const bool is_trial = ++slots->copies % COPIES_PER_TRIAL == 0;
    return is_faster != is_trial;
}

/* A cost rises only by steps, so that one interrupted copy changes little. */
static inline void cold_slots_note(struct cold_slots *slots, bool streamed, size_t bytes,
                                   int64_t nanoseconds) {
    const int64_t cost = nanoseconds * (int64_t)MIB / (int64_t)bytes;
    const int64_t most = slots->cost[streamed] + slots->cost[streamed] / 2;
    slots->cost[streamed] = most > 0 && cost > most ? most : cost;
}
