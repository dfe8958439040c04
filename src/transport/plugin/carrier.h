/* Carries routes over a network plugin. Its context is the rank's `struct conduits`. */
#ifndef RONDO_TRANSPORT_PLUGIN_CARRIER_H
#define RONDO_TRANSPORT_PLUGIN_CARRIER_H

#include "transport/route.h"

extern const struct carrier plugin_carrier;

#endif
