/*
 * Random groups over one small arena, against a model that runs the calls one after another. All
 * ranks make the same calls at the same places, and keep the model of every rank.
 */
#include "support/keyed.h"

#include <stdlib.h>
#include <string.h>

enum {
    RANKS = 3,
    CELLS = 24, /* of an arena; each is `cell_length` elements */
    MOST_CALLS = 12
};

enum call_kind {
    SUM,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    SHIFT, /* a send to the rank `distance` places on, and the receive that meets another's */
    CALL_KINDS
};

struct call {
    enum call_kind kind;
    int comm;
    int distance;
    bool receives_first;
    size_t length; /* of a block; places and lengths are in cells */
    size_t input;
    size_t output;
};

struct group {
    struct call calls[MOST_CALLS];
    int count;
};

struct arenas {
    uint32_t cells[RANKS][CELLS];
};

struct setting {
    uint64_t seed;
    size_t cell_length;
    int rounds;
};

static size_t below(uint64_t *state, size_t limit) {
    *state = *state * UINT64_C(6364136223846793005) + 1442695040888963407;
    return (size_t)(*state >> 33) % limit;
}

static size_t extent_of(const struct call *call) {
    return call->length * (call->kind == ALL_TO_ALL || call->kind == ALL_TO_ALL_V ? RANKS : 1);
}

static bool meet(size_t a, size_t a_length, size_t b, size_t b_length) {
    return a < b + b_length && b < a + a_length;
}

/* A long group keeps to two queues, or it would nearly always be refused. */
static struct group make_group(uint64_t *state) {
    const bool is_long = below(state, 8) == 0;
    struct group group = {.count = is_long ? MOST_CALLS : 1 + (int)below(state, 4)};
    for (struct call *call = group.calls; call < group.calls + group.count; call++) {
        call->kind = is_long || below(state, 3) == 0 ? SHIFT : below(state, CALL_KINDS);
        call->comm = !is_long && below(state, 4) == 0;
        call->distance = is_long ? 1 : (int)below(state, RANKS);
        call->receives_first = below(state, 2);
        call->length = 1 + below(state, 3);
        const size_t extent = extent_of(call);
        call->input = below(state, CELLS - extent + 1);
        call->output = below(state, CELLS - extent + 1);
        if (below(state, 4) == 0 ||
            (call->kind == SUM && meet(call->input, extent, call->output, extent))) {
            call->output = call->input;
        }
    }
    return group;
}

/* ---- The model ---- */

static uint32_t result_of(const struct call *call, const struct arenas *from, int rank, size_t at) {
    if (call->kind == SHIFT) {
        return from->cells[(rank + RANKS - call->distance) % RANKS][call->input + at];
    }
    if (call->kind == SUM) {
        return from->cells[0][call->input + at] + from->cells[1][call->input + at] +
               from->cells[2][call->input + at];
    }
    const size_t own_block = call->input + (size_t)rank * call->length;
    return from->cells[at / call->length][own_block + at % call->length];
}

/*
 * A send sees the results of the collectives before it, but not what the group's receives bring.
 * Whether it sees those of transfers with oneself is left open here.
 */
static struct arenas model(const struct group *group, struct arenas now, bool sees_own_copies) {
    struct arenas for_sends = now;
    for (const struct call *call = group->calls; call < group->calls + group->count; call++) {
        const struct arenas from = call->kind == SHIFT ? for_sends : now;
        const bool moves =
            call->kind != SHIFT || call->distance != 0 || call->input != call->output;
        for (size_t i = 0; moves && i < RANKS * extent_of(call); i++) {
            const int rank = (int)(i % RANKS);
            const size_t at = i / RANKS;
            now.cells[rank][call->output + at] = result_of(call, &from, rank, at);
            if (call->kind != SHIFT || (sees_own_copies && call->distance == 0)) {
                for_sends.cells[rank][call->output + at] = now.cells[rank][call->output + at];
            }
        }
    }
    return now;
}

static bool overwrites_its_own_sends(const struct call *call) {
    return call->kind == ALL_TO_ALL_V &&
           meet(call->input, extent_of(call), call->output, extent_of(call));
}

static bool must_be_accepted(const struct call *a, const struct call *b) {
    const bool outputs_meet = meet(a->output, extent_of(a), b->output, extent_of(b));
    if (a->kind == SHIFT && b->kind == SHIFT) {
        return !outputs_meet || (a->comm == b->comm && a->distance == b->distance);
    }
    if (a->kind <= ALL_TO_ALL && b->kind <= ALL_TO_ALL && a->comm == b->comm) {
        return true;
    }
    if (a->kind == b->kind && (overwrites_its_own_sends(a) || overwrites_its_own_sends(b)) &&
        meet(a->input, extent_of(a), b->input, extent_of(b))) {
        return false;
    }
    return !outputs_meet && !meet(a->output, extent_of(a), b->input, extent_of(b)) &&
           !meet(a->input, extent_of(a), b->output, extent_of(b));
}

static bool may_be_refused(const struct group *group) {
    for (int a = 0; a < group->count; a++) {
        for (int b = 0; b < a; b++) {
            if (!must_be_accepted(&group->calls[a], &group->calls[b])) {
                return true;
            }
        }
    }
    return false;
}

/* ---- The real thing ---- */

static void queue(const struct call *call, rondo_comm *comm, int rank, uint32_t *arena,
                  size_t cell_length) {
    const uint32_t *input = arena + call->input * cell_length;
    uint32_t *output = arena + call->output * cell_length;
    const size_t count = call->length * cell_length;
    const size_t counts[RANKS] = {count, count, count};
    const int source = (rank + RANKS - call->distance) % RANKS;
    if (call->kind == SUM) {
        CHECK_OK(rondo_all_reduce(comm, input, output, count, RONDO_UINT32, RONDO_SUM, NULL));
    } else if (call->kind == ALL_TO_ALL) {
        CHECK_OK(rondo_all_to_all(comm, input, output, count, RONDO_UINT32, NULL));
    } else if (call->kind == ALL_TO_ALL_V) {
        CHECK_OK(rondo_all_to_all_v(comm, input, counts, NULL, output, counts, NULL, RONDO_UINT32,
                                    NULL));
    } else {
        if (call->receives_first) {
            CHECK_OK(rondo_recv(comm, output, count, RONDO_UINT32, source, NULL));
        }
        CHECK_OK(
            rondo_send(comm, input, count, RONDO_UINT32, (rank + call->distance) % RANKS, NULL));
        if (!call->receives_first) {
            CHECK_OK(rondo_recv(comm, output, count, RONDO_UINT32, source, NULL));
        }
    }
}

/*
 * Whether a rank refuses can depend on its number, and the others would then wait for it. So one
 * thread drives all ranks, in one group.
 */
static rondo_status run_group(const struct group *group, rondo_comm *comms[2][RANKS],
                              uint32_t *memory, size_t cell_length, bool as_request) {
    rondo_group_start();
    for (int rank = 0; rank < RANKS; rank++) {
        for (const struct call *call = group->calls; call < group->calls + group->count; call++) {
            queue(call, comms[call->comm][rank], rank, memory + (size_t)rank * CELLS * cell_length,
                  cell_length);
        }
    }
    if (!as_request) {
        return rondo_group_end();
    }
    rondo_request *request;
    const rondo_status status = rondo_group_end_async(&request);
    return status == RONDO_OK ? finish(request) : status;
}

/* Element i of a cell is 2i + 1 times the model's value, which sums and moves keep true. */
static uint32_t element_of(const struct arenas *arenas, size_t cell, size_t i) {
    return arenas->cells[cell / CELLS][cell % CELLS] * (uint32_t)(2 * i + 1);
}

static bool holds(const uint32_t *memory, size_t length, struct arenas expected) {
    for (size_t cell = 0; cell < (size_t)RANKS * CELLS; cell++) {
        for (size_t i = 0; i < length; i++) {
            if (memory[cell * length + i] != element_of(&expected, cell, i)) {
                return false;
            }
        }
    }
    return true;
}

/* Returns whether the group was accepted. */
static bool run_round(const struct setting *setting, int round, uint64_t *state,
                      rondo_comm *comms[2][RANKS], uint32_t *memory) {
    const size_t length = setting->cell_length;
    const struct group group = make_group(state);
    struct arenas before;
    for (size_t cell = 0; cell < (size_t)RANKS * CELLS; cell++) {
        before.cells[cell / CELLS][cell % CELLS] = (uint32_t)below(state, 1 << 30);
        for (size_t i = 0; i < length; i++) {
            memory[cell * length + i] = element_of(&before, cell, i);
        }
    }
    const rondo_status status = run_group(&group, comms, memory, length, round % 2);
    if (status == RONDO_OK) {
        CHECK_THAT(holds(memory, length, model(&group, before, false)) ||
                       holds(memory, length, model(&group, before, true)),
                   "round %d went wrong", round);
    } else {
        CHECK_FAILS(status, RONDO_ERROR_ARGUMENT, "overlaps");
        CHECK_THAT(may_be_refused(&group), "round %d: %s", round, rondo_last_error());
        CHECK(holds(memory, length, before));
    }
    return status == RONDO_OK;
}

static void run(struct setting setting) {
    static const int devices[RANKS] = {RONDO_DEVICE_HOST, RONDO_DEVICE_HOST, RONDO_DEVICE_HOST};
    setenv("RONDO_LOG", "error", 1);
    rondo_comm *comms[2][RANKS];
    CHECK_OK(rondo_comm_create_all(comms[0], RANKS, devices));
    CHECK_OK(rondo_comm_create_all(comms[1], RANKS, devices));
    void *memory;
    CHECK_OK(
        rondo_mem_alloc(&memory, sizeof(struct arenas) * setting.cell_length, RONDO_DEVICE_HOST));
    uint64_t state = setting.seed;
    int accepted = 0;
    for (int round = 0; round < setting.rounds; round++) {
        accepted += run_round(&setting, round, &state, comms, memory);
    }
    CHECK(accepted > setting.rounds / 3 && accepted < setting.rounds);
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(rondo_comm_destroy(comms[0][rank]));
        CHECK_OK(rondo_comm_destroy(comms[1][rank]));
    }
    CHECK_OK(rondo_mem_free(memory));
}

static void small_blocks(void) {
    run((struct setting){.seed = 1, .cell_length = 3, .rounds = 3000});
}

static void blocks_of_many_tiles(void) {
    run((struct setting){.seed = 2, .cell_length = 70001, .rounds = 30});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(small_blocks), CASE(blocks_of_many_tiles)};
    return RUN_CASES(cases, argc, argv);
}
