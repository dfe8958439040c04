/*
 * A rank's first call on such memory starts a thread, and until then its peers send it nothing. The
 * thread sends the descriptors of the rank's allocations, maps those of its peers, and unmaps them
 * when they are freed. It sleeps at a doorbell in the segment, which is rung after every change.
 *
 * Ordering. All atomics here are sequentially consistent, and each plain field in the segment is
 * written before the atomic that announces it. The thread arms its doorbell before it looks, so it
 * either sees a change or is woken after it.
 */
#include "transport/gpu/mappings.h"

#include "mem/deferred_free.h"
#include "mem/descriptor_socket.h"
#include "mem/gpu_heap.h"
#include "util/log.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/socket.h>

enum {
    /* A rank's allocations that its peers map at one time. Further ones are staged. */
    MOST_EXPORTS = 512
};

/* ---- In the segment ---- */

struct rank_entry {
    struct doorbell doorbell;        /* of its thread */
    struct doorbell answer_doorbell; /* of a call that waits for the peers' threads */
    atomic_bool is_listening;
    struct zero_copy_address address;
    atomic_bool is_live[MOST_EXPORTS];
};

/* The owner changes the first and the last state, and the peer the other two. */
enum mapping_state {
    MAPPING_NONE,
    MAPPING_SENT,
    MAPPING_READY,
    MAPPING_REFUSED
};

/* One peer's mapping of one allocation. */
struct mapping {
    _Atomic enum mapping_state state;
    cu_address address;
};

/* ---- In this process ---- */

struct import {
    int owner;
    int index;
    cu_address address;
    size_t bytes;
    TAILQ_ENTRY(import) in_all;
};

struct imports {
    struct remains remains;
    TAILQ_HEAD(, import) list;
};

struct gpu_mappings {
    struct gpu_heap_watcher watcher;
    struct peer_table peers; /* a copy, since the thread may outlive the communicator */
    struct segment *segment;
    struct rank_entry *entries;
    struct mapping *table;
    cu_context context;
    int ordinal;
    atomic_bool has_started;
    atomic_bool is_closed;
    atomic_int users; /* the communicator and the thread */

    /* Held while a descriptor is sent, so that its memory is not freed. It comes before `lock`. */
    pthread_mutex_t send_lock;
    /* No driver call is made under this one, since the user's calls take it. */
    pthread_mutex_t lock;
    int export_count; /* no export from here on has ever been used */
    const struct virtual_memory *exports[MOST_EXPORTS];

    /* The thread's own. */
    int socket;
    struct imports *imports;
};

static size_t entries_bytes(int rank_count) {
    return round_up((size_t)rank_count * sizeof(struct rank_entry), CACHE_LINE);
}

size_t gpu_mappings_region_bytes(int rank_count) {
    const size_t mapping_count = (size_t)rank_count * MOST_EXPORTS * (size_t)rank_count;
    return round_up(entries_bytes(rank_count) + mapping_count * sizeof(struct mapping),
                    SEGMENT_ALIGNMENT);
}

static struct rank_entry *own_entry(const struct gpu_mappings *mappings) {
    return &mappings->entries[mappings->peers.rank];
}

static struct mapping *mapping_of(const struct gpu_mappings *mappings, int owner, int index,
                                  int peer) {
    return &mappings->table[(owner * MOST_EXPORTS + index) * mappings->peers.rank_count + peer];
}

static void wake_threads(const struct gpu_mappings *mappings) {
    for (int rank = 0; rank < mappings->peers.rank_count; rank++) {
        doorbell_wake(&mappings->entries[rank].doorbell);
    }
}

/* An operation may then have ended on one rank, while another's kernel still uses its buffers. */
static bool is_any_rank_gone(const struct gpu_mappings *mappings) {
    return atomic_load(&mappings->peers.summary->has_absences);
}

/* ---- This rank's memory ---- */

/* MOST_EXPORTS if it has none. It needs `lock`. */
static int index_of(const struct gpu_mappings *mappings, const struct virtual_memory *memory) {
    for (int index = 0; index < mappings->export_count; index++) {
        if (mappings->exports[index] == memory) {
            return index;
        }
    }
    return MOST_EXPORTS;
}

static bool is_held_by_a_peer(const struct gpu_mappings *mappings, int index) {
    for (int peer = 0; peer < mappings->peers.rank_count; peer++) {
        const enum mapping_state state =
            atomic_load(&mapping_of(mappings, mappings->peers.rank, index, peer)->state);
        if (state == MAPPING_SENT || state == MAPPING_READY) {
            return true;
        }
    }
    return false;
}

static bool awaits_a_peer(const struct gpu_mappings *mappings, int index) {
    const int rank = mappings->peers.rank;
    for (int peer = 0; peer < mappings->peers.rank_count; peer++) {
        const enum mapping_state state =
            atomic_load(&mapping_of(mappings, rank, index, peer)->state);
        if (peer != rank && atomic_load(&mappings->entries[peer].is_listening) &&
            (state == MAPPING_NONE || state == MAPPING_SENT)) {
            return true;
        }
    }
    return false;
}

static void wait_while(bool (*condition)(const struct gpu_mappings *, int),
                       const struct gpu_mappings *mappings, int index, int64_t deadline) {
    struct doorbell *doorbell = &own_entry(mappings)->answer_doorbell;
    for (;;) {
        doorbell_arm(doorbell);
        const int64_t time_left = deadline - clock_now();
        if (time_left <= 0 || is_any_rank_gone(mappings) || !condition(mappings, index)) {
            return;
        }
        doorbell_sleep(doorbell, time_left);
    }
}

/* Returns its index, or MOST_EXPORTS if there is no room. It needs `lock`. */
static int add_export(struct gpu_mappings *mappings, const struct virtual_memory *memory) {
    int index = 0;
    while (index < mappings->export_count &&
           (mappings->exports[index] || is_held_by_a_peer(mappings, index))) {
        index++;
    }
    if (index == MOST_EXPORTS) {
        log_once(LOG_INFO, "peers map at most %d allocations of a rank, so others are staged",
                 MOST_EXPORTS);
        return index;
    }
    for (int peer = 0; peer < mappings->peers.rank_count; peer++) {
        atomic_store(&mapping_of(mappings, mappings->peers.rank, index, peer)->state, MAPPING_NONE);
    }
    mappings->exports[index] = memory;
    mappings->export_count += index == mappings->export_count;
    atomic_store(&own_entry(mappings)->is_live[index], true);
    doorbell_wake(&own_entry(mappings)->doorbell);
    return index;
}

static void refuse(const struct gpu_mappings *mappings, struct mapping *mapping) {
    atomic_store(&mapping->state, MAPPING_REFUSED);
    doorbell_wake(&own_entry(mappings)->answer_doorbell);
}

/* A peer whose queue is full wakes this thread once it has emptied it. */
static void send_export(struct gpu_mappings *mappings, int index,
                        const struct virtual_memory *memory, int peer) {
    const int rank = mappings->peers.rank;
    struct mapping *mapping = mapping_of(mappings, rank, index, peer);
    int file;
    const cu_result result = virtual_memory_export(memory, &file);
    if (result != CU_SUCCESS) {
        log_once(LOG_INFO, "rank %d cannot export its memory, so its data is staged: %s", rank,
                 cuda_error_text(result));
        refuse(mappings, mapping);
        return;
    }
    atomic_store(&mapping->state, MAPPING_SENT);
    if (descriptor_send(&mappings->peers, peer, &mappings->entries[peer].address, (uint64_t)index,
                        memory->bytes, file)) {
        doorbell_wake(&mappings->entries[peer].doorbell);
    } else if (errno == EAGAIN) {
        atomic_store(&mapping->state, MAPPING_NONE);
    } else {
        log_once(LOG_INFO, "rank %d cannot pass its memory to rank %d, so its data is staged: %m",
                 rank, peer);
        refuse(mappings, mapping);
    }
    descriptor_close(&file);
}

static void send_exports(struct gpu_mappings *mappings) {
    const int rank = mappings->peers.rank;
    bool is_last = false;
    for (int index = 0; !is_last; index++) {
        pthread_mutex_lock(&mappings->send_lock);
        pthread_mutex_lock(&mappings->lock);
        const struct virtual_memory *memory = mappings->exports[index];
        is_last = index + 1 >= mappings->export_count;
        pthread_mutex_unlock(&mappings->lock);
        for (int peer = 0; memory && peer < mappings->peers.rank_count; peer++) {
            if (peer != rank && atomic_load(&mappings->entries[peer].is_listening) &&
                atomic_load(&mapping_of(mappings, rank, index, peer)->state) == MAPPING_NONE) {
                send_export(mappings, index, memory, peer);
            }
        }
        pthread_mutex_unlock(&mappings->send_lock);
    }
}

/* The free waits for the peers' threads, so that the program can allocate the memory again. */
static void withdraw(struct gpu_heap_watcher *watcher, const struct virtual_memory *memory,
                     int64_t deadline) {
    struct gpu_mappings *mappings = (struct gpu_mappings *)watcher;
    pthread_mutex_lock(&mappings->send_lock);
    pthread_mutex_lock(&mappings->lock);
    const int index = index_of(mappings, memory);
    if (index < MOST_EXPORTS) {
        mappings->exports[index] = NULL;
        atomic_store(&own_entry(mappings)->is_live[index], false);
    }
    pthread_mutex_unlock(&mappings->lock);
    pthread_mutex_unlock(&mappings->send_lock);
    if (index < MOST_EXPORTS) {
        wake_threads(mappings);
        wait_while(is_held_by_a_peer, mappings, index, deadline);
    }
}

/* ---- The peers' memory ---- */

static void answer(const struct gpu_mappings *mappings, int owner, int index,
                   enum mapping_state state) {
    atomic_store(&mapping_of(mappings, owner, index, mappings->peers.rank)->state, state);
    doorbell_wake(&mappings->entries[owner].answer_doorbell);
}

/* Returns why it failed, or NULL. */
static const char *add_import(struct gpu_mappings *mappings, int owner, int index, size_t bytes,
                              int file) {
    if (file < 0) {
        return "it has run out of file descriptors";
    }
    struct import *import = malloc(sizeof *import);
    if (!import) {
        return "out of memory";
    }
    *import = (struct import){.owner = owner, .index = index, .bytes = bytes};
    const cu_result result =
        virtual_memory_import(file, bytes, mappings->ordinal, &import->address);
    if (result != CU_SUCCESS) {
        free(import);
        return cuda_error_text(result);
    }
    TAILQ_INSERT_HEAD(&mappings->imports->list, import, in_all);
    mapping_of(mappings, owner, index, mappings->peers.rank)->address = import->address;
    return NULL;
}

static void receive_imports(struct gpu_mappings *mappings) {
    const struct peer_table *peers = &mappings->peers;
    struct announcement announcement;
    int file;
    bool has_received = false;
    while (descriptor_receive(peers, mappings->socket, &own_entry(mappings)->address, &announcement,
                              &file)) {
        const int owner = (int)announcement.owner;
        const int index = (int)(announcement.number % MOST_EXPORTS);
        const char *cause = add_import(mappings, owner, index, announcement.bytes, file);
        descriptor_close(&file);
        if (cause) {
            log_once(LOG_INFO, "rank %d cannot map the memory of rank %d, so data is staged: %s",
                     peers->rank, owner, cause);
        }
        answer(mappings, owner, index, cause ? MAPPING_REFUSED : MAPPING_READY);
        has_received = true;
    }
    if (has_received) {
        wake_threads(mappings);
    }
}

static void remove_import(struct imports *imports, struct import *import) {
    virtual_memory_unmap(import->address, import->bytes);
    TAILQ_REMOVE(&imports->list, import, in_all);
    free(import);
}

/*
 * An owner frees only once its stream is past the operations on the memory. Either every rank has
 * then done its part, or the owner departed first, which is why that is read second.
 */
static void unmap_what_is_freed(struct gpu_mappings *mappings) {
    FOR_EACH_REMOVABLE(struct import, import, &mappings->imports->list, in_all) {
        const int owner = import->owner;
        const int index = import->index;
        if (!atomic_load(&mappings->entries[owner].is_live[index]) && !is_any_rank_gone(mappings)) {
            remove_import(mappings->imports, import);
            answer(mappings, owner, index, MAPPING_NONE);
        }
    }
}

static void release_imports(struct remains *remains) {
    struct imports *imports = (struct imports *)remains;
    FOR_EACH_REMOVABLE(struct import, import, &imports->list, in_all) {
        remove_import(imports, import);
    }
    free(imports);
}

/* ---- The thread ---- */

static void drop_user(struct gpu_mappings *mappings) {
    if (atomic_fetch_sub(&mappings->users, 1) == 1) {
        segment_release(mappings->segment);
        free(mappings);
    }
}

/*
 * Once a rank is gone no call offers its buffers, so only work that is enqueued needs the imports.
 * But a graph can be replayed at any time, and meet what the missing rank offered last. A capture
 * is flagged before it looks for absences, and this reads the two in the other order.
 */
static bool may_need_imports(const struct gpu_mappings *mappings) {
    return !atomic_load(&mappings->is_closed) &&
           (!is_any_rank_gone(mappings) || atomic_load(&mappings->peers.summary->has_captured));
}

/* A descriptor in the queue keeps its memory allocated. */
static void empty_socket(struct gpu_mappings *mappings) {
    struct announcement announcement;
    int file;
    shutdown(mappings->socket, SHUT_RD);
    while (descriptor_receive(&mappings->peers, mappings->socket, &own_entry(mappings)->address,
                              &announcement, &file)) {
        descriptor_close(&file);
    }
}

/* Peers trust the socket's name for as long as this rank is here, so it is kept until then. */
static void close_socket_at_end(struct gpu_mappings *mappings) {
    struct doorbell *doorbell = &own_entry(mappings)->doorbell;
    for (doorbell_arm(doorbell); !atomic_load(&mappings->is_closed); doorbell_arm(doorbell)) {
        doorbell_sleep(doorbell, GPU_MAPPINGS_LONGEST_SLEEP);
    }
    descriptor_close(&mappings->socket);
}

static void serve(struct gpu_mappings *mappings) {
    struct rank_entry *entry = own_entry(mappings);
    atomic_store(&entry->is_listening, true);
    wake_threads(mappings);
    for (;;) {
        doorbell_arm(&entry->doorbell);
        if (!may_need_imports(mappings)) {
            break;
        }
        if (!is_any_rank_gone(mappings)) {
            send_exports(mappings);
        }
        receive_imports(mappings);
        unmap_what_is_freed(mappings);
        doorbell_sleep(&entry->doorbell, GPU_MAPPINGS_LONGEST_SLEEP);
    }
    atomic_store(&entry->is_listening, false);
}

static void *mappings_main(void *argument) {
    struct gpu_mappings *mappings = argument;
    struct imports *imports = calloc(1, sizeof *imports);
    if (imports &&
        descriptor_socket_open(&mappings->socket, &own_entry(mappings)->address) == RONDO_OK) {
        imports->remains.context = mappings->context;
        imports->remains.release = release_imports;
        TAILQ_INIT(&imports->list);
        mappings->imports = imports;

        const struct saved_context saved = context_enter(mappings->context);
        serve(mappings);
        context_leave(saved);
        empty_socket(mappings);
        deferred_free_later(&imports->remains);
        close_socket_at_end(mappings);
    } else {
        free(imports);
    }
    gpu_heap_unwatch(&mappings->watcher);
    drop_user(mappings);
    return NULL;
}

/* Without a thread no peer maps anything, and the data is staged. */
static void start_thread(struct gpu_mappings *mappings) {
    gpu_heap_watch(&mappings->watcher);
    atomic_fetch_add(&mappings->users, 1);
    pthread_t thread;
    if (thread_start(&thread, "rondo-gpu-map", mappings_main, mappings) == RONDO_OK) {
        pthread_detach(thread);
    } else {
        atomic_fetch_sub(&mappings->users, 1);
        gpu_heap_unwatch(&mappings->watcher);
    }
}

/* ---- For the executor ---- */

rondo_status gpu_mappings_open(struct gpu_mappings **mappings, const struct gpu_peers *peers,
                               int ordinal, struct segment *segment, void *region) {
    const struct peer_table *table = peers->peer_table;
    struct gpu_mappings *made = malloc(sizeof *made);
    if (!made) {
        return fail_no_memory("a communicator");
    }
    *made = (struct gpu_mappings){
        .watcher.on_free = withdraw,
        .peers = {.header = table->header,
                  .summary = table->summary,
                  .entries = table->entries,
                  .rank = table->rank,
                  .rank_count = table->rank_count},
        .entries = region,
        .table = (struct mapping *)((char *)region + entries_bytes(table->rank_count)),
        .context = peers->context,
        .ordinal = ordinal,
        .users = 1,
        .send_lock = PTHREAD_MUTEX_INITIALIZER,
        .lock = PTHREAD_MUTEX_INITIALIZER};
    /* It is mapped already, so this only counts another user. */
    const rondo_status status = segment_map(segment->file, &made->segment);
    if (status != RONDO_OK) {
        free(made);
        return status;
    }
    *mappings = made;
    return RONDO_OK;
}

void gpu_mappings_close(struct gpu_mappings *mappings) {
    if (mappings) {
        atomic_store(&mappings->is_closed, true);
        if (atomic_load(&mappings->has_started)) {
            wake_threads(mappings);
        }
        drop_user(mappings);
    }
}

static bool read_addresses(const struct gpu_mappings *mappings, int index,
                           const struct virtual_memory *memory, cu_address buffer,
                           cu_address addresses[GPU_MAX_RANKS]) {
    const int rank = mappings->peers.rank;
    for (int peer = 0; peer < mappings->peers.rank_count; peer++) {
        const struct mapping *mapping = mapping_of(mappings, rank, index, peer);
        if (peer == rank) {
            addresses[peer] = buffer;
        } else if (atomic_load(&mapping->state) == MAPPING_READY) {
            addresses[peer] = mapping->address + (buffer - memory->address);
        } else {
            return false;
        }
    }
    return true;
}

/* MOST_EXPORTS if there is no room. */
static int find_or_add_export(struct gpu_mappings *mappings, const struct virtual_memory *memory,
                              bool *is_new) {
    if (!atomic_exchange(&mappings->has_started, true)) {
        start_thread(mappings);
    }
    pthread_mutex_lock(&mappings->lock);
    const int known_index = index_of(mappings, memory);
    const int index = known_index < MOST_EXPORTS ? known_index : add_export(mappings, memory);
    pthread_mutex_unlock(&mappings->lock);
    *is_new = index != known_index;
    return index;
}

bool gpu_mappings_find(struct gpu_mappings *mappings, cu_address buffer, size_t bytes,
                       cu_address addresses[GPU_MAX_RANKS]) {
    const struct virtual_memory *memory = gpu_heap_find(buffer, bytes, mappings->ordinal);
    if (!memory || is_any_rank_gone(mappings)) {
        return false;
    }
    bool is_new;
    const int index = find_or_add_export(mappings, memory, &is_new);
    if (index == MOST_EXPORTS) {
        return false;
    }
    /* A graph keeps the answer for all its replays, which is worth a short wait. */
    if (is_new && atomic_load(&mappings->peers.summary->has_captured)) {
        wait_while(awaits_a_peer, mappings, index, clock_now() + GPU_PEERS_MAP_WITHIN);
    }
    return read_addresses(mappings, index, memory, buffer, addresses);
}

/* Unlike awaits_a_peer, it counts on the peers whose threads have yet to listen. */
static bool lacks_an_answer(const struct gpu_mappings *mappings, int index) {
    const int rank = mappings->peers.rank;
    for (int peer = 0; peer < mappings->peers.rank_count; peer++) {
        if (peer != rank &&
            atomic_load(&mapping_of(mappings, rank, index, peer)->state) < MAPPING_READY) {
            return true;
        }
    }
    return false;
}

void gpu_mappings_share(struct gpu_mappings *mappings, cu_address buffer, size_t bytes,
                        bool waits) {
    const struct virtual_memory *memory = gpu_heap_find(buffer, bytes, mappings->ordinal);
    if (!memory || is_any_rank_gone(mappings)) {
        return;
    }
    bool is_new;
    const int index = find_or_add_export(mappings, memory, &is_new);
    if (waits && index < MOST_EXPORTS) {
        wait_while(lacks_an_answer, mappings, index, clock_now() + GPU_PEERS_MAP_WITHIN);
    }
}

void gpu_mappings_check_peers(struct gpu_mappings *mappings) {
    if (mappings && atomic_load(&mappings->has_started) && is_any_rank_gone(mappings)) {
        doorbell_wake(&own_entry(mappings)->doorbell);
        doorbell_wake(&own_entry(mappings)->answer_doorbell);
    }
}
