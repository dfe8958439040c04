#include "util/doorbell.h"

#include "util/clock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The exchange and bell_arm are sequentially consistent, so this one never misses a sleeper. */
void bell_wake(struct bell *bell) {
    if (atomic_exchange(&bell->armed, 0)) {
        syscall(SYS_futex, &bell->armed, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
    }
}

void bell_sleep(struct bell *bell, int64_t limit) {
    const struct timespec timeout = clock_timespec(limit);
    syscall(SYS_futex, &bell->armed, FUTEX_WAIT, 1, &timeout, NULL, 0);
}
