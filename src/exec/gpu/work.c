/* Writes down what one kernel is to do (see kernels/work.h). */
#include "exec/gpu/state.h"

#include <stdlib.h>
#include <string.h>

#define WORTH_A_CHANNEL (4 * KIB)            /* of a message */
#define WORTH_A_CHANNEL_OF_PIECES (16 * KIB) /* whose blocks are launched several times */
#define WORTH_A_PROXIED_CHANNEL (32 * KIB)   /* each of whose messages costs the network a call */
#define LARGEST_MOVE (1024 * MIB)

enum {
    FEWEST_THREADS = 64,
    VECTOR_BYTES = 16,
    LINE_BYTES = 8 /* that a thread takes of a small move */
};

/* Returns NULL when memory has run out. The pointer lasts until the next call. */
static void *append(struct work *work, size_t bytes, uint32_t *offset) {
    const size_t end = work->bytes + round_up(bytes, GPU_WORK_ALIGNMENT);
    if (!MAKE_ROOM(work->data, work->capacity, end)) {
        return NULL;
    }
    *offset = (uint32_t)work->bytes;
    work->bytes = end;
    return memset(work->data + *offset, 0, end - *offset);
}

static rondo_status append_copy(struct work *work, const void *data, size_t bytes,
                                uint32_t *offset) {
    void *place = append(work, bytes, offset);
    if (!place) {
        return fail_no_memory("a group");
    }
    memcpy(place, data, bytes);
    return RONDO_OK;
}

/* ---- One task ---- */

static const struct gpu_link_layout *links_of(const struct gpu_queue *queue) {
    return layout_links_of(&queue->executor->layout, queue->number);
}

/* Whether any rank's part in it may go through a proxy. */
static bool uses_proxy(const struct gpu_queue *queue) {
    return queue->peer < 0 ? queue->executor->peers.has_proxy : queue->number >= GPU_QUEUE_PROXIED;
}

static size_t worth_a_channel(const struct gpu_queue *queue) {
    if (uses_proxy(queue)) {
        return WORTH_A_PROXIED_CHANNEL;
    }
    return queue->executor->peers.streams_wait && queue->peer < 0 ? WORTH_A_CHANNEL_OF_PIECES
                                                                  : WORTH_A_CHANNEL;
}

/* Of a chunk, in the widest form that it takes. */
static size_t largest_tile_bytes(const struct gpu_queue *queue, const struct program *program,
                                 bool replies) {
    if (program->plan->mapped || !program->has_links) {
        return LARGEST_MOVE;
    }
    const size_t slots = replies ? GPU_SLOTS : 1;
    const size_t chunks = replies ? 1 : (size_t)program->plan->message_chunks;
    size_t bytes = slots * links_of(queue)->slot_bytes / chunks;
    if (program->scratch_chunks > 0) {
        const size_t scratch = queue->executor->layout.scratch_bytes;
        bytes = min_size(bytes, scratch / (size_t)program->scratch_chunks);
    }
    return round_down(bytes, GPU_TILE_ALIGNMENT);
}

/* The largest power of two, up to a vector, that divides the address of every chunk. */
static uint8_t alignment_of(const struct operation *operation, const struct plan *plan,
                            size_t chunk_bytes) {
    const size_t bits = (uintptr_t)operation->input | (uintptr_t)operation->output |
                        (plan->chunk_count > 1 ? chunk_bytes : 0) | VECTOR_BYTES;
    return (uint8_t)(bits & -bits);
}

static bool is_plain_all_reduce(const struct plan *plan, const struct operation *operation) {
    return algo_is_direct(plan->algorithm) && operation->kind == KIND_ALL_REDUCE &&
           operation->op != OP_PREMUL_SUM && plan->shape.rank_count > 1;
}

/* The flags double a message. That pays for longer ones only where it saves two fences. */
static size_t longest_inline(const struct gpu_link_layout *links, const struct plan *plan,
                             const struct operation *operation) {
    const bool has_two_hops =
        plan->algorithm == ALGO_DIRECT && is_plain_all_reduce(plan, operation);
    return has_two_hops || kind_is_transfer(operation->kind)
               ? links->inline_bytes
               : min_size(links->inline_bytes, WORTH_A_CHANNEL);
}

/* Every channel gets as many tiles, of one size. All that this depends on, the ranks agree on. */
static void cut_into_tiles(const struct gpu_queue *queue, const struct gpu_task *task,
                           const struct program *program, struct gpu_task_work *entry) {
    const struct operation *operation = task->operation;
    const struct plan *plan = program->plan;
    const struct gpu_link_layout *links = links_of(queue);
    const struct type_info *type = &type_table[entry->type];
    const size_t count = operation->count * type_table[operation->type].bytes / type->bytes;
    const bool has_partials = plan->has_partials || operation->op == OP_PREMUL_SUM;
    const size_t width = has_partials ? type->partial_bytes : type->bytes;
    const size_t message_chunks = (size_t)plan->message_chunks;

    const size_t chunk_length =
        tiling_for(operation->kind, count, entry->type, plan->chunk_count, SIZE_MAX).chunk_length;
    const size_t worthy =
        divide_up(chunk_length * type->bytes, worth_a_channel(queue) / message_chunks);
    const size_t most =
        program->has_links ? links->count : (size_t)queue->executor->layout.channel_count;
    const size_t channels = min_size(max_size(worthy, 1), most);
    /* Kernels that wait are better off without where they can, since the links need not drain. */
    const bool replies = queue->executor->may_reply &&
                         (plan->algorithm == ALGO_DIRECT || plan->algorithm == ALGO_STAR) &&
                         operation->kind == KIND_ALL_REDUCE && !has_partials &&
                         program->has_links &&
                         (queue->executor->peers.streams_wait ||
                          chunk_length * type->bytes > channels * links->slot_bytes);
    const size_t longest = largest_tile_bytes(queue, program, replies) / width;
    const size_t tile_count = channels * max_size(divide_up(chunk_length, channels * longest), 1);
    const size_t even = round_up(max_size(divide_up(chunk_length, tile_count), 1),
                                 GPU_TILE_ALIGNMENT / type->bytes);
    entry->tiling =
        tiling_for(operation->kind, count, entry->type, plan->chunk_count, min_size(even, longest));
    entry->channel_count = (uint8_t)min_size(channels, entry->tiling.tile_count);
    entry->chunk_stride = (uint32_t)round_up(entry->tiling.tile_length * width, GPU_TILE_ALIGNMENT);
    const bool is_inline =
        task->may_be_inline && !plan->mapped && width == type->bytes &&
        entry->chunk_stride * message_chunks <= longest_inline(links, plan, operation);
    const bool awaits_credit = replies || (plan->mapped && kind_is_transfer(operation->kind));
    entry->protocol = is_inline ? GPU_INLINE : awaits_credit ? GPU_REPLIES : GPU_IN_SLOTS;
    entry->spans_links = entry->protocol == GPU_REPLIES && plan->algorithm == ALGO_STAR;
    entry->alignment = is_inline && program->local_peers
                           ? 1
                           : alignment_of(operation, plan, chunk_length * type->bytes);
}

static void need_threads(struct work *work, size_t count) {
    while (work->threads < GPU_BLOCK_THREADS && work->threads < count) {
        work->threads *= 2;
    }
}

static const struct gpu_proxy_link *proxy_links_of(const struct program *program) {
    return (const struct gpu_proxy_link *)(program->stages + program->proxy_links);
}

static rondo_status add_proxy_gates(struct work *work, const struct program *program) {
    if (!MAKE_ROOM(work->proxy_gates, work->proxy_gate_capacity,
                   work->proxy_gate_count + (size_t)program->proxy_link_count)) {
        return fail_no_memory("a group");
    }
    for (int i = 0; i < program->proxy_link_count; i++) {
        work->proxy_gates[work->proxy_gate_count++] =
            proxy_links_of(program)[i].flags + offsetof(struct gpu_proxy_flags, closed);
    }
    return RONDO_OK;
}

/*
 * A large program stays on the GPU once a direct call has put it there, since each 4 KiB of work
 * costs a launch. It lies behind all that a kernel's own work may take.
 */
static rondo_status place_program(struct gpu_executor *executor, struct program *program) {
    struct work *work = &executor->work;
    const struct state_layout *layout = &executor->state_layout;
    const size_t start = layout->kept_programs + executor->kept_program_bytes;
    const size_t bytes = round_up(program->bytes, GPU_WORK_ALIGNMENT);
    if (!program->is_kept && bytes > GPU_INLINE_WORK_BYTES / 2 && !executor->is_capturing &&
        start + bytes <= layout->scratch) {
        executor->kept_program_bytes += bytes;
        program->is_kept = true;
        program->work_offset = (uint32_t)(start - layout->stored_work);
        program->next_to_store = work->programs_to_store;
        work->programs_to_store = program;
    }
    return program->is_kept
               ? RONDO_OK
               : append_copy(work, program->stages, program->bytes, &program->work_offset);
}

static rondo_status add_program(struct gpu_executor *executor, const struct plan *plan,
                                enum program_variant variant, struct gpu_task_work *entry) {
    struct work *work = &executor->work;
    struct program *program;
    RETURN_IF_FAILED(program_find(&executor->programs, plan, variant, &program));
    if (program->work_serial != work->serial) {
        RETURN_IF_FAILED(place_program(executor, program));
        RETURN_IF_FAILED(add_proxy_gates(work, program));
        program->work_serial = work->serial;
    }
    entry->stages = program->work_offset;
    work->local_peers |= program->local_peers;
    need_threads(work, (size_t)program->most_operands);
    return RONDO_OK;
}

static rondo_status describe(const struct gpu_queue *queue, struct gpu_task *task,
                             const struct plan *plan, struct gpu_task_work *entry,
                             size_t *piece_count) {
    struct gpu_executor *executor = queue->executor;
    struct work *work = &executor->work;
    const struct operation *operation = task->operation;
    enum program_variant variant =
        operation->op == OP_PREMUL_SUM ? PROGRAM_SCALES_INPUT : PROGRAM_PLAIN;
    if (plan->mapped &&
        algo_one_rank_works(&executor->for_choice, operation->kind, executor->rank_count)) {
        variant = PROGRAM_ALL_SHARES;
    }
    if (task->relay_mark >= GPU_HAS_PART) {
        variant = (enum program_variant)(PROGRAM_WITH_PARTS + task->relay_mark - GPU_HAS_PART);
    }
    struct program *program;
    RETURN_IF_FAILED(program_find(&executor->programs, plan, variant, &program));
    if (largest_tile_bytes(queue, program, false) == 0) {
        return fail(RONDO_ERROR_USAGE,
                    "the %s algorithm needs larger slots than %d ranks on GPUs have: leave the "
                    "choice to Rondo, or set RONDO_ALGO to another",
                    algo_name(plan->algorithm), executor->rank_count);
    }
    const struct lowered_op lowered = lower_op(operation->type, operation->op);
    const rondo_type type = operation->op == OP_COPY ? RONDO_UINT8 : lowered.type;
    *entry = (struct gpu_task_work){
        .buffers = {cuda_address(operation->input), cuda_address(operation->output)},
        .output_bytes = operation->output_bytes,
        .scalar = operation->scalar,
        .count = operation->signature.count,
        .shape = operation->signature.shape,
        .stage_count = (uint16_t)program->stage_count,
        .final_stages = (uint8_t)program->final_stages,
        .relay_mark = task->relay_mark,
        .type = (uint8_t)type,
        .op = (uint8_t)lowered.op,
        .element_bytes = (uint8_t)type_table[type].bytes,
        .partial_bytes = (uint8_t)type_table[type].partial_bytes,
        .algorithm = (uint8_t)plan->algorithm,
        .scalar_on_device = operation->scalar_on_device,
        .is_traced = task->is_traced,
        .has_all_shares = variant == PROGRAM_ALL_SHARES};
    cut_into_tiles(queue, task, program, entry);
    RETURN_IF_FAILED(add_program(
        executor, plan, entry->protocol == GPU_REPLIES ? PROGRAM_REPLIES : variant, entry));
    if (UNLIKELY(task->is_traced)) {
        RETURN_IF_FAILED(stamps_find_origin(executor, task, entry));
    }

    const int first =
        layout_first_channel(&executor->layout, executor->peers.local_index, queue->number);
    for (int i = 0; i < entry->channel_count; i++) {
        bool *has_block = &work->has_block[(first + i) % executor->layout.channel_count];
        work->block_count += !*has_block;
        *has_block = true;
    }
    need_threads(work, (size_t)program->most_moves * entry->chunk_stride / LINE_BYTES);
    *piece_count = (size_t)program->pieces_per_tile *
                       divide_up(entry->tiling.tile_count, max_size(entry->channel_count, 1)) +
                   (program->final_stages > 0);
    return RONDO_OK;
}

/* ---- Offers ---- */

static bool locate_for_peers(struct gpu_executor *executor, const void *buffer, size_t bytes,
                             cu_address addresses[GPU_MAX_RANKS]) {
    if (bytes > 0 && executor->mappings) {
        return gpu_mappings_find(executor->mappings, cuda_address(buffer), bytes, addresses);
    }
    for (int rank = 0; rank < executor->rank_count; rank++) {
        addresses[rank] = cuda_address(buffer);
    }
    return true;
}

/*
 * A kernel has room for one offer in each queue. Its claim must not outlast a stream's wait for
 * another queue, or for an earlier task. An all-to-all in place would overwrite what a peer has yet
 * to read.
 */
static bool may_offer(const struct gpu_queue *queue, const struct gpu_task *task) {
    const struct gpu_executor *executor = queue->executor;
    const struct operation *operation = task->operation;
    const size_t bytes = max_size(operation->input_bytes, operation->output_bytes);
    const bool is_first = executor->work.queue_count == 1 && task == &queue->tasks[queue->task];
    return !queue->has_offer && !queue->is_ordered &&
           bytes <= LARGEST_MOVE * links_of(queue)->count &&
           (is_first || !executor->peers.streams_wait) &&
           !(operation->kind == KIND_ALL_TO_ALL && operation_overlaps_itself(operation));
}

/* Leaves `entry` as it is if the rank declines. */
static rondo_status describe_offer(struct gpu_queue *queue, struct gpu_task *task,
                                   struct gpu_task_work *entry) {
    struct gpu_executor *executor = queue->executor;
    const struct operation *operation = task->operation;
    cu_address inputs[GPU_MAX_RANKS];
    cu_address outputs[GPU_MAX_RANKS];
    const bool has_input =
        locate_for_peers(executor, operation->input, operation->input_bytes, inputs);
    const bool has_output =
        locate_for_peers(executor, operation->output, operation->output_bytes, outputs);
    if (!has_input || !has_output || !may_offer(queue, task)) {
        return RONDO_OK;
    }
    struct gpu_buffers offered[GPU_MAX_RANKS];
    for (int rank = 0; rank < executor->rank_count; rank++) {
        offered[rank] = (struct gpu_buffers){inputs[rank], outputs[rank]};
    }
    size_t piece_count;
    RETURN_IF_FAILED(describe(queue, task, task->mapped_plan, entry, &piece_count));
    entry->answer = GPU_OFFERS;
    queue->has_offer = true;
    return append_copy(&executor->work, offered, (size_t)executor->rank_count * sizeof *offered,
                       &entry->offered);
}

/* ---- One queue ---- */

static bool writes_into(const struct operation *writer, const struct operation *other) {
    return buffers_overlap(writer->output, writer->output_bytes, other->input,
                           other->input_bytes) ||
           buffers_overlap(writer->output, writer->output_bytes, other->output,
                           other->output_bytes);
}

/* Channels do not wait for each other between tasks, unless one uses what another writes. */
static bool has_dependent_tasks(const struct gpu_queue *queue) {
    for (size_t later = queue->task + 1; later < queue->end_task; later++) {
        const struct operation *operation = queue->tasks[later].operation;
        for (size_t earlier = queue->task; earlier < later; earlier++) {
            const struct operation *before = queue->tasks[earlier].operation;
            const bool scales_by_output =
                operation->scalar_on_device && buffers_overlap(before->output, before->output_bytes,
                                                               cuda_pointer(operation->scalar), 1);
            if (writes_into(before, operation) || writes_into(operation, before) ||
                scales_by_output) {
                return true;
            }
        }
    }
    return false;
}

static void add_entry(struct work *work, struct gpu_queue_work *header,
                      const struct gpu_task_work *entry) {
    memcpy(work->data + header->tasks + header->task_count++ * sizeof *entry, entry, sizeof *entry);
}

/* See kernels/shortcut.cuh. */
static bool suits_shortcut(const struct gpu_queue *queue, const struct gpu_task *task,
                           const struct gpu_task_work *entry) {
    const struct operation *operation = task->operation;
    if (queue->executor->work.queue_count > 1 || queue->task_count > 1 || task->is_traced ||
        task->mapped_plan || queue->executor->peers.streams_wait || uses_proxy(queue) ||
        !is_plain_all_reduce(task->plan, operation) ||
        entry->tiling.tile_count > entry->channel_count) {
        return false;
    }
    const size_t bits =
        (uintptr_t)operation->input | (uintptr_t)operation->output | operation->input_bytes;
    if (entry->protocol == GPU_INLINE) {
        return bits % LINE_BYTES == 0 && !type_is_complex(entry->type);
    }
    const bool is_trained_in = operation->type == RONDO_FLOAT32 ||
                               operation->type == RONDO_FLOAT16 ||
                               operation->type == RONDO_BFLOAT16;
    return task->plan->algorithm == ALGO_ONE_SHOT && bits % VECTOR_BYTES == 0 && is_trained_in &&
           (operation->op == OP_SUM || operation->op == OP_AVG);
}

/*
 * The pieces that only the links' plan needs would take as long as the work in place. If a rank
 * declines after all, the last piece waits in the kernel, which is slow but right.
 */
static bool expects_in_place(const struct gpu_queue *queue) {
    const struct gpu_executor *executor = queue->executor;
    const uint8_t *ran_in_place = &own_signals(executor)->ran_in_place[queue->number];
    return executor->peers.some_take_turns && !executor->is_capturing &&
           __atomic_load_n(ran_in_place, __ATOMIC_RELAXED);
}

static rondo_status add_task(struct gpu_queue *queue, struct gpu_task *task,
                             struct gpu_queue_work *header, uint16_t *earlier_channels) {
    struct work *work = &queue->executor->work;
    struct gpu_task_work entry;
    struct gpu_task_work offer = {.answer = GPU_DECLINES};
    RETURN_IF_FAILED(describe(queue, task, task->plan, &entry, &task->shared_pieces));
    task->own_pieces = 0;
    /* Kernels that wait may run plans in which the ranks differ in their numbers of pieces. */
    if (!queue->executor->peers.streams_wait && queue->number == GPU_QUEUE_COLLECTIVE) {
        task->shared_pieces = 1;
    }
    if (task->mapped_plan) {
        RETURN_IF_FAILED(describe_offer(queue, task, &offer));
        entry.answer = offer.answer == GPU_OFFERS ? GPU_NO_ANSWER : GPU_DECLINES;
    }
    if (offer.answer == GPU_OFFERS) {
        add_entry(work, header, &offer);
        task->own_pieces = 2; /* for the answers, and for the verdict */
    }
    if (queue->number == GPU_QUEUE_COLLECTIVE) {
        struct gpu_executor *executor = queue->executor;
        const bool replies = entry.protocol == GPU_REPLIES;
        entry.drains_links =
            replies && (!executor->links_are_drained || executor->latest_capture != 0);
        executor->links_are_drained = replies && offer.answer != GPU_OFFERS;
        task->own_pieces += entry.drains_links;
    }
    if (offer.answer == GPU_OFFERS && expects_in_place(queue)) {
        task->own_pieces -= entry.drains_links;
        task->shared_pieces = !offer.has_all_shares; /* for the barrier */
    }
    if (queue->is_ordered) {
        entry.earlier_channels = *earlier_channels;
        task->own_pieces += *earlier_channels > 0;
        *earlier_channels += entry.channel_count;
    }
    add_entry(work, header, &entry);
    work->has_last_stamp = work->queue_count == 1 && task->is_traced;
    work->has_shortcut = suits_shortcut(queue, task, &entry);
    queue->piece_count += task->own_pieces + task->shared_pieces;
    task->buffered_messages =
        entry.protocol == GPU_INLINE ? links_of(queue)->inline_slots : GPU_SLOTS;
    if (offer.answer == GPU_OFFERS) {
        task->buffered_messages = 0;
    }
    if (queue->number >= GPU_QUEUE_PROXIED) {
        const struct gpu_stage *stage = (const struct gpu_stage *)(work->data + entry.stages);
        header->proxy_link = entry.stages + stage->proxy_links;
        /* Siblings' proxies have a link in shared memory, and each such send has two pieces. */
        task->awaits_receive =
            task->operation->input_bytes > queue->executor->proxy_links.ends.slot_bytes ||
            entry.tiling.tile_count > 1;
        task->buffered_messages = task->awaits_receive ? GPU_SLOTS : 2 * LINK_DEPTH;
    }
    return RONDO_OK;
}

static bool could_offer(const struct gpu_queue *queue) {
    bool could = false;
    for (size_t i = queue->task; i < queue->end_task; i++) {
        could |= queue->tasks[i].mapped_plan != NULL;
    }
    return could;
}

static rondo_status add_queue(struct gpu_queue *queue, size_t index) {
    struct gpu_executor *executor = queue->executor;
    struct work *work = &executor->work;
    queue->has_offer = false;
    queue->is_ordered = has_dependent_tasks(queue);
    queue->piece_count = work->first_piece + 1;
    struct gpu_queue_work header = {
        .number = (uint16_t)queue->number,
        .first_channel =
            layout_first_channel(&executor->layout, executor->peers.local_index, queue->number) &
            127,
        .is_ordered = queue->is_ordered};
    const size_t entry_count = queue->end_task - queue->task + could_offer(queue);
    if (!append(work, entry_count * sizeof(struct gpu_task_work), &header.tasks)) {
        return fail_no_memory("a group");
    }
    uint16_t earlier_channels = 0;
    for (size_t i = queue->task; i < queue->end_task; i++) {
        RETURN_IF_FAILED(add_task(queue, &queue->tasks[i], &header, &earlier_channels));
    }
    memcpy(work->data + index * sizeof header, &header, sizeof header);
    if (executor->peers.streams_wait) {
        work->piece_count = max_size(work->piece_count, queue->piece_count);
    }
    return RONDO_OK;
}

/* ---- The whole ---- */

static uint32_t serial_for_proxy(const struct gpu_executor *executor) {
    const bool has_one = executor->peers.has_proxy && !executor->is_capturing;
    return has_one ? (uint32_t)(executor->work.serial % UINT32_MAX + 1) : 0;
}

static uint32_t publish_serial(struct gpu_executor *executor) {
    const uint32_t serial = serial_for_proxy(executor);
    if (serial != 0) {
        atomic_store(&executor->latest_serial, serial);
    }
    return serial;
}

uint32_t work_take_serial(struct gpu_executor *executor) {
    executor->work.serial++;
    return publish_serial(executor);
}

rondo_status work_write(struct gpu_executor *executor, struct gpu_queue *queues,
                        size_t queue_count) {
    struct work *work = &executor->work;
    *work = (struct work){.data = work->data,
                          .capacity = work->capacity,
                          .serial = work->serial + 1,
                          .proxy_gates = work->proxy_gates,
                          .proxy_gate_capacity = work->proxy_gate_capacity,
                          .threads = FEWEST_THREADS,
                          .queue_count = batch_choose(executor, queues, queue_count)};
    if (work->queue_count == 0) {
        return RONDO_OK;
    }
    uint32_t start;
    if (!append(work, work->queue_count * sizeof(struct gpu_queue_work), &start)) {
        return fail_no_memory("a group");
    }
    /* Siblings count on each piece to do its work, so it must find room in its links. */
    work->first_piece = executor->peers.streams_wait && executor->peers.ranks_in_context > 1;
    work->piece_count = 1;
    if (!executor->peers.streams_wait && executor->peers.ranks_in_context > 1 &&
        !executor->is_capturing) {
        work->pause_tag = (uint16_t)(work->serial % UINT16_MAX + 1);
    }
    need_threads(work, work->queue_count);
    size_t index = 0;
    for (struct gpu_queue *queue = queues; queue < queues + queue_count; queue++) {
        if (batch_has(queue, executor)) {
            RETURN_IF_FAILED(add_queue(queue, index++));
        }
    }
    if (work->bytes > executor->state_layout.kept_programs - executor->state_layout.stored_work) {
        return fail(RONDO_ERROR_USAGE, "a group has too many different collectives: divide it");
    }
    publish_serial(executor);
    return RONDO_OK;
}

void work_describe_launch(const struct gpu_executor *executor, struct gpu_launch *launch) {
    const struct work *work = &executor->work;
    const bool is_stored = work->bytes > GPU_INLINE_WORK_BYTES;
    memset(launch, 0, offsetof(struct gpu_launch, work));
    launch->state = executor->state;
    launch->signals = executor->signals.address;
    launch->proxy_counts = executor->state + executor->state_layout.proxy_counts;
    launch->scratch = executor->state + executor->state_layout.scratch;
    launch->failures = executor->kernels.failures;
    launch->stamp_log = executor->stamps.log.address;
    launch->stamp_counter = executor->stamps.counter;
    launch->stored_work = executor->state + executor->state_layout.stored_work;
    memcpy(launch->links, executor->layout.links, sizeof launch->links);
    launch->scratch_bytes = (uint32_t)executor->layout.scratch_bytes;
    launch->inbox_bytes = (uint32_t)executor->layout.inbox_bytes;
    launch->work_bytes = is_stored ? 0 : (uint32_t)work->bytes;
    launch->has_shortcut = work->has_shortcut && !is_stored;
    launch->has_last_stamp = work->has_last_stamp;
    launch->pause_tag = work->pause_tag;
    launch->first_piece = (uint8_t)work->first_piece;
    launch->streams_wait = executor->peers.streams_wait;
    launch->leaves_the_gpu = executor->peers.has_proxy || !executor->peers.on_one_gpu ||
                             !executor->inboxes.all_have_peer_access;
    launch->serial = serial_for_proxy(executor);
    launch->all_rank_count = (uint16_t)executor->rank_count;
    launch->rank = (uint8_t)executor->peers.local_index;
    launch->rank_count = (uint8_t)executor->peers.local_count;
    launch->channel_count = (uint8_t)executor->layout.channel_count;
    launch->queue_count = (uint8_t)work->queue_count;
    for (int channel = 0, block = 0; block < (int)work->block_count; channel++) {
        if (work->has_block[channel]) {
            launch->channel_of_block[block++] = (uint8_t)channel;
        }
    }
    memcpy(launch->work, work->data, launch->work_bytes);
}
