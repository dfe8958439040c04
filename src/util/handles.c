#include "util/handles.h"

#include "util/backoff.h"
#include "util/timeouts.h"

#include <linux/membarrier.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

struct handle_entry handle_table[MOST_HANDLES];
atomic_bool handle_calls_need_fence;
_Thread_local struct hazards own_hazards;

/* It guards what follows. Entries are used again, so only as many are touched as were open. */
static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static struct handle_entry *first_free;
static size_t entries_touched;
static uintptr_t handles_opened;
static TAILQ_HEAD(, hazards) threads = TAILQ_HEAD_INITIALIZER(threads);
static uint64_t threads_listed;

static pthread_key_t thread_end;

static bool run_membarrier(int command) {
    return syscall(SYS_membarrier, command, 0, 0) == 0;
}

static void lock_table(void) {
    pthread_mutex_lock(&table_lock);
}

static void unlock_table(void) {
    pthread_mutex_unlock(&table_lock);
}

static void keep_only_this_thread(void) {
    TAILQ_INIT(&threads);
    if (own_hazards.room > 0) {
        TAILQ_INSERT_HEAD(&threads, &own_hazards, link);
    }
    unlock_table();
}

static void unlist_thread(void *argument) {
    struct hazards *hazards = argument;
    lock_table();
    TAILQ_REMOVE(&threads, hazards, link);
    unlock_table();
    hazards->room = 0;
}

/* Registering takes milliseconds once a process has a second thread. Children inherit it. */
__attribute__((constructor)) static void prepare(void) {
    run_membarrier(MEMBARRIER_CMD_REGISTER_PRIVATE_EXPEDITED);
    pthread_key_create(&thread_end, unlist_thread);
    pthread_atfork(lock_table, unlock_table, keep_only_this_thread);
}

rondo_status handle_make_room(void) {
    if (own_hazards.room > 0) {
        return fail(RONDO_ERROR_USAGE, "callbacks have nested more than %d calls of the library",
                    MOST_NESTED_CALLS);
    }
    if (pthread_setspecific(thread_end, &own_hazards) != 0) {
        return fail_no_memory("a thread's first call");
    }
    own_hazards.room = MOST_NESTED_CALLS;
    lock_table();
    own_hazards.number = ++threads_listed;
    TAILQ_INSERT_HEAD(&threads, &own_hazards, link);
    unlock_table();
    return RONDO_OK;
}

void handle_report(const void *handle, enum handle_kind kind) {
    const char *name = kind == HANDLE_COMM ? "comm" : "keyed";
    if (!handle) {
        status_report("%s is NULL", name);
    } else if (!handle_has_kind(handle, kind)) {
        status_report(
            "%s is %p, which is not a handle of Rondo's: did another copy of NCCL make it?", name,
            handle);
    } else {
        /* Not logged: calls that race with an abort are expected. */
        status_remember(kind == HANDLE_COMM ? CLOSED_COMM_TEXT
                                            : CLOSED_COMM_TEXT ", or the replica closed");
    }
}

rondo_status handle_open(enum handle_kind kind, void *object, void **handle) {
    lock_table();
    /* A sandbox may have been entered since the library was loaded. */
    if (!run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED)) {
        atomic_store(&handle_calls_need_fence, true);
    }
    struct handle_entry *entry = first_free;
    if (entry) {
        first_free = entry->object;
    } else if (entries_touched < MOST_HANDLES) {
        entry = &handle_table[entries_touched++];
    }
    const uintptr_t serial = handles_opened++ * MOST_HANDLES % ((uintptr_t)1 << HANDLE_KIND_SHIFT);
    unlock_table();
    if (!entry) {
        return fail(RONDO_ERROR_SYSTEM, "a process can hold at most %d handles", MOST_HANDLES);
    }
    const uintptr_t number =
        (uintptr_t)kind << HANDLE_KIND_SHIFT | serial | (uintptr_t)(entry - handle_table);
    entry->object = object;
    atomic_store(&entry->handle, number);
    *handle = (void *)number;
    return RONDO_OK;
}

static bool guards(const struct hazards *hazards, const void *handle) {
    for (int depth = 0; depth < MOST_NESTED_CALLS; depth++) {
        if (atomic_load(&hazards->handles[depth]) == (uintptr_t)handle) {
            return true;
        }
    }
    return false;
}

/* The highest number, up to `highest`, of a thread that is in a call on the handle; or 0. */
static uint64_t find_caller(const void *handle, uint64_t highest) {
    lock_table();
    const struct hazards *each = TAILQ_FIRST(&threads);
    while (each && (each->number > highest || !guards(each, handle))) {
        each = TAILQ_NEXT(each, link);
    }
    const uint64_t number = each ? each->number : 0;
    unlock_table();
    return number;
}

/* Each thread needs to be seen outside a call only once, so threads that poll cannot starve it. */
void handle_await_calls(const void *handle) {
    run_membarrier(MEMBARRIER_CMD_PRIVATE_EXPEDITED);
    struct backoff backoff = backoff_start(NULL, POLL_PERIOD, true);
    for (uint64_t caller = UINT64_MAX; (caller = find_caller(handle, caller)) != 0;) {
        backoff_pause(&backoff);
    }
}

void handle_close(const void *handle) {
    struct handle_entry *entry = &handle_table[(uintptr_t)handle % MOST_HANDLES];
    atomic_store(&entry->handle, 0);
    handle_await_calls(handle);
    lock_table();
    entry->object = first_free;
    first_free = entry;
    unlock_table();
}

void handle_drop_hazard(const void *handle) {
    struct hazards *hazards = &own_hazards;
    if (hazards->depth > 0) {
        uintptr_t expected = (uintptr_t)handle;
        atomic_compare_exchange_strong(&hazards->handles[hazards->depth - 1], &expected, 0);
    }
}
