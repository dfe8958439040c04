/*
 * Ordering. A post's contents are written before its `edition`, and a table entry before the answer
 * that speaks of it; both are sequentially consistent. A post is rewritten only after every peer
 * has answered its withdrawal, so nobody is reading it then.
 */
#include "transport/cuda/mappings.h"

#include "base/backoff.h"
#include "base/log.h"
#include "base/system.h"
#include "bootstrap/segment.h"
#include "transport/cuda/context.h"
#include "transport/cuda/reaper.h"

#include <stdlib.h>

#define MAPPER_TICK (100 * MILLISECOND)

enum {
    FIRST_MAPPING = GPU_ARENA_MAPPING + 1
};

struct post {
    atomic_uint edition; /* odd while it stands, even once withdrawn */
    cu_address start;
    cu_ipc_handle handle;
};

struct board {
    alignas(CARD_SPACING) struct bell mapper_bell;
    atomic_int used; /* no post lies beyond */
    struct post posts[GPU_MAPPINGS];
    /* From each peer: twice the edition that it has dealt with, plus 1 if it has a mapping. */
    atomic_uint answers[GPU_MAX_RANKS][GPU_MAPPINGS];
};

/* A mapping of another process's memory. */
struct import {
    struct remains remains;
    cu_address address;
};

struct mappings {
    const struct gpu_peers *peers;
    const struct roster *roster;
    struct board *boards;
    _Atomic cu_address *table;
    struct import **imports; /* like the table; only the mapper touches it */

    pthread_mutex_t lock;               /* between callers and the mapper, over this rank's posts */
    uint64_t allocations[GPU_MAPPINGS]; /* of the posts that stand, else 0 */

    pthread_t mapper;
    atomic_bool stopping;
};

size_t mappings_bytes(int rank_count) {
    return round_up((size_t)rank_count * sizeof(struct board), SEGMENT_ALIGNMENT);
}

static struct board *own_board(const struct mappings *mappings) {
    return &mappings->boards[mappings->roster->rank];
}

static void wake_other_mappers(const struct mappings *mappings) {
    for (int rank = 0; rank < mappings->roster->rank_count; rank++) {
        if (rank != mappings->roster->rank) {
            bell_wake(&mappings->boards[rank].mapper_bell);
        }
    }
}

/* ---- The owner's side ---- */

enum reply {
    REPLY_MAPPED,
    REPLY_UNMAPPED,
    REPLY_AWAITED
};

static enum reply find_reply(const struct mappings *mappings, int mapping, int peer) {
    const struct roster *roster = mappings->roster;
    const struct board *board = own_board(mappings);
    const unsigned edition = atomic_load(&board->posts[mapping].edition);
    enum reply reply = REPLY_MAPPED;
    for (int rank = 0; rank < roster->rank_count; rank++) {
        if (rank == roster->rank || (peer != ALL_PEERS && rank != peer)) {
            continue;
        }
        const unsigned answer = atomic_load(&board->answers[rank][mapping]);
        if (answer / 2 != edition && !roster_is_gone(roster, rank)) {
            return REPLY_AWAITED;
        }
        if (answer != 2 * edition + 1) {
            reply = REPLY_UNMAPPED;
        }
    }
    return reply;
}

static int post(struct mappings *mappings, const struct pointer_facts *facts) {
    int mapping = FIRST_MAPPING;
    while (mapping < GPU_MAPPINGS && (mappings->allocations[mapping] ||
                                      find_reply(mappings, mapping, ALL_PEERS) == REPLY_AWAITED)) {
        mapping++;
    }
    struct board *board = own_board(mappings);
    if (mapping == GPU_MAPPINGS ||
        cuda.ipc_export(&board->posts[mapping].handle, facts->allocation_start) != CU_SUCCESS) {
        return NO_MAPPING;
    }
    board->posts[mapping].start = facts->allocation_start;
    mappings->allocations[mapping] = facts->allocation;
    atomic_store(&mappings->table[mappings->roster->rank * GPU_MAPPINGS + mapping],
                 facts->allocation_start);
    atomic_fetch_add(&board->posts[mapping].edition, 1);
    if (atomic_load(&board->used) <= mapping) {
        atomic_store(&board->used, mapping + 1);
    }
    wake_other_mappers(mappings);
    return mapping;
}

int mappings_share(struct mappings *mappings, const struct pointer_facts *facts, int peer,
                   int64_t patience) {
    if (!facts->is_exportable) {
        return NO_MAPPING;
    }
    pthread_mutex_lock(&mappings->lock);
    int mapping = atomic_load(&own_board(mappings)->used) - 1;
    while (mapping >= 0 && mappings->allocations[mapping] != facts->allocation) {
        mapping--;
    }
    if (mapping < 0) {
        mapping = post(mappings, facts);
    }
    pthread_mutex_unlock(&mappings->lock);
    if (mapping == NO_MAPPING) {
        return NO_MAPPING;
    }
    struct backoff backoff = backoff_start(NULL, MILLISECOND, true);
    enum reply reply = find_reply(mappings, mapping, peer);
    while (reply == REPLY_AWAITED && backoff.waited < patience) {
        backoff_pause(&backoff);
        reply = find_reply(mappings, mapping, peer);
    }
    return reply == REPLY_MAPPED ? mapping : NO_MAPPING;
}

static void withdraw_what_was_freed(struct mappings *mappings) {
    struct board *board = own_board(mappings);
    bool withdrew = false;
    for (int mapping = FIRST_MAPPING; mapping < atomic_load(&board->used); mapping++) {
        pthread_mutex_lock(&mappings->lock);
        const uint64_t allocation = mappings->allocations[mapping];
        const cu_address start = board->posts[mapping].start;
        pthread_mutex_unlock(&mappings->lock);
        struct pointer_facts facts;
        if (!allocation || pointer_examine(start, &facts) != CU_SUCCESS ||
            (facts.is_known && facts.allocation == allocation)) {
            continue;
        }
        pthread_mutex_lock(&mappings->lock);
        mappings->allocations[mapping] = 0;
        atomic_fetch_add(&board->posts[mapping].edition, 1);
        pthread_mutex_unlock(&mappings->lock);
        withdrew = true;
    }
    if (withdrew) {
        wake_other_mappers(mappings);
    }
}

/* ---- The peers' side ---- */

static void close_import(struct remains *remains) {
    struct import *import = (struct import *)remains;
    cuda.ipc_close(import->address);
    free(import);
}

/* The entry is cleared first, so that only kernels already enqueued can still use the mapping. */
static void drop(struct mappings *mappings, size_t entry) {
    atomic_store(&mappings->table[entry], 0);
    if (mappings->imports[entry]) {
        reaper_defer(&mappings->imports[entry]->remains);
        mappings->imports[entry] = NULL;
    }
}

static bool map(struct mappings *mappings, int owner, const struct post *posted, size_t entry) {
    cu_address address = posted->start;
    if (!mappings->peers->contexts[owner]) {
        struct import *import = calloc(1, sizeof *import);
        const cu_result result =
            import ? cuda.ipc_open(&address, posted->handle, CU_IPC_ENABLE_PEER_ACCESS)
                   : CU_SUCCESS;
        if (!import || result != CU_SUCCESS) {
            log_info("rank %d cannot map a buffer of rank %d, which will stage it: %s",
                     mappings->roster->rank, owner, cuda_error_text(result));
            free(import);
            return false;
        }
        import->remains.context = mappings->peers->context;
        import->remains.release = close_import;
        import->address = address;
        mappings->imports[entry] = import;
    }
    atomic_store(&mappings->table[entry], address);
    return true;
}

static void follow_board(struct mappings *mappings, int owner, bool retries) {
    struct board *board = &mappings->boards[owner];
    const bool is_gone = roster_is_gone(mappings->roster, owner);
    for (int mapping = FIRST_MAPPING; mapping < atomic_load(&board->used); mapping++) {
        const size_t entry = (size_t)owner * GPU_MAPPINGS + (size_t)mapping;
        atomic_uint *answer = &board->answers[mappings->roster->rank][mapping];
        const unsigned edition = atomic_load(&board->posts[mapping].edition);
        const unsigned answered = atomic_load(answer);
        const bool stands = edition % 2 == 1 && !is_gone;
        const bool is_current = answered / 2 == edition;
        const bool was_mapped = answered % 2 == 1;
        if (is_current && (was_mapped ? stands : !(stands && retries))) {
            continue;
        }
        drop(mappings, entry);
        const bool is_mapped = stands && map(mappings, owner, &board->posts[mapping], entry);
        atomic_store(answer, 2 * edition + is_mapped);
    }
}

static void *mapper_main(void *argument) {
    struct mappings *mappings = argument;
    const struct roster *roster = mappings->roster;
    struct bell *bell = &own_board(mappings)->mapper_bell;
    const struct context_visit visit = context_enter(mappings->peers->context);
    unsigned generation = reaper_generation();
    int64_t next_check = 0;
    for (;;) {
        bell_arm(bell);
        if (atomic_load(&mappings->stopping)) {
            break;
        }
        /* The mapping of a freed allocation can be in the way of its successor's. */
        const unsigned previous = generation;
        generation = reaper_generation();
        for (int owner = 0; owner < roster->rank_count; owner++) {
            if (owner != roster->rank) {
                follow_board(mappings, owner, generation != previous);
            }
        }
        if (clock_now() >= next_check) {
            withdraw_what_was_freed(mappings);
            next_check = clock_now() + MAPPER_TICK / 2;
        }
        bell_sleep(bell, MAPPER_TICK);
    }
    context_leave(visit);
    return NULL;
}

rondo_status mappings_open(struct mappings **mappings, const struct gpu_peers *peers, void *boards,
                           cu_address *table) {
    const size_t entry_count = (size_t)peers->roster->rank_count * GPU_MAPPINGS;
    struct mappings *made = calloc(1, sizeof *made);
    struct import **imports = calloc(entry_count, sizeof(struct import *));
    rondo_status status = made && imports ? RONDO_OK : fail_no_memory("a communicator");
    if (status == RONDO_OK) {
        made->peers = peers;
        made->roster = peers->roster;
        made->boards = boards;
        made->table = (_Atomic cu_address *)table;
        made->imports = imports;
        pthread_mutex_init(&made->lock, NULL);
        status = thread_start(&made->mapper, "rondo-mapper", mapper_main, made);
    }
    if (status != RONDO_OK) {
        free((void *)imports);
        free(made);
        return status;
    }
    *mappings = made;
    return RONDO_OK;
}

void mappings_close(struct mappings *mappings) {
    atomic_store(&mappings->stopping, true);
    bell_wake(&own_board(mappings)->mapper_bell);
    pthread_join(mappings->mapper, NULL);
    for (int owner = 0; owner < mappings->roster->rank_count; owner++) {
        const int used = atomic_load(&mappings->boards[owner].used);
        for (int mapping = FIRST_MAPPING; mapping < used; mapping++) {
            drop(mappings, (size_t)owner * GPU_MAPPINGS + (size_t)mapping);
        }
    }
    pthread_mutex_destroy(&mappings->lock);
    free((void *)mappings->imports);
    free(mappings);
}
