#include "strict.h"

#include <errno.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/socket.h>

/* Tests read them, to see that their data came this way. */
__attribute__((visibility("default"))) atomic_llong strict_net_bytes_sent;
__attribute__((visibility("default"))) atomic_llong strict_net_messages_received;
__attribute__((visibility("default"))) atomic_llong strict_net_bytes_flushed;

int strict_register(void *opaque_connection, void *data, int bytes, int kind, void **region) {
    struct connection *connection = opaque_connection;
    strict_check_cuda_context();
    REQUIRE(kind == NET_MEMORY_HOST || (kind == NET_MEMORY_CUDA && getenv("STRICT_NET_GPU")),
            "memory must be of a kind that the device takes");
    REQUIRE(data && bytes > 0, "a region must not be empty");
    strict_block_if_told_to("regMr");
    if (strict_is_told_to_fail("regMr")) {
        return NET_SYSTEM_ERROR;
    }
    for (int i = 0; i < STRICT_REGIONS; i++) {
        if (!connection->regions[i].start) {
            connection->regions[i] = (struct region){data, (size_t)bytes, kind};
            *region = &connection->regions[i];
            return NET_SUCCESS;
        }
    }
    return NET_SYSTEM_ERROR;
}

/* Tests pass the region's length as its offset, and the standard input as its file. */
int strict_register_dma_buffer(void *connection, void *data, size_t bytes, int kind,
                               uint64_t offset, int file, void **region) {
    REQUIRE(kind == NET_MEMORY_CUDA && offset == bytes && file == 0, "a dma-buf is passed whole");
    return strict_register(connection, data, (int)bytes, kind, region);
}

static struct region *own_region(struct connection *connection, const void *region) {
    strict_check_cuda_context();
    for (int i = 0; i < STRICT_REGIONS; i++) {
        if (region == &connection->regions[i] && connection->regions[i].start) {
            return &connection->regions[i];
        }
    }
    strict_violation("a region must be registered with the connection that uses it");
}

int strict_deregister(void *connection, void *region) {
    own_region(connection, region)->start = NULL;
    return NET_SUCCESS;
}

static void check_buffer(struct connection *connection, const char *data, int bytes, void *handle) {
    const struct region *region = own_region(connection, handle);
    REQUIRE(bytes >= 0 && data >= region->start && data + bytes <= region->start + region->bytes,
            "a buffer must lie in its region");
}

static int group_of(const struct connection *connection) {
    return connection->version == 4 ? 1 : STRICT_GROUP;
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
    check_buffer(connection, data, bytes, region);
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
    request->data[0] = data;
    request->parts[0] = (struct envelope){tag, bytes};
    post(connection, request, 1, posted);
    atomic_fetch_add(&strict_net_bytes_sent, bytes);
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
    strict_check_cuda_context();
    struct request *request = next_request(connection);
    if (!request) {
        return NET_SUCCESS;
    }
    if (strict_is_told_to_fail("irecv")) {
        return NET_SYSTEM_ERROR;
    }
    for (int i = 0; i < count; i++) {
        check_buffer(connection, data[i], bytes[i], regions[i]);
        request->data[i] = data[i];
        request->parts[i] = (struct envelope){tags[i], bytes[i]};
        request->is_filled[i] = false;
    }
    /* If the sender has gone, the test of this receive will tell. */
    const char credits[STRICT_GROUP] = {0};
    (void)send(connection->socket, credits, (size_t)count, MSG_DONTWAIT | MSG_NOSIGNAL);
    post(connection, request, count, posted);
    return NET_SUCCESS;
}

int strict_flush(void *receiver, int count, void **data, int *bytes, void **regions,
                 void **posted) {
    struct connection *connection = receiver;
    REQUIRE(!connection->is_sender, "only a receiver can flush");
    for (int i = 0; i < count; i++) {
        check_buffer(connection, data[i], bytes[i], regions[i]);
        REQUIRE(own_region(connection, regions[i])->kind == NET_MEMORY_CUDA,
                "only GPU memory is flushed");
        atomic_fetch_add(&strict_net_bytes_flushed, bytes[i]);
    }
    connection->flush = (struct request){.connection = connection, .count = 1, .is_flush = true};
    *posted = &connection->flush;
    return NET_SUCCESS;
}

int strict_consumed(void *receiver, int count, void *opaque_request) {
    struct connection *connection = receiver;
    const struct request *request = opaque_request;
    strict_check_cuda_context();
    REQUIRE(request == &connection->requests[connection->consumed++ % STRICT_REQUESTS] &&
                request->count == 0 && request->moved == count,
            "irecvConsumed follows each receive that is done, once");
    return NET_SUCCESS;
}

enum step {
    STEP_DONE,
    STEP_WAITS,
    STEP_FAILS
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
    enum step step = move(connection, (char *)envelope, 0, sizeof *envelope);
    if (step != STEP_DONE) {
        return step;
    }
    const int part = connection->is_sender ? 0 : part_for(request, *envelope);
    step = move(connection, request->data[part], sizeof *envelope, (size_t)envelope->bytes);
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
    strict_check_cuda_context();
    if (request->is_flush) {
        request->count = 0;
        *is_done = 1;
        return NET_SUCCESS;
    }
    struct connection *connection = request->connection;
    enum step step = STEP_DONE;
    while (step == STEP_DONE && request->moved < request->count) {
        step =
            move_message(connection, &connection->requests[connection->finished % STRICT_REQUESTS]);
    }
    *is_done = step == STEP_DONE;
    if (!*is_done) {
        return step == STEP_FAILS ? strict_lose_peer() : NET_SUCCESS;
    }
    if (strict_is_told_to_fail("test")) {
        return NET_SYSTEM_ERROR;
    }
    for (int i = 0; bytes && i < request->count; i++) {
        bytes[i] = request->parts[i].bytes;
    }
    atomic_fetch_add(&strict_net_messages_received, connection->is_sender ? 0 : request->count);
    request->count = 0;
    connection->live--;
    return NET_SUCCESS;
}
