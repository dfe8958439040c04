/* Version 9 brings messages of any size, and virtual devices. */
#include "transport/plugin/versions/adapter.h"

int adapt_get_properties_v9(const struct adapter *adapter, int device,
                            struct net_properties_v12 *properties) {
    struct net_properties_v9 given = {0};
    const int result = adapter->own.get_properties.v9(device, &given);
    COPY_PROPERTIES_V9(properties, given);
    return result;
}

int adapt_send_v9(const struct adapter *adapter, void *sender, const struct plugin_buffer *buffer,
                  void **request) {
    return adapter->own.send.v9(sender, buffer->data, buffer->bytes, buffer->tag, buffer->region,
                                request);
}

int adapt_receive_v9(const struct adapter *adapter, void *receiver, int count,
                     const struct plugin_buffer *buffers, void **request) {
    struct buffer_arrays arrays;
    buffer_arrays_fill(&arrays, count, buffers);
    return adapter->own.receive.v9(receiver, count, arrays.data, arrays.bytes, arrays.tags,
                                   arrays.regions, request);
}

struct adapter adapter_of_v9(const void *exported) {
    const struct net_table_v9 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v4),
        ADAPTED(table, get_properties, v9),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v7),
        ADAPTED(table, accept, v7),
        ADAPTED(table, register_memory, v8),
        ADAPTED(table, send, v9),
        ADAPTED(table, receive, v9),
        ADAPTED(table, flush, v5),
        .register_dma_buffer = table->register_dma_buffer,
        .receive_consumed = table->receive_consumed,
    };
}
