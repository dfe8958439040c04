#include "support/namespaces.h"

#include "support/harness.h"

#include <fcntl.h>
#include <sched.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static int namespaces[128]; /* by name; 0 if there is none */

static bool write_file(const char *path, const char *text) {
    FILE *file = fopen(path, "w");
    if (!file) {
        return false;
    }
    fputs(text, file);
    return fclose(file) == 0;
}

static bool leave_the_real_network(void) {
    if (unshare(CLONE_NEWNET) == 0) {
        return true;
    }
    char users[32];
    char groups[32];
    snprintf(users, sizeof users, "0 %u 1", getuid());
    snprintf(groups, sizeof groups, "0 %u 1", getgid());
    return unshare(CLONE_NEWUSER | CLONE_NEWNET) == 0 &&
           write_file("/proc/self/setgroups", "deny") && write_file("/proc/self/uid_map", users) &&
           write_file("/proc/self/gid_map", groups);
}

static bool succeeds(char name, const char *command) {
    const pid_t child = fork();
    CHECK(child >= 0);
    if (child == 0) {
        CHECK(setns(namespaces[(int)name], CLONE_NEWNET) == 0);
        execl("/bin/sh", "sh", "-ec", "PATH=$PATH:/usr/sbin:/sbin; eval \"$0\"", command, NULL);
        _exit(1);
    }
    int status;
    return waitpid(child, &status, 0) == child && status == 0;
}

void hosts_run(char name, const char *format, ...) {
    char command[1024];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(command, sizeof command, format, arguments);
    va_end(arguments);
    CHECK_THAT(succeeds(name, command), "this failed: %s", command);
}

void hosts_enter(char name) {
    CHECK(setns(namespaces[(int)name], CLONE_NEWNET) == 0);
}

/* Addresses are usable at once without the search for duplicates. */
static void keep_namespace(char name) {
    namespaces[(int)name] = open("/proc/thread-self/ns/net", O_RDONLY);
    CHECK(namespaces[(int)name] > 0);
    write_file("/proc/sys/net/ipv6/conf/default/accept_dad", "0");
}

static bool is_first_use(const char *names, const char *name) {
    return strchr(names, *name) == name;
}

/* The kernel may take a second to act on a link that has come up, and drops packets meanwhile. */
static void await_link(char name, const char *stem, int number) {
    hosts_run(name, "until ip link show %s%d | grep -q 'state UP'; do sleep 0.01; done", stem,
              number);
}

static void plug_in(char name, int nic) {
    const int number = name - '0';
    hosts_run(SWITCH,
              "printf '%%s\\n' 'link add %s%d type veth peer name eth%d netns /proc/self/fd/%d' "
              "'link set %s%d master switch%d up' | ip -batch -",
              nic ? "second" : "port", number, nic, namespaces[(int)name], nic ? "second" : "port",
              number, nic);
    hosts_run(name,
              "printf '%%s\\n' 'link set lo up' 'address add 10.%d.0.%d/24 dev eth%d' "
              "'address add fd%d::%d/64 dev eth%d' 'link set eth%d up' | ip -batch -",
              77 + nic, number + 1, nic, 77 + nic, number + 1, nic, nic);
    await_link(name, "eth", nic);
    await_link(SWITCH, nic ? "second" : "port", number);
    await_link(SWITCH, "switch", nic);
}

void hosts_make(const char *names) {
    if (!leave_the_real_network()) {
        test_skip("it may not make a network namespace");
    }
    keep_namespace(SWITCH);
    if (!succeeds(SWITCH, "ip link set lo up; ip link add switch0 up type bridge; "
                          "ip address add 10.77.0.254/24 dev switch0; "
                          "ip address add fd77::254/64 dev switch0")) {
        test_skip("it needs the ip command, bridges and IPv6");
    }
    unsetenv("NCCL_SOCKET_IFNAME");
    setenv("RONDO_NETWORK", "1", 1);
    for (const char *name = names; *name; name++) {
        if (is_first_use(names, name)) {
            CHECK(*name >= '0' && unshare(CLONE_NEWNET) == 0);
            keep_namespace(*name);
            hosts_enter(SWITCH);
            plug_in(*name, 0);
        }
    }
}

void hosts_add_second_nics(const char *names) {
    hosts_run(SWITCH, "ip link add switch1 up type bridge");
    for (const char *name = names; *name; name++) {
        if (is_first_use(names, name)) {
            plug_in(*name, 1);
        }
    }
}

uint64_t hosts_bytes_sent(const char *interface) {
    enum {
        COLUMNS_BEFORE = 8
    };
    FILE *file = fopen("/proc/thread-self/net/dev", "r");
    CHECK(file);
    char line[512];
    char *next = NULL;
    while (!next && fgets(line, sizeof line, file)) {
        next = strstr(line, interface);
    }
    fclose(file);
    CHECK_THAT(next, "there is no %s", interface);
    next += strlen(interface) + 1;
    for (int column = 0; column < COLUMNS_BEFORE; column++) {
        strtoull(next, &next, 10);
    }
    return strtoull(next, NULL, 10);
}
