#include "exec/gpu/program.h"

#include "algo/algo.h"
#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>

_Static_assert((int)GPU_MOST_STEP_OPERANDS <= GPU_MOST_SOURCES, "kernels can run what is chosen");

/* The ranks that a plan reaches through the proxy. */
struct proxied_peers {
    struct rank_set all;
    struct rank_set receivers;
    int count;
    uint16_t places[MAX_RANKS]; /* among them, by rank */
};

/* It runs twice: to count the parts, with a NULL program, and then to write them. */
struct writer {
    struct program *program;
    enum program_variant variant;
    const struct gpu_peers *peers;
    const struct proxied_peers *proxied;
    struct gpu_stage *stages;
    struct gpu_proxy_link *proxy_links;
    struct gpu_move *moves;
    struct gpu_operand *operands;
    int stage_count;
    int move_count;
    int operand_count;
    int stage_operands;    /* of the latest stage */
    struct rank_set heard; /* the peers whose messages earlier steps take */
};

static void begin_stage(struct writer *writer) {
    if (writer->program) {
        struct gpu_stage *stage = &writer->stages[writer->stage_count];
        stage->moves = (uint32_t)((char *)&writer->moves[writer->move_count] - (char *)stage);
        stage->operands =
            (uint32_t)((char *)&writer->operands[writer->operand_count] - (char *)stage);
        stage->proxy_links = (uint32_t)((char *)writer->proxy_links - (char *)stage);
    }
    writer->stage_count++;
    writer->stage_operands = 0;
}

static bool is_partial(const struct writer *writer, const struct plan_operand *operand) {
    return operand->form == FORM_PARTIAL ||
           (writer->variant == PROGRAM_SCALES_INPUT && operand->form == FORM_INPUT &&
            operand->place != PLACE_INPUT);
}

static bool is_copy(const struct writer *writer, const struct plan_step *step,
                    const struct plan_operand *operands) {
    if (step->source_count == 0 || step->destination_count == 0) {
        return true;
    }
    return step->source_count == 1 && operands[0].form == operands[1].form &&
           is_partial(writer, &operands[0]) == is_partial(writer, &operands[1]);
}

/* Only where there is no proxy, so that a rank is its own local index. */
static bool follows_message(const struct writer *writer, const struct gpu_operand *operand) {
    const struct plan *plan = writer->program->plan;
    if (plan->algorithm == ALGO_STAR) {
        return operand->is_source == (operand->peer == 0);
    }
    return rank_set_has(&writer->heard, operand->peer) ||
           (operand->is_source && plan->shape.kind == KIND_SEND);
}

/* Takes the rank of the operand's peer, and gives it the number that kernels use. */
static struct gpu_operand *add_operand(struct writer *writer, struct gpu_operand operand) {
    const int index = writer->operand_count++;
    writer->stage_operands++;
    if (!writer->program) {
        return NULL;
    }
    if (operand.place == PLACE_LINK) {
        const int rank = operand.peer;
        operand.is_proxied = rank_set_has(&writer->proxied->all, rank);
        operand.peer = operand.is_proxied ? writer->proxied->places[rank]
                                          : (uint16_t)gpu_peers_find(writer->peers, rank);
        writer->program->has_links = true;
        writer->program->local_peers |= operand.is_proxied ? 0 : UINT64_C(1) << operand.peer;
    }
    writer->stages[writer->stage_count - 1].operand_count++;
    writer->operands[index] = operand;
    return &writer->operands[index];
}

static void note_message(struct writer *writer, struct gpu_operand *operand, int rank) {
    struct gpu_stage *stage = &writer->stages[writer->stage_count - 1];
    if (writer->variant == PROGRAM_REPLIES && follows_message(writer, operand)) {
        operand->is_reply = true;
        operand->waits &= operand->is_source;
    }
    if (operand->is_source) {
        stage->starts_piece = true;
        stage->hears_a_peer |= !rank_set_has(&writer->heard, rank);
        rank_set_add(&writer->heard, rank);
    }
}

static int count_parts(const struct writer *writer) {
    return writer->variant < PROGRAM_WITH_PARTS
               ? 0
               : GPU_PART_SIZES - (int)(writer->variant - PROGRAM_WITH_PARTS);
}

/* A send has one step, and one link. */
static void add_parts(struct writer *writer) {
    for (int size = GPU_PART_SIZES - count_parts(writer); size < GPU_PART_SIZES; size++) {
        const size_t offset =
            bundle_offset(size) + (size_t)writer->peers->local_index * part_stride(size);
        add_operand(writer,
                    (struct gpu_operand){.place = PLACE_SCRATCH,
                                         .is_proxied = true,
                                         .chunk = (uint16_t)(offset / GPU_PART_HEADER_BYTES)});
    }
}

static void add_move(struct writer *writer, const struct plan_step *step,
                     const struct plan_operand *operands, int chunk) {
    const int index = writer->move_count++;
    if (!writer->program) {
        return;
    }
    const int count = step->source_count + step->destination_count;
    struct gpu_move *move = &writer->moves[index];
    *move = (struct gpu_move){.first_operand = (uint16_t)writer->stage_operands,
                              .source_count = (uint8_t)step->source_count,
                              .destination_count =
                                  (uint8_t)(step->destination_count + count_parts(writer)),
                              .chunk = (uint16_t)(step->chunk + chunk),
                              .is_copy = is_copy(writer, step, operands),
                              .is_partial = is_partial(writer, &operands[count - 1])};
    for (int i = 0; i < count && !move->is_copy; i++) {
        move->has_partials |= is_partial(writer, &operands[i]);
    }
    writer->stages[writer->stage_count - 1].move_count++;
}

/* A step of a barrier has no chunk, but its messages need operands too. */
static int operands_of(const struct plan_step *step) {
    return (step->source_count + step->destination_count) * max_int(step->chunk_count, 1);
}

static void add_step(struct writer *writer, const struct plan *plan, const struct plan_step *step) {
    const struct plan_operand *operands = plan_sources(plan, step);
    const int count = step->source_count + step->destination_count;
    const bool copies = is_copy(writer, step, operands);
    for (int chunk = 0; chunk < max_int(step->chunk_count, 1); chunk++) {
        const bool overflows = chunk > 0 && writer->stage_operands + count > GPU_STAGE_OPERANDS;
        if (overflows && writer->program) {
            writer->stages[writer->stage_count - 1].continues = true;
        }
        if (overflows) {
            begin_stage(writer);
        }
        if (step->chunk_count > 0) {
            add_move(writer, step, operands, chunk);
        }
        for (int i = 0; i < count; i++) {
            const bool is_link = operands[i].place == PLACE_LINK;
            struct gpu_operand *operand = add_operand(
                writer,
                (struct gpu_operand){.place = (uint8_t)operands[i].place,
                                     .is_source = i < step->source_count,
                                     .is_partial = !copies && is_partial(writer, &operands[i]),
                                     .waits = is_link && (chunk == 0 || overflows),
                                     .holds_partials = is_partial(writer, &operands[i]),
                                     .peer = (uint16_t)operands[i].peer,
                                     .chunk = (uint16_t)(operands[i].chunk + chunk),
                                     .message_chunks = (uint16_t)step->chunk_count});
            if (operand && is_link) {
                note_message(writer, operand, operands[i].peer);
            }
        }
        add_parts(writer);
    }
}

static void await_credits(struct writer *writer, int rank) {
    add_operand(writer, (struct gpu_operand){.place = PLACE_LINK,
                                             .is_source = true,
                                             .waits = true,
                                             .is_reply = true,
                                             .peer = (uint16_t)rank});
}

/* A message that spans links needs them all empty, as they are once a reply has come. */
static void await_other_links(struct writer *writer, const struct plan_shape *shape) {
    for (int peer = 1; shape->rank != 0 && peer < shape->rank_count; peer++) {
        if (peer != shape->rank) {
            await_credits(writer, peer);
        }
    }
}

/* Adds the step's senders to the set. Returns whether any was in it. */
static bool add_senders(struct rank_set *senders, const struct plan *plan,
                        const struct plan_step *step) {
    bool repeats = false;
    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(plan, step)[i];
        if (source->place == PLACE_LINK) {
            repeats |= rank_set_has(senders, source->peer);
            rank_set_add(senders, source->peer);
        }
    }
    return repeats;
}

/* A range of scratch chunks, or the smallest that holds several. */
struct chunk_range {
    int first;
    int end; /* 0 if it is empty */
};

/* What the steps of a stage touch. A call's input and output may be the same memory. */
struct footprint {
    bool uses_links;
    bool reads_buffers;
    bool writes_output;
    struct chunk_range read;
    struct chunk_range written;
};

static struct chunk_range hull_of(struct chunk_range one, struct chunk_range other) {
    if (one.end == 0 || other.end == 0) {
        return one.end == 0 ? other : one;
    }
    return (struct chunk_range){min_int(one.first, other.first), max_int(one.end, other.end)};
}

static bool ranges_meet(struct chunk_range one, struct chunk_range other) {
    return one.first < other.end && other.first < one.end;
}

static struct footprint add_footprint(struct footprint sum, const struct plan *plan,
                                      const struct plan_step *step) {
    for (int i = 0; i < step->source_count + step->destination_count; i++) {
        const struct plan_operand *operand = &plan_sources(plan, step)[i];
        const bool is_source = i < step->source_count;
        struct chunk_range *range = is_source ? &sum.read : &sum.written;
        if (operand->place == PLACE_SCRATCH) {
            *range = hull_of(
                *range, (struct chunk_range){operand->chunk, operand->chunk + step->chunk_count});
        } else if (operand->place == PLACE_LINK) {
            sum.uses_links = true;
        } else {
            sum.reads_buffers |= is_source;
            sum.writes_output |= !is_source;
        }
    }
    return sum;
}

/* Hierarchical plans pack and unpack their messages with a step for each rank, and never wait
 * there. */
static bool are_independent_copies(struct footprint stage, struct footprint step) {
    return !stage.uses_links && !step.uses_links && !(stage.reads_buffers && step.writes_output) &&
           !(stage.writes_output && step.reads_buffers) && !ranges_meet(stage.read, step.written) &&
           !ranges_meet(stage.written, step.read) && !ranges_meet(stage.written, step.written);
}

/*
 * In a direct exchange a round is one stage, unless it takes two messages from a link. That cannot
 * deadlock. A tile has at most two messages on a link, so the ranks that are furthest behind always
 * have room to send. And no step of a round comes between what another of its steps takes and what
 * that one sends.
 */
static void add_plan(struct writer *writer, const struct plan *plan, bool joins_stage) {
    const bool merges_rounds = algo_is_direct(plan->algorithm);
    struct rank_set senders = {0}; /* of the stage */
    struct footprint footprint = {0};
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const bool repeats_a_sender = add_senders(&senders, plan, step);
        const bool fits = writer->stage_operands + operands_of(step) <= GPU_STAGE_OPERANDS;
        const struct footprint own = add_footprint((struct footprint){0}, plan, step);
        bool joins = joins_stage;
        if (i > 0) {
            joins = fits && (merges_rounds ? step->round == step[-1].round && !repeats_a_sender
                                           : are_independent_copies(footprint, own));
        }
        footprint = joins ? add_footprint(footprint, plan, step) : own;
        if (!joins) {
            begin_stage(writer);
            senders = (struct rank_set){0};
            add_senders(&senders, plan, step);
        }
        if (i == 0 && plan->algorithm == ALGO_STAR && writer->variant == PROGRAM_REPLIES) {
            await_other_links(writer, &plan->shape);
        }
        add_step(writer, plan, step);
    }
}

/* Ranks that send nothing through the proxy get one too, so that all have as many pieces. */
static void add_final_stages(struct writer *writer, const struct plan_shape *shape) {
    const bool is_collective = !kind_is_transfer(shape->kind) && shape->rank_count > 1;
    if (is_collective ? !writer->peers->has_proxy : writer->proxied->count == 0) {
        return;
    }
    begin_stage(writer);
    if (writer->program) {
        writer->stages[writer->stage_count - 1].starts_piece = true;
    }
    FOR_EACH_RANK_IN(rank, &writer->proxied->receivers, shape->rank_count) {
        if (writer->stage_operands == GPU_STAGE_OPERANDS) {
            begin_stage(writer);
        }
        await_credits(writer, rank);
    }
}

/* They begin in the stage in which a mapped plan ends. */
struct further_plans {
    struct plan plans[GPU_MOST_RANKS_OF_ONE_KERNEL];
    int count;
};

/* Returns the number of stages for each tile. A lone rank's barrier has no step, but needs one. */
static int add_plans(struct writer *writer, const struct plan *plan,
                     const struct further_plans *further) {
    add_plan(writer, plan, false);
    if (writer->stage_count == 0) {
        begin_stage(writer);
    }
    for (int i = 0; i < further->count; i++) {
        add_plan(writer, &further->plans[i], true);
    }
    const int stage_count = writer->stage_count;
    add_final_stages(writer, &plan->shape);
    return stage_count;
}

static void sum_up(struct program *program, struct gpu_stage *stages) {
    for (int i = 0; i < program->stage_count + program->final_stages; i++) {
        program->most_operands = max_int(program->most_operands, stages[i].operand_count);
        program->most_moves = max_int(program->most_moves, stages[i].move_count);
        program->pieces_per_tile += i < program->stage_count && stages[i].starts_piece;
    }
    stages[0].uses_offered = program->plan->mapped && program->plan->shape.kind != KIND_RECV;
    if (program->has_links && program->pieces_per_tile == 0) {
        stages[program->stage_count - 1].ends_piece = true;
        program->pieces_per_tile = 1;
    }
}

/* The scratch limits the tiles, which all ranks must cut alike. */
static rondo_status find_most_scratch(const struct plan *plan, int *chunks) {
    struct plan_shape shape = plan->shape;
    for (shape.rank = 0; !algo_is_direct(plan->algorithm) && shape.rank < shape.rank_count;
         shape.rank++) {
        struct plan theirs;
        RETURN_IF_FAILED(algo_build(plan->algorithm, &shape, &theirs));
        *chunks = max_int(*chunks, theirs.scratch_chunks);
        plan_free(&theirs);
    }
    return RONDO_OK;
}

static void find_proxied(const struct gpu_peers *peers, const struct plan *plan,
                         struct proxied_peers *proxied) {
    for (const struct plan_step *step = plan->steps; step < plan->steps + plan->step_count;
         step++) {
        for (int i = 0; i < step->source_count + step->destination_count; i++) {
            const struct plan_operand *operand = &plan_sources(plan, step)[i];
            if (operand->place != PLACE_LINK || gpu_peers_find(peers, operand->peer) >= 0) {
                continue;
            }
            if (!rank_set_has(&proxied->all, operand->peer)) {
                rank_set_add(&proxied->all, operand->peer);
                proxied->places[operand->peer] = (uint16_t)proxied->count++;
            }
            if (i >= step->source_count) {
                rank_set_add(&proxied->receivers, operand->peer);
            }
        }
    }
}

static rondo_status write_proxy_links(const struct writer *writer, struct proxy_links *links) {
    const struct plan_shape *shape = &writer->program->plan->shape;
    const enum link_use use =
        kind_is_transfer(shape->kind) ? LINK_FOR_TRANSFERS : LINK_FOR_COLLECTIVES;
    FOR_EACH_RANK_IN(rank, &writer->proxied->all, shape->rank_count) {
        struct proxy_link *link;
        RETURN_IF_FAILED(proxy_links_use(links, rank, use, &link));
        struct gpu_proxy_link *entry = &writer->proxy_links[writer->proxied->places[rank]];
        *entry = link->for_kernels;
        entry->bundles = link->bundle_addresses[shape->kind == KIND_SEND ? OUTGOING : INCOMING];
    }
    return RONDO_OK;
}

static rondo_status write_program(const struct programs *programs, const struct plan *plan,
                                  const struct further_plans *further, enum program_variant variant,
                                  struct program **made) {
    struct proxied_peers proxied = {0};
    find_proxied(programs->peers, plan, &proxied);
    struct writer writer = {.variant = variant, .peers = programs->peers, .proxied = &proxied};
    struct writer sizes = writer;
    const int stage_count = add_plans(&sizes, plan, further);
    const size_t stage_bytes = (size_t)sizes.stage_count * sizeof(struct gpu_stage);
    const size_t bytes = stage_bytes + (size_t)proxied.count * sizeof(struct gpu_proxy_link) +
                         (size_t)sizes.move_count * sizeof(struct gpu_move) +
                         (size_t)sizes.operand_count * sizeof(struct gpu_operand);
    struct program *program = calloc(1, sizeof *program + bytes);
    if (!program) {
        return fail_no_memory("a plan");
    }
    *made = writer.program = program;
    *program = (struct program){.plan = plan,
                                .stage_count = stage_count,
                                .final_stages = sizes.stage_count - stage_count,
                                .proxy_link_count = proxied.count,
                                .proxy_links = (uint32_t)stage_bytes,
                                .bytes = bytes};
    writer.stages = (struct gpu_stage *)program->stages;
    writer.proxy_links = (struct gpu_proxy_link *)(writer.stages + sizes.stage_count);
    writer.moves = (struct gpu_move *)(writer.proxy_links + proxied.count);
    writer.operands = (struct gpu_operand *)(writer.moves + sizes.move_count);
    add_plans(&writer, plan, further);
    RETURN_IF_FAILED(write_proxy_links(&writer, programs->proxy_links));
    sum_up(program, writer.stages);
    if (variant == PROGRAM_ALL_SHARES) {
        const uint64_t all = (UINT64_C(1) << plan->shape.rank_count) - 1;
        program->has_links = true;
        program->local_peers = all ^ UINT64_C(1) << plan->shape.rank;
    }
    if (program->most_operands > GPU_STAGE_OPERANDS) {
        return fail(RONDO_ERROR_INTERNAL, "a step of the %s algorithm is too wide for a GPU",
                    algo_name(plan->algorithm));
    }
    return find_most_scratch(plan, &program->scratch_chunks);
}

/* Among the ranks that take part. A receive answers with its credit, not on the opposite link. */
static rondo_status build_barrier(const struct plan_shape *of, struct plan *barrier) {
    if (!kind_is_transfer(of->kind)) {
        const struct plan_shape all = {
            .kind = KIND_BARRIER, .rank = of->rank, .rank_count = of->rank_count};
        return algo_build(ALGO_ONE_SHOT, &all, barrier);
    }
    const struct plan_shape pair = {.kind = KIND_BARRIER, .rank_count = 2};
    RETURN_IF_FAILED(algo_build(ALGO_ONE_SHOT, &pair, barrier));
    for (int i = 0; i < barrier->operand_count; i++) {
        barrier->operands[i].peer = of->root;
    }
    if (of->kind == KIND_RECV) {
        barrier->steps[0] = barrier->steps[--barrier->step_count];
    }
    return RONDO_OK;
}

static rondo_status build_further(const struct plan *plan, enum program_variant variant,
                                  struct further_plans *further) {
    if (variant != PROGRAM_ALL_SHARES) {
        return plan->mapped ? build_barrier(&plan->shape, &further->plans[further->count++])
                            : RONDO_OK;
    }
    struct plan_shape shape = plan->shape;
    for (shape.rank = 0; shape.rank < shape.rank_count; shape.rank++) {
        if (shape.rank != plan->shape.rank) {
            RETURN_IF_FAILED(algo_build(ALGO_MAPPED, &shape, &further->plans[further->count++]));
        }
    }
    return RONDO_OK;
}

rondo_status program_find(struct programs *programs, const struct plan *plan,
                          enum program_variant variant, struct program **program) {
    const uint64_t key = (uintptr_t)plan + variant;
    *program = hash_table_find(&programs->table, key, NULL, NULL);
    if (*program) {
        return RONDO_OK;
    }
    struct further_plans further = {0};
    rondo_status status = build_further(plan, variant, &further);
    if (status == RONDO_OK) {
        status = write_program(programs, plan, &further, variant, program);
    }
    for (int i = 0; i < further.count; i++) {
        plan_free(&further.plans[i]);
    }
    if (status == RONDO_OK && !hash_table_add(&programs->table, key, *program)) {
        status = fail_no_memory("a plan");
    }
    if (status != RONDO_OK) {
        free(*program);
    }
    return status;
}

void programs_free(struct programs *programs) {
    size_t cursor = 0;
    for (struct program *program; (program = hash_table_next(&programs->table, &cursor));) {
        free(program);
    }
    hash_table_free(&programs->table);
}
