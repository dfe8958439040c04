/* What is kept of one rank's dump of PyTorch's Flight Recorder. */
#pragma once

#include "rondo/analyze/input/scanner.h"
#include "rondo/analyze/model.h"

enum call_state {
    CALL_SCHEDULED,
    CALL_STARTED,
    CALL_COMPLETED
};

struct recorded_call {
    const char *name;       /* such as all_reduce, without the backend's */
    const char *type;       /* of its elements; empty if the ranks need not agree on their count */
    const char *file;       /* of the innermost frame outside PyTorch, or NULL */
    const char *outer_file; /* if that is in an installed package, of the innermost that is not */
    int64_t count;          /* of elements, where `type` is given */
    int64_t sequence;       /* within its group, if it is a collective */
    int64_t time;           /* on the rank's wall clock */
    int line;
    int outer_line;
    uint32_t order; /* within the dump */
    uint32_t group; /* an index into the dump's */
    int peer;       /* a transfer's, as a place in the group; or UNKNOWN */
    enum call_state state;
    bool is_retired;
    bool is_transfer;
    bool is_habit; /* the rank has made this call before, after the same call as here */
};

struct dump_group {
    const char *name;
    const char *description;
    const char *ranks;     /* such as [0, 1]; empty if the dump does not say */
    int64_t size;          /* as an all-gather shows it; or 0 */
    int64_t last_enqueued; /* by a count of the backend's own; or UNKNOWN */
    size_t first_call;     /* its collectives in order, and then its transfers */
    size_t collective_count;
    size_t call_count;
};

struct dump {
    const char *path;
    int rank;
    struct names texts;
    ARRAY(struct dump_group) groups;
    ARRAY(struct recorded_call) calls;
    const struct recorded_call *last_call; /* or NULL */
    bool is_cut;
    bool tells_completion; /* if not, a call that is retired counts as completed, even if it failed
                            */
    bool lacks_oldest;     /* the recorder has overwritten calls, or left out the completed ones */
};

/* Whether the outermost value, which began with `token`, looks like a dump. */
bool is_dump(const struct scanner *scanner, enum token token);

/* Gives the input its dump, or its errors and warnings. */
void dump_read(struct input *input, struct scanner *scanner, enum token token);

/* It may be NULL. */
void dump_free(struct dump *dump);
