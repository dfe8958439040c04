/*
 * Every access of a GPU to memory is checked and counted here. A module is compiled as if for
 * ThreadSanitizer, which puts a call before each load and store, and the linker sends those calls
 * to this file.
 *
 * Under the real ThreadSanitizer they are passed on. A volatile store is then a release, and a
 * volatile load an acquire. The load itself follows its call, so the acquire waits for the GPU's
 * next access.
 */
#include "sim/driver/address_space.h"
#include "sim/driver/gpu.h"

#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>

enum {
    PAGE_BYTES = 4096,
    LARGEST_CHECKED_ALIGNMENT = 8,
    MOST_ACCESSES_IN_A_ROW = 1 << 16 /* since a thread may spin on a plain load too */
};

enum access {
    READ,
    WRITE,
    POLL,
    SIGNAL, /* a volatile store */
    ATOMIC  /* a poll and a signal in one */
};

__attribute__((weak)) void __tsan_acquire(void *address);
__attribute__((weak)) void __tsan_release(void *address);
__attribute__((weak)) void __tsan_read_range_pc(void *address, size_t bytes, void *code);
__attribute__((weak)) void __tsan_write_range_pc(void *address, size_t bytes, void *code);

static _Noreturn void fault(const struct gpu *gpu, enum access access, uintptr_t address,
                            size_t bytes, const char *problem) {
    const struct work *work = &gpu->command->work;
    sim_fail("GPU %d %s %zu bytes at %p in %s: that is %s", gpu->context->gpu,
             access == READ || access == POLL ? "read" : "wrote", bytes, (void *)address,
             work->kind == COMMAND_KERNEL ? work->launch.function->kernel->name : "a stream",
             problem);
}

static bool spans(struct span span, uintptr_t address, size_t bytes) {
    return address >= span.start && address + bytes <= span.start + span.bytes;
}

static struct translation *tlb_entry(struct gpu *gpu, uintptr_t address) {
    return &gpu->tlb[address / PAGE_BYTES % TLB_ENTRIES];
}

/* ---- Checking ---- */

void access_refresh(struct gpu *gpu) {
    const unsigned version = address_space_version;
    if (version != gpu->tlb_version) {
        gpu->tlb_version = version;
        memset(gpu->recent, 0, sizeof gpu->recent);
        memset(gpu->tlb, 0, sizeof gpu->tlb);
    }
}

/* The driver's lock would order this GPU after other threads, so it is taken once for a region. */
static struct translation translate(struct gpu *gpu, enum access access, uintptr_t address,
                                    size_t bytes) {
    for (size_t i = 0; i < RECENT_REGIONS; i++) {
        if (spans(gpu->recent[i].memory, address, bytes)) {
            return gpu->recent[i];
        }
    }
    LOCK_DRIVER();
    const struct region *region = region_at(address);
    const char *problem = why_out_of_reach(gpu->context, region);
    if (problem || address + bytes > region->start + region->bytes) {
        fault(gpu, access, address, bytes, problem ? problem : "past the end of an allocation");
    }
    const struct translation found = {{region->start, region->bytes}, &gpu->traffic[region->place]};
    gpu->recent[gpu->next_recent++ % RECENT_REGIONS] = found;
    return found;
}

/* Ranks of one process map a flag at different addresses, but at the same place in a page. */
static void *alias_of(uintptr_t address) {
    static char page[PAGE_BYTES];
    return &page[address % PAGE_BYTES];
}

static void tell_sanitizer(struct gpu *gpu, enum access access, uintptr_t address, size_t bytes,
                           void *code) {
    const struct span polled = gpu->unacquired;
    gpu->unacquired = (struct span){address, access == POLL || access == ATOMIC ? bytes : 0};
    for (size_t i = 0; i < polled.bytes; i++) {
        __tsan_acquire((void *)(polled.start + i));
        __tsan_acquire(alias_of(polled.start + i));
    }
    if (access == SIGNAL || access == ATOMIC) {
        __tsan_release((void *)address);
        __tsan_release(alias_of(address));
    } else if (access != POLL && bytes > 0) {
        (access == READ ? __tsan_read_range_pc : __tsan_write_range_pc)((void *)address, bytes,
                                                                        code);
    }
}

static inline void count(struct sim_traffic *traffic, enum access access, size_t bytes) {
    if (access == POLL || access == ATOMIC) {
        traffic->polls++;
    }
    if (access != POLL) {
        *(access == READ ? &traffic->bytes_read : &traffic->bytes_written) += bytes;
    }
    if (access == SIGNAL) {
        traffic->bytes_signalled += bytes;
    }
}

/* A waiting kernel keeps showing its wait in host memory, and storing the credit that it has read.
 */
static inline void note_work(struct gpu *gpu, const struct sim_traffic *traffic, enum access access,
                             uintptr_t address) {
    if (access == WRITE) {
        gpu->has_worked |= address != gpu->last_written;
        gpu->last_written = address;
    } else if (access == SIGNAL) {
        gpu->has_worked |= traffic != &gpu->traffic[SIM_HOST_MEMORY];
    }
}

/* ---- Writes that do not arrive ---- */

/* The store follows its call and cannot be stopped, so it is undone when the GPU's turn ends. */
struct dropped_write {
    TAILQ_ENTRY(dropped_write) in_all;
    void *address;
    size_t bytes;
    char earlier[];
};

static THREAD_LOCAL TAILQ_HEAD(, dropped_write) dropped_writes;

static void drop_write(uintptr_t address, size_t bytes) {
    struct dropped_write *write = allocate(sizeof *write + bytes);
    write->address = (void *)address;
    write->bytes = bytes;
    memcpy(write->earlier, write->address, bytes);
    if (TAILQ_EMPTY(&dropped_writes)) {
        TAILQ_INIT(&dropped_writes);
    }
    TAILQ_INSERT_HEAD(&dropped_writes, write, in_all);
}

static void undo_dropped_writes(void) {
    FOR_EACH_REMOVABLE(struct dropped_write, write, &dropped_writes, in_all) {
        memcpy(write->address, write->earlier, write->bytes);
        TAILQ_REMOVE(&dropped_writes, write, in_all);
        free(write);
    }
}

static enum sim_writes fate_of_writes(const struct gpu *gpu, const struct translation *target) {
    const ptrdiff_t place = target->traffic - gpu->traffic;
    return place == SIM_HOST_MEMORY ? SIM_WRITES_ARRIVE
                                    : description->writes[gpu->context->gpu][place];
}

static void hinder_write(struct gpu *gpu, enum sim_writes fate, uintptr_t address, size_t bytes) {
    if (fate == SIM_WRITES_DROPPED) {
        drop_write(address, bytes);
    }
    while (fate == SIM_WRITES_STUCK && gpu->fiber && machine_holds_writes()) {
        fiber_yield(gpu);
    }
}

/* ---- Each access ---- */

/* `code` is where the access is made. */
__attribute__((noinline)) static void touch_slowly(enum access access, uintptr_t address,
                                                   size_t bytes, size_t alignment, void *code) {
    struct gpu *gpu = this_gpu;
    if (address % alignment != 0) {
        fault(gpu, access, address, bytes, "misaligned");
    }
    if (spans(gpu->stacks, address, bytes)) {
        return;
    }
    const bool gives_way = access == POLL || access == ATOMIC ||
                           ++gpu->accesses_in_a_row > MOST_ACCESSES_IN_A_ROW ||
                           (access == SIGNAL && by_chance(gpu, 4));
    if (gpu->fiber && gives_way) {
        gpu->accesses_in_a_row = 0;
        fiber_yield(gpu);
    }
    struct translation *entry = tlb_entry(gpu, address);
    if (!spans(entry->memory, address, bytes)) {
        if (spans(gpu->shared_memory, address, bytes) || spans(gpu->arguments, address, bytes) ||
            spans(gpu->constants, address, bytes)) {
            return;
        }
        *entry = translate(gpu, access, address, bytes);
    }
    count(entry->traffic, access, bytes);
    note_work(gpu, entry->traffic, access, address);
    if (access == POLL && gpu->fiber) {
        block_note_poll(gpu, address);
    }
    const enum sim_writes fate = fate_of_writes(gpu, entry);
    if (fate != SIM_WRITES_ARRIVE) {
        *entry = (struct translation){0}; /* so that the next access comes here too */
        if (access != READ && access != POLL) {
            hinder_write(gpu, fate, address, bytes);
        }
    }
    if (__tsan_acquire) {
        tell_sanitizer(gpu, access, address, bytes, code);
    }
}

/* The simulator spends most of its time here, so the common cases make no call. */
static FORCED_INLINE void touch(enum access access, const void *pointer, size_t bytes,
                                size_t alignment) {
    struct gpu *gpu = this_gpu;
    const uintptr_t address = (uintptr_t)pointer;
    if ((access == READ || access == WRITE) && address % alignment == 0) {
        if (address - gpu->shared_memory.start < gpu->shared_memory.bytes ||
            address - gpu->stacks.start < gpu->stacks.bytes ||
            address - gpu->arguments.start < gpu->arguments.bytes) {
            return;
        }
        const struct translation *entry = tlb_entry(gpu, address);
        if (spans(entry->memory, address, bytes) && !__tsan_acquire &&
            ++gpu->accesses_in_a_row <= MOST_ACCESSES_IN_A_ROW) {
            count(entry->traffic, access, bytes);
            note_work(gpu, entry->traffic, access, address);
            return;
        }
    }
    touch_slowly(access, address, bytes, alignment, __builtin_return_address(0));
}

void access_publish(struct gpu *gpu) {
    undo_dropped_writes();
    for (int place = 0; place < SIM_PLACES; place++) {
        struct sim_traffic *traffic = &gpu->traffic[place];
        if (traffic->bytes_read || traffic->bytes_written || traffic->polls) {
            machine_add_traffic(gpu->context->gpu, place, *traffic);
            *traffic = (struct sim_traffic){0};
        }
    }
    if (__tsan_acquire) {
        tell_sanitizer(gpu, READ, 0, 0, NULL);
    }
}

/* ---- What the compiler calls ---- */

#define HOOK(name, parameters)                                                                     \
    __attribute__((visibility("default"))) void __wrap___tsan_##name parameters;                   \
    void __wrap___tsan_##name parameters

#define HOOK_OF_SIZE(name, access, bytes)                                                          \
    HOOK(name##bytes, (const void *address)) {                                                     \
        touch(access, address, bytes, MIN(bytes, LARGEST_CHECKED_ALIGNMENT));                      \
    }

#define HOOKS(name, access)                                                                        \
    HOOK_OF_SIZE(name, access, 1)                                                                  \
    HOOK_OF_SIZE(name, access, 2)                                                                  \
    HOOK_OF_SIZE(name, access, 4)                                                                  \
    HOOK_OF_SIZE(name, access, 8)                                                                  \
    HOOK_OF_SIZE(name, access, 16)

HOOKS(read, READ)
HOOKS(write, WRITE)
HOOKS(volatile_read, POLL)
HOOKS(volatile_write, SIGNAL)

HOOK(read_range, (const void *address, size_t bytes)) {
    touch(READ, address, bytes, 1);
}

HOOK(write_range, (const void *address, size_t bytes)) {
    touch(WRITE, address, bytes, 1);
}

HOOK(init, (void)) {
}

void *__wrap_memcpy(void *to, const void *from, size_t bytes) {
    if (bytes > 0) {
        touch(READ, from, bytes, 1);
        touch(WRITE, to, bytes, 1);
    }
    return memcpy(to, from, bytes);
}

void *__wrap_memset(void *to, int value, size_t bytes) {
    if (bytes > 0) {
        touch(WRITE, to, bytes, 1);
    }
    return memset(to, value, bytes);
}

void sim_before_atomic(const void *address, size_t bytes) {
    touch(ATOMIC, address, bytes, bytes);
}

void sim_misaligned(const void *address, size_t bytes) {
    fault(this_gpu, READ, (uintptr_t)address, bytes, "misaligned");
}

void sim_fence(void) {
    atomic_thread_fence(memory_order_seq_cst);
}

/* ---- What streams do ---- */

/* A copy needs no mapping. Between GPUs without peer access it goes through host memory. */
static void count_copy(struct gpu *gpu, enum access access, cu_address address, size_t bytes) {
    LOCK_DRIVER();
    const struct region *region = region_at(address);
    const int own = gpu->context->gpu;
    int place = region ? region->place : SIM_HOST_MEMORY;
    if (place != SIM_HOST_MEMORY && place != own) {
        if (description->links[own][place] == SIM_LINK_DOWN) {
            fault(gpu, access, address, bytes, why_out_of_reach(gpu->context, region));
        }
        place = gpus_are_peers(own, place) ? place : SIM_HOST_MEMORY;
    }
    count(&gpu->traffic[place], access, bytes);
}

void access_copy(struct gpu *gpu, cu_address to, cu_address from, size_t bytes) {
    count_copy(gpu, READ, from, bytes);
    count_copy(gpu, WRITE, to, bytes);
    memmove(cuda_pointer(to), cuda_pointer(from), bytes);
}

/* Inboxes are large and hardly used, so zeros are written by giving their pages back. */
static bool zero_whole_pages(char *memory, size_t bytes) {
    return (uintptr_t)memory % PAGE_BYTES == 0 && bytes % PAGE_BYTES == 0 &&
           madvise(memory, bytes, MADV_REMOVE) == 0;
}

void access_fill(struct gpu *gpu, const struct work *fill) {
    char *memory = cuda_pointer(fill->to);
    for (size_t done = 0; done < fill->bytes;) {
        const struct translation part = translate(gpu, WRITE, fill->to + done, 1);
        const size_t bytes =
            MIN(fill->bytes - done, part.memory.start + part.memory.bytes - (fill->to + done));
        count(part.traffic, WRITE, bytes);
        done += bytes;
    }
    if (fill->value == 0 && zero_whole_pages(memory, fill->bytes)) {
        return;
    }
    memcpy(memory, &fill->value, MIN(fill->value_bytes, fill->bytes));
    for (size_t done = fill->value_bytes; done < fill->bytes; done *= 2) {
        memcpy(memory + done, memory, MIN(done, fill->bytes - done));
    }
}

void access_store(cu_address address, uint32_t value) {
    touch_slowly(SIGNAL, address, sizeof value, sizeof value, NULL);
    atomic_store((atomic_uint *)cuda_pointer(address), value);
}

uint32_t access_poll(cu_address address) {
    touch_slowly(POLL, address, sizeof(uint32_t), sizeof(uint32_t), NULL);
    return atomic_load((atomic_uint *)cuda_pointer(address));
}
