/* Version 8 registers regions of any size. */
#include "transport/plugin/versions/adapter.h"

int adapt_get_properties_v8(const struct adapter *adapter, int device,
                            struct net_properties_v12 *properties) {
    struct net_properties_v8 given = {0};
    const int result = adapter->own.get_properties.v8(device, &given);
    COPY_PROPERTIES_V8(properties, given);
    return result;
}

int adapt_register_memory_v8(const struct adapter *adapter, void *connection, void *data,
                             size_t bytes, int kind, void **region) {
    return adapter->own.register_memory.v8(connection, data, bytes, kind, region);
}

struct adapter adapter_of_v8(const void *exported) {
    const struct net_table_v8 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v4),
        ADAPTED(table, get_properties, v8),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v7),
        ADAPTED(table, accept, v7),
        ADAPTED(table, register_memory, v8),
        ADAPTED(table, send, v5),
        ADAPTED(table, receive, v5),
        ADAPTED(table, flush, v5),
        .register_dma_buffer = table->register_dma_buffer,
        .receive_consumed = table->receive_consumed,
    };
}
