#include "support/scenarios.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum {
    MOST_RANKS = 128,
    RANDOM_GROUPS = 40,
    LONGEST_GROUP = 5
};

uint64_t random_below(uint64_t *state, uint64_t limit) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (*state >> 33) % limit;
}

void try_every_kind(struct rank *rank) {
    static const size_t counts[] = {0, 1, 5, 11, 257, 4099, 40001};
    static const rondo_type types[] = {RONDO_FLOAT32, RONDO_BFLOAT16, RONDO_INT8, RONDO_UINT64,
                                       RONDO_INT32};
    uint64_t turn = 0;
    for (int kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        for (size_t i = 0; i < 2 * LENGTH(counts); i++, turn++) {
            const struct trial_shape shape = {.kind = (enum trial_kind)kind,
                                              .type = types[turn % LENGTH(types)],
                                              .op = RONDO_SUM,
                                              .count = counts[i / 2],
                                              .root = (int)(turn / 2 % (uint64_t)rank->size),
                                              .in_place = i % 2,
                                              .misalignment = turn % 3 * (size_t)(rank->rank + 1),
                                              .seed = turn};
            trial_run(rank, shape);
        }
    }
}

void try_each_kind_once(struct rank *rank, size_t count) {
    for (enum trial_kind kind = 0; kind < TRIAL_KIND_COUNT; kind++) {
        trial_run(rank, (struct trial_shape){
                            .kind = kind, .type = RONDO_FLOAT32, .count = count, .root = 1});
    }
}

void try_every_type(struct rank *rank) {
    for (int type = 0; type < REFERENCE_TYPE_COUNT; type++) {
        for (int op = 0; op < REFERENCE_OP_COUNT; op++) {
            const struct trial_shape shape = {.kind = (enum trial_kind)((type + op) % 3),
                                              .type = (rondo_type)type,
                                              .op = op,
                                              .count = 5003,
                                              .root = op % rank->size,
                                              .misalignment = (size_t)op % 2,
                                              .seed = (uint64_t)op};
            trial_run(rank, shape);
        }
    }
}

void try_large(struct rank *rank, size_t bytes) {
    for (int kind = 0; kind < TRIAL_BARRIER; kind++) {
        const bool is_whole = kind == TRIAL_ALL_REDUCE || kind == TRIAL_REDUCE ||
                              kind == TRIAL_BROADCAST || kind == TRIAL_SHIFT;
        const size_t count = bytes / sizeof(float) / (is_whole ? 1 : (size_t)rank->size) + 3;
        const struct trial_shape shape = {.kind = (enum trial_kind)kind,
                                          .type = RONDO_FLOAT32,
                                          .op = RONDO_SUM,
                                          .count = count,
                                          .root = 1 % rank->size,
                                          .in_place = rank->rank % 2};
        trial_run(rank, shape);
    }
}

static struct trial_shape draw_shape(const struct rank *rank, uint64_t *common, uint64_t *own) {
    struct trial_shape shape;
    shape.kind = (enum trial_kind)random_below(common, TRIAL_KIND_COUNT);
    shape.type = (rondo_type)random_below(common, REFERENCE_TYPE_COUNT);
    shape.op = (int)random_below(common, REFERENCE_OP_COUNT);
    const uint64_t magnitude = UINT64_C(2) << random_below(common, 18);
    shape.count = random_below(common, magnitude) / (uint64_t)rank->size;
    shape.root = (int)random_below(common, (uint64_t)rank->size);
    shape.seed = random_below(common, 1000000);
    shape.in_place = random_below(own, 2);
    shape.misalignment = random_below(own, 2) ? 0 : random_below(own, 17);
    return shape;
}

/* Ranks draw the same operations, but each decides for itself whether to group them. */
void try_random_groups(struct rank *rank) {
    uint64_t common = *(const uint64_t *)rank->argument;
    uint64_t own = common + 1000 * (uint64_t)(rank->rank + 1);
    for (int group = 0; group < RANDOM_GROUPS; group++) {
        struct trial trials[LONGEST_GROUP];
        const size_t length = 1 + random_below(&common, LONGEST_GROUP);
        for (size_t i = 0; i < length; i++) {
            trials[i] = trial_prepare(rank, draw_shape(rank, &common, &own));
        }
        const bool is_grouped = random_below(&own, 2);
        CHECK_OK(is_grouped ? rondo_group_start() : RONDO_OK);
        for (size_t i = 0; i < length; i++) {
            CHECK_OK(trial_issue(&trials[i], rank->stream));
        }
        CHECK_OK(is_grouped ? rondo_group_end() : RONDO_OK);
        rank_synchronize(rank);
        for (size_t i = 0; i < length; i++) {
            trial_verify(&trials[i]);
        }
        rank->workspace.used = 0;
    }
}

static char *make_message(struct rank *rank, size_t bytes, uint64_t seed) {
    char *contents = malloc(bytes + 1);
    CHECK(contents);
    reference_fill(contents, bytes, RONDO_UINT8, seed);
    char *message = workspace_take(&rank->workspace, bytes);
    workspace_copy(&rank->workspace, message, contents, bytes);
    free(contents);
    return message;
}

static void check_message(struct rank *rank, const char *message, size_t bytes, uint64_t seed) {
    char *copies = malloc(2 * bytes + 1);
    CHECK(copies);
    workspace_copy(&rank->workspace, copies, message, bytes);
    reference_fill(copies + bytes, bytes, RONDO_UINT8, seed);
    CHECK_THAT(memcmp(copies, copies + bytes, bytes) == 0,
               "rank %d got the wrong %zu bytes for seed %llu", rank->rank, bytes,
               (unsigned long long)seed);
    free(copies);
}

void try_read_only_broadcasts(struct rank *rank) {
    const size_t bytes = 300007;
    char *input = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    CHECK(input != MAP_FAILED);
    reference_fill(input, bytes, RONDO_UINT8, (uint64_t)rank->rank);
    CHECK(mprotect(input, bytes, PROT_READ) == 0);
    for (int root = 0; root < rank->size; root++) {
        char *output = make_message(rank, bytes, 999);
        CHECK_OK(rondo_broadcast(rank->comm, input, output, bytes, RONDO_UINT8, root, NULL));
        check_message(rank, output, bytes, (uint64_t)root);
        rank->workspace.used = 0;
    }
    munmap(input, bytes);
}

/* More sends than any queue holds, of mixed sizes, to a receiver that starts late. */
static void try_order(struct rank *rank, int peer) {
    enum {
        MESSAGES = 30
    };
    static const size_t sizes[] = {7, 0, 3000, 40, 100000};
    const bool sends = rank->rank < peer;
    char *messages[MESSAGES];
    for (size_t i = 0; i < MESSAGES; i++) {
        messages[i] = make_message(rank, sizes[i < 20 ? i % 4 : i % 5], sends ? i : 999);
    }
    sleep_milliseconds(sends ? 0 : 30);
    for (size_t i = 0; i < MESSAGES; i++) {
        const size_t bytes = sizes[i < 20 ? i % 4 : i % 5];
        CHECK_OK(sends
                     ? rondo_send(rank->comm, messages[i], bytes, RONDO_UINT8, peer, rank->stream)
                     : rondo_recv(rank->comm, messages[i], bytes, RONDO_UINT8, peer, rank->stream));
    }
    rank_synchronize(rank);
    for (size_t i = 0; i < MESSAGES; i++) {
        check_message(rank, messages[i], sizes[i < 20 ? i % 4 : i % 5], i);
    }
}

static void try_exchange(struct rank *rank, int peer, size_t bytes, bool grouped,
                         bool sends_first) {
    char *sent = make_message(rank, bytes, (uint64_t)rank->rank);
    char *received = make_message(rank, bytes, 999);
    CHECK_OK(grouped ? rondo_group_start() : RONDO_OK);
    for (int turn = 0; turn < 2; turn++) {
        CHECK_OK(sends_first == (turn == 0)
                     ? rondo_send(rank->comm, sent, bytes, RONDO_UINT8, peer, rank->stream)
                     : rondo_recv(rank->comm, received, bytes, RONDO_UINT8, peer, rank->stream));
    }
    CHECK_OK(grouped ? rondo_group_end() : RONDO_OK);
    rank_synchronize(rank);
    check_message(rank, received, bytes, (uint64_t)peer);
    rank->workspace.used = 0;
}

/* One side groups two sends with the receive of their answer. The other takes them one by one. */
static void try_dialogue(struct rank *rank, int peer, size_t bytes) {
    const bool asks = rank->rank < peer;
    char *messages[3];
    for (uint64_t i = 0; i < 3; i++) {
        messages[i] = make_message(rank, bytes, asks == (i < 2) ? i : 999);
    }
    sleep_milliseconds(asks ? 0 : 30);
    CHECK_OK(asks ? rondo_group_start() : RONDO_OK);
    for (int i = 0; i < 3; i++) {
        CHECK_OK(asks == (i < 2)
                     ? rondo_send(rank->comm, messages[i], bytes, RONDO_UINT8, peer, rank->stream)
                     : rondo_recv(rank->comm, messages[i], bytes, RONDO_UINT8, peer, rank->stream));
    }
    CHECK_OK(asks ? rondo_group_end() : RONDO_OK);
    rank_synchronize(rank);
    for (uint64_t i = 0; i < 3; i++) {
        check_message(rank, messages[i], bytes, i);
    }
    rank->workspace.used = 0;
}

void try_transfers(struct rank *rank, size_t large_bytes) {
    const int peer = rank->rank ^ 1;
    if (peer >= rank->size) {
        return;
    }
    try_order(rank, peer);
    try_dialogue(rank, peer, 300000);
    /* A small send does not wait for its receive. */
    try_exchange(rank, peer, 4096, false, true);
    /* One side's group meets the other's separate calls, in either order. */
    try_exchange(rank, peer, large_bytes, rank->rank < peer, true);
    try_exchange(rank, peer, large_bytes, rank->rank < peer, false);
}

/* The total grows with the square of the job's size. */
static size_t uneven_count(const struct rank *rank, int from, int to) {
    return (size_t)((from * 7 + to * 3) % 5) * (rank->size > 16 ? 211 : 30011);
}

static uint64_t uneven_seed(int from, int to) {
    return (uint64_t)from * MOST_RANKS + (uint64_t)to;
}

void try_uneven(struct rank *rank) {
    const int own = rank->rank;
    size_t input_counts[MOST_RANKS];
    size_t input_offsets[MOST_RANKS];
    size_t output_counts[MOST_RANKS];
    size_t gathered_counts[MOST_RANKS];
    for (int peer = 0; peer < rank->size; peer++) {
        input_counts[peer] = uneven_count(rank, own, peer);
        const char *block = make_message(rank, input_counts[peer], uneven_seed(own, peer));
        input_offsets[peer] = (size_t)(block - rank->workspace.base);
        output_counts[peer] = uneven_count(rank, peer, own);
        gathered_counts[peer] = uneven_count(rank, peer, 0);
    }
    const size_t most_bytes = (size_t)rank->size * uneven_count(rank, 2, 0);
    char *output = make_message(rank, most_bytes, 999);
    char *gathered = make_message(rank, most_bytes, 999);
    CHECK_OK(rondo_all_to_all_v(rank->comm, rank->workspace.base, input_counts, input_offsets,
                                output, output_counts, NULL, RONDO_UINT8, rank->stream));
    const char *own_block = make_message(rank, uneven_count(rank, own, 0), uneven_seed(own, 0));
    CHECK_OK(rondo_all_gather_v(rank->comm, own_block, gathered, gathered_counts, NULL, RONDO_UINT8,
                                rank->stream));
    rank_synchronize(rank);
    for (int peer = 0; peer < rank->size; peer++) {
        check_message(rank, output, output_counts[peer], uneven_seed(peer, own));
        check_message(rank, gathered, gathered_counts[peer], uneven_seed(peer, 0));
        output += output_counts[peer];
        gathered += gathered_counts[peer];
    }
    rank->workspace.used = 0;
}
