/*
 * A loaded network plugin, with one interface whatever its version: that of version 5. A plugin is
 * started once in a process, and never unloaded.
 */
#pragma once

#include "config/settings.h"
#include "transport/plugin/abi.h"
#include "transport/transport.h"
#include "util/descriptors.h"
#include "util/text.h"

#include <stdbool.h>

enum {
    PLUGIN_OLDEST_VERSION = 4,
    PLUGIN_NEWEST_VERSION = 6,
    PLUGIN_MOST_DEVICES = 64
};

struct plugin {
    const char *path;
    int version;
    /*
     * It reads ahead, and so finds that a sender has gone before it reports that sender's last
     * messages. They are saved by posting one receive at a time, and repeating a test that fails.
     */
    bool reads_ahead;
    bool may_raise_sigpipe;
    int device_count;
    struct net_properties_v5 devices[PLUGIN_MOST_DEVICES];
    struct net_table_v5 calls; /* but send and receive through the functions below */
    const void *table;         /* as exported */
};

/* What a rank tells the others of its network, so that all use the same one. */
struct plugin_choice {
    char name[32];   /* not always terminated */
    uint8_t version; /* 0 for TCP */
    uint8_t device;
    uint8_t is_required; /* the user will not have TCP in its place */
};

/* ---- For set-up ---- */

/* Finds the plugin that the settings ask for. Gives NULL where Rondo's own TCP is to be used. */
rondo_status plugin_choose(const struct settings *settings, const struct plugin **plugin);

/* `plugin` is NULL for TCP. */
struct plugin_choice plugin_choice_of(const struct plugin *plugin, int device,
                                      const struct settings *settings);

bool plugin_choices_match(const struct plugin_choice *one, const struct plugin_choice *other);

/* Adds "rank 3 (…) has UCX through ABI v6". */
void plugin_choice_describe(const struct plugin_choice *choice, const struct peer_table *peers,
                            int rank, struct text *text);

rondo_status plugin_transport_open(struct network **network, const struct plugin *plugin,
                                   int device);

/* ---- For the transport ---- */

/* Reads `table`, and starts the plugin. If it is of no use, this adds why and returns false. */
bool plugin_start(struct plugin *plugin, struct text *why);

/* One buffer, with tag 0. A NULL request means that the call must be made again. */
int plugin_send(const struct plugin *plugin, void *sender, void *data, int bytes, void *region,
                void **request);
int plugin_receive(const struct plugin *plugin, void *receiver, void *data, int bytes, void *region,
                   void **request);

/*
 * Some plugins write to sockets with no guard against SIGPIPE. Between these two, that signal harms
 * neither this thread nor those that the plugin starts from it. Pass the first's result on.
 */
bool plugin_block_sigpipe(const struct plugin *plugin);
void plugin_unblock_sigpipe(bool has_blocked);

/* Adds that `call` failed, with the last warning that a plugin logged on this thread. */
void plugin_explain(const char *call, int result, struct text *text);

/* A plugin need not say that it has run out of them, and may have closed a few again. */
static inline bool plugin_lacks_descriptors(void) {
    return !descriptors_are_free(4);
}
