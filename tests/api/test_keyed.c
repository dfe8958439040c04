/* Keyed collectives on the host: their results, and the order in which they run. */
#include "support/capture.h"
#include "support/keyed.h"
#include "support/namespaces.h"
#include "support/process.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

static void storm(int size, int threads_per_process, struct keyed_storm shape) {
    run_job(&(struct job){.size = size,
                          .threads_per_process = threads_per_process,
                          .body = keyed_storm_body,
                          .argument = &shape});
}

static void random_orders_from_one_thread(void) {
    for (int size = 1; size <= 3; size++) {
        storm(size, 1, (struct keyed_storm){.seed = 10 * (uint64_t)size, 120, 1});
    }
}

static void random_orders_from_several_threads(void) {
    for (int size = 2; size <= 8; size++) {
        storm(size, size % 2 ? 1 : 2, (struct keyed_storm){.seed = 100 * (uint64_t)size, 40, 3});
    }
}

static void storm_on_hosts(void (*enter_host)(char host)) {
    static const char *const layouts[] = {"01", "01201", "00112233"};
    for (size_t i = 0; i < LENGTH(layouts); i++) {
        run_job(&(struct job){.size = (int)strlen(layouts[i]),
                              .hosts = layouts[i],
                              .enter_host = enter_host,
                              .body = keyed_storm_body,
                              .argument = &(struct keyed_storm){1000 * (i + 1), 30, 2}});
    }
}

static void random_orders_across_hosts(void) {
    storm_on_hosts(NULL);
}

static void random_orders_across_namespaces(void) {
    hosts_make("0123");
    storm_on_hosts(hosts_enter);
}

static void count_messages(struct rank *rank) {
    enum {
        KEYS = 1000
    };
    static struct trial trials[KEYS];
    static rondo_request *requests[KEYS];
    const char *gate = "gate";
    for (int i = 0; i < KEYS; i++) {
        const rondo_type type = i % 2 ? RONDO_FLOAT32 : RONDO_BFLOAT16;
        trials[i] = trial_prepare(
            rank, (struct trial_shape){.type = type, .count = 9, .seed = (uint64_t)i});
    }
    for (int i = 0; i < KEYS; i++) {
        char name[16];
        snprintf(name, sizeof name, "%d", i);
        requests[i] = trial_submit(&trials[i], keyed_of(rank),
                                   &(rondo_key){sizeof(rondo_key), name, &gate, 1, 0, 0});
    }
    CHECK_OK(finish(submit_barrier(keyed_of(rank), gate, NULL)));
    for (int i = 0; i < KEYS; i++) {
        CHECK_OK(finish(requests[i]));
        trial_verify(&trials[i]);
    }
    const struct capture capture = capture_begin(STDERR_FILENO);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    long messages = 0;
    for (const char *next = capture_end(capture); (next = strstr(next, " sent ")); next++) {
        messages += strtol(next + strlen(" sent "), NULL, 10);
    }
    CHECK_THAT(messages > 0 && messages < KEYS / 2, "%ld messages were sent", messages);
}

static void small_operations_share_messages(void) {
    setenv("RONDO_LOG", "info", 1);
    run_job(&(struct job){.size = 2, .hosts = "01", .body = count_messages});
}

static void uneven_counts(void) {
    run_job(&(struct job){.size = 4, .body = keyed_uneven_body});
}

/* The order in which keys with one-letter names complete. */
static struct {
    char letters[16];
    atomic_size_t count;
} launches;

static void note_launch(rondo_status status, void *name) {
    CHECK_OK(status);
    launches.letters[atomic_load(&launches.count)] = *(char *)name;
    atomic_fetch_add(&launches.count, 1);
}

static void submit_noted(rondo_keyed *keyed, char *name, const char *after, int priority) {
    const rondo_key key = {sizeof key, name, &after, after != NULL, priority, 0};
    rondo_request *request;
    CHECK_OK(rondo_keyed_barrier(keyed, &key, NULL, &request));
    CHECK_OK(rondo_request_set_callback(request, note_launch, name));
    rondo_request_free(request);
}

/* Everything waits for the gate, so it all becomes ready at one moment. */
static void open_gate_and_expect(struct rank *rank, const char *order) {
    CHECK_OK(finish(submit_barrier(keyed_of(rank), "gate", NULL)));
    CHECK_EVENTUALLY(atomic_load(&launches.count) == strlen(order));
    CHECK_CONTAINS(launches.letters, order);
}

static void prioritise(struct rank *rank) {
    static const int priorities[3][4] = {{-5, 0, 1, 0}, {-7, 9, 0, 0}, {-6, -9, 0, 4}};
    static char names[4][2] = {"a", "b", "c", "d"};
    for (int i = 0; i < 4; i++) {
        const int which = (i + rank->rank) % 4;
        submit_noted(keyed_of(rank), names[which], "gate", priorities[rank->rank][which]);
    }
    open_gate_and_expect(rank, "bdca");
}

static void the_highest_priority_of_any_rank_counts(void) {
    run_job(&(struct job){.size = 3, .body = prioritise});
}

static atomic_bool worker_is_held;

static void hold_worker(rondo_status status, void *unused) {
    (void)unused;
    CHECK_OK(status);
    atomic_store(&worker_is_held, true);
    CHECK_EVENTUALLY(!atomic_load(&worker_is_held));
}

/* The backlog is more than a round usually announces. */
static void overtake_backlog(struct rank *rank) {
    rondo_request *holder = submit_barrier(keyed_of(rank), "holder", "start");
    CHECK_OK(rondo_request_set_callback(holder, hold_worker, NULL));
    rondo_request_free(holder);
    rondo_request_free(submit_barrier(keyed_of(rank), "start", NULL));
    CHECK_EVENTUALLY(atomic_load(&worker_is_held));

    static char plain[] = "p";
    static char urgent[] = "u";
    submit_noted(keyed_of(rank), plain, NULL, 0);
    for (int i = 0; i < 1000; i++) {
        rondo_request_free(submit_barrier(keyed_of(rank), "backlog", NULL));
    }
    submit_noted(keyed_of(rank), urgent, NULL, 1);
    atomic_store(&worker_is_held, false);
    open_gate_and_expect(rank, "up");
}

static void an_urgent_key_overtakes_a_backlog(void) {
    run_job(&(struct job){.size = 2, .body = overtake_backlog});
}

/* Each rank knows one link of the chain, and the priorities pull the other way. */
static void depend(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    submit_noted(keyed, "a", rank->rank == 0 ? "b" : "gate", 3);
    submit_noted(keyed, "b", rank->rank == 1 ? "c" : "gate", 2);
    submit_noted(keyed, "c", rank->rank == 2 ? "d" : "gate", 1);
    submit_noted(keyed, "d", "gate", 0);
    open_gate_and_expect(rank, "dcba");
}

static void every_ranks_dependencies_hold(void) {
    run_job(&(struct job){.size = 3, .body = depend});
}

static void depend_on_latest_use(struct rank *rank) {
    rondo_keyed *keyed = keyed_of(rank);
    CHECK_OK(finish(submit_barrier(keyed, "a", NULL)));
    CHECK_OK(finish(submit_barrier(keyed, "after a use that is over", "a")));
    CHECK_OK(finish(submit_barrier(keyed, "a", "a")));

    submit_noted(keyed, "a", "gate", 0);
    submit_noted(keyed, "b", "a", 2);
    submit_noted(keyed, "a", NULL, 1);
    open_gate_and_expect(rank, "aba");
}

static void a_dependency_means_the_latest_use(void) {
    run_job(&(struct job){.size = 2, .body = depend_on_latest_use});
}

/* Each step sums the result of the one before, in place: by reusing a key, or by a chain of keys.
 */
static void feed_results_forward(struct rank *rank) {
    enum {
        STEPS = 24
    };
    rondo_keyed *keyed = keyed_of(rank);
    int64_t values[2] = {1, 1};
    rondo_request *requests[2 * STEPS];
    char previous[16] = "gate";
    for (int step = 0; step < STEPS; step++) {
        char name[16];
        snprintf(name, sizeof name, "step %d", step);
        const char *after[] = {previous, "gate"};
        const rondo_key keys[] = {{sizeof(rondo_key), name, after, 1, 0, 0},
                                  {sizeof(rondo_key), "again", after + 1, 1, step, 0}};
        for (int i = 0; i < 2; i++) {
            CHECK_OK(rondo_keyed_all_reduce(keyed, &keys[i], &values[i], &values[i], 1, RONDO_INT64,
                                            RONDO_SUM, NULL, &requests[2 * step + i]));
        }
        memcpy(previous, name, sizeof name);
    }
    CHECK_OK(finish(submit_barrier(keyed, "gate", NULL)));
    for (size_t i = 0; i < LENGTH(requests); i++) {
        CHECK_OK(finish(requests[i]));
    }
    CHECK_EQUAL(values[0], 1 << STEPS);
    CHECK_EQUAL(values[1], 1 << STEPS);
}

static void fusion_keeps_dependent_operations_apart(void) {
    run_job(&(struct job){.size = 2, .body = feed_results_forward});
}

/* More announcements than one round holds, in a chain too long to recurse along. */
static void submit_long_chain(struct rank *rank) {
    const int length = 8000;
    rondo_keyed *keyed = keyed_of(rank);
    for (int i = 0; i < length; i++) {
        const int link = rank->rank ? i : length - 1 - i;
        char names[2][RONDO_KEY_MAX_LENGTH + 1];
        snprintf(names[0], sizeof names[0], "%0*d", RONDO_KEY_MAX_LENGTH, link);
        snprintf(names[1], sizeof names[1], "%0*d", RONDO_KEY_MAX_LENGTH, link - 1);
        rondo_request_free(submit_barrier(keyed, names[0], link > 0 ? names[1] : NULL));
    }
    CHECK_OK(rondo_comm_finalize(rank->comm));
}

static void a_long_chain_of_long_keys(void) {
    run_job(&(struct job){.size = 2, .body = submit_long_chain});
}

static void use_two_communicators(struct rank *rank) {
    rondo_comm *other;
    CHECK_OK(rondo_comm_split(rank->comm, 0, 0, &other, NULL));
    rondo_keyed *keyed[2] = {keyed_of(rank)};
    CHECK_OK(rondo_comm_keyed(other, &keyed[1]));
    int values[2] = {1, 100};
    rondo_request *requests[2];
    for (int i = 0; i < 2; i++) {
        const int which = (i + rank->rank) % 2;
        CHECK_OK(rondo_keyed_all_reduce(keyed[which], &(rondo_key)RONDO_KEY_INIT("same"),
                                        &values[which], &values[which], 1, RONDO_INT32, RONDO_SUM,
                                        NULL, &requests[which]));
    }
    CHECK_OK(finish(requests[0]));
    CHECK_OK(finish(requests[1]));
    CHECK_EQUAL(values[0], 2);
    CHECK_EQUAL(values[1], 200);
    CHECK_OK(rondo_comm_destroy(other));
}

static void keys_of_two_communicators_never_meet(void) {
    run_job(&(struct job){.size = 2, .threads_per_process = 2, .body = use_two_communicators});
}

/* If the two kinds shared an order, these ranks would wait for each other. */
static void cross_ordinary_calls(struct rank *rank) {
    rondo_request *request = rank->rank == 0 ? submit_barrier(keyed_of(rank), "a", NULL) : NULL;
    check_usable(rank->comm);
    CHECK(!request || rondo_request_test(request) == RONDO_IN_PROGRESS);
    check_usable(rank->comm);
    request = request ? request : submit_barrier(keyed_of(rank), "a", NULL);
    CHECK_OK(rondo_request_hand_to_stream(request, NULL));
    CHECK_OK(rondo_request_test(request));
    rondo_request_free(request);
}

static void keyed_and_ordinary_calls_are_not_ordered(void) {
    run_job(&(struct job){.size = 2, .body = cross_ordinary_calls});
}

struct relay {
    rondo_keyed *keyed;
    int legs;
};

static void run_next_leg(rondo_status status, void *context) {
    struct relay *relay = context;
    CHECK_OK(status);
    if (++relay->legs < 50) {
        rondo_request *request = submit_barrier(relay->keyed, "leg", NULL);
        CHECK_OK(rondo_request_set_callback(request, run_next_leg, relay));
        rondo_request_free(request);
    }
}

static void submit_from_callbacks_and_destroy(struct rank *rank) {
    const int descriptors = count_descriptors();
    rondo_comm *comm;
    CHECK_OK(rondo_comm_create(&comm, &rank->id, rank->rank, rank->size, rank->device, NULL));
    struct relay relay = {0};
    CHECK_OK(rondo_comm_keyed(comm, &relay.keyed));
    run_next_leg(RONDO_OK, &relay);
    CHECK_OK(rondo_comm_destroy(comm));
    CHECK_EQUAL(relay.legs, 50);
    check_nothing_is_held(descriptors);
}

static void destroy_waits_for_operations_and_callbacks(void) {
    run_job(
        &(struct job){.size = 3, .without_comm = true, .body = submit_from_callbacks_and_destroy});
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(random_orders_from_one_thread),
        CASE(random_orders_from_several_threads),
        CASE(random_orders_across_hosts),
        CASE(random_orders_across_namespaces),
        CASE(small_operations_share_messages),
        CASE(uneven_counts),
        CASE(the_highest_priority_of_any_rank_counts),
        CASE(an_urgent_key_overtakes_a_backlog),
        CASE(every_ranks_dependencies_hold),
        CASE(a_dependency_means_the_latest_use),
        CASE(fusion_keeps_dependent_operations_apart),
        CASE(a_long_chain_of_long_keys),
        CASE(keys_of_two_communicators_never_meet),
        CASE(keyed_and_ordinary_calls_are_not_ordered),
        CASE(destroy_waits_for_operations_and_callbacks),
    };
    return RUN_CASES(cases, argc, argv);
}
