/* `rondo status` finds communicators, copies their peer tables, judges them and prints them. */
#pragma once

#include "monitor/wait_graph.h"
#include "rondo/commands.h"

#include <sys/types.h>

/* Columns: constant, name. The first that applies to a communicator is its verdict. */
#define FOR_EACH_VERDICT(X)                                                                        \
    X(VERDICT_UNREADABLE, "unreadable")                                                            \
    X(VERDICT_DIED, "died")                                                                        \
    X(VERDICT_UNREACHABLE, "unreachable")                                                          \
    X(VERDICT_DEADLOCK, "deadlock")                                                                \
    X(VERDICT_FAILED, "failed")                                                                    \
    X(VERDICT_STALLED_LINK, "stalled_link")                                                        \
    X(VERDICT_NOT_RESPONDING, "not_responding")                                                    \
    X(VERDICT_STARTING, "starting")                                                                \
    X(VERDICT_LIKELY_DEADLOCK, "likely_deadlock")                                                  \
    X(VERDICT_WAITING, "waiting")                                                                  \
    X(VERDICT_STALLED_KEY, "stalled_key")                                                          \
    X(VERDICT_ENDING, "ending")                                                                    \
    X(VERDICT_HEALTHY, "healthy")

enum verdict_kind {
    FOR_EACH_VERDICT(FIRST_COLUMN)
};

enum {
    NO_RANK = -1
};

struct verdict {
    enum verdict_kind kind;
    int rank; /* the one to look at first, or NO_RANK */
    struct text text;
};

/* What a rank's entry said when it was copied. A record's `since` is 0 if there was none. */
struct rank_view {
    int stalled_with; /* the rank of this host to which its link is stalled, or NO_RANK */
    struct wait_record wait;
    struct wait_record stalled_key;
    char latest_collective[WAIT_RECORD_CALL_BYTES]; /* empty if there was none */
    char latest_transfer[WAIT_RECORD_CALL_BYTES];
};

struct comm_view {
    dev_t device;
    ino_t inode;
    bool is_shown;  /* the others still serve to follow waits across communicators */
    bool is_hidden; /* the library's own, and never shown */
    char name[COMM_NAME_BYTES];
    char title[COMM_NAME_BYTES + 40]; /* such as `communicator 1234 "train"` */
    /* A private copy with no header. Its strings end, and its rank numbers are in range. */
    struct peer_table peers;
    struct rank_view *ranks;
    enum rank_condition *conditions;
    struct text unreadable; /* why it has no ranks */
    struct text refusal;
    struct verdict verdict; /* if it is shown */
};

/* In the order of their inodes, which is usually that of their creation. */
struct comm_views {
    struct comm_view *each;
    struct wait_table *tables; /* for each view, its part of the wait graph */
    size_t count;
};

#define FOR_EACH_VIEW(view, views)                                                                 \
    for (struct comm_view *view = (views)->each;                                                   \
         (size_t)((view) - (views)->each) < (views)->count; (view)++)

/*
 * read.c. Lists this user's communicators. It shows those of `pid` and its descendants, or all if
 * that is 0. It exits if it cannot look.
 */
void views_find(pid_t pid, struct comm_views *views);

/* Writes the traces of the same processes. */
struct trace_tally traces_find_and_dump(pid_t pid);

/* verdict.c. Gives each view that is shown its verdict. */
void views_judge(const struct comm_views *views);

/* print.c */
int views_print_tables(const struct comm_views *views); /* gives their number */
void views_print_json(const struct comm_views *views);
