#include "transport/plugin/loader.h"

#include "transport/plugin/library.h"
#include "util/log.h"

#include <glob.h>
#include <string.h>
#include <strings.h>

#define DEFAULT_LIBRARY "libnccl-net.so"
#define UCX_LIBRARY "libnccl-net-ucx.so"

struct search {
    const struct settings *settings;
    const struct plugin *found;
    struct text reasons;
};

static void add_reason(struct search *search, const char *library, const char *reason) {
    text_add(&search->reasons, "%s%s: %s", search->reasons.length ? "; " : "", library, reason);
}

/* `network` is the name that the plugin must have, or empty. */
static void consider(struct search *search, const char *name, enum library_place place,
                     const char *network) {
    struct text why = {0};
    const struct plugin *plugin =
        plugin_library_open(name, place, search->settings->net_plugin_version, &why);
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
        consider(search, name, LIBRARY_ANYWHERE, search->settings->net);
    }
}

static bool has_rdma_entry(void) {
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
    } else if (is_named || (!*settings->net && !settings->ib_disable && has_rdma_entry())) {
        consider(search, UCX_LIBRARY, LIBRARY_BUNDLED, "");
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
    } else {
        log_once(lacks_the_named ? LOG_WARN : LOG_INFO, "the network is TCP: %s", reasons);
    }
    return RONDO_OK;
}

rondo_status plugin_choose(const struct settings *settings, const struct plugin **plugin) {
    *plugin = NULL;
    if (strcasecmp(settings->net, "Socket") == 0) {
        return RONDO_OK;
    }
    struct search search = {.settings = settings};
    const bool names_libraries =
        *settings->net_plugin && strcasecmp(settings->net_plugin, "none") != 0;
    if (names_libraries) {
        consider_named(&search);
    } else if (!*settings->net_plugin) {
        consider(&search, DEFAULT_LIBRARY, LIBRARY_ANYWHERE, settings->net);
    }
    const bool lacks_the_named = names_libraries && !search.found;
    if (!search.found) {
        consider_ucx(&search);
    }
    *plugin = search.found;
    return conclude(&search, lacks_the_named);
}
