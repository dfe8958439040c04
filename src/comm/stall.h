/* A wait that goes on: it is posted, checked for deadlock, warned of, and timed out. */
#ifndef RONDO_COMM_STALL_H
#define RONDO_COMM_STALL_H

#include "peers/wait_record.h"
#include "rondo.h"

/* The caller has it on the host, and the watcher on a GPU. */
struct stall {
    int64_t settled_since;
    int64_t since; /* 0 when there is none */
    int64_t last_check;
    unsigned warnings;

    /* For the proof in deadlock.h. */
    uint64_t epoch;
    uint64_t epochs_seen; /* before the look that is under way */
    uint64_t links_hash;
};

/* Call it after each look that got nowhere. It fills in the wait record's times and links. */
rondo_status stall_check(rondo_comm *comm, struct wait_record *record, double timeout);

/* Call it on any progress. */
void stall_end(rondo_comm *comm);

/* These two concern the calling thread: see rondo_thread_set_interrupt. */
bool stall_may_be_interrupted(void);
bool stall_is_interrupted(void);

rondo_status stall_fail_as_interrupted(rondo_comm *comm, const char *call);

#endif
