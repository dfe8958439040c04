/*
 * Runs plans on symbols, each rank for as long as it can. Links keep their order and have one
 * writer and one reader, so every other schedule gives the same symbols, or the same deadlock.
 */
#include "plan/checker.h"
#include "util/util.h"

#include <stdlib.h>
#include <sys/queue.h>

enum {
    /* Two batches can fill a link, and the third is a short one. */
    TILE_COUNT = 2 * PLAN_BATCH_TILES + 1
};

/* One chunk of a message. An empty message has one too, for what its sender has heard. */
struct piece {
    struct symbol symbol;
    int chunk_count; /* of its message */
    TAILQ_ENTRY(piece) link;
};

/* One direction of a link. */
struct queue {
    int sender;
    int receiver;
    int message_count;
    TAILQ_HEAD(, piece) pieces;
};

struct runner {
    struct location at; /* the step is step_count once the rank has finished */
    int heard;          /* in a barrier, an expression with every rank known to have arrived */
};

struct network {
    struct checker *checker;
    int tile_count;
    struct runner *runners;
    struct hash_table queues; /* of those that have had a message */
};

static uint64_t queue_key(int sender, int receiver) {
    return (uint64_t)sender << 32 | (uint32_t)receiver;
}

static struct queue *find_queue(const struct network *network, int sender, int receiver) {
    return hash_table_find(&network->queues, queue_key(sender, receiver), NULL, NULL);
}

static int message_count(const struct network *network, int sender, int receiver) {
    const struct queue *queue = find_queue(network, sender, receiver);
    return queue ? queue->message_count : 0;
}

static rondo_status send_piece(struct network *network, struct location at, int peer, int offset,
                               struct symbol symbol) {
    struct queue *queue = find_queue(network, at.rank, peer);
    if (!queue) {
        queue = malloc(sizeof *queue);
        if (!queue || !hash_table_add(&network->queues, queue_key(at.rank, peer), queue)) {
            free(queue);
            return fail_no_memory("the plan checker");
        }
        *queue = (struct queue){at.rank, peer, 0, TAILQ_HEAD_INITIALIZER(queue->pieces)};
    }
    struct piece *piece = malloc(sizeof *piece);
    if (!piece) {
        return fail_no_memory("the plan checker");
    }
    piece->symbol = symbol;
    piece->chunk_count = step_at(network->checker, at)->chunk_count;
    TAILQ_INSERT_TAIL(&queue->pieces, piece, link);
    queue->message_count += offset == 0;
    return RONDO_OK;
}

static rondo_status receive_piece(struct network *network, struct location at, int peer, int offset,
                                  struct symbol *symbol) {
    struct queue *queue = find_queue(network, peer, at.rank);
    struct piece *piece = TAILQ_FIRST(&queue->pieces);
    const int chunk_count = step_at(network->checker, at)->chunk_count;
    if (piece->chunk_count != chunk_count) {
        return fail_at(at, "expects %d chunks from rank %d, but the message has %d", chunk_count,
                       peer, piece->chunk_count);
    }
    *symbol = piece->symbol;
    TAILQ_REMOVE(&queue->pieces, piece, link);
    free(piece);
    queue->message_count -= offset == 0;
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
        if (i < step->source_count ? message_count(network, peer, at.rank) == 0
                                   : message_count(network, at.rank, peer) == LINK_DEPTH) {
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
    size_t cursor = 0;
    for (const struct queue *queue; (queue = hash_table_next(&network->queues, &cursor));) {
        const struct location at = {.rank = queue->receiver, .step = WHOLE_PLAN};
        if (queue->message_count != 0) {
            return fail_at(at, "never takes a message from rank %d", queue->sender);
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
    struct network network = {
        .checker = checker,
        .tile_count = checker->plans[0].shape.kind == KIND_BARRIER ? 1 : TILE_COUNT,
        .runners = calloc((size_t)checker->rank_count, sizeof(struct runner))};
    rondo_status (*run)(struct network *) = checker->plans[0].mapped ? run_mapped : run_over_links;
    const rondo_status status =
        network.runners ? run(&network) : fail_no_memory("the plan checker");
    size_t cursor = 0;
    for (struct queue *queue; (queue = hash_table_next(&network.queues, &cursor));) {
        FOR_EACH_REMOVABLE(struct piece, piece, &queue->pieces, link) {
            free(piece);
        }
        free(queue);
    }
    hash_table_free(&network.queues);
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
