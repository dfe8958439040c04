#include "transport/tcp/spill.h"

#include "socket/loop.h"
#include "socket/tcp.h"
#include "util/util.h"

#include <errno.h>
#include <linux/membarrier.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

#define SMALLEST_READ (256 * KIB)

static size_t take(struct spill *spill, const struct msghdr *message) {
    const size_t first = spill->start;
    for (size_t i = 0; i < message->msg_iovlen; i++) {
        const size_t bytes = min_size(message->msg_iov[i].iov_len, spill->end - spill->start);
        if (bytes > 0) {
            memcpy(message->msg_iov[i].iov_base, spill->bytes + spill->start, bytes);
            spill->start += bytes;
        }
    }
    return spill->start - first;
}

ssize_t spill_read(struct spill *spill, int socket, struct msghdr *message) {
    loop_lock();
    const ssize_t received =
        spill->start < spill->end ? (ssize_t)take(spill, message) : recvmsg(socket, message, 0);
    const int error = errno;
    loop_unlock();
    errno = error;
    return received;
}

/* The process registered for the membarrier when the library was loaded: see handles.c. */
static bool has_socket_to_itself(struct spill *spill) {
    if (!atomic_exchange(&spill->is_on, true)) {
        spill->is_fenced = syscall(SYS_membarrier, MEMBARRIER_CMD_PRIVATE_EXPEDITED, 0, 0) == 0;
    }
    return spill->is_fenced && !atomic_load(&spill->is_being_read);
}

static bool make_room(struct spill *spill) {
    if (spill->capacity - spill->end >= SMALLEST_READ) {
        return true;
    }
    const size_t capacity = 2 * spill->end + SMALLEST_READ;
    char *grown = realloc(spill->bytes, capacity);
    if (grown) {
        spill->bytes = grown;
        spill->capacity = capacity;
    }
    return grown != NULL;
}

int spill_fill(struct spill *spill, int socket) {
    if (spill->has_all || !has_socket_to_itself(spill)) {
        return 0;
    }
    while (make_room(spill)) {
        const ssize_t received =
            recv(socket, spill->bytes + spill->end, spill->capacity - spill->end, 0);
        if (received < 0 && tcp_would_block()) {
            break;
        }
        if (received <= 0) {
            spill->has_all = true;
            return received < 0 ? errno : 0;
        }
        spill->end += (size_t)received;
    }
    return 0;
}

void spill_free(struct spill *spill) {
    free(spill->bytes);
}
