#include "support/keyed.h"

#include "support/process.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>

enum {
    USES_PER_KEY = 2,
    MOST_THREADS = 8,
    MOST_RANKS = 8,
    NAME_BYTES = 24
};

rondo_keyed *keyed_of(const struct rank *rank) {
    rondo_keyed *keyed;
    CHECK_OK(rondo_comm_keyed(rank->comm, &keyed));
    return keyed;
}

rondo_status finish(rondo_request *request) {
    const rondo_status status = rondo_request_wait(request, RONDO_NO_TIMEOUT, 0);
    rondo_request_free(request);
    return status;
}

rondo_request *submit_barrier(rondo_keyed *keyed, const char *name, const char *after) {
    rondo_key key = RONDO_KEY_INIT(name);
    key.after = &after;
    key.after_count = after != NULL;
    rondo_request *request;
    CHECK_OK(rondo_keyed_barrier(keyed, &key, NULL, &request));
    return request;
}

static unsigned draw(uint64_t *state, unsigned limit) {
    *state = *state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (unsigned)(*state >> 33) % limit;
}

struct storm_key {
    char name[NAME_BYTES];
    struct trial trials[USES_PER_KEY];
    rondo_request *requests[USES_PER_KEY];
    atomic_int callbacks;
};

struct submitter {
    const struct keyed_storm *storm;
    rondo_keyed *keyed;
    struct storm_key *keys;
    const int *order;
    int first; /* it takes every thread_count-th of the order */
    uint64_t random;
};

/* Few enough classes that many are fused, and now and then one too large for that. */
static struct trial_shape draw_shape(uint64_t *shared, uint64_t *own, const struct rank *rank,
                                     bool allows_premul) {
    static const rondo_type types[] = {RONDO_FLOAT32, RONDO_BFLOAT16, RONDO_INT8};
    struct trial_shape shape = {.kind = draw(shared, TRIAL_KIND_COUNT)};
    shape.kind = shape.kind == TRIAL_SHIFT ? TRIAL_ALL_REDUCE : shape.kind;
    shape.type = types[draw(shared, LENGTH(types))];
    shape.op = draw(shared, 4) ? RONDO_SUM : (int)draw(shared, RONDO_AVG + 1 + allows_premul);
    shape.count = draw(shared, 64) ? draw(shared, 70) : 66000 / (unsigned)rank->size;
    shape.root = (int)draw(shared, 2) * (rank->size - 1);
    shape.seed = draw(shared, 1000);
    shape.in_place = draw(own, 2);
    shape.misalignment = draw(own, 3);
    return shape;
}

static void count_callback(rondo_status status, void *callbacks) {
    CHECK_OK(status);
    atomic_fetch_add((atomic_int *)callbacks, 1);
}

/* A key depends only on those with lower numbers, so there is no cycle. */
static void *submit_share(void *argument) {
    struct submitter *self = argument;
    for (int i = self->first; i < self->storm->key_count; i += self->storm->thread_count) {
        const int number = self->order[i];
        struct storm_key *entry = &self->keys[number];
        for (int use = 0; use < USES_PER_KEY; use++) {
            const char *after = self->keys[draw(&self->random, (unsigned)number + 1)].name;
            rondo_key key = RONDO_KEY_INIT(entry->name);
            key.after = &after;
            key.after_count = after != entry->name && draw(&self->random, 8) == 0;
            key.priority = draw(&self->random, 16) ? 0 : (int)draw(&self->random, 5) - 2;
            /* The flag is a lie, on which the ranks often differ, and must do no harm. */
            key.flags = draw(&self->random, 8) ? RONDO_KEY_ONCE : 0;
            entry->requests[use] = trial_submit(&entry->trials[use], self->keyed, &key);
            CHECK_OK(rondo_request_set_callback(entry->requests[use], count_callback,
                                                &entry->callbacks));
        }
        if (draw(&self->random, 32) == 0) {
            sleep_milliseconds((int)draw(&self->random, 4));
        }
    }
    return NULL;
}

static void submit_from_threads(struct submitter first, struct rank *rank, struct trial *ordinary) {
    struct submitter submitters[MOST_THREADS];
    pthread_t threads[MOST_THREADS];
    const int thread_count = first.storm->thread_count;
    CHECK(thread_count <= MOST_THREADS);
    for (int i = 0; i < thread_count; i++) {
        submitters[i] = first;
        submitters[i].first = i;
        submitters[i].random += (uint64_t)i;
        CHECK(pthread_create(&threads[i], NULL, submit_share, &submitters[i]) == 0);
    }
    for (int i = 0; rank->comm && i < 10; i++) {
        CHECK_OK(trial_issue(ordinary, rank->stream));
    }
    for (int i = 0; i < thread_count; i++) {
        pthread_join(threads[i], NULL);
    }
}

void keyed_storm_run(struct rank *rank, rondo_keyed *keyed, const struct keyed_storm *storm) {
    uint64_t shared = storm->seed;
    uint64_t own = storm->seed * 1000 + (uint64_t)rank->rank;
    struct storm_key *keys = calloc((size_t)storm->key_count, sizeof *keys);
    int *order = calloc((size_t)storm->key_count, sizeof *order);
    CHECK(keys && order);
    rank->workspace.used = 0;
    for (int i = 0; i < storm->key_count; i++) {
        snprintf(keys[i].name, sizeof keys[i].name, "layer %d", i);
        for (int use = 0; use < USES_PER_KEY; use++) {
            const bool allows_premul = rank->comm && storm->thread_count == 1;
            keys[i].trials[use] =
                trial_prepare(rank, draw_shape(&shared, &own, rank, allows_premul));
        }
        const unsigned place = draw(&own, (unsigned)i + 1);
        order[i] = order[place];
        order[place] = i;
    }
    struct trial ordinary =
        trial_prepare(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 300});
    submit_from_threads((struct submitter){storm, keyed, keys, order, 0, own}, rank, &ordinary);

    for (int i = 0; i < storm->key_count; i++) {
        for (int use = 0; use < USES_PER_KEY; use++) {
            CHECK_OK(finish(keys[i].requests[use]));
            trial_verify(&keys[i].trials[use]);
        }
        CHECK_EVENTUALLY(atomic_load(&keys[i].callbacks) == USES_PER_KEY);
    }
    if (rank->comm) {
        rank_synchronize(rank);
        trial_verify(&ordinary);
    }
    free(ordinary.before);
    free(keys);
    free(order);
}

void keyed_storm_body(struct rank *rank) {
    struct keyed_storm storm = *(const struct keyed_storm *)rank->argument;
    for (int pass = 0; pass < 2; pass++, storm.seed++) {
        keyed_storm_run(rank, keyed_of(rank), &storm);
    }
}

/* Rank r has r + 1 values for everyone, and sends to rank p the first (r + p) % (r + 2) of them. */
void keyed_uneven_body(struct rank *rank) {
    CHECK(rank->size <= MOST_RANKS);
    const size_t n = (size_t)rank->size;
    const size_t me = (size_t)rank->rank;
    int values[MOST_RANKS];
    size_t gathered_counts[MOST_RANKS];
    size_t sent[MOST_RANKS];
    size_t received[MOST_RANKS];
    const size_t from_the_start[MOST_RANKS] = {0};
    for (size_t peer = 0; peer < n; peer++) {
        values[peer] = (int)(100 * me + peer);
        gathered_counts[peer] = peer + 1;
        sent[peer] = (me + peer) % (me + 2);
        received[peer] = (me + peer) % (peer + 2);
    }
    int outputs[2][MOST_RANKS * MOST_RANKS];
    char *input = workspace_take(&rank->workspace, sizeof values);
    char *output = workspace_take(&rank->workspace, sizeof outputs);
    workspace_copy(&rank->workspace, input, values, n * sizeof *values);

    rondo_keyed *keyed = keyed_of(rank);
    rondo_request *requests[2];
    for (size_t i = 0; i < 2; i++) {
        const bool gathers = (i + me) % 2;
        const rondo_key key = RONDO_KEY_INIT(gathers ? "gather" : "exchange");
        CHECK_OK(gathers ? rondo_keyed_all_gather_v(keyed, &key, input, output, gathered_counts,
                                                    NULL, RONDO_INT32, rank->stream, &requests[i])
                         : rondo_keyed_all_to_all_v(keyed, &key, input, sent, from_the_start,
                                                    output + sizeof outputs[0], received, NULL,
                                                    RONDO_INT32, rank->stream, &requests[i]));
    }
    CHECK_OK(finish(requests[0]));
    CHECK_OK(finish(requests[1]));
    workspace_copy(&rank->workspace, outputs, output, sizeof outputs);
    for (size_t which = 0; which < 2; which++) {
        const int *next = outputs[which];
        for (size_t peer = 0; peer < n; peer++) {
            for (size_t i = 0; i < (which ? received : gathered_counts)[peer]; i++) {
                CHECK_EQUAL(*next++, 100 * peer + i);
            }
        }
    }
}

static void check_keyed_sum(struct rank *rank) {
    struct trial trial =
        trial_prepare(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 100});
    CHECK_OK(finish(trial_submit(&trial, keyed_of(rank), &(rondo_key)RONDO_KEY_INIT("sum"))));
    trial_verify(&trial);
}

/* The first abort comes before rank 0 has submitted anything. */
void keyed_abort_and_reset_body(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    for (int pass = 0; pass < 3; pass++) {
        const bool aborts = rank->rank == pass % rank->size;
        const rondo_status expected = aborts ? RONDO_ERROR_ABORTED : RONDO_ERROR_PEER;
        const rondo_key key = RONDO_KEY_INIT(aborts ? "left" : "right");
        rondo_request *lonely = NULL;
        if (!aborts || pass > 0) {
            CHECK_OK(rondo_keyed_barrier(keyed, &key, rank->stream, &lonely));
        }
        rank_barrier(rank);
        if (aborts) {
            CHECK_OK(rondo_keyed_abort(keyed, "the loss is NaN"));
            CHECK_OK(rondo_keyed_abort(keyed, "a later reason"));
        }
        if (lonely) {
            CHECK_FAILS(finish(lonely), expected, "aborted: the loss is NaN");
            CHECK_CONTAINS(rondo_last_error(), aborts ? "key \"left\": " : "key \"right\": rank ");
        }
        rondo_request *refused;
        CHECK_FAILS(rondo_keyed_barrier(keyed, &key, rank->stream, &refused), expected,
                    "the loss is NaN");
        CHECK(!refused);
        CHECK_FAILS(rondo_keyed_error(keyed), expected, "the loss is NaN");
        trial_run(rank, (struct trial_shape){.type = RONDO_FLOAT32, .count = 10});

        CHECK_OK(rondo_keyed_reset(keyed));
        CHECK_OK(rondo_keyed_error(keyed));
        check_keyed_sum(rank);
        rank_barrier(rank);
    }
}

static void await_no_keyed_threads(struct rank *rank) {
    CHECK_EVENTUALLY(count_threads_named("rondo-keyed") == 0);
    rank_barrier(rank);
}

/* Each step begins with no keyed thread on any rank. */
void keyed_idle_body(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    for (int pass = 0; pass < 2; pass++) {
        check_keyed_sum(rank);
        await_no_keyed_threads(rank);
    }
    if (rank->rank == 0) {
        CHECK_OK(rondo_keyed_abort(keyed, "enough"));
    }
    CHECK_EVENTUALLY(rondo_keyed_error(keyed) != RONDO_OK);
    CHECK_CONTAINS(rondo_last_error(), "aborted: enough");
    await_no_keyed_threads(rank);
    CHECK_OK(rondo_keyed_reset(keyed));
    await_no_keyed_threads(rank);
    check_keyed_sum(rank);
    await_no_keyed_threads(rank);
}

static void *reset(void *keyed) {
    CHECK_OK(rondo_keyed_reset(keyed));
    return NULL;
}

/* A reset waits for callbacks, so this one keeps the first under way while the others begin. */
static void linger(rondo_status status, void *context) {
    (void)status;
    (void)context;
    sleep_milliseconds(50);
}

void keyed_reset_from_threads(struct rank *rank, rondo_keyed *keyed) {
    CHECK_OK(finish(submit_barrier(keyed, "before", NULL)));
    rondo_request *request = submit_barrier(keyed, "pending", "never");
    CHECK_OK(rondo_request_set_callback(request, linger, NULL));
    rank_barrier(rank);
    pthread_t threads[3];
    for (size_t i = 0; i < LENGTH(threads); i++) {
        if (rank->rank == 0) {
            CHECK(pthread_create(&threads[i], NULL, reset, keyed) == 0);
        } else {
            reset(keyed);
        }
    }
    for (size_t i = 0; rank->rank == 0 && i < LENGTH(threads); i++) {
        CHECK(pthread_join(threads[i], NULL) == 0);
    }
    CHECK(finish(request) > RONDO_IN_PROGRESS);
    request = submit_barrier(keyed, "after", NULL);
    CHECK_OK(rondo_request_wait(request, 30, 0));
    rondo_request_free(request);
}
