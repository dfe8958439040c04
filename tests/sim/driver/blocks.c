/*
 * A kernel's threads are fibers. One runs until it comes to a barrier, polls or ends, so the
 * threads of a warp are as far from lockstep as CUDA allows. A round is over when every thread of
 * the block has come to a barrier or has polled.
 *
 * A block that keeps polling the same words in vain sleeps until one of them changes. It also wakes
 * now and then, since it may be waiting for its clock, or spinning on a plain load.
 */
#include "sim/driver/address_space.h"
#include "sim/driver/gpu.h"

#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/param.h>
#include <ucontext.h>

enum {
    WARP_THREADS = 32,
    STACK_BYTES = (32 << 10) + 192, /* so that the stacks do not all share their cache sets */
    SPARE_STACKS = 32,              /* a last report may overrun its stack, but must not fault */
    POISON = 0xcd,
    MOST_ROUNDS = 256,
    MOST_POLLED_WORDS = 256,
    IDLE_SWITCHES_PER_THREAD = 6, /* before a block sleeps */
    SHORTEST_SLEEP = 2000000,     /* nanoseconds */
    LONGEST_SLEEP = 20000000,
    NANOSECONDS_PER_CYCLE = 8
};

THREAD_LOCAL struct gpu *this_gpu;

/* It lies at the top of its stack. */
struct fiber {
    void *registers[5];
    struct block *block;
    unsigned thread;
    bool has_stack;
    STAILQ_ENTRY(fiber) in_list;
    struct fiber *next_free;
};

STAILQ_HEAD(fiber_list, fiber);

/* `result` stands until the next release, before which every waiter has read it. */
struct barrier {
    unsigned missing;
    unsigned members; /* that have not ended */
    unsigned votes;
    unsigned result;
    struct fiber_list waiters;
};

struct polled_word {
    const atomic_uint_least64_t *address;
    uint64_t value;
};

/* What a block has seen since it last did any work. */
struct idleness {
    int64_t since;
    int64_t wakes_at; /* 0 while it is awake */
    unsigned address_space_version;
    size_t switches;
    uintptr_t last_written;
    bool has_news;
    size_t word_count;
    struct polled_word words[MOST_POLLED_WORDS];
};

struct block {
    const struct command *kernel;
    void *arguments[SIM_MOST_PARAMETERS];
    unsigned index[3];
    unsigned started_threads;
    struct fiber_list ready;
    struct fiber_list next_round;
    struct barrier all;
    struct barrier warps[SIM_THREADS_PER_SM / WARP_THREADS];
    struct idleness idleness;
    TAILQ_ENTRY(block) in_kernel;
    char *shared_memory; /* the module's thread-local storage, which its owner has */
    char saved_shared_memory[];
};

/* ---- Fibers. swapcontext would make a system call for each switch. ---- */

static void fiber_main(void);

static size_t most_fibers(void) {
    return (size_t)description->sms * SIM_THREADS_PER_SM;
}

void blocks_prepare(struct gpu *gpu) {
    const size_t bytes = (SPARE_STACKS + most_fibers()) * STACK_BYTES;
    void *stacks = mmap(NULL, bytes, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (stacks == MAP_FAILED) {
        sim_fail("no room for the stacks of %zu threads", most_fibers());
    }
    madvise(stacks, bytes, MADV_NOHUGEPAGE);
    gpu->stacks = (struct span){(uintptr_t)stacks, bytes};
}

static struct fiber *fiber_take(struct gpu *gpu) {
    struct fiber *fiber = gpu->free_fibers;
    if (fiber) {
        gpu->free_fibers = fiber->next_free;
        return fiber;
    }
    const uintptr_t top = gpu->stacks.start + (SPARE_STACKS + ++gpu->fiber_count) * STACK_BYTES;
    return (struct fiber *)top - 1;
}

__attribute__((noinline)) static _Noreturn void enter_new_stack(struct fiber *fiber) {
    static THREAD_LOCAL ucontext_t context;
    fiber->has_stack = true;
    getcontext(&context);
    context.uc_stack.ss_sp = (char *)(fiber + 1) - STACK_BYTES;
    context.uc_stack.ss_size = STACK_BYTES - sizeof *fiber;
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
    sim_fail("cannot start a thread of a kernel");
}

/* NULL stands for the scheduler. */
__attribute__((noinline)) static _Noreturn void resume(struct gpu *gpu, struct fiber *fiber) {
    gpu->fiber = fiber;
    if (fiber && !fiber->has_stack) {
        enter_new_stack(fiber);
    }
    __builtin_longjmp(fiber ? fiber->registers : gpu->scheduler, 1);
}

__attribute__((noinline)) static void switch_to(struct gpu *gpu, struct fiber *fiber) {
    gpu->switches++;
    if (fiber != gpu->fiber &&
        !__builtin_setjmp(gpu->fiber ? gpu->fiber->registers : gpu->scheduler)) {
        resume(gpu, fiber);
    }
}

/* NULL when the round is over. */
static struct fiber *next_fiber(struct gpu *gpu, struct block *block) {
    struct fiber *fiber = STAILQ_FIRST(&block->ready);
    if (fiber) {
        STAILQ_REMOVE_HEAD(&block->ready, in_list);
    } else if (block->started_threads < block->kernel->work.launch.block_threads) {
        fiber = fiber_take(gpu);
        fiber->block = block;
        fiber->thread = block->started_threads++;
    }
    return fiber;
}

void fiber_yield(struct gpu *gpu) {
    struct block *block = gpu->fiber->block;
    STAILQ_INSERT_TAIL(&block->next_round, gpu->fiber, in_list);
    switch_to(gpu, next_fiber(gpu, block));
}

/* ---- Barriers ---- */

static void barrier_start(struct barrier *barrier, unsigned members) {
    barrier->missing = members;
    barrier->members = members;
    STAILQ_INIT(&barrier->waiters);
}

static void barrier_arrive(struct block *block, struct barrier *barrier) {
    if (--barrier->missing == 0 && barrier->members > 0) {
        barrier->result = barrier->votes;
        barrier->votes = 0;
        barrier->missing = barrier->members;
        STAILQ_CONCAT(&block->next_round, &barrier->waiters);
    }
}

static unsigned barrier_wait(struct gpu *gpu, struct barrier *barrier, unsigned vote) {
    struct block *block = gpu->fiber->block;
    barrier->votes |= vote;
    /* With delays, the threads go on in changing orders. */
    if (by_chance(gpu, 2)) {
        STAILQ_INSERT_HEAD(&barrier->waiters, gpu->fiber, in_list);
    } else {
        STAILQ_INSERT_TAIL(&barrier->waiters, gpu->fiber, in_list);
    }
    barrier_arrive(block, barrier);
    switch_to(gpu, next_fiber(gpu, block));
    return barrier->result;
}

static void barrier_leave(struct block *block, struct barrier *barrier) {
    barrier->members--;
    barrier_arrive(block, barrier);
}

static void fiber_main(void) {
    struct gpu *gpu = this_gpu;
    struct fiber *fiber = gpu->fiber;
    for (;;) {
        struct block *block = fiber->block;
        void *arguments[SIM_MOST_PARAMETERS]; /* a kernel may read its stack, but not the block */
        memcpy((void *)arguments, (void *)block->arguments, sizeof arguments);
        block->kernel->work.launch.function->kernel->run(arguments);
        barrier_leave(block, &block->warps[fiber->thread / WARP_THREADS]);
        barrier_leave(block, &block->all);
        gpu->has_worked = true;
        fiber->next_free = gpu->free_fibers;
        gpu->free_fibers = fiber;
        switch_to(gpu, next_fiber(gpu, block));
    }
}

/* ---- Blocks ---- */

static cu_module module_of(const struct command *kernel) {
    return kernel->work.launch.function->module;
}

/* A thread gets a library's storage when it first looks up a variable there. */
static char *find_shared_memory(cu_module module) {
    void *storage = NULL;
    dlinfo(module->library, RTLD_DI_TLS_DATA, (void *)&storage);
    if (!storage && dlsym(module->library, "sim_shared_variable")) {
        dlinfo(module->library, RTLD_DI_TLS_DATA, (void *)&storage);
    }
    return storage;
}

static struct block *block_new(struct command *kernel, size_t number) {
    const struct launch *launch = &kernel->work.launch;
    const size_t shared_bytes = module_of(kernel)->shared_bytes;
    struct block *block = allocate(sizeof *block + shared_bytes);
    block->kernel = kernel;
    for (int i = 0; i < SIM_MOST_PARAMETERS; i++) {
        block->arguments[i] = kernel->payload + launch->argument_offsets[i];
    }
    for (int axis = 0; axis < 3; axis++) {
        block->index[axis] = (unsigned)(number % launch->grid[axis]);
        number /= launch->grid[axis];
    }
    STAILQ_INIT(&block->ready);
    STAILQ_INIT(&block->next_round);
    barrier_start(&block->all, launch->block_threads);
    for (unsigned first = 0; first < launch->block_threads; first += WARP_THREADS) {
        barrier_start(&block->warps[first / WARP_THREADS],
                      MIN(launch->block_threads - first, WARP_THREADS));
    }
    block->shared_memory = find_shared_memory(module_of(kernel));
    memset(block->saved_shared_memory, POISON, shared_bytes);
    return block;
}

static int threads_of(const struct command *kernel) {
    return (int)roundup(kernel->work.launch.block_threads, WARP_THREADS);
}

bool blocks_place(struct gpu *gpu, struct command *kernel) {
    const unsigned *grid = kernel->work.launch.grid;
    const size_t count = (size_t)grid[0] * grid[1] * grid[2];
    while (kernel->placed_blocks < count && !gpu->context->error &&
           machine_take_threads(gpu->context->gpu, gpu->context->client, threads_of(kernel))) {
        struct block *block = block_new(kernel, kernel->placed_blocks++);
        TAILQ_INSERT_TAIL(&kernel->blocks, block, in_kernel);
    }
    return kernel->placed_blocks == count || gpu->context->error;
}

static void swap_in(struct gpu *gpu, struct block *block) {
    struct block *owner = gpu->shared_memory_owner;
    cu_module module = module_of(block->kernel);
    if (owner == block) {
        return;
    }
    if (owner) {
        memcpy(owner->saved_shared_memory, owner->shared_memory, gpu->shared_memory.bytes);
    }
    memcpy(block->shared_memory, block->saved_shared_memory, module->shared_bytes);
    gpu->shared_memory_owner = block;
    gpu->shared_memory = (struct span){(uintptr_t)block->shared_memory, module->shared_bytes};
    gpu->arguments =
        (struct span){(uintptr_t)block->kernel->payload, block->kernel->work.payload_bytes};
    gpu->constants = (struct span){module->start, module->bytes};
}

static bool has_ended(const struct gpu *gpu, const struct block *block) {
    return block->all.members == 0 || gpu->context->error;
}

/* ---- Turns ---- */

void block_note_poll(struct gpu *gpu, uintptr_t address) {
    struct idleness *idleness = &gpu->fiber->block->idleness;
    struct polled_word word = {.address = (void *)(address - address % sizeof word.value)};
    word.value = *word.address;
    size_t index = 0;
    while (index < idleness->word_count && idleness->words[index].address != word.address) {
        index++;
    }
    if (index == MOST_POLLED_WORDS ||
        (index < idleness->word_count && idleness->words[index].value == word.value)) {
        return;
    }
    idleness->word_count += index == idleness->word_count;
    idleness->words[index] = word;
    idleness->has_news = true;
}

static bool is_asleep(const struct block *block) {
    const struct idleness *idleness = &block->idleness;
    if (idleness->wakes_at == 0 || idleness->address_space_version != address_space_version) {
        return false;
    }
    for (size_t i = 0; i < idleness->word_count; i++) {
        if (*idleness->words[i].address != idleness->words[i].value) {
            return false;
        }
    }
    return clock_now() < idleness->wakes_at;
}

/* Returns whether the block has done any work, or seen anything new. */
static bool run_round(struct gpu *gpu, struct block *block) {
    STAILQ_CONCAT(&block->ready, &block->next_round);
    struct fiber *first = next_fiber(gpu, block);
    if (!first) {
        sim_fail("the threads of a block of %s wait at different barriers",
                 block->kernel->work.launch.function->kernel->name);
    }
    gpu->now = clock_now();
    gpu->has_worked = false;
    block->idleness.has_news = false;
    gpu->last_written = block->idleness.last_written;
    switch_to(gpu, first);
    block->idleness.last_written = gpu->last_written;
    if (gpu->has_worked) {
        block->idleness.word_count = 0;
    }
    return gpu->has_worked || block->idleness.has_news;
}

static void take_turn(struct gpu *gpu, struct block *block) {
    struct idleness *idleness = &block->idleness;
    if (idleness->address_space_version != gpu->tlb_version) {
        idleness->address_space_version = gpu->tlb_version;
        idleness->word_count = 0;
    }
    swap_in(gpu, block);
    const size_t most_idle_switches = IDLE_SWITCHES_PER_THREAD * (size_t)threads_of(block->kernel);
    gpu->switches = idleness->wakes_at ? 0 : idleness->switches;
    idleness->wakes_at = 0;
    for (int round = 0; round < MOST_ROUNDS && !has_ended(gpu, block); round++) {
        if (run_round(gpu, block)) {
            gpu->has_progressed = true;
            gpu->switches = 0;
            idleness->since = gpu->now;
        } else if (gpu->switches >= most_idle_switches) {
            const int64_t idle_time = gpu->now - idleness->since;
            idleness->wakes_at = gpu->now + MIN(SHORTEST_SLEEP + 2 * idle_time, LONGEST_SLEEP);
            return;
        }
        if (by_chance(gpu, 8)) {
            break;
        }
    }
    idleness->switches = gpu->switches;
}

void blocks_run(struct gpu *gpu, struct command *kernel) {
    FOR_EACH_REMOVABLE(struct block, block, &kernel->blocks, in_kernel) {
        const bool is_awake = !is_asleep(block);
        gpu->has_awake_block |= is_awake;
        if (is_awake && !by_chance(gpu, 2)) {
            take_turn(gpu, block);
        }
        if (has_ended(gpu, block)) {
            machine_return_threads(gpu->context->gpu, gpu->context->client, threads_of(kernel));
            TAILQ_REMOVE(&kernel->blocks, block, in_kernel);
            if (gpu->shared_memory_owner == block) {
                gpu->shared_memory_owner = NULL;
            }
            free(block);
        }
    }
}

/* ---- What kernels call ---- */

unsigned sim_thread_index(void) {
    return this_gpu->fiber->thread;
}

unsigned sim_block_size(void) {
    return this_gpu->command->work.launch.block_threads;
}

unsigned sim_block_index(int axis) {
    return this_gpu->fiber->block->index[axis];
}

unsigned sim_grid_size(int axis) {
    return this_gpu->command->work.launch.grid[axis];
}

int sim_block_barrier(int predicate) {
    struct gpu *gpu = this_gpu;
    return (int)barrier_wait(gpu, &gpu->fiber->block->all, predicate != 0);
}

unsigned sim_warp_barrier(unsigned mask, int predicate) {
    struct gpu *gpu = this_gpu;
    const unsigned thread = gpu->fiber->thread;
    if (mask != ~0U) {
        sim_fail("a vote among part of a warp is not simulated");
    }
    return barrier_wait(gpu, &gpu->fiber->block->warps[thread / WARP_THREADS],
                        (unsigned)(predicate != 0) << thread % WARP_THREADS);
}

void sim_pause(void) {
    fiber_yield(this_gpu);
}

/* Kernels run slowly here, so their clock does too. */
int64_t sim_cycles(void) {
    return this_gpu->now / NANOSECONDS_PER_CYCLE;
}

/* Each GPU has a clock of its own. */
int64_t sim_nanoseconds(void) {
    return clock_now() + (this_gpu->context->gpu + 1) * (1000 * SECOND);
}

void __wrap___assert_fail(const char *text, const char *file, unsigned line, const char *function) {
    struct gpu *gpu = this_gpu;
    fprintf(stderr, "%s:%u: %s: Assertion `%s` failed.\n", file, line, function, text);
    gpu->context->error = CU_ERROR_ASSERT;
    gpu->has_progressed = true;
    resume(gpu, NULL);
}
