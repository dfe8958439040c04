/* What a rank tells the others of its network, so that all use the same one. */
#ifndef RONDO_TRANSPORT_PLUGIN_OFFER_H
#define RONDO_TRANSPORT_PLUGIN_OFFER_H

#include "config/settings.h"
#include "peers/peer_table.h"
#include "transport/plugin/plugin.h"

struct plugin_offer {
    char name[32];   /* not always terminated */
    uint8_t version; /* 0 for TCP */
    uint8_t device;
    uint8_t is_required; /* the user will not have TCP in its place */
};

/* `plugin` is NULL for TCP. */
struct plugin_offer plugin_offer_of(const struct plugin *plugin, int device,
                                    const struct settings *settings);

bool plugin_offers_match(const struct plugin_offer *one, const struct plugin_offer *other);

/* Adds "rank 3 (…) has UCX through ABI v6". */
void plugin_offer_describe(const struct plugin_offer *offer, const struct peer_table *peers,
                           int rank, struct text *text);

#endif
