/* Memory that a connector registers once with its plugin. */
#pragma once

#include "transport/plugin/instance.h"

/* It starts as zeros. */
struct region {
    char *start;
    size_t bytes;
    bool is_on_device;
    bool is_own; /* it is unmapped with the region */
    bool has_dma_buffer;
    int dma_buffer; /* of its whole pages, until it is registered */
    bool is_registered;
    void *handle;
};

/* Gives it zeroed host memory of its own. False if there is none. */
bool region_map(struct region *region, size_t bytes);

/* Describes another's memory, if any. For device memory this enters the CUDA driver, and so may
 * block. */
struct region region_borrow(const struct plugin_instance *instance, char *start, size_t bytes,
                            bool is_on_device);

/* Gives the net_result of regMr, which is tried where a dma-buf is missing or refused. */
int region_register(struct region *region, const struct plugin_instance *instance, void *net_comm);

void region_deregister(struct region *region, const struct plugin_instance *instance,
                       void *net_comm);

/* The plugin's connection must be closed by now, since a NIC may use the memory until then. */
void region_close(struct region *region);
