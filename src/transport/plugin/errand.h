/*
 * An errand gets one connection from a plugin, on a thread of its own. Some plugins' connect and
 * accept block until the peer has done its part, and for ever if the peer has gone.
 */
#ifndef RONDO_TRANSPORT_PLUGIN_ERRAND_H
#define RONDO_TRANSPORT_PLUGIN_ERRAND_H

#include "rondo.h"
#include "transport/plugin/plugin.h"
#include "util/doorbell.h"

struct errand_order {
    const struct plugin *plugin;
    int device;
    void *listener; /* to accept from, or NULL to connect to `handle` */
    char handle[NET_HANDLE_BYTES];
    struct doorbell *doorbell; /* rung when it is finished */
};

struct errand_result {
    void *connection; /* NULL if it failed */
    struct text trouble;
    /* The first connect gave it, and the plugin may still be connecting behind our back. */
    bool may_be_unfinished;
};

struct errand;

rondo_status errand_start(const struct errand_order *order, struct errand **errand);

/* False while it is under way. Otherwise it sets *errand to NULL. */
bool errand_collect(struct errand **errand, struct errand_result *result);

/* It does not wait. When the plugin lets it, the errand closes what it got, and the listener. */
void errand_abandon(struct errand *errand);

#endif
