/*
 * usage: rondo-trace-cost FOLDER
 *
 * Times an 8-byte all-reduce on the host with tracing off and on, in turns, for one rank and for
 * two. The traces go to FOLDER.
 */
#include "rondo.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <time.h>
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

static double nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec * 1e9 + (double)now.tv_nsec;
}

static double time_a_call(rondo_comm *comm) {
    const float input[2] = {1, 2};
    float output[2];
    require(rondo_barrier(comm, NULL));
    const double start = nanoseconds();
    for (int call = 0; call < CALLS; call++) {
        require(rondo_all_reduce(comm, input, output, 2, RONDO_FLOAT32, RONDO_SUM, NULL));
    }
    const double each = (nanoseconds() - start) / CALLS;
    require(rondo_barrier(comm, NULL));
    return each;
}

static int compare(const void *left, const void *right) {
    const double a = *(const double *)left;
    const double b = *(const double *)right;
    return (a > b) - (a < b);
}

static double median(double *times) {
    qsort(times, TURNS, sizeof *times, compare);
    return times[TURNS / 2];
}

static void pin(int rank) {
    cpu_set_t cores;
    sched_getaffinity(0, sizeof cores, &cores);
    int to_skip = rank % CPU_COUNT(&cores);
    for (int core = 0; core < CPU_SETSIZE; core++) {
        if (CPU_ISSET(core, &cores) && to_skip-- != 0) {
            CPU_CLR(core, &cores);
        }
    }
    sched_setaffinity(0, sizeof cores, &cores);
}

static void run_rank(const rondo_unique_id *id, int rank, int size, const char *folder) {
    rondo_comm *comm;
    double off[TURNS];
    double on[TURNS];
    pin(rank);
    require(rondo_comm_create(&comm, id, rank, size, RONDO_DEVICE_HOST, NULL));
    for (int turn = 0; turn < TURNS; turn++) {
        require(rondo_trace_stop());
        off[turn] = time_a_call(comm);
        require(rondo_trace_start(folder));
        on[turn] = time_a_call(comm);
    }
    require(rondo_comm_destroy(comm));
    if (rank == 0) {
        printf("%5d %9.1f %9.1f %9.1f\n", size, median(off), median(on), median(on) - median(off));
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
