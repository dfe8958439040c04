/* Times a put with its wait against a send with its receive, between two ranks. */
#include "rondo/arguments.h"
#include "rondo/bench/worker.h"
#include "util/clock.h"
#include "util/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const char usage[] =
    "usage: rondo run -n 2 rondo-put-bench [OPTIONS]\n"
    "\n"
    "The ranks pass a message back and forth on the host, and the table shows the time of one\n"
    "way. Both kinds of call use the same buffers, which are from rondo_mem_alloc.\n";

enum {
    MOST_REPEATS = 1000,
    BYTES_OF_A_REPEAT = 64 << 20,
    MOST_ROUNDS = 5000
};

struct bench {
    size_t largest;
    int repeats;

    rondo_comm *comm;
    rondo_window *window;
    int rank;
    void *input;
    void *output;
};

static void pass_once(const struct bench *bench, size_t bytes, bool gives, bool puts) {
    rondo_comm *comm = bench->comm;
    const int peer = 1 - bench->rank;
    if (gives) {
        check_status(puts ? rondo_put_signal(comm, bench->input, bytes, RONDO_UINT8, peer,
                                             bench->window, 0, 0, NULL)
                          : rondo_send(comm, bench->input, bytes, RONDO_UINT8, peer, NULL));
    } else {
        check_status(puts ? rondo_wait_signal(comm, peer, 0, 1, NULL)
                          : rondo_recv(comm, bench->output, bytes, RONDO_UINT8, peer, NULL));
    }
}

/* Both ranks send the same bytes, so a rank's output must end up like its input. */
static double time_once(const struct bench *bench, size_t bytes, bool puts) {
    const size_t rounds = min_size(1 + BYTES_OF_A_REPEAT / bytes, MOST_ROUNDS);
    memset(bench->output, 0, bytes);
    check_status(rondo_barrier(bench->comm, NULL));
    const int64_t start = clock_now();
    for (size_t round = 0; round < rounds; round++) {
        pass_once(bench, bytes, bench->rank == 0, puts);
        pass_once(bench, bytes, bench->rank == 1, puts);
    }
    const double microseconds = (double)(clock_now() - start) / MICROSECOND;
    if (memcmp(bench->input, bench->output, bytes) != 0) {
        die(EXIT_FAILURE, "%zu bytes have arrived wrong", bytes);
    }
    return microseconds / (double)(2 * rounds);
}

/* The two ways alternate, so that a change in the machine's state meets both. */
static void measure(const struct bench *bench, size_t bytes) {
    static double times[2][MOST_REPEATS + 1];
    for (int repeat = 0; repeat <= bench->repeats; repeat++) {
        for (int puts = 0; puts < 2; puts++) {
            times[puts][repeat] = time_once(bench, bytes, puts);
        }
    }
    const double send = median(times[0] + 1, bench->repeats); /* less the warm-up */
    const double put = median(times[1] + 1, bench->repeats);
    if (bench->rank == 0) {
        printf("%10zu  %16.3f  %16.3f  %6.2f\n", bytes, put, send, send / put);
    }
}

static void set_up(struct bench *bench) {
    int rank_count;
    check_status(rondo_comm_create_from_environment(&bench->comm, RONDO_DEVICE_HOST, NULL));
    check_status(rondo_comm_rank(bench->comm, &bench->rank));
    check_status(rondo_comm_size(bench->comm, &rank_count));
    if (rank_count != 2) {
        die(EXIT_USAGE, "it needs 2 ranks, but has %d", rank_count);
    }
    fatal_set_rank(bench->rank);
    pin_rank(bench->rank, rank_count);
    check_status(rondo_mem_alloc(&bench->input, bench->largest, RONDO_DEVICE_HOST));
    check_status(rondo_mem_alloc(&bench->output, bench->largest, RONDO_DEVICE_HOST));
    for (size_t i = 0; i < bench->largest; i++) {
        ((unsigned char *)bench->input)[i] = (unsigned char)(1 + i % 251);
    }
    check_status(
        rondo_window_register(bench->comm, bench->output, bench->largest, 0, &bench->window));
}

int main(int argc, char **argv) {
    struct bench bench = {.largest = 16 << 20, .repeats = 15};
    const struct flag flags[] = {
        {0, "largest", SIZE(&bench.largest), "message; they start at 8 bytes (16M)"},
        {0, "repeats", NUMBER("N", &bench.repeats, 1, MOST_REPEATS),
         "of which the median is shown (15)"},
        {0}};
    parse_flags(argc, argv, usage, flags, ANYWHERE);
    if (optind < argc || bench.largest < 8) {
        die(EXIT_USAGE, "give only options, and at least 8 bytes");
    }
    set_up(&bench);
    if (bench.rank == 0) {
        printf("%10s  %16s  %16s  %6s\n", "bytes", "put, wait (us)", "send, recv (us)", "ratio");
    }
    for (size_t bytes = 8; bytes <= bench.largest; bytes *= 8) {
        measure(&bench, bytes);
    }
    check_status(rondo_comm_destroy(bench.comm));
    check_status(rondo_mem_free(bench.input));
    check_status(rondo_mem_free(bench.output));
    return EXIT_SUCCESS;
}
