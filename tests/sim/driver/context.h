/* A process's view of the machine: its devices, and their primary contexts. */
#pragma once

#include "gpu/device.h"
#include "sim/driver/api.h"
#include "sim/machine.h"
#include "util/clock.h"
#include "util/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <sys/queue.h>

/* Dynamic storage is slower, and libc frees it in a way that ThreadSanitizer misreads. */
#define THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

enum {
    MOST_HARDWARE_QUEUES = 32
};

/* Its commands start in the order of their tickets, whatever their streams. */
struct hardware_queue {
    uint64_t tickets;
    uint64_t issued;
    int streams; /* that have unfinished commands in it */
};

struct cu_context_handle {
    int ordinal;
    int gpu; /* its number on the host, whatever CUDA_VISIBLE_DEVICES says */
    int client;
    uint64_t reachable_ordinals; /* through cuCtxEnablePeerAccess */
    atomic_int error;            /* after which nothing more runs */
    int queue_count;
    struct hardware_queue queues[MOST_HARDWARE_QUEUES];
    TAILQ_HEAD(, cu_stream_handle) busy_streams;
    cu_stream legacy_stream;
    atomic_uint changes; /* a futex, at which its GPU's thread sleeps */
};

extern const struct sim_description *description;

/* It guards the driver's state in this process, and is never held while a command runs. */
extern pthread_mutex_t driver_lock;

static inline void unlock_at_end(pthread_mutex_t *const *lock) {
    pthread_mutex_unlock(*lock);
}

/* Holds the lock until the scope ends. */
#define LOCK_DRIVER()                                                                              \
    pthread_mutex_t *const held_lock __attribute__((cleanup(unlock_at_end), unused)) =             \
        (pthread_mutex_lock(&driver_lock), &driver_lock)

/* Fails if the thread has none, or if that one has failed. */
cu_result context_current(cu_context *context);

/* Makes it if need be, and then says so. It needs the driver's lock. */
cu_context context_of_device(int ordinal, bool *is_new);

/* -1 if the process has no such device. */
int gpu_of_ordinal(int ordinal);

/* Whether the driver maps one GPU's memory for the other. */
bool gpus_are_peers(int one, int other);

/* Has the context's thread look at its streams again. */
void context_notify(cu_context context);

/* Zeroed. It never fails. */
void *allocate(size_t bytes);

void start_thread(const char *name, void *(*main)(void *), void *argument);
