/* Runs plans over links, on host memory. It never waits: the caller decides how to. */
#pragma once

#include "exec/host/cold_slots.h"
#include "exec/operation.h"
#include "exec/tiling.h"
#include "exec/tracing.h"
#include "plan/plan.h"
#include "reduce/reduce.h"
#include "transport/transport.h"

#include <stdlib.h>

/* One rank's means of running plans. */
struct host_executor {
    const struct reduce_kernels *kernels;
    const struct peer_table *peers;
    const struct traced_comm *traced_comm;
    struct links links;
    struct cold_slots cold_slots[2]; /* for sums, and for copies */
    size_t smallest_streamed_output;
    char *scratch; /* only collectives use it, and they run one at a time */
    size_t scratch_bytes;
    char *saved_input; /* of the collective under way, or NULL */

    /* The operands of the step in hand, and how far apart their pieces lie. */
    struct reduce_source *sources;
    struct reduce_destination *destinations;
    size_t *source_strides;
    size_t *destination_strides;
    int operand_capacity;
};

enum run_outcome {
    RUN_DONE,
    RUN_ADVANCED, /* it got further, but now waits for `peer` */
    RUN_BLOCKED,  /* it still waits for `peer` */
    RUN_MISMATCH, /* `peer` sent `disagreeing` */
    RUN_FAILED    /* with `status`, already reported */
};

struct host_run;

/* Goes as far as it can without waiting. */
typedef enum run_outcome advance_function(struct host_run *run);

/* A plan fitted to a count, a type and an operator. It serves any number of calls. */
struct host_schedule {
    const struct plan *plan;
    struct tiling tiling;
    struct link *links;
    reduce_function *reduce; /* NULL if data is only moved */
    uint8_t element_bytes;
    uint8_t partial_bytes;
    uint8_t inline_bytes; /* the largest payload that travels in the message itself */
    bool scales_input;    /* so a rank's input already travels as a partial result */
    bool reads_input_once;
    bool times_cold_slots;
    bool fans_out;                     /* a step of it copies to several links */
    bool is_remote;                    /* some of its links lead to other hosts */
    const struct plan_step *late_step; /* whose copy to the output is left to the end; or NULL */
    advance_function *shortcut;        /* or NULL */
};

enum tracing {
    TRACING_UNDECIDED,
    TRACING_BEGUN,
    TRACING_DECLINED
};

/* An operation under way. It must stay at one address. */
struct host_run {
    struct host_executor *executor;
    struct operation *operation; /* only its signature changes: see signature_accept */
    const struct host_schedule *schedule;
    size_t batch_start;
    size_t tile;
    int step;
    enum tracing tracing;
    bool streams_output;
    bool owes_late_copy;
    bool shares_input;
    bool shares_output;
    bool input_stays; /* as it is, until all that was sent from it has been read */
    bool awaits_room; /* rather than a message; kept up only if the schedule is remote */
    TAILQ_HEAD(, endpoint) unflushed; /* likewise: those with messages yet to be pushed */
    struct shared_allocation input_allocation;
    struct shared_allocation output_allocation;

    int peer;
    rondo_status status;
    struct signature disagreeing;
    struct traced_operation traced;
};

/* Closing is safe whether or not opening succeeded. */
rondo_status host_executor_open(struct host_executor *executor, const struct peer_table *peers,
                                enum isa isa);
/* The second half of opening, once it is known where the ranks are. */
rondo_status host_executor_link(struct host_executor *executor, const struct placement *placement,
                                char *link_region, const struct transport *network,
                                int ranks_per_core);
void host_executor_close(struct host_executor *executor);

rondo_status host_schedule_make(struct host_executor *executor, const struct plan *plan,
                                const struct operation *operation, bool inline_payload,
                                struct host_schedule *schedule);

/* Plans work in place or apart, so an input that overlaps the output otherwise is copied first. */
rondo_status host_executor_save_input(struct host_executor *executor, struct operation *operation);

static inline void host_executor_end_collective(struct host_executor *executor) {
    if (UNLIKELY(executor->saved_input)) {
        free(executor->saved_input);
        executor->saved_input = NULL;
    }
}

/* Looks into what only large buffers and links to other hosts gain from. */
void host_run_prepare_large(struct host_run *run);

static inline void host_run_start(struct host_run *run, struct host_executor *executor,
                                  const struct host_schedule *schedule,
                                  struct operation *operation) {
    run->executor = executor;
    run->operation = operation;
    run->schedule = schedule;
    run->batch_start = 0;
    run->tile = 0;
    run->step = 0;
    run->tracing = TRACING_UNDECIDED;
    run->streams_output = false;
    run->owes_late_copy = schedule->late_step != NULL;
    run->shares_input = false;
    run->shares_output = false;
    run->input_stays = false;
    run->awaits_room = false;
    if (max_size(operation->input_bytes, operation->output_bytes) >= HEAP_SMALLEST_SHARED ||
        schedule->is_remote) {
        host_run_prepare_large(run);
    }
}

enum run_outcome host_run_advance_untraced(struct host_run *run);
enum run_outcome host_run_advance_traced(struct host_run *run);

/*
 * A tagged transfer waits for its other half before it has a run, and may need none. This opens its
 * span, which the caller frees. It gives NULL if the transfer is not traced.
 */
struct traced_operation *host_trace_begin(const struct host_executor *executor,
                                          const struct operation *operation);
void host_trace_end(struct traced_operation *traced);
void host_trace_free(struct traced_operation *traced);

/* The run ends that span, in place of one of its own. */
static inline void host_run_take_span(struct host_run *run, struct traced_operation *traced) {
    run->traced = *traced;
    traced->profiled = NULL;
    run->tracing = TRACING_BEGUN;
}

static inline enum run_outcome host_run_advance(struct host_run *run) {
    return trace_is_on() ? host_run_advance_traced(run) : host_run_advance_untraced(run);
}

/* For a peer that is gone: whether the run needs more messages than have come or can come. */
bool host_run_is_starved_by(const struct host_run *run, int peer);

/* For the peer that it waits for: whether that is gone, and all that it sent is here. */
bool host_run_peer_is_gone(const struct host_run *run, int peer);
