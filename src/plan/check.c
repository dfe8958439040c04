/*
 * Runs plans on symbols, each rank for as long as it can. Links keep their order and have one
 * writer and one reader, so every other schedule gives the same symbols, or the same deadlock.
 */
#include "plan/checker.h"
#include "util/util.h"

#include <stdlib.h>

enum {
    /* Two batches can fill a link, and the third is a short one. */
    TILE_COUNT = 2 * PLAN_BATCH_TILES + 1,
    NO_PIECE = 0,
    FIRST_PIECE_CAPACITY = 64
};

/* One chunk of a message. An empty message has one too, for what its sender has heard. */
struct piece {
    struct symbol symbol;
    int chunk_count; /* of its message */
    int next;        /* in its link, or among the free pieces */
};

struct queue {
    int sender; /* plus 1, so that 0 is an unused queue */
    int first;
    int last;
    int message_count;
};

struct runner {
    struct location at; /* the step is step_count once the rank has finished */
    int heard;          /* in a barrier, an expression with every rank known to have arrived */
};

struct network {
    struct checker *checker;
    int tile_count;
    struct runner *runners;
    struct queue *queues; /* a hash table for each receiver, by sender */
    size_t *table_starts; /* of each receiver's, and the end; their lengths are powers of two */
    struct piece *pieces;
    int piece_count;
    int piece_capacity;
    int first_free;
};

static struct queue *queue_of(const struct network *network, int sender, int receiver) {
    const size_t start = network->table_starts[receiver];
    const size_t mask = network->table_starts[receiver + 1] - start - 1;
    for (size_t i = (size_t)sender;; i++) {
        struct queue *queue = &network->queues[start + (i & mask)];
        if (queue->sender == 0 || queue->sender == sender + 1) {
            queue->sender = sender + 1;
            return queue;
        }
    }
}

/* A table has room for every link that names its receiver, or else for every sender. */
static rondo_status create_queues(struct network *network) {
    const struct checker *checker = network->checker;
    size_t *starts = network->table_starts;
    for (int rank = 0; rank < checker->rank_count; rank++) {
        const struct plan *plan = &checker->plans[rank];
        for (int i = 0; i < plan->operand_count; i++) {
            const int peer = plan->operands[i].peer;
            if (plan->operands[i].place == PLACE_LINK && peer >= 0 && peer < checker->rank_count) {
                starts[rank + 1]++;
                starts[peer + 1]++;
            }
        }
    }
    for (int rank = 0; rank < checker->rank_count; rank++) {
        size_t length = 1;
        while (length < starts[rank + 1] && length < (size_t)checker->rank_count) {
            length *= 2;
        }
        starts[rank + 1] = starts[rank] + length;
    }
    network->queues = calloc(starts[checker->rank_count] + 1, sizeof *network->queues);
    return network->queues ? RONDO_OK : fail_no_memory("the plan checker");
}

static rondo_status new_piece(struct network *network, int *piece) {
    if (network->first_free != NO_PIECE) {
        *piece = network->first_free;
        network->first_free = network->pieces[*piece].next;
        return RONDO_OK;
    }
    if (network->piece_count == network->piece_capacity) {
        const size_t capacity = 2 * (size_t)network->piece_capacity;
        struct piece *moved = realloc(network->pieces, capacity * sizeof *moved);
        if (moved == NULL) {
            return fail_no_memory("the plan checker");
        }
        network->pieces = moved;
        network->piece_capacity *= 2;
    }
    *piece = network->piece_count++;
    return RONDO_OK;
}

static rondo_status send_piece(struct network *network, struct location at, int peer, int offset,
                               struct symbol symbol) {
    int piece = NO_PIECE;
    RETURN_IF_FAILED(new_piece(network, &piece));
    const int chunk_count = step_at(network->checker, at)->chunk_count;
    network->pieces[piece] = (struct piece){symbol, chunk_count, NO_PIECE};

    struct queue *queue = queue_of(network, at.rank, peer);
    if (queue->first == NO_PIECE) {
        queue->first = piece;
    } else {
        network->pieces[queue->last].next = piece;
    }
    queue->last = piece;
    queue->message_count += offset == 0;
    return RONDO_OK;
}

static rondo_status receive_piece(struct network *network, struct location at, int peer, int offset,
                                  struct symbol *symbol) {
    struct queue *queue = queue_of(network, peer, at.rank);
    const int index = queue->first;
    struct piece *piece = &network->pieces[index];
    const int chunk_count = step_at(network->checker, at)->chunk_count;
    if (piece->chunk_count != chunk_count) {
        return fail_at(at, "expects %d chunks from rank %d, but the message has %d", chunk_count,
                       peer, piece->chunk_count);
    }
    *symbol = piece->symbol;
    queue->first = piece->next;
    queue->message_count -= offset == 0;
    piece->next = network->first_free;
    network->first_free = index;
    return RONDO_OK;
}

/* The link that the step at `at` has to wait for, or NULL. */
static const struct plan_operand *blocking_link(const struct network *network, struct location at) {
    const struct plan_step *step = step_at(network->checker, at);
    const struct plan_operand *operands = plan_sources(&network->checker->plans[at.rank], step);
    for (int i = 0; i < step->source_count + step->destination_count; i++) {
        if (operands[i].place != PLACE_LINK) {
            continue;
        }
        const int peer = operands[i].peer;
        if (i < step->source_count
                ? queue_of(network, peer, at.rank)->message_count == 0
                : queue_of(network, at.rank, peer)->message_count == LINK_DEPTH) {
            return &operands[i];
        }
    }
    return NULL;
}

static rondo_status run_chunk(struct network *network, struct location at, int offset) {
    struct checker *checker = network->checker;
    const struct plan *plan = &checker->plans[at.rank];
    const struct plan_step *step = step_at(checker, at);

    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(plan, step)[i];
        struct symbol *symbol = &checker->sources[i];
        RETURN_IF_FAILED(source->place == PLACE_LINK
                             ? receive_piece(network, at, source->peer, offset, symbol)
                             : memory_read(checker, at, source, offset, symbol));
    }
    struct symbol outcome;
    RETURN_IF_FAILED(checker_combine(checker, at, offset, &outcome));
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &plan_destinations(plan, step)[i];
        RETURN_IF_FAILED(destination->place == PLACE_LINK
                             ? send_piece(network, at, destination->peer, offset, outcome)
                             : memory_write(checker, at, destination, offset, outcome));
    }
    return RONDO_OK;
}

static rondo_status run_barrier_step(struct network *network, struct runner *runner) {
    struct checker *checker = network->checker;
    const struct location at = runner->at;
    const struct plan *plan = &checker->plans[at.rank];
    const struct plan_step *step = step_at(checker, at);

    for (int i = 0; i < step->source_count; i++) {
        struct symbol symbol;
        RETURN_IF_FAILED(receive_piece(network, at, plan_sources(plan, step)[i].peer, 0, &symbol));
        int terms[] = {runner->heard, symbol.expression};
        RETURN_IF_FAILED(expressions_combine(&checker->expressions, terms, 2));
        runner->heard = terms[0];
    }
    for (int i = 0; i < step->destination_count; i++) {
        const struct symbol symbol = {.expression = runner->heard};
        RETURN_IF_FAILED(send_piece(network, at, plan_destinations(plan, step)[i].peer, 0, symbol));
    }
    return RONDO_OK;
}

static bool has_finished(const struct network *network, struct location at) {
    return at.step == network->checker->plans[at.rank].step_count;
}

/* Moves on to the next tile of the batch, or the next step, or the next batch. */
static rondo_status advance(const struct network *network, struct location *at) {
    const int first_tile = at->tile - at->tile % PLAN_BATCH_TILES;
    const int end_tile = at->tile + 1;
    if (end_tile < first_tile + PLAN_BATCH_TILES && end_tile < network->tile_count) {
        at->tile++;
        return RONDO_OK;
    }
    at->tile = first_tile;
    at->step++;
    if (!has_finished(network, *at)) {
        return RONDO_OK;
    }
    for (int tile = first_tile; tile < end_tile; tile++) {
        RETURN_IF_FAILED(memory_check_complete(network->checker, at->rank, tile));
    }
    if (end_tile < network->tile_count) {
        *at = (struct location){.rank = at->rank, .step = 0, .tile = end_tile};
    }
    return RONDO_OK;
}

static rondo_status run_until_blocked(struct network *network, struct runner *runner, bool *moved) {
    while (!has_finished(network, runner->at) && blocking_link(network, runner->at) == NULL) {
        const int chunk_count = step_at(network->checker, runner->at)->chunk_count;
        if (chunk_count == 0) {
            RETURN_IF_FAILED(run_barrier_step(network, runner));
        }
        for (int offset = 0; offset < chunk_count; offset++) {
            RETURN_IF_FAILED(run_chunk(network, runner->at, offset));
        }
        RETURN_IF_FAILED(advance(network, &runner->at));
        *moved = true;
    }
    return RONDO_OK;
}

static rondo_status report_deadlock(const struct network *network, struct location at) {
    const struct plan_operand *link = blocking_link(network, at);
    const struct plan *plan = &network->checker->plans[at.rank];
    const bool reads = link < plan_destinations(plan, step_at(network->checker, at));
    const char *wanted = reads ? "a message from" : "room in the link to";
    const struct location peer = network->runners[link->peer].at;
    if (has_finished(network, peer)) {
        return fail_at(at, "deadlock at tile %d: waits for %s rank %d, which has finished", at.tile,
                       wanted, peer.rank);
    }
    return fail_at(at, "deadlock at tile %d: waits for %s rank %d, which waits in step %d", at.tile,
                   wanted, peer.rank, peer.step);
}

static rondo_status check_end(struct network *network, int rank) {
    struct checker *checker = network->checker;
    const struct location at = {.rank = rank, .step = WHOLE_PLAN};
    for (size_t i = network->table_starts[rank]; i < network->table_starts[rank + 1]; i++) {
        if (network->queues[i].message_count != 0) {
            return fail_at(at, "never takes a message from rank %d", network->queues[i].sender - 1);
        }
    }
    if (checker->plans[rank].shape.kind == KIND_BARRIER) {
        const int heard = network->runners[rank].heard;
        const int missing = expressions_coverage(&checker->expressions, heard).missing;
        if (missing >= 0) {
            return fail_at(at, "may leave the barrier before rank %d arrives", missing);
        }
    }
    /* A plan of no steps has ended no batch. */
    return memory_check_complete(checker, rank, network->tile_count - 1);
}

static rondo_status run_over_links(struct network *network) {
    RETURN_IF_FAILED(create_queues(network));
    const int rank_count = network->checker->rank_count;
    for (int rank = 0; rank < rank_count; rank++) {
        network->runners[rank] = (struct runner){.at = {.rank = rank}, .heard = rank};
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (int rank = 0; rank < rank_count; rank++) {
            RETURN_IF_FAILED(run_until_blocked(network, &network->runners[rank], &moved));
        }
    }
    for (int rank = 0; rank < rank_count; rank++) {
        if (!has_finished(network, network->runners[rank].at)) {
            return report_deadlock(network, network->runners[rank].at);
        }
    }
    for (int rank = 0; rank < rank_count; rank++) {
        RETURN_IF_FAILED(check_end(network, rank));
    }
    return RONDO_OK;
}

/* All steps of mapped plans run at once, so no order among them may matter. */
static rondo_status run_mapped(struct network *network) {
    const struct checker *checker = network->checker;
    for (struct location at = {0}; at.rank < checker->rank_count; at.rank++) {
        for (at.step = 0; at.step < checker->plans[at.rank].step_count; at.step++) {
            RETURN_IF_FAILED(run_chunk(network, at, 0));
        }
    }
    for (int rank = 0; rank < checker->rank_count; rank++) {
        RETURN_IF_FAILED(memory_check_complete(checker, rank, 0));
    }
    for (struct location at = {0}; at.rank < checker->rank_count; at.rank++) {
        for (at.step = 0; at.step < checker->plans[at.rank].step_count; at.step++) {
            RETURN_IF_FAILED(memory_check_race(checker, at));
        }
    }
    return RONDO_OK;
}

static rondo_status run_plans(struct checker *checker) {
    const size_t rank_count = (size_t)checker->rank_count;
    struct network network = {
        .checker = checker,
        .tile_count = checker->plans[0].shape.kind == KIND_BARRIER ? 1 : TILE_COUNT,
        .runners = calloc(rank_count, sizeof(struct runner)),
        .table_starts = calloc(rank_count + 1, sizeof(size_t)),
        .pieces = calloc(FIRST_PIECE_CAPACITY, sizeof(struct piece)),
        .piece_count = NO_PIECE + 1,
        .piece_capacity = FIRST_PIECE_CAPACITY,
    };
    const bool allocated = network.runners && network.table_starts && network.pieces;
    rondo_status (*run)(struct network *) = checker->plans[0].mapped ? run_mapped : run_over_links;
    const rondo_status status = allocated ? run(&network) : fail_no_memory("the plan checker");
    free(network.pieces);
    free(network.queues);
    free(network.table_starts);
    free(network.runners);
    return status;
}

/* At least rank_count, which the contract's own expression needs. */
static int most_sources(const struct checker *checker) {
    int most = checker->rank_count;
    for (int rank = 0; rank < checker->rank_count; rank++) {
        const struct plan *plan = &checker->plans[rank];
        for (int i = 0; i < plan->step_count; i++) {
            most = max_int(most, plan->steps[i].source_count);
        }
    }
    return most;
}

static rondo_status prepare_and_run(struct checker *checker) {
    const size_t source_count = (size_t)most_sources(checker);
    const int chunk_count = checker->plans[0].chunk_count;
    checker->sources = calloc(source_count, sizeof *checker->sources);
    checker->terms = calloc(source_count, sizeof *checker->terms);
    checker->first_results = calloc((size_t)chunk_count, sizeof *checker->first_results);
    if (checker->sources == NULL || checker->terms == NULL || checker->first_results == NULL) {
        return fail_no_memory("the plan checker");
    }
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        checker->first_results[chunk] = -1;
    }

    RETURN_IF_FAILED(expressions_init(&checker->expressions, checker->rank_count));
    for (int rank = 0; rank < checker->rank_count; rank++) {
        checker->terms[rank] = rank;
    }
    RETURN_IF_FAILED(
        expressions_combine(&checker->expressions, checker->terms, checker->rank_count));
    checker->contract = checker->terms[0];

    RETURN_IF_FAILED(memory_create(checker));
    return run_plans(checker);
}

rondo_status plan_check(const struct plan *plans, int rank_count, enum plan_order order) {
    RETURN_IF_FAILED(check_structure(plans, rank_count));

    struct checker checker = {.plans = plans, .rank_count = rank_count, .order = order};
    const rondo_status status = prepare_and_run(&checker);
    memory_free(&checker);
    expressions_free(&checker.expressions);
    free(checker.first_results);
    free(checker.terms);
    free(checker.sources);
    return status;
}
