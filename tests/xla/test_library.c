/* Calls the library as XLA and the plugin do, without JAX, so that the sanitizers can watch. */
#include "support/ranks.h"
#include "xla/abi.h"

#include <signal.h>

extern struct member *const MPIABI_COMM_WORLD;
extern const mpi_type MPIABI_BYTE, MPIABI_INT32_T;
extern const mpi_op MPIABI_SUM;

enum {
    DEVICES = 4, /* two in each of two processes */
    ROUNDS = 50
};

struct device {
    int rank;
    mpi_comm comm;
    int round;
    int result;
};

static const char *text_of(int code) {
    static _Thread_local char text[MPI_MAX_ERROR_STRING];
    int length = 0;
    CHECK_OK(MPIABI_Error_string(code, text, &length));
    return text;
}

static void join(const struct rank *rank) {
    int provided = 0;
    CHECK_OK(rondo_xla_join(&rank->id, rank->rank, rank->size));
    CHECK_OK(MPIABI_Init_thread(NULL, NULL, 0, &provided));
}

static mpi_comm make_pair(const char *name, int first, int second, int process) {
    mpi_comm comm = NULL;
    CHECK_OK(rondo_xla_connect(name, first, (const int[]){first, second}, 2));
    CHECK_OK(MPIABI_Comm_split(MPIABI_COMM_WORLD, first, process == second, &comm));
    return comm;
}

static int sum(mpi_comm comm, int32_t value, int32_t *total) {
    return MPIABI_Allreduce(&value, total, 1, MPIABI_INT32_T, MPIABI_SUM, comm);
}

static void *run_round(void *argument) {
    struct device *device = argument;
    if (!device->comm) {
        CHECK_OK(MPIABI_Comm_split(MPIABI_COMM_WORLD, 7, device->rank, &device->comm));
    }
    const int32_t value = device->round + device->rank;
    int32_t total = 0;
    CHECK_OK(sum(device->comm, value, &total));
    CHECK_EQUAL(total, DEVICES * device->round + 0 + 1 + 2 + 3);

    const int before = (device->rank + DEVICES - 1) % DEVICES;
    const int after = (device->rank + 1) % DEVICES;
    int32_t received = -1;
    mpi_request requests[2];
    CHECK_OK(MPIABI_Irecv(&received, 4, MPIABI_BYTE, before, 0, device->comm, &requests[0]));
    CHECK_OK(MPIABI_Isend(&value, 4, MPIABI_BYTE, after, 0, device->comm, &requests[1]));
    CHECK_OK(MPIABI_Wait(&requests[0], NULL));
    CHECK_OK(MPIABI_Wait(&requests[1], NULL));
    CHECK_EQUAL(received, device->round + before);
    return NULL;
}

static void change_threads(struct rank *rank) {
    join(rank);
    CHECK_OK(rondo_xla_connect("all", 7, (const int[]){1, 0, 0, 1}, DEVICES));
    struct device devices[] = {{.rank = 1 - rank->rank}, {.rank = 2 + rank->rank}};
    for (int round = 0; round < ROUNDS; round++) {
        pthread_t threads[LENGTH(devices)];
        for (size_t i = 0; i < LENGTH(devices); i++) {
            devices[i].round = round;
            CHECK_OK(pthread_create(&threads[i], NULL, run_round, &devices[i]));
        }
        for (size_t i = 0; i < LENGTH(devices); i++) {
            CHECK_OK(pthread_join(threads[i], NULL));
        }
    }
    CHECK_OK(MPIABI_Finalize());
    int32_t total = 0;
    CHECK_CONTAINS(text_of(sum(devices[0].comm, 1, &total)), "has left the job");
    for (size_t i = 0; i < LENGTH(devices); i++) {
        CHECK_OK(MPIABI_Comm_free(&devices[i].comm));
    }
}

static void each_round_on_new_threads(void) {
    run_job(&(struct job){.size = 2, .body = change_threads, .without_comm = true});
}

static void *sum_once(void *argument) {
    struct device *device = argument;
    int32_t total = 0;
    device->result = sum(device->comm, 1, &total);
    return NULL;
}

/* Rank 1 never calls, so whichever thread comes first is still there when the second comes. */
static void meet_in_a_communicator(struct rank *rank) {
    join(rank);
    struct device first = {.comm = make_pair("pair", 0, 1, rank->rank)};
    struct device second = first;
    if (rank->rank == 0) {
        pthread_t thread;
        CHECK_OK(pthread_create(&thread, NULL, sum_once, &first));
        sum_once(&second);
        CHECK_OK(pthread_join(thread, NULL));
        CHECK_CONTAINS(text_of(first.result), "two threads of rank 0");
        CHECK_CONTAINS(text_of(second.result), "two threads of rank 0");
    }
    rank_barrier(rank);
    CHECK_OK(MPIABI_Finalize());
}

static void two_threads_at_once_are_refused(void) {
    run_job(&(struct job){.size = 2, .body = meet_in_a_communicator, .without_comm = true});
}

/* Rank 0 waits for rank 1, which waits for rank 2. */
static void lose_the_last(struct rank *rank) {
    join(rank);
    mpi_comm comm = rank->rank < 2 ? make_pair("near", 0, 1, rank->rank) : NULL;
    comm = rank->rank > 0 ? make_pair("far", 1, 2, rank->rank) : comm;
    rank_barrier(rank);
    if (rank->rank == 2) {
        raise(SIGKILL);
    }
    int32_t total = 0;
    CHECK_CONTAINS(text_of(sum(comm, 1, &total)), "(rank 2 of the job) died");
}

static void a_death_is_named_in_other_groups(void) {
    run_job(&(struct job){
        .size = 3, .body = lose_the_last, .without_comm = true, .dying_ranks = 1 << 2});
}

static void split_unannounced(struct rank *rank) {
    join(rank);
    mpi_comm comm = NULL;
    MPIABI_Comm_split(MPIABI_COMM_WORLD, 0, 0, &comm);
    int32_t total = 0;
    CHECK_CONTAINS(text_of(sum(comm, 1, &total)), "did not find in the computation");
}

static void a_group_that_the_plugin_missed_fails(void) {
    run_job(&(struct job){.size = 1, .body = split_unannounced, .without_comm = true});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(each_round_on_new_threads), CASE(two_threads_at_once_are_refused),
        CASE(a_death_is_named_in_other_groups), CASE(a_group_that_the_plugin_missed_fails)};
    return RUN_CASES(cases, argc, argv);
}
