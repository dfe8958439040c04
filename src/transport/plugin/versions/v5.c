/* Version 5 brings tags and grouped receives. */
#include "transport/plugin/versions/adapter.h"

int adapt_get_properties_v5(const struct adapter *adapter, int device,
                            struct net_properties_v12 *properties) {
    struct net_properties_v5 given = {0};
    const int result = adapter->own.get_properties.v5(device, &given);
    COPY_PROPERTIES_V5(properties, given);
    return result;
}

int adapt_send_v5(const struct adapter *adapter, void *sender, const struct plugin_buffer *buffer,
                  void **request) {
    return adapter->own.send.v5(sender, buffer->data, (int)buffer->bytes, buffer->tag,
                                buffer->region, request);
}

int adapt_receive_v5(const struct adapter *adapter, void *receiver, int count,
                     const struct plugin_buffer *buffers, void **request) {
    struct buffer_arrays arrays;
    buffer_arrays_fill(&arrays, count, buffers);
    return adapter->own.receive.v5(receiver, count, arrays.data, arrays.int_bytes, arrays.tags,
                                   arrays.regions, request);
}

int adapt_flush_v5(const struct adapter *adapter, void *receiver, int count,
                   const struct plugin_buffer *buffers, void **request) {
    struct buffer_arrays arrays;
    buffer_arrays_fill(&arrays, count, buffers);
    return adapter->own.flush.v5(receiver, count, arrays.data, arrays.int_bytes, arrays.regions,
                                 request);
}

struct adapter adapter_of_v5(const void *exported) {
    const struct net_table_v5 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v4),
        ADAPTED(table, get_properties, v5),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v4),
        ADAPTED(table, accept, v4),
        ADAPTED(table, register_memory, v4),
        ADAPTED(table, send, v5),
        ADAPTED(table, receive, v5),
        ADAPTED(table, flush, v5),
    };
}
