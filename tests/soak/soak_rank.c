/* A rank of the soak: it runs a seeded mix of checked operations until one fails. */
#include "soak.h"
#include "support/expect.h"
#include "support/process.h"
#include "support/scenarios.h"

#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    BUFFER_COUNT_BITS = 20,
    BUFFER_COUNT = 1 << BUFFER_COUNT_BITS,
    BUFFER_BYTES = BUFFER_COUNT * sizeof(uint32_t),
    STEPS_BETWEEN_VOTES = 8
};

struct worker {
    rondo_comm *comm;
    int rank;
    int size;
    uint64_t draws; /* of this rank alone */
    /* Of the present step. A buffer has room for `size` blocks of `count` elements. */
    uint32_t *input;
    uint32_t *output;
    size_t count;
    int root;
    uint32_t salt;
};

/* Element `index` of a rank's input. It is cheap, so that ranks spend their time in the library. */
static uint32_t value_of(const struct worker *worker, int rank, size_t index) {
    return (worker->salt + (uint32_t)index) * (uint32_t)(2 * rank + 1);
}

static void fill(const struct worker *worker, size_t count) {
    for (size_t i = 0; i < count; i++) {
        worker->input[i] = value_of(worker, worker->rank, i);
    }
}

static void check_copy(const struct worker *worker, int block, int source, size_t from) {
    const uint32_t *output = worker->output + (size_t)block * worker->count;
    for (size_t i = 0; i < worker->count; i++) {
        CHECK_THAT(output[i] == value_of(worker, source, from + i),
                   "rank %d got a wrong element %zu from rank %d", worker->rank, i, source);
    }
}

/* The first n odd numbers add up to n squared. */
static void check_sum(const struct worker *worker, size_t from, size_t count) {
    const uint32_t factor = (uint32_t)(worker->size * worker->size);
    for (size_t i = 0; i < count; i++) {
        CHECK_THAT(worker->output[i] == value_of(worker, 0, from + i) * factor,
                   "rank %d got a wrong sum at element %zu of %zu", worker->rank, i, count);
    }
}

static size_t whole_count(const struct worker *worker) {
    return worker->count * (size_t)worker->size;
}

static rondo_status all_reduce(const struct worker *worker) {
    const size_t count = whole_count(worker);
    fill(worker, count);
    const rondo_status status = rondo_all_reduce(worker->comm, worker->input, worker->output, count,
                                                 RONDO_UINT32, RONDO_SUM, NULL);
    if (status == RONDO_OK) {
        check_sum(worker, 0, count);
    }
    return status;
}

static rondo_status all_reduce_in_place(const struct worker *worker) {
    struct worker in_place = *worker;
    in_place.output = in_place.input;
    return all_reduce(&in_place);
}

static rondo_status reduce_scatter(const struct worker *worker) {
    fill(worker, whole_count(worker));
    const rondo_status status = rondo_reduce_scatter(worker->comm, worker->input, worker->output,
                                                     worker->count, RONDO_UINT32, RONDO_SUM, NULL);
    if (status == RONDO_OK) {
        check_sum(worker, (size_t)worker->rank * worker->count, worker->count);
    }
    return status;
}

static rondo_status reduce(const struct worker *worker) {
    fill(worker, worker->count);
    const rondo_status status =
        rondo_reduce(worker->comm, worker->input, worker->output, worker->count, RONDO_UINT32,
                     RONDO_SUM, worker->root, NULL);
    if (status == RONDO_OK && worker->rank == worker->root) {
        check_sum(worker, 0, worker->count);
    }
    return status;
}

static rondo_status broadcast(const struct worker *worker) {
    fill(worker, worker->count);
    const rondo_status status = rondo_broadcast(worker->comm, worker->input, worker->output,
                                                worker->count, RONDO_UINT32, worker->root, NULL);
    if (status == RONDO_OK) {
        check_copy(worker, 0, worker->root, 0);
    }
    return status;
}

static rondo_status all_gather(const struct worker *worker) {
    fill(worker, worker->count);
    const rondo_status status = rondo_all_gather(worker->comm, worker->input, worker->output,
                                                 worker->count, RONDO_UINT32, NULL);
    for (int source = 0; status == RONDO_OK && source < worker->size; source++) {
        check_copy(worker, source, source, 0);
    }
    return status;
}

static rondo_status all_to_all(const struct worker *worker) {
    fill(worker, whole_count(worker));
    const rondo_status status = rondo_all_to_all(worker->comm, worker->input, worker->output,
                                                 worker->count, RONDO_UINT32, NULL);
    for (int source = 0; status == RONDO_OK && source < worker->size; source++) {
        check_copy(worker, source, source, (size_t)worker->rank * worker->count);
    }
    return status;
}

static rondo_status shift_in_a_group(const struct worker *worker) {
    const int to = (worker->rank + worker->root) % worker->size;
    const int from = (worker->rank + worker->size - worker->root) % worker->size;
    fill(worker, worker->count);
    rondo_group_start();
    rondo_send(worker->comm, worker->input, worker->count, RONDO_UINT32, to, NULL);
    rondo_barrier(worker->comm, NULL);
    rondo_recv(worker->comm, worker->output, worker->count, RONDO_UINT32, from, NULL);
    const rondo_status status = rondo_group_end();
    if (status == RONDO_OK) {
        check_copy(worker, 0, from, 0);
    }
    return status;
}

static rondo_status pass_down_the_line(const struct worker *worker) {
    if (worker->rank > 0) {
        const rondo_status status = rondo_recv(worker->comm, worker->output, worker->count,
                                               RONDO_UINT32, worker->rank - 1, NULL);
        if (status != RONDO_OK) {
            return status;
        }
        check_copy(worker, 0, worker->rank - 1, 0);
    }
    if (worker->rank == worker->size - 1) {
        return RONDO_OK;
    }
    fill(worker, worker->count);
    return rondo_send(worker->comm, worker->input, worker->count, RONDO_UINT32, worker->rank + 1,
                      NULL);
}

/* Every rank ends in the barrier, so that none waits in the parent for one that the child failed.
 */
static rondo_status all_reduce_in_a_split(const struct worker *worker) {
    struct worker child = *worker;
    rondo_status in_child = rondo_comm_split(worker->comm, 0, worker->rank, &child.comm, NULL);
    if (in_child == RONDO_OK) {
        in_child = all_reduce(&child);
        rondo_comm_destroy(child.comm);
    }
    const rondo_status status = rondo_barrier(worker->comm, NULL);
    CHECK_THAT(status != RONDO_OK || in_child == RONDO_OK, "only the child failed: %s",
               rondo_last_error());
    return status;
}

static rondo_status (*const steps[])(const struct worker *) = {
    all_reduce, all_reduce_in_place, reduce_scatter,     reduce,     broadcast,
    all_gather, shift_in_a_group,    pass_down_the_line, all_to_all, all_reduce_in_a_split};

/* All ranks draw the same steps, but each chooses its own kinds of memory. */
static rondo_status work(struct round *round, struct worker *worker, uint32_t *buffers[2][2]) {
    uint64_t common = series_of(round->seed, SERIES_STEPS);
    rondo_status status = RONDO_OK;
    int finish = 0;
    while (status == RONDO_OK && !finish) {
        for (int i = 0; status == RONDO_OK && i < STEPS_BETWEEN_VOTES; i++) {
            const uint64_t scale = BUFFER_COUNT >> random_below(&common, BUFFER_COUNT_BITS);
            worker->count = 1 + random_below(&common, scale - 1) / (size_t)worker->size;
            worker->count -= whole_count(worker) > BUFFER_COUNT;
            worker->root = (int)random_below(&common, (uint64_t)worker->size);
            worker->salt = (uint32_t)random_below(&common, UINT32_MAX);
            worker->input = buffers[0][random_below(&worker->draws, 2)];
            worker->output = buffers[1][random_below(&worker->draws, 2)];
            status = steps[random_below(&common, LENGTH(steps))](worker);
        }
        if (status == RONDO_OK) {
            finish = atomic_load(&round->should_finish);
            status =
                rondo_all_reduce(worker->comm, &finish, &finish, 1, RONDO_INT32, RONDO_MIN, NULL);
        }
    }
    return status;
}

static int64_t processor_time(void) {
    struct timespec used;
    clock_gettime(CLOCK_PROCESS_CPUTIME_ID, &used);
    return used.tv_sec * SECOND + used.tv_nsec;
}

static rondo_status meet_a_late_rank(struct round *round, const struct worker *worker) {
    if (worker->rank == round->victim) {
        clock_sleep(round->duration);
    }
    const int64_t began = clock_now();
    const int64_t used = processor_time();
    const rondo_status status = rondo_barrier(worker->comm, NULL);
    round->reports[worker->rank].share_of_core =
        (double)(processor_time() - used) / (double)(clock_now() - began);
    return status;
}

static void set_timeouts(const struct round *round) {
    char seconds[32];
    snprintf(seconds, sizeof seconds, "%.3f", round->timeout_ms / 1000.0);
    const bool freezes = round->fault == FAULT_FREEZE;
    const bool may_go_missing = round->strikes_at_start_up && fault_kills(round->fault);
    setenv("RONDO_TIMEOUT", freezes ? seconds : "0", 1);
    setenv("RONDO_INIT_TIMEOUT", freezes || may_go_missing ? seconds : "0", 1);
}

static void enter_host(const struct round *round, int rank) {
    char name[32];
    snprintf(name, sizeof name, "soak-%d", host_of(round, rank));
    setenv("NCCL_HOSTID", name, 1);
}

void soak_rank_main(struct round *round, int rank) {
    struct report *report = &round->reports[rank];
    const int descriptors = count_descriptors();
    set_timeouts(round);
    enter_host(round, rank);
    if (!atomic_load(&round->has_id)) {
        CHECK_OK(rondo_unique_id_create(&round->id));
        atomic_store(&round->has_id, true);
    }
    uint32_t *buffers[2][2];
    for (int i = 0; i < 2; i++) {
        buffers[i][0] = malloc(BUFFER_BYTES);
        CHECK(buffers[i][0]);
        CHECK_OK(rondo_mem_alloc((void **)&buffers[i][1], BUFFER_BYTES, RONDO_DEVICE_HOST));
    }

    struct worker worker = {.rank = rank,
                            .size = round->size,
                            .draws = series_of(round->seed, SERIES_FIRST_RANK + rank)};
    clock_sleep((int64_t)random_below(&worker.draws, 3 * MILLISECOND));
    report->status =
        rondo_comm_create(&worker.comm, &round->id, rank, round->size, RONDO_DEVICE_HOST, NULL);
    if (report->status == RONDO_OK) {
        atomic_store(&report->stage, STAGE_WORKING);
        report->status = round->fault == FAULT_LATENESS ? meet_a_late_rank(round, &worker)
                                                        : work(round, &worker, buffers);
    }
    report->failed_at = clock_now();
    snprintf(report->text, sizeof report->text, "%s", rondo_last_error());

    const bool aborts = report->status != RONDO_OK && rank % 2;
    CHECK_OK(aborts ? rondo_comm_abort(worker.comm) : rondo_comm_destroy(worker.comm));
    for (int i = 0; i < 2; i++) {
        free(buffers[i][0]);
        CHECK_OK(rondo_mem_free(buffers[i][1]));
    }
    atomic_store(&report->stage, STAGE_REPORTED);
    /* An abstract socket lasts only as long as a descriptor for it, so this finds those too. */
    check_nothing_is_held(descriptors);
    while (!atomic_load(&round->may_exit)) {
        clock_sleep(MILLISECOND);
    }
    exit(0);
}
