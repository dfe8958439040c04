#include "rondo/check/tester.h"

#include "rondo/check/buffers.h"
#include "rondo/check/data.h"
#include "rondo/check/machine.h"
#include "util/hash_table.h"
#include "util/text.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <errno.h>
#include <inttypes.h>
#include <poll.h>
#include <signal.h>
#include <sys/socket.h>
#include <unistd.h>

enum {
    FAILED_OUTPUT = 0xff, /* what an abort leaves on a GPU */
    FRESH_OUTPUT = 0x5a,
    POLLS_PER_WAIT = 100 /* a long wait is timed to one part in this many */
};

struct tester {
    int socket;
    int rank;
    int rank_count;
    struct location location;
    rondo_comm *comm;
    cu_stream stream;
    struct buffers plain_buffers;
    struct buffers rondo_buffers;
    struct buffers *buffers; /* those of the latest test */
    rondo_op op;             /* of the reduction under way */
    rondo_request *request;  /* of the calls that outrun the victim */
    bool has_wrong_result;
};

#define fail_result(tester, ...)                                                                   \
    ((tester)->has_wrong_result = true, fail(RONDO_ERROR_INTERNAL, __VA_ARGS__))

static bool is_on_gpu(const struct tester *tester) {
    return tester->location.device != RONDO_DEVICE_HOST;
}

/* ---- Waiting ---- */

static int has_hung_up(void *context) {
    const struct tester *tester = context;
    struct pollfd socket = {.fd = tester->socket, .events = POLLRDHUP};
    return poll(&socket, 1, 0) > 0;
}

/* An error holds the stream, so blocking on the stream would hide it. */
static rondo_status await_stream(struct tester *tester) {
    const int64_t began = clock_now();
    while (is_on_gpu(tester)) {
        const cu_result result = cuda.stream_query(tester->stream);
        if (result != CU_ERROR_NOT_READY) {
            return result == CU_SUCCESS ? RONDO_OK : fail_cuda(result, "the stream failed");
        }
        if (tester->comm) {
            RETURN_IF_FAILED(rondo_comm_error(tester->comm));
        }
        if (has_hung_up(tester)) {
            return fail(RONDO_ERROR_ABORTED, "the check was stopped");
        }
        clock_sleep(max_time(QUICK_POLL_PERIOD, (clock_now() - began) / POLLS_PER_WAIT));
    }
    return RONDO_OK;
}

static rondo_status abort_communicator(struct tester *tester) {
    rondo_comm *comm = tester->comm;
    tester->comm = NULL;
    return comm ? rondo_comm_abort(comm) : RONDO_OK;
}

/* ---- Starting ---- */

static rondo_status open_device(struct tester *tester, const struct test *test,
                                struct reply *reply) {
    tester->rank = test->rank;
    tester->rank_count = test->rank_count;
    RETURN_IF_FAILED(machine_open_device(test->local_rank, &tester->location));
    reply->location = tester->location;
    if (is_on_gpu(tester)) {
        RETURN_IF_CUDA_FAILED(cuda.stream_create(&tester->stream, CU_STREAM_NONBLOCKING));
    }
    tester->plain_buffers =
        (struct buffers){.device = tester->location.device, .stream = tester->stream};
    tester->rondo_buffers = tester->plain_buffers;
    tester->rondo_buffers.is_rondo_memory = true;
    return tester->rank == 0 ? rondo_unique_id_create(&reply->id) : RONDO_OK;
}

static rondo_status join(struct tester *tester, const struct test *test) {
    rondo_status status = rondo_comm_create(&tester->comm, &test->id, tester->rank,
                                            tester->rank_count, tester->location.device, NULL);
    while (status == RONDO_IN_PROGRESS && !has_hung_up(tester)) { /* with NCCL_COMM_BLOCKING=0 */
        clock_sleep(POLL_PERIOD);
        status = rondo_comm_error(tester->comm);
    }
    RETURN_IF_FAILED(status);
    return rondo_comm_set_timeout(tester->comm, (double)test->timeout / (double)SECOND);
}

/* ---- Exchanges and reductions ---- */

/* Each size has data of its own, so that what an earlier test left in a slot does not fit. */
static struct pattern pattern_of(const struct test *test) {
    return (struct pattern){.type = test->type, .op = test->op, .seed = test->bytes};
}

static size_t output_count(const struct tester *tester, const struct test *test) {
    const size_t count = test->bytes / type_table[test->type].bytes;
    return test->collective == KIND_REDUCE_SCATTER ? count / (size_t)tester->rank_count : count;
}

static rondo_status load_buffers(struct tester *tester, const struct test *test,
                                 const struct pattern *pattern, size_t output_bytes) {
    tester->buffers = test->uses_rondo_memory ? &tester->rondo_buffers : &tester->plain_buffers;
    struct buffers *buffers = tester->buffers;
    uint64_t elements[PATTERN_COUNT];
    RETURN_IF_FAILED(buffers_reserve(buffers, output_bytes));
    pattern_input(pattern, tester->rank, elements);
    RETURN_IF_FAILED(buffers_fill(buffers, buffers->input, test->bytes, elements,
                                  PATTERN_COUNT * type_table[test->type].bytes));
    memset(elements, FRESH_OUTPUT, sizeof elements);
    return buffers_fill(buffers, buffers->output, output_bytes, elements, sizeof elements);
}

static rondo_status make_call(struct tester *tester, const struct test *test, char *output) {
    const struct buffers *buffers = tester->buffers;
    const size_t count = output_count(tester, test);
    if (test->kind == TEST_EXCHANGE) {
        /* The end of a group gives the errors of its calls. */
        rondo_group_start();
        rondo_send(tester->comm, buffers->input, count, test->type, test->peer, buffers->stream);
        rondo_recv(tester->comm, output, count, test->type, test->peer, buffers->stream);
        return rondo_group_end();
    }
    if (test->collective == KIND_REDUCE_SCATTER) {
        return rondo_reduce_scatter(tester->comm, buffers->input, output, count, test->type,
                                    tester->op, buffers->stream);
    }
    return rondo_all_reduce(tester->comm, buffers->input, output, count, test->type, tester->op,
                            buffers->stream);
}

/* The first call also brings the ranks together, and connects them. */
static rondo_status make_calls(struct tester *tester, const struct test *test, int64_t *time) {
    RETURN_IF_FAILED(make_call(tester, test, tester->buffers->output));
    RETURN_IF_FAILED(await_stream(tester));
    const int64_t began = clock_now();
    for (int i = 0; i < test->timed_calls; i++) {
        RETURN_IF_FAILED(make_call(tester, test, tester->buffers->output));
    }
    RETURN_IF_FAILED(await_stream(tester));
    *time = max_time(1, (clock_now() - began) / max_int(1, test->timed_calls));
    return RONDO_OK;
}

/* `expected` is what the output's elements repeat. */
static rondo_status check_output(struct tester *tester, const struct test *test,
                                 const char *expected) {
    const struct buffers *buffers = tester->buffers;
    const size_t width = type_table[test->type].bytes;
    const size_t count = output_count(tester, test);
    size_t offset = 0;
    RETURN_IF_FAILED(buffers_compare(buffers, buffers->output, count * width, expected,
                                     PATTERN_COUNT * width, &offset));
    const size_t index = offset / width;
    if (index == count) {
        return RONDO_OK;
    }
    uint64_t found = 0;
    uint64_t wanted = 0;
    RETURN_IF_FAILED(buffers_copy(buffers, &found, buffers->output + index * width, width));
    memcpy(&wanted, expected + index % PATTERN_COUNT * width, width);
    return fail_result(tester, "wrong result: element %zu is 0x%" PRIx64 ", not 0x%" PRIx64, index,
                       found, wanted);
}

/* Each direction of each pair has data of its own. */
static rondo_status exchange(struct tester *tester, const struct test *test, struct reply *reply) {
    struct pattern outgoing = pattern_of(test);
    struct pattern incoming = outgoing;
    outgoing.seed += (uint64_t)test->peer;
    incoming.seed += (uint64_t)tester->rank;
    uint64_t expected[PATTERN_COUNT];
    pattern_input(&incoming, test->peer, expected);
    RETURN_IF_FAILED(load_buffers(tester, test, &outgoing, test->bytes));
    RETURN_IF_FAILED(make_calls(tester, test, &reply->time));
    RETURN_IF_FAILED(check_output(tester, test, (char *)expected));
    return machine_find_path(tester->comm, test->peer, reply);
}

static rondo_status check_reduction(struct tester *tester, const struct test *test,
                                    struct reply *reply) {
    const struct pattern pattern = pattern_of(test);
    const size_t width = type_table[test->type].bytes;
    const size_t count = output_count(tester, test);
    const size_t first = test->collective == KIND_REDUCE_SCATTER ? (size_t)tester->rank * count : 0;
    /* It is there twice, so that a whole period follows any first element. */
    uint64_t result[2 * PATTERN_COUNT];
    pattern_result(&pattern, tester->rank_count, result);
    memcpy((char *)result + PATTERN_COUNT * width, result, PATTERN_COUNT * width);
    const char *expected = (char *)result + first % PATTERN_COUNT * width;
    RETURN_IF_FAILED(check_output(tester, test, expected));
    reply->hash = hash_bytes(0, expected, min_size(count, PATTERN_COUNT) * width);
    return RONDO_OK;
}

static rondo_status reduce(struct tester *tester, const struct test *test, struct reply *reply) {
    const struct pattern pattern = pattern_of(test);
    RETURN_IF_FAILED(load_buffers(tester, test, &pattern, test->bytes));
    tester->op = (rondo_op)test->op;
    if (test->op == OP_PREMUL_SUM) {
        const uint64_t factor = pattern_factor(test->type, tester->rank);
        RETURN_IF_FAILED(
            rondo_op_create_premul_sum(tester->comm, &tester->op, &factor, test->type, 0));
    }
    RETURN_IF_FAILED(make_calls(tester, test, &reply->time));
    if (test->op == OP_PREMUL_SUM) {
        RETURN_IF_FAILED(rondo_op_destroy(tester->comm, tester->op));
    }
    return check_reduction(tester, test, reply);
}

/* ---- The kill ---- */

/* On the host they become a request, so that they are under way while this process goes on. */
static rondo_status begin_all_reduces(struct tester *tester, const struct test *test, int count) {
    const struct pattern pattern = pattern_of(test);
    RETURN_IF_FAILED(load_buffers(tester, test, &pattern, 2 * test->bytes));
    tester->op = (rondo_op)test->op;
    rondo_group_start();
    for (int i = 0; i < count; i++) {
        make_call(tester, test, tester->buffers->output + (size_t)i * test->bytes);
    }
    return is_on_gpu(tester) ? rondo_group_end() : rondo_group_end_async(&tester->request);
}

/* Under MPS, killing a process whose kernel runs can harm every other client of the GPU. */
static rondo_status die_in_operation(struct tester *tester, const struct test *test) {
    if (!tester->location.may_be_under_mps) {
        RETURN_IF_FAILED(begin_all_reduces(tester, test, 1));
    }
    raise(SIGKILL);
    return fail_errno("cannot kill this process");
}

static rondo_status check_blame(struct tester *tester, rondo_status status, int victim) {
    if (status == RONDO_OK) {
        return fail_result(tester, "an all-reduce succeeded without rank %d", victim);
    }
    struct text error = {0};
    struct text name = {0};
    text_add(&error, "%s", rondo_last_error());
    text_add(&name, "rank %d (", victim);
    if (status != RONDO_ERROR_PEER || !strstr(error.string, name.string)) {
        return fail(status, "the error does not name the death of rank %d: %s", victim,
                    error.string);
    }
    return RONDO_OK;
}

static rondo_status count_filled(const struct tester *tester, const char *output, size_t bytes,
                                 size_t *filled_bytes) {
    char filled[KIB];
    memset(filled, FAILED_OUTPUT, sizeof filled);
    return buffers_compare(tester->buffers, output, bytes, filled, sizeof filled, filled_bytes);
}

/* The second all-reduce has failed. The first may have finished before the victim died. */
static rondo_status check_failed_outputs(struct tester *tester, const struct test *test,
                                         struct reply *reply) {
    const char *output = tester->buffers->output;
    size_t filled_bytes = 0;
    RETURN_IF_FAILED(count_filled(tester, output + test->bytes, test->bytes, &filled_bytes));
    if (filled_bytes < test->bytes) {
        return fail_result(tester, "after the abort, byte %zu of a failed output is not 0xFF",
                           filled_bytes);
    }
    RETURN_IF_FAILED(count_filled(tester, output, test->bytes, &filled_bytes));
    return filled_bytes == test->bytes ? RONDO_OK : check_reduction(tester, test, reply);
}

static rondo_status survive(struct tester *tester, const struct test *test, struct reply *reply) {
    const int64_t began = clock_now();
    const rondo_status status = is_on_gpu(tester)
                                    ? await_stream(tester)
                                    : rondo_request_wait(tester->request, RONDO_NO_TIMEOUT, 0);
    reply->time = clock_now() - began;
    RETURN_IF_FAILED(check_blame(tester, status, test->peer));
    RETURN_IF_FAILED(abort_communicator(tester));
    RETURN_IF_FAILED(await_stream(tester));
    return is_on_gpu(tester) ? check_failed_outputs(tester, test, reply) : RONDO_OK;
}

/* ---- Serving ---- */

static rondo_status run_test(struct tester *tester, const struct test *test, struct reply *reply) {
    switch (test->kind) {
    case TEST_READ_LAUNCHER:
        return machine_read_launcher(reply);
    case TEST_PRINT_MACHINE:
        return machine_print(&reply->gpu_count);
    case TEST_OPEN_DEVICE:
        return open_device(tester, test, reply);
    case TEST_JOIN:
        return join(tester, test);
    case TEST_EXCHANGE:
        return exchange(tester, test, reply);
    case TEST_REDUCE:
        return reduce(tester, test, reply);
    case TEST_OUTRUN_VICTIM:
        return begin_all_reduces(tester, test, 2);
    case TEST_DIE:
        return die_in_operation(tester, test);
    case TEST_SURVIVE:
        return survive(tester, test, reply);
    default:
        return RONDO_OK;
    }
}

void tester_serve(int socket) {
    static struct tester tester;
    tester.socket = socket;
    tester.location.device = RONDO_DEVICE_HOST;
    rondo_thread_set_interrupt(has_hung_up, &tester);
    struct test test;
    while (TEMP_FAILURE_RETRY(recv(socket, &test, sizeof test, 0)) == sizeof test) {
        struct reply reply = {0};
        if (run_test(&tester, &test, &reply) != RONDO_OK) {
            reply.outcome = tester.has_wrong_result ? OUTCOME_WRONG_RESULT : OUTCOME_ERROR;
            snprintf(reply.text, sizeof reply.text, "%s", rondo_last_error());
        }
        send(socket, &reply, sizeof reply, MSG_NOSIGNAL);
    }
    if (abort_communicator(&tester) == RONDO_OK && tester.stream) {
        cuda.stream_synchronize(tester.stream);
    }
}
