/* Tests of shrink, revoke and grow, which hold on the host and on a GPU alike. */
#pragma once

#include "support/expect.h"
#include "support/trial.h"

/* Each gives the exit status for main. */
int run_shrink_cases(enum memory memory, int argc, char **argv);
int run_revoke_and_grow_cases(enum memory memory, int argc, char **argv);

/* `comm` must have this rank at `number` of `size`, and give right values. All its ranks call. */
void check_member(const struct rank *rank, rondo_comm *comm, int number, int size);

/* The same, and then it destroys `comm`. */
void check_member_and_destroy(const struct rank *rank, rondo_comm *comm, int number, int size);

/* An all-reduce whose values do not matter. */
rondo_status issue_sum(const struct rank *rank, rondo_comm *comm, size_t count);

/* Such an all-reduce must fail: in the call on the host, and maybe later on a GPU. */
void check_sum_fails(const struct rank *rank, size_t count, rondo_status status, const char *part);

/* Polls a non-blocking communicator until it is made, or has failed. */
rondo_status await_comm(const rondo_comm *comm);
