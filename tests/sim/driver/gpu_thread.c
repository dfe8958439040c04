/* The thread that plays one context's GPU. The commands that have started take turns. */
#include "sim/driver/address_space.h"
#include "sim/driver/gpu.h"
#include "sim/driver/streams.h"

#include <linux/futex.h>
#include <sched.h>
#include <signal.h>
#include <stdlib.h>
#include <sys/param.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

/* Nanoseconds. */
enum {
    TIME_TO_SPIN = 50000,
    SHORTEST_SLEEP = 10000,
    LONGEST_SLEEP = 2000000,
    LONGEST_DELAY = 3000000
};

static void *call_host_function(void *argument) {
    struct command *command = argument;
    allow_device_memory(false);
    command->work.function(command->work.data);
    LOCK_DRIVER();
    command->has_returned = true;
    return NULL;
}

static bool run_kernel(struct gpu *gpu, struct command *kernel) {
    if (!kernel->is_issued && blocks_place(gpu, kernel)) {
        LOCK_DRIVER();
        command_issue(kernel);
    }
    blocks_run(gpu, kernel);
    return kernel->is_issued && TAILQ_EMPTY(&kernel->blocks);
}

/* Returns whether the command is done. */
static bool run(struct gpu *gpu, struct command *command) {
    const struct work *work = &command->work;
    gpu->command = command;
    if (work->kind == COMMAND_KERNEL) {
        return run_kernel(gpu, command);
    }
    if (command->has_called) {
        return command->has_returned;
    }
    if (gpu->context->error) {
        return true;
    }
    switch (work->kind) {
    case COMMAND_COPY:
        access_copy(gpu, work->to, work->from ? work->from : (uintptr_t)command->payload,
                    work->bytes);
        return true;
    case COMMAND_FILL:
        access_fill(gpu, work);
        return true;
    case COMMAND_WRITE_VALUE:
        access_store(work->to, work->value);
        return true;
    case COMMAND_WAIT_FOR_VALUE:
        return (int32_t)(access_poll(work->to) - work->value) >= 0;
    case COMMAND_WAIT_FOR_EQUAL:
        return access_poll(work->to) == work->value;
    case COMMAND_HOST_FUNCTION:
        command->has_called = true;
        start_thread("sim-host-call", call_host_function, command);
        return false;
    default:
        return true;
    }
}

static void start_commands(struct gpu *gpu, struct command_list *started) {
    LOCK_DRIVER();
    cu_stream stream;
    TAILQ_FOREACH(stream, &gpu->context->busy_streams, in_busy) {
        struct command *command = stream_next_to_start(stream);
        if (!command) {
            continue;
        }
        if (by_chance(gpu, 16)) {
            command->delayed_until = clock_now() + rand_r(&gpu->random_state) % LONGEST_DELAY;
        }
        TAILQ_INSERT_TAIL(started, command, in_started);
    }
}

static void run_commands(struct gpu *gpu, struct command_list *started) {
    FOR_EACH_REMOVABLE(struct command, command, started, in_started) {
        if (command->delayed_until > 0 && clock_now() < command->delayed_until) {
            continue;
        }
        access_refresh(gpu);
        const bool is_done = run(gpu, command);
        access_publish(gpu);
        if (is_done) {
            gpu->has_progressed = true;
            TAILQ_REMOVE(started, command, in_started);
            LOCK_DRIVER();
            command_finish(command);
        }
    }
}

/* Nothing wakes a GPU whose flag has been set, so it looks less often the longer it has waited. */
static void rest(cu_context context, unsigned changes, bool is_idle, int64_t waited) {
    if (!is_idle && waited < TIME_TO_SPIN) {
        sched_yield();
        return;
    }
    const struct timespec limit = {.tv_nsec = MIN(SHORTEST_SLEEP + waited / 8, LONGEST_SLEEP)};
    syscall(SYS_futex, &context->changes, FUTEX_WAIT_PRIVATE, changes, is_idle ? NULL : &limit);
}

static void block_signals_but_faults(void) {
    sigset_t signals;
    sigfillset(&signals);
    sigdelset(&signals, SIGSEGV);
    sigdelset(&signals, SIGBUS);
    pthread_sigmask(SIG_BLOCK, &signals, NULL);
}

static void *gpu_main(void *argument) {
    cu_context context = argument;
    struct gpu *gpu = allocate(sizeof *gpu);
    gpu->context = context;
    gpu->has_delays = description->delay_seed != 0;
    gpu->random_state = (description->delay_seed * SIM_MOST_GPUS + (unsigned)context->gpu) * 7919 +
                        (unsigned)(machine_own_host() * 131 + context->client);
    this_gpu = gpu;
    block_signals_but_faults();
    allow_device_memory(true);
    blocks_prepare(gpu);

    struct command_list started = TAILQ_HEAD_INITIALIZER(started);
    int64_t progressed_at = clock_now();
    for (unsigned seen = 0;;) {
        const unsigned changes = context->changes;
        if (changes != seen) {
            seen = changes;
            start_commands(gpu, &started);
            progressed_at = clock_now();
        }
        gpu->has_progressed = false;
        gpu->has_awake_block = false;
        run_commands(gpu, &started);
        if (gpu->has_progressed) {
            progressed_at = clock_now();
        } else if (!gpu->has_awake_block) {
            rest(context, seen, TAILQ_EMPTY(&started), clock_now() - progressed_at);
        }
    }
    return NULL;
}

cu_result cuDevicePrimaryCtxRetain(cu_context *context, int device) {
    if (gpu_of_ordinal(device) < 0) {
        return CU_ERROR_INVALID_DEVICE;
    }
    LOCK_DRIVER();
    bool is_new;
    *context = context_of_device(device, &is_new);
    if (is_new) {
        (*context)->legacy_stream = stream_new(*context);
        start_thread("sim-gpu", gpu_main, *context);
    }
    return CU_SUCCESS;
}
