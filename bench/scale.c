/*
 * usage: rondo-scale-bench
 *
 * Times what must not grow faster than the job does: idle communicators, ranks on one host, and
 * blocks of rondo_mem_alloc.
 */
#include "rondo.h"
#include "util/clock.h"

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

enum {
    COMMUNICATORS = 200,
    IDLE_SECONDS = 5,
    THREAD_RANKS = 512,
    MOST_BLOCKS = 100000,
    BLOCK_BYTES = 256
};

static rondo_unique_id id;

static void check(bool is_right, const char *problem) {
    if (!is_right) {
        fprintf(stderr, "rondo-scale-bench: %s\n", problem);
        _exit(EXIT_FAILURE);
    }
}

static void require(rondo_status status) {
    if (status != RONDO_OK) {
        check(false, rondo_last_error());
    }
}

static double seconds_since(int64_t start) {
    return (double)(clock_now() - start) / SECOND;
}

/* A folder has a link from each folder in it, and two more. */
static long thread_count(void) {
    struct stat tasks;
    check(stat("/proc/self/task", &tasks) == 0, "cannot count threads");
    return (long)tasks.st_nlink - 2;
}

static void time_idling(int rank, const char *state) {
    sleep(1);
    const clock_t before = clock();
    sleep(IDLE_SECONDS);
    const double share = (double)(clock() - before) / CLOCKS_PER_SEC / IDLE_SECONDS;
    if (rank == 0) {
        printf("%d idle communicators, %s: %.2f%% of a core, %ld threads\n", COMMUNICATORS, state,
               100 * share, thread_count());
    }
}

static void complete(rondo_request *request) {
    require(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    rondo_request_free(request);
}

static void use_request_and_key(rondo_comm *comm) {
    rondo_request *request;
    require(rondo_group_start());
    require(rondo_barrier(comm, NULL));
    require(rondo_group_end_async(&request));
    complete(request);

    const rondo_key key = RONDO_KEY_INIT("barrier");
    rondo_keyed *keyed;
    require(rondo_comm_keyed(comm, &keyed));
    require(rondo_keyed_barrier(keyed, &key, NULL, &request));
    complete(request);
}

static void run_idle_rank(int rank) {
    rondo_comm *comms[COMMUNICATORS];
    require(rondo_comm_create(&comms[0], &id, rank, 2, RONDO_DEVICE_HOST, NULL));
    for (int i = 1; i < COMMUNICATORS; i++) {
        require(rondo_comm_split(comms[0], 0, rank, &comms[i], NULL));
        require(rondo_barrier(comms[i], NULL));
    }
    time_idling(rank, "after a call");
    for (int i = 0; i < COMMUNICATORS; i++) {
        use_request_and_key(comms[i]);
    }
    time_idling(rank, "after a request and a key");
    for (int i = 0; i < COMMUNICATORS; i++) {
        require(rondo_comm_destroy(comms[i]));
    }
}

static void time_idle_communicators(void) {
    require(rondo_unique_id_create(&id));
    for (int rank = 0; rank < 2; rank++) {
        const pid_t child = fork();
        check(child >= 0, "cannot start a process");
        if (child == 0) {
            run_idle_rank(rank);
            exit(EXIT_SUCCESS);
        }
    }
    for (int status; wait(&status) > 0;) {
        check(status == 0, "a rank failed");
    }
}

struct thread_rank {
    pthread_t thread;
    int rank;
    rondo_comm *comm;
};

static void *join(void *argument) {
    struct thread_rank *own = argument;
    require(rondo_comm_create(&own->comm, &id, own->rank, THREAD_RANKS, RONDO_DEVICE_HOST, NULL));
    return NULL;
}

static void time_thread_ranks(void) {
    static struct thread_rank ranks[THREAD_RANKS];
    require(rondo_unique_id_create(&id));
    const int64_t start = clock_now();
    for (int rank = 0; rank < THREAD_RANKS; rank++) {
        ranks[rank].rank = rank;
        check(pthread_create(&ranks[rank].thread, NULL, join, &ranks[rank]) == 0,
              "cannot start a thread");
    }
    for (int rank = 0; rank < THREAD_RANKS; rank++) {
        pthread_join(ranks[rank].thread, NULL);
    }
    printf("%d ranks as threads start in %.2f s\n", THREAD_RANKS, seconds_since(start));
    for (int rank = 0; rank < THREAD_RANKS; rank++) {
        require(rondo_comm_destroy(ranks[rank].comm));
    }
}

static void time_blocks(int count) {
    static void *blocks[MOST_BLOCKS];
    for (int i = 0; i < count; i++) {
        require(rondo_mem_alloc(&blocks[i], BLOCK_BYTES, RONDO_DEVICE_HOST));
    }
    const int64_t start = clock_now();
    for (int i = 0; i < count; i++) {
        require(rondo_mem_free(blocks[i]));
    }
    printf("%d blocks are freed in %.1f ms\n", count, 1e3 * seconds_since(start));
}

int main(int argc, char **argv) {
    (void)argv;
    check(argc == 1, "it takes no arguments");
    time_idle_communicators();
    time_thread_ranks();
    for (int count = MOST_BLOCKS / 4; count <= MOST_BLOCKS; count *= 2) {
        time_blocks(count);
    }
    return EXIT_SUCCESS;
}
