/* Records lie in pages that stay until the close, since freeing one would wait for every stream. */
#include "mem/window_records.h"

#include "util/util.h"

#include <sys/mman.h>

_Static_assert(sizeof(struct window_record) == 104 && sizeof(struct window_table) == 776 &&
                   offsetof(struct window_record, distances) == 96,
               "NCCL's layout");

#define FLAG_BYTES ((size_t)64 << 10) /* whole pages on any system */

/* A table, and then a record for each of its entries. Each record is followed by its distances. */
struct page {
    cu_address address;
    uint32_t used; /* a bit for each entry */
    TAILQ_ENTRY(page) in_all;
};

TAILQ_HEAD(page_list, page);

struct window_records {
    struct remains remains;
    cu_stream stream; /* on which all of them are written */
    size_t record_bytes;
    struct page_list pages;
    uint32_t *abort_flag; /* or NULL */
    cu_address abort_flag_address;
};

static cu_address record_at(const struct window_records *records, const struct page *page,
                            int index) {
    return page->address + sizeof(struct window_table) + (size_t)index * records->record_bytes;
}

static cu_address entry_at(const struct page *page, int index) {
    return page->address + (size_t)index * sizeof(struct window_table_entry);
}

static void release(struct remains *remains) {
    struct window_records *records = (struct window_records *)remains;
    FOR_EACH_REMOVABLE(struct page, page, &records->pages, in_all) {
        cuda.free(page->address);
        free(page);
    }
    if (records->abort_flag) {
        cuda.host_unregister(records->abort_flag);
        munmap(records->abort_flag, FLAG_BYTES);
    }
    cuda.stream_destroy(records->stream);
    free(records);
}

static cu_result open_records(struct windows *windows) {
    struct window_records *records = calloc(1, sizeof *records);
    if (!records) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    const cu_result result = cuda.stream_create(&records->stream, CU_STREAM_NONBLOCKING);
    if (result != CU_SUCCESS) {
        free(records);
        return result;
    }
    records->remains.context = windows->device.context;
    records->remains.release = release;
    const size_t distance_bytes = (size_t)windows->peers->rank_count * sizeof(int32_t);
    records->record_bytes = sizeof(struct window_record) + round_up(distance_bytes, 8);
    TAILQ_INIT(&records->pages);
    windows->records = records;
    return CU_SUCCESS;
}

static cu_result write_now(const struct window_records *records, cu_address to, const void *from,
                           size_t bytes) {
    const cu_result result = cuda.copy_async(to, cuda_address(from), bytes, records->stream);
    return result == CU_SUCCESS ? cuda.stream_synchronize(records->stream) : result;
}

/* The table before it leads to it only once it is cleared. */
static cu_result add_page(struct windows *windows) {
    struct window_records *records = windows->records;
    struct page *page = calloc(1, sizeof *page);
    const size_t bytes = sizeof(struct window_table) + WINDOW_TABLE_ENTRIES * records->record_bytes;
    cu_result result = page ? cuda.alloc(&page->address, bytes) : CU_ERROR_OUT_OF_MEMORY;
    if (result != CU_SUCCESS) {
        free(page);
        return result;
    }
    atomic_fetch_add(&windows->device_bytes, bytes);
    const struct page *last = TAILQ_LAST(&records->pages, page_list);
    TAILQ_INSERT_TAIL(&records->pages, page, in_all);
    result = cuda.fill_async(page->address, 0, sizeof(struct window_table), records->stream);
    if (result == CU_SUCCESS && last) {
        result = write_now(records, last->address + offsetof(struct window_table, next),
                           &page->address, sizeof page->address);
    }
    return result;
}

static cu_result find_room(struct windows *windows, struct page **page) {
    struct window_records *records = windows->records;
    TAILQ_FOREACH(*page, &records->pages, in_all) {
        if ((*page)->used != UINT32_MAX) {
            return CU_SUCCESS;
        }
    }
    const cu_result result = add_page(windows);
    *page = TAILQ_LAST(&records->pages, page_list);
    return result;
}

static cu_address team_base(const struct windows *windows, const struct window *window) {
    const int first = windows->peers->rank / windows->team_size * windows->team_size;
    return cuda_address(window->parts[first].address);
}

static cu_result write_record(const struct windows *windows, const struct window *window,
                              cu_address address) {
    struct window_record *record = calloc(1, windows->records->record_bytes);
    if (!record) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    record->rank = windows->peers->rank;
    record->team_rank = record->rank % windows->team_size;
    const int first = record->rank - record->team_rank;
    record->team_base = team_base(windows, window);
    record->stride = (uint32_t)(window->stride / WINDOW_STRIDE_UNIT);
    record->segment_count = 1;
    record->cft_endpoint = UINT32_MAX;
    record->distances = address + sizeof *record;
    int32_t *distances = (int32_t *)(record + 1);
    for (int rank = 0; rank < window->rank_count; rank++) {
        const bool is_in_team = rank >= first && rank < first + windows->team_size;
        distances[rank] = is_in_team ? (rank - first) * (int)record->stride : WINDOW_OUT_OF_REACH;
    }
    const cu_result result =
        write_now(windows->records, address, record, windows->records->record_bytes);
    free(record);
    return result;
}

static cu_result add(struct windows *windows, struct window *window) {
    struct page *page = NULL;
    cu_result result = find_room(windows, &page);
    if (result != CU_SUCCESS) {
        return result;
    }
    const int index = __builtin_ctz(~page->used);
    const struct window_table_entry entry = {.buffer = cuda_address(window->buffer),
                                             .bytes =
                                                 window->parts[windows->peers->rank].extent.bytes,
                                             .record = record_at(windows->records, page, index)};
    result = write_record(windows, window, entry.record);
    if (result == CU_SUCCESS) {
        result = write_now(windows->records, entry_at(page, index), &entry, sizeof entry);
    }
    if (result == CU_SUCCESS) {
        page->used |= UINT32_C(1) << index;
        window->handle = cuda_pointer(entry.record);
    }
    return result;
}

static const char *run_locked(cu_result (*step)(struct windows *windows, struct window *window),
                              struct windows *windows, struct window *window) {
    pthread_mutex_lock(&windows->records_lock);
    const struct saved_context saved = context_enter(windows->device.context);
    const cu_result result = windows->records ? CU_SUCCESS : open_records(windows);
    const cu_result outcome = result == CU_SUCCESS ? step(windows, window) : result;
    context_leave(saved);
    pthread_mutex_unlock(&windows->records_lock);
    return outcome == CU_SUCCESS ? NULL : cuda_error_text(outcome);
}

const char *window_records_add(struct windows *windows, struct window *window) {
    return run_locked(add, windows, window);
}

/* It is in host memory, so that an abort can set it without the driver. */
static cu_result add_abort_flag(struct windows *windows) {
    struct window_records *records = windows->records;
    void *flag = mmap(NULL, FLAG_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (flag == MAP_FAILED) {
        return CU_ERROR_OUT_OF_MEMORY;
    }
    const cu_result result = cuda.host_register(flag, FLAG_BYTES, CU_HOST_PORTABLE_AND_MAPPED);
    if (result != CU_SUCCESS) {
        munmap(flag, FLAG_BYTES);
        return result;
    }
    records->abort_flag = flag;
    atomic_store(&windows->abort_flag, flag);
    return cuda.host_address(&records->abort_flag_address, flag, 0);
}

static cu_result prepare(struct windows *windows, struct window *window) {
    cu_result result = windows->records->abort_flag ? CU_SUCCESS : add_abort_flag(windows);
    if (result != CU_SUCCESS) {
        return result;
    }
    result = cuda.fill_async(window->own.address, 0, window->own.bytes, windows->records->stream);
    return result == CU_SUCCESS ? cuda.stream_synchronize(windows->records->stream) : result;
}

const char *window_records_prepare_for_kernels(struct windows *windows, struct window *window) {
    return run_locked(prepare, windows, window);
}

void window_records_describe(struct windows *windows, const struct window *window,
                             rondo_device_window *description, const uint32_t **abort_flag) {
    pthread_mutex_lock(&windows->records_lock);
    *description =
        (rondo_device_window){.table = cuda_pointer(TAILQ_FIRST(&windows->records->pages)->address),
                              .window = window->handle,
                              .team_base = cuda_pointer(team_base(windows, window)),
                              .stride = (uint32_t)(window->stride / WINDOW_STRIDE_UNIT)};
    *abort_flag = cuda_pointer(windows->records->abort_flag_address);
    pthread_mutex_unlock(&windows->records_lock);
}

/* The stream clears the entry before it writes any later one. */
void window_records_remove(struct windows *windows, const struct window *window) {
    pthread_mutex_lock(&windows->records_lock);
    const struct saved_context saved = context_enter(windows->device.context);
    struct window_records *records = windows->records;
    struct page *page;
    TAILQ_FOREACH(page, &records->pages, in_all) {
        const size_t index =
            (cuda_address(window->handle) - record_at(records, page, 0)) / records->record_bytes;
        if (index < WINDOW_TABLE_ENTRIES) {
            page->used &= ~(UINT32_C(1) << index);
            cuda.fill_async(entry_at(page, (int)index), 0, sizeof(struct window_table_entry),
                            records->stream);
        }
    }
    context_leave(saved);
    pthread_mutex_unlock(&windows->records_lock);
}

void window_records_close(struct windows *windows) {
    if (windows->records) {
        deferred_free_later(&windows->records->remains);
    }
}
