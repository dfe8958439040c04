/*
 * usage: rondo-trace-cost FOLDER
 *
 * Times an 8-byte all-reduce on the host with tracing off and on, in turns, for one rank and for
 * two. The traces go to FOLDER.
 */
#include "rondo/bench/worker.h"
#include "util/clock.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum {
    TURNS = 5,
    CALLS = 1000000 /* several times round the ring */
};

static void require(rondo_status status) {
    if (status != RONDO_OK) {
        fprintf(stderr, "rondo-trace-cost: %s\n", rondo_last_error());
        exit(EXIT_FAILURE);
    }
}

static double time_a_call(rondo_comm *comm) {
    const float input[2] = {1, 2};
    float output[2];
    require(rondo_barrier(comm, NULL));
    const int64_t start = clock_now();
    for (int call = 0; call < CALLS; call++) {
        require(rondo_all_reduce(comm, input, output, 2, RONDO_FLOAT32, RONDO_SUM, NULL));
    }
    const double each = (double)(clock_now() - start) / CALLS;
    require(rondo_barrier(comm, NULL));
    return each;
}

static void run_rank(const rondo_unique_id *id, int rank, int size, const char *folder) {
    rondo_comm *comm;
    double off[TURNS];
    double on[TURNS];
    pin_rank(rank, size);
    require(rondo_comm_create(&comm, id, rank, size, RONDO_DEVICE_HOST, NULL));
    for (int turn = 0; turn < TURNS; turn++) {
        require(rondo_trace_stop());
        off[turn] = time_a_call(comm);
        require(rondo_trace_start(folder));
        on[turn] = time_a_call(comm);
    }
    require(rondo_comm_destroy(comm));
    if (rank == 0) {
        const double without = median(off, TURNS);
        const double with = median(on, TURNS);
        printf("%5d %9.1f %9.1f %9.1f\n", size, without, with, with - without);
    }
}

int main(int argc, char **argv) {
    if (argc != 2 || argv[1][0] == '-') {
        fputs("usage: rondo-trace-cost FOLDER\n", stderr);
        return 2;
    }
    puts("ranks  off (ns)   on (ns) cost (ns)");
    fflush(stdout);
    for (int size = 1; size <= 2; size++) {
        rondo_unique_id id;
        require(rondo_unique_id_create(&id));
        for (int rank = 0; rank < size; rank++) {
            const pid_t child = fork();
            if (child < 0) {
                perror("rondo-trace-cost: fork");
                return EXIT_FAILURE;
            }
            if (child == 0) {
                run_rank(&id, rank, size, argv[1]);
                return EXIT_SUCCESS;
            }
        }
        for (int status; wait(&status) > 0;) {
            if (status != 0) {
                return EXIT_FAILURE;
            }
        }
    }
    return EXIT_SUCCESS;
}
