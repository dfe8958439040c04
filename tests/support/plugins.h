/* The network plugins and the mocks that the build has made. */
#pragma once

#include "plugin/strict_traffic.h"

#define STRICT_PLUGIN "tests/mocks/libnccl-net-strict.so"
#define UCX_PLUGIN "lib/rondo/libnccl-net-ucx.so"

/* The path lasts until the next call. */
const char *in_build_folder(const char *path);

/* Each sets the environment for one plugin, on loopback. The second may skip the case. */
void use_strict_plugin(int version);
void use_ucx_plugin(void);

/* The strict plugin, made to refuse a GPU's payloads unless they come by GPUDirect. */
void use_gpudirect(int version);

/* The address of one of the strict plugin's exports. */
void *in_strict_plugin(const char *name);

/* What this process has moved through a device of the strict plugin, or through all with -1. */
struct nic_traffic strict_traffic(int device);
