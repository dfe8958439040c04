#include "rondo/plan/parts.h"

#include "rondo/arguments.h"
#include "util/util.h"

#include <ctype.h>
#include <stdlib.h>
#include <string.h>

enum {
    DEFAULT_RANKS = 4
};

struct host_list {
    int rank_count;
    int hosts[PLAN_MAX_RANKS];
    int rails[PLAN_MAX_RANKS];
};

/* Moves `text` past a number. Returns -1 if there is none, or if it is beyond any rank count. */
static int read_number(const char **text) {
    if (!isdigit((unsigned char)**text)) {
        return -1;
    }
    char *end = NULL;
    const long number = strtol(*text, &end, 10);
    *text = end;
    return number <= PLAN_MAX_RANKS ? (int)number : -1;
}

static bool add_ranks(struct host_list *list, int host, int count) {
    if (host < 0 || count < 1 || count > PLAN_MAX_RANKS - list->rank_count) {
        return false;
    }
    for (int i = 0; i < count; i++) {
        list->hosts[list->rank_count++] = host;
    }
    return true;
}

/* As in 0,1,0,1. */
static bool read_hosts_of_ranks(const char *text, struct host_list *list) {
    while (add_ranks(list, read_number(&text), 1)) {
        if (*text != ',') {
            return *text == '\0';
        }
        text++;
    }
    return false;
}

/* As in 4x8, 3+2 or 2x8+4. */
static bool read_sizes_of_hosts(const char *text, struct host_list *list) {
    for (int host = 0;; text++) {
        int repeats = 1;
        int size = read_number(&text);
        if (*text == 'x') {
            text++;
            repeats = size;
            size = read_number(&text);
        }
        do {
            if (repeats < 1 || !add_ranks(list, host++, size)) {
                return false;
            }
        } while (--repeats > 0);
        if (*text != '+') {
            return *text == '\0';
        }
    }
}

static bool read_text(const struct host_options *options, struct host_list *list) {
    const char *text = options->text;
    if (!(strchr(text, ',') ? read_hosts_of_ranks(text, list) : read_sizes_of_hosts(text, list))) {
        complain("--placement must be like 4x8, 3+2, 0,1,0,1 or interleaved, with at most %d "
                 "ranks, not '%s'",
                 PLAN_MAX_RANKS, text);
        return false;
    }
    if (options->rank_count != 0 && options->rank_count != list->rank_count) {
        complain("--ranks is %d, but --placement has %d", options->rank_count, list->rank_count);
        return false;
    }
    for (int rank = 0; rank < list->rank_count; rank++) {
        if (list->hosts[rank] >= list->rank_count) {
            complain("--placement must number its hosts below the number of ranks, %d, not %d",
                     list->rank_count, list->hosts[rank]);
            return false;
        }
    }
    return true;
}

static bool deal_ranks(const struct host_options *options, bool interleaves,
                       struct host_list *list) {
    const int host_count = max_int(1, options->host_count);
    const int rank_count =
        options->rank_count != 0 ? options->rank_count : max_int(DEFAULT_RANKS, host_count);
    if (interleaves && options->host_count == 0) {
        complain("--placement interleaved needs --hosts");
        return false;
    }
    if (host_count > rank_count) {
        complain("--hosts must be at most the number of ranks, %d, not %d", rank_count, host_count);
        return false;
    }
    for (int rank = 0; rank < rank_count; rank++) {
        add_ranks(list, interleaves ? rank % host_count : rank * host_count / rank_count, 1);
    }
    return true;
}

/* Neighbours on a host share a NIC, as they do behind one PCI switch. */
static bool assign_rails(struct host_list *list, int rail_count) {
    struct placement *plain = NULL;
    if (placement_create(list->rank_count, list->hosts, NULL, &plain) != RONDO_OK) {
        return false;
    }
    for (int rank = 0; rank < list->rank_count; rank++) {
        const int size = placement_host_size(plain, plain->hosts[rank]);
        list->rails[rank] = plain->seats[rank] * rail_count / size;
    }
    free(plain);
    return true;
}

struct placement *parse_placement(const struct host_options *options) {
    static struct host_list list;
    list.rank_count = 0;
    const bool interleaves = options->text && strcmp(options->text, "interleaved") == 0;
    if (options->text && !interleaves ? !read_text(options, &list)
                                      : !deal_ranks(options, interleaves, &list)) {
        return NULL;
    }
    struct placement *placement = NULL;
    if (!assign_rails(&list, max_int(1, options->rail_count)) ||
        placement_create(list.rank_count, list.hosts, list.rails, &placement) != RONDO_OK) {
        complain("%s", rondo_last_error());
        return NULL;
    }
    if (options->host_count != 0 && options->host_count != placement->host_count) {
        complain("--hosts is %d, but --placement has %d", options->host_count,
                 placement->host_count);
        free(placement);
        return NULL;
    }
    placement->is_loopback = options->is_loopback;
    return placement;
}
