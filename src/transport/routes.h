/* The old names, until their users have moved to transport.h. */
#ifndef RONDO_TRANSPORT_ROUTES_H
#define RONDO_TRANSPORT_ROUTES_H

#include "monitor/remote/overlay.h"
#include "transport/transport.h"

struct routes {
    struct transport transport;
    const char *carrier;
    const char *network;
};

extern const char tcp_carrier;

static inline rondo_status routes_open(struct routes *routes, struct overlay *overlay,
                                       const uint8_t *counts, const struct plugin *plugin,
                                       int device) {
    RETURN_IF_FAILED(transport_open_network(&routes->transport, overlay, counts, plugin, device));
    routes->carrier = plugin ? NULL : &tcp_carrier;
    routes->network = routes->transport.name;
    return RONDO_OK;
}

#define routes_survey(routes, states) transport_survey((const void *)(routes), states)
#define routes_hang_up(routes) transport_hang_up(&(routes)->transport)
#define routes_close(routes) transport_close(&(routes)->transport)
#define shm_links_bytes links_region_bytes
#define loans links
#define loan_address zero_copy_address

#endif
