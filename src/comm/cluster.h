/* What a communicator has, and does at start-up, because its ranks may be on several hosts. */
#ifndef RONDO_COMM_CLUSTER_H
#define RONDO_COMM_CLUSTER_H

#include "transport/routes.h"

struct cluster {
    struct overlay overlay;
    struct routes routes;
    struct placement *placement; /* NULL on one host */
    struct contact *contacts;    /* of every rank */
    uint8_t *channel_counts;
    const struct plugin *plugin; /* NULL for TCP */
    int64_t began_at;            /* 0 for a derived communicator */
    bool lacks_interface;
    bool has_called_root;
    bool has_all_contacts; /* so the ranks can do without the root */
};

struct setup;

/* Settles where the root is, and opens it if that is this rank's part. */
rondo_status cluster_find_root(const struct setup *setup);

/* The id under which this host's ranks meet each other. */
struct unique_id cluster_meeting_place(const rondo_comm *comm);

/* For the peer table's on_news, whose owner is the communicator. */
void cluster_publish(void *owner);

/* For the hub, while ranks are awaited. They may be on other hosts, so it soon calls the root. */
rondo_status cluster_look_abroad(rondo_comm *comm, int64_t waited);

/* Fails if the root is needed and lost, or if the ranks of other hosts cannot get in. */
rondo_status cluster_check(rondo_comm *comm);

/* Once all ranks have come. If some are on other hosts, it control connections them and sets the
 * placement. */
rondo_status cluster_connect(rondo_comm *comm, struct deadline *deadline, bool is_one_machine);

void cluster_end_setup(const struct setup *setup, rondo_status status);

/* After a failure: calls the root, and stays until every rank has come there or the time is up. */
void cluster_tell_others(rondo_comm *comm, int64_t until);

/* After the watcher has stopped. */
void cluster_close(struct cluster *cluster);

#endif
