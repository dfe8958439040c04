#include "exec/gpu/program.h"

#include "algo/algo.h"
#include "util/status.h"
#include "util/util.h"

#include <stdlib.h>

/* It runs twice: to count the parts, with a NULL program, and then to write them. */
struct writer {
    struct program *program;
    enum program_variant variant;
    struct gpu_stage *stages;
    struct gpu_move *moves;
    struct gpu_operand *operands;
    int stage_count;
    int move_count;
    int operand_count;
    uint64_t heard; /* the peers whose messages earlier steps take */
};

static void begin_stage(struct writer *writer) {
    if (writer->program) {
        struct gpu_stage *stage = &writer->stages[writer->stage_count];
        stage->moves = (uint32_t)((char *)&writer->moves[writer->move_count] - (char *)stage);
        stage->operands =
            (uint32_t)((char *)&writer->operands[writer->operand_count] - (char *)stage);
    }
    writer->stage_count++;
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

static bool follows_message(const struct writer *writer, const struct gpu_operand *operand) {
    const struct plan *plan = writer->program->plan;
    if (plan->algorithm == ALGO_STAR) {
        return operand->is_source == (operand->peer == 0);
    }
    return (writer->heard >> operand->peer & 1) ||
           (operand->is_source && plan->shape.kind == KIND_SEND);
}

static void note_operand(struct writer *writer, struct gpu_stage *stage,
                         struct gpu_operand *operand) {
    const uint64_t peer = UINT64_C(1) << operand->peer;
    if (operand->place != PLACE_LINK) {
        return;
    }
    writer->program->peers |= peer;
    if (writer->variant == PROGRAM_REPLIES && follows_message(writer, operand)) {
        operand->is_reply = true;
        operand->waits &= operand->is_source;
    }
    if (operand->is_source) {
        stage->starts_piece = true;
        stage->hears_a_peer |= !(writer->heard & peer);
        writer->heard |= peer;
    }
}

/* A step of a barrier has no chunk, but its messages need a move too. */
static void add_step(struct writer *writer, const struct plan *plan, const struct plan_step *step) {
    const struct plan_operand *operands = plan_sources(plan, step);
    const int count = step->source_count + step->destination_count;
    const int chunk_count = max_int(step->chunk_count, 1);
    if (!writer->program) {
        writer->move_count += step->chunk_count;
        writer->operand_count += count * chunk_count;
        return;
    }
    struct gpu_stage *stage = &writer->stages[writer->stage_count - 1];
    const bool copies = is_copy(writer, step, operands);
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        if (step->chunk_count > 0) {
            writer->moves[writer->move_count++] =
                (struct gpu_move){.first_operand = stage->operand_count,
                                  .source_count = (uint8_t)step->source_count,
                                  .destination_count = (uint8_t)step->destination_count,
                                  .chunk = (uint16_t)(step->chunk + chunk),
                                  .is_copy = copies,
                                  .is_partial = is_partial(writer, &operands[count - 1])};
            stage->move_count++;
        }
        for (int i = 0; i < count; i++) {
            struct gpu_operand *operand = &writer->operands[writer->operand_count++];
            *operand =
                (struct gpu_operand){.place = (uint8_t)operands[i].place,
                                     .peer = (uint8_t)operands[i].peer,
                                     .is_source = i < step->source_count,
                                     .is_partial = !copies && is_partial(writer, &operands[i]),
                                     .waits = operands[i].place == PLACE_LINK && chunk == 0,
                                     .chunk = (uint32_t)(operands[i].chunk + chunk)};
            stage->operand_count++;
            note_operand(writer, stage, operand);
        }
    }
}

/* A message that spans links needs them all empty, as they are once a reply has come. */
static void await_other_links(struct writer *writer, const struct plan_shape *shape) {
    for (int peer = 1; shape->rank != 0 && peer < shape->rank_count; peer++) {
        if (peer == shape->rank) {
            continue;
        }
        if (writer->program) {
            writer->operands[writer->operand_count] = (struct gpu_operand){.place = PLACE_LINK,
                                                                           .peer = (uint8_t)peer,
                                                                           .is_source = true,
                                                                           .waits = true,
                                                                           .is_reply = true};
            writer->stages->operand_count++;
            writer->program->peers |= UINT64_C(1) << peer;
        }
        writer->operand_count++;
    }
}

static uint64_t senders_of(const struct plan *plan, const struct plan_step *step) {
    uint64_t senders = 0;
    for (int i = 0; i < step->source_count; i++) {
        const struct plan_operand *source = &plan_sources(plan, step)[i];
        senders |= (uint64_t)(source->place == PLACE_LINK) << source->peer;
    }
    return senders;
}

/*
 * In a direct exchange a round is one stage, unless it takes two messages from a link. That cannot
 * deadlock. A tile has at most two messages on a link, so the ranks that are furthest behind always
 * have room to send. And no step of a round comes between what another of its steps takes and what
 * that one sends.
 */
static void add_plan(struct writer *writer, const struct plan *plan, bool joins_stage) {
    const bool merges_rounds = algo_is_direct(plan->algorithm);
    uint64_t senders = 0; /* of the stage */
    for (int i = 0; i < plan->step_count; i++) {
        const struct plan_step *step = &plan->steps[i];
        const uint64_t own_senders = senders_of(plan, step);
        const bool joins =
            i == 0 ? joins_stage
                   : merges_rounds && step->round == step[-1].round && !(senders & own_senders);
        if (!joins) {
            begin_stage(writer);
            senders = 0;
        }
        if (i == 0 && plan->algorithm == ALGO_STAR && writer->variant == PROGRAM_REPLIES) {
            await_other_links(writer, &plan->shape);
        }
        senders |= own_senders;
        add_step(writer, plan, step);
    }
}

/* They begin in the stage in which a mapped plan ends. */
struct further_plans {
    struct plan plans[GPU_MOST_RANKS_OF_ONE_KERNEL];
    int count;
};

/* A lone rank's barrier has no step, but a task needs a stage. */
static void add_plans(struct writer *writer, const struct plan *plan,
                      const struct further_plans *further) {
    add_plan(writer, plan, false);
    if (writer->stage_count == 0) {
        begin_stage(writer);
    }
    for (int i = 0; i < further->count; i++) {
        add_plan(writer, &further->plans[i], true);
    }
}

static void sum_up(struct program *program, struct gpu_stage *stages) {
    for (int i = 0; i < program->stage_count; i++) {
        program->most_operands = max_int(program->most_operands, stages[i].operand_count);
        program->most_moves = max_int(program->most_moves, stages[i].move_count);
        program->pieces_per_tile += stages[i].starts_piece;
    }
    stages[0].uses_offered = program->plan->mapped && program->plan->shape.kind != KIND_RECV;
    if (program->peers && program->pieces_per_tile == 0) {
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

static rondo_status write_program(const struct plan *plan, const struct further_plans *further,
                                  enum program_variant variant, struct program **made) {
    struct writer sizes = {.variant = variant};
    add_plans(&sizes, plan, further);
    const size_t bytes = (size_t)sizes.stage_count * sizeof(struct gpu_stage) +
                         (size_t)sizes.move_count * sizeof(struct gpu_move) +
                         (size_t)sizes.operand_count * sizeof(struct gpu_operand);
    struct program *program = calloc(1, sizeof *program + bytes);
    if (!program) {
        return fail_no_memory("a plan");
    }
    *made = program;
    *program = (struct program){.plan = plan, .stage_count = sizes.stage_count, .bytes = bytes};
    struct writer writer = {.program = program, .variant = variant};
    writer.stages = (struct gpu_stage *)program->stages;
    writer.moves = (struct gpu_move *)(writer.stages + sizes.stage_count);
    writer.operands = (struct gpu_operand *)(writer.moves + sizes.move_count);
    add_plans(&writer, plan, further);
    sum_up(program, writer.stages);
    if (variant == PROGRAM_ALL_SHARES) {
        program->peers = ((UINT64_C(1) << plan->shape.rank_count) - 1) ^ UINT64_C(1)
                                                                             << plan->shape.rank;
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

rondo_status program_find(struct hash_table *programs, const struct plan *plan,
                          enum program_variant variant, struct program **program) {
    const uint64_t key = (uintptr_t)plan + variant;
    *program = hash_table_find(programs, key, NULL, NULL);
    if (*program) {
        return RONDO_OK;
    }
    struct further_plans further = {0};
    rondo_status status = build_further(plan, variant, &further);
    if (status == RONDO_OK) {
        status = write_program(plan, &further, variant, program);
    }
    for (int i = 0; i < further.count; i++) {
        plan_free(&further.plans[i]);
    }
    if (status == RONDO_OK && !hash_table_add(programs, key, *program)) {
        status = fail_no_memory("a plan");
    }
    if (status != RONDO_OK) {
        free(*program);
    }
    return status;
}

void programs_free(struct hash_table *programs) {
    size_t cursor = 0;
    for (struct program *program; (program = hash_table_next(programs, &cursor));) {
        free(program);
    }
    hash_table_free(programs);
}
