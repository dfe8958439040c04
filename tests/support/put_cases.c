#include "support/put_cases.h"

#include "support/expect.h"
#include "support/gpu.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define WINDOW_BYTES (6 * MIB) /* the first part of the workspace; inputs follow */

/* How two ranks reach each other's windows. */
enum path {
    MAPPED,
    UNMAPPED, /* on one host */
    NETWORK
};

static enum memory memory_under_test;

static bool is_on_gpu(void) {
    return memory_is_for_gpu(memory_under_test);
}

/* Across the network, the last rank has a host to itself. */
static void run_on(enum path path, struct job job) {
    static const char hosts[] = "00000001";
    setenv("NCCL_P2P_LEVEL", "SYS", 1);
    setenv("NCCL_P2P_DISABLE", path == UNMAPPED ? "1" : "0", 1);
    if (path == UNMAPPED) {
        setenv("RONDO_GPU_SCHEDULE", "each", 0); /* or ranks on one GPU would keep peer access */
    }
    job.memory = path == UNMAPPED && !is_on_gpu() ? MEMORY_MALLOC : memory_under_test;
    job.hosts = path == NETWORK ? hosts + strlen(hosts) - job.size : NULL;
    job.workspace_bytes = 16 * MIB;
    run_job(&job);
}

static void run_on_each_path(struct job job) {
    run_on(MAPPED, job);
    run_on(NETWORK, job);
    run_on(UNMAPPED, job);
}

static rondo_window *register_window(const struct rank *rank) {
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, rank->workspace.base, WINDOW_BYTES, 0, &window));
    return window;
}

static char *inputs_of(const struct rank *rank) {
    return rank->workspace.base + WINDOW_BYTES;
}

static rondo_status put(const struct rank *rank, rondo_window *window, const char *input,
                        size_t bytes, int peer, size_t offset, int signal) {
    return rondo_put_signal(rank->comm, input, bytes, RONDO_UINT8, peer, window, offset, signal,
                            rank->stream);
}

static rondo_status wait_for(const struct rank *rank, int peer, int signal, int count) {
    return rondo_wait_signal(rank->comm, peer, signal, count, rank->stream);
}

static char pattern(int seed, size_t index) {
    return (char)(1 + (index * 7 + index / 251 + (size_t)seed * 31) % 100);
}

static void write_pattern(const struct rank *rank, char *to, size_t bytes, int seed) {
    char *data = malloc(bytes + 1);
    CHECK(data);
    for (size_t i = 0; i < bytes; i++) {
        data[i] = pattern(seed, i);
    }
    workspace_copy(&rank->workspace, to, data, bytes);
    free(data);
}

/* Once the stream has got here, the bytes must be the pattern's from its index `first` on. */
static void check_pattern(const struct rank *rank, size_t offset, size_t bytes, int seed,
                          size_t first) {
    char *found = malloc(bytes + 1);
    CHECK(found);
    rank_synchronize(rank);
    workspace_copy(&rank->workspace, found, rank->workspace.base + offset, bytes);
    for (size_t i = 0; i < bytes; i++) {
        CHECK_THAT(found[i] == pattern(seed, first + i), "byte %zu of %zu at %zu is %d, not %d", i,
                   bytes, offset, found[i], pattern(seed, first + i));
    }
    free(found);
}

/* `result` is the call's, which on a GPU returns before it fails. This aborts the communicator. */
static void check_fails_soon(struct rank *rank, rondo_status result, rondo_status expected,
                             const char *part) {
    if (result == RONDO_OK && is_on_gpu()) {
        CHECK_EVENTUALLY((result = rondo_comm_error(rank->comm)) != RONDO_OK);
    }
    CHECK_FAILS(result, expected, part);
    CHECK_OK(rondo_comm_abort(rank->comm));
    rank->comm = NULL;
    rank_synchronize(rank);
}

/* ---- Results ---- */

enum {
    BACKGROUND = 99 /* the seed of what no put should touch */
};

static void put_to_every_rank(struct rank *rank) {
    static const struct {
        size_t bytes;
        size_t from;
        size_t to;
    } shapes[] = {{1, 0, 3}, {41, 5, 1}, {4100, 4, 8}, {0, 0, 7}, {300 * KIB + 5, 3, 19}};
    const size_t region = 320 * KIB;
    write_pattern(rank, inputs_of(rank), region, rank->rank);
    rondo_window *window = register_window(rank);
    for (size_t i = 0; i < LENGTH(shapes); i++) {
        const size_t used = shapes[i].to + shapes[i].bytes;
        for (int peer = 0; peer < rank->size; peer++) {
            write_pattern(rank, rank->workspace.base + (size_t)peer * region, used + 32,
                          BACKGROUND);
        }
        /* ThreadSanitizer sees no order that passes through a peer, but does see this call's lock.
         */
        void *buffer;
        CHECK_OK(rondo_window_buffer(rank->comm, window, &buffer));
        rank_barrier(rank);
        CHECK_OK(rondo_group_start());
        for (int peer = 0; peer < rank->size; peer++) {
            CHECK_OK(put(rank, window, inputs_of(rank) + shapes[i].from, shapes[i].bytes, peer,
                         (size_t)rank->rank * region + shapes[i].to, 63));
        }
        for (int peer = 0; peer < rank->size; peer++) {
            CHECK_OK(wait_for(rank, peer, 63, 1));
        }
        CHECK_OK(rondo_group_end());
        for (int peer = 0; peer < rank->size; peer++) {
            const size_t start = (size_t)peer * region;
            check_pattern(rank, start, shapes[i].to, BACKGROUND, 0);
            check_pattern(rank, start + shapes[i].to, shapes[i].bytes, peer, shapes[i].from);
            check_pattern(rank, start + used, 32, BACKGROUND, used);
        }
    }
    CHECK_OK(rondo_window_deregister(rank->comm, window));
}

static void every_byte_lands_in_its_place(void) {
    run_on_each_path((struct job){.size = 3, .body = put_to_every_rank});
}

static void among_eight_ranks_of_two_threads_each(void) {
    run_on(MAPPED, (struct job){.size = 8, .threads_per_process = 2, .body = put_to_every_rank});
}

/*
 * Put i writes i into words i and i + 1, so one that is overtaken spoils the next word. The target
 * waits only for every so many, which have a signal of their own.
 */
static void put_in_order(struct rank *rank) {
    const uint32_t brief = is_on_gpu() ? 300 : 20000;
    const uint32_t count = getenv("TEST_LONG") ? 1000000 : brief;
    const uint32_t period = count / 20;
    uint32_t *words = calloc(2 * (size_t)count, sizeof *words);
    CHECK(words);
    for (uint32_t i = 0; i < 2 * count; i++) {
        words[i] = i / 2;
    }
    workspace_copy(&rank->workspace, inputs_of(rank), words, 2 * (size_t)count * sizeof *words);
    rondo_window *window = register_window(rank);
    for (uint32_t i = 0; i < count; i++) {
        const bool is_awaited = (i + 1) % period == 0;
        if (rank->rank == 0) {
            CHECK_OK(rondo_put_signal(rank->comm, inputs_of(rank) + i * 2 * sizeof *words, 2,
                                      RONDO_UINT32, 1, window, i * sizeof *words, is_awaited,
                                      rank->stream));
        } else if (is_awaited) {
            CHECK_OK(wait_for(rank, 0, 1, 1));
            rank_synchronize(rank);
            workspace_copy(&rank->workspace, words, rank->workspace.base, (i + 1) * sizeof *words);
            for (uint32_t place = 0; place <= i; place++) {
                CHECK_THAT(words[place] == place, "word %u is %u", place, words[place]);
            }
            test_report_progress();
        }
    }
    if (rank->rank == 1) {
        CHECK_OK(wait_for(rank, 0, 0, (int)(count - 20)));
    }
    free(words);
}

static void puts_keep_their_order(void) {
    run_on_each_path((struct job){.size = 2, .body = put_in_order});
}

/* The puts are more than a link, a socket or a GPU's ring holds. */
static void put_while_the_target_is_away(struct rank *rank) {
    const size_t bytes = 3 * MIB;
    const int count = is_on_gpu() ? 1 : 8;
    write_pattern(rank, inputs_of(rank), bytes, 5);
    rondo_window *window = register_window(rank);
    atomic_uint *hold = is_on_gpu() && rank->rank == 1 ? gpu_stream_hold(rank->stream) : NULL;
    rank_barrier(rank);
    for (int i = 0; rank->rank == 0 && i < count; i++) {
        CHECK_OK(put(rank, window, inputs_of(rank), bytes, 1, 16, 0));
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        CHECK_OK(wait_for(rank, 0, 0, count));
        if (hold) {
            atomic_store(hold, 1);
        }
        check_pattern(rank, 16, bytes, 5, 0);
    }
}

static void a_put_needs_no_call_of_its_target(void) {
    setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1", 1); /* so that no kernel of the target's can run */
    run_on_each_path((struct job){.size = 2, .body = put_while_the_target_is_away});
}

static void look_without_a_wait(struct rank *rank) {
    char byte = 0;
    write_pattern(rank, inputs_of(rank), 1, 8);
    workspace_copy(&rank->workspace, rank->workspace.base, &byte, 1);
    rondo_window *window = register_window(rank);
    CHECK_OK(put(rank, window, inputs_of(rank), 1, 1 - rank->rank, 0, 0));
    while (byte == 0) {
        sleep_milliseconds(1);
        workspace_copy(&rank->workspace, &byte, rank->workspace.base, 1);
    }
    CHECK_EQUAL(byte, pattern(8, 0));
    rank_synchronize(rank);
    rank_barrier(rank);
}

/* It races with the put on purpose. */
static void a_put_lands_without_a_wait(void) {
#ifdef __SANITIZE_THREAD__
    test_skip("it reads what a put is writing");
#endif
    run_on(NETWORK, (struct job){.size = 2, .body = look_without_a_wait});
}

/* The data goes round a ring, so each rank's put must come after its wait. */
static void pass_round_in_one_group(struct rank *rank) {
    enum {
        RANKS = 3,
        BYTES = 1000
    };
    rondo_comm *comms[RANKS];
    rondo_window *windows[RANKS];
    const int devices[RANKS] = {rank->device, rank->device, rank->device};
    struct workspace buffers[RANKS];
    CHECK_OK(rondo_comm_create_all(comms, RANKS, devices));
    CHECK_OK(rondo_group_start());
    for (int i = 0; i < RANKS; i++) {
        buffers[i] = i == 0 ? rank->workspace : workspace_new(memory_under_test, BYTES);
        CHECK_OK(rondo_window_register(comms[i], buffers[i].base, BYTES, 0, &windows[i]));
    }
    CHECK_OK(rondo_group_end());
    write_pattern(rank, inputs_of(rank), BYTES, 3);
    CHECK_OK(rondo_group_start());
    for (int i = RANKS - 1; i >= 0; i--) {
        if (i > 0) {
            CHECK_OK(rondo_wait_signal(comms[i], i - 1, 0, 1, rank->stream));
        }
        CHECK_OK(rondo_put_signal(comms[i], i == 0 ? inputs_of(rank) : buffers[i].base, BYTES,
                                  RONDO_INT8, (i + 1) % RANKS, windows[i], 0, 0, rank->stream));
    }
    CHECK_OK(rondo_wait_signal(comms[0], RANKS - 1, 0, 1, rank->stream));
    CHECK_OK(rondo_group_end());
    check_pattern(rank, 0, BYTES, 3, 0);
    for (int i = 0; i < RANKS; i++) {
        CHECK_OK(rondo_comm_destroy(comms[i]));
    }
    for (int i = 1; i < RANKS; i++) {
        workspace_free(&buffers[i]);
    }
}

static void one_thread_drives_several_ranks(void) {
    run_on(MAPPED, (struct job){.size = 1, .without_comm = true, .body = pass_round_in_one_group});
}

static void signal_beside_a_collective(struct rank *rank) {
    const int32_t own = rank->rank + 1;
    int32_t *sum = (int32_t *)rank->workspace.base;
    workspace_copy(&rank->workspace, sum, &own, sizeof own);
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_all_reduce(rank->comm, sum, sum, 1, RONDO_INT32, RONDO_SUM, rank->stream));
    for (int i = 0; i < 3; i++) {
        CHECK_OK(rondo_signal(rank->comm, 1 - rank->rank, 2, rank->stream));
    }
    CHECK_OK(wait_for(rank, 1 - rank->rank, 2, 2));
    CHECK_OK(wait_for(rank, 1 - rank->rank, 2, 1));
    CHECK_OK(rondo_group_end());
    rank_synchronize(rank);
    int32_t found;
    workspace_copy(&rank->workspace, &found, sum, sizeof found);
    CHECK_EQUAL(found, 3);
}

static void signals_need_no_window(void) {
    run_on_each_path((struct job){.size = 2, .body = signal_beside_a_collective});
}

static void try_bad_arguments(struct rank *rank) {
    const rondo_status bad = RONDO_ERROR_ARGUMENT;
    const char *input = inputs_of(rank);
    const int peer = 1 - rank->rank;
    const size_t room = 100 + (size_t)peer;
    rondo_window *window;
    CHECK_OK(rondo_window_register(rank->comm, rank->workspace.base, 100 + (size_t)rank->rank, 0,
                                   &window));
    CHECK_FAILS(put(rank, window, input, room + 1, peer, 0, 0), bad, "do not fit the window");
    CHECK_FAILS(put(rank, window, input, 1, peer, room, 0), bad, "do not fit the window");
    CHECK_FAILS(put(rank, window, input, 2, peer, SIZE_MAX, 0), bad, "do not fit the window");
    CHECK_FAILS(put(rank, NULL, input, 1, peer, 0, 0), bad, "window is NULL");
    CHECK_FAILS(put(rank, (rondo_window *)input, input, 1, peer, 0, 0), bad, "not a window");
    CHECK_FAILS(put(rank, window, NULL, 1, peer, 0, 0), bad, "is NULL");
    CHECK_FAILS(put(rank, window, input, 1, 2, 0, 0), bad, "peer is 2");
    CHECK_FAILS(put(rank, window, input, 1, peer, 0, RONDO_SIGNAL_COUNT), bad, "signal is 64");
    CHECK_FAILS(put(rank, window, rank->workspace.base, 8, rank->rank, 4, 0), bad, "overlaps");
    CHECK_FAILS(
        rondo_put_signal(rank->comm, input, SIZE_MAX, RONDO_INT32, peer, window, 0, 0, NULL), bad,
        "overflows");
    CHECK_FAILS(rondo_signal(rank->comm, -1, 0, rank->stream), bad, "peer is -1");
    CHECK_FAILS(wait_for(rank, peer, -1, 1), bad, "signal is -1");
    CHECK_FAILS(wait_for(rank, peer, 0, 0), bad, "at least 1");
    if (is_on_gpu()) {
        CHECK_FAILS(put(rank, window, (const char *)&room, 1, peer, 0, 0), bad,
                    "put_signal: input");
    }
    write_pattern(rank, inputs_of(rank), room, rank->rank);
    CHECK_OK(put(rank, window, input, room, peer, 0, 0));
    CHECK_OK(wait_for(rank, peer, 0, 1));
    check_pattern(rank, 0, 100 + (size_t)rank->rank, peer, 0);
}

static void a_put_outside_its_window_is_refused(void) {
    run_on(MAPPED, (struct job){.size = 2, .body = try_bad_arguments});
}

/* ---- Failures ---- */

/* Rank 1 stays silent, and the last rank dies after one put. */
static void wait_for_the_dead(struct rank *rank) {
    write_pattern(rank, inputs_of(rank), KIB, 2);
    rondo_window *window = register_window(rank);
    if (rank->rank == 2) {
        CHECK_OK(put(rank, window, inputs_of(rank), KIB, 0, 0, 0));
        rank_synchronize(rank);
        raise(SIGKILL);
    }
    int lost[3];
    int count = 0;
    CHECK_EVENTUALLY(rondo_comm_lost_ranks(rank->comm, lost, &count) == RONDO_OK &&
                     count == 1 + rank->rank);
    if (rank->rank == 1) {
        return;
    }
    CHECK_OK(wait_for(rank, 2, 0, 1));
    check_pattern(rank, 0, KIB, 2, 0);
    CHECK_OK(rondo_group_start());
    CHECK_OK(wait_for(rank, 1, 0, 1));
    CHECK_OK(wait_for(rank, 2, 0, 1));
    check_fails_soon(rank, rondo_group_end(), RONDO_ERROR_PEER, "rank 2 (");
}

static void a_wait_names_a_dead_peer_but_takes_what_it_had_sent(void) {
    run_on_each_path((struct job){.size = 3, .body = wait_for_the_dead, .dying_ranks = 4});
}

static void wait_too_long(struct rank *rank) {
    if (rank->rank == 1) {
        CHECK_OK(rondo_signal(rank->comm, 0, 5, rank->stream));
        rank_synchronize(rank);
    }
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_OK(rondo_comm_set_timeout(rank->comm, 0.1));
        check_fails_soon(rank, wait_for(rank, 1, 5, 3), RONDO_ERROR_TIMEOUT, "rank 1 (");
        CHECK_CONTAINS(rondo_last_error(), "more of signal 5)");
    }
    rank_barrier(rank);
}

static void a_wait_names_a_late_peer(void) {
    run_on(MAPPED, (struct job){.size = 2, .body = wait_too_long});
    run_on(NETWORK, (struct job){.size = 2, .body = wait_too_long});
}

static void wait_for_a_barrier(struct rank *rank) {
    const rondo_status result =
        rank->rank == 0 ? wait_for(rank, 1, 0, 1) : rondo_barrier(rank->comm, rank->stream);
    check_fails_soon(rank, result, RONDO_ERROR_MISMATCH, "waits in wait_signal");
}

static void a_deadlock_is_reported(void) {
    run_on(MAPPED, (struct job){.size = 2, .body = wait_for_a_barrier});
    run_on(NETWORK, (struct job){.size = 2, .body = wait_for_a_barrier});
}

static void *abort_soon(void *comm) {
    sleep_milliseconds(20);
    CHECK_OK(rondo_comm_abort(comm));
    return NULL;
}

/* Rank 1 aborts in a wait, while rank 0 keeps putting. */
static void abort_under_puts(struct rank *rank) {
    const size_t bytes = 256 * KIB;
    write_pattern(rank, inputs_of(rank), bytes, 1);
    rondo_window *window = register_window(rank);
    if (rank->rank == 0) {
        rondo_status status;
        while ((status = put(rank, window, inputs_of(rank), bytes, 1, 0, 0)) == RONDO_OK) {
            CHECK_EVENTUALLY(!is_on_gpu() || GPU_RESULT(cuStreamQuery, rank->stream) == 0 ||
                             rondo_comm_error(rank->comm) != RONDO_OK);
        }
        check_fails_soon(rank, status, RONDO_ERROR_PEER, "rank 1 (");
    } else {
        CHECK_OK(wait_for(rank, 0, 0, 1));
        rank_synchronize(rank);
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, abort_soon, rank->comm) == 0);
        const rondo_status status = wait_for(rank, 0, 1, 1);
        CHECK(status == RONDO_ERROR_ABORTED || (status == RONDO_OK && is_on_gpu()));
        pthread_join(thread, NULL);
        rank->comm = NULL;
        write_pattern(rank, rank->workspace.base, bytes, BACKGROUND);
    }
    rank_barrier(rank);
    if (rank->rank == 1) {
        check_pattern(rank, 0, bytes, BACKGROUND, 0);
    }
}

static void an_abort_ends_a_wait_and_all_writes_to_its_windows(void) {
    run_on_each_path((struct job){.size = 2, .body = abort_under_puts});
}

static void put_after_the_peer_has_left(struct rank *rank) {
    rondo_window *window = register_window(rank);
    if (rank->rank == 1) {
        return;
    }
    int lost[2];
    int count = 0;
    CHECK_EVENTUALLY(rondo_comm_lost_ranks(rank->comm, lost, &count) == RONDO_OK && count == 1);
    CHECK_OK(rondo_signal(rank->comm, 1, 0, rank->stream));
    rank_synchronize(rank);
    check_fails_soon(rank, put(rank, window, inputs_of(rank), 1, 1, 0, 0), RONDO_ERROR_PEER,
                     "needed it for put_signal");
}

static void only_a_bare_signal_may_go_to_a_rank_that_has_left(void) {
    run_on_each_path((struct job){.size = 2, .body = put_after_the_peer_has_left});
}

static void put_too_late(struct rank *rank) {
    rondo_window *window = register_window(rank);
    if (rank->rank == 1) {
        write_pattern(rank, rank->workspace.base, KIB, BACKGROUND);
        CHECK_OK(rondo_window_deregister(rank->comm, window));
    }
    rank_barrier(rank);
    if (rank->rank == 0) {
        CHECK_OK(put(rank, window, inputs_of(rank), KIB, 1, 0, 0));
    } else {
        check_fails_soon(rank, wait_for(rank, 0, 0, 1), RONDO_ERROR_MISMATCH,
                         "after its window was deregistered");
        check_pattern(rank, 0, KIB, BACKGROUND, 0);
    }
    rank_barrier(rank);
}

static void a_put_over_a_link_finds_its_window_gone(void) {
    run_on(NETWORK, (struct job){.size = 2, .body = put_too_late});
}

/* ---- Only on the host ---- */

/* For a read that is ordered by way of another process, which ThreadSanitizer cannot see. */
static __attribute__((no_sanitize("thread"))) char read_unwatched(const volatile char *byte) {
    return *byte;
}

static void put_as_requests(struct rank *rank) {
    char *unmapped = calloc(1, MIB);
    rondo_window *windows[2] = {register_window(rank)};
    CHECK_OK(rondo_window_register(rank->comm, unmapped, MIB, 0, &windows[1]));
    write_pattern(rank, inputs_of(rank), MIB, rank->rank);
    const int peer = 1 - rank->rank;
    rondo_request *request;
    CHECK_OK(rondo_group_start());
    CHECK_OK(rondo_barrier(rank->comm, NULL));
    CHECK_OK(put(rank, windows[1], inputs_of(rank), MIB, peer, 0, 0));
    CHECK_OK(rondo_group_end_async(&request));
    /* It could go directly, but must not overtake what is in the link. */
    CHECK_OK(put(rank, windows[0], inputs_of(rank), 100, peer, 0, 1));
    CHECK_OK(wait_for(rank, peer, 1, 1));
    CHECK_EQUAL(read_unwatched(&unmapped[MIB - 1]), pattern(peer, MIB - 1));
    check_pattern(rank, 0, 100, peer, 0);
    CHECK_OK(wait_for(rank, peer, 0, 1));
    CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    CHECK_OK(rondo_request_free(request));
    CHECK_OK(rondo_window_deregister(rank->comm, windows[1]));
    free(unmapped);
}

static void requests_and_both_kinds_of_window_keep_one_order(void) {
    run_on(MAPPED, (struct job){.size = 2, .body = put_as_requests});
}

/* ---- Only on GPUs ---- */

/* A replay puts, waits, and then lets the peer overwrite what has come. */
static void replay_an_exchange(struct rank *rank) {
    const size_t bytes = 200 * KIB;
    const int peer = 1 - rank->rank;
    rondo_window *window = register_window(rank);
    gpu_capture_begin(rank->stream);
    CHECK_OK(put(rank, window, inputs_of(rank), bytes, peer, 0, 0));
    CHECK_OK(wait_for(rank, peer, 0, 1));
    void *graph = gpu_capture_end(rank->stream);
    for (int round = 0; round < 3; round++) {
        write_pattern(rank, inputs_of(rank), bytes, 2 * round + rank->rank);
        GPU(cuGraphLaunch, graph, rank->stream);
        check_pattern(rank, 0, bytes, 2 * round + peer, 0);
        CHECK_OK(rondo_signal(rank->comm, peer, 0, rank->stream));
        CHECK_OK(wait_for(rank, peer, 0, 1));
    }
    rank_synchronize(rank);
    GPU(cuGraphExecDestroy, graph);
}

static void replays_take_turns_with_direct_calls(void) {
    run_on_each_path((struct job){.size = 2, .body = replay_an_exchange});
}

/* The next window would take the addresses at which rank 0 had mapped the first. */
static void replay_after_deregistering(struct rank *rank) {
    struct workspace other = workspace_new(memory_under_test, 16 * MIB);
    write_pattern(rank, inputs_of(rank), KIB, 1);
    rondo_window *window = register_window(rank);
    void *graph = NULL;
    if (rank->rank == 0) {
        gpu_capture_begin(rank->stream);
        CHECK_OK(put(rank, window, inputs_of(rank), KIB, 1, 0, 0));
        graph = gpu_capture_end(rank->stream);
        CHECK_OK(rondo_window_deregister(rank->comm, window));
    }
    CHECK_OK(rondo_window_register(rank->comm, other.base, KIB, 0, &window));
    if (rank->rank == 0) {
        GPU(cuGraphLaunch, graph, rank->stream);
        rank_synchronize(rank);
        GPU(cuGraphExecDestroy, graph);
    } else {
        CHECK_OK(wait_for(rank, 0, 0, 1));
        check_pattern(rank, 0, KIB, 1, 0);
    }
    CHECK_OK(rondo_window_deregister(rank->comm, window));
    rank_barrier(rank);
    workspace_free(&other);
}

static void a_graph_keeps_its_window_mapped(void) {
    run_on(MAPPED, (struct job){.size = 2, .body = replay_after_deregistering});
}

/* Both threads use the legacy stream, on which a wait that came first would hold up the put. */
static void wait_before_the_sibling_puts(struct rank *rank) {
    rondo_window *window = register_window(rank);
    write_pattern(rank, inputs_of(rank), KIB, 4);
    if (rank->rank == 1) {
        gpu_capture_begin(rank->stream);
        CHECK_OK(wait_for(rank, 0, 0, 1));
        GPU(cuGraphExecDestroy, gpu_capture_end(rank->stream)); /* so it takes no signal */
    }
    rank_barrier(rank);
    rank->stream = NULL;
    if (rank->rank == 0) {
        sleep_milliseconds(60);
        CHECK_OK(put(rank, window, inputs_of(rank), KIB, 1, 0, 0));
    } else {
        CHECK_OK(wait_for(rank, 0, 0, 1));
        check_pattern(rank, 0, KIB, 4, 0);
    }
}

static void threads_share_a_stream(void) {
    run_on(MAPPED, (struct job){.size = 2,
                                .threads_per_process = 2,
                                .shares_one_gpu = true,
                                .body = wait_before_the_sibling_puts});
}

static void wait_on_for_ever(struct rank *rank) {
    if (rank->rank == 0) {
        CHECK_OK(wait_for(rank, 1, 0, 1));
        enum {
            ASSERTION_FAILED = 710
        };
        CHECK_EQUAL(GPU_RESULT(cuStreamSynchronize, rank->stream), ASSERTION_FAILED);
        raise(SIGKILL); /* nothing can be freed in that context */
    }
}

static void a_failed_wait_never_lets_its_stream_go_on(void) {
    setenv("RONDO_HOLD_STREAMS", "0.05", 1);
    run_on(MAPPED, (struct job){.size = 2, .body = wait_on_for_ever, .dying_ranks = 1});
}

#define COMMON_CASES                                                                               \
    CASE(every_byte_lands_in_its_place), CASE(among_eight_ranks_of_two_threads_each),              \
        CASE(puts_keep_their_order), CASE(a_put_needs_no_call_of_its_target),                      \
        CASE(a_put_lands_without_a_wait), CASE(one_thread_drives_several_ranks),                   \
        CASE(signals_need_no_window), CASE(a_put_outside_its_window_is_refused),                   \
        CASE(a_wait_names_a_dead_peer_but_takes_what_it_had_sent), CASE(a_wait_names_a_late_peer), \
        CASE(a_deadlock_is_reported), CASE(an_abort_ends_a_wait_and_all_writes_to_its_windows),    \
        CASE(only_a_bare_signal_may_go_to_a_rank_that_has_left),                                   \
        CASE(a_put_over_a_link_finds_its_window_gone)

int run_put_cases(enum memory memory, int argc, char **argv) {
    static const struct test_case on_host[] = {
        COMMON_CASES,
        CASE(requests_and_both_kinds_of_window_keep_one_order),
    };
    static const struct test_case on_gpus[] = {
        COMMON_CASES,
        CASE(replays_take_turns_with_direct_calls),
        CASE(a_graph_keeps_its_window_mapped),
        CASE(threads_share_a_stream),
        CASE(a_failed_wait_never_lets_its_stream_go_on),
    };
    memory_under_test = memory;
    return is_on_gpu() ? RUN_CASES(on_gpus, argc, argv) : RUN_CASES(on_host, argc, argv);
}
