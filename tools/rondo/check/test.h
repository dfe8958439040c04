/* What a rank of `rondo check` asks of its child process, and what the child replies. */
#pragma once

#include "gpu/driver.h"
#include "transport/gpu/peer_access.h"
#include "util/types.h"

#include <stdint.h>

enum {
    NAME_BYTES = 64,
    REPLY_TEXT_BYTES = 1024
};

/* In the order in which they come. */
enum test_kind {
    TEST_READ_LAUNCHER,
    TEST_PRINT_MACHINE,
    TEST_OPEN_DEVICE,
    TEST_JOIN,
    TEST_EXCHANGE,
    TEST_REDUCE,
    TEST_OUTRUN_VICTIM, /* enqueues two all-reduces, of which the victim makes at most one */
    TEST_DIE,
    TEST_SURVIVE,
    TEST_NOTHING /* the child is not asked */
};

struct test {
    enum test_kind kind;
    int peer; /* of an exchange, or the victim */

    /* An exchange or a reduction makes one call, then the timed ones, and checks the output. */
    enum kind collective;
    rondo_type type;
    enum op op;
    size_t bytes; /* of the input */
    int timed_calls;
    bool uses_rondo_memory; /* from rondo_mem_alloc */

    /* For opening and joining. */
    int rank;
    int rank_count;
    int local_rank;
    int64_t timeout;
    rondo_unique_id id;
};

/* Failures that point more surely at their cause come later. */
enum outcome {
    OUTCOME_PASSED,
    OUTCOME_ERROR,
    OUTCOME_NO_REPLY,
    OUTCOME_WRONG_RESULT,
    OUTCOME_ENDED
};

enum path {
    PATH_SAME_GPU,
    PATH_NVLINK,
    PATH_PCIE,
    PATH_PINNED,
    PATH_STAGED, /* within a host, by the proxy */
    PATH_SHARED_MEMORY,
    PATH_TCP,
    PATH_PLUGIN,
    PATH_COUNT
};

/* Where a rank is. */
struct location {
    char host[NAME_BYTES];
    int device; /* an ordinal, or RONDO_DEVICE_HOST */
    cu_uuid gpu;
    char gpu_name[NAME_BYTES];
    int driver_version;
    bool is_under_mps;
    bool may_be_under_mps; /* an old driver cannot tell */
};

struct reply {
    enum outcome outcome;
    char text[REPLY_TEXT_BYTES]; /* why it failed */

    int64_t time; /* of one timed call, or until a death was noticed */
    enum path path;
    enum host_cause cause; /* of PATH_PINNED */
    uint64_t hash;         /* of the start of the output */

    int rank;
    int rank_count;
    int gpu_count;
    struct location location;
    rondo_unique_id id; /* from rank 0 */
};
