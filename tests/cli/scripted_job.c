/*
 * usage: scripted_job NAME SCRIPT...
 *
 * Forks one rank for each script, and prints their pids. A rank takes one step for each letter of
 * its script, ignoring errors, and then sleeps. NAME is that of the first communicator.
 */
#include "rondo.h"

#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <unistd.h>

enum {
    LARGE = 64 << 20, /* more than a send can buffer */
    LIFETIME_SECONDS = 120
};

struct rank {
    const char *name;
    rondo_unique_id id;
    int index;
    int size;
    rondo_comm *first;
    rondo_comm *second;
};

static char input[LARGE];
static char output[LARGE];

static void all_reduce(rondo_comm *comm, size_t count) {
    rondo_all_reduce(comm, input, output, count, RONDO_INT8, RONDO_SUM, NULL);
}

static void send_to_next(const struct rank *rank, rondo_comm *comm) {
    rondo_send(comm, input, LARGE, RONDO_INT8, (rank->index + 1) % rank->size, NULL);
}

static void submit(rondo_comm *comm, const char *name) {
    rondo_keyed *keyed;
    rondo_request *request;
    rondo_comm_keyed(comm, &keyed);
    rondo_keyed_barrier(keyed, &(rondo_key)RONDO_KEY_INIT(name), NULL, &request);
}

static void take_step(struct rank *rank, char step) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    switch (step) {
    case 'j': /* join */
        config.name = rank->name;
        rondo_comm_create(&rank->first, &rank->id, rank->index, rank->size, RONDO_DEVICE_HOST,
                          &config);
        break;
    case '2': /* make a second communicator */
        config.name = "second";
        rondo_comm_split(rank->first, 0, rank->index, &rank->second, &config);
        break;
    case 'r': /* make a second communicator, with the ranks reversed */
        config.name = "reversed";
        rondo_comm_split(rank->first, 0, -rank->index, &rank->second, &config);
        break;
    case 'T': /* a tagged receive from any rank */
        rondo_recv_tagged(rank->second, output, 1, RONDO_INT8, RONDO_ANY_RANK, 7, NULL);
        break;
    case 'a':
        all_reduce(rank->first, 4);
        break;
    case 'b':
        all_reduce(rank->second, 4);
        break;
    case 'c': /* another count */
        all_reduce(rank->first, 5);
        break;
    case 'l': /* loop */
        for (;;) {
            all_reduce(rank->first, LARGE);
        }
    case 's':
        send_to_next(rank, rank->first);
        break;
    case 't':
        send_to_next(rank, rank->second);
        break;
    case 'g': /* a group that receives from all others */
        rondo_group_start();
        for (int peer = 0; peer < rank->size; peer++) {
            if (peer != rank->index) {
                rondo_recv(rank->first, &output[peer], 1, RONDO_INT8, peer, NULL);
            }
        }
        rondo_group_end();
        break;
    case 'w':
        rondo_wait_signal(rank->first, (rank->index + 1) % rank->size, 3, 2, NULL);
        break;
    case 'k':
        submit(rank->first, "kernel");
        break;
    case 'K':
        submit(rank->first, "Kernel\033");
        break;
    case 'd':
        rondo_comm_destroy(rank->first);
        break;
    case 'x':
        rondo_comm_abort(rank->first);
        break;
    default:
        fprintf(stderr, "there is no step '%c'\n", step);
        exit(EXIT_FAILURE);
    }
}

int main(int argc, char **argv) {
    struct rank rank = {.name = argv[1], .size = argc - 2};
    if (argc < 3 || rondo_unique_id_create(&rank.id) != RONDO_OK) {
        return EXIT_FAILURE;
    }
    for (; rank.index < rank.size; rank.index++) {
        const pid_t child = fork();
        if (child < 0) {
            return EXIT_FAILURE;
        }
        if (child == 0) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            for (const char *step = argv[2 + rank.index]; *step; step++) {
                take_step(&rank, *step);
            }
            break;
        }
        printf("%d\n", child);
        fflush(stdout);
    }
    sleep(LIFETIME_SECONDS);
    return EXIT_SUCCESS;
}
