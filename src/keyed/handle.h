/* What a rondo_keyed is: a way into a coordinator, which several may share. */
#pragma once

#include "peers/peer_table.h"
#include "util/handles.h"

struct rondo_keyed {
    rondo_keyed *user_handle; /* what the public calls take: see util/handles.h */
    unsigned fork_generation;
    const char *group;     /* a replica's; NULL for a communicator's own handle */
    atomic_size_t pending; /* an operation counts until its callback has returned */

    /* Resets take turns, since the ranks must count them alike. It is taken before any other. */
    pthread_mutex_t reset_lock;

    /* Held throughout a submission, and taken before the coordinator's. It guards what follows. */
    pthread_mutex_t lock;
    struct coordinator *coordinator;
    uint32_t scope;
    bool has_submitted;
    struct once_keys *once_keys; /* NULL until the first used-once key */
    struct failure failure;      /* of a replica's group; with one, `coordinator` may be NULL */
};

rondo_status handle_init(rondo_keyed *keyed);

/* Begins a public call. handle_leave ends it. */
rondo_status handle_enter_keyed(const rondo_keyed *user_handle, rondo_keyed **keyed);

void handle_await_pending(const rondo_keyed *keyed);

/* Adds `key "name"`, and a replica's group. `keyed` may be NULL. */
void handle_name_key(const rondo_keyed *keyed, const char *name, struct text *text);

/* Set on the threads that run callbacks, which must never wait for keyed operations. */
extern _Thread_local bool is_keyed_thread;

rondo_status refuse_on_keyed_thread(const char *call);
