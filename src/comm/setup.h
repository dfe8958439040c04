/* The making of one communicator, which may run on a thread of its own. */
#ifndef RONDO_COMM_SETUP_H
#define RONDO_COMM_SETUP_H

#include "comm/comm.h"

struct setup {
    rondo_comm *comm; /* referenced; a stand-in for a rank with no color */
    rondo_comm **handle;
    struct unique_id id;

    /* For a communicator that is derived from another */
    rondo_comm *parent; /* referenced */
    rondo_status (*derive)(
        struct setup *setup);    /* if that takes an exchange with the parent's ranks */
    unsigned turn;               /* among the parent's exchanges */
    bool keeps_parent_busy;      /* counts as a background exchange until the set-up ends */
    unsigned parent_revocations; /* at the call: a later one ends it */
    struct shrinkage *shrinkage;
    int color;
    int key;
    int *parent_ranks; /* of the first `parent_rank_count` new ranks */
    int parent_rank_count;

    pthread_t thread;
    bool has_thread;
    struct setup *companions; /* all that one blocking call runs, this one included */
    rondo_status status;
    struct setup *next;
};

/*
 * Runs a list of set-ups side by side, and frees it. It waits for the blocking ones, and clears the
 * handle of each that fails.
 */
rondo_status setups_run(struct setup *list);

void setup_note_failure(const struct setup *setup);

/* Frees a list of set-ups that never ran, and clears their handles. */
void setups_discard(struct setup *list);

#endif
