#include "bootstrap/rendezvous.h"

#include "base/local_socket.h"
#include "base/status.h"
#include "base/system.h"

#include <errno.h>
#include <poll.h>
#include <string.h>
#include <unistd.h>

static rondo_status check_patience(const struct patience *patience) {
    RETURN_IF_FAILED(patience_error(patience));
    if (clock_now() > patience->give_up_at) {
        return fail(RONDO_ERROR_TIMEOUT,
                    "the first rank to arrive did not answer within RONDO_INIT_TIMEOUT");
    }
    return RONDO_OK;
}

/* A child that it forked may be keeping its socket open. */
static rondo_status check_hub_lives(int connection) {
    struct ucred credentials = {0};
    socklen_t length = sizeof credentials;
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &credentials, &length);
    const struct process hub = {.scope = process_self().scope, .pid = credentials.pid};
    if (process_has_ended(&hub)) {
        return fail(RONDO_ERROR_PEER, "the first rank to arrive (pid %d) died during start-up",
                    credentials.pid);
    }
    return RONDO_OK;
}

/* Leaves *file at -1 if the hub went away. */
static rondo_status ask_hub(int connection, const struct unique_id *id,
                            const struct patience *patience, int *file) {
    if (!local_send(connection, NULL, id->secret, sizeof id->secret, -1)) {
        return RONDO_OK;
    }
    struct pollfd answer = {.fd = connection, .events = POLLIN};
    while (poll(&answer, 1, PATIENCE_TICK / MILLISECOND) <= 0) {
        RETURN_IF_FAILED(check_patience(patience));
        RETURN_IF_FAILED(check_hub_lives(connection));
    }
    char byte;
    if (local_receive(connection, &byte, 1, file) == 1 && *file < 0) {
        return fail(RONDO_ERROR_SYSTEM, "cannot receive the shared memory: too many open files");
    }
    return RONDO_OK;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

/* It leaves errno as the failure set it. */
bool hub_open(struct hub *hub, const struct unique_id *id) {
    const struct local_address address = local_address_for(id->name);
    hub->listener = new_socket();
    if (hub->listener >= 0 && bind(hub->listener, &address.any, address.length) == 0 &&
        listen(hub->listener, SOMAXCONN) == 0) {
        return true;
    }
    const int error = errno;
    descriptor_close(&hub->listener);
    errno = error;
    return false;
}

static rondo_status try_to_meet(const struct unique_id *id, const struct patience *patience,
                                struct hub *hub, int *file) {
    if (hub_open(hub, id)) {
        return RONDO_OK;
    }
    const int connection = errno == EADDRINUSE ? new_socket() : -1;
    if (connection < 0) {
        return fail_errno("cannot open a local socket");
    }
    const struct local_address address = local_address_for(id->name);
    rondo_status status = RONDO_OK;
    if (connect(connection, &address.any, address.length) == 0) {
        status = ask_hub(connection, id, patience, file);
    } else if (errno != ECONNREFUSED && errno != EAGAIN) {
        status = fail_errno("cannot connect to a local socket");
    }
    close(connection);
    return status;
}

rondo_status rendezvous_begin(const struct unique_id *id, const struct patience *patience,
                              struct hub *hub, int *file) {
    *hub = (struct hub){.listener = -1};
    *file = -1;
    for (int64_t pause = 50 * MICROSECOND;; pause += pause < PATIENCE_TICK ? pause : 0) {
        RETURN_IF_FAILED(try_to_meet(id, patience, hub, file));
        if (hub->listener >= 0 || *file >= 0) {
            return RONDO_OK;
        }
        RETURN_IF_FAILED(check_patience(patience));
        clock_sleep(pause);
    }
}

static void drop_guest(struct hub *hub, int index) {
    close(hub->guests[index]);
    hub->guest_count--;
    memmove(&hub->guests[index], &hub->guests[index + 1],
            (size_t)(hub->guest_count - index) * sizeof *hub->guests);
}

static void answer_guest(struct hub *hub, int guest, const struct unique_id *id, int file) {
    uint64_t secret[2];
    int unwanted_file;
    const ssize_t received = local_receive(guest, secret, sizeof secret, &unwanted_file);
    descriptor_close(&unwanted_file);
    if (received == sizeof secret &&
        ((secret[0] ^ id->secret[0]) | (secret[1] ^ id->secret[1])) == 0) {
        hub->served += local_send(guest, NULL, "", 1, file);
    }
}

rondo_status hub_serve(struct hub *hub, const struct unique_id *id, int file) {
    struct pollfd watched[RENDEZVOUS_GUESTS + 1];
    const int guest_count = hub->guest_count;
    for (int i = 0; i < guest_count; i++) {
        watched[i] = (struct pollfd){.fd = hub->guests[i], .events = POLLIN};
    }
    watched[guest_count] = (struct pollfd){.fd = hub->listener, .events = POLLIN};
    if (poll(watched, (nfds_t)guest_count + 1, PATIENCE_TICK / MILLISECOND) < 0) {
        return errno == EINTR ? RONDO_OK : fail_errno("poll");
    }

    for (int i = guest_count - 1; i >= 0; i--) {
        if (watched[i].revents) {
            answer_guest(hub, watched[i].fd, id, file);
            drop_guest(hub, i);
        }
    }
    if (!watched[guest_count].revents) {
        return RONDO_OK;
    }
    const int guest = accept4(hub->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (guest < 0) {
        const bool passing = errno == EAGAIN || errno == EINTR || errno == ECONNABORTED;
        return passing ? RONDO_OK : fail_errno("cannot accept a rank's connection");
    }
    if (hub->guest_count == RENDEZVOUS_GUESTS) {
        drop_guest(hub, 0); /* a true rank tries again */
    }
    hub->guests[hub->guest_count++] = guest;
    return RONDO_OK;
}

void hub_close(struct hub *hub) {
    if (hub->listener >= 0) {
        shutdown(hub->listener, SHUT_RDWR); /* a forked child may hold it open */
    }
    descriptor_close(&hub->listener);
    while (hub->guest_count > 0) {
        drop_guest(hub, hub->guest_count - 1);
    }
}
