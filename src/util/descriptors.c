#include "util/descriptors.h"

#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <unistd.h>

enum {
    /* For two local sockets, shared memory, the network thread and a connection to the root. */
    RESERVE_SIZE = 8
};

struct spares {
    int count;
    int list[RESERVE_SIZE];
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct spares reserve;
static int holders;

static void close_spares(struct spares *spares) {
    while (spares->count > 0) {
        close(spares->list[--spares->count]);
    }
}

/* Any other failure, as in a sandbox that has no eventfd, says nothing about descriptors. */
static bool open_spares(struct spares *spares, int count) {
    while (spares->count < count) {
        const int spare = eventfd(0, EFD_CLOEXEC);
        if (spare < 0) {
            const bool is_lacking = is_lack_of_descriptors(errno);
            close_spares(spares);
            return !is_lacking;
        }
        spares->list[spares->count++] = spare;
    }
    return true;
}

bool descriptors_are_free(int count) {
    const int saved_errno = errno;
    struct spares trial = {0};
    const bool are_free = open_spares(&trial, count < RESERVE_SIZE ? count : RESERVE_SIZE);
    close_spares(&trial);
    errno = saved_errno;
    return are_free;
}

void descriptors_describe_lack(struct text *text) {
    struct rlimit limit = {0};
    getrlimit(RLIMIT_NOFILE, &limit);
    text_add(text, "has run out of file descriptors (ulimit -n is %llu)",
             (unsigned long long)limit.rlim_cur);
}

static void lock_reserve(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_reserve(void) {
    pthread_mutex_unlock(&lock);
}

/* A child may close what it has inherited, and the numbers would then be someone else's. */
static void enter_child(void) {
    close_spares(&reserve);
    holders = 0;
    unlock_reserve();
}

/*
 * Other locks are held around this one. Handlers that are registered first take their lock last,
 * so this runs before the other constructors.
 */
__attribute__((constructor(101))) static void watch_forks(void) {
    pthread_atfork(lock_reserve, unlock_reserve, enter_child);
}

void reserve_hold(void) {
    lock_reserve();
    holders++;
    unlock_reserve();
}

void reserve_drop(void) {
    lock_reserve();
    holders -= holders > 0;
    if (holders == 0) {
        close_spares(&reserve);
    }
    unlock_reserve();
}

bool reserve_fill(void) {
    lock_reserve();
    const bool is_full = holders == 0 || open_spares(&reserve, RESERVE_SIZE);
    unlock_reserve();
    return is_full;
}

bool reserve_release(void) {
    lock_reserve();
    const bool had_any = reserve.count > 0;
    close_spares(&reserve);
    unlock_reserve();
    return had_any;
}
