/* A bad argument gives an error that names it, and leaves the communicator usable. */
#include "support/expect.h"
#include "support/trial.h"

#include <limits.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define CHECK_REFUSED(call, part) CHECK_FAILS(call, RONDO_ERROR_ARGUMENT, part)

enum {
    HOST = RONDO_DEVICE_HOST,
    RANKS = 2
};

static int32_t input[8];
static int32_t output[8];

/* Only rank 0 makes the mistakes, so one that sent anything or took a call number would show. */
static void make_mistakes(struct rank *rank) {
    void (*const *mistakes)(struct rank *) = rank->argument;
    check_usable(rank->comm);
    if (rank->rank == 0) {
        (*mistakes)(rank);
    }
    check_usable(rank->comm);
    trial_run(rank, (struct trial_shape){.kind = TRIAL_SHIFT, .count = 100, .root = 1});
}

static void run_mistakes(void (*mistakes)(struct rank *)) {
    run_job(&(struct job){.size = RANKS, .body = make_mistakes, .argument = (void *)&mistakes});
}

#define CHECK_TRIAL_REFUSED(good, change, part)                                                    \
    do {                                                                                           \
        struct trial bad = good;                                                                   \
        bad.change;                                                                                \
        CHECK_REFUSED(trial_issue(&bad, NULL), part);                                              \
    } while (0)

static void spoil_each_argument(struct rank *rank, enum trial_kind kind) {
    struct trial good = trial_prepare(
        rank, (struct trial_shape){.kind = kind, .type = RONDO_INT32, .op = RONDO_SUM, .count = 4});
    struct rank nobody = {.size = RANKS};
    CHECK_TRIAL_REFUSED(good, rank = &nobody, "comm is NULL");
    CHECK_TRIAL_REFUSED(good, input = NULL, "input");
    CHECK_TRIAL_REFUSED(good, output = NULL, "output");
    CHECK_TRIAL_REFUSED(good, input += 1, "input");
    CHECK_TRIAL_REFUSED(good, output += 2, "output");
    CHECK_TRIAL_REFUSED(good, shape.type = (rondo_type)(RONDO_COMPLEX128 + 1), "not a type");
    CHECK_TRIAL_REFUSED(good, shape.type = (rondo_type)-1, "type is -1");
    CHECK_TRIAL_REFUSED(good, shape.count = SIZE_MAX, "count");
    CHECK_TRIAL_REFUSED(good, shape.count = SIZE_MAX / 4 + 2, "count"); /* it wraps to 4 bytes */
    if (kind <= TRIAL_REDUCE) {
        CHECK_TRIAL_REFUSED(good, shape.op = -1, "op is -1");
        CHECK_TRIAL_REFUSED(good, shape.op = 8, "op is 8");
        CHECK_TRIAL_REFUSED(good, shape.op = INT_MAX, "op is");
    }
    if (kind == TRIAL_REDUCE || (kind >= TRIAL_BROADCAST && kind <= TRIAL_SCATTER)) {
        CHECK_TRIAL_REFUSED(good, shape.root = -1, "root is -1");
        CHECK_TRIAL_REFUSED(good, shape.root = RANKS, "root is 2");
    }
    if (kind < TRIAL_ALL_TO_ALL) {
        CHECK_TRIAL_REFUSED(good, output = good.input + sizeof(int32_t), "overlap");
    }
    CHECK(memcmp(good.memory, good.before, good.memory_bytes) == 0);
    free(good.before);
}

static void spoil_collectives(struct rank *rank) {
    for (int kind = 0; kind < TRIAL_SHIFT; kind++) {
        spoil_each_argument(rank, (enum trial_kind)kind);
    }
    CHECK_REFUSED(rondo_barrier(NULL, NULL), "comm is NULL");

    /* One block would fit, but not one for each rank. */
    rondo_comm *comm = rank->comm;
    const size_t half = (size_t)PTRDIFF_MAX / RANKS + 1;
    CHECK_REFUSED(rondo_all_gather(comm, input, output, half, RONDO_INT8, NULL), "count");
    CHECK_REFUSED(rondo_reduce_scatter(comm, input, output, half, RONDO_INT8, RONDO_SUM, NULL),
                  "count");
    CHECK_REFUSED(rondo_gather(comm, input, NULL, half, RONDO_INT8, 1, NULL), "count");
    CHECK_REFUSED(rondo_scatter(comm, NULL, output, half, RONDO_INT8, 1, NULL), "count");
    CHECK_REFUSED(rondo_all_to_all(comm, input, output, half, RONDO_INT8, NULL), "count");

    /* An empty collective needs no buffers and takes no number, but its arguments are checked. */
    CHECK_OK(rondo_all_reduce(comm, NULL, NULL, 0, RONDO_INT32, RONDO_SUM, NULL));
    CHECK_REFUSED(rondo_broadcast(comm, NULL, NULL, 0, RONDO_INT32, RANKS, NULL), "root");
}

static void collectives(void) {
    run_mistakes(spoil_collectives);
}

static void spoil_transfers(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    CHECK_REFUSED(rondo_send(NULL, input, 1, RONDO_INT32, 1, NULL), "comm is NULL");
    CHECK_REFUSED(rondo_send(comm, NULL, 1, RONDO_INT32, 1, NULL), "input");
    CHECK_REFUSED(rondo_send(comm, input, SIZE_MAX / 2, RONDO_INT32, 1, NULL), "count");
    CHECK_REFUSED(rondo_send(comm, input, 1, (rondo_type)99, 1, NULL), "type is 99");
    CHECK_REFUSED(rondo_send(comm, input, 1, RONDO_INT32, RANKS, NULL), "peer is 2");
    CHECK_REFUSED(rondo_recv(NULL, output, 1, RONDO_INT32, 1, NULL), "comm is NULL");
    CHECK_REFUSED(rondo_recv(comm, NULL, 1, RONDO_INT32, 1, NULL), "output");
    CHECK_REFUSED(rondo_recv(comm, output, SIZE_MAX / 2, RONDO_INT32, 1, NULL), "count");
    CHECK_REFUSED(rondo_recv(comm, output, 1, (rondo_type)99, 1, NULL), "type is 99");
    CHECK_REFUSED(rondo_recv(comm, output, 1, RONDO_INT32, -1, NULL), "peer is -1");
}

static void transfers(void) {
    run_mistakes(spoil_transfers);
}

static void spoil_uneven(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    const rondo_type type = RONDO_INT32;
    const size_t ones[RANKS] = {1, 1};
    const size_t huge[RANKS] = {1, SIZE_MAX / 4 + 2};
    CHECK_REFUSED(rondo_all_gather_v(NULL, input, output, ones, NULL, type, NULL), "comm is NULL");
    CHECK_REFUSED(rondo_all_gather_v(comm, NULL, output, ones, NULL, type, NULL), "input");
    CHECK_REFUSED(rondo_all_gather_v(comm, input, NULL, ones, NULL, type, NULL), "output");
    CHECK_REFUSED(rondo_all_gather_v(comm, input, output, NULL, NULL, type, NULL), "counts");
    CHECK_REFUSED(rondo_all_gather_v(comm, input, output, huge, NULL, type, NULL), "counts[1]");
    CHECK_REFUSED(rondo_all_gather_v(comm, input, output, ones, huge, type, NULL), "offset");
    CHECK_REFUSED(rondo_all_gather_v(comm, input, output, ones, NULL, (rondo_type)99, NULL),
                  "type is 99");

    CHECK_REFUSED(rondo_all_to_all_v(NULL, input, ones, NULL, output, ones, NULL, type, NULL),
                  "comm is NULL");
    CHECK_REFUSED(rondo_all_to_all_v(comm, NULL, ones, NULL, output, ones, NULL, type, NULL),
                  "input");
    CHECK_REFUSED(rondo_all_to_all_v(comm, input, NULL, NULL, output, ones, NULL, type, NULL),
                  "input_counts");
    CHECK_REFUSED(rondo_all_to_all_v(comm, input, ones, huge, output, ones, NULL, type, NULL),
                  "offset");
    CHECK_REFUSED(rondo_all_to_all_v(comm, input, ones, NULL, NULL, ones, NULL, type, NULL),
                  "output");
    CHECK_REFUSED(rondo_all_to_all_v(comm, input, ones, NULL, output, huge, NULL, type, NULL),
                  "output_counts[1]");
    CHECK_REFUSED(
        rondo_all_to_all_v(comm, input, ones, NULL, output, ones, NULL, (rondo_type)-1, NULL),
        "type is -1");
}

static void uneven_collectives(void) {
    run_mistakes(spoil_uneven);
}

static void spoil_the_rest(struct rank *rank) {
    rondo_comm *comm = rank->comm;
    int answer;
    CHECK_REFUSED(rondo_comm_error(NULL), "comm is NULL");
    CHECK_REFUSED(rondo_comm_rank(NULL, &answer), "comm is NULL");
    CHECK_REFUSED(rondo_comm_rank(comm, NULL), "rank is NULL");
    CHECK_REFUSED(rondo_comm_size(NULL, &answer), "comm is NULL");
    CHECK_REFUSED(rondo_comm_size(comm, NULL), "size is NULL");
    CHECK_REFUSED(rondo_comm_device(NULL, &answer), "comm is NULL");
    CHECK_REFUSED(rondo_comm_device(comm, NULL), "device is NULL");

    rondo_op op;
    CHECK_REFUSED(rondo_op_create_premul_sum(NULL, &op, input, RONDO_INT32, 0), "comm is NULL");
    CHECK_REFUSED(rondo_op_create_premul_sum(comm, NULL, input, RONDO_INT32, 0), "op is NULL");
    CHECK_REFUSED(rondo_op_create_premul_sum(comm, &op, NULL, RONDO_INT32, 0), "scalar is NULL");
    CHECK_REFUSED(
        rondo_op_create_premul_sum(comm, &op, input, (rondo_type)(RONDO_COMPLEX128 + 1), 0),
        "not a type");
    CHECK_REFUSED(rondo_op_destroy(NULL, 1 << 20), "comm is NULL");
    CHECK_REFUSED(rondo_op_destroy(comm, RONDO_AVG), "built in");
    CHECK_REFUSED(rondo_op_destroy(comm, INT_MIN), "op is");

    rondo_comm *child;
    const rondo_comm_config unsized = {0};
    CHECK_REFUSED(rondo_comm_split(NULL, 0, 0, &child, NULL), "parent is NULL");
    CHECK_REFUSED(rondo_comm_split(comm, 0, 0, NULL, NULL), "child is NULL");
    CHECK_REFUSED(rondo_comm_split(comm, 0, 0, &child, &unsized), "config->size");
    CHECK(!child);

    CHECK_OK(rondo_comm_finalize(NULL));
    CHECK_OK(rondo_comm_destroy(NULL));
    CHECK_OK(rondo_comm_abort(NULL));
}

static void queries_operators_and_split(void) {
    run_mistakes(spoil_the_rest);
}

static void creation(void) {
    rondo_unique_id id;
    rondo_comm *comms[RANKS];
    CHECK_REFUSED(rondo_unique_id_create(NULL), "id is NULL");
    CHECK_OK(rondo_unique_id_create(&id));
    CHECK_REFUSED(rondo_comm_create(NULL, &id, 0, 1, HOST, NULL), "comm is NULL");
    CHECK_REFUSED(rondo_comm_create(comms, NULL, 0, 2, HOST, NULL), "id is NULL");
    CHECK_REFUSED(rondo_comm_create(comms, &(rondo_unique_id){{0}}, 0, 2, HOST, NULL), "id is not");
    CHECK_REFUSED(rondo_comm_create(comms, &id, -1, 2, HOST, NULL), "rank is -1");
    CHECK_REFUSED(rondo_comm_create(comms, &id, 2, 2, HOST, NULL), "rank is 2");
    CHECK_REFUSED(rondo_comm_create(comms, &id, 0, 0, HOST, NULL), "size");
    CHECK_REFUSED(rondo_comm_create(comms, &id, 0, INT_MAX, HOST, NULL), "size");
    CHECK_REFUSED(rondo_comm_create(comms, &id, 0, 2, -3, NULL), "device is -3");
    CHECK(!comms[0]);

    CHECK_REFUSED(rondo_comm_create_all(NULL, RANKS, NULL), "comms is NULL");
    CHECK_REFUSED(rondo_comm_create_all(comms, -1, NULL), "size");
    CHECK_REFUSED(rondo_comm_create_all(comms, RANKS, (int[]){HOST, -3}), "device is -3");
    CHECK(!comms[0] && !comms[1]);

    /* None of that used the id up. */
    CHECK_OK(rondo_group_start());
    for (int rank = 0; rank < RANKS; rank++) {
        CHECK_OK(rondo_comm_create(&comms[rank], &id, rank, RANKS, HOST, NULL));
    }
    CHECK_OK(rondo_group_end());
    check_all_usable(comms, RANKS);
    CHECK_OK(rondo_comm_destroy(comms[0]));
    CHECK_OK(rondo_comm_destroy(comms[1]));
}

static rondo_status create_alone(const rondo_comm_config *config) {
    rondo_comm *comm;
    const rondo_status status = rondo_comm_create(&comm, NULL, 0, 1, HOST, config);
    if (status == RONDO_OK) {
        check_usable(comm);
    }
    CHECK(status <= RONDO_IN_PROGRESS || !comm);
    CHECK_OK(rondo_comm_destroy(comm));
    return status;
}

static void configs_of_other_sizes(void) {
    rondo_comm_config config = RONDO_COMM_CONFIG_INIT;
    config.name = "named";
    config.max_blocks = -1;
    CHECK_REFUSED(create_alone(&config), "max_blocks");

    /* What lies past an older caller's struct is not read. */
    config.size = offsetof(rondo_comm_config, nonblocking);
    CHECK_OK(create_alone(&config));
    config.size = offsetof(rondo_comm_config, name);
    CHECK_OK(create_alone(&config));

    /* No struct ends inside a field. */
    config.size += sizeof config.name / 2;
    CHECK_REFUSED(create_alone(&config), "config->size");
    config.size = 0;
    CHECK_REFUSED(create_alone(&config), "config->size");

    struct {
        rondo_comm_config known;
        char later_fields[64];
    } newer = {.known = RONDO_COMM_CONFIG_INIT};
    newer.known.size = sizeof newer;
    memset(newer.later_fields, 0xff, sizeof newer.later_fields);
    CHECK_OK(create_alone(&newer.known));
    newer.known.max_blocks = -1;
    CHECK_REFUSED(create_alone(&newer.known), "max_blocks");
}

static void malformed_settings(void) {
    static const char *const settings[][2] = {
        {"RONDO_LOG", "loud"},
        {"RONDO_DEVICE", "tpu"},
        {"RONDO_ISA", "mmx"},
        {"RONDO_ALGO", "rign"},
        {"RONDO_ALGO", "ring;nothing:tree"},
        {"RONDO_TIMEOUT", "-1"},
        {"RONDO_TIMEOUT", "nan"},
        {"RONDO_INIT_TIMEOUT", "10 minutes"},
        {"RONDO_WARN_AFTER", "1e999"},
        {"RONDO_GPU_STAGING", "%s%n"},
#if defined(__x86_64__)
        {"RONDO_ISA", "neon"},
#else
        {"RONDO_ISA", "avx2"},
#endif
    };
    for (size_t i = 0; i < LENGTH(settings); i++) {
        setenv(settings[i][0], settings[i][1], 1);
        CHECK_REFUSED(create_alone(NULL), settings[i][0]);
        unsetenv(settings[i][0]);
        CHECK_OK(create_alone(NULL));
    }
}

static void memory(void) {
    void *memory = input;
    CHECK_REFUSED(rondo_mem_alloc(NULL, 1, HOST), "memory");
    CHECK_REFUSED(rondo_mem_alloc(&memory, SIZE_MAX, HOST), "bytes");
    CHECK_REFUSED(rondo_mem_alloc(&memory, 1, -3), "device is -3");
    CHECK_EQUAL(rondo_mem_alloc(&memory, PTRDIFF_MAX, HOST), RONDO_ERROR_SYSTEM);
    CHECK_OK(rondo_mem_alloc(&memory, 0, HOST));
    CHECK_OK(rondo_mem_free(memory));
    CHECK_OK(rondo_mem_free(NULL));
    CHECK_REFUSED(rondo_mem_free(input), "memory");
    for (size_t bytes = 16; bytes <= 16 << 20; bytes <<= 20) {
        CHECK_OK(rondo_mem_alloc(&memory, bytes, HOST));
        CHECK_REFUSED(rondo_mem_free((char *)memory + 8), "memory");
        CHECK_OK(rondo_mem_free(memory));
        CHECK_REFUSED(rondo_mem_free(memory), "memory");
    }
}

static void *read_and_make_errors(void *unused) {
    CHECK_CONTAINS(rondo_last_error(), "100%s sure");
    CHECK_REFUSED(rondo_unique_id_create(NULL), "id is NULL");
    return unused;
}

static void texts(void) {
    char version[32];
    snprintf(version, sizeof version, "%d.%d.%d", RONDO_VERSION_MAJOR, RONDO_VERSION_MINOR,
             RONDO_VERSION_PATCH);
    CHECK(strcmp(rondo_version(), version) == 0);
    CHECK(strcmp(rondo_last_error(), "") == 0);
    for (int status = RONDO_OK; status <= RONDO_ERROR_CANCELED; status++) {
        for (int other = -1; other < status; other++) {
            CHECK(strcmp(rondo_status_string((rondo_status)status),
                         rondo_status_string((rondo_status)other)) != 0);
        }
    }
    CHECK_FAILS(rondo_report_error(RONDO_ERROR_TIMEOUT, NULL), RONDO_ERROR_TIMEOUT, "timed out");
    CHECK_FAILS(rondo_report_error(RONDO_ERROR_USAGE, "100%s sure"), RONDO_ERROR_USAGE,
                "100%s sure");

    /* A thread with no error sees ours, and its own does not replace ours. */
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, read_and_make_errors, NULL) == 0);
    pthread_join(thread, NULL);
    CHECK_CONTAINS(rondo_last_error(), "100%s sure");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(collectives),
        CASE(transfers),
        CASE(uneven_collectives),
        CASE(queries_operators_and_split),
        CASE(creation),
        CASE(configs_of_other_sizes),
        CASE(malformed_settings),
        CASE(memory),
        CASE(texts),
    };
    return RUN_CASES(cases, argc, argv);
}
