/* Version 3 adds kernels, with no times, and drops a collective's traffic. */
#include "trace/profiler/versions/adapter.h"

struct collective_v3 {
    const char *comm_name;
    uint64_t comm_id;
    uint64_t number;
    const char *function;
    const void *input;
    void *output;
    size_t count;
    int root;
    const char *type;
    uint8_t channel_count;
    uint8_t warp_count;
    const char *algorithm;
    const char *protocol;
};

struct description_v3 {
    uint8_t type;
    void *parent;
    int rank;
    union {
        struct collective_v3 collective;
        struct profiler_transfer_v2 transfer;
        union profiler_details_v4 unchanged; /* for all other events */
    };
};

static int start(const struct profiler_binding *binding, void **handle,
                 struct profiler_description_v8 *given) {
    const struct profiler_collective_v4 *call = &given->details.collective;
    struct description_v3 description = {(uint8_t)given->type, profiler_parent_v1(given),
                                         given->rank, .unchanged = given->details};
    if (given->type == PROFILER_COLLECTIVE) {
        description.collective = (struct collective_v3){PROFILER_COLLECTIVE_V2(binding, call)};
    } else if (given->type == PROFILER_TRANSFER) {
        description.transfer = profiler_transfer_v2(binding, &given->details.transfer);
    }
    return binding->table->start(binding->context, handle, &description);
}

const struct profiler_adapter profiler_v3 = {PROFILER_EVENTS_V3, profiler_init_v1, start,
                                             profiler_stop_v1, profiler_record_state_v1};
