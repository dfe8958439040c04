/*
 * Times a 64 MiB float32 all-reduce among 2 x 2 ranks, beside a plain TCP stream, on a link that is
 * shaped to 1 Gbit/s. The hosts are network namespaces.
 */
#include "support/namespaces.h"
#include "support/ranks.h"
#include "util/clock.h"

#include <arpa/inet.h>
#include <stdio.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    BYTES = 64 << 20,
    ROUNDS = 5,
    STREAM_PORT = 5000,
    RECEIVER = 2
};

/* Gives rank 0 and the receiver their ends, and the others -1. */
static int open_stream(const struct rank *rank) {
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_port = htons(STREAM_PORT)};
    inet_pton(AF_INET, "10.77.0.2", &address.sin_addr);
    const int end = rank->rank % RECEIVER == 0 ? socket(AF_INET, SOCK_STREAM, 0) : -1;
    CHECK(rank->rank != RECEIVER ||
          (bind(end, (struct sockaddr *)&address, sizeof address) == 0 && listen(end, 1) == 0));
    rank_barrier(rank);
    CHECK(rank->rank != 0 || connect(end, (struct sockaddr *)&address, sizeof address) == 0);
    return rank->rank == RECEIVER ? accept(end, NULL, NULL) : end;
}

static void stream(const struct rank *rank, int end) {
    CHECK(rank->rank != 0 || send(end, rank->workspace.base, BYTES, 0) == BYTES);
    CHECK(rank->rank != RECEIVER || recv(end, rank->workspace.base, BYTES, MSG_WAITALL) == BYTES);
}

static double megabits_a_second(int64_t nanoseconds) {
    return 8.0 * BYTES * MICROSECOND / (double)nanoseconds;
}

static void measure(struct rank *rank) {
    const int end = open_stream(rank);
    float *values = (float *)rank->workspace.base;
    const size_t count = BYTES / sizeof *values;
    for (int round = 0; round < ROUNDS; round++) {
        rank_barrier(rank);
        const int64_t stream_began = clock_now();
        stream(rank, end);
        rank_barrier(rank);
        const double stream_rate = megabits_a_second(clock_now() - stream_began);

        for (size_t i = 0; i < count; i++) {
            values[i] = (float)(i % 1000 * (size_t)rank->rank);
        }
        const uint64_t sent_before = hosts_bytes_sent("eth0");
        rank_barrier(rank);
        const int64_t began = clock_now();
        CHECK_OK(
            rondo_all_reduce(rank->comm, values, values, count, RONDO_FLOAT32, RONDO_SUM, NULL));
        rank_barrier(rank);
        const double rate = megabits_a_second(clock_now() - began);
        const double sent = (double)(hosts_bytes_sent("eth0") - sent_before) / BYTES;
        for (size_t i = 0; i < count; i++) {
            CHECK(values[i] == (float)(i % 1000 * 6));
        }
        if (rank->rank == 0) {
            printf("stream %.0f Mbit/s, all-reduce %.0f Mbit/s: %.1f%%; sent %.3f x 64 MiB with "
                   "headers\n",
                   stream_rate, rate, 100 * rate / stream_rate, sent);
        }
    }
}

int main(void) {
    hosts_make("01");
    for (const char *host = "01"; *host; host++) {
        hosts_run(*host, "tc qdisc add dev eth0 root tbf rate 1gbit burst 256k latency 20ms");
    }
    run_job(&(struct job){.size = 4,
                          .hosts = "0011",
                          .enter_host = hosts_enter,
                          .workspace_bytes = BYTES,
                          .body = measure});
    return 0;
}
