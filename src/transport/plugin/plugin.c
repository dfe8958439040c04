#include "transport/plugin/plugin.h"

#include "util/log.h"
#include "util/util.h"

#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>

enum {
    LINE_BYTES = 512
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

/* ---- Around its calls ---- */

static sigset_t sigpipe_alone(void) {
    sigset_t set;
    sigemptyset(&set);
    sigaddset(&set, SIGPIPE);
    return set;
}

static bool block_sigpipe(void) {
    const sigset_t sigpipe = sigpipe_alone();
    sigset_t before;
    return pthread_sigmask(SIG_BLOCK, &sigpipe, &before) == 0 && !sigismember(&before, SIGPIPE);
}

struct plugin_entry plugin_enter(const struct plugin *plugin, cu_context cuda_context) {
    struct plugin_entry entry = {.has_blocked_sigpipe =
                                     plugin->may_raise_sigpipe && block_sigpipe(),
                                 .has_entered_context = cuda_context != NULL};
    if (cuda_context) {
        entry.saved_context = context_enter(cuda_context);
    }
    return entry;
}

void plugin_leave(struct plugin_entry entry) {
    if (entry.has_entered_context) {
        context_leave(entry.saved_context);
    }
    if (entry.has_blocked_sigpipe) {
        const sigset_t sigpipe = sigpipe_alone();
        sigtimedwait(&sigpipe, NULL, &(struct timespec){0});
        pthread_sigmask(SIG_UNBLOCK, &sigpipe, NULL);
    }
}

/* ---- Starting ---- */

static struct adapter adapt(const struct plugin *plugin) {
    static struct adapter (*const adapters[PLUGIN_NEWEST_VERSION + 1])(const void *table) = {
        [4] = adapter_of_v4,   [5] = adapter_of_v5,   [6] = adapter_of_v6,
        [7] = adapter_of_v7,   [8] = adapter_of_v8,   [9] = adapter_of_v9,
        [10] = adapter_of_v10, [11] = adapter_of_v11, [12] = adapter_of_v12};
    return adapters[plugin->version](plugin->table);
}

static int clamp(int value, int least, int most) {
    return value < least ? least : value > most ? most : value;
}

static bool succeeds(const char *call, int result, struct text *why) {
    if (result != NET_SUCCESS) {
        plugin_explain(call, result, why);
    }
    return result == NET_SUCCESS;
}

/* NCCL always gives a profiler, so a plugin need not check for one. */
static int ignore_event(void **event, int type, void *parent, int64_t plugin_id, void *data) {
    (void)event;
    (void)type;
    (void)parent;
    (void)plugin_id;
    (void)data;
    return NET_SUCCESS;
}

bool plugin_init(const struct plugin *plugin, uint64_t comm_id, void **context, struct text *why) {
    const struct adapter_start start = {comm_id, log_for_plugin, ignore_event};
    last_warning[0] = '\0';
    return succeeds("init", plugin->calls.init(&plugin->calls, &start, context), why);
}

/* It keeps only what Rondo can rely on. */
static bool describe_device(struct plugin *plugin, int index, struct text *why) {
    const struct adapter *calls = &plugin->calls;
    struct net_properties_v12 *device = &plugin->devices[index];
    *device = (struct net_properties_v12){.parts = {1, {index}},
                                          .most_in_multi_request = 1,
                                          .rail = NET_UNDEFINED,
                                          .plane = NET_UNDEFINED};
    if (!succeeds("getProperties", calls->get_properties(calls, index, device), why)) {
        return false;
    }
    device->name = device->name ? device->name : "unnamed";
    device->most_grouped = clamp(device->most_grouped, 1, PLUGIN_MOST_GROUPED);
    device->most_bytes = device->most_bytes ? device->most_bytes : NET_MOST_BYTES_V4;
    if (!calls->register_dma_buffer) {
        device->memory_kinds &= ~NET_MEMORY_DMA_BUFFER;
    }
    /* What such a device puts into GPU memory can be read only by NCCL's kernels. */
    if (device->offload_type != NET_OFFLOAD_NONE) {
        device->memory_kinds &= NET_MEMORY_HOST;
    }
    return true;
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
        if (!describe_device(plugin, index, why)) {
            return false;
        }
    }
    return true;
}

/*
 * From version 11 a plugin frees its devices along with its last context. This first one belongs to
 * no communicator, and is kept so that they stay.
 */
static bool start(struct plugin *plugin, struct text *why) {
    plugin->calls = adapt(plugin);
    if (!plugin->calls.own.init.v4) {
        text_add(why, "its table has no init");
        return false;
    }
    if (!plugin_init(plugin, 0, &plugin->first_context, why)) {
        return false;
    }
    /* A plugin may fill in the rest of its table during init. */
    plugin->calls = adapt(plugin);
    plugin->calls.name = plugin->calls.name ? plugin->calls.name : "unnamed";
    const bool is_fastsocket = strcmp(plugin->calls.name, "FastSocket") == 0;
    plugin->reads_ahead = is_fastsocket;
    plugin->is_known_to_block = is_fastsocket || plugin->version == 4;
    if (!list_devices(plugin, why)) {
        if (plugin->calls.finalize) {
            plugin->calls.finalize(plugin->first_context);
        }
        return false;
    }
    if (last_warning[0]) {
        log_warn("the network plugin %s started with a warning: %s", plugin->calls.name,
                 last_warning);
        last_warning[0] = '\0';
    }
    return true;
}

bool plugin_start(struct plugin *plugin, cu_context cuda_context, struct text *why) {
    const struct plugin_entry entry = plugin_enter(plugin, cuda_context);
    const bool has_started = start(plugin, why);
    plugin_leave(entry);
    struct sigaction action;
    plugin->may_raise_sigpipe =
        sigaction(SIGPIPE, NULL, &action) != 0 || action.sa_handler != SIG_IGN;
    return has_started;
}
