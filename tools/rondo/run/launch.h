/* Starts a job's processes, and sees that none outlives a failure or the launcher. */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

struct job {
    int process_count;
    const char *noun;  /* what messages call a process */
    int grace_seconds; /* between SIGTERM and SIGKILL */
    /* Runs in each new process, and gives its exit status. */
    int (*main)(int index, void *context);
    void *context;
};

/*
 * Gives 0, or the status of the first process to fail: 128 + N for signal N. The caller has no
 * other threads, and exits afterwards.
 */
int launch(const struct job *job);

/* As fork, and the child gets `death_signal` when this process ends. It complains if it fails. */
pid_t fork_dependant(int death_signal);

bool descends_from(pid_t pid, pid_t ancestor);
