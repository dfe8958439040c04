#ifndef RONDO_BOOTSTRAP_UNIQUE_ID_H
#define RONDO_BOOTSTRAP_UNIQUE_ID_H

#include "socket/contact.h"
#include "util/process.h"

#include <stdint.h>

/* How a process shows that it is a rank. */
enum proof {
    PROOF_SECRET,
    /* The user gave no secret. On a host ranks must have one uid, and the rest is for other hosts.
     */
    PROOF_UID,    /* there are none */
    PROOF_KEY,    /* the secret follows from the user's key, but the name does not */
    PROOF_NO_KEY, /* the key could not be had, so the secret is one that nobody shares */
};

/* The contents of a rondo_unique_id. */
struct unique_id {
    uint32_t magic;
    uint8_t proof;
    uint8_t spans_hosts;  /* the launcher says so */
    struct contact root;  /* its port is 0 if all ranks must be on one host */
    uint64_t name[2];     /* of the socket at which ranks meet; anyone on the host can list it */
    uint64_t secret[2];   /* proves that a process was given the id */
    struct process maker; /* if it ends, ranks that have not come never will; zeros if none */
};

/* One with no root. */
rondo_status unique_id_create(struct unique_id *id);

/* The same in every process that gives the same words, which are its secret. */
void unique_id_agree(const char *words, struct unique_id *id);

/* Has the ranks of an agreed id prove the user's key. */
rondo_status unique_id_lock_with_key(struct unique_id *id);

/* Whether the user has said where the root is. Rank 0 then opens it. */
static inline bool unique_id_has_fixed_root(const struct unique_id *id) {
    return id->root.port != 0 && id->maker.pid == 0;
}

rondo_status unique_id_read(const rondo_unique_id *given, struct unique_id *id);

/* Closes its root, if this process has that. */
void unique_id_discard(const rondo_unique_id *given);

#endif
