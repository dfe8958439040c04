/*
 * One communicator's use of a plugin, with the calls of the newest ABI whatever the plugin's
 * version. The calls give a net_result, and must be made between plugin_enter and plugin_leave.
 * Connections are made through connect_threads.h.
 */
#pragma once

#include "gpu/device.h"
#include "transport/plugin/connect_threads.h"
#include "transport/plugin/plugin.h"

struct plugin_instance {
    const struct plugin *plugin;
    int device;
    cu_context cuda_context; /* NULL without a GPU */
    void *context;           /* the plugin's own, from version 11 */
    struct connect_threads connect_threads;
};

/* `comm_id` is the same on all of a communicator's ranks. Gives NULL, and adds why, if it fails. */
struct plugin_instance *plugin_instance_open(const struct plugin *plugin, int device,
                                             cu_context cuda_context, uint64_t comm_id,
                                             struct text *why);

/* Its connections must have been closed. It does not wait for a call that blocks. Takes NULL. */
void plugin_instance_close(struct plugin_instance *instance);

static inline struct plugin_entry plugin_instance_enter(const struct plugin_instance *instance) {
    return plugin_enter(instance->plugin, instance->cuda_context);
}

static inline const struct net_properties_v12 *
plugin_properties(const struct plugin_instance *instance) {
    return &instance->plugin->devices[instance->device];
}

/* `kind` is NET_MEMORY_HOST or NET_MEMORY_CUDA, and must be among the device's memory kinds. */
int plugin_register(const struct plugin_instance *instance, void *connection, void *data,
                    size_t bytes, int kind, void **region);

/* For device memory that lies at `offset` in a dma-buf. It needs NET_MEMORY_DMA_BUFFER. */
int plugin_register_dma_buffer(const struct plugin_instance *instance, void *connection, void *data,
                               size_t bytes, uint64_t offset, int file, void **region);

int plugin_deregister(const struct plugin_instance *instance, void *connection, void *region);

/*
 * A NULL request means that the call must be made again. A send fills the buffer with its tag in
 * the oldest receive. The device's properties limit the count and the sizes.
 */
int plugin_send(const struct plugin_instance *instance, void *sender,
                const struct plugin_buffer *buffer, void **request);
int plugin_receive(const struct plugin_instance *instance, void *receiver, int count,
                   const struct plugin_buffer *buffers, void **request);

/* Lets kernels see what has come into device memory. A NULL request means that they do already. */
int plugin_flush(const struct plugin_instance *instance, void *receiver, int count,
                 const struct plugin_buffer *buffers, void **request);

/* `bytes` is NULL, or has room for each buffer's size. Some plugins never write it. */
int plugin_test(const struct plugin_instance *instance, void *request, bool *is_done, int *bytes);

/* Call it once for each receive that is done, when its buffers have been read. */
int plugin_receive_consumed(const struct plugin_instance *instance, void *receiver, int count,
                            void *request);

int plugin_close_sender(const struct plugin_instance *instance, void *sender);
int plugin_close_receiver(const struct plugin_instance *instance, void *receiver);
int plugin_close_listener(const struct plugin_instance *instance, void *listener);
