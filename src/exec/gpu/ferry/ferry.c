/* The ferry's memory, and the CPU's side of its berths. */
#include "exec/gpu/ferry/ferry.h"

#include "exec/gpu/ferry/state.h"

#include <stdlib.h>

#define USUAL_TRANSFER_SPACE (16 * MIB)
#define LARGEST_TRANSFER_SPACE (128 * MIB)

_Static_assert(sizeof(struct ferry_berth) % CACHE_LINE == 0, "berths do not share lines");

/* A rank may send to and receive from every other, and each berth must hold a message. */
static size_t most_transfer_berths(int rank_count) {
    return 2 * (size_t)(rank_count - 1) * FERRY_BERTHS_PER_QUEUE;
}

size_t ferry_message_bytes(int rank_count, size_t slot_bytes) {
    size_t bytes = slot_bytes;
    while (most_transfer_berths(rank_count) * bytes > LARGEST_TRANSFER_SPACE) {
        bytes /= 2;
    }
    return bytes;
}

/* It is shared with a kernel, so its words cannot be declared atomic. */
static struct ferry_berth *berth_of(const struct ferry *ferry, size_t queue, size_t berth) {
    return (struct ferry_berth *)((char *)ferry->pinned.memory + ferry_berth_offset(queue, berth));
}

rondo_status ferry_open(struct gpu_executor *executor, size_t message_bytes) {
    const size_t most_queues = 2 * (size_t)executor->rank_count - 1;
    struct ferry *ferry = calloc(1, sizeof *ferry + most_queues);
    if (!ferry) {
        return fail_no_memory("a communicator");
    }
    executor->ferry = ferry;
    ferry->most_queues = most_queues;
    ferry->message_bytes = message_bytes;
    ferry->collective_space = round_up(ferry_berth_offset(most_queues, 0), SEGMENT_ALIGNMENT);
    ferry->transfer_space =
        ferry->collective_space + FERRY_LARGEST_LOAD * 2 * FERRY_BERTHS_PER_QUEUE;
    ferry->transfer_space_bytes =
        max_size(USUAL_TRANSFER_SPACE, most_transfer_berths(executor->rank_count) * message_bytes);
    RETURN_IF_FAILED(
        pinned_open(&ferry->pinned, -1, 0, ferry->transfer_space + ferry->transfer_space_bytes));
    for (size_t queue = 0; queue < most_queues; queue++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_QUEUE; berth++) {
            berth_of(ferry, queue, berth)->gate.open = true;
        }
    }
    const size_t count_bytes = most_queues * sizeof(uint32_t);
    return device_memory_alloc(&ferry->left_blocks, count_bytes, count_bytes);
}

void ferry_close(struct ferry *ferry) {
    if (ferry->left_blocks) {
        cuda.free(ferry->left_blocks);
    }
    pinned_close(&ferry->pinned);
    free(ferry);
}

void ferry_release_streams(struct ferry *ferry, enum gpu_release how) {
    for (size_t queue = 0; ferry->pinned.memory && queue < ferry->most_queues; queue++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_QUEUE; berth++) {
            set_release(&berth_of(ferry, queue, berth)->gate.released, how);
        }
    }
}

static bool gate_is_closed(const struct ferry_gate *gate) {
    return !__atomic_load_n(&gate->open, __ATOMIC_SEQ_CST) &&
           __atomic_load_n(&gate->released, __ATOMIC_SEQ_CST) == GPU_NOT_RELEASED;
}

bool ferry_holds_streams(const struct ferry *ferry) {
    for (size_t queue = 0; queue < atomic_load(&ferry->queues_in_use); queue++) {
        for (size_t berth = 0; berth < FERRY_BERTHS_PER_QUEUE; berth++) {
            if (gate_is_closed(&berth_of(ferry, queue, berth)->gate)) {
                return true;
            }
        }
    }
    return false;
}

bool ferry_may_post(const struct gpu_executor *executor) {
    return atomic_load(&executor->ferry->called_queues) > 0 ||
           atomic_load(&executor->remains.users) > 0;
}

size_t ferry_queues_in_use(const struct gpu_executor *executor) {
    return atomic_load(&executor->ferry->queues_in_use);
}

bool ferry_take(struct gpu_executor *executor, size_t queue, struct ferry_load *load) {
    const struct ferry *ferry = executor->ferry;
    struct ferry_berth *berth = berth_of(ferry, queue, ferry->next_berths[queue]);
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
        .queue_count = ticket->queue_count,
        .starts_operation = ticket->starts_operation,
        .ends_queue = ticket->ends_queue};
    return true;
}

void ferry_give_back(struct gpu_executor *executor, size_t queue, uint32_t call, int64_t arrived) {
    struct ferry *ferry = executor->ferry;
    uint8_t *next = &ferry->next_berths[queue];
    struct ferry_berth *berth = berth_of(ferry, queue, *next);
    if (berth->ticket.starts_operation) {
        berth->call = call;
        berth->arrived = arrived;
    }
    *next = berth->ticket.ends_operation ? 0 : (*next + 1) % FERRY_BERTHS_PER_QUEUE;
    if (berth->ticket.ends_queue && !berth->ticket.is_captured) {
        atomic_fetch_sub(&ferry->called_queues, 1);
    }
    __atomic_store_n(&berth->gate.open, 1, __ATOMIC_RELEASE);
}
