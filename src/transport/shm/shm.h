/* The transport between the ranks of one host. Its links lie in their segment. */
#ifndef RONDO_TRANSPORT_SHM_SHM_H
#define RONDO_TRANSPORT_SHM_SHM_H

#include "transport/transport.h"

/* These do the work of links_region_bytes, links_open and links_attach. */
size_t shm_region_bytes(int rank_count, bool may_span_hosts);
rondo_status shm_transport_open(struct links *links);
rondo_status shm_transport_attach(struct links *links, const struct placement *placement,
                                  char *region);

#endif
