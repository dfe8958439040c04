#include "algo/stages.h"

#include <math.h>

enum {
    /*
     * Wide groups lose little to a member that is no owner, but take a connection for each member.
     * Most of the data moves in stage 1, so that one is the widest.
     */
    WIDE_GROUP_SIZE = (MOST_MEMBERS + 1) / 2,
    GROUP_SIZE = 4,
    MOST_DIVIDED_CELLS = 64, /* past this, more owners save few bytes, and make messages tiny */
    UNEQUAL_SHARES = 48      /* about as many in all, where hosts own unequal parts */
};

/* ---- Groups ---- */

static int first_member(const struct stage *stage, int group) {
    const int short_groups = stage->group_count - stage->member_count % stage->group_count;
    return group * (stage->member_count / stage->group_count) + max_int(0, group - short_groups);
}

static int group_of_member(const struct stage *stage, int member) {
    const int size = stage->member_count / stage->group_count;
    const int short_groups = stage->group_count - stage->member_count % stage->group_count;
    const int past_short_groups = member - short_groups * size;
    return past_short_groups < 0 ? member / size : short_groups + past_short_groups / (size + 1);
}

int stages_group_size(const struct stages *stages, int stage, int group) {
    if (stage == 0) {
        return team_size(&stages->hosts, group);
    }
    return first_member(&stages->at[stage], group + 1) - first_member(&stages->at[stage], group);
}

struct position stages_position_of(const struct stages *stages, int stage, int rank) {
    struct position position = {.group = team_of(&stages->hosts, rank)};
    if (stage == 0) {
        position.member = team_index_of(&stages->hosts, rank);
    }
    for (int i = 1; i <= stage; i++) {
        const int group = group_of_member(&stages->at[i], position.group);
        position = (struct position){group, position.group - first_member(&stages->at[i], group)};
    }
    return position;
}

int stages_peer_of(const struct stages *stages, int stage, int rank, int member) {
    int group = stages_position_of(stages, stage, rank).group;
    for (int i = stage; i > 0; i--) {
        group = first_member(&stages->at[i], group) + member;
        member = stages_position_of(stages, i - 1, rank).member;
    }
    return team_rank_at_index(&stages->hosts, group, member);
}

/* ---- Subtrees ---- */

struct range subtree_at(int first, int end, int rank_count) {
    int span = 1;
    while ((first & span) == 0 && first + span < rank_count &&
           min_int(first + 2 * span, rank_count) <= end) {
        span *= 2;
    }
    return (struct range){first, min_int(span, rank_count - first)};
}

/* The largest subtrees that lie within one member. */
struct holding {
    int subtree_count;
    int weight; /* their bytes, as a multiple of one rank's */
};

static bool is_on_hosts(const struct placement *placement, int rank, struct range hosts) {
    return rank >= 0 && rank < placement->rank_count && placement->hosts[rank] >= hosts.first &&
           placement->hosts[rank] < hosts.first + hosts.count;
}

static struct holding holding_of(const struct plan_shape *shape, struct range hosts) {
    const struct placement *placement = shape->placement;
    struct holding holding = {0};
    for (int i = placement->host_starts[hosts.first];
         i < placement->host_starts[hosts.first + hosts.count]; i++) {
        int first = placement->members[i];
        if (is_on_hosts(placement, first - 1, hosts)) {
            continue;
        }
        int end = first + 1;
        while (is_on_hosts(placement, end, hosts)) {
            end++;
        }
        while (first < end) {
            const int count = subtree_at(first, end, shape->rank_count).count;
            holding.subtree_count++;
            holding.weight += count == 1 ? 1 : max_int(1, shape->partial_width);
            first += count;
        }
    }
    return holding;
}

/* ---- What a member sends ---- */

struct group {
    enum kind kind;
    int size;
    int root; /* the member that has it, or -1 */
    struct holding members[MOST_MEMBERS];
    struct holding total;
};

/* `member` counts through all groups of the stage, and may be one past the last. */
static int first_host(const struct stages *stages, int stage, int member) {
    for (int i = stage - 1; i > 0; i--) {
        member = first_member(&stages->at[i], member);
    }
    return member;
}

static struct group survey_group(const struct stages *stages, int stage, int number) {
    const struct position root = stages_position_of(stages, stage, stages->shape.root);
    struct group group = {.kind = stages->shape.kind,
                          .size = stages_group_size(stages, stage, number),
                          .root = root.group == number ? root.member : -1};
    for (int i = 0; i < group.size; i++) {
        const int member = first_member(&stages->at[stage], number) + i;
        const int first = first_host(stages, stage, member);
        const struct range hosts = {first, first_host(stages, stage, member + 1) - first};
        group.members[i] = holding_of(&stages->shape, hosts);
        group.total.subtree_count += group.members[i].subtree_count;
        group.total.weight += group.members[i].weight;
    }
    return group;
}

/* The bytes of a member that owns `fraction` of the group's data, as a multiple of that data. */
static struct slice_traffic bytes_of_member(const struct group *group, int member,
                                            double fraction) {
    const int weight = group->members[member].weight;
    struct slice_traffic traffic = {.sent = weight * (1 - fraction),
                                    .received = (group->total.weight - weight) * fraction};
    if (group->kind == KIND_ALL_REDUCE) {
        traffic.sent += (group->size - 1) * fraction;
        traffic.received += 1 - fraction;
    } else if (group->kind == KIND_REDUCE && member == group->root) {
        traffic.received += 1 - fraction;
    } else if (group->kind == KIND_REDUCE && group->root >= 0) {
        traffic.sent += fraction;
    }
    return traffic;
}

/* ---- Shares ---- */

static double busier_way(const struct group *group, int member, double fraction) {
    const struct slice_traffic traffic = bytes_of_member(group, member, fraction);
    return traffic.sent > traffic.received ? traffic.sent : traffic.received;
}

/*
 * A host's bytes first fall and then rise with its share, and depend on no other's. So the next
 * share goes to the busiest host that it relieves, or else to the one that it leaves least busy.
 */
static int next_to_own(const struct group *group, const int *shares, int share_count) {
    const double rounding = 1e-9;
    int best = 0;
    double best_score = INFINITY;
    for (int host = 0; host < group->size; host++) {
        const double before = busier_way(group, host, (double)shares[host] / share_count);
        const double after = busier_way(group, host, (shares[host] + 1.0) / share_count);
        const double score = after < before - rounding ? -before : after;
        if (score < best_score - rounding ||
            (score < best_score + rounding && shares[host] < shares[best])) {
            best = host;
            best_score = score;
        }
    }
    return best;
}

static int common_divisor(int a, int b) {
    return b == 0 ? a : common_divisor(b, a % b);
}

/* For hosts that are all one group. */
static void balance_shares(struct stages *stages) {
    const struct group group = survey_group(stages, 1, 0);
    const int share_count = (int)round_up(UNEQUAL_SHARES, (size_t)group.size);
    for (int i = 0; i < share_count; i++) {
        stages->shares[next_to_own(&group, stages->shares, share_count)]++;
    }
    int divisor = share_count;
    for (int host = 0; host < group.size; host++) {
        divisor = common_divisor(divisor, stages->shares[host]);
    }
    for (int host = 0; host < group.size; host++) {
        stages->shares[host] /= divisor;
    }
}

/*
 * Groups must divide the data alike to meet later, so only a lone group is balanced. Among several,
 * a root's host owns half as much as the others, since it also receives all the results.
 */
static void settle_shares(struct stages *stages) {
    const enum kind kind = stages->shape.kind;
    const bool is_one_group = stages->at[1].group_count == 1;
    if (is_one_group && kind != KIND_REDUCE_SCATTER) {
        balance_shares(stages);
        return;
    }
    const int root = stages_position_of(stages, 1, stages->shape.root).member;
    for (int owner = 0; owner < stages->at[1].owner_count; owner++) {
        if (is_one_group) {
            stages->shares[owner] = team_size(&stages->hosts, owner);
        } else {
            stages->shares[owner] = kind == KIND_REDUCE && owner != root ? 2 : 1;
        }
    }
}

/* Groups of unequal sizes cut through more subtrees, so narrower ones that are equal send less. */
static int first_group_size(int host_count) {
    const bool fits_narrow = host_count % WIDE_GROUP_SIZE == GROUP_SIZE;
    return host_count > MOST_MEMBERS && fits_narrow ? GROUP_SIZE : WIDE_GROUP_SIZE;
}

struct stages stages_for(const struct plan_shape *shape) {
    struct plan_shape by_hosts = *shape;
    by_hosts.any_order = true;
    struct stages stages = {.shape = *shape, .hosts = teams_for(&by_hosts), .count = 1};
    stages.at[0] = (struct stage){.member_count = shape->rank_count,
                                  .group_count = stages.hosts.count,
                                  .owner_count = stages.hosts.smallest};
    int cells = 1;
    for (int members = stages.hosts.count; members > 1; stages.count++) {
        const int size = stages.count == 1 ? first_group_size(members) : GROUP_SIZE;
        const int groups = max_int(1, members / size);
        const bool divides = cells <= MOST_DIVIDED_CELLS || !plan_splits_count(shape->kind);
        stages.at[stages.count] = (struct stage){members, groups, divides ? members / groups : 1};
        cells *= stages.at[stages.count].owner_count;
        members = groups;
    }
    settle_shares(&stages);
    return stages;
}

/* ---- What a host sends ---- */

static double fraction_of_member(const struct stages *stages, int stage, int member) {
    const int owner_count = stages->at[stage].owner_count;
    if (member >= owner_count) {
        return 0;
    }
    if (stage > 1) {
        return 1.0 / owner_count;
    }
    int share_count = 0;
    for (int owner = 0; owner < owner_count; owner++) {
        share_count += stages->shares[owner];
    }
    return (double)stages->shares[member] / share_count;
}

/* `later` is what the member does at later stages, for the fraction that it owns. */
static struct slice_traffic traffic_from_stage(const struct stages *stages, int stage,
                                               const struct group *group, int member,
                                               struct slice_traffic later) {
    const double fraction = fraction_of_member(stages, stage, member);
    const int subtree_count = group->members[member].subtree_count;
    const int returns = group->kind != KIND_REDUCE_SCATTER;
    const int other_owners = stages->at[stage].owner_count - (fraction > 0);
    struct slice_traffic traffic = bytes_of_member(group, member, fraction);
    traffic.hops = (subtree_count + 1) / 2 + returns; /* a link has room for two subtrees */
    traffic.links = other_owners;
    traffic.messages = other_owners * (subtree_count + returns);
    if (fraction > 0) {
        traffic.sent += fraction * later.sent;
        traffic.received += fraction * later.received;
        traffic.hops += later.hops;
        traffic.links = group->size - 1 + later.links;
        traffic.messages += group->total.subtree_count - subtree_count;
        traffic.messages += returns * (group->size - 1) + later.messages;
    }
    return traffic;
}

static void keep_most(struct slice_traffic *most, struct slice_traffic traffic) {
    most->sent = traffic.sent > most->sent ? traffic.sent : most->sent;
    most->received = traffic.received > most->received ? traffic.received : most->received;
    most->hops = max_int(most->hops, traffic.hops);
    most->links = max_int(most->links, traffic.links);
    most->messages = max_int(most->messages, traffic.messages);
}

static void visit_hosts(const struct stages *stages, int stage, int number,
                        struct slice_traffic later, struct slice_traffic *most) {
    if (stage == 0) {
        keep_most(most, later);
        return;
    }
    const struct group group = survey_group(stages, stage, number);
    for (int member = 0; member < group.size; member++) {
        visit_hosts(stages, stage - 1, first_member(&stages->at[stage], number) + member,
                    traffic_from_stage(stages, stage, &group, member, later), most);
    }
}

struct slice_traffic stages_traffic(const struct stages *stages) {
    struct slice_traffic most = {0};
    visit_hosts(stages, stages->count - 1, 0, (struct slice_traffic){0}, &most);
    return most;
}
