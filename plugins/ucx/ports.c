#include "ports.h"

#include "config/name_list.h"

#include <dirent.h>
#include <ifaddrs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum {
    MOST_PORTS_ON_A_CARD = 8,
    LINE_BYTES = 64,
    DEFAULT_MEGABITS = 10000
};

/* The line is empty if there is no such file. */
static void read_line(const char *folder, const char *name, char line[LINE_BYTES]) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    FILE *file = fopen(path, "re");
    if (!file || !fgets(line, LINE_BYTES, file)) {
        line[0] = '\0';
    }
    if (file) {
        fclose(file);
    }
}

static void find_pci_path(const char *folder, struct port *port) {
    char path[2 * PATH_MAX];
    snprintf(path, sizeof path, "%s/device", folder);
    if (!realpath(path, port->pci_path)) {
        port->pci_path[0] = '\0';
    }
}

/* It is written as "0c42:a103:0016:054c". */
static uint64_t read_guid(const char *card) {
    char line[LINE_BYTES];
    read_line(card, "sys_image_guid", line);
    uint64_t guid = 0;
    char *rest = NULL;
    for (char *part = strtok_r(line, ":", &rest); part; part = strtok_r(NULL, ":", &rest)) {
        guid = guid << 16 | strtoul(part, NULL, 16);
    }
    return guid;
}

static bool read_port(const char *folder, const char *card_name, int number, struct port *port) {
    char card[PATH_MAX];
    char own[PATH_MAX + 32];
    char line[LINE_BYTES];
    snprintf(card, sizeof card, "%s/%s", folder, card_name);
    snprintf(own, sizeof own, "%s/ports/%d", card, number);
    read_line(own, "state", line);
    if (strcmp(line, "4: ACTIVE\n") != 0) {
        return false;
    }
    /* Cards of other kinds, such as EFA, have plugins of their own. */
    read_line(own, "link_layer", line);
    if (strcmp(line, "InfiniBand\n") != 0 && strcmp(line, "Ethernet\n") != 0) {
        return false;
    }
    read_line(own, "rate", line);
    port->megabits = (int)strtol(line, NULL, 10) * 1000;
    port->number = number;
    port->guid = read_guid(card);
    snprintf(port->name, sizeof port->name, "%s:%d", card_name, number);
    find_pci_path(card, port);
    return true;
}

int ports_list(const char *folder, struct port *ports, int most) {
    struct dirent **cards = NULL;
    const int card_count = scandir(folder, &cards, NULL, versionsort);
    const char *allowed = getenv("NCCL_IB_HCA");
    int count = 0;
    for (int i = 0; i < card_count; i++) {
        const char *name = cards[i]->d_name;
        for (int number = 1; number <= MOST_PORTS_ON_A_CARD && count < most; number++) {
            count += name_list_admits(allowed ? allowed : "", name, number) &&
                     read_port(folder, name, number, &ports[count]);
        }
        free(cards[i]);
    }
    free(cards);
    return count;
}

static bool is_usable(const struct ifaddrs *entry) {
    if (!entry->ifa_addr || !(entry->ifa_flags & IFF_RUNNING)) {
        return false;
    }
    const union socket_address *address = (const union socket_address *)entry->ifa_addr;
    const char *family = getenv("NCCL_SOCKET_FAMILY");
    if (address->any.sa_family == AF_INET) {
        return !(family && strcmp(family, "AF_INET6") == 0);
    }
    return address->any.sa_family == AF_INET6 && !(family && strcmp(family, "AF_INET") == 0) &&
           !IN6_IS_ADDR_LINKLOCAL(&address->v6.sin6_addr);
}

static bool find_interface(const struct ifaddrs *entry, const char *list, struct interface *found) {
    for (; entry; entry = entry->ifa_next) {
        if (is_usable(entry) && name_list_admits(list, entry->ifa_name, ANY_PORT)) {
            const bool is_v4 = entry->ifa_addr->sa_family == AF_INET;
            snprintf(found->name, sizeof found->name, "%s", entry->ifa_name);
            memcpy(&found->address, entry->ifa_addr,
                   is_v4 ? sizeof found->address.v4 : sizeof found->address.v6);
            return true;
        }
    }
    return false;
}

bool interface_choose(struct interface *chosen) {
    struct ifaddrs *entries = NULL;
    if (getifaddrs(&entries) != 0) {
        return false;
    }
    const char *list = getenv("NCCL_SOCKET_IFNAME");
    const char *gloos = getenv("GLOO_SOCKET_IFNAME");
    char whole_names[LINE_MAX];
    if ((!list || !*list) && gloos && *gloos) {
        snprintf(whole_names, sizeof whole_names, "=%s", gloos);
        list = whole_names;
    }
    const bool is_found = list && *list ? find_interface(entries, list, chosen)
                                        : find_interface(entries, "ib", chosen) ||
                                              find_interface(entries, "^docker,virbr,lo", chosen) ||
                                              find_interface(entries, "", chosen);
    freeifaddrs(entries);
    return is_found;
}

void port_of_interface(const struct interface *interface, struct port *port) {
    char folder[PATH_MAX];
    char line[LINE_BYTES];
    snprintf(folder, sizeof folder, "/sys/class/net/%s", interface->name);
    read_line(folder, "speed", line);
    const long megabits = strtol(line, NULL, 10);
    *port = (struct port){.megabits = megabits > 0 ? (int)megabits : DEFAULT_MEGABITS};
    snprintf(port->name, sizeof port->name, "%s", interface->name);
    find_pci_path(folder, port);
}

/* A lane reads "lane[1]: 0:tcp/lo.0 md[0] -> md[0]/tcp/sysdev[255] rma_bw#0 am wireup". */
void port_report_transports(struct port *port, char *description) {
    char transports[sizeof port->transports] = "";
    bool has_tcp = false;
    for (char *line; (line = strsep(&description, "\n"));) {
        char lane[128];
        const bool carries_data = strstr(line, " am") || strstr(line, "_bw");
        if (carries_data && sscanf(line, "# lane[%*d]: %*d:%127s", lane) == 1 &&
            strrchr(lane, '.')) {
            *strrchr(lane, '.') = '\0';
            const size_t used = strlen(transports);
            snprintf(transports + used, sizeof transports - used, "%s%s", used ? ", " : "", lane);
            has_tcp |= strncmp(lane, "tcp/", 4) == 0;
        }
    }
    if (strcmp(transports, port->transports) == 0) {
        return;
    }
    memcpy(port->transports, transports, sizeof transports);
    if (has_tcp && port->number != 0) {
        report(NET_LOG_WARN,
               "UCX chose %s for the RDMA port %s, so data goes over TCP. Check UCX_TLS, and that "
               "`ucx_info -d` lists the port on both hosts",
               transports, port->name);
    } else {
        report(NET_LOG_INFO, "UCX chose %s for %s", transports, port->name);
    }
}
