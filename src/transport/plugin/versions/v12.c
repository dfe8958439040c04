/* Version 12 adds to the properties. */
#include "transport/plugin/versions/adapter.h"

int adapt_get_properties_v12(const struct adapter *adapter, int device,
                             struct net_properties_v12 *properties) {
    return adapter->own.get_properties.v12(device, properties);
}

struct adapter adapter_of_v12(const void *exported) {
    const struct net_table_v12 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v11),
        ADAPTED(table, get_properties, v12),
        ADAPTED(table, listen, v11),
        ADAPTED(table, connect, v11),
        ADAPTED(table, accept, v7),
        ADAPTED(table, register_memory, v8),
        ADAPTED(table, send, v10),
        ADAPTED(table, receive, v10),
        ADAPTED(table, flush, v5),
        .register_dma_buffer = table->register_dma_buffer,
        .receive_consumed = table->receive_consumed,
        .finalize = table->finalize,
    };
}
