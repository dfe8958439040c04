#include "comm/comm.h"

bool attachment_is_busy(rondo_comm *comm) {
    struct attachment *attachment = atomic_load(&comm->attachment);
    return attachment && attachment->is_busy(attachment);
}

void attachment_tell(rondo_comm *comm, enum attachment_event event) {
    struct attachment *attachment = atomic_load(&comm->attachment);
    if (attachment) {
        attachment->hear(attachment, event);
    }
}
