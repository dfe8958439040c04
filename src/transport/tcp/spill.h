/*
 * A kernel keeps the unsent bytes of a process that has ended for only a few minutes. So when a
 * peer is gone and this rank does not read, the network thread takes them into memory.
 *
 * Ordering. The reader sets `is_being_read` and then loads `is_on`; the network thread sets `is_on`
 * and then loads `is_being_read`. Its membarrier(2) is the fence of both, so one sees the other's
 * store. From then on both read the socket only under the network thread's lock.
 */
#ifndef RONDO_TRANSPORT_TCP_SPILL_H
#define RONDO_TRANSPORT_TCP_SPILL_H

#include <stdatomic.h>
#include <stdbool.h>
#include <sys/socket.h>

/* It starts as zeros. */
struct spill {
    atomic_bool is_being_read;
    atomic_bool is_on;
    bool is_fenced;
    bool has_all;
    char *bytes;
    size_t start;
    size_t end;
    size_t capacity;
};

/* Whether the reader may use the socket itself, until spill_end_read. If not, it uses spill_read.
 */
static inline bool spill_begin_read(struct spill *spill) {
    atomic_store_explicit(&spill->is_being_read, true, memory_order_relaxed);
    atomic_signal_fence(memory_order_seq_cst);
    return !atomic_load_explicit(&spill->is_on, memory_order_relaxed);
}

static inline void spill_end_read(struct spill *spill) {
    atomic_store_explicit(&spill->is_being_read, false, memory_order_release);
}

/* As recvmsg. It takes the network thread's lock. */
ssize_t spill_read(struct spill *spill, int socket, struct msghdr *message);

/* For the network thread. Takes in what has come, and gives the socket's error, or 0. */
int spill_fill(struct spill *spill, int socket);

void spill_free(struct spill *spill);

#endif
