/* The transport between the ranks of one host. Its links lie in their segment. */
#ifndef RONDO_TRANSPORT_SHM_SHM_H
#define RONDO_TRANSPORT_SHM_SHM_H

#include "transport/transport.h"

/* These do the work of links_region_bytes, links_open and links_attach. */
size_t shm_region_bytes(int rank_count, bool may_span_hosts);
rondo_status shm_transport_open(struct links *links);
rondo_status shm_transport_attach(struct links *links, const struct placement *placement,
                                  char *region);

/*
 * Zero-copy. A rank sends an allocation's descriptor to the peer's datagram socket, before the
 * first message that refers to it. The peer maps the allocation when it meets that message.
 */
struct zero_copy {
    const struct peer_table *peers;
    int socket;
    struct zero_copy_address *addresses; /* of every rank */
    struct mapping_table **tables;       /* for every rank, made on first use */
};

/* Closing is safe whether or not opening succeeded. */
rondo_status zero_copy_open(struct zero_copy *zero_copy, const struct peer_table *peers);
void zero_copy_close(struct zero_copy *zero_copy);

/* As links_share and links_map. */
bool zero_copy_share(struct zero_copy *zero_copy, int peer,
                     const struct shared_allocation *allocation);
rondo_status zero_copy_map(struct zero_copy *zero_copy, int peer, const struct zero_copy_key *key,
                           const char **data);

#endif
