#include "support/trial.h"

#include <stdlib.h>
#include <string.h>

enum {
    GUARD_BYTES = 256,
    POISON = 0xa5,
    MOST_RANKS = 128
};

static const struct {
    const char *name;
    bool input_per_rank;
    bool output_per_rank;
    bool has_in_place;
} kinds[TRIAL_KIND_COUNT] = {
    [TRIAL_ALL_REDUCE] = {"all_reduce", false, false, true},
    [TRIAL_REDUCE_SCATTER] = {"reduce_scatter", true, false, true},
    [TRIAL_REDUCE] = {"reduce", false, false, true},
    [TRIAL_ALL_GATHER] = {"all_gather", false, true, true},
    [TRIAL_BROADCAST] = {"broadcast", false, false, true},
    [TRIAL_GATHER] = {"gather", false, true, true},
    [TRIAL_SCATTER] = {"scatter", true, false, true},
    [TRIAL_ALL_TO_ALL] = {"all_to_all", true, true, false},
    [TRIAL_SHIFT] = {"shift", false, false, false},
    [TRIAL_BARRIER] = {"barrier", false, false, false},
};

static bool reduces(const struct trial *trial) {
    return trial->shape.kind <= TRIAL_REDUCE;
}

static size_t block_bytes(const struct trial *trial) {
    return trial->shape.count * reference_type_bytes(trial->shape.type);
}

static int input_blocks(const struct trial *trial) {
    const enum trial_kind kind = trial->shape.kind;
    const bool root_only = kind == TRIAL_BROADCAST || kind == TRIAL_SCATTER;
    if (kind == TRIAL_BARRIER || (root_only && trial->rank->rank != trial->shape.root)) {
        return 0;
    }
    return kinds[kind].input_per_rank ? trial->rank->size : 1;
}

static int output_blocks(const struct trial *trial) {
    const enum trial_kind kind = trial->shape.kind;
    const bool root_only = kind == TRIAL_REDUCE || kind == TRIAL_GATHER;
    if (kind == TRIAL_BARRIER || (root_only && trial->rank->rank != trial->shape.root)) {
        return 0;
    }
    return kinds[kind].output_per_rank ? trial->rank->size : 1;
}

static void fill_block(const struct trial *trial, char *block, int rank, int index) {
    const uint64_t seed = (trial->shape.seed * MOST_RANKS + (uint64_t)rank) * MOST_RANKS;
    reference_fill(block, trial->shape.count, trial->shape.type, seed + (uint64_t)index);
}

static void fill_scalars(const struct trial *trial, char *scalars) {
    reference_fill(scalars, (size_t)trial->rank->size, trial->shape.type, trial->shape.count);
}

/*
 * Only the two copies touch what the library sees. Watching the trial's private memory too would
 * take most of ThreadSanitizer's time.
 */
#ifdef __SANITIZE_THREAD__
void __tsan_ignore_thread_begin(void);
void __tsan_ignore_thread_end(void);
#define BEGIN_PRIVATE_WORK() __tsan_ignore_thread_begin()
#define END_PRIVATE_WORK() __tsan_ignore_thread_end()
#else
#define BEGIN_PRIVATE_WORK() (void)0
#define END_PRIVATE_WORK() (void)0
#endif

void trial_refill(struct trial *trial, uint64_t seed) {
    trial->shape.seed = seed;
    BEGIN_PRIVATE_WORK();
    free(trial->before);
    trial->before = malloc(trial->memory_bytes);
    CHECK(trial->before);
    memset(trial->before, POISON, trial->memory_bytes);
    for (int i = 0; i < input_blocks(trial); i++) {
        char *input = trial->before + (trial->input - trial->memory);
        fill_block(trial, input + (size_t)i * block_bytes(trial), trial->rank->rank, i);
    }
    END_PRIVATE_WORK();
    workspace_copy(&trial->rank->workspace, trial->memory, trial->before, trial->memory_bytes);
}

struct trial trial_prepare(struct rank *rank, struct trial_shape shape) {
    struct trial trial = {.shape = shape, .rank = rank};
    const size_t input_bytes = (size_t)input_blocks(&trial) * block_bytes(&trial);
    const size_t output_bytes = (size_t)output_blocks(&trial) * block_bytes(&trial);
    const size_t start = GUARD_BYTES + shape.misalignment * reference_type_bytes(shape.type);
    size_t input_at = start;
    size_t output_at = start + (input_bytes / GUARD_BYTES + 2) * GUARD_BYTES;
    if (shape.in_place && kinds[shape.kind].has_in_place && input_bytes && output_bytes) {
        const size_t own_block = (size_t)rank->rank * block_bytes(&trial);
        input_at = start + (kinds[shape.kind].output_per_rank ? own_block : 0);
        output_at = start + (kinds[shape.kind].input_per_rank ? own_block : 0);
    }
    const size_t input_end = input_at + input_bytes;
    const size_t output_end = output_at + output_bytes;
    trial.memory_bytes = (input_end > output_end ? input_end : output_end) + GUARD_BYTES;
    trial.memory = workspace_take(&rank->workspace, trial.memory_bytes);
    trial.input = input_blocks(&trial) ? trial.memory + input_at : NULL;
    trial.output = output_blocks(&trial) ? trial.memory + output_at : NULL;
    trial_refill(&trial, shape.seed);
    return trial;
}

static rondo_status issue_shift(const struct trial *trial, rondo_stream stream) {
    const struct trial_shape *shape = &trial->shape;
    const struct rank *rank = trial->rank;
    const int to = (rank->rank + shape->root) % rank->size;
    const int from = (rank->rank + rank->size - shape->root) % rank->size;
    rondo_group_start();
    rondo_recv(rank->comm, trial->output, shape->count, shape->type, from, stream);
    rondo_send(rank->comm, trial->input, shape->count, shape->type, to, stream);
    return rondo_group_end();
}

static rondo_status issue(const struct trial *trial, rondo_op op, rondo_stream stream) {
    rondo_comm *comm = trial->rank->comm;
    const char *input = trial->input;
    char *output = trial->output;
    const size_t count = trial->shape.count;
    const rondo_type type = trial->shape.type;
    const int root = trial->shape.root;
    switch (trial->shape.kind) {
    case TRIAL_ALL_REDUCE:
        return rondo_all_reduce(comm, input, output, count, type, op, stream);
    case TRIAL_REDUCE_SCATTER:
        return rondo_reduce_scatter(comm, input, output, count, type, op, stream);
    case TRIAL_REDUCE:
        return rondo_reduce(comm, input, output, count, type, op, root, stream);
    case TRIAL_ALL_GATHER:
        return rondo_all_gather(comm, input, output, count, type, stream);
    case TRIAL_BROADCAST:
        return rondo_broadcast(comm, input, output, count, type, root, stream);
    case TRIAL_GATHER:
        return rondo_gather(comm, input, output, count, type, root, stream);
    case TRIAL_SCATTER:
        return rondo_scatter(comm, input, output, count, type, root, stream);
    case TRIAL_ALL_TO_ALL:
        return rondo_all_to_all(comm, input, output, count, type, stream);
    case TRIAL_SHIFT:
        return issue_shift(trial, stream);
    default:
        return rondo_barrier(comm, stream);
    }
}

static rondo_op make_op(const struct trial *trial) {
    rondo_op op = trial->shape.op;
    if (reduces(trial) && op == REFERENCE_PREMUL_SUM) {
        uint64_t scalars[MOST_RANKS];
        fill_scalars(trial, (char *)scalars);
        const size_t offset = (size_t)trial->rank->rank * reference_type_bytes(trial->shape.type);
        CHECK_OK(rondo_op_create_premul_sum(trial->rank->comm, &op, (char *)scalars + offset,
                                            trial->shape.type, 0));
    }
    return op;
}

static void destroy_op(const struct trial *trial, rondo_op op) {
    if (op != trial->shape.op) {
        CHECK_OK(rondo_op_destroy(trial->rank->comm, op));
    }
}

rondo_status trial_issue(const struct trial *trial, rondo_stream stream) {
    const rondo_op op = make_op(trial);
    const rondo_status status = issue(trial, op, stream);
    destroy_op(trial, op);
    return status;
}

static rondo_status submit(const struct trial *trial, rondo_keyed *keyed, const rondo_key *key,
                           rondo_op op, rondo_request **request) {
    const struct trial_shape *shape = &trial->shape;
    rondo_stream stream = trial->rank->stream;
    switch (shape->kind) {
    case TRIAL_ALL_REDUCE:
        return rondo_keyed_all_reduce(keyed, key, trial->input, trial->output, shape->count,
                                      shape->type, op, stream, request);
    case TRIAL_REDUCE_SCATTER:
        return rondo_keyed_reduce_scatter(keyed, key, trial->input, trial->output, shape->count,
                                          shape->type, op, stream, request);
    case TRIAL_REDUCE:
        return rondo_keyed_reduce(keyed, key, trial->input, trial->output, shape->count,
                                  shape->type, op, shape->root, stream, request);
    case TRIAL_ALL_GATHER:
        return rondo_keyed_all_gather(keyed, key, trial->input, trial->output, shape->count,
                                      shape->type, stream, request);
    case TRIAL_BROADCAST:
        return rondo_keyed_broadcast(keyed, key, trial->input, trial->output, shape->count,
                                     shape->type, shape->root, stream, request);
    case TRIAL_GATHER:
        return rondo_keyed_gather(keyed, key, trial->input, trial->output, shape->count,
                                  shape->type, shape->root, stream, request);
    case TRIAL_SCATTER:
        return rondo_keyed_scatter(keyed, key, trial->input, trial->output, shape->count,
                                   shape->type, shape->root, stream, request);
    case TRIAL_ALL_TO_ALL:
        return rondo_keyed_all_to_all(keyed, key, trial->input, trial->output, shape->count,
                                      shape->type, stream, request);
    default:
        return rondo_keyed_barrier(keyed, key, stream, request);
    }
}

rondo_request *trial_submit(const struct trial *trial, rondo_keyed *keyed, const rondo_key *key) {
    CHECK(trial->shape.kind != TRIAL_SHIFT);
    const rondo_op op = make_op(trial);
    rondo_request *request;
    CHECK_OK(submit(trial, keyed, key, op, &request));
    destroy_op(trial, op);
    return request;
}

static void expect_reduced(const struct trial *trial, char *expected) {
    const struct trial_shape *shape = &trial->shape;
    const int size = trial->rank->size;
    char *inputs = malloc((size_t)size * block_bytes(trial) + 1);
    CHECK(inputs);
    const void *starts[MOST_RANKS];
    for (int rank = 0; rank < size; rank++) {
        char *start = inputs + (size_t)rank * block_bytes(trial);
        fill_block(trial, start, rank, shape->kind == TRIAL_REDUCE_SCATTER ? trial->rank->rank : 0);
        starts[rank] = start;
    }
    uint64_t scalars[MOST_RANKS];
    fill_scalars(trial, (char *)scalars);
    reference_reduce(expected, starts, size, shape->count, shape->type, shape->op, scalars);
    free(inputs);
}

static void expect_moved(const struct trial *trial, char *expected, int block) {
    const struct trial_shape *shape = &trial->shape;
    const struct rank *rank = trial->rank;
    int from = kinds[shape->kind].output_per_rank ? block : shape->root;
    if (shape->kind == TRIAL_SHIFT) {
        from = (rank->rank + rank->size - shape->root) % rank->size;
    }
    fill_block(trial, expected, from, kinds[shape->kind].input_per_rank ? rank->rank : 0);
}

static void require(const struct trial *trial, bool holds, const char *what, size_t where) {
    const struct trial_shape *shape = &trial->shape;
    CHECK_THAT(holds,
               "%s %zu on rank %d of %d: %s, type %d, op %d, count %zu, root %d, in place %d, "
               "misalignment %zu, seed %llu",
               what, where, trial->rank->rank, trial->rank->size, kinds[shape->kind].name,
               shape->type, shape->op, shape->count, shape->root, shape->in_place,
               shape->misalignment, (unsigned long long)shape->seed);
}

static void verify(struct trial *trial, bool has_failed) {
    BEGIN_PRIVATE_WORK();
    char *after = malloc(trial->memory_bytes);
    END_PRIVATE_WORK();
    char *expected = trial->before;
    CHECK(after);
    workspace_copy(&trial->rank->workspace, after, trial->memory, trial->memory_bytes);
    BEGIN_PRIVATE_WORK();
    for (int block = 0; block < output_blocks(trial); block++) {
        const size_t at =
            (size_t)(trial->output - trial->memory) + (size_t)block * block_bytes(trial);
        if (has_failed) {
            memset(expected + at, 0xff, block_bytes(trial));
            continue;
        }
        if (!reduces(trial)) {
            expect_moved(trial, expected + at, block);
            continue;
        }
        expect_reduced(trial, expected + at);
        const size_t wrong = reference_first_difference(after + at, expected + at,
                                                        trial->shape.count, trial->shape.type);
        require(trial, wrong == trial->shape.count, "wrong element", wrong);
        memcpy(expected + at, after + at, block_bytes(trial)); /* which NaN is not promised */
    }
    if (memcmp(after, expected, trial->memory_bytes) != 0) {
        size_t at = 0;
        while (after[at] == expected[at]) {
            at++;
        }
        require(trial, false, "wrong byte", at);
    }
    free(after);
    free(trial->before);
    END_PRIVATE_WORK();
    trial->before = NULL;
}

void trial_verify(struct trial *trial) {
    verify(trial, false);
}

void trial_verify_failed(struct trial *trial) {
    verify(trial, true);
}

void trial_run(struct rank *rank, struct trial_shape shape) {
    const size_t used = rank->workspace.used;
    struct trial trial = trial_prepare(rank, shape);
    CHECK_OK(trial_issue(&trial, rank->stream));
    rank_synchronize(rank);
    trial_verify(&trial);
    rank->workspace.used = used;
}
