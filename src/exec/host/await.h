/* Whether a step can be taken. If not, these note in the run what it waits for. */
#ifndef RONDO_EXEC_HOST_AWAIT_H
#define RONDO_EXEC_HOST_AWAIT_H

#include "exec/host/executor.h"

/* RUN_DONE means that there is a message, and that it belongs to this call. */
static inline enum run_outcome await_message(struct host_run *run, int peer) {
    const struct link *link = &run->schedule->links[peer];
    const struct link_message *message = link_peek(link);
    run->peer = peer;
    if (!message) {
        return RUN_BLOCKED;
    }
    __builtin_prefetch(link_message_ahead(link, 1)); /* it may be there already */
    struct signature *ours = &run->operation->signature;
    if (UNLIKELY(!signature_equal(&message->signature, ours)) &&
        !signature_accept(ours, &message->signature)) {
        run->disagreeing = message->signature;
        return RUN_MISMATCH;
    }
    return RUN_DONE;
}

static inline enum run_outcome await_links(struct host_run *run, const struct plan_step *step) {
    const struct plan_operand *sources = plan_sources(run->schedule->plan, step);
    for (int i = 0; i < step->source_count; i++) {
        if (sources[i].place == PLACE_LINK) {
            const enum run_outcome outcome = await_message(run, sources[i].peer);
            if (outcome != RUN_DONE) {
                return outcome;
            }
        }
    }
    for (int i = 0; i < step->destination_count; i++) {
        const struct plan_operand *destination = &sources[step->source_count + i];
        if (destination->place == PLACE_LINK &&
            !link_has_room(&run->schedule->links[destination->peer])) {
            run->peer = destination->peer;
            run->awaits_room = true;
            return RUN_BLOCKED;
        }
    }
    return RUN_DONE;
}

#endif
