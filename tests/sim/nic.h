/* What the simulated driver offers to a network plugin that plays a NIC with GPUDirect. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* The contents of the file that stands for a dma-buf. */
struct sim_dma_buffer {
    uint64_t address;
    uint64_t bytes;
};

/*
 * Copies between device memory and the host at once, past all streams and contexts. Memory that has
 * been freed fails the test.
 */
typedef void sim_dma_function(void *to, const void *from, size_t bytes);
__attribute__((visibility("default"))) sim_dma_function sim_dma;
