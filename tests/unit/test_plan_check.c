/* The checker must reject each of these broken plans, and say why. */
#include "algo/algorithm.h"
#include "plan/builder.h"
#include "support/harness.h"

enum {
    MOST_RANKS = 64
};

/* The plans under test. Each case has a process of its own. */
static struct plan plans[MOST_RANKS];
static int rank_count;
static enum plan_order order;

/* Starts from an algorithm's plans, which are sound. */
static void start_from(enum algorithm algorithm, enum kind kind, int ranks) {
    rank_count = ranks;
    order = algorithm_table[algorithm]->reorders ? PLAN_ORDER_ANY : PLAN_ORDER_CONTRACT;
    for (int rank = 0; rank < ranks; rank++) {
        const struct plan_shape shape = {.kind = kind, .rank = rank, .rank_count = ranks};
        CHECK_EQUAL(algo_build(algorithm, &shape, &plans[rank]), RONDO_OK);
    }
    CHECK_EQUAL(plan_check(plans, rank_count, order), RONDO_OK);
}

static void write_plans(enum kind kind, int ranks, void (*write)(struct plan_builder *, int rank)) {
    rank_count = ranks;
    order = PLAN_ORDER_CONTRACT;
    for (int rank = 0; rank < ranks; rank++) {
        struct plan_builder builder =
            plan_start(&(struct plan_shape){.kind = kind, .rank = rank, .rank_count = ranks});
        write(&builder, rank);
        CHECK_EQUAL(plan_finish(&builder, &plans[rank]), RONDO_OK);
    }
}

static void expect_fault(const char *text) {
    CHECK_THAT(plan_check(plans, rank_count, order) == RONDO_ERROR_INTERNAL, "accepted: %s", text);
    CHECK_CONTAINS(rondo_last_error(), text);
    for (int rank = 0; rank < rank_count; rank++) {
        plan_free(&plans[rank]);
    }
}

static struct plan_operand *source(int rank, int step, int index) {
    return &plans[rank].operands[plans[rank].steps[step].first_operand + index];
}

static struct plan_operand *destination(int rank, int step, int index) {
    return source(rank, step, plans[rank].steps[step].source_count + index);
}

static void swap_operands(struct plan_operand *a, struct plan_operand *b) {
    const struct plan_operand first = *a;
    *a = *b;
    *b = first;
}

/* The rounds stay in order. */
static void swap_steps(int rank, int a, int b) {
    struct plan_step *steps = plans[rank].steps;
    const struct plan_step old_a = steps[a];
    const struct plan_step old_b = steps[b];
    steps[a] = old_b;
    steps[a].round = old_a.round;
    steps[b] = old_a;
    steps[b].round = old_b.round;
}

static void send_input(struct plan_builder *builder, int chunk, int peer) {
    plan_add_step(builder, chunk, 1, FORM_INPUT);
    plan_from_input(builder, chunk);
    plan_to_link(builder, peer);
}

static void receive_chunk(struct plan_builder *builder, int chunk, int peer) {
    plan_add_step(builder, chunk, 1, FORM_INPUT);
    plan_from_link(builder, peer, FORM_INPUT);
    plan_to_output(builder, chunk);
}

static void receiving_first_deadlocks(void) {
    start_from(ALGO_ONE_SHOT, KIND_ALL_GATHER, 2);
    swap_steps(0, 0, 1);
    swap_steps(1, 0, 1);
    expect_fault(
        "rank 0, step 0: deadlock at tile 0: waits for a message from rank 1, which waits");

    start_from(ALGO_ONE_SHOT, KIND_BROADCAST, 2);
    plans[0].steps[0].destination_count = 1;
    expect_fault("waits for a message from rank 0, which has finished");
}

/* Sound with deeper links: three steps put twelve messages where eight fit. */
static void write_flood(struct plan_builder *builder, int rank) {
    const int chunk_count = LINK_DEPTH / PLAN_BATCH_TILES + 1;
    plan_declare_chunks(builder, chunk_count, 1);
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        send_input(builder, chunk, 1 - rank);
    }
    for (int chunk = 0; chunk < chunk_count; chunk++) {
        plan_add_step(builder, chunk, 1, FORM_RESULT);
        if (rank == 1) {
            plan_from_link(builder, 0, FORM_INPUT);
        }
        plan_from_input(builder, chunk);
        if (rank == 0) {
            plan_from_link(builder, 1, FORM_INPUT);
        }
        plan_to_output(builder, chunk);
    }
}

static void full_links_deadlock(void) {
    write_plans(KIND_ALL_REDUCE, 2, write_flood);
    expect_fault("rank 0, step 2: deadlock at tile 0: waits for room in the link to rank 1");
}

static void write_repeated_message(struct plan_builder *builder, int rank) {
    if (rank == 1) {
        receive_chunk(builder, 0, 0);
        return;
    }
    send_input(builder, 0, 1);
    send_input(builder, 0, 1);
    plan_to_output(builder, 0);
}

static void stray_messages(void) {
    /* This shows only in the second batch. */
    write_plans(KIND_BROADCAST, 2, write_repeated_message);
    expect_fault("rank 1, step 0: source 0 holds tile 0, but the step is at tile 4");

    start_from(ALGO_ONE_SHOT, KIND_BARRIER, 2);
    plans[0].step_count = 1;
    expect_fault("rank 0: never takes a message from rank 1");
}

static void messages_must_match(void) {
    start_from(ALGO_HALVING, KIND_ALL_GATHER, 4);
    plans[0].steps[2].chunk_count = 1;
    expect_fault("rank 2, step 3: expects 2 chunks from rank 0, but the message has 1");

    start_from(ALGO_TREE, KIND_REDUCE, 4);
    source(0, 0, 2)->form = FORM_INPUT;
    expect_fault("rank 0, step 0: source 2 has the form partial, but is read as input");
}

static void forms_must_be_legal(void) {
    start_from(ALGO_TREE, KIND_REDUCE, 4);
    destination(2, 0, 0)->form = source(0, 0, 2)->form = FORM_RESULT;
    expect_fault("rank 0, step 0: source 2 is a result, which would be rounded twice");

    start_from(ALGO_TREE, KIND_REDUCE, 4);
    destination(2, 0, 0)->form = source(0, 0, 2)->form = FORM_INPUT;
    expect_fault("rank 2, step 0: gives combined elements the form input");

    start_from(ALGO_DIRECT, KIND_ALL_REDUCE, 2);
    destination(0, 1, 1)->form = FORM_PARTIAL;
    expect_fault("the destinations differ in form");

    start_from(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 1);
    destination(0, 0, 0)->form = FORM_INPUT;
    expect_fault("the output has the form result, not input");

    start_from(ALGO_ONE_SHOT, KIND_GATHER, 2);
    destination(1, 0, 0)->form = FORM_RESULT;
    expect_fault("reduces, which gather does not");
}

static void each_output_is_written_once(void) {
    start_from(ALGO_ONE_SHOT, KIND_GATHER, 3);
    destination(0, 1, 0)->chunk = 0;
    expect_fault("rank 0, step 1: rank 0's output chunk 0 is written twice");

    start_from(ALGO_ONE_SHOT, KIND_SCATTER, 3);
    plans[0].step_count--;
    expect_fault("rank 0: output chunk 0 is never written");

    start_from(ALGO_ONE_SHOT, KIND_BROADCAST, 1);
    plans[0].step_count = 0;
    expect_fault("rank 0: output chunk 0 is never written");

    start_from(ALGO_MAPPED, KIND_ALL_REDUCE, 3);
    plans[1].steps[0].destination_count = 2;
    expect_fault("rank 2: output chunk 1 is never written");
}

static void data_must_land_in_its_place(void) {
    start_from(ALGO_ONE_SHOT, KIND_GATHER, 3);
    swap_operands(source(0, 1, 0), source(0, 2, 0));
    expect_fault("rank 0's output chunk 2 is x1, not x2");

    start_from(ALGO_ONE_SHOT, KIND_SCATTER, 3);
    source(0, 0, 0)->chunk = 2;
    expect_fault("rank 1's output chunk 0 is made of input chunk 2, not 1");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE_SCATTER, 2);
    source(1, 0, 0)->chunk = 1;
    expect_fault("rank 0, step 1: combines chunk 0 with chunk 1");
}

static void order_must_be_the_contracts(void) {
    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 5);
    swap_operands(source(0, 0, 1), source(0, 0, 2));
    expect_fault("is (((x0 + x2) + (x1 + x3)) + x4), not (((x0 + x1) + (x2 + x3)) + x4)");

    start_from(ALGO_RING, KIND_ALL_REDUCE, 3);
    order = PLAN_ORDER_CONTRACT;
    expect_fault(", not ((x0 + x1) + x2)");

    start_from(ALGO_CHAIN, KIND_REDUCE, MOST_RANKS);
    order = PLAN_ORDER_CONTRACT;
    expect_fault("..., not ((((((x0 + x1) + (x2 + x3)) + ");
}

static void write_doubled_input(struct plan_builder *builder, int rank) {
    (void)rank;
    plan_add_step(builder, 0, 1, FORM_RESULT);
    plan_from_input(builder, 0);
    plan_from_input(builder, 0);
    plan_to_output(builder, 0);
}

static void any_order_still_needs_each_rank_once(void) {
    start_from(ALGO_CHAIN, KIND_REDUCE, 3);
    swap_operands(source(2, 0, 1), destination(2, 0, 0));
    plans[2].steps[0].source_count = 1;
    expect_fault("the result for chunk 0 lacks rank 2");

    write_plans(KIND_ALL_REDUCE, 1, write_doubled_input);
    order = PLAN_ORDER_ANY;
    expect_fault("the result for chunk 0 has rank 0 twice");

    start_from(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 2);
    swap_operands(source(0, 1, 0), source(0, 1, 1));
    order = PLAN_ORDER_ANY;
    expect_fault("rank 0's output chunk 0 is (x1 + x0), not (x0 + x1)");
}

/* Out of place this is sound: rank 0 combines first, and only then sends its input. */
static void input_must_be_read_before_it_is_overwritten(void) {
    start_from(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 2);
    swap_steps(0, 0, 1);
    expect_fault("rank 0, step 1: in place, reads input chunk 0 after the output has overwritten");
}

static void buffers_must_be_written_before_they_are_read(void) {
    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    source(1, 2, 0)->chunk = 0;
    expect_fault("rank 1, step 2: reads scratch chunk 0 before it is written");

    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    plans[0].steps[2].round = plans[0].steps[1].round;
    expect_fault("rank 0, step 2: reads scratch chunk 1 in the round that writes it");
}

static void overlap_must_be_exact(void) {
    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 8);
    destination(0, 3, 0)->chunk++;
    expect_fault("rank 0, step 3: the scratch that it writes partly overlaps source 0");

    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 8);
    destination(0, 3, 0)->form = FORM_RESULT;
    expect_fault("partly overlaps source 0");
}

static void lengths_must_fit_the_data(void) {
    start_from(ALGO_DIRECT, KIND_ALL_REDUCE, 2);
    plans[1].steps[2].chunk = 1;
    expect_fault("rank 1, step 2: works on chunk 0 with the length of chunk 1");
}

static void operands_must_exist(void) {
    start_from(ALGO_ONE_SHOT, KIND_ALL_GATHER, 2);
    source(1, 0, 0)->chunk = 1;
    expect_fault("chunks 1 to 1 are outside the input, which has 1");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 2);
    *destination(1, 0, 0) = (struct plan_operand){.place = PLACE_OUTPUT, .form = FORM_RESULT};
    expect_fault("rank 1, step 0: chunks 0 to 0 are outside the output, which has 0");

    start_from(ALGO_TREE, KIND_REDUCE, 8);
    plans[0].scratch_chunks = 0;
    expect_fault("outside the scratch");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 2);
    destination(1, 0, 0)->place = PLACE_INPUT;
    expect_fault("writes the input");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 2);
    plans[1].steps[0].destination_count = 0;
    expect_fault("lacks a source or a destination");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 2);
    plans[1].steps[0].destination_count = 2;
    expect_fault("its operands are outside the plan");
}

static void links_must_be_distinct_peers(void) {
    const char *const faults[] = {"uses a link to itself", "names the link with rank 1 twice", NULL,
                                  "there is no rank 3"};
    for (int peer = 0; peer < (int)LENGTH(faults); peer++) {
        if (faults[peer] != NULL) {
            start_from(ALGO_ONE_SHOT, KIND_ALL_REDUCE, 3);
            destination(0, 0, 1)->peer = peer;
            expect_fault(faults[peer]);
        }
    }
}

static void shared_fields_must_agree(void) {
    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    plans[3].mapped = true;
    expect_fault("rank 3: mapped is 1, but on rank 0 it is 0");

    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    plans[3].has_partials = false;
    expect_fault("rank 3: has_partials is 0, but on rank 0 it is 1");

    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    plans[3].chunk_count = 5;
    expect_fault("rank 3: chunk_count is 5, but on rank 0 it is 4");

    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    plans[3].message_chunks = 3;
    expect_fault("rank 3: message_chunks is 3, but on rank 0 it is 2");

    start_from(ALGO_ONE_SHOT, KIND_REDUCE, 2);
    plans[1].shape.root = 1;
    expect_fault("rank 1: root is 1, but on rank 0 it is 0");
}

static void shared_fields_must_hold(void) {
    start_from(ALGO_HALVING, KIND_ALL_REDUCE, 4);
    for (int rank = 0; rank < rank_count; rank++) {
        plans[rank].message_chunks = 1;
    }
    expect_fault("a message has 2 chunks, but message_chunks is 1");

    start_from(ALGO_TREE, KIND_ALL_REDUCE, 4);
    for (int rank = 0; rank < rank_count; rank++) {
        plans[rank].has_partials = false;
    }
    expect_fault("has_partials is false, but some rank has a partial");

    start_from(ALGO_ONE_SHOT, KIND_ALL_GATHER, 1);
    plans[0].chunk_count = 2;
    expect_fault("chunk_count is 2, but all_gather has a chunk for each rank");

    start_from(ALGO_MAPPED, KIND_ALL_REDUCE, 1);
    plans[0].mapped = false;
    expect_fault("a plan over links cannot use the place \"peer input\"");
}

static void a_barrier_must_hear_from_everyone(void) {
    start_from(ALGO_HALVING, KIND_BARRIER, 4);
    for (int rank = 0; rank < rank_count; rank++) {
        plans[rank].step_count = 2;
        plans[rank].steps[1].destination_count = 0;
    }
    expect_fault("rank 0: may leave the barrier before rank 2 arrives");
}

/* Out of place this is sound: each rank sums everything for itself. */
static void write_race(struct plan_builder *builder, int rank) {
    plan_declare_mapped(builder);
    plan_add_step(builder, 0, 1, FORM_RESULT);
    plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, 0, 0);
    plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, 1, 0);
    plan_to(builder, PLACE_PEER_OUTPUT, rank, 0);
}

static void mapped_steps_must_not_race(void) {
    write_plans(KIND_ALL_REDUCE, 2, write_race);
    expect_fault("rank 0, step 0: in place, reads rank 1's input chunk 0 while rank 1 writes it");
}

static void write_two_mapped_steps(struct plan_builder *builder, int rank) {
    plan_declare_mapped(builder);
    plan_declare_chunks(builder, 2, 1);
    for (int chunk = 0; chunk < 2; chunk++) {
        plan_add_step(builder, chunk, 1, FORM_INPUT);
        plan_from(builder, PLACE_PEER_INPUT, FORM_INPUT, rank, chunk);
        plan_to(builder, PLACE_PEER_OUTPUT, rank, chunk);
    }
}

static void mapped_steps_must_keep_their_shape(void) {
    start_from(ALGO_MAPPED, KIND_ALL_REDUCE, 3);
    swap_operands(destination(1, 0, 0), destination(1, 0, 1));
    expect_fault("rank 1, step 0: the destinations are not one chunk of consecutive ranks");

    start_from(ALGO_MAPPED, KIND_ALL_REDUCE, 3);
    plans[0].steps[0].chunk_count = 2;
    expect_fault("cannot have 2 chunks");

    write_plans(KIND_BROADCAST, 1, write_two_mapped_steps);
    expect_fault("rank 0, step 1: too many steps for a mapped broadcast");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(receiving_first_deadlocks),
        CASE(full_links_deadlock),
        CASE(stray_messages),
        CASE(messages_must_match),
        CASE(forms_must_be_legal),
        CASE(each_output_is_written_once),
        CASE(data_must_land_in_its_place),
        CASE(order_must_be_the_contracts),
        CASE(any_order_still_needs_each_rank_once),
        CASE(input_must_be_read_before_it_is_overwritten),
        CASE(buffers_must_be_written_before_they_are_read),
        CASE(overlap_must_be_exact),
        CASE(lengths_must_fit_the_data),
        CASE(operands_must_exist),
        CASE(links_must_be_distinct_peers),
        CASE(shared_fields_must_agree),
        CASE(shared_fields_must_hold),
        CASE(a_barrier_must_hear_from_everyone),
        CASE(mapped_steps_must_not_race),
        CASE(mapped_steps_must_keep_their_shape),
    };
    return RUN_CASES(cases, argc, argv);
}
