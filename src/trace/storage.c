#include "trace/files.h"
#include "trace/recorder.h"
#include "util/system.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/vfs.h>
#include <unistd.h>

static struct {
    int descriptor;
    char path[PATH_MAX];
    struct ring *staging; /* for a header or a block */
    bool is_mapped;       /* it is the ring itself, and not a copy */
} file = {.descriptor = -1};

/* The SIGBUS handler shares these. Neither orders any other memory. */
static _Atomic uint64_t events_at_last_update;
static atomic_bool has_faulted;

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

static struct ring *new_ring(size_t capacity) {
    struct ring *ring = mmap(NULL, ring_bytes(capacity), PROT_READ | PROT_WRITE,
                             MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (ring == MAP_FAILED) {
        return NULL;
    }
    ring->magic = RING_MAGIC;
    ring->version = RING_VERSION;
    ring->capacity = capacity;
    return ring;
}

bool storage_reset(size_t bytes) {
    file.is_mapped = false;
    const size_t capacity = recorder.ring ? recorder.capacity : capacity_for(bytes);
    struct ring *memory = new_ring(capacity);
    if (!memory) {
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
 * A store to a mapped file raises SIGBUS if the file was cut short or the file system lacks room,
 * which space set aside beforehand does not rule out: a snapshot or a reflink takes it away. The
 * handler deals with that signal for the ring, and passes any other on to the program.
 */

/* Written before the handler is installed, and never again. */
static struct sigaction programs_action;

/* After a fault the file cannot even be read safely, so recording starts anew in private memory. */
static bool abandon_mapping(void) {
    struct ring *ring = new_ring(recorder.capacity);
    if (!ring) {
        return false;
    }
    ring->lost = atomic_load(&events_at_last_update);
    if (!replace_ring(ring)) {
        return false;
    }
    atomic_fetch_add(&recorder.generation, 1);
    atomic_store(&has_faulted, true);
    return true;
}

/* Putting the program's action back, and not calling it, keeps its flags and its mask in force. */
static void pass_on(siginfo_t *info) {
    sigaction(SIGBUS, &programs_action, NULL);
    const bool recurs = info->si_code > 0 && info->si_code <= BUS_MCEERR_AR;
    if (!recurs) {
        syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGBUS, info);
    }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)number;
    (void)context;
    const int saved_errno = errno;
    const uintptr_t offset = (uintptr_t)info->si_addr - (uintptr_t)recorder.ring;
    const bool is_ours = info->si_code > 0 && offset < ring_bytes(recorder.capacity);
    if (!is_ours || !abandon_mapping()) {
        pass_on(info);
    }
    errno = saved_errno;
}

static void install_handler(void) {
    sigaction(SIGBUS, NULL, &programs_action);
    const struct sigaction action = {.sa_sigaction = on_bus_error,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigaction(SIGBUS, &action, NULL);
}

/* False once the program has set a handler of its own, or has had a SIGBUS of its own. */
static bool handler_is_in_place(void) {
    struct sigaction action;
    return sigaction(SIGBUS, NULL, &action) == 0 && action.sa_sigaction == on_bus_error;
}

/* On other file systems a store to a mapping may wait for a server, or allocate blocks anew. */
static bool is_worth_mapping(int descriptor) {
    struct statfs system;
    return fstatfs(descriptor, &system) == 0 &&
           (system.f_type == EXT4_SUPER_MAGIC || system.f_type == XFS_SUPER_MAGIC ||
            system.f_type == TMPFS_MAGIC || system.f_type == OVERLAYFS_SUPER_MAGIC);
}

/* Takes the page faults now. Writers may be at work, so it changes no value. */
static void touch_cells(void) {
    volatile struct cell *cells = ring_cells(recorder.ring);
    const size_t cells_in_page = (size_t)sysconf(_SC_PAGESIZE) / sizeof *cells;
    for (size_t i = 0; i < recorder.capacity; i += cells_in_page) {
        atomic_fetch_add_explicit(&cells[i].words[0], 0, memory_order_relaxed);
    }
}

static bool map_file(size_t bytes) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, install_handler);
    if (!handler_is_in_place()) {
        return storage_update_file();
    }
    errno = posix_fallocate(file.descriptor, 0, (off_t)bytes);
    if (errno != 0 || !storage_update_file()) {
        return false;
    }
    void *memory = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.descriptor, 0);
    if (memory == MAP_FAILED || !replace_ring(memory)) {
        return false;
    }
    file.is_mapped = true;
    touch_cells();
    return true;
}

static void unmap_file(void) {
    struct ring *ring = file.is_mapped ? new_ring(recorder.capacity) : NULL;
    if (ring) {
        ring_copy(ring, recorder.ring);
        file.is_mapped = !replace_ring(ring);
    }
}

static bool fill_file(size_t bytes) {
    file.staging = aligned_alloc(CACHE_LINE, RING_HEADER_BYTES);
    if (!file.staging || ftruncate(file.descriptor, (off_t)bytes) != 0) {
        return false;
    }
    const size_t used_cells = min_size(recorder.ring->head + 1, recorder.capacity);
    for (size_t block = 0; block < divide_up(used_cells, BLOCK_CELLS); block++) {
        recorder.changed_blocks[block] = true;
    }
    return is_worth_mapping(file.descriptor) ? map_file(bytes) : storage_update_file();
}

/* Passing the limit would raise SIGXFSZ, and the program may lower it at any time. */
static bool is_within_limit(size_t bytes) {
    errno = EFBIG;
    return bytes <= file_size_limit();
}

bool storage_open_file(const char *path) {
    const size_t bytes = ring_bytes(recorder.capacity);
    if (!is_within_limit(bytes)) {
        return false;
    }
    /* Whoever can write to it can write to this process's memory. */
    file.descriptor = open(path, O_RDWR | O_CREAT | O_EXCL | O_CLOEXEC, 0644);
    if (file.descriptor < 0) {
        return false;
    }
    snprintf(file.path, sizeof file.path, "%s", path);
    atomic_store(&has_faulted, false);
    /* A forked child does not inherit this kind of lock. Some file systems have none. */
    fcntl(file.descriptor, F_SETLK, &(struct flock){.l_type = F_WRLCK});
    if (!fill_file(bytes)) {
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
    if (!is_within_limit(offset + bytes)) {
        return false;
    }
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

static bool copy_changes(void) {
    struct ring *staging = file.staging;
    bool has_changed = false;
    for (size_t block = 0; block < recorder.capacity / BLOCK_CELLS; block++) {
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

bool storage_update_file(void) {
    if (!storage_has_file()) {
        return true;
    }
    atomic_store(&events_at_last_update, ring_count_events(recorder.ring));
    if (file.is_mapped && !handler_is_in_place()) {
        unmap_file();
    }
    if (atomic_load(&has_faulted)) {
        errno = ENOSPC;
        return false;
    }
    return file.is_mapped || copy_changes();
}

void storage_close_file(bool remove) {
    unmap_file();
    if (storage_has_file() && remove) {
        unlink(file.path);
    }
    descriptor_close(&file.descriptor);
    free(file.staging);
    file.staging = NULL;
}
