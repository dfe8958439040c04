/* Finds a profiler plugin, and calls it. Whatever goes wrong gives one warning, and no error. */
#pragma once

#include "trace/profiler/versions/adapter.h"

/* One communicator's use of a plugin. One thread at a time may make calls on it. */
struct profiler_plugin {
    struct profiler_library *library;
    struct profiler_binding binding;
};

/*
 * `setting` is NCCL_PROFILER_PLUGIN, and `network_plugin` the path of that plugin or NULL. The name
 * in `comm` must last until the close. False if there is no plugin to call.
 */
bool profiler_plugin_open(struct profiler_plugin *plugin, const char *setting,
                          const char *network_plugin, const struct profiler_comm *comm);
void profiler_plugin_close(const struct profiler_plugin *plugin);

/* The events that it asks for at this moment, and their ancestors. Any thread may call this. */
unsigned profiler_plugin_events(const struct profiler_plugin *plugin);

/*
 * `time` is that of the monotonic clock, or 0 if it is unknown. A plugin may decline an event by
 * giving a NULL handle, with which the other two do nothing.
 */
void *profiler_plugin_start(const struct profiler_plugin *plugin, enum profiler_event type,
                            void *parent, const union profiler_details_v4 *details, int64_t time);
void profiler_plugin_record(const struct profiler_plugin *plugin, void *handle,
                            enum profiler_state state, uint64_t value, int64_t time);
void profiler_plugin_stop(const struct profiler_plugin *plugin, void *handle, int64_t time);
