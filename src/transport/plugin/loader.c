/* Finds and starts the network plugin that the settings ask for. */
#include "transport/plugin/plugin.h"
#include "util/log.h"

#include <dlfcn.h>
#include <glob.h>
#include <limits.h>
#include <link.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define DEFAULT_LIBRARY "libnccl-net.so"
#define UCX_LIBRARY "libnccl-net-ucx.so"

/* ---- Opening one library ---- */

/* Gives NULL, and adds to `why`, if it finds no such library. */
typedef void *library_opener(const char *name, struct text *why);

/* A plugin is started at most once, whether or not that succeeds. */
struct attempt {
    struct plugin plugin;
    bool has_started;
    struct text why_not;
    TAILQ_ENTRY(attempt) in_all;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, attempt) attempts = TAILQ_HEAD_INITIALIZER(attempts);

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

static const struct attempt *start_once(void *library, int version, cu_context cuda_context) {
    const void *table = table_of(library, version);
    const struct attempt *known;
    TAILQ_FOREACH(known, &attempts, in_all) {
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
    settings_export();
    attempt->has_started = plugin_start(&attempt->plugin, cuda_context, &attempt->why_not);
    TAILQ_INSERT_TAIL(&attempts, attempt, in_all);
    return attempt;
}

/* Version 0 is the newest that both sides have. Gives NULL, and adds to `why`, unless it starts. */
static const struct plugin *open_plugin(const char *name, library_opener *opener, int version,
                                        cu_context cuda_context, struct text *why) {
    struct text misses = {0};
    void *library = opener(name, &misses);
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
    const struct attempt *attempt = start_once(library, chosen, cuda_context);
    pthread_mutex_unlock(&lock);
    if (!attempt || !attempt->has_started) {
        text_add(why, "%s", attempt ? attempt->why_not.string : "out of memory");
        return NULL;
    }
    return &attempt->plugin;
}

/* ---- Choosing among libraries ---- */

struct search {
    const struct settings *settings;
    cu_context cuda_context;
    const struct plugin *found;
    struct text reasons;
};

static void add_reason(struct search *search, const char *library, const char *reason) {
    text_add(&search->reasons, "%s%s: %s", search->reasons.length ? "; " : "", library, reason);
}

/* `network` is the name that the plugin must have, or empty. */
static void consider(struct search *search, const char *name, library_opener *opener,
                     const char *network) {
    struct text why = {0};
    const struct plugin *plugin =
        open_plugin(name, opener, search->settings->net_plugin_version, search->cuda_context, &why);
    if (!plugin) {
        add_reason(search, name, why.string);
    } else if (*network && strcasecmp(network, plugin->calls.name) != 0) {
        text_add(&why, "its network is called %s", plugin->calls.name);
        add_reason(search, name, why.string);
    } else {
        search->found = plugin;
    }
}

static void consider_named(struct search *search) {
    char list[SETTING_LIST_BYTES];
    memcpy(list, search->settings->net_plugin, sizeof list);
    char *rest = NULL;
    for (const char *name = strtok_r(list, ",", &rest); name && !search->found;
         name = strtok_r(NULL, ",", &rest)) {
        consider(search, name, open_anywhere, search->settings->net);
    }
}

static bool has_rdma_card(void) {
    glob_t entries;
    const bool has_any = glob("/sys/class/infiniband/*", GLOB_NOSORT, NULL, &entries) == 0;
    globfree(&entries);
    return has_any;
}

/* Rondo's UCX plugin stands in for the network that NCCL calls IB. */
static void consider_ucx(struct search *search) {
    const struct settings *settings = search->settings;
    const bool is_named =
        strcasecmp(settings->net, "IB") == 0 || strcasecmp(settings->net, "UCX") == 0;
    if (is_named && settings->ib_disable) {
        add_reason(search, UCX_LIBRARY, "NCCL_IB_DISABLE is set");
    } else if (is_named || (!*settings->net && !settings->ib_disable && has_rdma_card())) {
        consider(search, UCX_LIBRARY, open_bundled, "");
    }
}

static rondo_status conclude(const struct search *search, bool lacks_the_named) {
    const struct settings *settings = search->settings;
    const char *reasons = search->reasons.length ? search->reasons.string : "no plugin was tried";
    if (search->found && lacks_the_named) {
        log_once(LOG_WARN, "the network is %s: %s", search->found->calls.name, reasons);
    } else if (search->found) {
        log_once(LOG_INFO, "the network is %s, from %s through ABI v%d", search->found->calls.name,
                 search->found->path, search->found->version);
    } else if (*settings->net) {
        return fail(RONDO_ERROR_ARGUMENT, "NCCL_NET is %s, but there is no such network: %s",
                    settings->net, reasons);
    } else if (settings->net_plugin_version) {
        return fail(RONDO_ERROR_ARGUMENT,
                    "RONDO_NET_PLUGIN_VERSION is %d, but no plugin serves it: %s",
                    settings->net_plugin_version, reasons);
    } else if (!settings->ib_disable && has_rdma_card()) {
        log_once(LOG_WARN,
                 "this host has an RDMA card, but the network is TCP, which is slower: %s. "
                 "If that is intended, set NCCL_IB_DISABLE=1",
                 reasons);
    } else {
        log_once(lacks_the_named ? LOG_WARN : LOG_INFO, "the network is TCP: %s", reasons);
    }
    return RONDO_OK;
}

rondo_status plugin_choose(const struct settings *settings, cu_context cuda_context,
                           const struct plugin **plugin) {
    *plugin = NULL;
    if (strcasecmp(settings->net, "Socket") == 0) {
        return RONDO_OK;
    }
    struct search search = {.settings = settings, .cuda_context = cuda_context};
    const bool names_libraries =
        *settings->net_plugin && strcasecmp(settings->net_plugin, "none") != 0;
    if (names_libraries) {
        consider_named(&search);
    } else if (!*settings->net_plugin) {
        consider(&search, DEFAULT_LIBRARY, open_anywhere, settings->net);
    }
    const bool lacks_the_named = names_libraries && !search.found;
    if (!search.found) {
        consider_ucx(&search);
    }
    *plugin = search.found;
    return conclude(&search, lacks_the_named);
}

/* ---- Agreeing with the other ranks ---- */

struct plugin_choice plugin_choice_of(const struct plugin *plugin, int device,
                                      const struct settings *settings) {
    struct plugin_choice choice = {0};
    if (plugin) {
        memcpy(choice.name, plugin->calls.name, strnlen(plugin->calls.name, sizeof choice.name));
        choice.version = (uint8_t)plugin->version;
        choice.device = (uint8_t)device;
        choice.is_required = plugin_is_required(settings);
    }
    return choice;
}

bool plugin_choices_match(const struct plugin_choice *one, const struct plugin_choice *other) {
    return one->version == other->version && memcmp(one->name, other->name, sizeof one->name) == 0;
}

void plugin_choice_describe(const struct plugin_choice *choice, const struct peer_table *peers,
                            int rank, struct text *text) {
    peer_name(peers, rank, text);
    if (choice->version) {
        text_add(text, " has %.*s through ABI v%d", (int)sizeof choice->name, choice->name,
                 choice->version);
    } else {
        text_add(text, " has no network plugin");
    }
}
