#ifndef RONDO_BOOTSTRAP_UNIQUE_ID_H
#define RONDO_BOOTSTRAP_UNIQUE_ID_H

#include "base/process.h"
#include "rondo.h"

#include <stdint.h>

/* The contents of a rondo_unique_id. The rest of it is zeros. */
struct unique_id {
    uint64_t magic;
    uint64_t name[2];     /* of the socket at which ranks meet; anyone on the host can list it */
    uint64_t secret[2];   /* proves that a process was given the id */
    struct process maker; /* if it ends, ranks that have not come never will; zeros if derived */
};

rondo_status unique_id_create(struct unique_id *id);
rondo_status unique_id_read(const rondo_unique_id *given, struct unique_id *id);

#endif
