/* The parts of `rondo info` on the network plugin and the topology. */
#ifndef RONDO_INFO_NETWORK_H
#define RONDO_INFO_NETWORK_H

#include "config/settings.h"

/* False if the settings ask for a network that cannot be had. */
bool print_network(const struct settings *settings);

#endif
