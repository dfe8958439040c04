/* Ranks that agree never get a mismatch, however fast they call. */
#include "support/expect.h"
#include "support/process.h"
#include "support/scenarios.h"

static rondo_status make_tiny_call(const struct rank *rank, uint64_t draw) {
    int input[4] = {0};
    int output[4];
    const size_t count = 1 + draw % 2;
    const int root = (int)(draw >> 1 & 1);
    const rondo_type type = draw & 4 ? RONDO_INT32 : RONDO_FLOAT32;
    const rondo_op op = draw & 8 ? RONDO_SUM : RONDO_MAX;
    switch (draw >> 4 & 7) {
    case 0:
        return rondo_all_reduce(rank->comm, input, output, count, type, op, NULL);
    case 1:
        return rondo_all_gather(rank->comm, input, output, count, type, NULL);
    case 2:
    case 3:
        return rondo_reduce(rank->comm, input, output, count, type, op, root, NULL);
    case 4:
    case 5:
        return rondo_broadcast(rank->comm, input, output, count, type, root, NULL);
    default:
        return rank->rank == root ? rondo_send(rank->comm, input, count, type, !root, NULL)
                                  : rondo_recv(rank->comm, output, count, type, root, NULL);
    }
}

/* The monitors read histories that are overwritten as they read. */
static void make_many_tiny_calls(struct rank *rank) {
    uint64_t state = 1;
    const int fewer = hosts_are_spread() ? 50000 : 300000; /* where each is far slower */
    const int call_count = UNDER_SANITIZER || hosts_are_spread() ? fewer : 10000000;
    for (int call = 0; call < call_count; call++) {
        CHECK_OK(make_tiny_call(rank, random_below(&state, 128)));
        if (call % 4096 == 0) {
            test_report_progress();
        }
    }
    check_usable(rank->comm);
}

static void ten_million_matched_calls(void) {
    run_job(&(struct job){.size = 2, .body = make_many_tiny_calls});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(ten_million_matched_calls)};
    return RUN_CASES(cases, argc, argv);
}
