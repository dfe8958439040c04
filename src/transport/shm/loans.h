/*
 * A rank lends a shared allocation by sending its file to the peer's datagram socket, before the
 * first message that refers to it. The peer picks the file up when it meets that message.
 */
#ifndef RONDO_TRANSPORT_SHM_LOANS_H
#define RONDO_TRANSPORT_SHM_LOANS_H

#include "mem/heap.h"
#include "peers/peer_table.h"
#include "transport/link.h"

/* What a rank tells the others at start-up. */
struct loan_address {
    uint64_t name[2];
    uint64_t secret; /* anyone on the host can send to the socket, but only ranks know this */
};

struct loan_ledger;

struct loans {
    const struct peer_table *peers;
    int socket;
    struct loan_address *addresses; /* of every rank; the caller fills in the others' */
    struct loan_ledger **ledgers;   /* for every rank, made on first use */
};

rondo_status loans_open(struct loans *loans, const struct peer_table *peers);
void loans_close(struct loans *loans);

/* False if the peer cannot be given the allocation now. The data must then be copied. */
bool loans_offer(struct loans *loans, int peer, const struct shared_allocation *allocation);

rondo_status loans_locate(struct loans *loans, int peer, const struct loan *loan,
                          const char **data);

#endif
