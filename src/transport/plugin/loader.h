/* Finds the network plugin that the settings ask for. */
#ifndef RONDO_TRANSPORT_PLUGIN_LOADER_H
#define RONDO_TRANSPORT_PLUGIN_LOADER_H

#include "config/settings.h"
#include "transport/plugin/plugin.h"

/* Gives NULL where Rondo's own TCP is to be used. */
rondo_status plugin_choose(const struct settings *settings, const struct plugin **plugin);

#endif
