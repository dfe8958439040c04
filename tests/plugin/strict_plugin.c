#include "strict.h"

#include <errno.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

enum {
    SEAL = 0x5a
};

struct handle {
    struct sockaddr_in address;
    uint64_t comm_id;
    bool is_under_way;
    int socket;
};

struct listener {
    int socket;
    int version;
    int device;
    struct context *context;
    void *cuda_context;
};

struct context {
    uint64_t comm_id;
    atomic_int open_count; /* of listeners and connections */
    atomic_long thread;    /* the latest to listen, connect or accept */
};

static net_logger *logger;

/* As AWS's plugin would, it counts an endpoint for each thread that listens or connects. */
__attribute__((visibility("default"))) atomic_int strict_net_endpoint_count;
__attribute__((visibility("default"))) atomic_int strict_net_listen_count;
__attribute__((visibility("default"))) atomic_int strict_net_context_count;

__attribute__((visibility("default"))) atomic_bool strict_net_is_blocked;
__attribute__((visibility("default"))) atomic_bool strict_net_may_go_on;
__attribute__((visibility("default"))) atomic_bool strict_net_ignores_orders;

static const char *order_in(const char *variable) {
    return atomic_load(&strict_net_ignores_orders) ? NULL : getenv(variable);
}

void strict_violation(const char *rule) {
    fprintf(stderr, "the strict plugin's caller broke a rule: %s\n", rule);
    abort();
}

bool strict_is_told_to_fail(const char *call) {
    static atomic_long successes;
    const char *order = order_in("STRICT_NET_FAIL");
    const size_t length = strlen(call);
    if (!order || strncmp(order, call, length) != 0 || (order[length] && order[length] != ':')) {
        return false;
    }
    if (order[length] && atomic_fetch_add(&successes, 1) < strtol(order + length + 1, NULL, 10)) {
        return false;
    }
    logger(NET_LOG_WARN, NET_LOG_SUBSYSTEM, __FILE__, __LINE__, "told to fail in %s", call);
    return true;
}

int strict_lose_peer(void) {
    logger(NET_LOG_WARN, NET_LOG_SUBSYSTEM, __FILE__, __LINE__, "the peer has hung up");
    raise(SIGPIPE); /* as a write to its socket might */
    return NET_REMOTE_ERROR;
}

void strict_block_if_told_to(const char *call) {
    const char *order = order_in("STRICT_NET_BLOCK");
    while (order && strcmp(order, call) == 0 && !atomic_load(&strict_net_may_go_on)) {
        atomic_store(&strict_net_is_blocked, true);
        poll(NULL, 0, 10);
    }
}

int strict_most_grouped(void) {
    return getenv("STRICT_NET_UNGROUPED") ? 1 : STRICT_GROUP;
}

bool strict_thread_is_alive(long thread) {
    return syscall(SYS_tgkill, getpid(), thread, 0) == 0;
}

int strict_init(net_logger *given) {
    REQUIRE(given, "init needs a logger");
    REQUIRE(!logger, "init is called once");
    logger = given;
    strict_gpu_init();
    return strict_is_told_to_fail("init") ? NET_SYSTEM_ERROR : NET_SUCCESS;
}

int strict_init_context(void **opened, uint64_t comm_id, net_logger *given) {
    const int result = !logger                          ? strict_init(given)
                       : strict_is_told_to_fail("init") ? NET_SYSTEM_ERROR
                                                        : NET_SUCCESS;
    strict_check_cuda_context(NULL);
    if (result == NET_SUCCESS) {
        struct context *context = calloc(1, sizeof *context);
        REQUIRE(context, "there must be memory");
        context->comm_id = comm_id;
        atomic_fetch_add(&strict_net_context_count, 1);
        *opened = context;
    }
    return result;
}

int strict_finalize(void *opaque_context) {
    struct context *context = opaque_context;
    strict_check_cuda_context(NULL);
    REQUIRE(atomic_load(&context->open_count) == 0, "finalize follows a context's last close");
    atomic_fetch_sub(&strict_net_context_count, 1);
    free(context);
    return NET_SUCCESS;
}

int strict_devices(int *count) {
    strict_check_cuda_context(NULL);
    REQUIRE(logger, "init comes first");
    const char *text = getenv("STRICT_NET_DEVICES");
    *count = text ? (int)strtol(text, NULL, 10) % (STRICT_MOST_DEVICES + 1) : 1;
    return NET_SUCCESS;
}

static void check_device(int device) {
    int count = 0;
    strict_devices(&count);
    REQUIRE(device >= 0 && device < count, "a device must exist");
}

int strict_describe(int device, struct net_properties_v12 *properties) {
    static const char *const names[STRICT_MOST_DEVICES] = {
        "strict0", "strict1", "strict2", "strict3", "strict4", "strict5", "strict6", "strict7"};
    static const char *const paths[STRICT_MOST_DEVICES] = {
        "/sys/devices/pci0000:10/0000:10:00.0/0000:13:00.0",
        "/sys/devices/pci0000:90/0000:90:00.0/0000:93:00.0"};
    check_device(device);
    const int gpu_kinds =
        strict_gpu_mode() != GPU_NEVER ? NET_MEMORY_CUDA | NET_MEMORY_DMA_BUFFER : 0;
    *properties = (struct net_properties_v12){.name = names[device],
                                              .pci_path = paths[device],
                                              .guid = 77,
                                              .memory_kinds = NET_MEMORY_HOST | gpu_kinds,
                                              .has_global_regions = 1,
                                              .forces_flush = 1,
                                              .megabits = 25000,
                                              .port = 3,
                                              .latency = 5,
                                              .most_connections = 1024,
                                              .most_grouped = strict_most_grouped(),
                                              .parts = {2, {device, 9}},
                                              .most_bytes = 1 << 25,
                                              .most_collective_bytes = 1 << 24,
                                              .most_in_multi_request = 6,
                                              .rail = 7,
                                              .plane = 8};
    return strict_is_told_to_fail("getProperties") ? NET_INTERNAL_ERROR : NET_SUCCESS;
}

/* A handle fills all the room that its version gives it. */
static size_t handle_bytes(int version) {
    return version == 4 ? NET_HANDLE_BYTES_V4 : NET_HANDLE_BYTES;
}

static void note_thread(struct context *context) {
    static _Thread_local bool has_endpoint;
    atomic_fetch_add(&strict_net_endpoint_count, !has_endpoint);
    has_endpoint = true;
    const long previous = context ? atomic_exchange(&context->thread, gettid()) : 0;
    REQUIRE(!previous || strict_thread_is_alive(previous),
            "a thread that makes connections lasts as long as its context");
}

static void count_open(struct context *context, int change) {
    if (context) {
        atomic_fetch_add(&context->open_count, change);
    }
}

int strict_listen(int version, void *context, int device, void *opaque_handle, void **opened) {
    REQUIRE(context || version < 11, "listen takes a context");
    note_thread(context);
    atomic_fetch_add(&strict_net_listen_count, 1);
    check_device(device);
    strict_block_if_told_to("listen");
    if (strict_is_told_to_fail("listen")) {
        return NET_SYSTEM_ERROR;
    }
    struct listener *listener = malloc(sizeof *listener);
    REQUIRE(listener, "there must be memory");
    *listener = (struct listener){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), version, device,
                                  context, strict_current_context()};
    if (listener->socket < 0) {
        free(listener);
        return NET_SYSTEM_ERROR;
    }
    struct handle handle = {.address = {.sin_family = AF_INET}};
    handle.address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    handle.comm_id = context ? listener->context->comm_id : 0;
    socklen_t bytes = sizeof handle.address;
    REQUIRE(bind(listener->socket, (struct sockaddr *)&handle.address, bytes) == 0 &&
                listen(listener->socket, 1) == 0 &&
                getsockname(listener->socket, (struct sockaddr *)&handle.address, &bytes) == 0,
            "there must be a port on loopback");
    memset(opaque_handle, SEAL, handle_bytes(version));
    memcpy(opaque_handle, &handle, sizeof handle);
    count_open(context, 1);
    *opened = listener;
    return NET_SUCCESS;
}

static struct connection *new_connection(int socket, int version, int device,
                                         struct context *context, bool is_sender) {
    struct connection *connection = calloc(1, sizeof *connection);
    REQUIRE(connection && socket >= 0, "there must be memory and a socket");
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    connection->socket = socket;
    connection->version = version;
    connection->device = device;
    connection->context = context;
    connection->cuda_context = strict_current_context();
    count_open(context, 1);
    connection->is_sender = is_sender;
    return connection;
}

static bool is_readable(int socket, int milliseconds) {
    struct pollfd wanted = {.fd = socket, .events = POLLIN};
    return poll(&wanted, 1, milliseconds) == 1;
}

/* In milliseconds, as for poll. */
static int peer_wait(void) {
    return getenv("STRICT_NET_WAIT") ? -1 : 0;
}

static int close_connection(struct connection *connection) {
    for (int i = 0; i < STRICT_REGIONS; i++) {
        REQUIRE(!connection->regions[i].start, "regions are deregistered before a close");
    }
    strict_check_cuda_context(connection->cuda_context);
    count_open(connection->context, -1);
    close(connection->socket);
    free(connection);
    return NET_SUCCESS;
}

/* From version 5, it ends only after the peer's accept, and keeps its state in the handle. */
int strict_connect(int version, void *context, int device, void *opaque_handle, void **sender) {
    REQUIRE(context || version < 11, "connect takes a context");
    note_thread(context);
    check_device(device);
    REQUIRE(((char *)opaque_handle)[handle_bytes(version) - 1] == SEAL, "a handle travels whole");
    struct handle handle;
    memcpy(&handle, opaque_handle, sizeof handle);
    REQUIRE(!context || ((struct context *)context)->comm_id == handle.comm_id,
            "a communicator has one id on all its ranks");
    *sender = NULL;
    strict_block_if_told_to("connect");
    if (!handle.is_under_way) {
        if (strict_is_told_to_fail("connect")) {
            return NET_SYSTEM_ERROR;
        }
        handle.is_under_way = true;
        handle.socket = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
        memcpy(opaque_handle, &handle, sizeof handle);
        if (connect(handle.socket, (struct sockaddr *)&handle.address, sizeof handle.address) !=
            0) {
            close(handle.socket);
            return strict_lose_peer();
        }
        *sender =
            version == 4 ? new_connection(handle.socket, version, device, context, true) : NULL;
        if (version == 4 || peer_wait() == 0) {
            return NET_SUCCESS;
        }
    }
    if (is_readable(handle.socket, peer_wait())) {
        char greeting;
        if (read(handle.socket, &greeting, 1) != 1) {
            close(handle.socket);
            return strict_lose_peer();
        }
        *sender = new_connection(handle.socket, version, device, context, true);
    }
    return NET_SUCCESS;
}

int strict_accept(void *opaque_listener, void **receiver) {
    const struct listener *listener = opaque_listener;
    *receiver = NULL;
    strict_check_cuda_context(listener->cuda_context);
    note_thread(listener->context);
    strict_block_if_told_to("accept");
    if (listener->version == 4) {
        REQUIRE(is_readable(listener->socket, 10000), "an accept that blocks follows its connect");
    } else if (!is_readable(listener->socket, peer_wait())) {
        return NET_SUCCESS;
    }
    if (strict_is_told_to_fail("accept")) {
        return NET_SYSTEM_ERROR;
    }
    const int accepted = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
    if (accepted < 0 && errno == EMFILE) {
        return NET_SUCCESS; /* the caller must not wait for ever on a plugin that is never ready */
    }
    *receiver =
        new_connection(accepted, listener->version, listener->device, listener->context, false);
    if (listener->version > 4) {
        (void)send(accepted, "", 1, MSG_NOSIGNAL);
    }
    return NET_SUCCESS;
}

int strict_close_sender(void *sender) {
    REQUIRE(((struct connection *)sender)->is_sender, "closeSend takes a sender");
    return close_connection(sender);
}

int strict_close_receiver(void *receiver) {
    REQUIRE(!((struct connection *)receiver)->is_sender, "closeRecv takes a receiver");
    return close_connection(receiver);
}

int strict_close_listener(void *listener) {
    strict_check_cuda_context(((struct listener *)listener)->cuda_context);
    count_open(((struct listener *)listener)->context, -1);
    close(((struct listener *)listener)->socket);
    free(listener);
    return NET_SUCCESS;
}
