#include "trace/guard.h"

#include <errno.h>
#include <signal.h>
#include <stdint.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Written before the handler is installed, and never again. */
static struct {
    uintptr_t start;
    size_t bytes;
    guard_repair *repair;
    struct sigaction previous;
} guard;

/* Putting the program's action back, and not calling it, keeps its flags and its mask in force. */
static void pass_on(siginfo_t *info) {
    sigaction(SIGBUS, &guard.previous, NULL);
    const bool recurs = info->si_code > 0 && info->si_code <= BUS_MCEERR_AR;
    if (!recurs) {
        syscall(SYS_rt_tgsigqueueinfo, getpid(), gettid(), SIGBUS, info);
    }
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    (void)number;
    (void)context;
    const int saved_errno = errno;
    const bool is_ours = info->si_code > 0 && (uintptr_t)info->si_addr - guard.start < guard.bytes;
    if (!is_ours || !guard.repair()) {
        pass_on(info);
    }
    errno = saved_errno;
}

void guard_install(const void *start, size_t bytes, guard_repair *repair) {
    if (guard.repair) {
        return;
    }
    guard.start = (uintptr_t)start;
    guard.bytes = bytes;
    guard.repair = repair;
    sigaction(SIGBUS, NULL, &guard.previous);
    const struct sigaction action = {.sa_sigaction = on_bus_error,
                                     .sa_flags = SA_SIGINFO | SA_ONSTACK | SA_RESTART};
    sigaction(SIGBUS, &action, NULL);
}

bool guard_is_in_place(void) {
    struct sigaction action;
    return sigaction(SIGBUS, NULL, &action) == 0 && action.sa_sigaction == on_bus_error;
}

void guard_this_thread(void) {
    sigset_t bus_error;
    sigemptyset(&bus_error);
    sigaddset(&bus_error, SIGBUS);
    pthread_sigmask(SIG_UNBLOCK, &bus_error, NULL);
}
