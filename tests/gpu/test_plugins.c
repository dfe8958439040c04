/* GPU ranks on several hosts, over a plugin that demands their CUDA context in every call. */
#include "support/expect.h"
#include "support/gpu.h"
#include "support/plugins.h"
#include "support/scenarios.h"

#include <stdlib.h>

/* Keyed calls bring a host communicator of the library's own. */
static void reduce_by_key(const struct rank *rank) {
    rondo_keyed *keyed;
    rondo_request *request;
    void *value;
    CHECK_OK(rondo_mem_alloc(&value, sizeof(int), rank->device));
    CHECK_OK(rondo_comm_keyed(rank->comm, &keyed));
    CHECK_OK(rondo_keyed_all_reduce(keyed, &(rondo_key)RONDO_KEY_INIT("most"), value, value, 1,
                                    RONDO_INT32, RONDO_MAX, rank->stream, &request));
    CHECK_OK(rondo_request_wait(request, RONDO_NO_TIMEOUT, 0));
    rondo_request_free(request);
    GPU(cuStreamSynchronize, rank->stream);
    CHECK_OK(rondo_mem_free(value));
}

static void work_and_destroy_without_a_context(struct rank *rank) {
    trial_run(rank,
              (struct trial_shape){.kind = TRIAL_ALL_REDUCE, .type = RONDO_FLOAT64, .count = 1000});
    reduce_by_key(rank);
    void *own = NULL;
    void *afterwards = NULL;
    GPU(cuCtxGetCurrent, &own);
    GPU(cuCtxSetCurrent, NULL);
    CHECK_OK(rondo_comm_destroy(rank->comm));
    rank->comm = NULL;
    GPU(cuCtxGetCurrent, &afterwards);
    CHECK(!afterwards);
    GPU(cuCtxSetCurrent, own);
}

static void every_call_has_the_communicators_context(void) {
    static const int versions[] = {4, 12};
    setenv("STRICT_NET_CONTEXT", "1", 1);
    for (size_t i = 0; i < LENGTH(versions); i++) {
        use_strict_plugin(versions[i]);
        run_job(&(struct job){.size = 2,
                              .hosts = "01",
                              .memory = MEMORY_DEVICE,
                              .body = work_and_destroy_without_a_context});
    }
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {
        CASE(every_call_has_the_communicators_context),
    };
    return RUN_CASES(cases, argc, argv);
}
