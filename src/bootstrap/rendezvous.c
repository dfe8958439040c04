#include "bootstrap/rendezvous.h"

#include "socket/local_socket.h"
#include "socket/siphash.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum role {
    ROLE_RANK,
    ROLE_FAILURE_RESPONDER,
    ROLE_LOCAL_ROOT
};

/* What a client sends first. Only a failure responder sends the error. */
struct hello {
    uint64_t proof[2];
    int64_t rank;
    char error[STATUS_TEXT_BYTES];
};

/* After a failure to send or receive: whether the cause lies with the other end. */
static bool other_end_is_at_fault(void) {
    return errno == EPIPE || errno == ECONNRESET || errno == ENOTCONN || errno == EAGAIN;
}

/* That the other end has gone is no error, and leaves *is_sent false. */
static rondo_status send_to(int socket, const void *data, size_t bytes, int file, bool *is_sent) {
    *is_sent = local_send(socket, data, bytes, file);
    return *is_sent || other_end_is_at_fault() ? RONDO_OK
                                               : fail_errno("cannot send on a local socket");
}

/* Likewise, it leaves *received at 0 or less. If `file` is NULL, any that comes is closed. */
static rondo_status receive_from(int socket, void *data, size_t bytes, int *file,
                                 ssize_t *received) {
    int unwanted = -1;
    *received = local_receive(socket, data, bytes, file ? file : &unwanted);
    if (*received < 0 && !other_end_is_at_fault()) {
        return fail_errno("cannot receive on a local socket");
    }
    descriptor_close(&unwanted);
    return RONDO_OK;
}

static struct process process_behind(int connection) {
    return (struct process){.scope = process_self().scope, .pid = local_peer(connection).pid};
}

static void prove(const struct unique_id *id, const struct local_address *client, enum role role,
                  uint64_t proof[2]) {
    struct {
        uint64_t role;
        uint64_t root[2];
        char client[sizeof client->local.sun_path];
    } words;
    memset(&words, 0, sizeof words);
    words.role = role;
    memcpy(words.root, id->name, sizeof words.root);
    memcpy(words.client, client->local.sun_path, sizeof words.client);
    siphash(id->secret, &words, sizeof words, proof);
}

static bool are_equal(const uint64_t one[2], const uint64_t other[2]) {
    return ((one[0] ^ other[0]) | (one[1] ^ other[1])) == 0;
}

static bool has_right_uid(const struct unique_id *id, int connection) {
    return id->proof == PROOF_SECRET || local_peer_is_this_user(connection);
}

#define ANSWER "an answer from the first rank to arrive"

static rondo_status check_local_root(int connection, struct deadline *deadline) {
    RETURN_IF_FAILED(deadline_error(deadline));
    const struct process root = process_behind(connection);
    /* A child that it forked may be keeping its socket open. */
    if (process_has_ended(&root)) {
        return fail(RONDO_ERROR_PEER, "the first rank to arrive (pid %d) died during start-up",
                    (int)root.pid);
    }
    if (deadline_is_due(deadline)) {
        struct text awaited = {0};
        text_add(&awaited, ANSWER " (pid %d)", (int)root.pid);
        return deadline->report(deadline, NULL, NULL, awaited.string);
    }
    return RONDO_OK;
}

static int poll_for_answer(int connection, int64_t limit) {
    return poll(&(struct pollfd){.fd = connection, .events = POLLIN}, 1,
                (int)(limit / MILLISECOND));
}

/* Leaves *received at 0 or less if the local root went away. */
static rondo_status exchange(int connection, struct deadline *deadline, struct iovec request,
                             struct iovec reply, ssize_t *received, int *file) {
    *received = 0;
    bool is_sent;
    RETURN_IF_FAILED(send_to(connection, request.iov_base, request.iov_len, -1, &is_sent));
    if (!is_sent) {
        return RONDO_OK;
    }
    /* The limit grows, since hundreds of clients may be waiting their turn. */
    int64_t limit = DEADLINE_TICK;
    for (int ready; (ready = poll_for_answer(connection, limit)) <= 0;) {
        limit = min_time(2 * limit, 8 * DEADLINE_TICK);
        if (ready < 0 && errno != EINTR) {
            return fail_errno("poll");
        }
        RETURN_IF_FAILED(check_local_root(connection, deadline));
    }
    return receive_from(connection, reply.iov_base, reply.iov_len, file, received);
}

static rondo_status fail_for_outsider(int connection) {
    const struct ucred outsider = local_peer(connection);
    return fail(RONDO_ERROR_SYSTEM,
                "a process that is not of this job (pid %d, uid %u) holds the Unix socket at which "
                "its ranks meet",
                (int)outsider.pid, outsider.uid);
}

/* Leaves *file at -1 if the local root went away. */
static rondo_status ask_for_file(int connection, const struct local_address *own,
                                 const struct unique_id *id, int rank, struct deadline *deadline,
                                 int *file) {
    if (!has_right_uid(id, connection)) {
        return fail_for_outsider(connection);
    }
    struct hello hello = {.rank = rank};
    prove(id, own, ROLE_RANK, hello.proof);
    uint64_t proof[2] = {0};
    ssize_t received;
    RETURN_IF_FAILED(exchange(connection, deadline,
                              (struct iovec){&hello, offsetof(struct hello, error)},
                              (struct iovec){proof, sizeof proof}, &received, NULL));
    if (received <= 0) {
        return RONDO_OK;
    }
    uint64_t expected[2];
    prove(id, own, ROLE_LOCAL_ROOT, expected);
    if (!are_equal(proof, expected)) {
        return fail_for_outsider(connection);
    }

    uint64_t secret[2] = {id->secret[0], id->secret[1]};
    char byte;
    RETURN_IF_FAILED(exchange(connection, deadline, (struct iovec){secret, sizeof secret},
                              (struct iovec){&byte, 1}, &received, file));
    if (received == 1 && *file < 0) {
        return fail(RONDO_ERROR_SYSTEM, "cannot receive the shared memory: too many open files");
    }
    return RONDO_OK;
}

static int new_socket(void) {
    return socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
}

static rondo_status open_client_socket(int *connection, struct local_address *own) {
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

/* Becomes the local root, if nobody is. A failure sets errno. */
static bool local_root_open(struct local_root *root, const struct unique_id *id) {
    const struct local_address address = local_address_for(id->name);
    root->listener = new_socket();
    if (root->listener >= 0 && bind(root->listener, &address.any, address.length) == 0 &&
        listen(root->listener, SOMAXCONN) == 0) {
        return true;
    }
    const int error = errno;
    descriptor_close(&root->listener);
    errno = error;
    return false;
}

static rondo_status try_rendezvous(const struct unique_id *id, int rank, struct deadline *deadline,
                                   struct local_root *root, int *file) {
    if (local_root_open(root, id)) {
        return RONDO_OK;
    }
    if (errno != EADDRINUSE) {
        return fail_errno("cannot open a local socket");
    }
    int connection;
    struct local_address own;
    RETURN_IF_FAILED(open_client_socket(&connection, &own));
    const struct local_address address = local_address_for(id->name);
    rondo_status status = RONDO_OK;
    if (connect(connection, &address.any, address.length) == 0) {
        status = ask_for_file(connection, &own, id, rank, deadline, file);
        if (*file >= 0) {
            root->connection = connection;
            return status;
        }
        root->vanished = process_behind(connection);
    } else if (errno != ECONNREFUSED && errno != EAGAIN) {
        status = fail_errno("cannot connect to a local socket");
    }
    close(connection);
    return status;
}

rondo_status rendezvous_begin(const struct unique_id *id, int rank, struct deadline *deadline,
                              struct local_root *root, int *file) {
    *root = LOCAL_ROOT_CLOSED;
    *file = -1;
    for (int64_t pause = QUICK_POLL_PERIOD;; pause += pause < DEADLINE_TICK ? pause : 0) {
        RETURN_IF_FAILED(try_rendezvous(id, rank, deadline, root, file));
        if (root->listener >= 0 || *file >= 0) {
            return RONDO_OK;
        }
        RETURN_IF_FAILED(deadline_error(deadline));
        if (deadline_is_due(deadline)) {
            RETURN_IF_FAILED(deadline->report(deadline, NULL, NULL, ANSWER));
        }
        clock_sleep(pause);
    }
}

bool rendezvous_send_error(const struct unique_id *id, const char *error, int64_t give_up_at) {
    int connection;
    struct local_address own;
    if (open_client_socket(&connection, &own) != RONDO_OK) {
        return false;
    }
    struct hello hello = {0};
    prove(id, &own, ROLE_FAILURE_RESPONDER, hello.proof);
    snprintf(hello.error, sizeof hello.error, "%s", error);
    const struct local_address address = local_address_for(id->name);
    bool is_told = false;
    if (connect(connection, &address.any, address.length) == 0 && has_right_uid(id, connection) &&
        local_send(connection, &hello, sizeof hello, -1)) {
        const struct process root = process_behind(connection);
        while (clock_now() < give_up_at && poll_for_answer(connection, DEADLINE_TICK) == 0 &&
               !process_has_ended(&root)) {
        }
        char byte;
        is_told = recv(connection, &byte, 1, MSG_DONTWAIT) == 1;
    }
    descriptor_close(&connection);
    return is_told;
}

static void drop_client(struct local_root *root, int index) {
    close(root->clients[index].socket);
    root->client_count--;
    memmove(&root->clients[index], &root->clients[index + 1],
            (size_t)(root->client_count - index) * sizeof *root->clients);
}

/* Sets the client's rank, if it is to stay. */
static rondo_status answer_hello(struct local_root *root, struct client *client,
                                 const struct unique_id *id) {
    struct hello hello;
    ssize_t received;
    RETURN_IF_FAILED(receive_from(client->socket, &hello, sizeof hello, NULL, &received));
    struct local_address address = {.local = {0}, .length = sizeof address.local};
    if (received < (ssize_t)offsetof(struct hello, error) || !has_right_uid(id, client->socket) ||
        getpeername(client->socket, &address.any, &address.length) != 0) {
        return RONDO_OK;
    }
    const bool is_failure_responder = received == sizeof hello;
    uint64_t proof[2];
    prove(id, &address, is_failure_responder ? ROLE_FAILURE_RESPONDER : ROLE_RANK, proof);
    if (!are_equal(proof, hello.proof)) {
        return RONDO_OK;
    }
    if (is_failure_responder) {
        snprintf(root->error, sizeof root->error, "%.*s", (int)sizeof root->error - 1, hello.error);
        local_send(client->socket, "", 1, -1);
        return RONDO_OK;
    }
    prove(id, &address, ROLE_LOCAL_ROOT, proof);
    bool is_sent;
    RETURN_IF_FAILED(send_to(client->socket, proof, sizeof proof, -1, &is_sent));
    client->rank = is_sent ? (int)hello.rank : -1;
    return RONDO_OK;
}

/* A hello could be a replay, so only the secret itself earns the file. */
static rondo_status send_file(struct local_root *root, struct client *client,
                              const struct unique_id *id, int file) {
    uint64_t secret[2];
    ssize_t received;
    RETURN_IF_FAILED(receive_from(client->socket, secret, sizeof secret, NULL, &received));
    if (received != sizeof secret || !are_equal(secret, id->secret)) {
        return RONDO_OK;
    }
    RETURN_IF_FAILED(send_to(client->socket, "", 1, file, &client->is_served));
    root->served += client->is_served;
    return RONDO_OK;
}

/* A client's socket turns readable three times: with its hello, its secret, and its closing. */
static rondo_status serve_client(struct local_root *root, int index, const struct unique_id *id,
                                 int file, const struct peer_table *peers) {
    struct client *client = &root->clients[index];
    if (client->rank < 0) {
        RETURN_IF_FAILED(answer_hello(root, client, id));
        if (client->rank >= 0) {
            return RONDO_OK;
        }
    } else if (!client->is_served) {
        RETURN_IF_FAILED(send_file(root, client, id, file));
        if (client->is_served) {
            return RONDO_OK;
        }
    } else if (peers && client->rank < peers->rank_count) {
        peer_mark_no_show(peers, client->rank, (int)process_behind(client->socket).pid);
    }
    drop_client(root, index);
    return RONDO_OK;
}

rondo_status local_root_serve(struct local_root *root, const struct unique_id *id, int file,
                              const struct peer_table *peers, int64_t limit) {
    struct pollfd watched[RENDEZVOUS_CLIENTS + 1];
    const int client_count = root->client_count;
    for (int i = 0; i < client_count; i++) {
        watched[i] = (struct pollfd){.fd = root->clients[i].socket, .events = POLLIN};
    }
    /* Clients that wait for a core would lose their entries to newer ones, again and again. */
    const bool has_room = client_count < RENDEZVOUS_CLIENTS ||
                          clock_now() - root->clients[0].came_at > CLIENT_STAYS_FOR;
    watched[client_count] = (struct pollfd){.fd = has_room ? root->listener : -1, .events = POLLIN};
    if (poll(watched, (nfds_t)client_count + 1, (int)(limit / MILLISECOND)) < 0) {
        return errno == EINTR ? RONDO_OK : fail_errno("poll");
    }

    for (int i = client_count - 1; i >= 0; i--) {
        if (watched[i].revents) {
            RETURN_IF_FAILED(serve_client(root, i, id, file, peers));
        }
    }
    if (!watched[client_count].revents) {
        return RONDO_OK;
    }
    const int client = accept4(root->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (client < 0) {
        const bool passing = errno == EAGAIN || errno == EINTR || errno == ECONNABORTED;
        return passing ? RONDO_OK : fail_errno("cannot accept a rank's connection");
    }
    if (root->client_count == RENDEZVOUS_CLIENTS) {
        drop_client(root, 0); /* a true rank tries again */
    }
    root->clients[root->client_count++] =
        (struct client){.socket = client, .rank = -1, .came_at = clock_now()};
    return RONDO_OK;
}

void local_root_close(struct local_root *root) {
    if (root->listener >= 0) {
        shutdown(root->listener, SHUT_RDWR); /* a forked child may hold it open */
    }
    descriptor_close(&root->listener);
    descriptor_close(&root->connection);
    while (root->client_count > 0) {
        drop_client(root, root->client_count - 1);
    }
}

/* ---- The failure responder ---- */

struct failure_responder {
    struct local_root root;
    struct unique_id id;
    int file;
    int awaited;
    struct failure failure;
};

static void free_responder(struct failure_responder *responder) {
    local_root_close(&responder->root);
    descriptor_close(&responder->file);
    free(responder);
}

static void serve(struct local_root *root, const struct unique_id *id, int file, int awaited,
                  int64_t stay) {
    const int64_t until = clock_now() + stay;
    root->served = 0;
    while (root->served < awaited && clock_now() < until &&
           local_root_serve(root, id, file, NULL, DEADLINE_TICK) == RONDO_OK) {
    }
}

void failure_responder_serve_briefly(struct local_root *root, const struct unique_id *id, int file,
                                     const struct peer_table *peers) {
    if (root->listener >= 0) {
        serve(root, id, file, peers_count_awaited(peers), RESPOND_IN_CALL_FOR);
    }
}

/*
 * A dead local root's address may be taken by a late rank, which then needs the error, or by
 * another failure responder. Or its socket may not have closed yet.
 */
static bool become_local_root(struct failure_responder *responder, int64_t give_up_at) {
    while (responder->root.listener < 0 && !local_root_open(&responder->root, &responder->id)) {
        if (rendezvous_send_error(&responder->id, responder->failure.text, give_up_at) ||
            clock_now() > give_up_at) {
            return false;
        }
        clock_sleep(DEADLINE_TICK);
    }
    return true;
}

static void *failure_responder_main(void *argument) {
    struct failure_responder *responder = argument;
    if (become_local_root(responder, clock_now() + RESPOND_IN_THREAD_FOR)) {
        serve(&responder->root, &responder->id, responder->file, responder->awaited,
              RESPOND_IN_THREAD_FOR);
    }
    free_responder(responder);
    return NULL;
}

void failure_responder_start(struct local_root *root, const struct unique_id *id, int file,
                             const struct peer_table *peers) {
    const int awaited = peers_count_awaited(peers);
    struct failure_responder *responder = awaited > 0 ? malloc(sizeof *responder) : NULL;
    if (!responder) {
        return;
    }
    *responder = (struct failure_responder){.root = *root,
                                            .id = *id,
                                            .file = fcntl(file, F_DUPFD_CLOEXEC, 0),
                                            .awaited = awaited,
                                            .failure = peers_own_entry(peers)->errors.failure};
    *root = LOCAL_ROOT_CLOSED;

    /* One try now, since the process may exit before the thread runs. */
    become_local_root(responder, 0);
    pthread_t thread;
    if (responder->file >= 0 &&
        thread_start(&thread, "rondo-responder", failure_responder_main, responder) == RONDO_OK) {
        pthread_detach(thread);
    } else {
        free_responder(responder);
    }
}
