/* Finds out, while a communicator is made, whether its plugin can connect the hosts. */
#pragma once

#include "peers/peer_table.h"
#include "transport/plugin/instance.h"

/*
 * All ranks call it, and it runs all-gathers. Each step may take `timeout`, or any time if that is
 * 0. If the plugin does not work, every rank gets the same `trouble`, but the status is RONDO_OK.
 */
rondo_status plugin_probe(struct plugin_instance *instance, const struct peer_table *peers,
                          struct deadline *deadline, int64_t timeout, struct text *trouble);
