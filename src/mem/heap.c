#include "mem/heap.h"

#include "config/settings.h"
#include "mem/gpu_heap.h"
#include "util/hash_table.h"
#include "util/status.h"
#include "util/system.h"

#include <fcntl.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct hash_table private_blocks; /* each is its own hash, and its size is the item */
static struct shared_allocation shared[HEAP_SHARED_ALLOCATIONS];      /* by number */
static struct shared_allocation *by_address[HEAP_SHARED_ALLOCATIONS]; /* the live ones, in order */
/* Lets most programs skip the lock. Whoever holds a buffer has seen the count that includes it. */
static atomic_size_t shared_count;
static uint64_t generation;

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

/* Without the file, a child shares and frees no pages. Without a copy, a fault beats wrong data. */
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

/* How many shared allocations start at or below the address. */
static size_t count_up_to(const void *address) {
    size_t low = 0;
    for (size_t high = shared_count; low < high;) {
        const size_t middle = (low + high) / 2;
        if ((uintptr_t)by_address[middle]->base <= (uintptr_t)address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

static void add_shared(struct shared_allocation allocation) {
    size_t place = 0;
    while (shared[place].number) {
        place++;
    }
    shared[place] = allocation;
    shared[place].number = ++generation * HEAP_SHARED_ALLOCATIONS + place;
    const size_t index = count_up_to(allocation.base);
    for (size_t i = shared_count++; i > index; i--) {
        by_address[i] = by_address[i - 1];
    }
    by_address[index] = &shared[place];
}

static rondo_status map_new_file(size_t bytes, int *file, void **memory) {
    RETURN_IF_FAILED(memory_file_create("rondo-heap", bytes, file));
    const rondo_status status = memory_file_map(*file, 0, bytes, memory);
    if (status != RONDO_OK) {
        descriptor_close(file);
    }
    return status;
}

static rondo_status alloc_shared(size_t bytes, void **memory) {
    int file;
    RETURN_IF_FAILED(map_new_file(bytes, &file, memory));
    add_shared((struct shared_allocation){.base = *memory, .bytes = bytes, .file = file});
    return RONDO_OK;
}

static size_t whole_pages(size_t bytes) {
    return round_up(bytes, (size_t)getpagesize());
}

/* It has its pages to itself, so that heap_share can replace them. */
static rondo_status alloc_private(size_t bytes, void **memory) {
    void *block = NULL;
    if (posix_memalign(&block, (size_t)getpagesize(), whole_pages(bytes)) != 0 ||
        !hash_table_add(&private_blocks, (uintptr_t)block, (void *)bytes)) {
        free(block);
        return fail(RONDO_ERROR_SYSTEM, "out of memory for %zu bytes", bytes);
    }
    *memory = block;
    return RONDO_OK;
}

/* 0 if it is no private block. */
static size_t private_bytes(const void *memory) {
    return (size_t)hash_table_find(&private_blocks, (uintptr_t)memory, NULL, NULL);
}

static void forget_private(const void *memory) {
    hash_table_remove(&private_blocks, (uintptr_t)memory, (void *)private_bytes(memory));
    if (private_blocks.count == 0) {
        hash_table_free(&private_blocks);
    }
}

rondo_status rondo_mem_alloc(void **memory, size_t bytes, int device) {
    RETURN_IF_FAILED(check_not_null(memory, "memory (ptr)"));
    if (bytes > PTRDIFF_MAX) {
        return fail(RONDO_ERROR_ARGUMENT, "bytes (size) is %zu, which is too large", bytes);
    }
    struct settings settings;
    struct gpu_device found;
    RETURN_IF_FAILED(settings_load(&settings));
    RETURN_IF_FAILED(gpu_device_find(device, &settings, &found));
    if (bytes == 0) {
        *memory = NULL;
        return RONDO_OK;
    }
    if (found.ordinal != RONDO_DEVICE_HOST) {
        return gpu_heap_alloc(&found, bytes, memory);
    }
    pthread_mutex_lock(&lock);
    const bool can_share = bytes >= HEAP_SMALLEST_SHARED && shared_count < HEAP_SHARED_ALLOCATIONS;
    const rondo_status status =
        can_share ? alloc_shared(bytes, memory) : alloc_private(bytes, memory);
    pthread_mutex_unlock(&lock);
    return status;
}

static bool free_shared(const void *memory) {
    const size_t count = count_up_to(memory);
    struct shared_allocation *allocation = count > 0 ? by_address[count - 1] : NULL;
    if (!allocation || allocation->base != memory) {
        return false;
    }
    /* The hole frees the pages although peers still map them. */
    if (allocation->file >= 0) {
        fallocate(allocation->file, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 0,
                  (off_t)allocation->bytes);
    }
    if (!allocation->is_from_malloc) {
        munmap(allocation->base, allocation->bytes);
    } else if (mmap(allocation->base, allocation->bytes, PROT_READ | PROT_WRITE,
                    MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED) {
        free(allocation->base);
    }
    descriptor_close(&allocation->file);
    allocation->number = 0;
    for (size_t i = count; i < shared_count; i++) {
        by_address[i - 1] = by_address[i];
    }
    shared_count--;
    return true;
}

static bool free_private(void *memory) {
    if (private_bytes(memory) == 0) {
        return false;
    }
    forget_private(memory);
    free(memory);
    return true;
}

rondo_status rondo_mem_free(void *memory) {
    pthread_mutex_lock(&lock);
    const bool is_freed = !memory || free_private(memory) || free_shared(memory);
    pthread_mutex_unlock(&lock);
    return is_freed ? RONDO_OK : gpu_heap_free(memory);
}

bool heap_find(const void *buffer, size_t bytes, struct shared_allocation *allocation) {
    if (atomic_load_explicit(&shared_count, memory_order_relaxed) == 0) {
        return false;
    }
    pthread_mutex_lock(&lock);
    const size_t count = count_up_to(buffer);
    const struct shared_allocation *nearest = count > 0 ? by_address[count - 1] : NULL;
    const uintptr_t offset = nearest ? (uintptr_t)buffer - (uintptr_t)nearest->base : 0;
    const bool found =
        nearest && has_file(nearest) && offset < nearest->bytes && bytes <= nearest->bytes - offset;
    if (found) {
        *allocation = *nearest;
    }
    pthread_mutex_unlock(&lock);
    return found;
}

static void share_private(void *block, size_t bytes) {
    const size_t mapped = whole_pages(bytes);
    int file;
    void *copy;
    if (map_new_file(mapped, &file, &copy) != RONDO_OK) {
        return;
    }
    memcpy(copy, block, bytes);
    const bool is_replaced =
        mmap(block, mapped, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) != MAP_FAILED;
    munmap(copy, mapped);
    if (!is_replaced) {
        close(file);
        return;
    }
    forget_private(block);
    add_shared((struct shared_allocation){
        .base = block, .bytes = mapped, .file = file, .is_from_malloc = true});
}

bool heap_share(void *buffer, size_t bytes, struct shared_allocation *allocation) {
    pthread_mutex_lock(&lock);
    if (private_bytes(buffer) == bytes && shared_count < HEAP_SHARED_ALLOCATIONS) {
        share_private(buffer, bytes);
    }
    pthread_mutex_unlock(&lock);
    return heap_find(buffer, bytes, allocation);
}
