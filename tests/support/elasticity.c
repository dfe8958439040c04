#include "support/elasticity.h"

void check_member(const struct rank *rank, rondo_comm *comm, int number, int size) {
    rank_synchronize(rank); /* until then, a failed call of the parent may write its output */
    struct rank member = *rank;
    member.comm = comm;
    CHECK_OK(rondo_comm_rank(comm, &member.rank));
    CHECK_OK(rondo_comm_size(comm, &member.size));
    CHECK_EQUAL(member.rank, number);
    CHECK_EQUAL(member.size, size);
    static const enum trial_kind kinds[] = {TRIAL_ALL_REDUCE, TRIAL_ALL_GATHER, TRIAL_SHIFT};
    for (size_t i = 0; i < LENGTH(kinds); i++) {
        trial_run(&member,
                  (struct trial_shape){
                      .kind = kinds[i], .type = RONDO_FLOAT32, .count = 1001, .root = size - 1});
    }
    CHECK_OK(rondo_comm_error(comm));
}

void check_member_and_destroy(const struct rank *rank, rondo_comm *comm, int number, int size) {
    check_member(rank, comm, number, size);
    CHECK_OK(rondo_comm_destroy(comm));
}

rondo_status issue_sum(const struct rank *rank, rondo_comm *comm, size_t count) {
    char *data = rank->workspace.base;
    return rondo_all_reduce(comm, data, data, count, RONDO_UINT32, RONDO_SUM, rank->stream);
}

void check_sum_fails(const struct rank *rank, size_t count, rondo_status status, const char *part) {
    const rondo_status returned = issue_sum(rank, rank->comm, count);
    CHECK(returned == status || (returned == RONDO_OK && rank->device != RONDO_DEVICE_HOST));
    CHECK_EVENTUALLY(rondo_comm_error(rank->comm) != RONDO_OK);
    CHECK_FAILS(rondo_comm_error(rank->comm), status, part);
}

rondo_status await_comm(const rondo_comm *comm) {
    CHECK_EVENTUALLY(rondo_comm_error(comm) != RONDO_IN_PROGRESS);
    return rondo_comm_error(comm);
}
