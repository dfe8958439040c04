/*
 * Streamed: an all-reduce between two teams, in waves. Each wave is a `sliced` all-reduce, but the
 * next is sent before the last is awaited, so the network stays busy while the teams combine. A
 * link has room for just those two. Among more teams the plan is sliced's.
 */
#include "algo/teams.h"

enum {
    WAVE_COUNT = 16 /* the network still runs dry once in each batch, after this many */
};

/* One rank's view. A wave has a chunk for each slice. */
struct pipeline {
    struct plan_builder *builder;
    struct teams teams;
    int slice_count;
    int team;
    int team_size;
    int index;
    int partner; /* the other team's owner for this rank's slice; -1 if this rank is no owner */
};

static struct range chunk_of(const struct pipeline *self, int wave, int slice) {
    return (struct range){wave * self->slice_count + slice, 1};
}

static enum form form_of_team(const struct pipeline *self, int team) {
    return team_size(&self->teams, team) == 1 ? FORM_INPUT : FORM_PARTIAL;
}

/* Where an owner has its team's chunk while the other team's is on its way. */
static struct store sums_of(const struct pipeline *self, int wave) {
    if (self->team_size == 1) {
        return input_store(0);
    }
    return (struct store){PLACE_SCRATCH, FORM_PARTIAL,
                          wave % 2 - chunk_of(self, wave, self->index).first};
}

static void begin_wave(const struct pipeline *self, int wave) {
    struct plan_builder *builder = self->builder;
    for (int slice = 0; slice < self->slice_count; slice++) {
        if (slice != self->index) {
            send_range(builder, input_store(0), chunk_of(self, wave, slice), FORM_INPUT,
                       team_rank_at_index(&self->teams, self->team, slice));
        }
    }
    if (self->partner < 0) {
        return;
    }
    const struct range own = chunk_of(self, wave, self->index);
    const struct store sums = sums_of(self, wave);
    if (self->team_size > 1) {
        team_combine(builder, &self->teams, input_store(0), own, sums);
    }
    send_range(builder, sums, own, sums.form, self->partner);
}

static void finish_own_chunk(const struct pipeline *self, int wave) {
    struct plan_builder *builder = self->builder;
    const struct range own = chunk_of(self, wave, self->index);
    plan_add_step(builder, own.first, 1, FORM_RESULT);
    for (int team = 0; team < 2; team++) {
        if (team == self->team) {
            from_store(builder, sums_of(self, wave), own.first);
        } else {
            plan_from_link(builder, self->partner, form_of_team(self, team));
        }
    }
    plan_to_output(builder, own.first);
    team_send(builder, &self->teams, output_store(builder, 0), own);
}

static void end_wave(const struct pipeline *self, int wave) {
    if (self->partner >= 0) {
        finish_own_chunk(self, wave);
    }
    for (int slice = 0; slice < self->slice_count; slice++) {
        if (slice != self->index) {
            receive_range(self->builder, team_rank_at_index(&self->teams, self->team, slice),
                          chunk_of(self, wave, slice), output_store(self->builder, 0));
        }
    }
}

static void all_reduce(struct plan_builder *builder, const struct plan_shape *shape) {
    struct pipeline self = {.builder = builder, .teams = teams_for(shape), .partner = -1};
    if (self.teams.count != 2) {
        algo_sliced.build[KIND_ALL_REDUCE](builder, shape);
        return;
    }
    self.slice_count = self.teams.smallest;
    self.team = team_of(&self.teams, shape->rank);
    self.team_size = team_size(&self.teams, self.team);
    self.index = team_index_of(&self.teams, shape->rank);
    if (self.index < self.slice_count) {
        self.partner = team_rank_at_index(&self.teams, 1 - self.team, self.index);
    }
    plan_declare_chunks(builder, WAVE_COUNT * self.slice_count, 1);
    plan_declare_partials(builder, shape->rank_count > 2);

    begin_wave(&self, 0);
    for (int wave = 0; wave < WAVE_COUNT; wave++) {
        if (wave + 1 < WAVE_COUNT) {
            begin_wave(&self, wave + 1);
        }
        end_wave(&self, wave);
    }
}

static struct algo_load load(const struct algo_call *call) {
    const struct plan_shape shape = call_shape(call);
    struct algo_load whole = algo_sliced.load(call);
    if (teams_for(&shape).count == 2) {
        whole.hops += (WAVE_COUNT - 1) * (whole.hops - whole.network.hops);
        whole.messages *= WAVE_COUNT;
        whole.message_bytes /= WAVE_COUNT;
        whole.network.messages *= WAVE_COUNT;
    }
    return whole;
}

const struct algorithm_info algo_streamed = {
    .build = {[KIND_ALL_REDUCE] = all_reduce},
    .load = load,
    .needs_hosts = true,
};
