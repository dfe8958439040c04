/*
 * Makes a group's communicator. Its processes meet first in the world, where a death, a departure
 * or a deadlock is found at once. The process of its first device is the leader.
 */
#include "xla/job.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    NAME_BYTES = 128
};

struct group {
    char name[NAME_BYTES];
    int color;
    const int *processes;
    int size;
};

/* The leader's answer. It has a text if the group cannot be made, so that all name the culprit. */
struct reply {
    rondo_unique_id id;
    char error[MPI_MAX_ERROR_STRING];
};

/* Whether this is the first rank of its process, and that is not the leader. */
static bool is_follower(const struct group *group, int rank) {
    for (int earlier = 0; earlier < rank; earlier++) {
        if (group->processes[earlier] == group->processes[rank]) {
            return false;
        }
    }
    return rank > 0;
}

static void await_followers(const struct group *group, struct reply *reply) {
    char(*names)[NAME_BYTES] = calloc((size_t)group->size, NAME_BYTES);
    if (!names) {
        snprintf(reply->error, sizeof reply->error, "rank %d is out of memory", job_world.rank);
        return;
    }
    rondo_group_start();
    for (int rank = 0; rank < group->size; rank++) {
        if (is_follower(group, rank)) {
            rondo_recv_tagged(job_world.comm, names[rank], NAME_BYTES, RONDO_UINT8,
                              group->processes[rank], 0, NULL);
        }
    }
    if (rondo_group_end() != RONDO_OK || rondo_unique_id_create(&reply->id) != RONDO_OK) {
        snprintf(reply->error, sizeof reply->error, "%s", rondo_last_error());
    }
    for (int rank = 0; rank < group->size && !reply->error[0]; rank++) {
        if (is_follower(group, rank) && strcmp(names[rank], group->name) != 0) {
            snprintf(reply->error, sizeof reply->error,
                     "the ranks run different computations: rank %d begins a collective over %s, "
                     "but rank %d one over %s",
                     job_world.rank, group->name, group->processes[rank], names[rank]);
        }
    }
    free(names);
}

/* One by one, so that a follower that has died holds up no other. */
static void lead(const struct group *group, struct reply *reply) {
    await_followers(group, reply);
    for (int rank = 0; rank < group->size; rank++) {
        if (is_follower(group, rank) &&
            rondo_send_tagged(job_world.comm, reply, sizeof *reply, RONDO_UINT8,
                              group->processes[rank], 0) != RONDO_OK &&
            !reply->error[0]) {
            snprintf(reply->error, sizeof reply->error, "%s", rondo_last_error());
        }
    }
}

static int follow(const struct group *group, struct reply *reply) {
    const int leader = group->processes[0];
    rondo_group_start();
    rondo_send_tagged(job_world.comm, group->name, NAME_BYTES, RONDO_UINT8, leader, 0);
    rondo_recv_tagged(job_world.comm, reply, sizeof *reply, RONDO_UINT8, leader, 0, NULL);
    return job_result(rondo_group_end());
}

static bool is_like_the_world(const struct group *group) {
    for (int rank = 0; rank < group->size; rank++) {
        if (group->processes[rank] != rank) {
            return false;
        }
    }
    return group->size == job_world.size;
}

static int add_member(const struct group *group, int rank, rondo_comm *comm) {
    struct member *member = malloc(sizeof *member);
    if (!member) {
        rondo_comm_abort(comm);
        return job_refuse("rank %d is out of memory", job_world.rank);
    }
    *member =
        (struct member){.comm = comm, .rank = rank, .size = group->size, .color = group->color};
    return job_add(member);
}

static int create_members(const struct group *group, const rondo_unique_id *id) {
    rondo_comm **comms = calloc((size_t)group->size, sizeof(rondo_comm *));
    if (!comms) {
        return job_refuse("rank %d is out of memory", job_world.rank);
    }
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = group->name;
    config.job_ranks = is_like_the_world(group) ? NULL : group->processes;
    rondo_group_start();
    for (int rank = 0; rank < group->size; rank++) {
        if (group->processes[rank] == job_world.rank) {
            rondo_comm_create(&comms[rank], id, rank, group->size, RONDO_DEVICE_HOST, &config);
        }
    }
    int result = job_result(rondo_group_end());
    for (int rank = 0; rank < group->size; rank++) {
        if (comms[rank] && add_member(group, rank, comms[rank]) != MPI_SUCCESS) {
            result = MPI_FAILED;
        }
    }
    free(comms);
    return result;
}

int rondo_xla_connect(const char *name, int color, const int *processes, int size) {
    /* A split could take what is left of another group for this one. */
    if (!job_is_all_handed_out()) {
        return job_refuse("XLA did not ask for the communicator that Rondo's plugin made for it");
    }
    struct group group = {.color = color, .processes = processes, .size = size};
    snprintf(group.name, sizeof group.name, "%s", name);
    struct reply reply = {0};
    if (processes[0] == job_world.rank) {
        lead(&group, &reply);
    } else if (follow(&group, &reply) != MPI_SUCCESS) {
        return MPI_FAILED;
    }
    return reply.error[0] ? job_refuse("%s", reply.error) : create_members(&group, &reply.id);
}
