/* One operation, with its buffers, checked against the scalar reference. */
#pragma once

#include "support/ranks.h"
#include "support/reference.h"

enum trial_kind {
    TRIAL_ALL_REDUCE,
    TRIAL_REDUCE_SCATTER,
    TRIAL_REDUCE,
    TRIAL_ALL_GATHER,
    TRIAL_BROADCAST,
    TRIAL_GATHER,
    TRIAL_SCATTER,
    TRIAL_ALL_TO_ALL,
    TRIAL_SHIFT, /* each rank sends to the one `root` places on, in a group */
    TRIAL_BARRIER,
    TRIAL_KIND_COUNT
};

/* All ranks pass the same, except that `misalignment` and `in_place` may differ. */
struct trial_shape {
    enum trial_kind kind;
    rondo_type type;
    int op; /* up to REFERENCE_PREMUL_SUM */
    size_t count;
    int root;
    bool in_place;       /* where the operation has such a form */
    size_t misalignment; /* in elements */
    uint64_t seed;
};

struct trial {
    struct trial_shape shape;
    struct rank *rank;
    char *memory; /* both buffers, with guard bytes around each */
    size_t memory_bytes;
    char *input; /* NULL where this rank has none */
    char *output;
    char *before; /* `memory` as it was filled */
};

/* Takes buffers from the rank's workspace, and fills them. */
struct trial trial_prepare(struct rank *rank, struct trial_shape shape);

/* Fills the same buffers again, from another seed. The scalars of a PreMulSum stay. */
void trial_refill(struct trial *trial, uint64_t seed);

rondo_status trial_issue(const struct trial *trial, rondo_stream stream);

/* Issues it with a key, on the rank's stream. */
rondo_request *trial_submit(const struct trial *trial, rondo_keyed *keyed, const rondo_key *key);

/* Checks the output, and that nothing else changed. The operation must be complete. */
void trial_verify(struct trial *trial);

/* The same for an operation that has failed, whose whole output must hold 0xFF bytes. */
void trial_verify_failed(struct trial *trial);

/* Prepares, issues and verifies. It then gives the buffers back. */
void trial_run(struct rank *rank, struct trial_shape shape);
