/* Version 11 is started for each communicator, and gives each a context. */
#include "transport/plugin/versions/adapter.h"

int adapt_init_v11(const struct adapter *adapter, const struct adapter_start *start,
                   void **context) {
    struct net_config config = {.traffic_class = NET_UNDEFINED};
    return adapter->own.init.v11(context, start->comm_id, &config, start->logger, start->profiler);
}

int adapt_get_properties_v11(const struct adapter *adapter, int device,
                             struct net_properties_v12 *properties) {
    struct net_properties_v11 given = {0};
    const int result = adapter->own.get_properties.v11(device, &given);
    COPY_PROPERTIES_V9(properties, given);
    properties->most_in_multi_request = given.most_in_multi_request;
    return result;
}

int adapt_listen_v11(const struct adapter *adapter, void *context, int device, void *handle,
                     void **listener) {
    return adapter->own.listen.v11(context, device, handle, listener);
}

int adapt_connect_v11(const struct adapter *adapter, void *context, int device, void *handle,
                      void **sender) {
    struct net_offload *no_offload = NULL;
    return adapter->own.connect.v11(context, device, handle, sender, &no_offload);
}

struct adapter adapter_of_v11(const void *exported) {
    const struct net_table_v11 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v11),
        ADAPTED(table, get_properties, v11),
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
