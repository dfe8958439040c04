/* Version 10 brings a traffic class, and events for a profiler. */
#include "transport/plugin/versions/adapter.h"

int adapt_init_v10(const struct adapter *adapter, const struct adapter_start *start,
                   void **context) {
    *context = NULL;
    return adapter->own.init.v10(start->logger, start->profiler);
}

int adapt_connect_v10(const struct adapter *adapter, void *context, int device, void *handle,
                      void **sender) {
    (void)context;
    static struct net_config config = {.traffic_class = NET_UNDEFINED};
    struct net_offload *no_offload = NULL;
    return adapter->own.connect.v10(device, &config, handle, sender, &no_offload);
}

int adapt_send_v10(const struct adapter *adapter, void *sender, const struct plugin_buffer *buffer,
                   void **request) {
    return adapter->own.send.v10(sender, buffer->data, buffer->bytes, buffer->tag, buffer->region,
                                 NULL, request);
}

int adapt_receive_v10(const struct adapter *adapter, void *receiver, int count,
                      const struct plugin_buffer *buffers, void **request) {
    struct buffer_arrays arrays;
    buffer_arrays_fill(&arrays, count, buffers);
    void *no_events[PLUGIN_MOST_GROUPED] = {NULL};
    return adapter->own.receive.v10(receiver, count, arrays.data, arrays.bytes, arrays.tags,
                                    arrays.regions, no_events, request);
}

struct adapter adapter_of_v10(const void *exported) {
    const struct net_table_v10 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v10),
        ADAPTED(table, get_properties, v9),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v10),
        ADAPTED(table, accept, v7),
        ADAPTED(table, register_memory, v8),
        ADAPTED(table, send, v10),
        ADAPTED(table, receive, v10),
        ADAPTED(table, flush, v5),
        .register_dma_buffer = table->register_dma_buffer,
        .receive_consumed = table->receive_consumed,
    };
}
