#include "bootstrap/rendezvous.h"

#include "base/local_socket.h"
#include "base/status.h"
#include "base/system.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* What a guest sends. A rank stops before the news, which is a herald's. */
struct greeting {
    uint64_t secret[2];
    int64_t rank;
    char news[STATUS_TEXT_BYTES];
};

/* After a failure to send or receive: whether the cause lies with the other end. */
static bool other_end_is_at_fault(void) {
    return errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == EAGAIN;
}

static struct process process_behind(int connection) {
    struct ucred credentials = {0};
    socklen_t length = sizeof credentials;
    getsockopt(connection, SOL_SOCKET, SO_PEERCRED, &credentials, &length);
    return (struct process){.scope = process_self().scope, .pid = credentials.pid};
}

static rondo_status check_hub(int connection, const struct patience *patience) {
    RETURN_IF_FAILED(patience_error(patience));
    const struct process hub = process_behind(connection);
    /* A child that it forked may be keeping its socket open. */
    if (process_has_ended(&hub)) {
        return fail(RONDO_ERROR_PEER, "the first rank to arrive (pid %d) died during start-up",
                    (int)hub.pid);
    }
    if (clock_now() > patience->give_up_at) {
        return fail(RONDO_ERROR_TIMEOUT,
                    "the first rank to arrive (pid %d) did not answer within RONDO_INIT_TIMEOUT",
                    (int)hub.pid);
    }
    return RONDO_OK;
}

static int poll_for_answer(int connection) {
    return poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1,
                PATIENCE_TICK / MILLISECOND);
}

/* Leaves *file at -1 if the hub went away. */
static rondo_status ask_hub(int connection, const struct unique_id *id, int rank,
                            const struct patience *patience, int *file) {
    const struct greeting greeting = {.secret = {id->secret[0], id->secret[1]}, .rank = rank};
    if (!local_send(connection, NULL, &greeting, offsetof(struct greeting, news), -1)) {
        return other_end_is_at_fault() ? RONDO_OK : fail_errno("cannot send on a local socket");
    }
    for (int ready; (ready = poll_for_answer(connection)) <= 0;) {
        if (ready < 0 && errno != EINTR) {
            return fail_errno("poll");
        }
        RETURN_IF_FAILED(check_hub(connection, patience));
    }
    char byte;
    const ssize_t received = local_receive(connection, &byte, 1, file);
    if (received < 0 && !other_end_is_at_fault()) {
        return fail_errno("cannot receive on a local socket");
    }
    if (received == 1 && *file < 0) {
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

static rondo_status try_to_meet(const struct unique_id *id, int rank,
                                const struct patience *patience, struct hub *hub, int *file) {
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
        status = ask_hub(connection, id, rank, patience, file);
        if (*file >= 0) {
            hub->connection = connection;
            return status;
        }
        hub->vanished = process_behind(connection);
    } else if (errno != ECONNREFUSED && errno != EAGAIN) {
        status = fail_errno("cannot connect to a local socket");
    }
    close(connection);
    return status;
}

rondo_status rendezvous_begin(const struct unique_id *id, int rank, const struct patience *patience,
                              struct hub *hub, int *file) {
    *hub = HUB_CLOSED;
    *file = -1;
    for (int64_t pause = 50 * MICROSECOND;; pause += pause < PATIENCE_TICK ? pause : 0) {
        RETURN_IF_FAILED(try_to_meet(id, rank, patience, hub, file));
        if (hub->listener >= 0 || *file >= 0) {
            return RONDO_OK;
        }
        RETURN_IF_FAILED(patience_error(patience));
        if (clock_now() > patience->give_up_at) {
            return fail(RONDO_ERROR_TIMEOUT,
                        "the first rank to arrive did not answer within RONDO_INIT_TIMEOUT");
        }
        clock_sleep(pause);
    }
}

bool rendezvous_tell(const struct unique_id *id, const char *news, int64_t give_up_at) {
    struct greeting greeting = {.secret = {id->secret[0], id->secret[1]}};
    snprintf(greeting.news, sizeof greeting.news, "%s", news);
    const struct local_address address = local_address_for(id->name);
    int connection = new_socket();
    bool is_told = false;
    if (connection >= 0 && connect(connection, &address.any, address.length) == 0 &&
        local_send(connection, NULL, &greeting, sizeof greeting, -1)) {
        const struct process hub = process_behind(connection);
        while (clock_now() < give_up_at && poll_for_answer(connection) == 0 &&
               !process_has_ended(&hub)) {
        }
        char byte;
        is_told = recv(connection, &byte, 1, MSG_DONTWAIT) == 1;
    }
    descriptor_close(&connection);
    return is_told;
}

static void drop_guest(struct hub *hub, int index) {
    close(hub->guests[index].socket);
    hub->guest_count--;
    memmove(&hub->guests[index], &hub->guests[index + 1],
            (size_t)(hub->guest_count - index) * sizeof *hub->guests);
}

static rondo_status answer_guest(struct hub *hub, struct guest *guest, const struct unique_id *id,
                                 int file) {
    struct greeting greeting;
    int unwanted_file;
    const ssize_t received =
        local_receive(guest->socket, &greeting, sizeof greeting, &unwanted_file);
    if (received < 0 && !other_end_is_at_fault()) {
        return fail_errno("cannot receive on a local socket");
    }
    descriptor_close(&unwanted_file);
    if (received < (ssize_t)offsetof(struct greeting, news) ||
        ((greeting.secret[0] ^ id->secret[0]) | (greeting.secret[1] ^ id->secret[1])) != 0) {
        return RONDO_OK;
    }
    if (received == sizeof greeting) {
        snprintf(hub->news, sizeof hub->news, "%.*s", (int)sizeof hub->news - 1, greeting.news);
        local_send(guest->socket, NULL, "", 1, -1);
    } else if (local_send(guest->socket, NULL, "", 1, file)) {
        hub->served++;
        guest->rank = (int)greeting.rank;
    } else if (!other_end_is_at_fault()) {
        return fail_errno("cannot send on a local socket");
    }
    return RONDO_OK;
}

/* A guest speaks twice: to greet, and by hanging up. */
static rondo_status attend(struct hub *hub, int index, const struct unique_id *id, int file,
                           const struct roster *roster) {
    struct guest *guest = &hub->guests[index];
    if (guest->rank < 0) {
        RETURN_IF_FAILED(answer_guest(hub, guest, id, file));
        if (guest->rank >= 0) {
            return RONDO_OK;
        }
    } else if (roster && guest->rank < roster->rank_count) {
        roster_mark_no_show(roster, guest->rank, (int)process_behind(guest->socket).pid);
    }
    drop_guest(hub, index);
    return RONDO_OK;
}

rondo_status hub_serve(struct hub *hub, const struct unique_id *id, int file,
                       const struct roster *roster, int64_t limit) {
    struct pollfd watched[RENDEZVOUS_GUESTS + 1];
    const int guest_count = hub->guest_count;
    for (int i = 0; i < guest_count; i++) {
        watched[i] = (struct pollfd){.fd = hub->guests[i].socket, .events = POLLIN};
    }
    watched[guest_count] = (struct pollfd){.fd = hub->listener, .events = POLLIN};
    if (poll(watched, (nfds_t)guest_count + 1, (int)(limit / MILLISECOND)) < 0) {
        return errno == EINTR ? RONDO_OK : fail_errno("poll");
    }

    for (int i = guest_count - 1; i >= 0; i--) {
        if (watched[i].revents) {
            RETURN_IF_FAILED(attend(hub, i, id, file, roster));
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
    hub->guests[hub->guest_count++] = (struct guest){.socket = guest, .rank = -1};
    return RONDO_OK;
}

void hub_close(struct hub *hub) {
    if (hub->listener >= 0) {
        shutdown(hub->listener, SHUT_RDWR); /* a forked child may hold it open */
    }
    descriptor_close(&hub->listener);
    descriptor_close(&hub->connection);
    while (hub->guest_count > 0) {
        drop_guest(hub, hub->guest_count - 1);
    }
}
