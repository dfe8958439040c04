#include "network/listener.h"

#include "base/fork.h"
#include "base/log.h"
#include "base/system.h"
#include "network/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define STRANGERS_STAY (10 * SECOND)
#define PAUSE_WITHOUT_DESCRIPTORS (100 * MILLISECOND)

enum {
    /* Past this the oldest is sent away. If it was a true peer, it calls again. */
    MOST_STRANGERS = 128
};

/* A caller that has yet to prove anything. */
struct stranger {
    struct watched watched;
    struct listener *listener;
    struct timer expiry;
    struct handshake handshake;
    size_t received;
    struct stranger *next;
};

struct listener {
    struct watched watched;
    union address address; /* as it was asked for, without a port */
    int port;
    int users;
    struct timer pause;
    struct stranger *strangers; /* oldest first */
    int stranger_count;
    unsigned fork_generation;
    struct listener *next;
};

static struct service *services;
static struct listener *listeners;

void service_open(struct service *service) {
    service->fork_generation = fork_generation;
    service->next = services;
    services = service;
}

void service_close(struct service *service) {
    for (struct service **place = &services; *place; place = &(*place)->next) {
        if (*place == service) {
            *place = service->next;
            return;
        }
    }
}

struct service *service_find(const struct service_name *name) {
    for (struct service *service = services; service; service = service->next) {
        if (service->fork_generation == fork_generation &&
            memcmp(&service->name, name, sizeof *name) == 0) {
            return service;
        }
    }
    return NULL;
}

static void dismiss(struct stranger *stranger) {
    struct stranger **place = &stranger->listener->strangers;
    while (*place != stranger) {
        place = &(*place)->next;
    }
    *place = stranger->next;
    stranger->listener->stranger_count--;
    timer_stop(&stranger->expiry);
    loop_close(&stranger->watched);
    free(stranger);
}

static void expire(struct timer *timer) {
    dismiss(CONTAINER_OF(timer, struct stranger, expiry));
}

/*
 * The service has the socket before the lock is released, and so before this thread can hear any
 * later news of the caller.
 */
static void answer(struct stranger *stranger) {
    struct handshake handshake = stranger->handshake;
    struct service *service = service_find(&handshake.hello.service);
    if (service && handshake_is_proven(&handshake, handshake.hello.proof, service->secret)) {
        handshake.answer.kind = service->consider(service, &handshake.hello.caller);
    }
    if (service && handshake.answer.kind != ANSWER_ABSENT) {
        handshake_prove(&handshake, handshake.answer.proof, service->secret);
    }
    const bool is_admitted =
        handshake_send(stranger->watched.socket, &handshake.answer, sizeof handshake.answer) &&
        service && handshake.answer.kind == ANSWER_WELCOME;
    const int socket = is_admitted ? loop_hand_over(&stranger->watched) : -1;
    dismiss(stranger);
    if (is_admitted) {
        service->admit(service, &handshake.hello.caller, socket);
    }
}

static void hear(struct watched *watched) {
    struct stranger *stranger = CONTAINER_OF(watched, struct stranger, watched);
    struct handshake *handshake = &stranger->handshake;
    const enum progress progress = handshake_receive(watched->socket, &handshake->hello,
                                                     sizeof handshake->hello, &stranger->received);
    const bool is_junk = stranger->received >= sizeof handshake->hello.magic &&
                         handshake->hello.magic != HANDSHAKE_MAGIC;
    if (progress == PROGRESS_FAILED || is_junk) {
        dismiss(stranger);
    } else if (progress == PROGRESS_COMPLETE) {
        answer(stranger);
    }
}

static void challenge(struct listener *listener, int socket) {
    struct stranger *stranger = calloc(1, sizeof *stranger);
    if (!stranger) {
        close(socket);
        return;
    }
    struct stranger **end = &listener->strangers;
    while (*end) {
        end = &(*end)->next;
    }
    *end = stranger;
    listener->stranger_count++;
    stranger->listener = listener;
    stranger->watched.on_ready = hear;
    stranger->expiry.on_due = expire;
    timer_start(&stranger->expiry, STRANGERS_STAY);

    struct handshake *handshake = &stranger->handshake;
    handshake->challenge.magic = HANDSHAKE_MAGIC;
    tcp_configure(socket);
    if (loop_watch(&stranger->watched, socket, EPOLLIN) != RONDO_OK ||
        random_bytes(handshake->challenge.nonce, sizeof handshake->challenge.nonce) != RONDO_OK ||
        !handshake_send(socket, &handshake->challenge, sizeof handshake->challenge)) {
        dismiss(stranger);
    }
}

static void resume(struct timer *timer) {
    loop_set_events(&CONTAINER_OF(timer, struct listener, pause)->watched, EPOLLIN);
}

static void take_call(struct watched *watched) {
    struct listener *listener = CONTAINER_OF(watched, struct listener, watched);
    const int socket = accept4(watched->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket >= 0) {
        challenge(listener, socket);
        if (listener->stranger_count > MOST_STRANGERS) {
            dismiss(listener->strangers);
        }
    } else if (errno == EMFILE || errno == ENFILE || errno == ENOBUFS || errno == ENOMEM) {
        log_once(LOG_WARN, "cannot take a connection (see ulimit -n): %s", strerror(errno));
        loop_set_events(watched, 0);
        timer_start(&listener->pause, PAUSE_WITHOUT_DESCRIPTORS);
    }
}

/* A lone address is bound as it is, so that naming one interface keeps the others closed. */
static union address address_to_bind(const struct interfaces *interfaces) {
    union address address;
    memset(&address, 0, sizeof address);
    address.any.sa_family = AF_INET;
    for (int i = 0; i < interfaces->count; i++) {
        if (interfaces->list[i].address.any.sa_family == AF_INET6) {
            address.any.sa_family = AF_INET6;
        }
    }
    return interfaces->count == 1 ? interfaces->list[0].address : address;
}

static int listen_on(union address address, int *port) {
    int socket = tcp_new(address.any.sa_family);
    const int no = 0;
    const int yes = 1;
    setsockopt(socket, SOL_SOCKET, SO_REUSEADDR, &yes, sizeof yes);
    if (address.any.sa_family == AF_INET6) {
        setsockopt(socket, IPPROTO_IPV6, IPV6_V6ONLY, &no, sizeof no);
    }
    address_set_port(&address, *port);
    socklen_t length = address_length(&address);
    if (socket < 0 || bind(socket, &address.any, length) != 0 || listen(socket, SOMAXCONN) != 0 ||
        getsockname(socket, &address.any, &length) != 0) {
        const int error = errno;
        descriptor_close(&socket);
        errno = error;
        return -1;
    }
    *port = ntohs(address.v4.sin_port);
    return socket;
}

static rondo_status listen_in(struct listener *listener, struct port_range range) {
    for (int port = range.first; port <= range.last; port++) {
        listener->port = port;
        const int socket = listen_on(listener->address, &listener->port);
        if (socket >= 0) {
            return loop_watch(&listener->watched, socket, EPOLLIN);
        }
        if (errno != EADDRINUSE) {
            break;
        }
    }
    if (range.first == range.last) {
        return fail_errno("cannot listen on TCP port %d", range.first);
    }
    return fail_errno("cannot listen on any TCP port from %d to %d (RONDO_PORTS)", range.first,
                      range.last);
}

static struct listener *find_listener(const union address *address, struct port_range range) {
    for (struct listener *listener = listeners; listener; listener = listener->next) {
        if (listener->fork_generation == fork_generation &&
            memcmp(&listener->address, address, address_length(address)) == 0 &&
            (range.last == 0 || (listener->port >= range.first && listener->port <= range.last))) {
            return listener;
        }
    }
    return NULL;
}

rondo_status listener_open(const struct interfaces *interfaces, const struct settings *settings,
                           int port, struct listener **listener) {
    const union address address = address_to_bind(interfaces);
    const struct port_range range = port ? (struct port_range){port, port} : settings->ports;
    *listener = find_listener(&address, range);
    if (*listener) {
        (*listener)->users++;
        return RONDO_OK;
    }
    RETURN_IF_FAILED(loop_hold());
    struct listener *made = calloc(1, sizeof *made);
    if (!made) {
        loop_release();
        return fail_no_memory("a listener");
    }
    *made = (struct listener){.watched = {.socket = -1, .on_ready = take_call},
                              .address = address,
                              .users = 1,
                              .pause.on_due = resume,
                              .fork_generation = fork_generation,
                              .next = listeners};
    listeners = made;
    const rondo_status status = listen_in(made, range);
    if (status != RONDO_OK) {
        listener_close(made);
        return status;
    }
    *listener = made;
    return RONDO_OK;
}

void listener_close(struct listener *listener) {
    if (!listener || --listener->users > 0) {
        return;
    }
    struct listener **place = &listeners;
    while (*place != listener) {
        place = &(*place)->next;
    }
    *place = listener->next;
    for (struct stranger *stranger = listener->strangers, *next; stranger; stranger = next) {
        next = stranger->next;
        dismiss(stranger);
    }
    timer_stop(&listener->pause);
    loop_close(&listener->watched);
    free(listener);
    loop_release();
}

struct contact listener_contact(const struct listener *listener,
                                const struct interfaces *interfaces, int first) {
    struct contact contact = {.port = (uint16_t)listener->port};
    for (int i = 0; i < interfaces->count; i++) {
        const int index = i < interfaces->nic_count ? (first + i) % interfaces->nic_count : i;
        contact_add(&contact, &interfaces->list[index].address.any);
    }
    return contact;
}
