#include "transport/plugin/offer.h"

#include <string.h>

struct plugin_offer plugin_offer_of(const struct plugin *plugin, int device,
                                    const struct settings *settings) {
    struct plugin_offer offer = {0};
    if (plugin) {
        memcpy(offer.name, plugin->calls.name, strnlen(plugin->calls.name, sizeof offer.name));
        offer.version = (uint8_t)plugin->version;
        offer.device = (uint8_t)device;
        offer.is_required = *settings->net || settings->net_plugin_version;
    }
    return offer;
}

bool plugin_offers_match(const struct plugin_offer *one, const struct plugin_offer *other) {
    return one->version == other->version && memcmp(one->name, other->name, sizeof one->name) == 0;
}

void plugin_offer_describe(const struct plugin_offer *offer, const struct peer_table *peers,
                           int rank, struct text *text) {
    peer_name(peers, rank, text);
    if (offer->version) {
        text_add(text, " has %.*s through ABI v%d", (int)sizeof offer->name, offer->name,
                 offer->version);
    } else {
        text_add(text, " has no network plugin");
    }
}
