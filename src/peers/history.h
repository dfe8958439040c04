/*
 * A rank's latest calls, where the monitors can read them.
 *
 * Ordering. The one writer stores an entry and then `latest`, all with release. A reader loads
 * `latest`, the entry and `latest` again, all with acquire. If it saw any part of a newer entry in
 * that place, its second load sees the `latest` stored before that entry, and it gives up.
 */
#pragma once

#include "peers/signature.h"

#include <stdatomic.h>

enum {
    HISTORY_LENGTH = 64
};

struct history {
    atomic_uint latest;
    struct {
        _Atomic uint64_t count;
        atomic_uint call;
        atomic_uint shape;
    } entries[HISTORY_LENGTH];
};

/* Positions count up from 1. A collective's is its call number. */
static inline void history_add(struct history *history, uint32_t position,
                               const struct signature *signature) {
    const unsigned place = position % HISTORY_LENGTH;
    atomic_store_explicit(&history->entries[place].count, signature->count, memory_order_release);
    atomic_store_explicit(&history->entries[place].call, signature->call, memory_order_release);
    atomic_store_explicit(&history->entries[place].shape, signature->shape, memory_order_release);
    atomic_store_explicit(&history->latest, position, memory_order_release);
}

/* For a writer that has missed the calls up to `position`. */
static inline void history_skip_to(struct history *history, uint32_t position) {
    for (unsigned place = 0; place < HISTORY_LENGTH; place++) {
        atomic_store_explicit(&history->entries[place].call, 0, memory_order_release);
    }
    atomic_store_explicit(&history->latest, position, memory_order_release);
}

static inline uint32_t history_latest(const struct history *history) {
    return atomic_load_explicit(&history->latest, memory_order_acquire);
}

/* False if the rank has yet to make that call, or made it too long ago. */
static inline bool history_find(const struct history *history, uint32_t position,
                                struct signature *signature) {
    if (call_is_before(history_latest(history), position)) {
        return false;
    }
    const unsigned place = position % HISTORY_LENGTH;
    signature->count = atomic_load_explicit(&history->entries[place].count, memory_order_acquire);
    signature->call = atomic_load_explicit(&history->entries[place].call, memory_order_acquire);
    signature->shape = atomic_load_explicit(&history->entries[place].shape, memory_order_acquire);
    return signature->call != 0 && history_latest(history) - position < HISTORY_LENGTH - 1;
}
