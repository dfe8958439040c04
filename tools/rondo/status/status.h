/* The parts of `rondo status`: find communicators, copy their peer tables, judge them and print
 * them.
 */
#ifndef RONDO_STATUS_STATUS_H
#define RONDO_STATUS_STATUS_H

#include "peers/peer_table.h"
#include "rondo/traces.h"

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
    NO_RANK = -1,
    CALL_NAME_BYTES = 128
};

struct verdict {
    enum verdict_kind kind;
    int rank; /* the one to look at first, or NO_RANK */
    struct text text;
};

/* What an entry's clocks, histories and notice said when it was copied. */
struct rank_view {
    bool is_silent;
    int stalled_with; /* the rank of this host to which its link is stalled, or NO_RANK */
    bool is_waiting;
    struct wait_record record; /* these two with is_waiting */
    double waited_seconds;
    bool has_stalled_key;
    struct wait_record stalled_key; /* these two with has_stalled_key */
    double stalled_seconds;
    char latest_collective[CALL_NAME_BYTES]; /* empty if there was none */
    char latest_transfer[CALL_NAME_BYTES];
};

struct comm_view {
    dev_t device;
    ino_t inode;
    bool is_shown;  /* the others still serve to follow waits across communicators */
    bool is_hidden; /* the library's own, and never shown */
    char name[COMM_NAME_BYTES];
    /* A private copy with no header. Its strings end, and its rank numbers are in range. */
    struct peer_table peers;
    struct rank_view *ranks;
    struct text unreadable; /* why it has no ranks */
    struct text refusal;
    struct comm_view *next;
};

/*
 * status_find.c. Lists this user's communicators. It shows those of `pid` and its descendants, or
 * all if that is 0. On failure it complains, and the list must still be freed.
 */
bool views_find(pid_t pid, struct comm_view **views);
void views_free(struct comm_view *views);

/* Writes the traces of the same processes. */
struct trace_tally traces_find_and_dump(pid_t pid);

/* status_read.c. Fills the view from a communicator's memory file. */
void view_read(struct comm_view *view, int file, size_t file_bytes);

/* status_verdict.c */
void view_judge(const struct comm_view *view, const struct comm_view *all, struct verdict *verdict);

/* Adds `communicator 1234 "name"`. */
void view_name(const struct comm_view *view, struct text *text);

/* status_print.c */
void views_print_tables(const struct comm_view *views);
void views_print_json(const struct comm_view *views);

#endif
