#include "bootstrap/unique_id.h"

#include "base/status.h"
#include "base/system.h"

#include <string.h>

#define ID_MAGIC UINT64_C(0x3164696f646e6f52) /* "Rondoid1" */

_Static_assert(sizeof(struct unique_id) <= sizeof(rondo_unique_id), "the id fits");

rondo_status unique_id_create(struct unique_id *id) {
    RETURN_IF_FAILED(random_bytes(id, sizeof *id));
    id->magic = ID_MAGIC;
    id->maker = (struct process){0};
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

rondo_status rondo_unique_id_create(rondo_unique_id *id) {
    if (!id) {
        return fail(RONDO_ERROR_ARGUMENT, "id is NULL");
    }
    struct unique_id contents;
    RETURN_IF_FAILED(unique_id_create(&contents));
    contents.maker = process_self();
    memset(id, 0, sizeof *id);
    memcpy(id->bytes, &contents, sizeof contents);
    return RONDO_OK;
}
