/* Version 6 can register a dma-buf. */
#include "transport/plugin/versions/adapter.h"

struct adapter adapter_of_v6(const void *exported) {
    const struct net_table_v6 *table = exported;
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
        .register_dma_buffer = table->register_dma_buffer,
    };
}
