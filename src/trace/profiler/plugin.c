#include "trace/profiler/plugin.h"

#include "config/settings.h"
#include "util/clock.h"
#include "util/log.h"
#include "util/text.h"
#include "util/util.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/queue.h>

#define DEFAULT_LIBRARY "libnccl-profiler.so"

static const struct profiler_adapter *const adapters[] = {NULL,         &profiler_v1, &profiler_v2,
                                                          &profiler_v3, &profiler_v4, &profiler_v5,
                                                          &profiler_v5, &profiler_v5, &profiler_v8};

enum {
    NEWEST_VERSION = COUNT_OF(adapters) - 1
};

/* It is never unloaded, since a plugin may have threads of its own. */
struct profiler_library {
    const struct profiler_table *table;
    int version;
    int mask; /* for all communicators; the plugin keeps its address, and writes at any time */
    atomic_bool has_warned;
    TAILQ_ENTRY(profiler_library) in_all;
};

/* It also keeps inits and finalizes apart, which some plugins need. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, profiler_library) libraries = TAILQ_HEAD_INITIALIZER(libraries);

/* ---- Finding it ---- */

static void *open_path(const char *path, struct text *why) {
    void *handle = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!handle) {
        text_add(why, "%s%s", why->length ? ", and " : "", dlerror());
    }
    return handle;
}

/* The loader's message begins with another name if what is missing is a library that this needs. */
static void *open_default(struct text *why) {
    void *handle = open_path(DEFAULT_LIBRARY, why);
    if (strncmp(why->string, DEFAULT_LIBRARY ":", strlen(DEFAULT_LIBRARY ":")) == 0) {
        *why = (struct text){0};
    }
    return handle;
}

static void *open_named(const char *name, struct text *why) {
    void *handle = open_path(strcasecmp(name, "STATIC_PLUGIN") == 0 ? NULL : name, why);
    if (handle || strchr(name, '/') || strstr(name, ".so")) {
        return handle;
    }
    struct text long_name = {0};
    text_add(&long_name, "libnccl-profiler-%s.so", name);
    return open_path(long_name.string, why);
}

static struct profiler_library *remember(const struct profiler_table *table, int version) {
    struct profiler_library *library;
    TAILQ_FOREACH(library, &libraries, in_all) {
        if (library->table == table) {
            return library;
        }
    }
    library = calloc(1, sizeof *library);
    if (library) {
        library->table = table;
        library->version = version;
        TAILQ_INSERT_TAIL(&libraries, library, in_all);
        settings_export();
        log_info("the profiler plugin is %s, through ABI v%d", table->name, version);
    }
    return library;
}

static struct profiler_library *find_newest_table(void *handle) {
    for (int version = NEWEST_VERSION; handle && version > 0; version--) {
        char symbol[32];
        snprintf(symbol, sizeof symbol, "ncclProfiler_v%d", version);
        const struct profiler_table *table = dlsym(handle, symbol);
        if (table) {
            return remember(table, version);
        }
    }
    return NULL;
}

static struct profiler_library *find_library(const char *setting, const char *network_plugin) {
    struct text why = {0};
    void *handle = *setting ? open_named(setting, &why) : open_default(&why);
    struct profiler_library *library = find_newest_table(handle);
    if (handle && !library) {
        why = (struct text){0};
        text_add(&why, "it has none of ncclProfiler_v1 to v%d", NEWEST_VERSION);
    }
    if (!library && why.length) {
        log_once(LOG_WARN, "cannot use the profiler plugin %s: %s; the job goes on",
                 *setting ? setting : DEFAULT_LIBRARY, why.string);
    }
    if (!handle && network_plugin) {
        library = find_newest_table(dlopen(network_plugin, RTLD_NOW | RTLD_NOLOAD));
    }
    return library;
}

/* ---- Calling it ---- */

__attribute__((format(printf, 5, 6))) static void log_for_plugin(int level,
                                                                 unsigned long subsystems,
                                                                 const char *file, int line,
                                                                 const char *format, ...) {
    (void)subsystems;
    (void)file;
    (void)line;
    const enum log_level own_level = level == PROFILER_LOG_TRACE ? LOG_TRACE : LOG_INFO;
    if (log_enabled(own_level)) {
        char text[1024];
        va_list arguments;
        va_start(arguments, format);
        vsnprintf(text, sizeof text, format, arguments);
        va_end(arguments);
        log_at(own_level, "profiler plugin: %s", text);
    }
}

static bool succeeds(const struct profiler_plugin *plugin, const char *call, int result) {
    if (result != 0 && !atomic_exchange(&plugin->library->has_warned, true)) {
        log_warn("the profiler plugin %s failed: its %s gave error %d; the job goes on",
                 plugin->binding.table->name, call, result);
    }
    return result == 0;
}

static const struct profiler_adapter *adapter_of(const struct profiler_plugin *plugin) {
    return adapters[plugin->library->version];
}

static bool initialize(struct profiler_plugin *plugin, const struct profiler_comm *comm) {
    plugin->binding = (struct profiler_binding){.table = plugin->library->table, .comm = *comm};
    int *mask = &plugin->library->mask;
    return succeeds(plugin, "init",
                    adapter_of(plugin)->init(&plugin->binding, mask, log_for_plugin));
}

bool profiler_plugin_open(struct profiler_plugin *plugin, const char *setting,
                          const char *network_plugin, const struct profiler_comm *comm) {
    if (strcasecmp(setting, "none") == 0) {
        return false;
    }
    pthread_mutex_lock(&lock);
    plugin->library = find_library(setting, network_plugin);
    const bool is_open = plugin->library && initialize(plugin, comm);
    pthread_mutex_unlock(&lock);
    return is_open;
}

/* As in NCCL, a plugin that made no context has nothing to finalize. */
void profiler_plugin_close(const struct profiler_plugin *plugin) {
    if (plugin->binding.context) {
        pthread_mutex_lock(&lock);
        succeeds(plugin, "finalize", plugin->binding.table->finalize(plugin->binding.context));
        pthread_mutex_unlock(&lock);
    }
}

unsigned profiler_plugin_events(const struct profiler_plugin *plugin) {
    /* Each child comes before its parents. */
    static const struct {
        unsigned children;
        unsigned parents;
    } families[] = {
        {PROFILER_PROXY_STEP, PROFILER_PROXY_OPERATION},
        {PROFILER_PROXY_OPERATION | PROFILER_KERNEL, PROFILER_COLLECTIVE | PROFILER_TRANSFER},
        {PROFILER_COLLECTIVE, PROFILER_GROUP | PROFILER_COLLECTIVE_CALL},
        {PROFILER_TRANSFER, PROFILER_GROUP | PROFILER_TRANSFER_CALL},
        {PROFILER_EVENTS_V5, PROFILER_GROUP_CALL}};
    const unsigned known = adapter_of(plugin)->events;
    unsigned events = (unsigned)__atomic_load_n(&plugin->library->mask, __ATOMIC_RELAXED) & known;
    for (size_t i = 0; i < COUNT_OF(families); i++) {
        events |= events & families[i].children ? families[i].parents : 0;
    }
    return events & known;
}

static uint64_t on_its_clock(const struct profiler_plugin *plugin, int64_t time) {
    const uint32_t clock = plugin->binding.config.clock;
    if (clock == PROFILER_CLOCK_REALTIME && time != 0) {
        return (uint64_t)(time + clock_wall_offset());
    }
    return clock == PROFILER_CLOCK_MONOTONIC ? (uint64_t)time : 0;
}

void *profiler_plugin_start(const struct profiler_plugin *plugin, enum profiler_event type,
                            void *parent, const union profiler_details_v4 *details, int64_t time) {
    struct profiler_description_v8 description = {.type = type,
                                                  .parent = parent,
                                                  .rank = plugin->binding.comm.rank,
                                                  .time = on_its_clock(plugin, time),
                                                  .details = *details};
    void *handle = NULL;
    const int result = adapter_of(plugin)->start(&plugin->binding, &handle, &description);
    return succeeds(plugin, "startEvent", result) ? handle : NULL;
}

void profiler_plugin_record(const struct profiler_plugin *plugin, void *handle,
                            enum profiler_state state, uint64_t value, int64_t time) {
    if (handle) {
        struct profiler_state_details_v8 details = {.time = on_its_clock(plugin, time),
                                                    .value = value};
        succeeds(plugin, "recordEventState",
                 adapter_of(plugin)->record_state(&plugin->binding, handle, state, &details));
    }
}

void profiler_plugin_stop(const struct profiler_plugin *plugin, void *handle, int64_t time) {
    if (handle) {
        succeeds(plugin, "stopEvent",
                 adapter_of(plugin)->stop(&plugin->binding, handle, on_its_clock(plugin, time)));
    }
}

static void renew_lock(void) {
    pthread_mutex_init(&lock, NULL);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, renew_lock);
}
