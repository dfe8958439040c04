/* Where data is only moved, a byte type matches any type of the same total size. */
#include "support/keyed.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_RANKS = 5,
    ROOT = 1
};

enum move {
    BROADCAST,
    ALL_GATHER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    ALL_GATHER_V,
    ALL_TO_ALL_V,
    MOVE_COUNT
};

struct call {
    enum move move;
    rondo_type type;
    size_t bytes; /* of one block */
    char *input;
    char *output;
};

static char byte_of(int rank, size_t offset) {
    return (char)((offset * 2654435761U >> 11) + 37 * (size_t)rank);
}

static struct call prepare(struct rank *rank, enum move move, rondo_type type, size_t bytes) {
    const size_t whole = (size_t)rank->size * bytes;
    const struct call call = {move, type, bytes, workspace_take(&rank->workspace, whole),
                              workspace_take(&rank->workspace, whole)};
    for (size_t i = 0; i < whole; i++) {
        call.input[i] = byte_of(rank->rank, i);
    }
    memset(call.output, 0, whole);
    return call;
}

static void verify(const struct rank *rank, const struct call *call) {
    const enum move move = call->move;
    const bool is_from_root = move == BROADCAST || move == SCATTER;
    const bool is_dealt = move == SCATTER || move == ALL_TO_ALL || move == ALL_TO_ALL_V;
    const size_t start = is_dealt ? (size_t)rank->rank * call->bytes : 0;
    if (move == GATHER && rank->rank != ROOT) {
        return;
    }
    for (int block = 0; block < (is_from_root ? 1 : rank->size); block++) {
        const char *got = call->output + (size_t)block * call->bytes;
        for (size_t i = 0; i < call->bytes; i++) {
            CHECK_THAT(got[i] == byte_of(is_from_root ? ROOT : block, start + i),
                       "move %d of %zu bytes: byte %zu of block %d", move, call->bytes, i, block);
        }
    }
}

static rondo_status issue(const struct rank *rank, const struct call *call) {
    const size_t count = call->bytes / reference_type_bytes(call->type);
    const size_t counts[MOST_RANKS] = {count, count, count, count, count};
    rondo_comm *comm = rank->comm;
    switch (call->move) {
    case BROADCAST:
        return rondo_broadcast(comm, call->input, call->output, count, call->type, ROOT, NULL);
    case ALL_GATHER:
        return rondo_all_gather(comm, call->input, call->output, count, call->type, NULL);
    case GATHER:
        return rondo_gather(comm, call->input, call->output, count, call->type, ROOT, NULL);
    case SCATTER:
        return rondo_scatter(comm, call->input, call->output, count, call->type, ROOT, NULL);
    case ALL_TO_ALL:
        return rondo_all_to_all(comm, call->input, call->output, count, call->type, NULL);
    case ALL_GATHER_V:
        return rondo_all_gather_v(comm, call->input, call->output, counts, NULL, call->type, NULL);
    default:
        return rondo_all_to_all_v(comm, call->input, counts, NULL, call->output, counts, NULL,
                                  call->type, NULL);
    }
}

static rondo_request *submit(const struct rank *rank, const struct call *call) {
    const size_t count = call->bytes / reference_type_bytes(call->type);
    const size_t counts[MOST_RANKS] = {count, count, count, count, count};
    const rondo_key key = RONDO_KEY_INIT("bytes");
    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *request;
    if (call->move == BROADCAST) {
        CHECK_OK(rondo_keyed_broadcast(keyed, &key, call->input, call->output, count, call->type,
                                       ROOT, NULL, &request));
    } else if (call->move == ALL_TO_ALL) {
        CHECK_OK(rondo_keyed_all_to_all(keyed, &key, call->input, call->output, count, call->type,
                                        NULL, &request));
    } else {
        CHECK_OK(rondo_keyed_all_to_all_v(keyed, &key, call->input, counts, NULL, call->output,
                                          counts, NULL, call->type, NULL, &request));
    }
    return request;
}

/* Each rank has the wide type in some rounds, and a byte type in the others. */
static rondo_type type_in_round(const struct rank *rank, size_t round) {
    static const rondo_type wide[] = {RONDO_FLOAT64, RONDO_BFLOAT16, RONDO_INT32};
    const rondo_type types[] = {wide[round / 3 % 3], RONDO_UINT8, RONDO_INT8};
    return types[(round + (size_t)rank->rank) % 3];
}

static void move_every_way(struct rank *rank) {
    static const size_t sizes[] = {8, 48, 1000, 70008, 600008};
    size_t round = 0;
    for (size_t size = 0; size < LENGTH(sizes); size++) {
        for (enum move move = 0; move < MOVE_COUNT; move++) {
            rank->workspace.used = 0;
            const struct call call = prepare(rank, move, type_in_round(rank, round++), sizes[size]);
            CHECK_OK(issue(rank, &call));
            verify(rank, &call);
        }
    }
    sleep_milliseconds(200); /* for the monitors to compare the calls */
    CHECK_OK(rondo_barrier(rank->comm, NULL));
}

static void on_one_host(void) {
    static const char *const algorithms[] = {"one_shot", "direct", "halving",
                                             "tree",     "ring",   "chain"};
    run_job(&(struct job){.size = 2, .body = move_every_way, .memory = MEMORY_SHARED});
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_job(&(struct job){.size = 4 + (int)(i % 2),
                              .body = move_every_way,
                              .memory = i % 3 ? MEMORY_MALLOC : MEMORY_SHARED});
    }
}

static void across_hosts(void) {
    static const char *const algorithms[] = {"direct", "leader", "sliced", "relay"};
    for (size_t i = 0; i < LENGTH(algorithms); i++) {
        setenv("RONDO_ALGO", algorithms[i], 1);
        run_job(&(struct job){.size = 5, .body = move_every_way, .hosts = "00112"});
    }
}

static void move_by_key(struct rank *rank) {
    static const enum move moves[] = {BROADCAST, ALL_TO_ALL, ALL_TO_ALL_V};
    struct call calls[36];
    rondo_request *requests[LENGTH(calls)];
    for (size_t i = 0; i < LENGTH(calls); i++) {
        const rondo_type type = i % 4 < 2 ? RONDO_INT32 : type_in_round(rank, i);
        calls[i] = prepare(rank, moves[i / 12], type, i % 12 == 11 ? 100008 : 8 * (i + 1));
    }
    for (size_t i = 0; i < LENGTH(calls); i++) {
        requests[i] = submit(rank, &calls[i]);
    }
    for (size_t i = 0; i < LENGTH(calls); i++) {
        CHECK_OK(finish(requests[i]));
        verify(rank, &calls[i]);
    }
}

static void keyed(void) {
    run_job(&(struct job){.size = 3, .body = move_by_key});
}

static void send_to_self(struct rank *rank) {
    const double sent[2] = {1, 2};
    double received[2] = {0};
    rondo_group_start();
    rondo_send(rank->comm, sent, 2, RONDO_FLOAT64, 0, NULL);
    rondo_recv(rank->comm, received, 16, RONDO_UINT8, 0, NULL);
    CHECK_OK(rondo_group_end());
    CHECK(received[0] == 1 && received[1] == 2);

    rondo_group_start();
    rondo_send(rank->comm, sent, 2, RONDO_FLOAT64, 0, NULL);
    rondo_recv(rank->comm, received, 2, RONDO_INT64, 0, NULL);
    CHECK_FAILS(rondo_group_end(), RONDO_ERROR_USAGE, "2 float64, but receives 2 int64");
}

static void with_oneself(void) {
    run_job(&(struct job){.size = 1, .body = send_to_self});
}

/* Rank 0 is the odd one, and the last in a chain from the root. */
struct disagreement {
    enum move move;
    rondo_type types[MOST_RANKS];
    size_t odd_bytes;
    const char *text;
    const char *keyed_text;
};

static void disagree(struct rank *rank) {
    const struct disagreement *disagreement = rank->argument;
    const int culprit_pid = share_pid(rank, 0);
    const struct call call = prepare(rank, disagreement->move, disagreement->types[rank->rank],
                                     rank->rank == 0 ? disagreement->odd_bytes : 64);
    CHECK_FAILS(finish(submit(rank, &call)), RONDO_ERROR_MISMATCH, disagreement->keyed_text);
    rank_barrier(rank);

    const rondo_status status = issue(rank, &call);
    CHECK(status == RONDO_ERROR_MISMATCH || (status == RONDO_OK && rank->rank != 0));
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), RONDO_ERROR_MISMATCH, disagreement->text);
    CHECK_CONTAINS(rondo_last_error(), name_of_rank(0, culprit_pid));
    rank_barrier(rank);
}

static void run(struct disagreement disagreement) {
    run_job(&(struct job){.size = MOST_RANKS, .body = disagree, .argument = &disagreement});
}

static void sizes_must_be_equal(void) {
    run((struct disagreement){BROADCAST,
                              {RONDO_UINT8, RONDO_INT32, RONDO_INT32, RONDO_INT32, RONDO_INT32},
                              16,
                              "mismatch in the size of call",
                              "disagree on the size: rank 0"});
    run((struct disagreement){ALL_TO_ALL_V,
                              {RONDO_UINT8, RONDO_INT32, RONDO_INT32, RONDO_INT32, RONDO_INT32},
                              16,
                              "mismatch in the size of transfer",
                              "sends 16 uint8 to"});
}

/* The root's data reaches rank 0 only through ranks that take it as bytes. */
static void bytes_do_not_join_two_other_types(void) {
    setenv("RONDO_ALGO", "chain", 1);
    run((struct disagreement){BROADCAST,
                              {RONDO_INT32, RONDO_FLOAT32, RONDO_FLOAT32, RONDO_UINT8, RONDO_INT8},
                              64,
                              "16 int32 (root 1), but 4 other ranks called broadcast of 16 float32 "
                              "(root 1) or as many bytes",
                              "disagree on the type: rank 0"});
}

static void sum_bytes_with_words(struct rank *rank) {
    int32_t data[4] = {0};
    CHECK_FAILS(rondo_all_reduce(rank->comm, data, data, rank->rank ? 4 : 16,
                                 rank->rank ? RONDO_INT32 : RONDO_INT8, RONDO_SUM, NULL),
                RONDO_ERROR_MISMATCH, "mismatch in the type");
}

static void reductions_need_one_type(void) {
    run_job(&(struct job){.size = 2, .body = sum_bytes_with_words});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE_ON_CLOCK(on_one_host),
        CASE_ON_CLOCK(across_hosts),
        CASE(keyed),
        CASE(with_oneself),
        CASE(sizes_must_be_equal),
        CASE(bytes_do_not_join_two_other_types),
        CASE(reductions_need_one_type),
    };
    return RUN_CASES(cases, argc, argv);
}
