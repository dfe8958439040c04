#include "keyed/scheduler.h"

#include "util/util.h"

#include <stdlib.h>
#include <string.h>

rondo_status scheduler_open(struct scheduler *scheduler, const struct peer_table *peers) {
    *scheduler = (struct scheduler){.peers = peers};
    keys_init(&scheduler->keys, peers->rank_count);
    TAILQ_INIT(&scheduler->dropped);
    scheduler->arrival_counts = calloc((size_t)peers->rank_count, sizeof(uint64_t));
    return scheduler->arrival_counts ? RONDO_OK : fail_no_memory("the table of keys");
}

void scheduler_close(struct scheduler *scheduler, struct submissions *unlaunched) {
    TAILQ_CONCAT(unlaunched, &scheduler->dropped, in_list);
    for (const struct use *use; (use = TAILQ_FIRST(&scheduler->keys.uses));) {
        if (use->own) {
            submissions_push(unlaunched, use->own);
        }
        keys_retire(&scheduler->keys, use->key);
    }
    size_t cursor = 0;
    for (void *closed; (closed = hash_table_next(&scheduler->closed_scopes, &cursor));) {
        free(closed);
    }
    hash_table_free(&scheduler->closed_scopes);
    keys_free(&scheduler->keys);
    ready_free(&scheduler->ready);
    free(scheduler->arrival_counts);
}

/* A key in `after` means its latest use on this rank or, if it has had none, its next. */
rondo_status scheduler_number(struct scheduler *scheduler, struct key_message *message) {
    if (message->ref_count == 0) {
        return RONDO_OK;
    }
    struct key_ref *ref = first_ref(message);
    struct key *submitted;
    RETURN_IF_FAILED(keys_get(&scheduler->keys, message->scope, ref, &submitted));
    ref->number = submitted->own_uses;
    for (uint32_t i = 1; i < message->ref_count; i++) {
        ref = next_ref(ref);
        const struct key *key = keys_find(&scheduler->keys, ref);
        if (key && key->own_uses > 0) {
            ref->number = key->own_uses - 1;
        } else {
            ref->number = ref->is_once ? FINISHED_USE : 0;
        }
    }
    submitted->own_uses++;
    return RONDO_OK;
}

static size_t shape_bytes(const struct shape *shape, int rank_count) {
    const struct kind_info *kind = &kind_table[shape->kind];
    const bool is_per_rank =
        kind->input == EXTENT_COUNT_PER_RANK || kind->output == EXTENT_COUNT_PER_RANK;
    return shape->count * type_table[shape->type].bytes * (is_per_rank ? (size_t)rank_count : 1);
}

static bool is_oldest(const struct use *use) {
    return use == TAILQ_FIRST(&use->key->uses);
}

static bool is_complete(const struct scheduler *scheduler, const struct use *use) {
    return use->arrival_count == scheduler->peers->rank_count;
}

static rondo_status consider(struct scheduler *scheduler, struct use *use) {
    if (!use || use->is_ready || !is_complete(scheduler, use) || !is_oldest(use) ||
        (use->blocker_count > 0 && !use->cycle)) {
        return RONDO_OK;
    }
    use->is_ready = true;
    use->ready_batch = scheduler->batch_count;
    return ready_push(&scheduler->ready, use);
}

static void widen(struct address_range *range, uintptr_t start, uintptr_t end) {
    if (start < end) {
        range->start = range->end == 0 ? start : min_size(range->start, start);
        range->end = max_size(range->end, end);
    }
}

static void follow_refusal(struct use *use, struct key *refused) {
    use->refused_blocker = refused;
    widen(&use->unwritten, refused->unwritten.start, refused->unwritten.end);
}

static rondo_status record_shape(struct use *use, int rank, int rank_count,
                                 const struct key_message *message) {
    const struct shape *shape = &message->shape;
    if (use->arrival_count == 0) {
        use->shape = *shape;
        use->bytes = shape_bytes(shape, rank_count);
    }
    const bool differs =
        shape->count != use->shape.count || shape_class(shape) != shape_class(&use->shape);
    if (differs && !use->shapes) {
        use->shapes = malloc((size_t)rank_count * sizeof *use->shapes);
        if (!use->shapes) {
            return fail_no_memory("a key");
        }
        for (int other = 0; other < rank_count; other++) {
            use->shapes[other] = use->shape;
        }
    }
    if (differs) {
        use->shapes[rank] = *shape;
    }
    if (!shape->is_uneven) {
        return RONDO_OK;
    }
    const size_t row_bytes = uneven_counts_bytes(rank_count);
    use->counts = use->counts ? use->counts : malloc((size_t)rank_count * row_bytes);
    if (!use->counts) {
        return fail_no_memory("a key");
    }
    memcpy((char *)use->counts + (size_t)rank * row_bytes, uneven_counts(message, rank_count),
           row_bytes);
    return RONDO_OK;
}

static rondo_status add_dependency(struct scheduler *scheduler, struct use *use,
                                   struct use *blocker, int rank) {
    const struct dependent *latest = TAILQ_FIRST(&blocker->dependents);
    if (latest && latest->key == use->key && latest->number == use->number) {
        return RONDO_OK;
    }
    struct dependent *dependent = malloc(sizeof *dependent);
    if (!dependent) {
        return fail_no_memory("a dependency");
    }
    *dependent = (struct dependent){.key = use->key, .number = use->number, .rank = rank};
    TAILQ_INSERT_HEAD(&blocker->dependents, dependent, in_blocker);
    use->blocker_count++;
    /* A search visits every use, and only a dependency that joins two chains can close a cycle. */
    const bool has_follower = !TAILQ_EMPTY(&use->dependents) || TAILQ_NEXT(use, in_key);
    const bool is_blocker_held = blocker->blocker_count > 0 || !is_oldest(blocker);
    scheduler->may_have_cycle |= has_follower && is_blocker_held;
    return RONDO_OK;
}

static rondo_status add_use(struct scheduler *scheduler, int rank,
                            const struct key_message *message, struct submissions *own,
                            int64_t now) {
    const struct key_ref *ref = first_ref(message);
    struct key *key;
    struct use *use;
    RETURN_IF_FAILED(keys_get_use(&scheduler->keys, message->scope, ref, now, &key, &use));
    if (!use) {
        return fail(RONDO_ERROR_INTERNAL, "rank %d sent a past use of a key", rank);
    }
    if (rank == scheduler->peers->rank) {
        use->own = submissions_pop(own);
        first_ref(use->own->message)->number = use->number; /* for the trace */
    }
    RETURN_IF_FAILED(record_shape(use, rank, scheduler->peers->rank_count, message));
    if (use->arrival_count++ == 0 || message->priority > use->priority) {
        use->priority = message->priority;
    }
    use->is_reusable |= !ref->is_once;
    use->arrivals[rank / 64] |= UINT64_C(1) << rank % 64;
    scheduler->arrival_counts[rank]++;
    scheduler->complete_count += is_complete(scheduler, use);

    for (uint32_t i = 1; i < message->ref_count; i++) {
        ref = next_ref(ref);
        if (ref->number == FINISHED_USE) {
            continue;
        }
        struct use *blocker;
        RETURN_IF_FAILED(keys_get_use(&scheduler->keys, message->scope, ref, now, &key, &blocker));
        if (blocker) {
            RETURN_IF_FAILED(add_dependency(scheduler, use, blocker, rank));
        } else if (key->was_refused) {
            follow_refusal(use, key);
        }
    }
    return consider(scheduler, use);
}

/* The uses of a key are listed from the oldest, so each is the oldest when its turn comes. */
static void drop_uses(struct scheduler *scheduler, uint32_t scope) {
    ready_remove_scope(&scheduler->ready, scope);
    FOR_EACH_REMOVABLE(struct use, use, &scheduler->keys.uses, in_table) {
        if (use->key->scope != scope) {
            continue;
        }
        for (int rank = 0; !is_complete(scheduler, use) && rank < scheduler->peers->rank_count;
             rank++) {
            scheduler->arrival_counts[rank] -= use_has_arrival(use, rank);
        }
        if (use->own) {
            submissions_push(&scheduler->dropped, use->own);
        }
        keys_retire(&scheduler->keys, use->key);
    }
}

static rondo_status add_closing(struct scheduler *scheduler, uint32_t scope, int *closed) {
    if (!closed) {
        closed = calloc(1, sizeof *closed);
        if (!closed || !hash_table_add(&scheduler->closed_scopes, scope, closed)) {
            free(closed);
            return fail_no_memory("the table of keys");
        }
        drop_uses(scheduler, scope);
    }
    if (++*closed == scheduler->peers->rank_count) {
        keys_forget_scope(&scheduler->keys, scope);
        hash_table_remove(&scheduler->closed_scopes, scope, closed);
        free(closed);
    }
    return RONDO_OK;
}

rondo_status scheduler_add(struct scheduler *scheduler, int rank, const struct key_message *message,
                           struct submissions *own, int64_t now) {
    int *closed = hash_table_find(&scheduler->closed_scopes, message->scope, NULL, NULL);
    const bool is_closing = message->ref_count == 0;
    if (!is_closing && !closed) {
        return add_use(scheduler, rank, message, own, now);
    }
    if (rank == scheduler->peers->rank) {
        submissions_push(&scheduler->dropped, submissions_pop(own));
    }
    return is_closing ? add_closing(scheduler, message->scope, closed) : RONDO_OK;
}

rondo_status scheduler_break_cycles(struct scheduler *scheduler) {
    if (!scheduler->may_have_cycle) {
        return RONDO_OK;
    }
    scheduler->may_have_cycle = false;
    RETURN_IF_FAILED(cycles_mark(&scheduler->keys));
    struct use *use;
    TAILQ_FOREACH(use, &scheduler->keys.uses, in_table) {
        RETURN_IF_FAILED(consider(scheduler, use));
    }
    return RONDO_OK;
}

/* A launch follows pointers to places that are far apart. Each is fetched a few launches sooner. */
static FORCED_INLINE void prefetch_coming_launches(const struct ready *ready) {
    const struct use *use = ready_peek(ready, 9);
    prefetch_bytes(use, use ? sizeof *use : 0);
    use = ready_peek(ready, 6);
    if (use) {
        prefetch_bytes(use->own, sizeof *use->own + sizeof *use->own->operations);
        prefetch_bytes(use->key, sizeof *use->key);
        const struct use *next = TAILQ_NEXT(use, in_table);
        __builtin_prefetch(next ? &next->in_table : NULL);
        __builtin_prefetch((const void *)use->in_table.tqe_prev);
    }
    use = ready_peek(ready, 3);
    if (use && !use->own->event) {
        const struct operation *operation = use->own->operations;
        prefetch_bytes(operation->input, min_size(operation->input_bytes, KIB));
        __builtin_prefetch(use->own->request);
    }
}

static size_t operation_count(const struct scheduler *scheduler, const struct use *use) {
    return use->own->message->shape.is_uneven ? 2 * (size_t)scheduler->peers->rank_count : 1;
}

static void record_unwritten(const struct scheduler *scheduler, const struct use *use) {
    use->key->unwritten = (struct address_range){0};
    for (size_t i = 0; i < operation_count(scheduler, use); i++) {
        const struct operation *operation = &use->own->operations[i];
        const uintptr_t output = (uintptr_t)operation->output;
        widen(&use->key->unwritten, output, output + operation->output_bytes);
    }
}

int scheduler_vote(const struct scheduler *scheduler, const struct use *use) {
    for (size_t i = 0; i < operation_count(scheduler, use); i++) {
        const struct operation *operation = &use->own->operations[i];
        const uintptr_t input = (uintptr_t)operation->input;
        if (max_size(input, use->unwritten.start) <
            min_size(input + operation->input_bytes, use->unwritten.end)) {
            return scheduler->peers->rank;
        }
    }
    return scheduler->peers->rank_count;
}

static rondo_status move_to_batch(struct scheduler *scheduler, struct use *use,
                                  struct batch *batch) {
    prefetch_coming_launches(&scheduler->ready);
    use->key->was_refused = batch->status != RONDO_OK;
    if (use->key->was_refused) {
        record_unwritten(scheduler, use);
    }
    submissions_push(&batch->members, use->own);
    use->own = NULL;
    batch->count += use->shape.count;
    batch->bytes += use->bytes;

    const struct dependent *entry;
    TAILQ_FOREACH(entry, &use->dependents, in_blocker) {
        struct use *dependent = dependent_find(entry);
        if (dependent) {
            if (use->key->was_refused) {
                follow_refusal(dependent, use->key);
            }
            dependent->blocker_count--;
            RETURN_IF_FAILED(consider(scheduler, dependent));
        }
    }
    /* Nothing points at a key whose only use has run. One that was refused must warn followers. */
    struct key *key = use->key;
    const bool is_spent = !use->is_reusable && use->number == 0 && !key->was_refused;
    keys_retire(&scheduler->keys, key);
    if (is_spent && TAILQ_EMPTY(&key->uses)) {
        keys_forget(&scheduler->keys, key);
        return RONDO_OK;
    }
    return consider(scheduler, TAILQ_FIRST(&key->uses));
}

/* The scalars of a PreMulSum differ from one operation to the next. */
static bool is_fusible(const struct use *use, const struct fusion_limits *limits) {
    return !use->cycle && !use->refused_blocker && !use->shapes && !use->shape.is_uneven &&
           use->shape.op != OP_PREMUL_SUM && use->bytes <= limits->member_bytes;
}

static void judge(const struct scheduler *scheduler, const struct use *use, struct batch *batch) {
    batch->status = RONDO_OK;
    batch->refusal.length = 0;
    if (use->cycle) {
        text_add(&batch->refusal, "%s", use->cycle->text);
        batch->status = RONDO_ERROR_USAGE;
    } else if (use_describe_mismatch(use, scheduler->peers, &batch->refusal)) {
        batch->status = RONDO_ERROR_MISMATCH;
    } else if (use->refused_blocker &&
               use->first_to_read_unwritten < scheduler->peers->rank_count) {
        text_add(&batch->refusal,
                 "it comes after key \"%s\", which failed, and on rank %d it would read the "
                 "output of an operation that failed",
                 use->refused_blocker->name, use->first_to_read_unwritten);
        batch->status = RONDO_ERROR_USAGE;
    }
}

rondo_status scheduler_take(struct scheduler *scheduler, const struct fusion_limits *limits,
                            struct batch *batch) {
    struct use *first = ready_pop(&scheduler->ready);
    const uint64_t class = shape_class(&first->shape);
    const bool takes_more = is_fusible(first, limits);
    batch->count = 0;
    batch->bytes = 0;
    judge(scheduler, first, batch);
    scheduler->batch_count++;
    RETURN_IF_FAILED(move_to_batch(scheduler, first, batch));

    /* One that this very batch has made ready may need its results. */
    for (const struct use *next; takes_more && (next = ready_peek(&scheduler->ready, 0));) {
        if (next->ready_batch == scheduler->batch_count || shape_class(&next->shape) != class ||
            !is_fusible(next, limits) || batch->bytes + next->bytes > limits->batch_bytes) {
            break;
        }
        RETURN_IF_FAILED(move_to_batch(scheduler, ready_pop(&scheduler->ready), batch));
    }
    return RONDO_OK;
}
