/* The dumps of one job, side by side, and what they show. */
#pragma once

#include "rondo/analyze/analysis.h"
#include "rondo/analyze/hangs/dump.h"

/* ---- job.c: how far each rank has come in each group ---- */

struct progress {
    int rank;
    const struct dump *dump;           /* or NULL */
    const struct dump_group *recorded; /* or NULL */
    int64_t last;                      /* its last collective's number, or 0 */
    bool is_exact;                     /* if not, it may have come further */
};

struct job_group {
    const char *name;
    bool is_default;
    bool are_members_known; /* if not, they are those whose dumps mention it */
    ARRAY(struct progress) members;
};

struct job {
    ARRAY(const struct dump *) dumps; /* one for each rank, in order */
    ARRAY(struct job_group) groups;
    struct rank_numbers missing; /* the ranks that have no dump */
    int size;                    /* as far as the dumps tell */
};

void job_build(struct job *job, struct analysis *analysis);
void job_free(struct job *job);

/* Or NULL. */
const struct dump *job_find_dump(const struct job *job, int rank);

struct recorded_calls {
    const struct recorded_call *items;
    size_t count;
};

/* In order. */
struct recorded_calls collectives_of(const struct progress *member);

/* ---- mismatch.c and stalls.c: who caused the hang ---- */

/* Columns: constant, word in the JSON. */
#define FOR_EACH_HANG_CAUSE(X)                                                                     \
    X(HANG_OTHER_CALL, "other_call")     /* they made another call than the rest */                \
    X(HANG_NO_CALL, "no_call")           /* they have not made the call */                         \
    X(HANG_LONE_CALL, "lone_call")       /* few made a call that most have not */                  \
    X(HANG_OTHER_GROUP, "other_group")   /* they wait elsewhere, in a deadlock */                  \
    X(HANG_NO_DUMP, "no_dump")           /* all whose dumps can tell have made the call */         \
    X(HANG_NOT_STARTED, "not_started")   /* their GPUs never reached the call */                   \
    X(HANG_DISAGREEMENT, "disagreement") /* as many made one call as another */                    \
    X(HANG_INCOMPLETE, "incomplete")     /* all made the call */

enum hang_cause {
    FOR_EACH_HANG_CAUSE(FIRST_COLUMN)
};

/* A call, with what is needed to name it. */
struct cited_call {
    const struct recorded_call *call; /* or NULL */
    const struct dump *dump;
};

struct hang {
    enum hang_cause cause;
    struct rank_numbers ranks;  /* those at fault; none for the last two causes */
    struct cited_call own;      /* the first one's wrong call, or else its last */
    struct rank_numbers others; /* those that are held up */
    struct cited_call expected; /* what the first of those called */
    struct rank_numbers rivals; /* in a disagreement, those that made the call `own` */
};

/* These add what they find. The second assumes that the calls match. */
void job_find_mismatch(const struct job *job, struct hangs *hangs);
void job_find_stalls(const struct job *job, struct hangs *hangs);

/* Traces a missing call back to an earlier one, of the same size, that was skipped or added. */
void job_find_shift(const struct job *job, struct hang *hang);
