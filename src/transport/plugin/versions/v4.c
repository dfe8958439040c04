/* Version 4 has no tags and no groups, and its connect and accept may block. */
#include "transport/plugin/versions/adapter.h"

#include <limits.h>

int adapt_init_v4(const struct adapter *adapter, const struct adapter_start *start,
                  void **context) {
    *context = NULL;
    return adapter->own.init.v4(start->logger);
}

int adapt_get_properties_v4(const struct adapter *adapter, int device,
                            struct net_properties_v12 *properties) {
    /* Some plugins fill in a later version's properties here, so there is room for those. */
    union {
        struct net_properties_v12 room;
        struct net_properties_v4 old;
    } given = {0};
    const int result = adapter->own.get_properties.v4(device, &given.old);
    COPY_PROPERTIES_V4(properties, given.old);
    return result;
}

int adapt_listen_v4(const struct adapter *adapter, void *context, int device, void *handle,
                    void **listener) {
    (void)context;
    return adapter->own.listen.v4(device, handle, listener);
}

int adapt_connect_v4(const struct adapter *adapter, void *context, int device, void *handle,
                     void **sender) {
    (void)context;
    return adapter->own.connect.v4(device, handle, sender);
}

int adapt_accept_v4(const struct adapter *adapter, void *listener, void **receiver) {
    return adapter->own.accept.v4(listener, receiver);
}

int adapt_register_memory_v4(const struct adapter *adapter, void *connection, void *data,
                             size_t bytes, int kind, void **region) {
    if (bytes > INT_MAX) {
        return NET_INVALID_ARGUMENT;
    }
    return adapter->own.register_memory.v4(connection, data, (int)bytes, kind, region);
}

int adapt_send_v4(const struct adapter *adapter, void *sender, const struct plugin_buffer *buffer,
                  void **request) {
    return adapter->own.send.v4(sender, buffer->data, (int)buffer->bytes, buffer->region, request);
}

int adapt_receive_v4(const struct adapter *adapter, void *receiver, int count,
                     const struct plugin_buffer *buffers, void **request) {
    (void)count;
    return adapter->own.receive.v4(receiver, buffers->data, (int)buffers->bytes, buffers->region,
                                   request);
}

int adapt_flush_v4(const struct adapter *adapter, void *receiver, int count,
                   const struct plugin_buffer *buffers, void **request) {
    (void)count;
    return adapter->own.flush.v4(receiver, buffers->data, (int)buffers->bytes, buffers->region,
                                 request);
}

struct adapter adapter_of_v4(const void *exported) {
    const struct net_table_v4 *table = exported;
    return (struct adapter){
        UNCHANGED_CALLS(table),
        ADAPTED(table, init, v4),
        ADAPTED(table, get_properties, v4),
        ADAPTED(table, listen, v4),
        ADAPTED(table, connect, v4),
        ADAPTED(table, accept, v4),
        ADAPTED(table, register_memory, v4),
        ADAPTED(table, send, v4),
        ADAPTED(table, receive, v4),
        ADAPTED(table, flush, v4),
    };
}
