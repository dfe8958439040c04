/* A communicator's shared memory. Ranks in one process share one mapping of it. */
#pragma once

#include "rondo.h"

#include <stdint.h>
#include <sys/queue.h>
#include <sys/types.h>

enum {
    /* Regions start at a multiple of this, which covers every page size. */
    SEGMENT_ALIGNMENT = 65536
};

#define SEGMENT_FILE_NAME "rondo"

struct segment {
    char *base;
    size_t bytes;
    uint64_t process_token; /* equal only for ranks in one process, whatever their pid namespaces */

    int file; /* kept open, so that `rondo status` finds it in /proc */
    pid_t process;
    dev_t device;
    ino_t inode;
    int users;
    TAILQ_ENTRY(segment) in_process;
};

rondo_status segment_map(int file, struct segment **segment);
void segment_release(struct segment *segment);
