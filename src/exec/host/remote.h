/* What a run does besides its steps when some of its links are routes to other hosts. */
#ifndef RONDO_EXEC_HOST_REMOTE_H
#define RONDO_EXEC_HOST_REMOTE_H

#include "exec/host/move.h"
#include "exec/host/phases.h"

/* Opens the routes that the plan needs, and sets `is_remote` if there are any. */
rondo_status remote_open_routes(struct host_executor *executor, const struct operation *operation,
                                struct host_schedule *schedule);

/* Whether the move writes to a route, and how its payload then travels. */
bool remote_is_written(const struct host_run *run, const struct move *move);
enum carriage remote_choose_carriage(const struct host_run *run, const struct move *move);

/* A message that is only to be copied into the output may as well be received there. */
void remote_offer_landing(const struct host_run *run, struct move *move);

/* Call it before link_send. */
static inline void remote_note_message(struct host_run *run, struct link *link, size_t bytes) {
    struct route *route = link->route;
    link_next_message(link)->bytes = (uint32_t)bytes;
    if (run_is_traced(run)) {
        phases_note_send(run, link, bytes);
    }
    route->messages_sent++;
    route->bytes_sent += bytes;
    if (!route->is_unflushed) {
        route->is_unflushed = true;
        route->next_unflushed = run->unflushed;
        run->unflushed = route;
    }
}

/* Takes turns between `take_steps` and the carriers. The run ends once all it sent has left. */
enum run_outcome remote_advance(struct host_run *run, advance_function *take_steps);

#endif
