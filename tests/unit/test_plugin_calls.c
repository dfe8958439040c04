/* One conversation, through each version's adapter and over the UCX plugin. */
#include "support/capture.h"
#include "support/harness.h"
#include "support/plugins.h"
#include "transport/plugin/instance.h"

#include <glob.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    LARGEST = 1 << 20,
    GROUP = 3
};

#define CHECK_NET(call) CHECK_EQUAL(call, NET_SUCCESS)

static const struct plugin *plugin;
static struct plugin_instance *instance;
static char outbox[GROUP][LARGEST];
static char inbox[GROUP][LARGEST];

struct pair {
    void *sender;
    void *receiver;
    void *outbox_region;
    void *inbox_region;
};

static void load(void) {
    struct settings settings;
    CHECK_EQUAL(settings_load(&settings), RONDO_OK);
    CHECK_EQUAL(plugin_choose(&settings, NULL, &plugin), RONDO_OK);
    CHECK(plugin);
    instance = plugin_instance_open(plugin, 0, NULL, 1, &(struct text){0});
    CHECK(instance);
    for (size_t i = 0; i < sizeof outbox; i++) {
        outbox[i / LARGEST][i % LARGEST] = (char)(i % 251);
    }
}

static int try_listen(char *handle, void **listener) {
    return plugin->calls.listen(&plugin->calls, instance->context, 0, handle, listener);
}

static int try_connect(char *handle, void **sender) {
    return *sender ? NET_SUCCESS
                   : plugin->calls.connect(&plugin->calls, instance->context, 0, handle, sender);
}

static int try_accept(void *listener, void **receiver) {
    return *receiver ? NET_SUCCESS : plugin->calls.accept(&plugin->calls, listener, receiver);
}

static struct pair open_pair(int kind) {
    char handle[NET_HANDLE_BYTES] = {0};
    void *listener = NULL;
    struct pair pair = {0};
    CHECK_NET(try_listen(handle, &listener));
    while (!pair.sender || !pair.receiver) {
        CHECK_NET(try_connect(handle, &pair.sender));
        CHECK_NET(try_accept(listener, &pair.receiver));
    }
    CHECK_NET(plugin_close_listener(instance, listener));
    CHECK_NET(
        plugin_register(instance, pair.sender, outbox, sizeof outbox, kind, &pair.outbox_region));
    CHECK_NET(
        plugin_register(instance, pair.receiver, inbox, sizeof inbox, kind, &pair.inbox_region));
    return pair;
}

static void close_sender(const struct pair *pair) {
    CHECK_NET(plugin_deregister(instance, pair->sender, pair->outbox_region));
    CHECK_NET(plugin_close_sender(instance, pair->sender));
}

static void close_receiver(const struct pair *pair) {
    CHECK_NET(plugin_deregister(instance, pair->receiver, pair->inbox_region));
    CHECK_NET(plugin_close_receiver(instance, pair->receiver));
}

static void list_inboxes(const struct pair *pair, struct plugin_buffer buffers[GROUP]) {
    for (int tag = 0; tag < GROUP; tag++) {
        buffers[tag] = (struct plugin_buffer){inbox[tag], LARGEST, tag, pair->inbox_region};
    }
}

static void *post_receive(const struct pair *pair, int count) {
    struct plugin_buffer buffers[GROUP];
    list_inboxes(pair, buffers);
    void *request = NULL;
    memset(inbox, -1, sizeof inbox);
    while (!request) {
        CHECK_NET(plugin_receive(instance, pair->receiver, count, buffers, &request));
    }
    return request;
}

static bool is_pending(void **request, int *bytes) {
    bool is_done = false;
    if (*request) {
        CHECK_NET(plugin_test(instance, *request, &is_done, bytes));
    }
    *request = is_done ? NULL : *request;
    return *request != NULL;
}

/* The sends go in the reverse order of their tags. */
static void check_transfer(const struct pair *pair, int count, const int *sizes) {
    void *const posted = post_receive(pair, count);
    void *receive = posted;
    int received[GROUP] = {0};
    for (int tag = count - 1; tag >= 0; tag--) {
        const struct plugin_buffer buffer = {outbox[tag], (size_t)sizes[tag], tag,
                                             pair->outbox_region};
        void *send = NULL;
        while (!send) {
            CHECK_NET(plugin_send(instance, pair->sender, &buffer, &send));
        }
        while (is_pending(&send, NULL)) {
            is_pending(&receive, received);
        }
    }
    while (is_pending(&receive, received)) {
    }
    for (int tag = 0; tag < count; tag++) {
        CHECK_EQUAL(received[tag], sizes[tag]);
        CHECK(memcmp(inbox[tag], outbox[tag], (size_t)sizes[tag]) == 0);
        CHECK(sizes[tag] == LARGEST || inbox[tag][sizes[tag]] == (char)-1);
    }
    CHECK_NET(plugin_receive_consumed(instance, pair->receiver, count, posted));
}

static void converse(int version, bool has_groups) {
    static const int sizes[] = {0, LARGEST, 1, 9000, 70001};
    CHECK_EQUAL(plugin->version, version);
    CHECK_EQUAL(plugin->devices[0].most_grouped >= GROUP, has_groups);
    const struct pair first = open_pair(NET_MEMORY_HOST);
    const struct pair second = open_pair(NET_MEMORY_HOST);
    for (size_t i = 0; i < LENGTH(sizes); i++) {
        check_transfer(i % 2 ? &first : &second, 1, &sizes[i]);
    }
    if (has_groups) {
        check_transfer(&first, GROUP, sizes);
    }

    /* A close ends its own connection's receives, and no other's. */
    void *orphan = post_receive(&first, 1);
    close_sender(&first);
    int result = NET_SUCCESS;
    for (bool is_done = false; result == NET_SUCCESS;) {
        result = plugin_test(instance, orphan, &is_done, NULL);
        CHECK(!is_done);
    }
    CHECK_EQUAL(result, NET_REMOTE_ERROR);
    close_receiver(&first);
    check_transfer(&second, 1, &sizes[1]);
    close_receiver(&second);
    close_sender(&second);
}

/* What a version lacks has its default. */
static void check_properties(int version) {
    const struct net_properties_v12 *device = plugin_properties(instance);
    CHECK(strcmp(device->name, "strict0") == 0 && strstr(device->pci_path, "0000:13:00.0"));
    CHECK(device->guid == 77 && device->megabits == 25000 && device->port == 3);
    CHECK_EQUAL(device->most_connections, 1024);
    CHECK_EQUAL((int)device->latency, version >= 5 ? 5 : 0);
    CHECK_EQUAL(device->memory_kinds,
                NET_MEMORY_HOST | NET_MEMORY_CUDA | (version >= 6 ? NET_MEMORY_DMA_BUFFER : 0));
    CHECK_EQUAL(device->has_global_regions, version >= 8);
    CHECK_EQUAL(device->forces_flush, version >= 9);
    CHECK_EQUAL(device->parts.count, version >= 9 ? 2 : 1);
    CHECK_EQUAL(device->parts.devices[1], version >= 9 ? 9 : 0);
    CHECK_EQUAL(device->most_bytes, version >= 9 ? 1 << 25 : 1 << 30);
    CHECK_EQUAL(device->most_in_multi_request, version >= 11 ? 6 : 1);
    CHECK_EQUAL(device->rail, version >= 12 ? 7 : -1);
    CHECK_EQUAL(device->plane, version >= 12 ? 8 : -1);
}

static void check_gpu_memory(int version) {
    static const int sizes[GROUP] = {5, 6, 7};
    const int count = version >= 5 ? GROUP : 1;
    const struct pair pair = open_pair(NET_MEMORY_CUDA);
    check_transfer(&pair, count, sizes);
    struct plugin_buffer buffers[GROUP];
    list_inboxes(&pair, buffers);
    void *request;
    CHECK_NET(plugin_flush(instance, pair.receiver, count, buffers, &request));
    CHECK(is_pending(&request, NULL) && !is_pending(&request, NULL));
    CHECK_EQUAL(strict_traffic(0).device_bytes_flushed, count * LARGEST);

    void *region = NULL;
    CHECK_EQUAL(
        plugin_register_dma_buffer(instance, pair.receiver, inbox, LARGEST, LARGEST, 0, &region),
        version >= 6 ? NET_SUCCESS : NET_INVALID_USAGE);
    CHECK_NET(region ? plugin_deregister(instance, pair.receiver, region) : NET_SUCCESS);
    close_receiver(&pair);
    close_sender(&pair);
}

/* None of these may reach the plugin, where a size could be cut down to an int. */
static void check_limits(int version) {
    const struct plugin_buffer huge = {.bytes = ((size_t)1 << 32) + 1};
    const struct plugin_buffer many[PLUGIN_MOST_GROUPED] = {0};
    void *made;
    CHECK_EQUAL(plugin_send(instance, NULL, &huge, &made), NET_INVALID_ARGUMENT);
    CHECK_EQUAL(plugin_receive(instance, NULL, 1, &huge, &made), NET_INVALID_ARGUMENT);
    CHECK_EQUAL(
        plugin_receive(instance, NULL, plugin_properties(instance)->most_grouped + 1, many, &made),
        NET_INVALID_ARGUMENT);
    CHECK(version >= 8 || plugin_register(instance, NULL, inbox, huge.bytes, NET_MEMORY_HOST,
                                          &made) == NET_INVALID_ARGUMENT);
}

static void try_version(int version) {
    use_strict_plugin(version);
    setenv("STRICT_NET_GPU", "pretend", 1);
    load();
    check_properties(version);
    converse(version, version >= 5);
    check_gpu_memory(version);
    check_limits(version);
    plugin_instance_close(instance);
}

static void version_4(void) {
    try_version(4);
}

static void version_5(void) {
    try_version(5);
}

static void version_6(void) {
    try_version(6);
}

static void version_7(void) {
    try_version(7);
}

static void version_8(void) {
    try_version(8);
}

static void version_9(void) {
    try_version(9);
}

static void version_10(void) {
    try_version(10);
}

static void version_11(void) {
    try_version(11);
}

static void version_12(void) {
    try_version(12);
}

static void ucx(void) {
    use_ucx_plugin();
    load();
    converse(6, true);
}

static void ucx_turns_away_a_caller_with_the_wrong_key(void) {
    use_ucx_plugin();
    load();
    const size_t key_offset = 32;
    char handle[NET_HANDLE_BYTES] = {0};
    char wrong[NET_HANDLE_BYTES];
    void *listener = NULL;
    void *stranger = NULL;
    struct pair pair = {0};
    CHECK_NET(try_listen(handle, &listener));
    memcpy(wrong, handle, sizeof wrong);
    wrong[key_offset] ^= 1;
    while (!stranger && try_connect(wrong, &stranger) == NET_SUCCESS) {
        CHECK_NET(try_accept(listener, &pair.receiver));
        CHECK(!pair.receiver);
    }
    while (!pair.sender || !pair.receiver) {
        CHECK_NET(try_connect(handle, &pair.sender));
        CHECK_NET(try_accept(listener, &pair.receiver));
    }
    CHECK_NET(stranger ? plugin_close_sender(instance, stranger) : NET_SUCCESS);
    CHECK_NET(plugin_close_listener(instance, listener));
    const int bytes = 100000;
    check_transfer(&pair, 1, &bytes);
    CHECK_NET(plugin_close_receiver(instance, pair.receiver));
    CHECK_NET(plugin_close_sender(instance, pair.sender));
}

/* More than the plugin's spare callers, which connect in the reverse order of their listeners. */
static void ucx_gives_each_listener_its_own_caller(void) {
    enum {
        PAIRS = 7
    };
    use_ucx_plugin();
    load();
    char handles[PAIRS + 1][NET_HANDLE_BYTES] = {{0}};
    void *listeners[PAIRS + 1];
    struct pair pairs[PAIRS + 1] = {{0}};
    for (int i = 0; i <= PAIRS; i++) {
        CHECK_NET(try_listen(handles[i], &listeners[i]));
    }
    /* The last is closed while its caller is on the way, as in an abort. */
    int result = try_connect(handles[PAIRS], &pairs[PAIRS].sender);
    CHECK_NET(plugin_close_listener(instance, listeners[PAIRS]));
    for (int missing = PAIRS; missing > 0 || (result == NET_SUCCESS && !pairs[PAIRS].sender);) {
        result = result == NET_SUCCESS ? try_connect(handles[PAIRS], &pairs[PAIRS].sender) : result;
        missing = 0;
        for (int i = 0; i < PAIRS; i++) {
            CHECK_NET(try_connect(handles[PAIRS - 1 - i], &pairs[PAIRS - 1 - i].sender));
            CHECK_NET(try_accept(listeners[i], &pairs[i].receiver));
            missing += !pairs[i].sender || !pairs[i].receiver;
        }
    }
    CHECK_NET(pairs[PAIRS].sender ? plugin_close_sender(instance, pairs[PAIRS].sender) : 0);
    for (int i = 0; i < PAIRS; i++) {
        CHECK_NET(plugin_close_listener(instance, listeners[i]));
        check_transfer(&pairs[i], 1, &(int){1000 + i});
        CHECK_NET(plugin_close_receiver(instance, pairs[i].receiver));
        CHECK_NET(plugin_close_sender(instance, pairs[i].sender));
    }
}

/* The loader looks for cards with these two. */
static bool has_card;

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int glob(const char *pattern, int flags, int (*on_error)(const char *, int), glob_t *entries) {
    (void)flags;
    (void)on_error;
    (void)entries;
    return has_card && strstr(pattern, "/infiniband/") ? 0 : GLOB_NOMATCH;
}

/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
void globfree(glob_t *entries) {
    (void)entries;
}

static const char *log_of_choosing_tcp(void) {
    struct settings settings;
    CHECK_EQUAL(settings_load(&settings), RONDO_OK);
    const struct capture capture = capture_begin(STDERR_FILENO);
    const rondo_status status = plugin_choose(&settings, NULL, &plugin);
    const char *log = capture_end(capture);
    CHECK(status == RONDO_OK && !plugin);
    return log;
}

static void tcp_beside_an_rdma_card_gets_a_warning(void) {
    use_ucx_plugin();
    unsetenv("NCCL_NET");
    unsetenv("UCX_TLS");
    setenv("NCCL_IB_HCA", "=absent", 1);
    CHECK_EQUAL(occurrences(log_of_choosing_tcp(), "RDMA card"), 0);
    has_card = true;
    setenv("NCCL_IB_DISABLE", "1", 1);
    CHECK_EQUAL(occurrences(log_of_choosing_tcp(), "RDMA card"), 0);
    unsetenv("NCCL_IB_DISABLE");
    const char *log = log_of_choosing_tcp();
    CHECK_CONTAINS(log, "this host has an RDMA card, but the network is TCP");
    CHECK_CONTAINS(log, "allowed by NCCL_IB_HCA");
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(version_4),
        CASE(version_5),
        CASE(version_6),
        CASE(version_7),
        CASE(version_8),
        CASE(version_9),
        CASE(version_10),
        CASE(version_11),
        CASE(version_12),
        CASE(ucx),
        CASE(ucx_turns_away_a_caller_with_the_wrong_key),
        CASE(ucx_gives_each_listener_its_own_caller),
        CASE(tcp_beside_an_rdma_card_gets_a_warning),
    };
    signal(SIGPIPE, SIG_IGN); /* these calls go past the shield */
    return RUN_CASES(cases, argc, argv);
}
