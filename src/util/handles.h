/*
 * A handle that users hold is a number, not an address. It names an entry of one table and is never
 * given out again, so one that is stale or foreign is refused without being read.
 *
 * A call guards its handle with a hazard pointer, so that the object outlives the call.
 *
 * Ordering. A call stores its hazard pointer and then loads the entry, or the object's state.
 * Whoever closes the entry, or changes that state, does so before it loads the hazard pointers.
 * With a full fence on both sides one of the two sees the other. Calls are many and short, so
 * membarrier(2) runs their fence for them. Where it is forbidden they run their own.
 */
#pragma once

#include "util/status.h"
#include "util/util.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>
#include <sys/queue.h>

/* A handle's top byte, which no address has. It stays positive for bindings that use intptr_t. */
enum handle_kind {
    HANDLE_COMM = 0x52,
    HANDLE_KEYED = 0x53
};

enum {
    HANDLE_KIND_SHIFT = 56,
    MOST_HANDLES = 1 << 18, /* open at one time */
    MOST_NESTED_CALLS = 16  /* through callbacks */
};

#define CLOSED_COMM_TEXT "the communicator was aborted or destroyed"

struct handle_entry {
    _Atomic uintptr_t handle; /* 0 while it is not open */
    void *object;             /* the next free entry, while this one is free */
};

/* One thread's, as a stack. Each holds a handle or 0. */
struct hazards {
    int depth;
    int room; /* 0 until the thread is on the list */
    _Atomic uintptr_t handles[MOST_NESTED_CALLS];
    uint64_t number; /* greater than that of the next */
    TAILQ_ENTRY(hazards) link;
};

extern struct handle_entry handle_table[MOST_HANDLES];
extern atomic_bool handle_calls_need_fence;
extern _Thread_local struct hazards own_hazards;

rondo_status handle_open(enum handle_kind kind, void *object, void **handle);

/* Refuses later calls, and waits for those under way. The caller must be in none on this handle. */
void handle_close(const void *handle);

/* Waits for the calls that may not have seen what this thread has stored so far. */
void handle_await_calls(const void *handle);

/* Whether the library gave it out, even if it has been closed since. */
static inline bool handle_has_kind(const void *handle, enum handle_kind kind) {
    return (uintptr_t)handle >> HANDLE_KIND_SHIFT == kind;
}

/* For handle_enter. */
rondo_status handle_make_room(void);
void handle_report(const void *handle, enum handle_kind kind);

/* Ends the call that handle_enter began, and passes its result through. */
static FORCED_INLINE rondo_status handle_leave(rondo_status status) {
    struct hazards *hazards = &own_hazards;
    atomic_store_explicit(&hazards->handles[--hazards->depth], 0, memory_order_release);
    return status;
}

/* Gives RONDO_ERROR_ABORTED if it has been closed, and RONDO_ERROR_ARGUMENT if it is no handle. */
static FORCED_INLINE rondo_status handle_enter(const void *handle, enum handle_kind kind,
                                               void **object) {
    if (UNLIKELY(!handle_has_kind(handle, kind))) {
        handle_report(handle, kind);
        return RONDO_ERROR_ARGUMENT;
    }
    struct hazards *hazards = &own_hazards;
    if (UNLIKELY(hazards->depth == hazards->room)) {
        RETURN_IF_FAILED(handle_make_room());
    }
    _Atomic uintptr_t *hazard = &hazards->handles[hazards->depth++];
    if (UNLIKELY(atomic_load_explicit(&handle_calls_need_fence, memory_order_relaxed))) {
        atomic_store(hazard, (uintptr_t)handle);
    } else {
        atomic_store_explicit(hazard, (uintptr_t)handle, memory_order_release);
        atomic_signal_fence(memory_order_seq_cst);
    }
    const struct handle_entry *entry = &handle_table[(uintptr_t)handle % MOST_HANDLES];
    if (UNLIKELY(atomic_load(&entry->handle) != (uintptr_t)handle)) {
        handle_leave(RONDO_OK);
        handle_report(handle, kind);
        return RONDO_ERROR_ABORTED;
    }
    *object = entry->object;
    return RONDO_OK;
}

/* If this thread's innermost call is on `handle`, nobody waits for that call any longer. */
void handle_drop_hazard(const void *handle);
