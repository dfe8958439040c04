#include "socket/listener.h"

#include "socket/discovery.h"
#include "socket/tcp.h"
#include "util/descriptors.h"
#include "util/log.h"
#include "util/process.h"
#include "util/system.h"
#include "util/timeouts.h"
#include "util/util.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    /* Past this the oldest is sent away. If it was a true peer, it calls again. */
    MOST_INCOMING = 128
};

/* An accepted connection whose caller has yet to prove anything. */
struct incoming {
    struct watched watched;
    struct listener *listener;
    struct timer expiry;
    struct handshake handshake;
    size_t received;
    struct tls *tls;              /* NULL until it is called for */
    struct encryption encryption; /* that of `tls` */
    TAILQ_ENTRY(incoming) in_listener;
};

struct listen_socket {
    struct watched watched;
    struct listener *listener;
};

struct listener {
    /*
     * The first takes calls on any interface. Each of the others is bound to an interface that the
     * routes would pass over, so that calls which come in by it are answered by it.
     */
    struct listen_socket sockets[1 + MOST_ADDRESSES];
    int socket_count;
    struct responder responder;
    struct interfaces interfaces;
    union address address; /* as it was asked for, without a port */
    int port;
    int users;
    struct timer pause;
    int64_t lacks_descriptors_since; /* 0 while it can accept */
    bool is_on_reserve;
    TAILQ_HEAD(, incoming) all_incoming; /* oldest first */
    int incoming_count;
    unsigned fork_generation;
    TAILQ_ENTRY(listener) in_all;
};

static TAILQ_HEAD(, service) services = TAILQ_HEAD_INITIALIZER(services); /* newest first */
static TAILQ_HEAD(, listener) listeners = TAILQ_HEAD_INITIALIZER(listeners);

void service_open(struct service *service) {
    service->is_open = true;
    service->fork_generation = fork_generation;
    TAILQ_INSERT_HEAD(&services, service, in_all);
}

void service_close(struct service *service) {
    if (service->is_open) {
        service->is_open = false;
        TAILQ_REMOVE(&services, service, in_all);
    }
}

struct service *service_find(const struct service_name *name) {
    struct service *service;
    TAILQ_FOREACH(service, &services, in_all) {
        if (service->fork_generation == fork_generation &&
            memcmp(&service->name, name, sizeof *name) == 0) {
            return service;
        }
    }
    return NULL;
}

static void tell_of_lack(const struct service *service) {
    if (service->lacks_descriptors && service->fork_generation == fork_generation) {
        atomic_store(service->lacks_descriptors, true);
    }
}

static void drop(struct incoming *incoming) {
    TAILQ_REMOVE(&incoming->listener->all_incoming, incoming, in_listener);
    incoming->listener->incoming_count--;
    timer_stop(&incoming->expiry);
    tls_free(&incoming->tls);
    loop_close(&incoming->watched);
    if (incoming->listener->is_on_reserve) {
        incoming->listener->is_on_reserve = !reserve_fill();
    }
    free(incoming);
}

static void expire(struct timer *timer) {
    drop(CONTAINER_OF(timer, struct incoming, expiry));
}

/* A call that came in by another interface is answered by the routes. */
static void warn_if_unbound(const struct listener *listener, int socket) {
    int bound_to = 0;
    socklen_t length = sizeof bound_to;
    if (listener->socket_count == 1 ||
        getsockopt(socket, SOL_SOCKET, SO_BINDTOIFINDEX, &bound_to, &length) != 0 || bound_to) {
        return;
    }
    union address peer = {.v6 = {0}};
    length = sizeof peer;
    getpeername(socket, &peer.any, &length);
    address_unmap(&peer);
    const struct interface *named = interfaces_choose(&listener->interfaces, &peer, true);
    if (named) {
        interface_warn_of_fallback(named);
    }
}

/* Whether a connection stays after start-up. If calls for a link cross, the other one does. */
static bool lasts(const struct service *service, uint64_t answer_kind) {
    return (service->name.kind != SERVICE_ROOT && answer_kind == ANSWER_WELCOME) ||
           (service->name.kind == SERVICE_LINKS && answer_kind == ANSWER_CROSSED);
}

/* The service that the caller has asked for, if it has proved that one's secret. */
static struct service *find_proven(const struct handshake *handshake) {
    struct service *service = service_find(&handshake->hello.service);
    return service && handshake_is_proven(handshake, handshake->hello.proof, service->secret)
               ? service
               : NULL;
}

static bool send_answer(const struct incoming *incoming, const struct handshake *handshake) {
    return incoming->tls ? tls_answer(incoming->tls, &handshake->answer, sizeof handshake->answer)
                         : handshake_send(incoming->watched.socket, &handshake->answer,
                                          sizeof handshake->answer);
}

/*
 * `service` is NULL unless the caller has proved all that it asks for. It has the socket before the
 * lock is released, and so before this thread can hear any later news of the caller.
 */
static void answer(struct incoming *incoming, struct service *service) {
    struct handshake handshake = incoming->handshake;
    if (service) {
        handshake.answer.kind = service->consider(service, &handshake.hello.caller);
        if (handshake.answer.kind != ANSWER_ABSENT) {
            handshake_prove(&handshake, handshake.answer.proof, service->secret);
        }
    }
    const bool is_admitted =
        send_answer(incoming, &handshake) && service && handshake.answer.kind == ANSWER_WELCOME;
    struct tls *tls = incoming->tls;
    incoming->tls = is_admitted ? NULL : tls;
    const int socket = is_admitted ? loop_hand_over(&incoming->watched) : -1;
    if (is_admitted && service->name.kind == SERVICE_LINKS) {
        warn_if_unbound(incoming->listener, socket);
    }
    const struct listener *listener = incoming->listener;
    drop(incoming);
    if (service && listener->is_on_reserve && lasts(service, handshake.answer.kind)) {
        tell_of_lack(service);
    }
    if (is_admitted) {
        service->admit(service, &handshake.hello.caller, socket, tls);
    }
}

static void tell_of_other_encryption(const struct incoming *incoming, struct service *service,
                                     const char *reason) {
    if (service && service->on_other_encryption) {
        struct tcp_tracker link;
        tcp_tracker_start(&link, incoming->watched.socket, 0);
        service->on_other_encryption(service, &incoming->handshake.hello.caller, &link, reason);
    }
}

/* The service may have closed meanwhile, and another taken its name. */
static void continue_tls(struct watched *watched) {
    struct incoming *incoming = CONTAINER_OF(watched, struct incoming, watched);
    const bool is_done = tls_shake_hands(incoming->tls);
    const int error = is_done ? 0 : errno;
    if (error == EAGAIN) {
        return;
    }
    struct service *service = find_proven(&incoming->handshake);
    if (service &&
        memcmp(&service->encryption, &incoming->encryption, sizeof service->encryption) != 0) {
        service = NULL;
    }
    if (is_done) {
        answer(incoming, service);
        return;
    }
    if (error == TLS_ERROR) {
        tell_of_other_encryption(incoming, service, TLS_KEYS_DIFFER);
    }
    drop(incoming);
}

/* For a caller who has proved the secret, if either end encrypts. */
static void agree_on_encryption(struct incoming *incoming, struct service *service) {
    struct handshake handshake = incoming->handshake;
    const int socket = incoming->watched.socket;
    const bool both_encrypt =
        service->encryption.is_on && handshake.hello.caller.protection == CALL_WITH_TLS;
    handshake.answer.kind = both_encrypt ? ANSWER_START_TLS : ANSWER_ONE_ENCRYPTS;
    handshake_prove(&handshake, handshake.answer.proof, service->secret);
    if (!both_encrypt) {
        tell_of_other_encryption(incoming, service, ONLY_ONE_ENCRYPTS);
    }
    if (send_answer(incoming, &handshake) && both_encrypt) {
        incoming->encryption = service->encryption;
        incoming->watched.on_ready = continue_tls;
        incoming->tls =
            handshake_start_tls(&handshake, socket, false, service->secret, &service->encryption);
    }
    if (!incoming->tls) {
        drop(incoming);
    }
}

static void take_notice(struct incoming *incoming) {
    struct handshake *handshake = &incoming->handshake;
    struct service *service = service_find(&handshake->hello.service);
    if (service && service->encryption.is_on) {
        uint64_t secret[2] = {service->secret[0], service->secret[1]};
        if (handshake_mix_in_key(secret, &service->encryption) &&
            handshake_is_proven(handshake, handshake->hello.proof, secret) &&
            service->consider(service, &handshake->hello.caller) == ANSWER_CROSSED) {
            handshake->answer.kind = ANSWER_CROSSED;
            handshake_prove(handshake, handshake->answer.proof, secret);
        }
    }
    answer(incoming, NULL);
}

static void take_hello(struct incoming *incoming) {
    struct handshake *handshake = &incoming->handshake;
    struct service *service = find_proven(handshake);
    if (handshake->hello.caller.protection == CALL_IS_NOTICE) {
        take_notice(incoming);
    } else if (!service) {
        struct service *named = service_find(&handshake->hello.service);
        if (named && named->refuse) {
            handshake->answer.kind = named->refuse(named, &handshake->hello.caller);
        }
        answer(incoming, NULL);
    } else if (!service->encryption.is_on &&
               handshake->hello.caller.protection == CALL_IN_THE_CLEAR) {
        answer(incoming, service);
    } else if (service->takes_calls && !service->takes_calls(service)) {
        answer(incoming, NULL);
    } else {
        agree_on_encryption(incoming, service);
    }
}

static void read_hello(struct watched *watched) {
    struct incoming *incoming = CONTAINER_OF(watched, struct incoming, watched);
    struct handshake *handshake = &incoming->handshake;
    const enum progress progress = handshake_receive(watched->socket, &handshake->hello,
                                                     sizeof handshake->hello, &incoming->received);
    const bool is_junk = incoming->received >= sizeof handshake->hello.magic &&
                         handshake->hello.magic != HANDSHAKE_MAGIC;
    if (progress == PROGRESS_FAILED || is_junk) {
        drop(incoming);
    } else if (progress == PROGRESS_COMPLETE) {
        take_hello(incoming);
    }
}

static void challenge(struct listener *listener, int socket) {
    struct incoming *incoming = calloc(1, sizeof *incoming);
    if (!incoming) {
        close(socket);
        return;
    }
    TAILQ_INSERT_TAIL(&listener->all_incoming, incoming, in_listener);
    listener->incoming_count++;
    incoming->listener = listener;
    incoming->watched.on_ready = read_hello;
    incoming->expiry.on_due = expire;
    timer_start(&incoming->expiry, HANDSHAKE_TIMEOUT);

    struct handshake *handshake = &incoming->handshake;
    handshake->challenge.magic = HANDSHAKE_MAGIC;
    tcp_configure(socket);
    if (loop_watch(&incoming->watched, socket, EPOLLIN) != RONDO_OK ||
        random_bytes(handshake->challenge.nonce, sizeof handshake->challenge.nonce) != RONDO_OK ||
        !handshake_send(socket, &handshake->challenge, sizeof handshake->challenge)) {
        drop(incoming);
    }
}

static void resume(struct timer *timer) {
    const struct listener *listener = CONTAINER_OF(timer, struct listener, pause);
    for (int i = 0; i < listener->socket_count; i++) {
        loop_set_events(&listener->sockets[i].watched, EPOLLIN);
    }
}

/*
 * Only the caller can say which service it wants, or prove that it is a peer at all. So the reserve
 * is spent on hearing it. Without one, any service may be waiting for the call.
 */
static void note_lack_of_descriptors(struct listener *listener) {
    const int64_t now = clock_now();
    if (listener->lacks_descriptors_since == 0) {
        listener->lacks_descriptors_since = now;
    }
    if (now - listener->lacks_descriptors_since < DESCRIPTORS_AWAITED_FOR) {
        return;
    }
    listener->is_on_reserve = true;
    if (reserve_release()) {
        return;
    }
    const struct service *service;
    TAILQ_FOREACH(service, &services, in_all) {
        tell_of_lack(service);
    }
}

static void take_call(struct watched *watched) {
    struct listener *listener = CONTAINER_OF(watched, struct listen_socket, watched)->listener;
    const int socket = accept4(watched->socket, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC);
    if (socket >= 0) {
        listener->lacks_descriptors_since = 0;
        challenge(listener, socket);
        if (listener->incoming_count > MOST_INCOMING) {
            drop(TAILQ_FIRST(&listener->all_incoming));
        }
    } else if (is_lack_of_descriptors(errno) || errno == ENOBUFS || errno == ENOMEM) {
        log_once(LOG_WARN, "cannot take a connection: %s", strerror(errno));
        if (is_lack_of_descriptors(errno)) {
            note_lack_of_descriptors(listener);
        }
        loop_set_events(watched, 0);
        timer_start(&listener->pause, ACCEPT_RETRY_AFTER);
    }
}

/* A lone address is bound as it is, so that naming one interface keeps the others closed. */
static union address address_to_bind(const struct interfaces *interfaces) {
    union address address;
    memset(&address, 0, sizeof address);
    address.any.sa_family = interfaces->takes_v6 ? AF_INET6 : AF_INET;
    return interfaces->count == 1 && !interfaces->takes_other ? interfaces->list[0].address
                                                              : address;
}

static int listen_on(union address address, const struct interface *only, int *port) {
    int socket = tcp_new(address.any.sa_family);
    if (socket < 0) {
        return -1;
    }
    socket_set_option(socket, SOL_SOCKET, SO_REUSEADDR, true);
    if (address.any.sa_family == AF_INET6) {
        socket_set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, false);
    }
    socket_set_option(socket, SOL_SOCKET, SO_REUSEPORT, only != NULL);
    address_set_port(&address, *port);
    socklen_t length = address_length(&address);
    if ((only && !interface_bind(only, socket)) || bind(socket, &address.any, length) != 0 ||
        listen(socket, SOMAXCONN) != 0 || getsockname(socket, &address.any, &length) != 0) {
        const int error = errno;
        descriptor_close(&socket);
        errno = error;
        return -1;
    }
    *port = ntohs(address.v4.sin_port);
    return socket;
}

static rondo_status add_socket(struct listener *listener, int socket) {
    struct listen_socket *listen_socket = &listener->sockets[listener->socket_count++];
    *listen_socket = (struct listen_socket){.watched = {.socket = -1, .on_ready = take_call},
                                            .listener = listener};
    return loop_watch(&listen_socket->watched, socket, EPOLLIN);
}

/* True for only one of an interface's addresses. */
static bool needs_socket(const struct interfaces *interfaces, int index) {
    const struct interface *list = interfaces->list;
    for (int i = 0; i < index; i++) {
        if (list[i].is_shadowed && strcmp(list[i].name, list[index].name) == 0) {
            return false;
        }
    }
    return list[index].is_shadowed;
}

static bool is_served(const struct service_name *name) {
    return service_find(name) != NULL;
}

/* The first socket shares its port only once it has it, so no two listeners get the same one. */
static rondo_status open_sockets(struct listener *listener, int first) {
    const struct interfaces *interfaces = &listener->interfaces;
    RETURN_IF_FAILED(add_socket(listener, first));
    for (int i = 0; i < interfaces->count; i++) {
        if (!needs_socket(interfaces, i)) {
            continue;
        }
        socket_set_option(first, SOL_SOCKET, SO_REUSEPORT, true);
        const int socket = listen_on(listener->address, &interfaces->list[i], &listener->port);
        if (socket >= 0) {
            RETURN_IF_FAILED(add_socket(listener, socket));
        } else if (errno != EPERM) {
            return fail_errno("cannot listen on %s", interfaces->list[i].name);
        }
    }
    if (interfaces->is_partial) {
        union address address = listener->address;
        address_set_port(&address, listener->port);
        responder_open(&listener->responder, &address);
    }
    return RONDO_OK;
}

/* The ports that a listener may take, in the order in which it tries them. */
struct ports {
    const struct address_list *fixed;
    struct port_range range;
    int reserved; /* NCCL_COMM_ID's, which rank 0 may yet want */
};

static int count_ports(const struct ports *ports) {
    return 1 + (ports->fixed ? ports->fixed->spare_ports : ports->range.last - ports->range.first);
}

static int port_at(const struct ports *ports, int index) {
    return ports->fixed ? address_list_port(ports->fixed, index) : ports->range.first + index;
}

static bool has_port(const struct ports *ports, int port) {
    for (int i = 0; i < count_ports(ports); i++) {
        if (port_at(ports, i) == port || port_at(ports, i) == 0) {
            return true;
        }
    }
    return false;
}

static rondo_status listen_in(struct listener *listener, const struct ports *ports) {
    const int count = count_ports(ports);
    for (int i = 0; i < count; i++) {
        listener->port = port_at(ports, i);
        if (count > 1 && listener->port == ports->reserved) {
            continue;
        }
        const int socket = listen_on(listener->address, NULL, &listener->port);
        if (socket >= 0) {
            return open_sockets(listener, socket);
        }
        if (errno != EADDRINUSE) {
            break;
        }
    }
    if (count == 1) {
        return fail_errno("cannot listen on TCP port %d", port_at(ports, 0));
    }
    if (ports->fixed) {
        return fail_errno("cannot listen on TCP port %d, or on any of the %d that may replace it",
                          port_at(ports, 0), count - 1);
    }
    return fail_errno("cannot listen on any TCP port from %d to %d (RONDO_PORTS)",
                      ports->range.first, ports->range.last);
}

static struct listener *find_listener(const union address *address,
                                      const struct interfaces *interfaces,
                                      const struct ports *ports) {
    struct listener *listener;
    TAILQ_FOREACH(listener, &listeners, in_all) {
        if (listener->fork_generation == fork_generation &&
            memcmp(&listener->address, address, address_length(address)) == 0 &&
            strcmp(listener->interfaces.filter.names, interfaces->filter.names) == 0 &&
            listener->interfaces.is_partial == interfaces->is_partial &&
            has_port(ports, listener->port)) {
            return listener;
        }
    }
    return NULL;
}

rondo_status listener_open(const struct interfaces *interfaces, const struct settings *settings,
                           const struct address_list *fixed, struct listener **listener) {
    const union address address = address_to_bind(interfaces);
    const struct ports ports = {.fixed = fixed,
                                .range = settings->ports,
                                .reserved = fixed ? 0 : address_port_in(settings->comm_id)};
    *listener = find_listener(&address, interfaces, &ports);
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
    *made = (struct listener){.responder = {.watched.socket = -1, .is_here = is_served},
                              .interfaces = *interfaces,
                              .address = address,
                              .users = 1,
                              .pause.on_due = resume,
                              .fork_generation = fork_generation};
    TAILQ_INIT(&made->all_incoming);
    TAILQ_INSERT_HEAD(&listeners, made, in_all);
    reserve_hold();
    const rondo_status status = listen_in(made, &ports);
    if (status != RONDO_OK) {
        listener_close(made);
        return status;
    }
    reserve_fill();
    *listener = made;
    return RONDO_OK;
}

void listener_close(struct listener *listener) {
    if (!listener || --listener->users > 0) {
        return;
    }
    TAILQ_REMOVE(&listeners, listener, in_all);
    FOR_EACH_REMOVABLE(struct incoming, incoming, &listener->all_incoming, in_listener) {
        drop(incoming);
    }
    timer_stop(&listener->pause);
    for (int i = 0; i < listener->socket_count; i++) {
        loop_close(&listener->sockets[i].watched);
    }
    loop_close(&listener->responder.watched);
    free(listener);
    reserve_drop();
    loop_release();
}

struct address_list listener_addresses(const struct listener *listener,
                                       const struct interfaces *interfaces, int first) {
    struct address_list address_list = {.port = (uint16_t)listener->port,
                                        .is_partial = interfaces->is_partial};
    if (interfaces->public_address.any.sa_family) {
        address_list_add(&address_list, &interfaces->public_address.any);
    }
    for (int i = 0; i < interfaces->count; i++) {
        const int index = i < interfaces->nic_count ? (first + i) % interfaces->nic_count : i;
        address_list_add(&address_list, &interfaces->list[index].address.any);
    }
    return address_list;
}
