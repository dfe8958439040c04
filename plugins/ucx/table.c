/* Rondo's network plugin for InfiniBand and RoCE, over UCX. docs/reference/plugins.md describes it.
 */
#include "plugin.h"

__attribute__((visibility("default"))) const struct net_table_v6 ncclNetPlugin_v6 = {
    .name = "UCX",
    .init = devices_init,
    .devices = devices_count,
    .get_properties = device_describe,
    .listen = connection_listen,
    .connect = connection_connect,
    .accept = connection_accept,
    .register_memory = transfer_register,
    .deregister_memory = transfer_deregister,
    .send = transfer_send,
    .receive = transfer_receive,
    .flush = transfer_flush,
    .test = transfer_test,
    .close_sender = connection_close_sender,
    .close_receiver = connection_close_receiver,
    .close_listener = connection_close_listener,
};
