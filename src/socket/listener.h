/* Listeners take calls, and pass those who prove a secret to the service that they ask for. */
#pragma once

#include "socket/handshake.h"
#include "socket/interfaces.h"
#include "socket/loop.h"
#include "socket/tcp.h"

#include <stdatomic.h>

struct service {
    struct service_name name;
    uint64_t secret[2];
    struct encryption encryption;
    enum answer_kind (*consider)(struct service *service, const struct caller *caller);
    /* After a welcome. It takes the socket over, and `tls`, which is NULL without encryption. */
    void (*admit)(struct service *service, const struct caller *caller, int socket,
                  struct tls *tls);
    /* May be NULL. False sends a caller away before anything is made of its encryption. */
    bool (*takes_calls)(struct service *service);
    /* May be NULL. For a caller who has the secret, but not the same encryption. */
    void (*on_other_encryption)(struct service *service, const struct caller *caller,
                                const struct tcp_tracker *link, const char *reason);
    /* May be NULL. For a caller who has the name but not the secret, and so may be lying. */
    enum answer_kind (*refuse)(struct service *service, const struct caller *caller);
    /* May be NULL. Set if no descriptor is left for a call that is, or may be, for this service. */
    atomic_bool *lacks_descriptors;

    bool is_open;
    unsigned fork_generation;
    TAILQ_ENTRY(service) in_all;
};

void service_open(struct service *service);

/* Does nothing if it is not open. */
void service_close(struct service *service);

/* Of two with one name, the newer. NULL if there is none. */
struct service *service_find(const struct service_name *name);

struct listener;

/*
 * Shares a listener that suits, or makes one. It holds the network thread. It takes one of the
 * ports of `fixed`, or if that is NULL any that RONDO_PORTS allows.
 */
rondo_status listener_open(const struct interfaces *interfaces, const struct settings *settings,
                           const struct address_list *fixed, struct listener **listener);
void listener_close(struct listener *listener);

/* The list names the interface of index `first` first, and the other NICs in turn. */
struct address_list listener_addresses(const struct listener *listener,
                                       const struct interfaces *interfaces, int first);
