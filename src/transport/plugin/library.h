/* Opens the library of a network plugin, and keeps what it has started. */
#ifndef RONDO_TRANSPORT_PLUGIN_LIBRARY_H
#define RONDO_TRANSPORT_PLUGIN_LIBRARY_H

#include "transport/plugin/plugin.h"

enum library_place {
    LIBRARY_ANYWHERE, /* NAME, libnccl-net-NAME.so, and then the latter among Rondo's own */
    LIBRARY_BUNDLED   /* NAME, in Rondo's lib/rondo */
};

enum library_outcome {
    LIBRARY_STARTED,
    LIBRARY_ABSENT,
    LIBRARY_UNFIT, /* it has no table of a version that is wanted */
    LIBRARY_IDLE   /* it did not start, or found no device */
};

/* Version 0 is the newest that both sides have. Adds to `why` unless the plugin has started. */
enum library_outcome plugin_library_open(const char *name, enum library_place place, int version,
                                         const struct plugin **plugin, struct text *why);

#endif
