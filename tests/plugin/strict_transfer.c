#include "strict.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>
#include <unistd.h>

/* A receiver gives the sender one for each buffer that it posts. */
enum credit {
    CREDIT_FOR_PART,
    CREDIT_FOR_LAST_PART
};

/* ---- Counts, by which tests see that their data came this way ---- */

static struct nic_traffic traffic[STRICT_MOST_DEVICES];

#define COUNT(connection, member, amount)                                                          \
    __atomic_fetch_add(&traffic[(connection)->device].member, amount, __ATOMIC_RELAXED)

struct nic_traffic strict_net_traffic(int device) {
    union {
        struct nic_traffic named;
        int64_t counts[sizeof(struct nic_traffic) / sizeof(int64_t)];
    } sum = {0};
    for (int each = 0; each < STRICT_MOST_DEVICES; each++) {
        const int64_t *counts = (const int64_t *)&traffic[each];
        for (size_t i = 0; (device < 0 || each == device) && i < sizeof sum / sizeof *counts; i++) {
            sum.counts[i] += __atomic_load_n(&counts[i], __ATOMIC_RELAXED);
        }
    }
    return sum.named;
}

/* ---- Regions ---- */

static bool has_device_memory(const struct connection *connection) {
    for (int i = 0; i < STRICT_REGIONS; i++) {
        if (connection->regions[i].shadow) {
            return true;
        }
    }
    return false;
}

static void check_caller(struct connection *connection) {
    strict_check_cuda_context(connection->cuda_context);
    if (connection->version >= 5 && has_device_memory(connection) &&
        connection->thread != gettid()) {
        REQUIRE(!connection->thread || strict_thread_is_alive(connection->thread),
                "a thread that moves device memory lasts as long as its connection is used");
        connection->thread = gettid();
    }
}

static int add_region(struct connection *connection, void *data, size_t bytes, int kind,
                      void **region) {
    REQUIRE(kind == NET_MEMORY_HOST || (kind == NET_MEMORY_CUDA && strict_gpu_mode() != GPU_NEVER),
            "memory must be of a kind that the device takes");
    REQUIRE(data && bytes > 0, "a region must not be empty");
    for (int i = 0; i < STRICT_REGIONS; i++) {
        if (!connection->regions[i].start) {
            connection->regions[i] = (struct region){.start = data, .bytes = bytes, .kind = kind};
            strict_gpu_register(connection, &connection->regions[i]);
            check_caller(connection);
            COUNT(connection, device_registrations, kind == NET_MEMORY_CUDA);
            *region = &connection->regions[i];
            return NET_SUCCESS;
        }
    }
    return NET_SYSTEM_ERROR;
}

int strict_register(void *connection, void *data, int bytes, int kind, void **region) {
    REQUIRE(bytes >= 0, "a size must not be negative");
    strict_block_if_told_to("regMr");
    return strict_is_told_to_fail("regMr")
               ? NET_SYSTEM_ERROR
               : add_region(connection, data, (size_t)bytes, kind, region);
}

int strict_register_dma_buffer(void *opaque_connection, void *data, size_t bytes, int kind,
                               uint64_t offset, int file, void **region) {
    struct connection *connection = opaque_connection;
    REQUIRE(kind == NET_MEMORY_CUDA, "a dma-buf holds device memory");
    strict_check_dma_buffer(data, bytes, offset, file);
    if (strict_is_told_to_fail("regMrDmaBuf")) {
        return NET_SYSTEM_ERROR;
    }
    COUNT(connection, dma_buffer_registrations, 1);
    return add_region(connection, data, bytes, kind, region);
}

static struct region *own_region(struct connection *connection, const void *region) {
    for (int i = 0; i < STRICT_REGIONS; i++) {
        if (region == &connection->regions[i] && connection->regions[i].start) {
            return &connection->regions[i];
        }
    }
    strict_violation("a region must be registered with the connection that uses it");
}

int strict_deregister(void *opaque_connection, void *opaque_region) {
    struct connection *connection = opaque_connection;
    strict_check_cuda_context(connection->cuda_context);
    struct region *region = own_region(connection, opaque_region);
    strict_gpu_deregister(region);
    *region = (struct region){0};
    return NET_SUCCESS;
}

/* ---- Requests ---- */

static void add_buffer(struct connection *connection, struct request *request, int part, char *data,
                       struct envelope envelope, void *handle) {
    const struct region *region = own_region(connection, handle);
    REQUIRE(envelope.bytes >= 0 && data >= region->start &&
                data + envelope.bytes <= region->start + region->bytes,
            "a buffer must lie in its region");
    request->data[part] = data;
    request->regions[part] = region;
    request->parts[part] = envelope;
    request->is_filled[part] = false;
}

/* Where the socket finds or leaves a part. */
static char *on_host(const struct request *request, int part) {
    const struct region *region = request->regions[part];
    char *data = request->data[part];
    return region->shadow ? region->shadow + (data - region->start) : data;
}

static int device_bytes(const struct request *request, int part) {
    return request->regions[part]->kind == NET_MEMORY_CUDA ? request->parts[part].bytes : 0;
}

static int group_of(const struct connection *connection) {
    return connection->version == 4 ? 1 : strict_most_grouped();
}

/* NULL every third time, and while the ring is held up by an untested request. */
static struct request *next_request(struct connection *connection) {
    const int most = NET_MOST_REQUESTS * (connection->is_sender ? group_of(connection) : 1);
    REQUIRE(connection->live < (unsigned)most, "too many requests are under way");
    struct request *request = &connection->requests[connection->posted % STRICT_REQUESTS];
    return connection->calls++ % 3 == 0 || request->count ? NULL : request;
}

static void post(struct connection *connection, struct request *request, int count, void **posted) {
    request->connection = connection;
    request->count = count;
    request->moved = 0;
    request->is_started = false;
    connection->posted++;
    connection->live++;
    *posted = request;
}

static bool would_block(ssize_t result) {
    return result < 0 && (errno == EAGAIN || errno == EINTR);
}

int strict_send(void *sender, void *data, int bytes, int tag, void *region, void **posted) {
    struct connection *connection = sender;
    REQUIRE(connection->is_sender, "only a sender can send");
    check_caller(connection);
    *posted = NULL;
    struct request *request = next_request(connection);
    if (!request || getenv("STRICT_NET_LOSE")) {
        return NET_SUCCESS;
    }
    char credit;
    const ssize_t result = recv(connection->socket, &credit, 1, MSG_DONTWAIT);
    if (result <= 0) {
        return would_block(result) ? NET_SUCCESS : strict_lose_peer();
    }
    if (strict_is_told_to_fail("isend")) {
        return NET_SYSTEM_ERROR;
    }
    add_buffer(connection, request, 0, data, (struct envelope){tag, bytes}, region);
    post(connection, request, 1, posted);
    COUNT(connection, messages_sent, credit == CREDIT_FOR_LAST_PART);
    COUNT(connection, bytes_sent, bytes);
    COUNT(connection, device_bytes_sent, device_bytes(request, 0));
    return NET_SUCCESS;
}

int strict_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                   void **posted) {
    struct connection *connection = receiver;
    REQUIRE(!connection->is_sender, "only a receiver can receive");
    REQUIRE(count >= 1 && count <= group_of(connection), "a group must not exceed maxRecvs");
    REQUIRE(*posted == NULL, "a request must be passed in as NULL");
    REQUIRE(connection->version < 7 ||
                connection->posted - connection->consumed < NET_MOST_REQUESTS,
            "a receive is under way until irecvConsumed");
    check_caller(connection);
    struct request *request = next_request(connection);
    if (!request) {
        return NET_SUCCESS;
    }
    if (strict_is_told_to_fail("irecv")) {
        return NET_SYSTEM_ERROR;
    }
    for (int i = 0; i < count; i++) {
        add_buffer(connection, request, i, data[i], (struct envelope){tags[i], bytes[i]},
                   regions[i]);
    }
    /* If the sender has gone, the test of this receive will tell. */
    char credits[STRICT_GROUP] = {CREDIT_FOR_PART};
    credits[count - 1] = CREDIT_FOR_LAST_PART;
    (void)send(connection->socket, credits, (size_t)count, MSG_DONTWAIT | MSG_NOSIGNAL);
    post(connection, request, count, posted);
    return NET_SUCCESS;
}

int strict_flush(void *receiver, int count, void **data, int *bytes, void **regions,
                 void **posted) {
    struct connection *connection = receiver;
    struct request *flush = &connection->flush;
    REQUIRE(!connection->is_sender, "only a receiver can flush");
    REQUIRE(count >= 1 && count <= group_of(connection), "a group must not exceed maxRecvs");
    REQUIRE(flush->count == 0 && connection->live < NET_MOST_REQUESTS,
            "too many requests are under way");
    check_caller(connection);
    if (strict_is_told_to_fail("iflush")) {
        return NET_SYSTEM_ERROR;
    }
    *flush = (struct request){.connection = connection, .count = count, .is_flush = true};
    for (int i = 0; i < count; i++) {
        add_buffer(connection, flush, i, data[i], (struct envelope){0, bytes[i]}, regions[i]);
        REQUIRE(flush->regions[i]->kind == NET_MEMORY_CUDA, "only GPU memory is flushed");
    }
    *posted = flush;
    return NET_SUCCESS;
}

/* It is never done at the first test. */
static int test_flush(struct request *flush, int *is_done) {
    *is_done = flush->is_started;
    flush->is_started = true;
    for (int i = 0; *is_done && i < flush->count; i++) {
        if (flush->regions[i]->shadow &&
            !strict_gpu_copy(flush->regions[i], flush->data[i], on_host(flush, i),
                             (size_t)flush->parts[i].bytes)) {
            return NET_CUDA_ERROR;
        }
        COUNT(flush->connection, device_bytes_flushed, flush->parts[i].bytes);
    }
    flush->count = *is_done ? 0 : flush->count;
    return NET_SUCCESS;
}

int strict_consumed(void *receiver, int count, void *opaque_request) {
    struct connection *connection = receiver;
    const struct request *request = opaque_request;
    check_caller(connection);
    REQUIRE(request == &connection->requests[connection->consumed++ % STRICT_REQUESTS] &&
                request->count == 0 && request->moved == count,
            "irecvConsumed follows each receive that is done, once");
    return NET_SUCCESS;
}

enum step {
    STEP_DONE,
    STEP_WAITS,
    STEP_FAILS,
    STEP_LOSES_GPU
};

/* Moves the part of the current message that is `bytes` long and begins at `start`. */
static enum step move(struct connection *connection, char *data, size_t start, size_t bytes) {
    while (connection->offset < start + bytes) {
        char *next = data + (connection->offset - start);
        const size_t left = start + bytes - connection->offset;
        const ssize_t result =
            connection->is_sender
                ? send(connection->socket, next, left, MSG_DONTWAIT | MSG_NOSIGNAL)
                : recv(connection->socket, next, left, MSG_DONTWAIT);
        if (result <= 0) {
            return would_block(result) ? STEP_WAITS : STEP_FAILS;
        }
        connection->offset += (size_t)result;
    }
    return STEP_DONE;
}

static int part_for(const struct request *request, struct envelope envelope) {
    for (int i = 0; i < request->count; i++) {
        if (!request->is_filled[i] && request->parts[i].tag == envelope.tag) {
            REQUIRE(envelope.bytes <= request->parts[i].bytes, "a receive must hold its send");
            return i;
        }
    }
    strict_violation("a tag must match a buffer of the oldest receive");
}

static enum step move_message(struct connection *connection, struct request *request) {
    struct envelope *envelope = connection->is_sender ? &request->parts[0] : &connection->envelope;
    /* The data is read as late as can be, which shows a slot that is reused too soon. */
    if (connection->is_sender && request->regions[0]->shadow && !request->is_started &&
        !strict_gpu_copy(request->regions[0], on_host(request, 0), request->data[0],
                         (size_t)envelope->bytes)) {
        return STEP_LOSES_GPU;
    }
    request->is_started = true;
    enum step step = move(connection, (char *)envelope, 0, sizeof *envelope);
    if (step != STEP_DONE) {
        return step;
    }
    const int part = connection->is_sender ? 0 : part_for(request, *envelope);
    step = move(connection, on_host(request, part), sizeof *envelope, (size_t)envelope->bytes);
    if (step == STEP_DONE) {
        request->parts[part].bytes = envelope->bytes;
        request->is_filled[part] = !connection->is_sender;
        connection->offset = 0;
        connection->finished += ++request->moved == request->count;
    }
    return step;
}

int strict_test(void *opaque_request, int *is_done, int *bytes) {
    struct request *request = opaque_request;
    REQUIRE(request && request->count, "a request is dead once it has been reported done");
    struct connection *connection = request->connection;
    check_caller(connection);
    if (request->is_flush) {
        return test_flush(request, is_done);
    }
    enum step step = STEP_DONE;
    while (step == STEP_DONE && request->moved < request->count) {
        step =
            move_message(connection, &connection->requests[connection->finished % STRICT_REQUESTS]);
    }
    *is_done = step == STEP_DONE;
    if (step == STEP_LOSES_GPU) {
        return NET_CUDA_ERROR;
    }
    if (!*is_done) {
        return step == STEP_FAILS ? strict_lose_peer() : NET_SUCCESS;
    }
    if (strict_is_told_to_fail("test")) {
        return NET_SYSTEM_ERROR;
    }
    for (int i = 0; bytes && i < request->count; i++) {
        bytes[i] = request->parts[i].bytes;
    }
    for (int i = 0; !connection->is_sender && i < request->count; i++) {
        COUNT(connection, bytes_received, request->parts[i].bytes);
        COUNT(connection, device_bytes_received, device_bytes(request, i));
    }
    COUNT(connection, messages_received, !connection->is_sender);
    request->count = 0;
    connection->live--;
    return NET_SUCCESS;
}
