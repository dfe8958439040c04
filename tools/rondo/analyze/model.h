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

static inline struct interval intersection(struct interval a, struct interval b) {
    return (struct interval){max_time(a.start, b.start), min_time(a.end, b.end)};
}

/* Makes the list sorted and disjoint, and returns the length that it covers. */
int64_t intervals_merge(struct intervals *intervals);

/* Adds to a merged list another that is sorted, and leaves it merged. */
void intervals_unite(struct intervals *merged, const struct intervals *sorted);

/* Adds to `common` what the merged list shares with `window`. */
void intervals_clip(const struct intervals *merged, struct interval window,
                    struct intervals *common);

/* The length that two merged lists share. */
int64_t intervals_overlap(const struct intervals *one, const struct intervals *other);

/* The length that the merged list shares with `window`. The cursor is as for intervals_seek. */
int64_t intervals_within(const struct intervals *merged, struct interval window, size_t *cursor);

/* Removes from one merged list what another covers, and returns the length that is left. */
int64_t intervals_subtract(struct intervals *merged, const struct intervals *removed);

/* The index of the merged list's first interval that ends after `time`, or its count. */
size_t intervals_search(const struct intervals *merged, int64_t time);

/* The same, but quick for a time that is just after the last. It keeps its result in `cursor`. */
size_t intervals_seek(const struct intervals *merged, int64_t time, size_t *cursor);

void times_sort(struct times *times);

/* These sort the list, which must not be empty. Of two middle values, the second takes the lower.
 */
int64_t times_median(struct times *times);
int64_t times_lower_median(struct times *times);

/* Rounds toward zero, and saturates as add_times does. */
int64_t time_of(double nanoseconds);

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
    int64_t others; /* the next three together */
    int64_t copies;
    int64_t host_wait;
    int64_t idle;
    int64_t host_calls;
    int64_t device_calls;
};

struct step {
    const char *label;
    struct interval marker;
    struct interval extent; /* the marker, stretched over the step's work */
    int recording;          /* which of the rank's files it is from, counted from 0 */
    int longest_so_far;     /* of the steps up to this one, that whose marker ends last */
    bool follows_break;     /* the step before it was left out */
    struct figures figures;
};

/* A trace with no markers has one step, which holds everything. */
static inline bool is_marked(const struct step *step) {
    return step->marker.end != INT64_MAX;
}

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
    int64_t launch; /* set by rank_add_span */
};

NAMED_ARRAY(spans, struct span);

/* What a trace says of a collective. */
struct traits {
    int16_t kind;      /* see analysis.h */
    bool is_per_rank;  /* `bytes` has yet to be multiplied by the group's size */
    bool is_unmatched; /* its length says nothing of waiting */
    int group_size;    /* these four may be UNKNOWN */
    int64_t bytes;
    int64_t sequence;
    int peer;        /* of a send or a receive, as a rank of the job */
    uint32_t series; /* a hash of the key, tag or name that has an order of its own; or 0 */
    uint64_t group;  /* a hash; 0 if the trace names none */
};

struct collective {
    struct interval time; /* from when it left its queue */
    struct traits traits;
    int step; /* one outside every step is kept only if it has a sequence number */
    bool is_on_device;
    bool is_awaited; /* the rank could not go on without it */
    int64_t wait;    /* for the last rank, from the start; or UNKNOWN */
    int64_t launch;  /* when the host called it; or NO_LAUNCH */
    int64_t queued;  /* from when the rank was ready for it, to its start */
    int64_t blocked; /* how long the rank stood still for it... */
    int64_t overrun; /* ...and how long before its end the rank went on */
    int64_t own;     /* the rank's own time in the iteration, until it was ready */
    int64_t exposed;
};

/* When the rank was ready for it. */
static inline int64_t issue_of(const struct collective *collective) {
    return add_times(collective->time.start, -collective->queued);
}

NAMED_ARRAY(collectives, struct collective);

NAMED_ARRAY(rank_numbers, int);

/* A process group, a communicator or a replica group. */
struct group {
    uint64_t id; /* as in the traits */
    const char *name;
    int size;  /* or UNKNOWN */
    int place; /* this rank's own number in it, or UNKNOWN */
};

enum activity_kind {
    ACTIVITY_WORK,       /* an operator, a kernel or a copy */
    ACTIVITY_ANNOTATION, /* a gap inside the annotation of this name */
    ACTIVITY_GAP /* a gap before the work of this name; with "", before the iteration's end */
};

/* What a rank spent its own time on. */
struct activity {
    const char *name;
    uint32_t hash; /* of the name */
    enum activity_kind kind;
    int64_t time;
};

enum {
    SETUP = -1
};

/*
 * The unit in which ranks are compared: a step with the time since the step before it, or a part of
 * a trace that marks no steps. The collectives before a recording's first step have one too.
 */
struct iteration {
    struct interval time;
    int64_t step_start;
    int step;
    int part;           /* counted from 0, or SETUP */
    int parts;          /* of its step */
    bool follows_break; /* nothing is known of the time before it */
    int64_t own;        /* the time for which no collective blocked the rank */
    int64_t own_before_step;
    int64_t last_unawaited; /* the length of its last collective, if that seemed to block nothing */
    ARRAY(struct activity) activities; /* the longest, and the longest first */
    int64_t activity_limit;            /* any that was left out took at most this */

    /* From the comparison with other ranks. */
    int64_t held_up;    /* how long some rank waited for this one */
    int64_t late_start; /* after the others', if it follows a break */
    int64_t loss;       /* the time that it lost against the others, and so cost them */
    int64_t usual_own;  /* these two are medians of the ranks */
    int64_t usual_last_unawaited;
    int job_iteration; /* an index into the job's, or UNKNOWN */
    bool is_late;      /* the rank is a straggler, and lost time here */
    bool is_late_once;
};

/* One end of a message on the network. */
struct packet {
    uint64_t id; /* the same at both ends */
    uint64_t comm;
    struct interval time; /* from when it was ready to go, or its receiver was ready for it */
    int64_t bytes;
    int peer;            /* a rank of the communicator */
    uint8_t sample_bits; /* it is in each sample that keeps one in 2 to this power, or more */
    bool is_send;
};

/* A sample of a rank's messages, which keeps one in 2 to the power of `bits`. */
struct packets {
    ARRAY(struct packet) sample;
    int bits;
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
    bool has_setup_in_step;     /* its step "0" begins with the process */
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
    ARRAY(struct iteration) iterations;
    struct packets packets;
    struct figures all;

    /* Over the collectives that were matched with other ranks'. */
    int64_t matched_calls;
    int64_t last_arrivals;
    int64_t transferring;
    int64_t waiting;
    int64_t delay;
    int64_t caused_waiting; /* summed over the other ranks */
    ARRAY(struct wait) waits;
    bool is_in_pipeline;    /* it sends or receives */
    bool has_unknown_peers; /* in that pipeline */
    bool is_straggler;
    bool is_early;          /* it waits for most of the others */
    bool is_delay_own_time; /* its delay is the own time that it lost */
};

NAMED_ARRAY(ranks, struct rank);

/* Or NULL. */
struct group *rank_find_group(const struct rank *rank, uint64_t id);

static inline int time_against_iteration(const void *left, const void *right) {
    const int64_t time = *(const int64_t *)left;
    const struct iteration *iteration = right;
    return time < iteration->time.start ? -1 : time >= iteration->time.end;
}

/* The iteration that holds the time, or NULL. */
static inline struct iteration *rank_find_iteration(const struct rank *rank, int64_t time) {
    return ARRAY_SEARCH(&rank->iterations, &time, time_against_iteration);
}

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
    int64_t exposed;
    double algorithm; /* GB/s, or 0 if the trace cannot tell */
    double bus;
};

struct exposure {
    int kind;
    int64_t calls;
    int64_t time;
    int64_t waiting;
    int64_t exposed;
};

/* The collectives of one group, on all ranks. */
struct group_figures {
    uint64_t id;
    const char *name; /* or NULL */
    int size;         /* or UNKNOWN */
    struct rank_numbers ranks;
    struct exposure all;
    ARRAY(struct exposure) kinds; /* the most exposed first */
};

/* What took longer on a rank than on the others, in the mean of the steps in which it was late. */
struct reason {
    struct activity activity;
    int64_t usual_time;
};

NAMED_ARRAY(reasons, struct reason);

struct straggler {
    const struct rank *rank;
    int64_t loss; /* in the mean of the steps in which it was late */
    struct reasons reasons;
};

/* A rank was late here, but not again and again. */
struct late_arrival {
    const struct rank *rank;
    const struct iteration *iteration;
    int64_t delay;
    bool is_at_start;
    struct reasons reasons;
};

/* Every rank of a pipeline's stage takes at least this much longer than the median rank. */
struct heavy_stage {
    struct rank_numbers ranks;
    int64_t loss; /* in a step */
};

struct slow_link {
    const struct rank *from;
    const struct rank *to;
    double rate; /* GB/s */
    double usual_rate;
    int64_t delay;
};

enum scenario {
    AS_RECORDED,
    WITHOUT_STRAGGLERS, /* and without late arrivals */
    WITH_EVEN_RANKS,    /* no rank ever has more own time than the median */
    WITHOUT_SLOW_LINKS,
    FREE_COMMUNICATION,
    SCENARIO_COUNT
};

/* What keeps the ranks from being compared in full. */
struct doubts {
    struct rank_numbers uncompared; /* for most of the steps */
    bool has_unknown_groups;
    bool has_unmatched_transfers;
    bool has_other_communication;   /* that is no collective, and is exposed for a notable time */
    bool has_unmatched_collectives; /* that blocked the ranks for a notable time */
};

NAMED_ARRAY(hangs, struct hang); /* see hangs/job.h */

struct analysis {
    ARRAY(struct input) inputs;
    uint64_t input_bytes;
    struct ranks ranks;
    int job_size; /* UNKNOWN, or at least the count of the ranks */
    ARRAY(struct bandwidth) bandwidths;
    ARRAY(struct group_figures) groups; /* these four have the worst first */
    ARRAY(struct straggler) stragglers;
    ARRAY(struct late_arrival) late_arrivals;
    ARRAY(struct slow_link) slow_links;
    struct slow_link suspect_link; /* the worst that is not quite slow; or zeros */
    ARRAY(struct heavy_stage) heavy_stages;
    ARRAY(const char *) slow_hosts; /* on each, several ranks run and all are stragglers */
    const struct rank *laggard; /* it stands out, but loses too little for a straggler; or NULL */
    bool has_marks;             /* for the steps, on some rank */
    bool has_compared_ranks;
    bool has_compared_links;
    struct doubts doubts;
    const char *startup_step; /* the label of a first step that holds the job's start; or NULL */
    int64_t step_times[SCENARIO_COUNT]; /* the mean; or UNKNOWN */
    struct hangs hangs;
    struct messages findings;
    struct messages warnings;
    struct messages errors;
};

static inline bool lacks_ranks(const struct analysis *analysis) {
    return analysis->job_size > (int)analysis->ranks.count;
}

/* Whether every rank of the job could be held against the others. */
static inline bool is_whole(const struct analysis *analysis) {
    return analysis->has_compared_ranks && !lacks_ranks(analysis) &&
           analysis->doubts.uncompared.count == 0 && !analysis->doubts.has_unmatched_collectives;
}

static inline bool has_single_step(const struct analysis *analysis) {
    return analysis->has_marks && analysis->ranks.items->steps.count == 1;
}
