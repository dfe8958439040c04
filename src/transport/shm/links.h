/* Links between the ranks of one host, laid out in their segment. */
#ifndef RONDO_TRANSPORT_SHM_LINKS_H
#define RONDO_TRANSPORT_SHM_LINKS_H

#include "peers/peer_table.h"
#include "plan/placement.h"
#include "transport/trays.h"

struct shm_links {
    /* One for each rank. Transfers have links of their own, so they never block a collective. */
    struct link *collective;
    struct link *transfer;
    size_t slot_bytes;
    struct trays trays;
    struct tray_reader *tray_readers;
};

size_t shm_links_bytes(int rank_count, bool may_span_hosts);
rondo_status shm_links_open(struct shm_links *links, const struct peer_table *peers,
                            const struct placement *placement, char *region);
void shm_links_close(struct shm_links *links);

#endif
