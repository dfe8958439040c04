/* What is kept of a trace, whatever its format. */
#pragma once

#include "rondo/analyze/containers.h"
#include "util/clock.h"

#include <sys/stat.h>

/* ---- intervals.c: times in nanoseconds, and sets of them ---- */

/* What a trace may hold: so much that any two times can be subtracted. */
#define LATEST_TIME INT64_C(4000000000000000000)
#define LONGEST_DURATION INT64_C(100000000000000000)

struct interval {
    int64_t start;
    int64_t end;
};

/* The start for a hull. */
#define NO_INTERVAL ((struct interval){INT64_MAX, INT64_MIN})

NAMED_ARRAY(intervals, struct interval);

NAMED_ARRAY(times, int64_t);

/* Saturates, since nothing bounds a sum of many. The result can be negated. */
static inline int64_t add_times(int64_t a, int64_t b) {
    int64_t sum = 0;
    if (__builtin_add_overflow(a, b, &sum)) {
        return a < 0 ? -INT64_MAX : INT64_MAX;
    }
    return max_time(sum, -INT64_MAX);
}

static inline int64_t length_of(struct interval interval) {
    return interval.end > interval.start ? add_times(interval.end, -interval.start) : 0;
}

static inline struct interval hull(struct interval a, struct interval b) {
    return (struct interval){min_time(a.start, b.start), max_time(a.end, b.end)};
}

/* Makes the list sorted and disjoint, and returns the length that it covers. */
int64_t intervals_merge(struct intervals *intervals);

/* Adds to `common` what the merged list shares with `window`. */
void intervals_clip(const struct intervals *merged, struct interval window,
                    struct intervals *common);

/* The length that two merged lists share. */
int64_t intervals_overlap(const struct intervals *one, const struct intervals *other);

/* Reorders the list, which must not be empty. */
int64_t times_median(struct times *times);

/* ---- Ranks, and the analysis of them ---- */

enum {
    UNKNOWN = -1,
    NO_STEP = -1
};

struct figures {
    int64_t step;
    int64_t communication;
    int64_t computation;
    int64_t overlap;
    int64_t others;
    int64_t host_calls;
    int64_t device_calls;
};

struct step {
    const char *label;
    struct interval marker;
    struct interval extent; /* the marker, stretched over the step's work */
    int recording;          /* which of the rank's files it is from, counted from 0 */
    int longest_so_far;     /* of the steps up to this one, that whose marker ends last */
    struct figures figures;
};

enum role {
    ROLE_COMPUTATION,
    ROLE_HOST_COMMUNICATION,
    ROLE_DEVICE_COMMUNICATION,
    /* These two count in none of the four figures, and stretch no step. */
    ROLE_COPY,      /* a copy or a fill within the rank */
    ROLE_ANNOTATION /* it only encloses other work, and may nest */
};

static inline bool is_work(enum role role) {
    return role < ROLE_COPY;
}

struct span {
    struct interval time;
    const char *name;
    enum role role;
    int step;
};

NAMED_ARRAY(spans, struct span);

/* What a trace says of a collective. */
struct traits {
    int kind;       /* see analysis.h */
    int group_size; /* these four may be UNKNOWN */
    int64_t bytes;
    int64_t sequence;
    int peer;          /* of a send or a receive, as a rank of the job */
    uint32_t series;   /* a hash of the key, tag or name that has an order of its own; or 0 */
    uint64_t group;    /* a hash; 0 if the trace names none */
    bool is_per_rank;  /* `bytes` has yet to be multiplied by the group's size */
    bool is_unmatched; /* its length says nothing of waiting */
};

struct collective {
    struct interval time; /* from when it left its queue */
    struct traits traits;
    int step;
    int64_t wait;   /* for the last rank, from the start; or UNKNOWN */
    int64_t launch; /* when the host called it; or NO_LAUNCH */
};

NAMED_ARRAY(collectives, struct collective);

NAMED_ARRAY(rank_numbers, int);

/* A process group, a communicator or a replica group. */
struct group {
    uint64_t id; /* as in the traits */
    const char *name;
    int size;  /* or UNKNOWN */
    int place; /* this rank's own number in it, or UNKNOWN */
    struct rank_numbers
        members; /* ranks of the job, as far as known; borrowed if it has no capacity */
};

/* One of the proxy's states, such as SendWait. */
struct phase {
    const char *name;
    int64_t count;
    int64_t total; /* concurrent spans added up */
    int64_t busy;  /* their union */
};

/* One document of one file. */
struct trace {
    const char *path;
    const struct format *format;
    struct names names; /* owns every name and label of its ranks */
    struct messages warnings;
    int64_t first_time; /* of any event's ts */
    int64_t last_time;
    int64_t base_time;  /* added to ts, it gives the wall clock */
    int64_t span_shift; /* added to a span's time, it gives ts */
    int64_t offset;     /* added to ts, it gives the time on the common timeline */

    /* A later recording of a rank is moved onto the clock of the first. */
    const struct trace *leader; /* or NULL */
    int64_t leader_shift;       /* added to ts, it gives the leader's */
};

struct wait {
    int culprit; /* an index into the ranks */
    int64_t time;
};

struct rank {
    struct trace *trace;
    int number; /* or UNKNOWN, until all files are read */
    bool is_number_guessed;
    bool is_clipped; /* spans count in every step that they cross, and stretch none */
    bool has_kernels;
    int job_size;               /* or UNKNOWN */
    const char *host;           /* or NULL */
    ARRAY(struct group) groups; /* those that it is in, in the order of their ids */
    ARRAY(struct step) steps;
    struct spans spans;
    struct collectives collectives;
    ARRAY(struct phase) phases;
    bool has_waits;           /* the trace tells when the program was blocked in a call */
    struct intervals blocked; /* those times, in any order */
    int64_t outside_steps;    /* spans that are in none */
    struct figures all;

    /* Over the collectives that were matched with other ranks'. */
    int64_t matched_calls;
    int64_t last_arrivals;
    int64_t transferring;
    int64_t waiting;
    int64_t delay;
    int64_t caused_waiting; /* summed over the other ranks */
    ARRAY(struct wait) waits;
};

NAMED_ARRAY(ranks, struct rank);

/* Or NULL. */
struct group *rank_find_group(const struct rank *rank, uint64_t id);

struct input {
    char *path;
    struct stat file;
    bool is_named; /* by the user, not found in a folder */
    ARRAY(struct trace *) traces;
    struct ranks ranks; /* until all files are read */
    struct dump *dump;  /* of the Flight Recorder, in place of traces; or NULL */
    struct messages warnings;
    struct messages errors;
};

/* The collectives of one kind and size, on all ranks. */
struct bandwidth {
    int kind;
    int group_size;
    int64_t bytes;
    int64_t calls;
    int64_t time;
    int64_t transfer_time; /* without the waits that are known */
    double algorithm;      /* GB/s, or 0 if the trace cannot tell */
    double bus;
};

NAMED_ARRAY(hangs, struct hang); /* see hangs/job.h */

struct analysis {
    ARRAY(struct input) inputs;
    uint64_t input_bytes;
    struct ranks ranks;
    int job_size; /* UNKNOWN, or at least the count of the ranks */
    ARRAY(struct bandwidth) bandwidths;
    ARRAY(const struct rank *) stragglers; /* the worst first */
    struct hangs hangs;
    struct messages findings;
    struct messages warnings;
    struct messages errors;
};
