/*
 * A loaded network plugin. It is started once in a process, and never unloaded. Each communicator
 * uses it through an instance (instance.h).
 */
#pragma once

#include "config/settings.h"
#include "gpu/device.h"
#include "transport/plugin/versions/adapter.h"
#include "transport/transport.h"
#include "util/descriptors.h"
#include "util/text.h"

#include <stdbool.h>

struct plugin_instance;

enum {
    PLUGIN_OLDEST_VERSION = 4,
    PLUGIN_FIRST_VERSION_WITH_CONTEXTS = 11,
    PLUGIN_NEWEST_VERSION = 12,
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
    bool is_known_to_block; /* in connect or accept */
    bool may_raise_sigpipe;
    int device_count;
    struct net_properties_v12 devices[PLUGIN_MOST_DEVICES];
    struct adapter calls;
    void *first_context;
    const void *table; /* as exported */
};

/* What a rank tells the others of its network, so that all use the same one. */
struct plugin_choice {
    char name[32];   /* not always terminated */
    uint8_t version; /* 0 for TCP */
    uint8_t device;
    uint8_t is_required; /* the user will not have TCP in its place */
    uint8_t is_proven;   /* it has connected this rank in the parent communicator */
};

/* ---- For set-up ---- */

/*
 * Finds the plugin that the settings ask for. Gives NULL where Rondo's own TCP is to be used.
 * `cuda_context` is NULL without a GPU.
 */
rondo_status plugin_choose(const struct settings *settings, cu_context cuda_context,
                           const struct plugin **plugin);

static inline bool plugin_is_required(const struct settings *settings) {
    return *settings->net || settings->net_plugin_version;
}

/* `plugin` is NULL for TCP. */
struct plugin_choice plugin_choice_of(const struct plugin *plugin, int device,
                                      const struct settings *settings);

bool plugin_choices_match(const struct plugin_choice *one, const struct plugin_choice *other);

/* Adds "rank 3 (…) has UCX through ABI v6". */
void plugin_choice_describe(const struct plugin_choice *choice, const struct peer_table *peers,
                            int rank, struct text *text);

rondo_status plugin_transport_open(struct network **network, struct plugin_instance *instance);

/* ---- For the transport ---- */

/* Reads `table`, and starts the plugin. If it is of no use, this adds why and returns false. */
bool plugin_start(struct plugin *plugin, cu_context cuda_context, struct text *why);

/* Calls the plugin's init. If that fails, this adds why and returns false. */
bool plugin_init(const struct plugin *plugin, uint64_t comm_id, void **context, struct text *why);

/* What plugin_leave restores. */
struct plugin_entry {
    bool has_blocked_sigpipe;
    bool has_entered_context;
    struct saved_context saved_context;
};

/*
 * These two surround all calls of a plugin. Between them the thread has the CUDA context, unless
 * that is NULL. Some plugins write to sockets with no guard against SIGPIPE, so that signal is kept
 * from this thread and from those that the plugin starts from it.
 */
struct plugin_entry plugin_enter(const struct plugin *plugin, cu_context cuda_context);
void plugin_leave(struct plugin_entry entry);

/* Adds that `call` failed, with the last warning that a plugin logged on this thread. */
void plugin_explain(const char *call, int result, struct text *text);

/* A plugin need not say that it has run out of them, and may have closed a few again. */
static inline bool plugin_lacks_descriptors(void) {
    return !descriptors_are_free(4);
}
