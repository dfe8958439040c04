#include "support/scale.h"

#include "support/namespaces.h"
#include "support/process.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static int *pids;
static void (*body)(struct rank *rank);

bool scale_is_long(void) {
    const char *setting = getenv("TEST_LONG");
    return setting && *setting == '1';
}

void scale_require_long(void) {
    if (!scale_is_long()) {
        test_skip("it needs TEST_LONG=1");
    }
}

int scale_pid_of(int rank) {
    return pids[rank];
}

static void begin(struct rank *rank) {
    pids[rank->rank] = getpid();
    rank_barrier(rank);
    body(rank);
}

static void run_placed(struct job job, bool is_interleaved) {
    char hosts[SCALE_RANKS + 1] = "";
    for (int rank = 0; rank < SCALE_RANKS; rank++) {
        const int host = is_interleaved ? rank % SCALE_HOSTS : rank / (SCALE_RANKS / SCALE_HOSTS);
        hosts[rank] = (char)('0' + host);
    }
    if (!pids) {
        hosts_make(hosts);
        pids = mmap(NULL, SCALE_RANKS * sizeof *pids, PROT_READ | PROT_WRITE,
                    MAP_SHARED | MAP_ANONYMOUS, -1, 0);
        CHECK(pids != MAP_FAILED);
    }
    body = job.body;
    job.body = begin;
    job.size = SCALE_RANKS;
    job.hosts = hosts;
    job.enter_host = hosts_enter;
    run_job(&job);
}

void scale_run(struct job job) {
    if (UNDER_SANITIZER) {
        test_skip("a sanitizer makes this many processes too slow");
    }
    run_placed(job, false);
    if (scale_is_long()) {
        run_placed(job, true);
    }
}
