/* The parts of `rondo info` on the network plugin and the topology. */
#ifndef RONDO_CLI_INFO_NETWORK_H
#define RONDO_CLI_INFO_NETWORK_H

#include "base/settings.h"

/* False if the settings ask for a network that cannot be had. */
bool print_network(const struct settings *settings);

#endif
