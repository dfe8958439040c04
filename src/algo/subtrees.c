/*
 * Subtrees: float sums among hosts that may hold several subtrees of the contract's expression. At
 * each of the stages (see stages.h) a member sends each owner the largest subtrees that it has, and
 * the owner combines them into those of the group. The results then retrace the stages, to the
 * members that need them. Where that would save nothing, the plan is sliced's.
 */
#include "algo/stages.h"

#include <stdlib.h>

enum {
    SUBTREES_IN_FLIGHT = LINK_DEPTH / PLAN_BATCH_TILES,
    MOST_DEPTH = 32, /* of the contract's expression */
    NOBODY = -1
};

struct subtree {
    struct range ranks;
    int member;         /* that has it */
    struct store store; /* if this rank has it */
};

/* A rank's part in one stage. */
struct meeting {
    int stage;
    struct position own;
    int size;
    int owner_count;
    int first_cell; /* of the group's data */
    int cells_each; /* of its owners */
};

/* One rank's view. A cell is the chunks that have the same owners at every stage. */
struct reduction {
    struct plan_builder *builder;
    struct stages stages;
    int rank;
    int rank_count;
    int cell_count;
    int *cell_starts;           /* the first chunk of each, and the end of the last */
    int *ranks;                 /* see stores.h; NULL if the chunks are parts of the count */
    int spare;                  /* scratch for one message */
    int sum_spares[MOST_DEPTH]; /* likewise, for each sum that awaits its sibling; or NOBODY */
    struct store results;

    /* The subtrees that the members bring to a stage, and those of the group, in rank order. */
    struct subtree *given;
    struct subtree *made;
    int given_count;
    int made_count;
};

static int end_of(struct range range) {
    return range.first + range.count;
}

static enum form form_of_subtree(struct range ranks) {
    return ranks.count == 1 ? FORM_INPUT : FORM_PARTIAL;
}

/* ---- Chunks ---- */

/* In a reduce-scatter. A chunk goes by way of the owners that have its rank, if there are any. */
static int cell_of_rank(const struct reduction *self, int rank) {
    int cell = 0;
    for (int stage = 0; stage < self->stages.count; stage++) {
        const int owner_count = self->stages.at[stage].owner_count;
        const int member = stages_position_of(&self->stages, stage, rank).member;
        cell = cell * owner_count + (member < owner_count ? member : rank % owner_count);
    }
    return cell;
}

/* A counting sort: each cell's start is first its end, from which it is filled backwards. */
static void lay_out_ranks(const struct reduction *self) {
    int *starts = self->cell_starts;
    for (int rank = 0; rank < self->rank_count; rank++) {
        starts[cell_of_rank(self, rank)]++;
    }
    for (int cell = 1; cell <= self->cell_count; cell++) {
        starts[cell] += starts[cell - 1];
    }
    for (int rank = self->rank_count - 1; rank >= 0; rank--) {
        self->ranks[--starts[cell_of_rank(self, rank)]] = rank;
    }
}

static void lay_out_shares(const struct reduction *self) {
    const int owner_count = self->stages.at[1].owner_count;
    const int cells_each = self->cell_count / self->stages.at[0].owner_count / owner_count;
    for (int cell = 0; cell < self->cell_count; cell++) {
        const int chunk_count = self->stages.shares[cell / cells_each % owner_count];
        self->cell_starts[cell + 1] = self->cell_starts[cell] + chunk_count;
    }
}

static struct range owned_by(const struct reduction *self, const struct meeting *meeting,
                             int member) {
    if (member >= meeting->owner_count) {
        return (struct range){0};
    }
    const int *starts = self->cell_starts + meeting->first_cell + member * meeting->cells_each;
    return (struct range){starts[0], starts[meeting->cells_each] - starts[0]};
}

static int most_owned(const struct reduction *self, const struct meeting *meeting) {
    int most = 0;
    for (int owner = 0; owner < meeting->owner_count; owner++) {
        most = max_int(most, owned_by(self, meeting, owner).count);
    }
    return most;
}

static struct range part_owned_by(const struct reduction *self, const struct meeting *meeting,
                                  int member, int part) {
    return part_of(self->builder, owned_by(self, meeting, member), part);
}

static struct meeting meeting_at(const struct reduction *self, int stage, struct range cells) {
    const struct position own = stages_position_of(&self->stages, stage, self->rank);
    const int owner_count = self->stages.at[stage].owner_count;
    return (struct meeting){.stage = stage,
                            .own = own,
                            .size = stages_group_size(&self->stages, stage, own.group),
                            .owner_count = owner_count,
                            .first_cell = cells.first,
                            .cells_each = cells.count / owner_count};
}

static int peer_at(const struct reduction *self, const struct meeting *meeting, int member) {
    return stages_peer_of(&self->stages, meeting->stage, self->rank, member);
}

/* ---- The subtrees of a stage ---- */

static int member_with(const struct reduction *self, const struct meeting *meeting, int rank) {
    const struct position position = stages_position_of(&self->stages, meeting->stage, rank);
    return position.group == meeting->own.group ? position.member : NOBODY;
}

/* Lists the largest subtrees of each member, or of the whole group. Returns their number. */
static int list_subtrees(const struct reduction *self, const struct meeting *meeting,
                         bool joins_members, struct subtree *subtrees) {
    int count = 0;
    for (int first = 0, end = 0; first < self->rank_count; first = end) {
        const int member = member_with(self, meeting, first);
        for (end = first + 1; end < self->rank_count && member != NOBODY; end++) {
            const int next = member_with(self, meeting, end);
            if (next == NOBODY || (next != member && !joins_members)) {
                break;
            }
        }
        while (first < end && member != NOBODY) {
            const struct range ranks = subtree_at(first, end, self->rank_count);
            subtrees[count++] = (struct subtree){.ranks = ranks, .member = member};
            first = end_of(ranks);
        }
    }
    return count;
}

/* What this rank has made at one stage, it gives at the next. */
static void find_subtrees(struct reduction *self, const struct meeting *meeting) {
    self->given_count = list_subtrees(self, meeting, false, self->given);
    for (int i = 0, kept = 0; i < self->given_count; i++) {
        if (self->given[i].member == meeting->own.member) {
            self->given[i].store = self->made[kept++].store;
        }
    }
    self->made_count = list_subtrees(self, meeting, true, self->made);

    const struct range own = owned_by(self, meeting, meeting->own.member);
    const struct subtree *given = self->given;
    for (struct subtree *made = self->made; made < self->made + self->made_count; made++) {
        while (given->ranks.first < made->ranks.first) {
            given++;
        }
        if (made->ranks.count == self->rank_count) {
            made->store = self->results;
        } else if (given->member == meeting->own.member &&
                   given->ranks.count == made->ranks.count) {
            made->store = given->store;
        } else {
            made->store = new_scratch(self->builder, own, form_of_subtree(made->ranks));
        }
    }
}

/* ---- Combining ---- */

/*
 * All members go through the group's subtrees in rank order, and each keeps two of its own sent
 * ahead, which its links have room for. So whatever the member that is furthest behind needs next
 * has been sent, and the others have taken all that it has to wait for before it sends more.
 */

/* One part of a stage. */
struct pass {
    struct reduction *reduction;
    const struct meeting *meeting;
    int part;
    struct range own; /* the chunks that this rank combines; there may be none */
    int next_to_give; /* in `given` */
    int depth;
    struct subtree sums[MOST_DEPTH]; /* that await their right siblings */
};

static void give_next(struct pass *pass) {
    const struct reduction *self = pass->reduction;
    const struct meeting *meeting = pass->meeting;
    while (pass->next_to_give < self->given_count &&
           self->given[pass->next_to_give].member != meeting->own.member) {
        pass->next_to_give++;
    }
    if (pass->next_to_give == self->given_count) {
        return;
    }
    struct store store = self->given[pass->next_to_give++].store;
    for (int i = 1; i < meeting->size; i++) {
        const int member = (meeting->own.member + i) % meeting->size;
        const struct range range = part_owned_by(self, meeting, member, pass->part);
        if (range.count == 0) {
            continue;
        }
        if (meeting->stage == 0) {
            store = pack_input(self->builder, self->ranks, range, self->spare);
        }
        send_range(self->builder, store, range, store.form, peer_at(self, meeting, member));
    }
}

/*
 * How many of the given subtrees, from `first` on, one step can combine: they are equally large,
 * come over different links, and make up a subtree.
 */
static int count_leaves(const struct pass *pass, const struct subtree *first) {
    const struct reduction *self = pass->reduction;
    const int size = first->ranks.count;
    unsigned members = 0;
    int end = first->ranks.first;
    for (const struct subtree *next = first; next < self->given + self->given_count; next++) {
        const unsigned member = pass->meeting->stage == 0 ? 0 : 1U << next->member;
        if (next->ranks.first != end || (members & member) != 0 ||
            next->ranks.count != min_int(size, self->rank_count - end)) {
            break;
        }
        members |= member;
        end += next->ranks.count;
    }
    const int rank_count = subtree_at(first->ranks.first, end, self->rank_count).count;
    return (int)divide_up((size_t)rank_count, (size_t)size);
}

static void from_subtree(const struct pass *pass, const struct subtree *subtree) {
    const struct reduction *self = pass->reduction;
    if (subtree->member == pass->meeting->own.member) {
        from_store(self->builder, subtree->store, pass->own.first);
    } else {
        plan_from_link(self->builder, peer_at(self, pass->meeting, subtree->member),
                       form_of_subtree(subtree->ranks));
    }
}

static struct store spare_for_sum(struct pass *pass) {
    struct plan_builder *builder = pass->reduction->builder;
    int *spare = &pass->reduction->sum_spares[pass->depth];
    if (*spare == NOBODY) {
        *spare = plan_reserve_scratch(builder, builder->plan.message_chunks);
    }
    return (struct store){PLACE_SCRATCH, FORM_PARTIAL, *spare - pass->own.first};
}

/* Adds the step that combines `count` neighbours, which lie within `whole`. */
static struct subtree combine(struct pass *pass, const struct subtree *leaves, int count,
                              const struct subtree *whole) {
    const int first = leaves[0].ranks.first;
    struct subtree sum = {.ranks = {first, end_of(leaves[count - 1].ranks) - first},
                          .member = pass->meeting->own.member};
    sum.store = sum.ranks.count == whole->ranks.count ? whole->store : spare_for_sum(pass);
    plan_add_step(pass->reduction->builder, pass->own.first, pass->own.count, sum.store.form);
    for (int i = 0; i < count; i++) {
        from_subtree(pass, &leaves[i]);
    }
    to_store(pass->reduction->builder, sum.store, pass->own.first);
    return sum;
}

static bool has_left_sibling(const struct pass *pass, struct range right) {
    if (pass->depth == 0) {
        return false;
    }
    const int first = pass->sums[pass->depth - 1].ranks.first;
    return end_of(subtree_at(first, end_of(right), pass->reduction->rank_count)) == end_of(right);
}

static void take_leaves(struct pass *pass, const struct subtree *leaves, int count,
                        const struct subtree *whole) {
    struct subtree sum = leaves[0];
    const bool is_own = sum.member == pass->meeting->own.member;
    if (count > 1 || (!is_own && !has_left_sibling(pass, sum.ranks))) {
        sum = combine(pass, leaves, count, whole);
    }
    while (has_left_sibling(pass, sum.ranks)) {
        const struct subtree siblings[] = {pass->sums[--pass->depth], sum};
        sum = combine(pass, siblings, 2, whole);
    }
    if (sum.ranks.count < whole->ranks.count) {
        pass->sums[pass->depth++] = sum;
    }
}

static void combine_part(struct reduction *self, const struct meeting *meeting, int part) {
    struct pass pass = {.reduction = self,
                        .meeting = meeting,
                        .part = part,
                        .own = part_owned_by(self, meeting, meeting->own.member, part)};
    for (int i = 0; i < SUBTREES_IN_FLIGHT; i++) {
        give_next(&pass);
    }
    const struct subtree *whole = self->made;
    for (const struct subtree *next = self->given; next < self->given + self->given_count;) {
        const int count = count_leaves(&pass, next);
        whole += next->ranks.first >= end_of(whole->ranks);
        if (pass.own.count > 0) {
            take_leaves(&pass, next, count, whole);
        }
        for (int i = 0; i < count; i++, next++) {
            if (next->member == meeting->own.member) {
                give_next(&pass);
            }
        }
    }
}

/* ---- Returning the results ---- */

static bool needs_chunk(const struct reduction *self, const struct meeting *meeting, int member,
                        int chunk) {
    const struct plan_shape *shape = &self->stages.shape;
    return shape->kind == KIND_ALL_REDUCE ||
           member_with(self, meeting, self->ranks ? self->ranks[chunk] : shape->root) == member;
}

/* This rank's side of what `owner` sends to `member`: a message for each run that it needs. */
static void return_runs(const struct reduction *self, const struct meeting *meeting, int owner,
                        int member, int part) {
    const struct range range = part_owned_by(self, meeting, owner, part);
    for (struct range run = {range.first, 0}; run.first < end_of(range);) {
        while (end_of(run) < end_of(range) && needs_chunk(self, meeting, member, end_of(run))) {
            run.count++;
        }
        if (owner == meeting->own.member) {
            send_range(self->builder, self->results, run, FORM_RESULT,
                       peer_at(self, meeting, member));
        } else {
            receive_range(self->builder, peer_at(self, meeting, owner), run, self->results);
        }
        run = (struct range){end_of(run) + 1, 0};
    }
}

/*
 * Only a member that is no owner is sent more than one run. It sends nothing itself, and all go
 * through their peers in ascending order, so no circle of full links can form.
 */
static void return_part(const struct reduction *self, const struct meeting *meeting, int part) {
    const int own = meeting->own.member;
    for (int member = 0; member < meeting->size; member++) {
        if (member != own) {
            return_runs(self, meeting, own, member, part);
        }
    }
    for (int owner = 0; owner < meeting->owner_count; owner++) {
        if (owner != own) {
            return_runs(self, meeting, owner, own, part);
        }
    }
}

/* ---- The plan ---- */

/* This stage and all later ones, there and back. */
static void meet(struct reduction *self, const struct meeting *meeting) {
    const int parts = part_count(self->builder, most_owned(self, meeting));
    find_subtrees(self, meeting);
    for (int part = 0; part < parts; part++) {
        combine_part(self, meeting, part);
    }
    if (meeting->own.member < meeting->owner_count && meeting->stage + 1 < self->stages.count) {
        const struct range cells = {meeting->first_cell + meeting->own.member * meeting->cells_each,
                                    meeting->cells_each};
        const struct meeting next = meeting_at(self, meeting->stage + 1, cells);
        meet(self, &next);
    }
    for (int part = 0; part < parts; part++) {
        return_part(self, meeting, part);
    }
}

static int own_chunk(const struct reduction *self) {
    int chunk = self->cell_starts[cell_of_rank(self, self->rank)];
    while (self->ranks[chunk] != self->rank) {
        chunk++;
    }
    return chunk;
}

static struct store find_results(const struct reduction *self, struct range slice) {
    const struct plan_shape *shape = &self->stages.shape;
    if (shape->kind == KIND_ALL_REDUCE ||
        (shape->kind == KIND_REDUCE && shape->root == self->rank)) {
        return output_store(self->builder, 0);
    }
    if (self->ranks && slice.count == 0) {
        return output_store(self->builder, own_chunk(self));
    }
    return new_scratch(self->builder, slice, FORM_RESULT);
}

static void write_steps(struct reduction *self) {
    struct plan_builder *builder = self->builder;
    if (self->ranks) {
        lay_out_ranks(self);
    } else {
        lay_out_shares(self);
    }
    const struct meeting host = meeting_at(self, 0, (struct range){0, self->cell_count});
    plan_declare_chunks(builder, self->cell_starts[self->cell_count],
                        slice_message_chunks(most_owned(self, &host)));
    plan_declare_partials(builder, true);

    const struct range slice = owned_by(self, &host, host.own.member);
    self->results = find_results(self, slice);
    self->made[0].store = input_store(0);
    if (self->ranks) {
        self->spare = plan_reserve_scratch(builder, builder->plan.message_chunks);
    }
    if (self->ranks && slice.count > 0) {
        self->made[0].store =
            pack_input(builder, self->ranks, slice, plan_reserve_scratch(builder, slice.count));
    }
    meet(self, &host);
    if (self->ranks && slice.count > 0) {
        const int chunk = own_chunk(self);
        copy_range(builder, self->results, (struct range){chunk, 1}, output_store(builder, chunk));
    }
}

/*
 * Where each host is one team, sliced sends as little, unless its butterfly needs virtual nodes.
 * Among few hosts one stage then does better. If each has one rank, that stage is `direct`.
 */
static bool is_left_to_sliced(const struct plan_shape *shape) {
    const struct teams teams = teams_for(shape);
    const bool is_power_of_two = (teams.count & (teams.count - 1)) == 0;
    return teams.block_size == 0 && (shape->any_order || is_power_of_two ||
                                     teams.count > MOST_MEMBERS || teams.largest == 1);
}

static void build(struct plan_builder *builder, const struct plan_shape *shape) {
    if (is_left_to_sliced(shape)) {
        algo_sliced.build[shape->kind](builder, shape);
        return;
    }
    struct reduction self = {.builder = builder,
                             .stages = stages_for(shape),
                             .rank = shape->rank,
                             .rank_count = shape->rank_count,
                             .cell_count = 1};
    for (int stage = 0; stage < self.stages.count; stage++) {
        self.cell_count *= self.stages.at[stage].owner_count;
    }
    for (int depth = 0; depth < MOST_DEPTH; depth++) {
        self.sum_spares[depth] = NOBODY;
    }
    self.cell_starts = plan_new_table(builder, self.cell_count + 1 + shape->rank_count);
    self.given = calloc(2 * (size_t)shape->rank_count, sizeof *self.given);
    builder->out_of_memory |= self.given == NULL;
    if (self.cell_starts && self.given) {
        self.ranks = plan_splits_count(shape->kind) ? NULL : self.cell_starts + self.cell_count + 1;
        self.made = self.given + shape->rank_count;
        write_steps(&self);
    }
    free(self.given);
    free(self.cell_starts);
}

/* ---- The cost ---- */

static int count_slice_chunks(const struct stages *stages) {
    if (!plan_splits_count(stages->shape.kind)) {
        return (stages->shape.rank_count - 1) / stages->at[0].owner_count + 1;
    }
    int chunks = 0;
    for (int owner = 0; owner < stages->at[1].owner_count; owner++) {
        chunks += stages->shares[owner];
    }
    for (int stage = 2; stage < stages->count; stage++) {
        chunks *= stages->at[stage].owner_count;
    }
    return chunks;
}

static struct algo_load load(const struct algo_call *call) {
    const struct plan_shape shape = call_shape(call);
    if (is_left_to_sliced(&shape)) {
        return algo_sliced.load(call);
    }
    const struct stages stages = stages_for(&shape);
    const struct slice_traffic traffic = stages_traffic(&stages);
    const bool is_split = plan_splits_count(call->kind);
    const int slices = stages.hosts.smallest;
    const int others = stages.hosts.largest - 1;
    const double share = (is_split ? 1.0 : call->rank_count) / slices;
    const double slice_bytes = share * call->bytes;
    const int slice_chunks = count_slice_chunks(&stages);
    const int message_chunks = slice_message_chunks(slice_chunks);
    const int parts = (slice_chunks - 1) / message_chunks + 1;

    /* Within the host an owner meets every other rank, and other owners twice. */
    const int local_stages = is_split ? 2 : 1;
    const int slices_moved = local_stages * (others + slices - 1);
    const int packings = is_split ? 0 : 2 * slices;
    const int owners = slices * stages.hosts.count;
    const double busier_way = traffic.sent > traffic.received ? traffic.sent : traffic.received;
    return (struct algo_load){
        .hops = traffic.hops + local_stages * parts + (!is_split && others >= slices),
        .links = others + traffic.links,
        .messages = slices_moved * parts + traffic.messages,
        .step_operands = stages.hosts.largest,
        .message_chunks = message_chunks,
        .message_bytes = share * call->partial_bytes * message_chunks / slice_chunks,
        .moved_bytes = (slices_moved + packings + traffic.sent + traffic.received) * slice_bytes,
        .combined_bytes = (others + 1 + 2 * traffic.received) * slice_bytes,
        .busy_ranks = owners + (call->rank_count - owners) * slices / (2.0 * (others + slices)),
        .network = {.hops = traffic.hops,
                    .links = traffic.links,
                    .messages = traffic.messages,
                    .senders = slices,
                    .host_bytes = busier_way * slices * slice_bytes},
    };
}

const struct algorithm_info algo_subtrees = {
    .build = {[KIND_ALL_REDUCE] = build, [KIND_REDUCE_SCATTER] = build, [KIND_REDUCE] = build},
    .load = load,
    .needs_hosts = true,
};
