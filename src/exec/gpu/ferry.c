/* The ferry's memory, and the CPU's side of its berths. */
#include "exec/gpu/ferry.h"

#include "exec/gpu/ferry_state.h"

#include <stdlib.h>

#define USUAL_TRANSFER_SPACE (16 * MIB)
#define LARGEST_TRANSFER_SPACE (128 * MIB)

_Static_assert(sizeof(struct ferry_berth) % CACHE_LINE == 0, "berths do not share lines");

/* A rank may send to and receive from every other, and each berth must hold a message. */
static size_t most_transfer_berths(int rank_count) {
    return 2 * (size_t)(rank_count - 1) * FERRY_BERTHS_PER_LANE;
}

size_t ferry_message_bytes(int rank_count, size_t slot_bytes) {
    size_t bytes = slot_bytes;
    while (most_transfer_berths(rank_count) * bytes > LARGEST_TRANSFER_SPACE) {
        bytes /= 2;
    }
    return bytes;
}

/* It is shared with a kernel, so its words cannot be declared atomic. */
static struct ferry_berth *berth_of(const struct ferry *ferry, size_t lane, size_t berth) {
    return (struct ferry_berth *)((char *)ferry->pinned.memory + ferry_berth_offset(lane, berth));
}

rondo_status ferry_open(struct gpu_executor *executor, size_t message_bytes) {
    const size_t most_lanes = 2 * (size_t)executor->rank_count - 1;
    struct ferry *ferry = calloc(1, sizeof *ferry + most_lanes);
    if (!ferry) {
        return fail_no_memory("a communicator");
    }
    executor->ferry = ferry;
    ferry->most_lanes = most_lanes;
    ferry->message_bytes = message_bytes;
    ferry->collective_space = round_up(ferry_berth_offset(most_lanes, 0), SEGMENT_ALIGNMENT);
    ferry->transfer_space =
        ferry->collective_space + FERRY_LARGEST_LOAD * 2 * FERRY_BERTHS_PER_LANE;
    ferry->transfer_space_bytes =
        max_size(USUAL_TRANSFER_SPACE, most_transfer_berths(executor->rank_count) * message_bytes);
    RETURN_IF_FAILED(
        pinned_open(&ferry->pinned, -1, 0, ferry->transfer_space + ferry->transfer_space_bytes));
    for (size_t lane = 0; lane < most_lanes; lane++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_LANE; berth++) {
            berth_of(ferry, lane, berth)->gate.open = true;
        }
    }
    return RONDO_OK;
}

void ferry_close(struct ferry *ferry) {
    pinned_close(&ferry->pinned);
    free(ferry);
}

void ferry_release_streams(struct ferry *ferry, enum gpu_release how) {
    for (size_t lane = 0; ferry->pinned.memory && lane < ferry->most_lanes; lane++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_LANE; berth++) {
            gate_release(&berth_of(ferry, lane, berth)->gate, how);
        }
    }
}

bool ferry_holds_streams(const struct ferry *ferry) {
    for (size_t lane = 0; lane < atomic_load(&ferry->lanes_in_use); lane++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_LANE; berth++) {
            if (gate_is_closed(&berth_of(ferry, lane, berth)->gate)) {
                return true;
            }
        }
    }
    return false;
}

bool ferry_may_post(const struct gpu_executor *executor) {
    return atomic_load(&executor->ferry->called_lanes) > 0 ||
           atomic_load(&executor->remains.users) > 0;
}

size_t ferry_lanes_in_use(const struct gpu_executor *executor) {
    return atomic_load(&executor->ferry->lanes_in_use);
}

bool ferry_take(struct gpu_executor *executor, size_t lane, struct ferry_load *load) {
    const struct ferry *ferry = executor->ferry;
    struct ferry_berth *berth = berth_of(ferry, lane, ferry->next_berths[lane]);
    if (!__atomic_load_n(&berth->is_posted, __ATOMIC_ACQUIRE)) {
        return false;
    }
    __atomic_store_n(&berth->is_posted, 0, __ATOMIC_RELAXED);
    const struct ferry_ticket *ticket = &berth->ticket;
    char *memory = ferry->pinned.memory;
    *load = (struct ferry_load){
        .operation = {.kind = (enum kind)ticket->kind,
                      .type = (rondo_type)ticket->type,
                      .op = (enum op)ticket->op,
                      .root = (int)ticket->root,
                      .count = ticket->count,
                      .input = ticket->input_bytes ? memory + ticket->input : NULL,
                      .output = ticket->output_bytes ? memory + ticket->output : NULL,
                      .input_bytes = ticket->input_bytes,
                      .output_bytes = ticket->output_bytes,
                      .scalar = ticket->scalar},
        .whole_count = ticket->whole_count,
        .lane_count = ticket->lane_count,
        .starts_operation = ticket->starts_operation,
        .ends_lane = ticket->ends_lane};
    return true;
}

void ferry_give_back(struct gpu_executor *executor, size_t lane, uint32_t call, int64_t arrived) {
    struct ferry *ferry = executor->ferry;
    uint8_t *next = &ferry->next_berths[lane];
    struct ferry_berth *berth = berth_of(ferry, lane, *next);
    if (berth->ticket.starts_operation) {
        berth->call = call;
        berth->arrived = arrived;
    }
    *next = berth->ticket.ends_operation ? 0 : (*next + 1) % FERRY_BERTHS_PER_LANE;
    if (berth->ticket.ends_lane && !berth->ticket.is_captured) {
        atomic_fetch_sub(&ferry->called_lanes, 1);
    }
    __atomic_store_n(&berth->gate.open, 1, __ATOMIC_RELEASE);
}
