/* Version 7 can offload work to kernels, which Rondo does not ask for. */
#include "transport/plugin/versions/adapter.h"

int adapt_get_properties_v7(const struct adapter *adapter, int device,
                            struct net_properties_v12 *properties) {
    struct net_properties_v7 given = {0};
    const int result = adapter->own.get_properties.v7(device, &given);
    COPY_PROPERTIES_V7(properties, given);
    return result;
}

int adapt_connect_v7(const struct adapter *adapter, void *context, int device, void *handle,
                     void **sender) {
    (void)context;
    struct net_offload *no_offload = NULL;
    return adapter->own.connect.v7(device, handle, sender, &no_offload);
}

int adapt_accept_v7(const struct adapter *adapter, void *listener, void **receiver) {
    struct net_offload *no_offload = NULL;
    return adapter->own.accept.v7(listener, receiver, &no_offload);
}

struct adapter adapter_of_v7(const void *exported) {
    const struct net_table_v7 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v4),
        ADAPTED(table, get_properties, v7),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v7),
        ADAPTED(table, accept, v7),
        ADAPTED(table, register_memory, v4),
        ADAPTED(table, send, v5),
        ADAPTED(table, receive, v5),
        ADAPTED(table, flush, v5),
        .register_dma_buffer = table->register_dma_buffer,
        .receive_consumed = table->receive_consumed,
    };
}
