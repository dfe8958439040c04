/* The types and operators that NCCL lacks, on the host. */
#include "support/expect.h"
#include "support/further_types.h"

static void try_sizes(struct rank *rank) {
    try_further_types(rank, 1);
    try_further_types(rank, *(const size_t *)rank->argument);
}

static void run(int size, size_t count) {
    run_job(&(struct job){.size = size, .body = try_sizes, .argument = &count});
}

static void they_keep_the_bit_contract(void) {
    run(1, 77);
    run(2, 5003);
    run(5, 301);
    run_job(
        &(struct job){.size = 3, .body = try_sizes, .argument = &(size_t){301}, .hosts = "001"});
}

static void multiply_first(struct rank *rank) {
    const int16_t scalar = (int16_t)(300 * (rank->rank + 1));
    int16_t values[] = {-1, 100};
    rondo_op op;
    CHECK_OK(rondo_op_create_premul_sum(rank->comm, &op, &scalar, RONDO_INT16, 0));
    CHECK_OK(rondo_all_reduce(rank->comm, values, values, 2, RONDO_INT16, op, NULL));
    CHECK_EQUAL(values[0], -900);
    CHECK_EQUAL(values[1], 90000 - 65536);
}

static void a_premultiplied_sum_of_int16_wraps(void) {
    run_job(&(struct job){.size = 2, .body = multiply_first});
}

static void ask_for_the_impossible(struct rank *rank) {
    double data[4] = {0};
    rondo_comm *comm = rank->comm;
    CHECK_FAILS(rondo_all_reduce(comm, data, data, 1, RONDO_FLOAT32, RONDO_XOR, NULL),
                RONDO_ERROR_ARGUMENT, "all_reduce: op is xor, which float32 does not take");
    CHECK_FAILS(rondo_reduce(comm, data, data, 1, RONDO_COMPLEX64, RONDO_MAX, 0, NULL),
                RONDO_ERROR_ARGUMENT, "op is max, which complex64 does not take");
    CHECK_FAILS(rondo_all_reduce(comm, data, data, 1, RONDO_BOOL, RONDO_AVG, NULL),
                RONDO_ERROR_ARGUMENT, "op is avg, which bool does not take");
    CHECK_FAILS(rondo_broadcast(comm, data, (char *)data + 20, 1, RONDO_COMPLEX128, 0, NULL),
                RONDO_ERROR_ARGUMENT, "not aligned for complex128");
    rondo_op op;
    CHECK_FAILS(rondo_op_create_premul_sum(comm, &op, data, RONDO_COMPLEX128, 0),
                RONDO_ERROR_ARGUMENT, "complex128, which has no pre-multiplied sum");
    CHECK_FAILS(rondo_op_destroy(comm, RONDO_OR), RONDO_ERROR_ARGUMENT, "or, which is built in");
    check_usable(comm);

    data[3] = rank->rank + 1;
    CHECK_OK(rank->rank == 0 ? rondo_broadcast(comm, data, data, 2, RONDO_COMPLEX128, 0, NULL)
                             : rondo_broadcast(comm, data, data, 32, RONDO_UINT8, 0, NULL));
    CHECK(data[3] == 1);
    CHECK_FAILS(rondo_all_reduce(comm, data, data, 2 - (size_t)rank->rank,
                                 rank->rank == 0 ? RONDO_FLOAT64 : RONDO_COMPLEX128, RONDO_SUM,
                                 NULL),
                RONDO_ERROR_MISMATCH, "all_reduce of 1 complex128 (sum)");
}

static void what_does_not_go_together_is_named(void) {
    run_job(&(struct job){.size = 2, .body = ask_for_the_impossible});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(they_keep_the_bit_contract),
        CASE(a_premultiplied_sum_of_int16_wraps),
        CASE(what_does_not_go_together_is_named),
    };
    return RUN_CASES(cases, argc, argv);
}
