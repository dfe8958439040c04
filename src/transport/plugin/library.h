/* Opens the library of a network plugin, and keeps what it has started. */
#ifndef RONDO_TRANSPORT_PLUGIN_LIBRARY_H
#define RONDO_TRANSPORT_PLUGIN_LIBRARY_H

#include "transport/plugin/plugin.h"

enum library_place {
    LIBRARY_ANYWHERE, /* NAME, libnccl-net-NAME.so, and then the latter among Rondo's own */
    LIBRARY_BUNDLED   /* NAME, in Rondo's lib/rondo */
};

/* Version 0 is the newest that both sides have. Gives NULL, and adds to `why`, unless it starts. */
const struct plugin *plugin_library_open(const char *name, enum library_place place, int version,
                                         struct text *why);

#endif
