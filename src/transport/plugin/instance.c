#include "transport/plugin/instance.h"

#include "util/util.h"

#include <stdlib.h>

static const struct adapter *adapter_of(const struct plugin_instance *instance) {
    return &instance->plugin->calls;
}

static bool has_contexts(const struct plugin *plugin) {
    return plugin->version >= PLUGIN_FIRST_VERSION_WITH_CONTEXTS;
}

struct plugin_instance *plugin_instance_open(const struct plugin *plugin, int device,
                                             cu_context cuda_context, uint64_t comm_id,
                                             struct text *why) {
    struct plugin_instance *instance = malloc(sizeof *instance);
    if (!instance) {
        text_add(why, "out of memory");
        return NULL;
    }
    *instance =
        (struct plugin_instance){.plugin = plugin, .device = device, .cuda_context = cuda_context};
    const struct plugin_entry entry = plugin_instance_enter(instance);
    const bool has_started =
        !has_contexts(plugin) || plugin_init(plugin, comm_id, &instance->context, why);
    plugin_leave(entry);
    if (!has_started) {
        free(instance);
        return NULL;
    }
    connect_threads_open(&instance->connect_threads);
    return instance;
}

static void finalize_and_free(struct plugin_instance *instance) {
    if (adapter_of(instance)->finalize) {
        const struct plugin_entry entry = plugin_instance_enter(instance);
        adapter_of(instance)->finalize(instance->context);
        plugin_leave(entry);
    }
    free(instance);
}

void plugin_instance_close(struct plugin_instance *instance) {
    if (instance) {
        connect_threads_close(instance, finalize_and_free);
    }
}

/* ---- Memory ---- */

int plugin_register(const struct plugin_instance *instance, void *connection, void *data,
                    size_t bytes, int kind, void **region) {
    const struct adapter *adapter = adapter_of(instance);
    return adapter->register_memory(adapter, connection, data, bytes, kind, region);
}

int plugin_register_dma_buffer(const struct plugin_instance *instance, void *connection, void *data,
                               size_t bytes, uint64_t offset, int file, void **region) {
    if (!(plugin_properties(instance)->memory_kinds & NET_MEMORY_DMA_BUFFER)) {
        return NET_INVALID_USAGE;
    }
    return adapter_of(instance)->register_dma_buffer(connection, data, bytes, NET_MEMORY_CUDA,
                                                     offset, file, region);
}

int plugin_deregister(const struct plugin_instance *instance, void *connection, void *region) {
    return adapter_of(instance)->deregister_memory(connection, region);
}

/* ---- Messages ---- */

static bool are_within_limits(const struct plugin_instance *instance, int count,
                              const struct plugin_buffer *buffers) {
    const struct net_properties_v12 *limits = plugin_properties(instance);
    bool are_within = count >= 1 && count <= limits->most_grouped;
    for (int i = 0; are_within && i < count; i++) {
        are_within = buffers[i].bytes <= limits->most_bytes;
    }
    return are_within;
}

int plugin_send(const struct plugin_instance *instance, void *sender,
                const struct plugin_buffer *buffer, void **request) {
    const struct adapter *adapter = adapter_of(instance);
    *request = NULL;
    return are_within_limits(instance, 1, buffer) ? adapter->send(adapter, sender, buffer, request)
                                                  : NET_INVALID_ARGUMENT;
}

int plugin_receive(const struct plugin_instance *instance, void *receiver, int count,
                   const struct plugin_buffer *buffers, void **request) {
    const struct adapter *adapter = adapter_of(instance);
    *request = NULL; /* from version 9, a 1 here would let it skip the completion */
    return are_within_limits(instance, count, buffers)
               ? adapter->receive(adapter, receiver, count, buffers, request)
               : NET_INVALID_ARGUMENT;
}

int plugin_flush(const struct plugin_instance *instance, void *receiver, int count,
                 const struct plugin_buffer *buffers, void **request) {
    const struct adapter *adapter = adapter_of(instance);
    *request = NULL;
    return are_within_limits(instance, count, buffers)
               ? adapter->flush(adapter, receiver, count, buffers, request)
               : NET_INVALID_ARGUMENT;
}

int plugin_test(const struct plugin_instance *instance, void *request, bool *is_done, int *bytes) {
    int unwanted[PLUGIN_MOST_GROUPED];
    int *sizes = bytes ? bytes : unwanted;
    int done = 0;
    int result = adapter_of(instance)->test(request, &done, sizes);
    if (UNLIKELY(result != NET_SUCCESS) && instance->plugin->reads_ahead) {
        result = adapter_of(instance)->test(request, &done, sizes);
    }
    *is_done = result == NET_SUCCESS && done;
    return result;
}

int plugin_receive_consumed(const struct plugin_instance *instance, void *receiver, int count,
                            void *request) {
    const struct adapter *adapter = adapter_of(instance);
    return adapter->receive_consumed ? adapter->receive_consumed(receiver, count, request)
                                     : NET_SUCCESS;
}

/* ---- Closing ---- */

int plugin_close_sender(const struct plugin_instance *instance, void *sender) {
    return adapter_of(instance)->close_sender(sender);
}

int plugin_close_receiver(const struct plugin_instance *instance, void *receiver) {
    return adapter_of(instance)->close_receiver(receiver);
}

int plugin_close_listener(const struct plugin_instance *instance, void *listener) {
    return adapter_of(instance)->close_listener(listener);
}
