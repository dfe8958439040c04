/* Joins kernels to the host calls that launched them, which decide their step. */
#ifndef RONDO_ANALYZE_FORMATS_KERNELS_H
#define RONDO_ANALYZE_FORMATS_KERNELS_H

#include "rondo/analyze/formats/format.h"

struct kernel {
    struct interval time;
    int64_t correlation; /* or UNKNOWN */
    uint32_t name;
    uint32_t traits; /* an index plus one, if the event has them */
};

struct launch {
    int64_t correlation;
    int64_t time;
    uint64_t thread;
};

/* A host span that stands for a collective. */
struct call {
    struct interval time;
    uint64_t thread;
    const char *name;
    struct traits traits;
};

NAMED_ARRAY(launches, struct launch);

struct kernels {
    ARRAY(struct kernel) kernels;
    ARRAY(struct traits) traits;
    ARRAY(struct call) calls;
    struct launches launches;
    bool calls_claim_kernels; /* whatever a call launches is communication */
};

void launches_sort(struct launches *launches);

/* Or NULL. The list must be sorted. */
const struct launch *launches_find(const struct launches *launches, int64_t correlation);

/* `traits` may be NULL. Drops a kernel whose times were lost. */
void kernels_add(struct kernels *kernels, struct reading *reading, const struct event *event,
                 enum field correlation, const struct traits *traits);
void launches_add(struct launches *launches, const struct event *event, enum field correlation);

/* Adds the kernels to the rank. Of nested calls, it leaves only the outermost. */
void kernels_place(struct kernels *kernels, struct reading *reading, struct rank *rank);
void kernels_free(struct kernels *kernels);

#endif
