/* Jobs under the strict profiler plugin, for the host and for GPUs. */
#pragma once

#include "plugin/profiler.h"
#include "support/ranks.h"

enum {
    NEWEST_PROFILER = 8
};

void use_strict_profiler(int abi_version);

/* Destroys the rank's communicator, and gives what the plugin has seen of it. */
const struct seen *finish_profile(struct rank *rank);
struct seen *strict_profile(void);

size_t count_seen(const struct seen *seen, int type);

/* `function` may be NULL. It fails the case if there are not that many. */
const struct seen_event *find_seen(const struct seen *seen, int type, const char *function,
                                   size_t skipped);
const struct seen_event *find_child(const struct seen *seen, const struct seen_event *parent,
                                    int type, size_t skipped);

/* Two ranks make calls of several kinds, and check every event. */
void check_profile(int abi_version, enum memory memory, bool is_across_hosts);
