#include "transport/shm/loans.h"

#include "socket/local_socket.h"
#include "util/descriptors.h"
#include "util/system.h"

#include <stdlib.h>
#include <sys/mman.h>

/* Dealings with one peer. Both tables are indexed by an allocation's number. */
struct loan_ledger {
    uint64_t offered[HEAP_SHARED_ALLOCATIONS];
    struct shared_allocation borrowed[HEAP_SHARED_ALLOCATIONS];
};

struct offer {
    uint64_t secret;
    uint64_t lender;
    uint64_t number;
    uint64_t bytes;
};

rondo_status loans_open(struct loans *loans, const struct peer_table *peers) {
    const size_t rank_count = (size_t)peers->rank_count;
    *loans = (struct loans){.peers = peers,
                            .socket = -1,
                            .addresses = calloc(rank_count, sizeof *loans->addresses),
                            .ledgers = calloc(rank_count, sizeof(struct loan_ledger *))};
    if (!loans->addresses || !loans->ledgers) {
        return fail_no_memory("a communicator");
    }
    struct loan_address *own = &loans->addresses[peers->rank];
    RETURN_IF_FAILED(random_bytes(own, sizeof *own));
    const struct local_address address = local_address_for(own->name);
    loans->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (loans->socket < 0 || bind(loans->socket, &address.any, address.length) != 0) {
        return fail_errno("cannot make a local socket");
    }
    return RONDO_OK;
}

static void unmap(struct shared_allocation *allocation) {
    if (allocation->number) {
        munmap(allocation->base, allocation->bytes);
        allocation->number = 0;
    }
}

void loans_close(struct loans *loans) {
    if (!loans->peers) {
        return;
    }
    for (int peer = 0; loans->ledgers && peer < loans->peers->rank_count; peer++) {
        struct loan_ledger *ledger = loans->ledgers[peer];
        for (size_t i = 0; ledger && i < HEAP_SHARED_ALLOCATIONS; i++) {
            unmap(&ledger->borrowed[i]);
        }
        free(ledger);
    }
    descriptor_close(&loans->socket);
    free(loans->addresses);
    free((void *)loans->ledgers);
    *loans = (struct loans){0};
}

static struct loan_ledger *ledger_for(struct loans *loans, int peer) {
    if (!loans->ledgers[peer]) {
        loans->ledgers[peer] = calloc(1, sizeof(struct loan_ledger));
    }
    return loans->ledgers[peer];
}

/*
 * A stranger can take the name of a rank that is gone. The connection holds on to whichever socket
 * had the name, and a rank counts as gone before its socket closes. So if it is still here after
 * that, the socket was its own.
 */
static bool send_offer(const struct loans *loans, int peer, const struct offer *offer, int file) {
    const struct local_address address = local_address_for(loans->addresses[peer].name);
    int connection = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool is_sent = connection >= 0 && connect(connection, &address.any, address.length) == 0;
    if (is_sent) {
        peers_check_lives(loans->peers);
        is_sent =
            !peer_is_gone(loans->peers, peer) && local_send(connection, offer, sizeof *offer, file);
    }
    descriptor_close(&connection);
    return is_sent;
}

bool loans_offer(struct loans *loans, int peer, const struct shared_allocation *allocation) {
    struct loan_ledger *ledger = ledger_for(loans, peer);
    if (!ledger) {
        return false;
    }
    uint64_t *offered = &ledger->offered[allocation->number % HEAP_SHARED_ALLOCATIONS];
    if (*offered == allocation->number) {
        return true;
    }
    const struct offer offer = {.secret = loans->addresses[peer].secret,
                                .lender = (uint64_t)loans->peers->rank,
                                .number = allocation->number,
                                .bytes = allocation->bytes};
    if (!send_offer(loans, peer, &offer, allocation->file)) {
        return false;
    }
    *offered = allocation->number;
    return true;
}

/* An allocation that the new one displaces has been freed, so nothing refers to it any more. */
static rondo_status accept_offer(struct loans *loans, const struct offer *offer, int file) {
    struct loan_ledger *ledger = ledger_for(loans, (int)offer->lender);
    if (!ledger) {
        return fail_no_memory("a peer's allocations");
    }
    struct shared_allocation *borrowed = &ledger->borrowed[offer->number % HEAP_SHARED_ALLOCATIONS];
    unmap(borrowed);
    void *base;
    RETURN_IF_FAILED(memory_file_map(file, 0, offer->bytes, &base));
    *borrowed =
        (struct shared_allocation){.number = offer->number, .base = base, .bytes = offer->bytes};
    return RONDO_OK;
}

rondo_status loans_locate(struct loans *loans, int peer, const struct loan *loan,
                          const char **data) {
    const size_t place = loan->allocation % HEAP_SHARED_ALLOCATIONS;
    while (!loans->ledgers[peer] ||
           loans->ledgers[peer]->borrowed[place].number != loan->allocation) {
        struct offer offer;
        int file;
        const ssize_t received = local_receive(loans->socket, &offer, sizeof offer, &file);
        if (received < 0) {
            /* The kernel drops a descriptor for which the receiver has no room. */
            struct text lack = {0};
            descriptors_describe_lack(&lack);
            return fail(RONDO_ERROR_SYSTEM, "rank %d %s, so it cannot read the memory of rank %d",
                        loans->peers->rank, lack.string, peer);
        }
        rondo_status status = RONDO_OK;
        if (received == sizeof offer && file >= 0 &&
            offer.secret == loans->addresses[loans->peers->rank].secret &&
            offer.lender < (uint64_t)loans->peers->rank_count) {
            status = accept_offer(loans, &offer, file);
        }
        descriptor_close(&file);
        RETURN_IF_FAILED(status);
    }
    *data = loans->ledgers[peer]->borrowed[place].base + loan->offset;
    return RONDO_OK;
}
