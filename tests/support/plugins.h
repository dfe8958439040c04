/* The network plugins and the mocks that the build has made. */
#pragma once

#define STRICT_PLUGIN "tests/mocks/libnccl-net-strict.so"
#define UCX_PLUGIN "lib/rondo/libnccl-net-ucx.so"

/* The path lasts until the next call. */
const char *in_build_folder(const char *path);

/* Each sets the environment for one plugin, on loopback. The second may skip the case. */
void use_strict_plugin(int version);
void use_ucx_plugin(void);
