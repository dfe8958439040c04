/*
 * Test hosts: network namespaces on one switch, which go when the test case's processes do. Host
 * 'N' has eth0, with 10.77.0.<N+1> and fd77::<N+1>. The case's own process is on the switch, at
 * .254.
 */
#pragma once

#include <stdint.h>

enum {
    SWITCH = 0 /* in place of a host's name */
};

/*
 * One host for each different character, as in a job's `hosts`: '0' and those after it. It skips
 * the test where namespaces may not be made.
 */
void hosts_make(const char *names);

/* For a job's `enter_host`. */
void hosts_enter(char name);

/* Runs a shell command there, which must succeed. The switch's end of eth0 is "port<N>". */
void hosts_run(char name, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Gives every host eth1, on a second switch, with 10.78.0.<N+1>. */
void hosts_add_second_nics(const char *names);

/* On an interface of the calling process's host. */
uint64_t hosts_bytes_sent(const char *interface);
