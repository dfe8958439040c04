/* NCCL's lists of interfaces and cards. The UCX plugin, which links none of Rondo, uses it too. */
#pragma once

#include <stdbool.h>
#include <stdlib.h>
#include <string.h>

enum {
    ANY_PORT = -1
};

/*
 * A list has prefixes, each perhaps with ":PORT". A leading ^ excludes them, and = asks for whole
 * names. An empty list admits everything.
 */
static inline bool name_list_admits(const char *list, const char *name, int port) {
    const bool excludes = *list == '^';
    list += excludes;
    const bool is_exact = *list == '=';
    list += is_exact;
    if (!*list) {
        return true;
    }
    for (; *list; list += strspn(list, ",")) {
        const size_t length = strcspn(list, ":,");
        const bool has_name =
            length > 0 && strncmp(name, list, length) == 0 && (!is_exact || !name[length]);
        const bool has_port =
            port == ANY_PORT || list[length] != ':' || strtol(list + length + 1, NULL, 10) == port;
        if (has_name && has_port) {
            return !excludes;
        }
        list += strcspn(list, ",");
    }
    return excludes;
}
