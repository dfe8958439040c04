#include "util/doorbell.h"

#include "util/clock.h"

#include <linux/futex.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The exchange and doorbell_arm are sequentially consistent, so this one never misses a sleeper. */
void doorbell_wake(struct doorbell *doorbell) {
    if (atomic_exchange(&doorbell->armed, 0)) {
        syscall(SYS_futex, &doorbell->armed, FUTEX_WAKE, INT32_MAX, NULL, NULL, 0);
    }
}

void doorbell_sleep(struct doorbell *doorbell, int64_t limit) {
    const struct timespec timeout = clock_timespec(limit);
    syscall(SYS_futex, &doorbell->armed, FUTEX_WAIT, 1, &timeout, NULL, 0);
}
