#include "bootstrap/rendezvous.h"

#include "socket/local_socket.h"
#include "socket/siphash.h"
#include "util/status.h"
#include "util/system.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* At least, before a newer guest may take its place. */
#define GUEST_STAYS_FOR (100 * MILLISECOND)

enum role {
    ROLE_RANK,
    ROLE_FAILURE_RESPONDER,
    ROLE_HUB
};

/* What a guest sends first. A rank stops before the news, which is a failure responder's. */
struct greeting {
    uint64_t proof[2];
    int64_t rank;
    char news[STATUS_TEXT_BYTES];
};

/* After a failure to send or receive: whether the cause lies with the other end. */
static bool other_end_is_at_fault(void) {
    return errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == EAGAIN;
}

static struct process process_behind(int connection) {
    return (struct process){.scope = process_self().scope, .pid = local_peer(connection).pid};
}

static void prove(const struct unique_id *id, const struct local_address *guest, enum role role,
                  uint64_t proof[2]) {
    struct {
        uint64_t role;
        uint64_t hub[2];
        char guest[sizeof guest->local.sun_path];
    } words;
    memset(&words, 0, sizeof words);
    words.role = role;
    memcpy(words.hub, id->name, sizeof words.hub);
    memcpy(words.guest, guest->local.sun_path, sizeof words.guest);
    siphash(id->secret, &words, sizeof words, proof);
}

static bool are_equal(const uint64_t one[2], const uint64_t other[2]) {
    return ((one[0] ^ other[0]) | (one[1] ^ other[1])) == 0;
}

static bool has_right_uid(const struct unique_id *id, int connection) {
    return id->proof == PROOF_SECRET || local_peer_is_this_user(connection);
}

#define ANSWER "an answer from the first rank to arrive"

static rondo_status check_hub(int connection, struct deadline *deadline) {
    RETURN_IF_FAILED(deadline_error(deadline));
    const struct process hub = process_behind(connection);
    /* A child that it forked may be keeping its socket open. */
    if (process_has_ended(&hub)) {
        return fail(RONDO_ERROR_PEER, "the first rank to arrive (pid %d) died during start-up",
                    (int)hub.pid);
    }
    if (deadline_is_due(deadline)) {
        struct text awaited = {0};
        text_add(&awaited, ANSWER " (pid %d)", (int)hub.pid);
        return deadline->report(deadline, NULL, NULL, awaited.string);
    }
    return RONDO_OK;
}

static int poll_for_answer(int connection, int64_t limit) {
    return poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1,
                (int)(limit / MILLISECOND));
}

/* Leaves *received at 0 or less if the hub went away. */
static rondo_status tell_and_hear(int connection, struct deadline *deadline, struct iovec told,
                                  struct iovec heard, ssize_t *received, int *file) {
    *received = 0;
    if (!local_send(connection, told.iov_base, told.iov_len, -1)) {
        return other_end_is_at_fault() ? RONDO_OK : fail_errno("cannot send on a local socket");
    }
    /* The limit grows, since hundreds of guests may be waiting their turn. */
    int64_t limit = DEADLINE_TICK;
    for (int ready; (ready = poll_for_answer(connection, limit)) <= 0;) {
        limit = min_time(2 * limit, 8 * DEADLINE_TICK);
        if (ready < 0 && errno != EINTR) {
            return fail_errno("poll");
        }
        RETURN_IF_FAILED(check_hub(connection, deadline));
    }
    *received = local_receive(connection, heard.iov_base, heard.iov_len, file);
    if (*received < 0 && !other_end_is_at_fault()) {
        return fail_errno("cannot receive on a local socket");
    }
    return RONDO_OK;
}

static rondo_status fail_for_stranger(int connection) {
    const struct ucred stranger = local_peer(connection);
    return fail(RONDO_ERROR_SYSTEM,
                "a process that is not of this job (pid %d, uid %u) holds the Unix socket at which "
                "its ranks meet",
                (int)stranger.pid, stranger.uid);
}

/* Leaves *file at -1 if the hub went away. */
static rondo_status ask_hub(int connection, const struct local_address *own,
                            const struct unique_id *id, int rank, struct deadline *deadline,
                            int *file) {
    if (!has_right_uid(id, connection)) {
        return fail_for_stranger(connection);
    }
    struct greeting greeting = {.rank = rank};
    prove(id, own, ROLE_RANK, greeting.proof);
    uint64_t proof[2] = {0};
    ssize_t received;
    RETURN_IF_FAILED(tell_and_hear(connection, deadline,
                                   (struct iovec){&greeting, offsetof(struct greeting, news)},
                                   (struct iovec){proof, sizeof proof}, &received, file));
    descriptor_close(file);
    if (received <= 0) {
        return RONDO_OK;
    }
    uint64_t expected[2];
    prove(id, own, ROLE_HUB, expected);
    if (!are_equal(proof, expected)) {
        return fail_for_stranger(connection);
    }

    uint64_t secret[2] = {id->secret[0], id->secret[1]};
    char byte;
    RETURN_IF_FAILED(tell_and_hear(connection, deadline, (struct iovec){secret, sizeof secret},
                                   (struct iovec){&byte, 1}, &received, file));
    if (received == 1 && *file < 0) {
        return fail(RONDO_ERROR_SYSTEM, "cannot receive the shared memory: too many open files");
    }
    return RONDO_OK;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static rondo_status open_guest_socket(int *connection, struct local_address *own) {
    uint64_t name[2];
    RETURN_IF_FAILED(random_bytes(name, sizeof name));
    *own = local_address_for(name);
    *connection = new_socket();
    if (*connection >= 0 && bind(*connection, &own->any, own->length) == 0) {
        return RONDO_OK;
    }
    const rondo_status status = fail_errno("cannot open a local socket");
    descriptor_close(connection);
    return status;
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

static rondo_status try_to_meet(const struct unique_id *id, int rank, struct deadline *deadline,
                                struct hub *hub, int *file) {
    if (hub_open(hub, id)) {
        return RONDO_OK;
    }
    if (errno != EADDRINUSE) {
        return fail_errno("cannot open a local socket");
    }
    int connection;
    struct local_address own;
    RETURN_IF_FAILED(open_guest_socket(&connection, &own));
    const struct local_address address = local_address_for(id->name);
    rondo_status status = RONDO_OK;
    if (connect(connection, &address.any, address.length) == 0) {
        status = ask_hub(connection, &own, id, rank, deadline, file);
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

rondo_status rendezvous_begin(const struct unique_id *id, int rank, struct deadline *deadline,
                              struct hub *hub, int *file) {
    *hub = HUB_CLOSED;
    *file = -1;
    for (int64_t pause = 50 * MICROSECOND;; pause += pause < DEADLINE_TICK ? pause : 0) {
        RETURN_IF_FAILED(try_to_meet(id, rank, deadline, hub, file));
        if (hub->listener >= 0 || *file >= 0) {
            return RONDO_OK;
        }
        RETURN_IF_FAILED(deadline_error(deadline));
        if (deadline_is_due(deadline)) {
            RETURN_IF_FAILED(deadline->report(deadline, NULL, NULL, ANSWER));
        }
        clock_sleep(pause);
    }
}

bool rendezvous_tell(const struct unique_id *id, const char *news, int64_t give_up_at) {
    int connection;
    struct local_address own;
    if (open_guest_socket(&connection, &own) != RONDO_OK) {
        return false;
    }
    struct greeting greeting = {0};
    prove(id, &own, ROLE_FAILURE_RESPONDER, greeting.proof);
    snprintf(greeting.news, sizeof greeting.news, "%s", news);
    const struct local_address address = local_address_for(id->name);
    bool is_told = false;
    if (connect(connection, &address.any, address.length) == 0 && has_right_uid(id, connection) &&
        local_send(connection, &greeting, sizeof greeting, -1)) {
        const struct process hub = process_behind(connection);
        while (clock_now() < give_up_at && poll_for_answer(connection, DEADLINE_TICK) == 0 &&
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

static rondo_status hear_guest(const struct guest *guest, void *data, size_t bytes,
                               ssize_t *received) {
    int unwanted_file;
    *received = local_receive(guest->socket, data, bytes, &unwanted_file);
    if (*received < 0 && !other_end_is_at_fault()) {
        return fail_errno("cannot receive on a local socket");
    }
    descriptor_close(&unwanted_file);
    return RONDO_OK;
}

/* Sets the guest's rank, if it is to stay. */
static rondo_status answer_greeting(struct hub *hub, struct guest *guest,
                                    const struct unique_id *id) {
    struct greeting greeting;
    ssize_t received;
    RETURN_IF_FAILED(hear_guest(guest, &greeting, sizeof greeting, &received));
    struct local_address address = {.local = {0}, .length = sizeof address.local};
    if (received < (ssize_t)offsetof(struct greeting, news) || !has_right_uid(id, guest->socket) ||
        getpeername(guest->socket, &address.any, &address.length) != 0) {
        return RONDO_OK;
    }
    const bool is_failure_responder = received == sizeof greeting;
    uint64_t proof[2];
    prove(id, &address, is_failure_responder ? ROLE_FAILURE_RESPONDER : ROLE_RANK, proof);
    if (!are_equal(proof, greeting.proof)) {
        return RONDO_OK;
    }
    if (is_failure_responder) {
        snprintf(hub->news, sizeof hub->news, "%.*s", (int)sizeof hub->news - 1, greeting.news);
        local_send(guest->socket, "", 1, -1);
        return RONDO_OK;
    }
    prove(id, &address, ROLE_HUB, proof);
    if (local_send(guest->socket, proof, sizeof proof, -1)) {
        guest->rank = (int)greeting.rank;
    } else if (!other_end_is_at_fault()) {
        return fail_errno("cannot send on a local socket");
    }
    return RONDO_OK;
}

/* A greeting could be one that was recorded, so it earns nothing. */
static rondo_status serve_guest(struct hub *hub, struct guest *guest, const struct unique_id *id,
                                int file) {
    uint64_t secret[2];
    ssize_t received;
    RETURN_IF_FAILED(hear_guest(guest, secret, sizeof secret, &received));
    if (received != sizeof secret || !are_equal(secret, id->secret)) {
        return RONDO_OK;
    }
    if (local_send(guest->socket, "", 1, file)) {
        hub->served++;
        guest->is_served = true;
    } else if (!other_end_is_at_fault()) {
        return fail_errno("cannot send on a local socket");
    }
    return RONDO_OK;
}

/* A guest speaks three times: to greet, to show the secret, and by hanging up. */
static rondo_status attend(struct hub *hub, int index, const struct unique_id *id, int file,
                           const struct peer_table *peers) {
    struct guest *guest = &hub->guests[index];
    if (guest->rank < 0) {
        RETURN_IF_FAILED(answer_greeting(hub, guest, id));
        if (guest->rank >= 0) {
            return RONDO_OK;
        }
    } else if (!guest->is_served) {
        RETURN_IF_FAILED(serve_guest(hub, guest, id, file));
        if (guest->is_served) {
            return RONDO_OK;
        }
    } else if (peers && guest->rank < peers->rank_count) {
        peer_mark_no_show(peers, guest->rank, (int)process_behind(guest->socket).pid);
    }
    drop_guest(hub, index);
    return RONDO_OK;
}

rondo_status hub_serve(struct hub *hub, const struct unique_id *id, int file,
                       const struct peer_table *peers, int64_t limit) {
    struct pollfd watched[RENDEZVOUS_GUESTS + 1];
    const int guest_count = hub->guest_count;
    for (int i = 0; i < guest_count; i++) {
        watched[i] = (struct pollfd){.fd = hub->guests[i].socket, .events = POLLIN};
    }
    /* Guests that wait for a core would lose their places to newer ones, again and again. */
    const bool has_room =
        guest_count < RENDEZVOUS_GUESTS || clock_now() - hub->guests[0].came_at > GUEST_STAYS_FOR;
    watched[guest_count] = (struct pollfd){.fd = has_room ? hub->listener : -1, .events = POLLIN};
    if (poll(watched, (nfds_t)guest_count + 1, (int)(limit / MILLISECOND)) < 0) {
        return errno == EINTR ? RONDO_OK : fail_errno("poll");
    }

    for (int i = guest_count - 1; i >= 0; i--) {
        if (watched[i].revents) {
            RETURN_IF_FAILED(attend(hub, i, id, file, peers));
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
    hub->guests[hub->guest_count++] =
        (struct guest){.socket = guest, .rank = -1, .came_at = clock_now()};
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
