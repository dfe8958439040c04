#include "bootstrap/unique_id.h"

#include "bootstrap/root.h"
#include "bootstrap/user_key.h"
#include "socket/interfaces.h"
#include "socket/loop.h"
#include "socket/siphash.h"
#include "util/descriptors.h"
#include "util/log.h"
#include "util/system.h"

#include <string.h>

#define ID_MAGIC UINT32_C(0x32646e52) /* "Rnd2" */

_Static_assert(sizeof(struct unique_id) == sizeof(rondo_unique_id), "the id fits");

rondo_status unique_id_create(struct unique_id *id) {
    *id = (struct unique_id){.magic = ID_MAGIC};
    RETURN_IF_FAILED(random_bytes(id->name, sizeof id->name));
    return random_bytes(id->secret, sizeof id->secret);
}

void unique_id_agree(const char *words, struct unique_id *id) {
    static const uint64_t public_key[2] = {ID_MAGIC, 0};
    *id = (struct unique_id){.magic = ID_MAGIC};
    siphash(public_key, words, strlen(words), id->secret);
    siphash(id->secret, "name", strlen("name"), id->name);
}

rondo_status unique_id_lock_with_key(struct unique_id *id) {
    uint64_t key[2];
    struct text trouble = {0};
    if (!user_key_load(key, &trouble)) {
        id->proof = PROOF_NO_KEY;
        log_at(id->spans_hosts ? LOG_WARN : LOG_INFO, "there is no key for other hosts: %s",
               trouble.string);
        return random_bytes(id->secret, sizeof id->secret);
    }
    id->proof = PROOF_KEY;
    siphash(key, id->name, sizeof id->name, id->secret);
    return RONDO_OK;
}

rondo_status unique_id_read(const rondo_unique_id *given, struct unique_id *id) {
    if (!given) {
        return fail(RONDO_ERROR_ARGUMENT, "id is NULL");
    }
    memcpy(id, given->bytes, sizeof *id);
    if (id->magic != ID_MAGIC) {
        return fail(RONDO_ERROR_ARGUMENT, "id is not a unique id made by Rondo");
    }
    return RONDO_OK;
}

void unique_id_discard(const rondo_unique_id *given) {
    struct unique_id id;
    memcpy(&id, given->bytes, sizeof id);
    if (id.magic == ID_MAGIC && id.maker.pid != 0 && id.root.port != 0) {
        root_close(&id, false);
    }
}

/*
 * A job on one host needs no network, so only ports that the user has asked for must open.
 * A lack of descriptors says nothing about the network, and stays an error.
 */
static rondo_status create_with_root(const struct settings *settings, struct unique_id *id) {
    RETURN_IF_FAILED(unique_id_create(id));
    id->maker = process_self();
    if (!settings->network) {
        return RONDO_OK;
    }
    interfaces_check(settings);
    const rondo_status status = root_open(id, settings);
    if (status != RONDO_ERROR_SYSTEM || settings->ports.last != 0 || settings->comm_id[0] ||
        !descriptors_are_free(LOOP_DESCRIPTORS + 1)) {
        return status;
    }
    log_once(LOG_WARN, "so all ranks must be on this host; RONDO_NETWORK=0 says that they are");
    id->root = (struct contact){0};
    return RONDO_OK;
}

rondo_status rondo_unique_id_create(rondo_unique_id *id) {
    if (!id) {
        return fail(RONDO_ERROR_ARGUMENT, "id is NULL");
    }
    struct unique_id contents;
    struct settings settings;
    RETURN_IF_FAILED(settings_load(&settings));
    if (settings.comm_id[0] && settings.network) {
        struct contact checked;
        RETURN_IF_FAILED(contact_resolve(settings.comm_id, "NCCL_COMM_ID", &settings, &checked));
    }
    RETURN_IF_FAILED(create_with_root(&settings, &contents));
    memcpy(id->bytes, &contents, sizeof contents);
    return RONDO_OK;
}
