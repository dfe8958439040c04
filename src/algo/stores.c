#include "algo/stores.h"

#include "util/util.h"

int part_count(const struct plan_builder *builder, int chunk_count) {
    return (int)divide_up((size_t)chunk_count, (size_t)builder->plan.message_chunks);
}

struct range part_of(const struct plan_builder *builder, struct range range, int part) {
    const int longest = builder->plan.message_chunks;
    const int skipped = min_int(part * longest, range.count);
    return (struct range){range.first + skipped, min_int(longest, range.count - skipped)};
}

struct store input_store(int chunk) {
    return (struct store){PLACE_INPUT, FORM_INPUT, -chunk};
}

struct store output_store(const struct plan_builder *builder, int chunk) {
    return (struct store){PLACE_OUTPUT, plan_output_form(builder->plan.shape.kind), -chunk};
}

struct store new_scratch(struct plan_builder *builder, struct range range, enum form form) {
    const int start = plan_reserve_scratch(builder, range.count);
    return (struct store){PLACE_SCRATCH, form, start - range.first};
}

static int rank_of_chunk(const int *ranks, int chunk) {
    return ranks ? ranks[chunk] : chunk;
}

/* The chunks from `first` on, and before `end`, whose ranks are consecutive. */
static struct range run_at(const int *ranks, int first, int end) {
    int count = 1;
    while (first + count < end &&
           rank_of_chunk(ranks, first + count) == rank_of_chunk(ranks, first) + count) {
        count++;
    }
    return (struct range){first, count};
}

static bool is_one_run(const int *ranks, struct range range) {
    return run_at(ranks, range.first, range.first + range.count).count == range.count;
}

/* The chunk that would be at the buffer's start if the run that begins at `chunk` went back. */
static int origin_of(const int *ranks, int chunk) {
    return chunk - rank_of_chunk(ranks, chunk);
}

struct store output_or_scratch(struct plan_builder *builder, const int *ranks, struct range range) {
    return is_one_run(ranks, range) ? output_store(builder, origin_of(ranks, range.first))
                                    : new_scratch(builder, range, FORM_INPUT);
}

void from_store(struct plan_builder *builder, struct store store, int chunk) {
    plan_from(builder, store.place, store.form, 0, chunk + store.offset);
}

void to_store(struct plan_builder *builder, struct store store, int chunk) {
    plan_to(builder, store.place, 0, chunk + store.offset);
}

void copy_range(struct plan_builder *builder, struct store from, struct range range,
                struct store to) {
    if (range.count > 0) {
        plan_add_step(builder, range.first, range.count, to.form);
        from_store(builder, from, range.first);
        to_store(builder, to, range.first);
    }
}

/* Whether the latest step writes just these chunks, or copies them, and not yet to `peer`. */
static bool can_join_latest_step(const struct plan_builder *builder, struct store store,
                                 struct range range, enum form form, int peer) {
    const struct plan *plan = &builder->plan;
    if (builder->out_of_memory || plan->step_count == 0 || builder->destination_form != form) {
        return false;
    }
    const struct plan_step *step = &plan->steps[plan->step_count - 1];
    if (step->chunk != range.first || step->chunk_count != range.count) {
        return false;
    }
    bool yields_them = false;
    const int skipped = step->source_count == 1 ? 0 : step->source_count;
    for (int i = skipped; i < step->source_count + step->destination_count; i++) {
        const struct plan_operand *operand = &plan_sources(plan, step)[i];
        if (i >= step->source_count && operand->place == PLACE_LINK && operand->peer == peer) {
            return false;
        }
        yields_them |=
            operand->place == store.place && operand->chunk == range.first + store.offset;
    }
    return yields_them;
}

void send_range(struct plan_builder *builder, struct store from, struct range range, enum form form,
                int peer) {
    if (range.count == 0) {
        return;
    }
    if (!can_join_latest_step(builder, from, range, form, peer)) {
        plan_add_step(builder, range.first, range.count, form);
        from_store(builder, from, range.first);
    }
    plan_to_link(builder, peer);
}

void receive_range(struct plan_builder *builder, int peer, struct range range, struct store to) {
    if (range.count > 0) {
        plan_add_step(builder, range.first, range.count, to.form);
        plan_from_link(builder, peer, to.form);
        to_store(builder, to, range.first);
    }
}

void receive_chunks(struct plan_builder *builder, int peer, int first, int count) {
    receive_range(builder, peer, (struct range){first, count}, output_store(builder, 0));
}

struct store pack_input(struct plan_builder *builder, const int *ranks, struct range range,
                        int spare) {
    if (is_one_run(ranks, range)) {
        return input_store(origin_of(ranks, range.first));
    }
    const struct store packed = {PLACE_SCRATCH, FORM_INPUT, spare - range.first};
    const int end = range.first + range.count;
    for (int chunk = range.first; chunk < end;) {
        const struct range run = run_at(ranks, chunk, end);
        copy_range(builder, input_store(origin_of(ranks, chunk)), run, packed);
        chunk += run.count;
    }
    return packed;
}

void unpack_output(struct plan_builder *builder, struct store from, const int *ranks,
                   struct range range) {
    const int end = range.first + range.count;
    for (int chunk = range.first; chunk < end && from.place != PLACE_OUTPUT;) {
        const struct range run = run_at(ranks, chunk, end);
        copy_range(builder, from, run, output_store(builder, origin_of(ranks, chunk)));
        chunk += run.count;
    }
}

void receive_output(struct plan_builder *builder, int peer, const int *ranks, struct range range,
                    int spare) {
    struct store store = {PLACE_SCRATCH, FORM_INPUT, spare - range.first};
    if (is_one_run(ranks, range)) {
        store = output_store(builder, origin_of(ranks, range.first));
    }
    receive_range(builder, peer, range, store);
    unpack_output(builder, store, ranks, range);
}
