/* The unique id: what it holds, and how ranks that were passed none come by the same one. */
#pragma once

#include "socket/address_list.h"
#include "util/process.h"
#include "util/text.h"

/* How a process shows that it is a rank. */
enum proof {
    PROOF_SECRET,
    /* With the others the user gave no secret, and the ranks of a host must have the same uid. */
    PROOF_UID,    /* there are no other hosts */
    PROOF_KEY,    /* the secret follows from the user's key, but the name does not */
    PROOF_NO_KEY, /* the key could not be had, so the secret is one that nobody shares */
};

/* The contents of a rondo_unique_id. */
struct unique_id {
    uint32_t magic;
    uint8_t proof;
    uint8_t spans_hosts;      /* the launcher says so */
    struct address_list root; /* its port is 0 if all ranks must be on one host */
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

/*
 * Reads what torchrun, mpirun, Slurm or `rondo run` has put in the environment. Without a launcher,
 * the process is rank 0 of 1.
 */
rondo_status launcher_read(const struct settings *settings, int *rank, int *rank_count,
                           struct unique_id *id);

/*
 * The user's key: 128 random bits in a file of the user's home. Hosts that share the home share it,
 * and ranks that were given no secret prove it to each other.
 */
#define USER_KEY_FILE ".rondo_key"

/* Makes it if there is none. It logs nothing, since a job on one host can do without. */
bool user_key_load(uint64_t key[2], struct text *error_text);
