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
#include <unistd.h>

enum {
    MOST_DEVICES = 4,
    SEAL = 0x5a
};

struct handle {
    struct sockaddr_in address;
    bool is_under_way;
    int socket;
};

struct listener {
    int socket;
    int version;
};

static net_logger *logger;

__attribute__((visibility("default"))) atomic_bool strict_net_is_blocked;
__attribute__((visibility("default"))) atomic_bool strict_net_may_go_on;

void strict_violation(const char *rule) {
    fprintf(stderr, "the strict plugin's caller broke a rule: %s\n", rule);
    abort();
}

bool strict_is_told_to_fail(const char *call) {
    static atomic_long successes;
    const char *order = getenv("STRICT_NET_FAIL");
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

static void block_if_told_to(const char *call) {
    const char *order = getenv("STRICT_NET_BLOCK");
    while (order && strcmp(order, call) == 0 && !atomic_load(&strict_net_may_go_on)) {
        atomic_store(&strict_net_is_blocked, true);
        poll(NULL, 0, 10);
    }
}

static int init(net_logger *given) {
    REQUIRE(given, "init needs a logger");
    REQUIRE(!logger, "init is called once");
    logger = given;
    return strict_is_told_to_fail("init") ? NET_SYSTEM_ERROR : NET_SUCCESS;
}

static int devices(int *count) {
    REQUIRE(logger, "init comes first");
    const char *text = getenv("STRICT_NET_DEVICES");
    *count = text ? (int)strtol(text, NULL, 10) % (MOST_DEVICES + 1) : 1;
    return NET_SUCCESS;
}

static void check_device(int device) {
    int count = 0;
    devices(&count);
    REQUIRE(device >= 0 && device < count, "a device must exist");
}

static int get_properties(int device, struct net_properties_v5 *properties) {
    static const char *const names[MOST_DEVICES] = {"strict0", "strict1", "strict2", "strict3"};
    static const char *const paths[MOST_DEVICES] = {
        "/sys/devices/pci0000:10/0000:10:00.0/0000:13:00.0",
        "/sys/devices/pci0000:90/0000:90:00.0/0000:93:00.0"};
    check_device(device);
    *properties = (struct net_properties_v5){.name = names[device],
                                             .pci_path = paths[device],
                                             .memory_kinds = NET_MEMORY_HOST,
                                             .megabits = 25000,
                                             .most_connections = 1024,
                                             .most_grouped = STRICT_GROUP};
    return strict_is_told_to_fail("getProperties") ? NET_INTERNAL_ERROR : NET_SUCCESS;
}

static int get_properties_v4(int device, struct net_properties_v4 *properties) {
    struct net_properties_v5 newer;
    const int result = get_properties(device, &newer);
    *properties = (struct net_properties_v4){
        newer.name, newer.pci_path,        newer.guid, newer.memory_kinds, newer.megabits,
        newer.port, newer.most_connections};
    return result;
}

/* A handle fills all the room that its version gives it. */
static size_t handle_bytes(int version) {
    return version == 4 ? NET_HANDLE_BYTES_V4 : NET_HANDLE_BYTES;
}

static int listen_as(int version, int device, void *opaque_handle, void **opened) {
    check_device(device);
    block_if_told_to("listen");
    if (strict_is_told_to_fail("listen")) {
        return NET_SYSTEM_ERROR;
    }
    struct listener *listener = malloc(sizeof *listener);
    REQUIRE(listener, "there must be memory");
    *listener = (struct listener){socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0), version};
    if (listener->socket < 0) {
        free(listener);
        return NET_SYSTEM_ERROR;
    }
    struct handle handle = {.address = {.sin_family = AF_INET}};
    handle.address.sin_addr.s_addr = htonl(INADDR_LOOPBACK);
    socklen_t bytes = sizeof handle.address;
    REQUIRE(bind(listener->socket, (struct sockaddr *)&handle.address, bytes) == 0 &&
                listen(listener->socket, 1) == 0 &&
                getsockname(listener->socket, (struct sockaddr *)&handle.address, &bytes) == 0,
            "there must be a port on loopback");
    memset(opaque_handle, SEAL, handle_bytes(version));
    memcpy(opaque_handle, &handle, sizeof handle);
    *opened = listener;
    return NET_SUCCESS;
}

static struct connection *new_connection(int socket, int version, bool is_sender) {
    struct connection *connection = calloc(1, sizeof *connection);
    REQUIRE(connection && socket >= 0, "there must be memory and a socket");
    const int on = 1;
    setsockopt(socket, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
    connection->socket = socket;
    connection->version = version;
    connection->is_sender = is_sender;
    return connection;
}

static bool is_readable(int socket, int milliseconds) {
    struct pollfd wanted = {.fd = socket, .events = POLLIN};
    return poll(&wanted, 1, milliseconds) == 1;
}

static int close_connection(struct connection *connection) {
    for (int i = 0; i < STRICT_REGIONS; i++) {
        REQUIRE(!connection->regions[i].start, "regions are deregistered before a close");
    }
    close(connection->socket);
    free(connection);
    return NET_SUCCESS;
}

/* From version 5, it ends only after the peer's accept, and keeps its state in the handle. */
static int connect_as(int version, int device, void *opaque_handle, void **sender) {
    check_device(device);
    REQUIRE(((char *)opaque_handle)[handle_bytes(version) - 1] == SEAL, "a handle travels whole");
    struct handle handle;
    memcpy(&handle, opaque_handle, sizeof handle);
    *sender = NULL;
    block_if_told_to("connect");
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
        *sender = version == 4 ? new_connection(handle.socket, version, true) : NULL;
    } else if (is_readable(handle.socket, 0)) {
        char greeting;
        if (read(handle.socket, &greeting, 1) != 1) {
            close(handle.socket);
            return strict_lose_peer();
        }
        *sender = new_connection(handle.socket, version, true);
    }
    return NET_SUCCESS;
}

static int accept_any(void *opaque_listener, void **receiver) {
    const struct listener *listener = opaque_listener;
    *receiver = NULL;
    block_if_told_to("accept");
    if (listener->version == 4) {
        REQUIRE(is_readable(listener->socket, 10000), "an accept that blocks follows its connect");
    } else if (!is_readable(listener->socket, 0)) {
        return NET_SUCCESS;
    }
    if (strict_is_told_to_fail("accept")) {
        return NET_SYSTEM_ERROR;
    }
    const int accepted = accept4(listener->socket, NULL, NULL, SOCK_CLOEXEC);
    if (accepted < 0 && errno == EMFILE) {
        return NET_SUCCESS; /* the caller must not wait for ever on a plugin that is never ready */
    }
    *receiver = new_connection(accepted, listener->version, false);
    if (listener->version > 4) {
        (void)send(accepted, "", 1, MSG_NOSIGNAL);
    }
    return NET_SUCCESS;
}

static int close_sender(void *sender) {
    REQUIRE(((struct connection *)sender)->is_sender, "closeSend takes a sender");
    return close_connection(sender);
}

static int close_receiver(void *receiver) {
    REQUIRE(!((struct connection *)receiver)->is_sender, "closeRecv takes a receiver");
    return close_connection(receiver);
}

static int close_listener(void *listener) {
    close(((struct listener *)listener)->socket);
    free(listener);
    return NET_SUCCESS;
}

static int send_v4(void *sender, void *data, int bytes, void *region, void **request) {
    return strict_send(sender, data, bytes, 0, region, request);
}

static int receive_v4(void *receiver, void *data, int bytes, void *region, void **request) {
    int tag = 0;
    return strict_receive(receiver, 1, &data, &bytes, &tag, &region, request);
}

/* There is no flush and no DMA-BUF, which concern GPU memory only. */
#define DEFINE_TABLE(version, properties_function, send_function, receive_function)                \
    static int listen_v##version(int device, void *handle, void **listener) {                      \
        return listen_as(version, device, handle, listener);                                       \
    }                                                                                              \
    static int connect_v##version(int device, void *handle, void **sender) {                       \
        return connect_as(version, device, handle, sender);                                        \
    }                                                                                              \
    __attribute__((visibility("default")))                                                         \
    const struct net_table_v##version ncclNetPlugin_v##version = {                                 \
        .name = "Strict",                                                                          \
        .init = init,                                                                              \
        .devices = devices,                                                                        \
        .get_properties = properties_function,                                                     \
        .listen = listen_v##version,                                                               \
        .connect = connect_v##version,                                                             \
        .accept = accept_any,                                                                      \
        .register_memory = strict_register,                                                        \
        .deregister_memory = strict_deregister,                                                    \
        .send = send_function,                                                                     \
        .receive = receive_function,                                                               \
        .test = strict_test,                                                                       \
        .close_sender = close_sender,                                                              \
        .close_receiver = close_receiver,                                                          \
        .close_listener = close_listener}

DEFINE_TABLE(4, get_properties_v4, send_v4, receive_v4);
DEFINE_TABLE(5, get_properties, strict_send, strict_receive);
DEFINE_TABLE(6, get_properties, strict_send, strict_receive);
