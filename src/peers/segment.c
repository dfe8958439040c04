#include "peers/segment.h"

#include "util/descriptors.h"
#include "util/status.h"
#include "util/system.h"

#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static TAILQ_HEAD(, segment) segments = TAILQ_HEAD_INITIALIZER(segments);

static void lock_segments(void) {
    pthread_mutex_lock(&lock);
}

static void unlock_segments(void) {
    pthread_mutex_unlock(&lock);
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(lock_segments, unlock_segments, unlock_segments);
}

static rondo_status find_or_map(int file, const struct stat *facts, struct segment **found) {
    const pid_t process = getpid();
    struct segment *known;
    TAILQ_FOREACH(known, &segments, in_process) {
        if (known->process == process && known->device == facts->st_dev &&
            known->inode == facts->st_ino) {
            known->users++;
            *found = known;
            return RONDO_OK;
        }
    }
    uint64_t token;
    RETURN_IF_FAILED(random_bytes(&token, sizeof token));
    struct segment *segment = malloc(sizeof *segment);
    if (!segment) {
        return fail_no_memory("a communicator");
    }
    void *base;
    const size_t bytes = (size_t)facts->st_size;
    int kept = fcntl(file, F_DUPFD_CLOEXEC, 0);
    const rondo_status status = kept < 0 ? fail_errno("cannot keep shared memory open")
                                         : memory_file_map(file, 0, bytes, &base);
    if (status != RONDO_OK) {
        descriptor_close(&kept);
        free(segment);
        return status;
    }
    /* A core dump would touch every page, and most of them are never used. */
    madvise(base, bytes, MADV_DONTDUMP);
    *segment = (struct segment){.base = base,
                                .bytes = bytes,
                                .process_token = token,
                                .file = kept,
                                .process = process,
                                .device = facts->st_dev,
                                .inode = facts->st_ino,
                                .users = 1};
    TAILQ_INSERT_HEAD(&segments, segment, in_process);
    reserve_hold();
    *found = segment;
    return RONDO_OK;
}

rondo_status segment_map(int file, struct segment **segment) {
    struct stat facts;
    if (fstat(file, &facts) != 0) {
        return fail_errno("fstat of shared memory");
    }
    pthread_mutex_lock(&lock);
    const rondo_status status = find_or_map(file, &facts, segment);
    pthread_mutex_unlock(&lock);
    return status;
}

void segment_release(struct segment *segment) {
    pthread_mutex_lock(&lock);
    if (--segment->users == 0) {
        TAILQ_REMOVE(&segments, segment, in_process);
        munmap(segment->base, segment->bytes);
        close(segment->file);
        free(segment);
        reserve_drop();
        reserve_fill();
    }
    pthread_mutex_unlock(&lock);
}
