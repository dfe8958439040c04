/*
 * Who meets whom in a plan of `subtrees`, and what that sends.
 *
 * In a stage, the members of each group divide their data among some of them, the owners. At stage
 * 0 a group is a host, and its members are its ranks. At each later stage the members are groups of
 * the stage before, and the last stage has one group. A rank goes on to the next stage only if it
 * is an owner, and meets there the ranks that own the same data in the other members.
 */
#pragma once

#include "algo/teams.h"

enum {
    MOST_STAGES = 16,
    MOST_MEMBERS = 15 /* of a group, past stage 0 */
};

struct stage {
    int member_count; /* of all groups. The last groups have one more than the first. */
    int group_count;
    int owner_count; /* the first members of each group */
};

struct stages {
    struct plan_shape shape;
    struct teams hosts;
    int count;
    struct stage at[MOST_STAGES];
    int shares[MOST_MEMBERS]; /* the owners of stage 1 divide the data in this proportion */
};

/* Where a rank's data is at a stage. */
struct position {
    int group;
    int member; /* counted within the group */
};

/* The shape's placement spans hosts. */
struct stages stages_for(const struct plan_shape *shape);

struct position stages_position_of(const struct stages *stages, int stage, int rank);
int stages_group_size(const struct stages *stages, int stage, int group);

/* The rank that `rank` meets in `member` of its group. It has been an owner at earlier stages. */
int stages_peer_of(const struct stages *stages, int stage, int rank, int member);

/* The ranks of the largest subtree of the contract's expression from `first` on, before `end`. */
struct range subtree_at(int first, int end, int rank_count);

/* What one slice takes across the network. Each figure is that of the host with the most. */
struct slice_traffic {
    double sent; /* as a multiple of the slice's bytes */
    double received;
    int hops;
    int links;
    int messages; /* sent and received */
};

struct slice_traffic stages_traffic(const struct stages *stages);
