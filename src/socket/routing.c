#include "socket/routing.h"

#include "util/system.h"
#include "util/util.h"

#include <net/route.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_COLUMNS = 10,
    DISCARD_PORT = 9,
    GLOBAL_UNICAST = 0x20 /* the first byte of IPv6's */
};

bool routing_find_source(const union address *peer, union address *source) {
    union address target = *peer;
    address_set_port(&target, DISCARD_PORT);
    memset(source, 0, sizeof *source);
    socklen_t length = sizeof *source;
    int probe = socket(target.any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0);
    const bool is_found = probe >= 0 && connect(probe, &target.any, address_length(&target)) == 0 &&
                          getsockname(probe, &source->any, &length) == 0;
    descriptor_close(&probe);
    return is_found;
}

static bool has_gateway(const char *flags) {
    return strtoul(flags, NULL, 16) & RTF_GATEWAY;
}

static bool read_v4_route(char *const columns[MOST_COLUMNS], union address *toward) {
    toward->v4 = (struct sockaddr_in){.sin_family = AF_INET,
                                      .sin_addr.s_addr = (uint32_t)strtoul(columns[2], NULL, 16)};
    return has_gateway(columns[3]);
}

/* A gateway's own address is often link-local, so this takes the destination. */
static bool read_v6_route(char *const columns[MOST_COLUMNS], union address *toward) {
    toward->v6 = (struct sockaddr_in6){.sin6_family = AF_INET6};
    struct in6_addr *address = &toward->v6.sin6_addr;
    if (strlen(columns[0]) != 2 * sizeof *address) {
        return false;
    }
    for (size_t i = 0; i < sizeof *address; i++) {
        const char digits[] = {columns[0][2 * i], columns[0][2 * i + 1], '\0'};
        address->s6_addr[i] = (uint8_t)strtoul(digits, NULL, 16);
    }
    if (IN6_IS_ADDR_UNSPECIFIED(address)) {
        address->s6_addr[0] = GLOBAL_UNICAST;
    }
    return has_gateway(columns[8]);
}

static bool split_columns(char *line, char *columns[MOST_COLUMNS]) {
    char *rest = NULL;
    for (int i = 0; i < MOST_COLUMNS; i++) {
        columns[i] = strtok_r(i == 0 ? line : NULL, " \t\n", &rest);
        if (!columns[i]) {
            return false;
        }
    }
    return true;
}

void routing_visit_gateways(void (*visit)(const union address *toward, void *context),
                            void *context) {
    static const struct {
        const char *path;
        bool (*read)(char *const columns[MOST_COLUMNS], union address *toward);
    } tables[] = {{"/proc/thread-self/net/route", read_v4_route},
                  {"/proc/thread-self/net/ipv6_route", read_v6_route}};
    for (size_t i = 0; i < COUNT_OF(tables); i++) {
        FILE *file = fopen(tables[i].path, "re");
        if (!file) {
            continue;
        }
        for (char line[256]; fgets(line, sizeof line, file);) {
            char *columns[MOST_COLUMNS];
            union address toward;
            if (split_columns(line, columns) && tables[i].read(columns, &toward)) {
                visit(&toward, context);
            }
        }
        fclose(file);
    }
}
