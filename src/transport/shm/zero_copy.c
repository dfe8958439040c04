/* Passes the descriptors of shared allocations to peers, and maps those that come from them. */
#include "socket/local_socket.h"
#include "transport/shm/shm.h"
#include "util/descriptors.h"
#include "util/system.h"

#include <stdlib.h>
#include <sys/mman.h>

/* What has passed between this rank and one peer, by an allocation's number. */
struct mapping_table {
    uint64_t sent[HEAP_SHARED_ALLOCATIONS];
    struct shared_allocation mapped[HEAP_SHARED_ALLOCATIONS];
};

/* It travels with the descriptor. */
struct announcement {
    uint64_t secret;
    uint64_t owner;
    uint64_t number;
    uint64_t bytes;
};

rondo_status zero_copy_open(struct zero_copy *zero_copy, const struct peer_table *peers) {
    const size_t rank_count = (size_t)peers->rank_count;
    *zero_copy = (struct zero_copy){.peers = peers,
                                    .socket = -1,
                                    .addresses = calloc(rank_count, sizeof *zero_copy->addresses),
                                    .tables = calloc(rank_count, sizeof(struct mapping_table *))};
    if (!zero_copy->addresses || !zero_copy->tables) {
        return fail_no_memory("a communicator");
    }
    struct zero_copy_address *own = &zero_copy->addresses[peers->rank];
    RETURN_IF_FAILED(random_bytes(own, sizeof *own));
    const struct local_address address = local_address_for(own->name);
    zero_copy->socket = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    if (zero_copy->socket < 0 || bind(zero_copy->socket, &address.any, address.length) != 0) {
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

void zero_copy_close(struct zero_copy *zero_copy) {
    for (int peer = 0; zero_copy->tables && peer < zero_copy->peers->rank_count; peer++) {
        struct mapping_table *table = zero_copy->tables[peer];
        for (size_t i = 0; table && i < HEAP_SHARED_ALLOCATIONS; i++) {
            unmap(&table->mapped[i]);
        }
        free(table);
    }
    descriptor_close(&zero_copy->socket);
    free(zero_copy->addresses);
    free((void *)zero_copy->tables);
}

static struct mapping_table *table_for(struct zero_copy *zero_copy, int peer) {
    if (!zero_copy->tables[peer]) {
        zero_copy->tables[peer] = calloc(1, sizeof(struct mapping_table));
    }
    return zero_copy->tables[peer];
}

/*
 * A stranger can take the name of a rank that is gone. The connection holds on to whichever socket
 * had the name, and a rank counts as gone before its socket closes. So if it is still here after
 * that, the socket was its own.
 */
static bool send_descriptor(const struct zero_copy *zero_copy, int peer,
                            const struct announcement *announcement, int file) {
    const struct local_address address = local_address_for(zero_copy->addresses[peer].name);
    int connection = socket(AF_UNIX, SOCK_DGRAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    bool is_sent = connection >= 0 && connect(connection, &address.any, address.length) == 0;
    if (is_sent) {
        peer_check_life(zero_copy->peers, peer);
        is_sent = !peer_is_gone(zero_copy->peers, peer) &&
                  local_send(connection, announcement, sizeof *announcement, file);
    }
    descriptor_close(&connection);
    return is_sent;
}

bool zero_copy_share(struct zero_copy *zero_copy, int peer,
                     const struct shared_allocation *allocation) {
    struct mapping_table *table = table_for(zero_copy, peer);
    if (!table) {
        return false;
    }
    uint64_t *sent = &table->sent[allocation->number % HEAP_SHARED_ALLOCATIONS];
    if (*sent == allocation->number) {
        return true;
    }
    const struct announcement announcement = {.secret = zero_copy->addresses[peer].secret,
                                              .owner = (uint64_t)zero_copy->peers->rank,
                                              .number = allocation->number,
                                              .bytes = allocation->bytes};
    if (!send_descriptor(zero_copy, peer, &announcement, allocation->file)) {
        return false;
    }
    *sent = allocation->number;
    return true;
}

/* An allocation that the new one displaces has been freed, so nothing refers to it any more. */
static rondo_status map_allocation(struct zero_copy *zero_copy,
                                   const struct announcement *announcement, int file) {
    struct mapping_table *table = table_for(zero_copy, (int)announcement->owner);
    if (!table) {
        return fail_no_memory("a peer's allocations");
    }
    struct shared_allocation *mapped =
        &table->mapped[announcement->number % HEAP_SHARED_ALLOCATIONS];
    unmap(mapped);
    void *base;
    RETURN_IF_FAILED(memory_file_map(file, 0, announcement->bytes, &base));
    *mapped = (struct shared_allocation){
        .number = announcement->number, .base = base, .bytes = announcement->bytes};
    return RONDO_OK;
}

rondo_status zero_copy_map(struct zero_copy *zero_copy, int peer, const struct zero_copy_key *key,
                           const char **data) {
    const size_t place = key->allocation % HEAP_SHARED_ALLOCATIONS;
    while (!zero_copy->tables[peer] ||
           zero_copy->tables[peer]->mapped[place].number != key->allocation) {
        struct announcement announcement;
        int file;
        const ssize_t received =
            local_receive(zero_copy->socket, &announcement, sizeof announcement, &file);
        if (received < 0) {
            /* The kernel drops a descriptor for which the receiver has no room. */
            struct text lack = {0};
            descriptors_describe_lack(&lack);
            return fail(RONDO_ERROR_SYSTEM, "rank %d %s, so it cannot read the memory of rank %d",
                        zero_copy->peers->rank, lack.string, peer);
        }
        rondo_status status = RONDO_OK;
        if (received == sizeof announcement && file >= 0 &&
            announcement.secret == zero_copy->addresses[zero_copy->peers->rank].secret &&
            announcement.owner < (uint64_t)zero_copy->peers->rank_count) {
            status = map_allocation(zero_copy, &announcement, file);
        }
        descriptor_close(&file);
        RETURN_IF_FAILED(status);
    }
    *data = zero_copy->tables[peer]->mapped[place].base + key->offset;
    return RONDO_OK;
}
