#include "transport/plugin/library.h"

#include "config/settings.h"

#include <dlfcn.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct attempt {
    struct plugin plugin;
    bool has_started;
    struct text why_not;
    struct attempt *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct attempt *attempts;

static void *open_path(const char *path, struct text *why) {
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        text_add(why, "%s%s", why->length ? ", and " : "", dlerror());
    }
    return library;
}

/* This code is in PREFIX/lib/librondo.so, or in a program in PREFIX/bin. */
static void *open_bundled(const char *name, struct text *why) {
    Dl_info symbol;
    struct link_map *own = NULL;
    char folder[PATH_MAX];
    const bool is_known = dladdr1(&attempts, &symbol, (void **)&own, RTLD_DL_LINKMAP);
    if (!is_known || !realpath(*own->l_name ? own->l_name : "/proc/self/exe", folder)) {
        text_add(why, "%sRondo cannot find its own folder", why->length ? ", and " : "");
        return NULL;
    }
    *strrchr(folder, '/') = '\0';
    struct text path = {0};
    text_add(&path, "%s%s/rondo/%s", folder, *own->l_name ? "" : "/../lib", name);
    return open_path(path.string, why);
}

static void *open_anywhere(const char *name, struct text *why) {
    if (strchr(name, '/') || strstr(name, ".so")) {
        return open_path(name, why);
    }
    struct text long_name = {0};
    text_add(&long_name, "libnccl-net-%s.so", name);
    void *library = dlopen(name, RTLD_NOW | RTLD_LOCAL);
    library = library ? library : open_path(long_name.string, why);
    return library ? library : open_bundled(long_name.string, why);
}

static const void *table_of(void *library, int version) {
    char symbol[32];
    snprintf(symbol, sizeof symbol, "ncclNetPlugin_v%d", version);
    return dlsym(library, symbol);
}

static int choose_version(void *library, int forced) {
    for (int version = PLUGIN_NEWEST_VERSION; version >= PLUGIN_OLDEST_VERSION; version--) {
        if ((!forced || version == forced) && table_of(library, version)) {
            return version;
        }
    }
    return 0;
}

static void explain_versions(void *library, int forced, struct text *why) {
    if (forced) {
        text_add(why, "it lacks ncclNetPlugin_v%d, which RONDO_NET_PLUGIN_VERSION asks for",
                 forced);
    } else {
        text_add(why, "it has none of ncclNetPlugin_v%d to v%d", PLUGIN_OLDEST_VERSION,
                 PLUGIN_NEWEST_VERSION);
    }
    const int far_future = 32;
    bool has_any = false;
    for (int version = 1; version < far_future; version++) {
        if (table_of(library, version)) {
            text_add(why, "%s v%d", has_any ? "" : ", but has", version);
            has_any = true;
        }
    }
}

/* Plugins read only the environment, into which NCCL copies its files. */
static void export_setting(const struct setting_description *setting, void *context) {
    (void)context;
    const bool is_set_as_alias = setting->alias && getenv(setting->alias);
    if (setting->origin && !is_set_as_alias && !getenv(setting->name) &&
        strncmp(setting->name, "NCCL_", strlen("NCCL_")) == 0) {
        setenv(setting->name, setting->value, 0);
    }
}

static const struct attempt *start_once(void *library, int version) {
    const void *table = table_of(library, version);
    for (const struct attempt *known = attempts; known; known = known->next) {
        if (known->plugin.table == table) {
            return known;
        }
    }
    struct attempt *attempt = calloc(1, sizeof *attempt);
    if (!attempt) {
        return NULL;
    }
    struct link_map *map = NULL;
    attempt->plugin.path = dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "a library";
    attempt->plugin.version = version;
    attempt->plugin.table = table;
    settings_describe(export_setting, NULL);
    attempt->has_started = plugin_start(&attempt->plugin, &attempt->why_not);
    attempt->next = attempts;
    attempts = attempt;
    return attempt;
}

const struct plugin *plugin_library_open(const char *name, enum library_place place, int version,
                                         struct text *why) {
    struct text misses = {0};
    void *library =
        place == LIBRARY_BUNDLED ? open_bundled(name, &misses) : open_anywhere(name, &misses);
    if (!library) {
        text_add(why, "%s", misses.string);
        return NULL;
    }
    const int chosen = choose_version(library, version);
    if (!chosen) {
        explain_versions(library, version, why);
        return NULL;
    }
    pthread_mutex_lock(&lock);
    const struct attempt *attempt = start_once(library, chosen);
    pthread_mutex_unlock(&lock);
    if (!attempt || !attempt->has_started) {
        text_add(why, "%s", attempt ? attempt->why_not.string : "out of memory");
        return NULL;
    }
    return &attempt->plugin;
}
