/* What the kernel's routes say. Asking sends nothing. No lock is needed. */
#ifndef RONDO_SOCKET_ROUTING_H
#define RONDO_SOCKET_ROUTING_H

#include "socket/contact.h"

/* The address from which this host would call `peer`. False if there is no route. */
bool routing_find_source(const union address *peer, union address *source);

/* Visits, for each route through a gateway, an address that lies in its direction. */
void routing_visit_gateways(void (*visit)(const union address *toward, void *context),
                            void *context);

#endif
