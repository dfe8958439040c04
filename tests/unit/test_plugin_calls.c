/* One conversation, through each version's adapter and over the UCX plugin. */
#include "support/harness.h"
#include "support/plugins.h"
#include "transport/plugin/plugin.h"

#include <signal.h>
#include <string.h>

enum {
    LARGEST = 1 << 20,
    GROUP = 3
};

#define CHECK_NET(call) CHECK_EQUAL(call, NET_SUCCESS)

static const struct plugin *plugin;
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
    CHECK_EQUAL(plugin_choose(&settings, &plugin), RONDO_OK);
    CHECK(plugin);
    for (size_t i = 0; i < sizeof outbox; i++) {
        outbox[i / LARGEST][i % LARGEST] = (char)(i % 251);
    }
}

static struct pair open_pair(void) {
    const struct net_table_v5 *calls = &plugin->calls;
    char handle[NET_HANDLE_BYTES] = {0};
    void *listener = NULL;
    struct pair pair = {0};
    CHECK_NET(calls->listen(0, handle, &listener));
    while (!pair.sender || !pair.receiver) {
        if (!pair.sender) {
            CHECK_NET(calls->connect(0, handle, &pair.sender));
        }
        if (!pair.receiver) {
            CHECK_NET(calls->accept(listener, &pair.receiver));
        }
    }
    CHECK_NET(calls->close_listener(listener));
    CHECK_NET(calls->register_memory(pair.sender, outbox, sizeof outbox, NET_MEMORY_HOST,
                                     &pair.outbox_region));
    CHECK_NET(calls->register_memory(pair.receiver, inbox, sizeof inbox, NET_MEMORY_HOST,
                                     &pair.inbox_region));
    return pair;
}

static void close_sender(const struct pair *pair) {
    CHECK_NET(plugin->calls.deregister_memory(pair->sender, pair->outbox_region));
    CHECK_NET(plugin->calls.close_sender(pair->sender));
}

static void close_receiver(const struct pair *pair) {
    CHECK_NET(plugin->calls.deregister_memory(pair->receiver, pair->inbox_region));
    CHECK_NET(plugin->calls.close_receiver(pair->receiver));
}

static void *post_receive(const struct pair *pair, int count) {
    void *data[GROUP] = {inbox[0], inbox[1], inbox[2]};
    int room[GROUP] = {LARGEST, LARGEST, LARGEST};
    int tags[GROUP] = {0, 1, 2};
    void *regions[GROUP] = {pair->inbox_region, pair->inbox_region, pair->inbox_region};
    void *request = NULL;
    memset(inbox, -1, sizeof inbox);
    while (!request) {
        CHECK_NET(count == 1 ? plugin_receive(plugin, pair->receiver, data[0], room[0], regions[0],
                                              &request)
                             : plugin->calls.receive(pair->receiver, count, data, room, tags,
                                                     regions, &request));
    }
    return request;
}

static bool is_pending(void **request, int *bytes) {
    int is_done = 0;
    if (*request) {
        CHECK_NET(plugin->calls.test(*request, &is_done, bytes));
    }
    *request = is_done ? NULL : *request;
    return *request != NULL;
}

/* The sends go in the reverse order of their tags. */
static void check_transfer(const struct pair *pair, int count, const int *sizes) {
    void *receive = post_receive(pair, count);
    int received[GROUP] = {0};
    for (int tag = count - 1; tag >= 0; tag--) {
        void *send = NULL;
        while (!send) {
            CHECK_NET(tag == 0 ? plugin_send(plugin, pair->sender, outbox[0], sizes[0],
                                             pair->outbox_region, &send)
                               : plugin->calls.send(pair->sender, outbox[tag], sizes[tag], tag,
                                                    pair->outbox_region, &send));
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
}

static void converse(int version, bool has_groups) {
    static const int sizes[] = {0, LARGEST, 1, 9000, 70001};
    load();
    CHECK_EQUAL(plugin->version, version);
    CHECK_EQUAL(plugin->devices[0].most_grouped >= GROUP, has_groups);
    const struct pair first = open_pair();
    const struct pair second = open_pair();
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
    for (int is_done = 0; result == NET_SUCCESS;) {
        result = plugin->calls.test(orphan, &is_done, NULL);
        CHECK(!is_done);
    }
    CHECK_EQUAL(result, NET_REMOTE_ERROR);
    close_receiver(&first);
    check_transfer(&second, 1, &sizes[1]);
    close_receiver(&second);
    close_sender(&second);
}

static void version_4(void) {
    use_strict_plugin(4);
    converse(4, false);
}

static void version_5(void) {
    use_strict_plugin(5);
    converse(5, true);
}

static void version_6(void) {
    use_strict_plugin(6);
    converse(6, true);
}

static void ucx(void) {
    use_ucx_plugin();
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
    CHECK_NET(plugin->calls.listen(0, handle, &listener));
    memcpy(wrong, handle, sizeof wrong);
    wrong[key_offset] ^= 1;
    while (!stranger && plugin->calls.connect(0, wrong, &stranger) == NET_SUCCESS) {
        CHECK_NET(plugin->calls.accept(listener, &pair.receiver));
        CHECK(!pair.receiver);
    }
    while (!pair.sender || !pair.receiver) {
        CHECK_NET(pair.sender ? NET_SUCCESS : plugin->calls.connect(0, handle, &pair.sender));
        CHECK_NET(pair.receiver ? NET_SUCCESS : plugin->calls.accept(listener, &pair.receiver));
    }
    CHECK_NET(stranger ? plugin->calls.close_sender(stranger) : NET_SUCCESS);
    CHECK_NET(plugin->calls.close_listener(listener));
    const int bytes = 100000;
    check_transfer(&pair, 1, &bytes);
    CHECK_NET(plugin->calls.close_receiver(pair.receiver));
    CHECK_NET(plugin->calls.close_sender(pair.sender));
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(version_4),
        CASE(version_5),
        CASE(version_6),
        CASE(ucx),
        CASE(ucx_turns_away_a_caller_with_the_wrong_key),
    };
    signal(SIGPIPE, SIG_IGN); /* these calls go past the shield */
    return RUN_CASES(cases, argc, argv);
}
