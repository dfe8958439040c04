#include "mem/heap.h"

#include "util/status.h"
#include "util/system.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

struct private_allocation {
    void *base;
    struct private_allocation *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct shared_allocation shared[HEAP_SHARED_ALLOCATIONS];

static uint64_t generation;
static struct private_allocation *private_allocations;
/* Lets most programs skip the lock. Whoever holds a buffer has seen the count that includes it. */
static atomic_int shared_count;

/*
 * A forked child must see memory as it was at the fork, whatever either process writes or frees
 * later. A private mapping of the file would show the parent's writes, so the child gets copies.
 */
static void *copies_for_child[HEAP_SHARED_ALLOCATIONS];

static bool has_file(const struct shared_allocation *allocation) {
    return allocation->number && allocation->file >= 0;
}

/* Pages that were never touched are left out. */
static void *copy_privately(const struct shared_allocation *allocation) {
    char *copy = mmap(NULL, allocation->bytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    off_t start = lseek(allocation->file, 0, SEEK_DATA);
    while (copy != MAP_FAILED && start >= 0) {
        const off_t end = lseek(allocation->file, start, SEEK_HOLE);
        memcpy(copy + start, allocation->base + start, (size_t)(end - start));
        start = lseek(allocation->file, end, SEEK_DATA);
    }
    return copy;
}

static void prepare_to_fork(void) {
    pthread_mutex_lock(&lock);
    for (size_t place = 0; place < COUNT_OF(shared); place++) {
        if (has_file(&shared[place])) {
            copies_for_child[place] = copy_privately(&shared[place]);
        }
    }
}

static void resume_in_parent(void) {
    for (size_t place = 0; place < COUNT_OF(shared); place++) {
        if (has_file(&shared[place]) && copies_for_child[place] != MAP_FAILED) {
            munmap(copies_for_child[place], shared[place].bytes);
        }
    }
    pthread_mutex_unlock(&lock);
}

/* Without the file, a child lends and frees no pages. Without a copy, a fault beats wrong data. */
static void resume_in_child(void) {
    for (size_t place = 0; place < COUNT_OF(shared); place++) {
        struct shared_allocation *each = &shared[place];
        if (!has_file(each)) {
            continue;
        }
        if (copies_for_child[place] == MAP_FAILED ||
            mremap(copies_for_child[place], each->bytes, each->bytes, MREMAP_MAYMOVE | MREMAP_FIXED,
                   each->base) == MAP_FAILED) {
            mprotect(each->base, each->bytes, PROT_NONE);
        }
        descriptor_close(&each->file);
    }
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(prepare_to_fork, resume_in_parent, resume_in_child);
}

static rondo_status alloc_shared(size_t place, size_t bytes, void **memory) {
    int file;
    RETURN_IF_FAILED(memory_file_create("rondo-heap", bytes, &file));
    const rondo_status status = memory_file_map(file, 0, bytes, memory);
    if (status != RONDO_OK) {
        close(file);
        return status;
    }
    shared[place] =
        (struct shared_allocation){.number = ++generation * HEAP_SHARED_ALLOCATIONS + place,
                                   .base = *memory,
                                   .bytes = bytes,
                                   .file = file};

    atomic_fetch_add_explicit(&shared_count, 1, memory_order_relaxed);
    return RONDO_OK;
}

static rondo_status alloc_private(size_t bytes, void **memory) {
    struct private_allocation *allocation = malloc(sizeof *allocation);
    if (!allocation || posix_memalign(&allocation->base, 4 * KIB, bytes) != 0) {
        free(allocation);
        return fail(RONDO_ERROR_SYSTEM, "out of memory for %zu bytes", bytes);
    }
    allocation->next = private_allocations;
    private_allocations = allocation;
    *memory = allocation->base;
    return RONDO_OK;
}

rondo_status heap_alloc(size_t bytes, void **memory) {
    pthread_mutex_lock(&lock);
    size_t place = 0;
    while (place < COUNT_OF(shared) && shared[place].number) {
        place++;
    }
    const bool can_share = bytes >= HEAP_SMALLEST_SHARED && place < COUNT_OF(shared);
    const rondo_status status =
        can_share ? alloc_shared(place, bytes, memory) : alloc_private(bytes, memory);
    pthread_mutex_unlock(&lock);
    return status;
}

static bool free_shared(void *memory) {
    for (size_t place = 0; place < COUNT_OF(shared); place++) {
        struct shared_allocation *allocation = &shared[place];
        if (!allocation->number || allocation->base != memory) {
            continue;
        }
        /* The hole frees the pages although peers still map them. */
        if (allocation->file >= 0) {
            fallocate(allocation->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                      (off_t)allocation->bytes);
        }
        munmap(allocation->base, allocation->bytes);
        descriptor_close(&allocation->file);
        allocation->number = 0;
        atomic_fetch_sub_explicit(&shared_count, 1, memory_order_relaxed);
        return true;
    }
    return false;
}

static bool free_private(void *memory) {
    for (struct private_allocation **place = &private_allocations; *place;
         place = &(*place)->next) {
        struct private_allocation *allocation = *place;
        if (allocation->base == memory) {
            *place = allocation->next;
            free(allocation->base);
            free(allocation);
            return true;
        }
    }
    return false;
}

bool heap_free(void *memory) {
    pthread_mutex_lock(&lock);
    const bool found = free_shared(memory) || free_private(memory);
    pthread_mutex_unlock(&lock);
    return found;
}

bool heap_find(const void *buffer, size_t bytes, struct shared_allocation *allocation) {
    if (atomic_load_explicit(&shared_count, memory_order_relaxed) == 0) {
        return false;
    }
    bool found = false;
    pthread_mutex_lock(&lock);
    for (size_t place = 0; place < COUNT_OF(shared) && !found; place++) {
        const uintptr_t offset = (uintptr_t)buffer - (uintptr_t)shared[place].base;
        found = has_file(&shared[place]) && offset < shared[place].bytes &&
                bytes <= shared[place].bytes - offset;
        if (found) {
            *allocation = shared[place];
        }
    }
    pthread_mutex_unlock(&lock);
    return found;
}
