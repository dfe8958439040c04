#include "util/process.h"

#include "util/hash_table.h"
#include "util/system.h"

#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

uint64_t process_machine(void) {
    char boot_id[64];
    return file_read_start("/proc/sys/kernel/random/boot_id", boot_id, sizeof boot_id)
               ? hash_bytes(0, boot_id, strlen(boot_id))
               : 0;
}

bool process_owns_proc(void) {
    char self[32] = "";
    return readlink("/proc/self", self, sizeof self - 1) > 0 && strtol(self, NULL, 10) == getpid();
}

static uint64_t find_scope(void) {
    const uint64_t machine = process_machine();
    struct stat pid_namespace;
    if (process_owns_proc() && machine != 0 && stat("/proc/self/ns/pid", &pid_namespace) == 0) {
        return hash_bytes(pid_namespace.st_ino, &machine, sizeof machine);
    }
    return 0;
}

/* Only a fork changes it. Ranks that wait during start-up ask for it at every look. */
static _Atomic uint64_t own_scope;

struct process process_self(void) {
    struct process self = {.scope = atomic_load(&own_scope), .pid = getpid()};
    if (self.scope == 0) {
        self.scope = find_scope();
        atomic_store(&own_scope, self.scope);
    }
    return self;
}

/* A zombie with other threads is a live process whose main thread has returned. */
static bool is_zombie(int64_t pid) {
    char path[64];
    char status[4096];
    snprintf(path, sizeof path, "/proc/%lld/status", (long long)pid);
    return file_read_start(path, status, sizeof status) && strstr(status, "\nState:\tZ") &&
           strstr(status, "\nThreads:\t1\n");
}

bool process_has_ended(const struct process *process) {
    if (process->scope == 0 || process->pid <= 0 || process->scope != process_self().scope ||
        process->pid == getpid()) {
        return false;
    }
    return (kill((pid_t)process->pid, 0) != 0 && errno == ESRCH) || is_zombie(process->pid);
}

unsigned fork_generation;

static void enter_child(void) {
    fork_generation++;
    atomic_store(&own_scope, 0);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, enter_child);
}
