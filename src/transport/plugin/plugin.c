#include "transport/plugin/plugin.h"

#include "util/log.h"
#include "util/util.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    LINE_BYTES = 512,
    MOST_GROUPED = 8
};

static _Thread_local char last_warning[LINE_BYTES];

/* Plugins warn of things that Rondo recovers from, so most warnings are loud only in an error. */
__attribute__((format(printf, 5, 6))) static void log_for_plugin(int level,
                                                                 unsigned long subsystems,
                                                                 const char *file, int line,
                                                                 const char *format, ...) {
    (void)subsystems;
    (void)file;
    (void)line;
    const bool is_warning = level == NET_LOG_WARN || level == NET_LOG_ABORT;
    const enum log_level own_level = level == NET_LOG_TRACE ? LOG_TRACE : LOG_INFO;
    if (!is_warning && !log_enabled(own_level)) {
        return;
    }
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    if (is_warning) {
        memcpy(last_warning, text, sizeof text);
    }
    log_at(own_level, "plugin: %s", text);
}

static void add_last_warning(struct text *text) {
    if (last_warning[0]) {
        text_add(text, " (%s)", last_warning);
    }
    last_warning[0] = '\0';
}

void plugin_explain(const char *call, int result, struct text *text) {
    static const char *const names[] = {
        [NET_CUDA_ERROR] = "ncclUnhandledCudaError", [NET_SYSTEM_ERROR] = "ncclSystemError",
        [NET_INTERNAL_ERROR] = "ncclInternalError",  [NET_INVALID_ARGUMENT] = "ncclInvalidArgument",
        [NET_INVALID_USAGE] = "ncclInvalidUsage",    [NET_REMOTE_ERROR] = "ncclRemoteError"};
    if (result > 0 && (size_t)result < COUNT_OF(names)) {
        text_add(text, "its %s gave %s", call, names[result]);
    } else {
        text_add(text, "its %s gave error %d", call, result);
    }
    add_last_warning(text);
}

/* ---- SIGPIPE ---- */

static sigset_t sigpipe_alone(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

bool plugin_block_sigpipe(const struct plugin *plugin) {
    if (!plugin->may_raise_sigpipe) {
        return false;
    }
    const sigset_t sigpipe = sigpipe_alone();
    sigset_t before;
    return pthread_sigmask(SIG_BLOCK, &sigpipe, &before) == 0 && !sigismember(&before, SIGPIPE);
}

void plugin_unblock_sigpipe(bool has_blocked) {
    if (has_blocked) {
        const sigset_t sigpipe = sigpipe_alone();
        sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
        pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
    }
}

/* ---- Adapters ---- */

#define COMMON_MEMBERS_OF(table)                                                                   \
    .name = (table)->name, .init = (table)->init, .devices = (table)->devices,                     \
    .listen = (table)->listen, .connect = (table)->connect, .accept = (table)->accept,             \
    .register_memory = (table)->register_memory, .deregister_memory = (table)->deregister_memory,  \
    .test = (table)->test, .close_sender = (table)->close_sender,                                  \
    .close_receiver = (table)->close_receiver, .close_listener = (table)->close_listener

static struct net_table_v5 adapt(const struct plugin *plugin) {
    if (plugin->version == 4) {
        const struct net_table_v4 *table = plugin->table;
        return (struct net_table_v5){COMMON_MEMBERS_OF(table)};
    }
    if (plugin->version == 5) {
        return *(const struct net_table_v5 *)plugin->table;
    }
    const struct net_table_v6 *table = plugin->table;
    return (struct net_table_v5){COMMON_MEMBERS_OF(table), .get_properties = table->get_properties,
                                 .send = table->send, .receive = table->receive};
}

static int get_properties(const struct plugin *plugin, int device,
                          struct net_properties_v5 *properties) {
    if (plugin->version > 4) {
        return plugin->calls.get_properties(device, properties);
    }
    /* Some plugins fill in a later version's properties here, so there is room for those. */
    union {
        struct net_properties_v5 room;
        struct net_properties_v4 old;
    } given = {0};
    const struct net_table_v4 *table = plugin->table;
    const int result = table->get_properties(device, &given.old);
    *properties = (struct net_properties_v5){.name = given.old.name,
                                             .pci_path = given.old.pci_path,
                                             .memory_kinds = given.old.memory_kinds,
                                             .megabits = given.old.megabits};
    return result;
}

int plugin_send(const struct plugin *plugin, void *sender, void *data, int bytes, void *region,
                void **request) {
    const struct net_table_v4 *old = plugin->table;
    *request = NULL;
    return plugin->version == 4 ? old->send(sender, data, bytes, region, request)
                                : plugin->calls.send(sender, data, bytes, 0, region, request);
}

int plugin_receive(const struct plugin *plugin, void *receiver, void *data, int bytes, void *region,
                   void **request) {
    const struct net_table_v4 *old = plugin->table;
    int tag = 0;
    *request = NULL;
    return plugin->version == 4
               ? old->receive(receiver, data, bytes, region, request)
               : plugin->calls.receive(receiver, 1, &data, &bytes, &tag, &region, request);
}

/* ---- Starting ---- */

static int clamp(int value, int least, int most) {
    return value < least ? least : value > most ? most : value;
}

static bool succeeds(const char *call, int result, struct text *why) {
    if (result != NET_SUCCESS) {
        plugin_explain(call, result, why);
    }
    return result == NET_SUCCESS;
}

static bool list_devices(struct plugin *plugin, struct text *why) {
    int count = 0;
    if (!succeeds("devices", plugin->calls.devices(&count), why)) {
        return false;
    }
    plugin->device_count = clamp(count, 0, PLUGIN_MOST_DEVICES);
    if (plugin->device_count == 0) {
        text_add(why, "it found no device");
        add_last_warning(why);
        return false;
    }
    for (int index = 0; index < plugin->device_count; index++) {
        struct net_properties_v5 *device = &plugin->devices[index];
        if (!succeeds("getProperties", get_properties(plugin, index, device), why)) {
            return false;
        }
        device->name = device->name ? device->name : "unnamed";
        device->most_grouped = clamp(device->most_grouped, 1, MOST_GROUPED);
    }
    return true;
}

bool plugin_start(struct plugin *plugin, struct text *why) {
    last_warning[0] = '\0';
    plugin->calls = adapt(plugin);
    if (!plugin->calls.init) {
        text_add(why, "its table has no init");
        return false;
    }
    if (!succeeds("init", plugin->calls.init(log_for_plugin), why)) {
        return false;
    }
    /* A plugin may fill in the rest of its table during init. */
    plugin->calls = adapt(plugin);
    plugin->calls.name = plugin->calls.name ? plugin->calls.name : "unnamed";
    plugin->reads_ahead = strcmp(plugin->calls.name, "FastSocket") == 0;
    struct sigaction action;
    plugin->may_raise_sigpipe =
        sigaction(SIGPIPE, NULL, &action) != 0 || action.sa_handler != SIG_IGN;
    if (!list_devices(plugin, why)) {
        return false;
    }
    if (last_warning[0]) {
        log_warn("the network plugin %s started with a warning: %s", plugin->calls.name,
                 last_warning);
        last_warning[0] = '\0';
    }
    return true;
}
