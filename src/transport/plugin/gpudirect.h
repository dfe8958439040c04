/* Whether a rank's NIC is to read and write the memory of its GPU. */
#pragma once

#include "topology/nearest.h"
#include "transport/plugin/instance.h"

/* The lowest NCCL_NET_GDR_LEVEL that admits a NIC at this distance from a GPU. */
enum p2p_level gpudirect_level_for(struct distance distance);

/* It logs the reason for its answer. */
bool gpudirect_is_usable(const struct plugin_instance *instance, const struct settings *settings,
                         int ordinal);
