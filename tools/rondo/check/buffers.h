/* A rank's input and output, on the host or on a GPU. Only the driver's copies touch them. */
#pragma once

#include "gpu/driver.h"

#include <stdbool.h>

struct buffers {
    int device;       /* an ordinal, whose context is current, or RONDO_DEVICE_HOST */
    cu_stream stream; /* idle whenever one of these functions is called, and after it */
    bool is_rondo_memory;

    char *input;
    char *output;
    size_t capacity;
};

/* Their contents are lost if they have to grow. */
rondo_status buffers_reserve(struct buffers *buffers, size_t bytes);

/* Fills a buffer with copies of `period` bytes in host memory. */
rondo_status buffers_fill(const struct buffers *buffers, char *buffer, size_t bytes,
                          const void *pattern, size_t period);

/* Copies between any two kinds of memory. */
rondo_status buffers_copy(const struct buffers *buffers, void *to, const void *from, size_t bytes);

/* Finds the offset of the first byte that differs from what buffers_fill writes, or `bytes`. */
rondo_status buffers_compare(const struct buffers *buffers, const char *buffer, size_t bytes,
                             const void *pattern, size_t period, size_t *offset);
