#include "util/fork.h"

#include <pthread.h>

unsigned fork_generation;

static void enter_child(void) {
    fork_generation++;
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(NULL, NULL, enter_child);
}
