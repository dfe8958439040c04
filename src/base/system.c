#include "base/system.h"

#include "base/status.h"

#include <errno.h>
#include <signal.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/resource.h>
#include <unistd.h>

rondo_status thread_start(pthread_t *thread, const char *name, void *(*body)(void *),
                          void *argument) {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    const int error = pthread_create(thread, NULL, body, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    if (error) {
        errno = error;
        return fail_errno("cannot start the thread %s", name);
    }
    pthread_setname_np(*thread, name);
    return RONDO_OK;
}

rondo_status random_bytes(void *bytes, size_t count) {
    return getentropy(bytes, count) == 0 ? RONDO_OK : fail_errno("getentropy");
}

rondo_status memory_file_create(const char *name, size_t bytes, int *file) {
    /* Growing a file past this limit would raise SIGXFSZ. */
    struct rlimit limit;
    if (getrlimit(RLIMIT_FSIZE, &limit) == 0 && limit.rlim_cur < bytes) {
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
