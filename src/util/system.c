#include "util/system.h"

#include "util/status.h"

#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <semaphore.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

struct thread_plan {
    const char *name;
    void *(*body)(void *);
    void *argument;
    sem_t started;
};

static void *run_named(void *memory) {
    struct thread_plan *plan = memory;
    void *(*const body)(void *) = plan->body;
    void *const argument = plan->argument;
    pthread_setname_np(pthread_self(), plan->name);
    sem_post(&plan->started);
    return body(argument);
}

rondo_status thread_start(pthread_t *thread, const char *name, void *(*body)(void *),
                          void *argument) {
    struct thread_plan plan = {.name = name, .body = body, .argument = argument};
    sem_init(&plan.started, 0, 0);
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, run_named, &plan);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return fail_errno("cannot start the thread %s", name);
    }
    /* The caller may fork next, and a thread that is still starting holds a sanitizer's locks. */
    while (sem_wait(&plan.started) != 0) {
        /* interrupted by a signal */
    }
    return RONDO_OK;
}

rondo_status random_bytes(void *bytes, size_t count) {
    return getentropy(bytes, count) == 0 ? RONDO_OK : fail_errno("getentropy");
}

bool file_read_start(const char *path, char *text, size_t capacity) {
    int file = open(path, O_RDONLY | O_CLOEXEC);
    const ssize_t length = file < 0 ? 0 : read(file, text, capacity - 1);
    descriptor_close(&file);
    text[length > 0 ? length : 0] = '\0';
    return length > 0;
}

size_t file_size_limit(void) {
    struct rlimit limit;
    return getrlimit(RLIMIT_FSIZE, &limit) == 0 ? limit.rlim_cur : SIZE_MAX;
}

rondo_status memory_file_create(const char *name, size_t bytes, int *file) {
    if (bytes > file_size_limit()) {
        return fail(RONDO_ERROR_SYSTEM,
                    "%zu bytes of shared memory exceed the limit on file size (ulimit -f)", bytes);
    }
    const int created = memfd_create(name, MFD_CLOEXEC);
    if (created < 0) {
        return fail_errno("memfd_create");
    }
    if (ftruncate(created, (off_t)bytes) != 0) {
        const rondo_status status = fail_errno("cannot make %zu bytes of shared memory", bytes);
        close(created);
        return status;
    }
    *file = created;
    return RONDO_OK;
}

rondo_status memory_file_map(int file, size_t offset, size_t bytes, void **memory) {
    void *mapped = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file, (off_t)offset);
    if (mapped == MAP_FAILED) {
        return fail_errno("cannot map %zu bytes of shared memory", bytes);
    }
    *memory = mapped;
    return RONDO_OK;
}

void descriptor_close(int *descriptor) {
    if (*descriptor >= 0) {
        close(*descriptor);
        *descriptor = -1;
    }
}

const char *symbols_bind(void *library, const struct symbol *symbols, size_t count,
                         void *functions) {
    const char *missing = NULL;
    for (size_t i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function) {
            missing = symbols[i].name;
        }
        memcpy((char *)functions + symbols[i].offset, &function, sizeof function);
    }
    return missing;
}
