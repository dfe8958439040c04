/* A late rank lengthens the right phases of a GPU's messages between hosts. */
#include "support/expect.h"
#include "support/gpu.h"
#include "support/plugins.h"

#include <glob.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    SENDER = 0,
    MORE_THAN_ALL_BUFFERS = 16 << 20, /* the sockets' too */
    SHORTEST_DELAY = 100,             /* milliseconds */
    LONGEST_DELAY = 20000
};

/* The longest span of each, in milliseconds. */
struct phases {
    double buffer_wait;
    double gpu_wait;
    double send_wait;
    double recv_wait;
    double flush_wait;
};

static char folder[] = "/tmp/rondo-trace-XXXXXX";
static bool has_gpudirect;

static void note_span(const char *line, const char *quoted_name, double *longest) {
    if (strstr(line, quoted_name)) {
        const double length = strtod(strstr(line, "\"dur\":") + strlen("\"dur\":"), NULL) / 1000;
        *longest = length > *longest ? length : *longest;
    }
}

/* Rondo writes one event a line. */
static struct phases take_trace(const struct rank *rank) {
    char line[PATH_MAX];
    glob_t found;
    snprintf(line, sizeof line, "%s/rank%d-*.json", folder, rank->rank);
    CHECK(glob(line, 0, NULL, &found) == 0 && found.gl_pathc == 1);
    FILE *file = fopen(found.gl_pathv[0], "re");
    CHECK(file && unlink(found.gl_pathv[0]) == 0);
    globfree(&found);
    struct phases phases = {0};
    while (fgets(line, sizeof line, file)) {
        note_span(line, "\"BufferWait\"", &phases.buffer_wait);
        note_span(line, "\"GPUWait\"", &phases.gpu_wait);
        note_span(line, "\"SendWait\"", &phases.send_wait);
        note_span(line, "\"RecvWait\"", &phases.recv_wait);
        note_span(line, "\"FlushWait\"", &phases.flush_wait);
    }
    fclose(file);
    return phases;
}

static void transfer(const struct rank *rank, size_t bytes) {
    char *data = rank->workspace.base;
    CHECK_OK(rank->rank == SENDER
                 ? rondo_send(rank->comm, data, bytes, RONDO_INT8, 1 - SENDER, rank->stream)
                 : rondo_recv(rank->comm, data, bytes, RONDO_INT8, SENDER, rank->stream));
    rank_synchronize(rank);
}

static bool holds_on_both(const struct rank *rank, int32_t holds) {
    char *value = rank->workspace.base;
    workspace_copy(&rank->workspace, value, &holds, sizeof holds);
    CHECK_OK(rondo_all_reduce(rank->comm, value, value, 1, RONDO_INT32, RONDO_MIN, rank->stream));
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, &holds, value, sizeof holds);
    return holds;
}

/* It uses a new connection, since a socket's buffer grows with what has been read from it. */
static struct phases trace_transfer(const struct rank *rank, size_t bytes, int late_rank,
                                    int delay) {
    CHECK_THAT(delay < LONGEST_DELAY, "no phase shows that rank %d was late", late_rank);
    struct rank child = *rank;
    CHECK_OK(rondo_comm_split(rank->comm, 0, rank->rank, &child.comm, NULL));
    transfer(&child, 1);
    CHECK_OK(rondo_trace_start(folder));
    rank_barrier(rank);
    sleep_milliseconds(rank->rank == late_rank ? delay : 0);
    transfer(&child, bytes);
    rank_barrier(rank);
    CHECK_OK(rondo_comm_destroy(child.comm));
    CHECK_OK(rondo_trace_stop());
    const struct phases phases = take_trace(rank);
    CHECK(has_gpudirect || phases.flush_wait == 0);
    return phases;
}

static bool shows_a_late_sender(const struct rank *rank, int delay) {
    const struct phases phases = trace_transfer(rank, 1 << 20, SENDER, delay);
    if (rank->rank == SENDER) {
        return phases.gpu_wait > 0 && phases.send_wait > 0;
    }
    return phases.recv_wait > delay / 2.0 && phases.gpu_wait > 0 &&
           (phases.flush_wait > 0) == has_gpudirect;
}

/* What has been flushed early then waits for the GPU, and not for its flush. */
static bool shows_a_late_receiver(const struct rank *rank, int delay) {
    const struct phases phases = trace_transfer(rank, MORE_THAN_ALL_BUFFERS, 1 - SENDER, delay);
    if (rank->rank == SENDER) {
        return phases.buffer_wait > delay / 2.0 && phases.send_wait > delay / 2.0;
    }
    return !has_gpudirect || (phases.gpu_wait > delay / 2.0 && phases.flush_wait < delay / 2.0);
}

/* A busy machine may hide a short delay, so it is doubled until it shows. */
static void check_phases(struct rank *rank) {
    for (int delay = SHORTEST_DELAY; !holds_on_both(rank, shows_a_late_sender(rank, delay));) {
        delay *= 2;
    }
    for (int delay = SHORTEST_DELAY; !holds_on_both(rank, shows_a_late_receiver(rank, delay));) {
        delay *= 2;
    }
}

static void run(void) {
    CHECK(mkdtemp(folder));
    run_job(&(struct job){.size = 2,
                          .hosts = "01",
                          .memory = MEMORY_DEVICE,
                          .workspace_bytes = MORE_THAN_ALL_BUFFERS,
                          .body = check_phases});
    CHECK(rmdir(folder) == 0);
}

static void over_tcp(void) {
    setenv("NCCL_NET", "Socket", 1);
    setenv("NCCL_SOCKET_NTHREADS", "0", 1);
    run();
}

static void over_a_plugin(void) {
    use_strict_plugin(12);
    run();
}

static void with_gpudirect(void) {
    use_gpudirect(12);
    has_gpudirect = true;
    run();
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(over_tcp),
        CASE(over_a_plugin),
        CASE(with_gpudirect),
    };
    return RUN_CASES(cases, argc, argv);
}
