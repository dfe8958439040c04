#include "trace/storage.h"

#include "base/system.h"
#include "trace/recorder.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/magic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/vfs.h>
#include <unistd.h>

static struct {
    int descriptor;
    char path[PATH_MAX];
    struct ring *staging; /* for a header or a block; NULL if the file is mapped */
} file = {.descriptor = -1};

_Static_assert(BLOCK_CELLS * sizeof(struct cell) <= RING_HEADER_BYTES, "a block fits too");

/* In one step, so that a thread that is recording never finds a hole. */
static bool replace_ring(void *memory) {
    const size_t bytes = ring_bytes(recorder.capacity);
    if (mremap(memory, bytes, bytes, MREMAP_MAYMOVE | MREMAP_FIXED, recorder.ring) == MAP_FAILED) {
        munmap(memory, bytes);
        return false;
    }
    return true;
}

static size_t capacity_for(size_t bytes) {
    size_t capacity = BLOCK_CELLS;
    while (2 * capacity * sizeof(struct cell) <= bytes) {
        capacity *= 2;
    }
    return capacity;
}

bool storage_reset(size_t bytes) {
    const size_t capacity = recorder.ring ? recorder.capacity : capacity_for(bytes);
    void *memory = mmap(NULL, ring_bytes(capacity), PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) {
        return false;
    }
    if (recorder.ring) {
        return replace_ring(memory);
    }
    recorder.changed_blocks = calloc(capacity / BLOCK_CELLS, sizeof *recorder.changed_blocks);
    if (!recorder.changed_blocks) {
        munmap(memory, ring_bytes(capacity));
        return false;
    }
    recorder.capacity = capacity;
    recorder.ring = memory;
    return true;
}

/*
 * These rewrite an allocated block where it is. On others a store to a mapping may need space, or a
 * server, and lacking it raises SIGBUS.
 */
static bool is_safe_to_map(int descriptor) {
    struct statfs system;
    return fstatfs(descriptor, &system) == 0 &&
           (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
            system.f_type == TMPFS_MAGIC || system.f_type == OVERLAYFS_SUPER_MAGIC);
}

static bool map_file(size_t bytes) {
    errno = posix_fallocate(file.descriptor, 0, (off_t)bytes);
    if (errno != 0) {
        return false;
    }
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor, 0);
    if (memory == MAP_FAILED) {
        return false;
    }
    memset(memory, 0, bytes); /* takes the page faults now */
    ring_copy(memory, recorder.ring);
    return replace_ring(memory);
}

static bool start_copy(size_t bytes) {
    file.staging = aligned_alloc(CACHE_LINE, RING_HEADER_BYTES);
    if (!file.staging || ftruncate(file.descriptor, (off_t)bytes) != 0) {
        return false;
    }
    const size_t used_cells = min_size(recorder.ring->head + 1, recorder.capacity);
    for (size_t block = 0; block < divide_up(used_cells, BLOCK_CELLS); block++) {
        recorder.changed_blocks[block] = true;
    }
    return storage_update_file();
}

bool storage_open_file(const char *path) {
    const size_t bytes = ring_bytes(recorder.capacity);
    if (bytes > file_size_limit()) {
        errno = EFBIG;
        return false;
    }
    file.descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (file.descriptor < 0) {
        return false;
    }
    snprintf(file.path, sizeof file.path, "%s", path);
    /* A forked child does not inherit this kind of lock. Some file systems have none. */
    fcntl(file.descriptor, F_SETLK, &(struct flock){.l_type = F_WRLCK});
    if (!(is_safe_to_map(file.descriptor) ? map_file(bytes) : start_copy(bytes))) {
        const int error = errno;
        storage_close_file(true);
        errno = error;
        return false;
    }
    return true;
}

bool storage_has_file(void) {
    return file.descriptor >= 0;
}

static bool write_staged(size_t bytes, size_t offset) {
    errno = ENOSPC; /* for a short write */
    return pwrite(file.descriptor, file.staging, bytes, (off_t)offset) == (ssize_t)bytes;
}

static bool copy_block(size_t block) {
    for (size_t i = 0; i < BLOCK_CELLS; i++) {
        cell_copy((struct cell *)file.staging + i,
                  &ring_cells(recorder.ring)[block * BLOCK_CELLS + i]);
    }
    return write_staged(BLOCK_CELLS * sizeof(struct cell), ring_bytes(block * BLOCK_CELLS));
}

bool storage_update_file(void) {
    struct ring *staging = file.staging;
    bool has_changed = false;
    for (size_t block = 0; staging && block < recorder.capacity / BLOCK_CELLS; block++) {
        if (atomic_exchange(&recorder.changed_blocks[block], false)) {
            has_changed = true;
            if (!copy_block(block)) {
                return false;
            }
        }
    }
    if (!has_changed) {
        return true;
    }
    memset((void *)staging, 0, sizeof *staging);
    ring_copy_header(staging, recorder.ring);
    const struct ring_catalog *catalog = &staging->catalog;
    const char *end = (const char *)&catalog->comms[catalog->comm_count];
    return write_staged((size_t)(end - (const char *)staging), 0);
}

void storage_close_file(bool remove) {
    if (storage_has_file() && remove) {
        unlink(file.path);
    }
    descriptor_close(&file.descriptor);
    free(file.staging);
    file.staging = NULL;
}
