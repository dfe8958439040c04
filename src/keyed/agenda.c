#include "keyed/agenda.h"

#include "keyed/cycles.h"
#include "keyed/disagreement.h"

#include <stdlib.h>
#include <string.h>

/* Kept from the first rank's closing until the last's, after which nobody can mention the scope. */
struct closed_scope {
    uint32_t scope;
    int closings;
    struct closed_scope *next;
};

rondo_status agenda_open(struct agenda *agenda, const struct peer_table *peers) {
    *agenda = (struct agenda){.peers = peers, .keys.rank_count = peers->rank_count};
    agenda->arrival_counts = calloc((size_t)peers->rank_count, sizeof *agenda->arrival_counts);
    return agenda->arrival_counts ? RONDO_OK : fail_no_memory("the table of keys");
}

void agenda_close(struct agenda *agenda, struct queue *unlaunched) {
    queue_take_all(unlaunched, &agenda->dropped);
    while (agenda->keys.earliest) {
        const struct use *use = agenda->keys.earliest;
        if (use->own) {
            queue_push(unlaunched, use->own);
        }
        keys_retire(&agenda->keys, use->key);
    }
    while (agenda->closed_scopes) {
        struct closed_scope *closed = agenda->closed_scopes;
        agenda->closed_scopes = closed->next;
        free(closed);
    }
    keys_free(&agenda->keys);
    ready_free(&agenda->ready);
    free(agenda->arrival_counts);
    *agenda = (struct agenda){0};
}

rondo_status agenda_number(struct agenda *agenda, struct announcement *announcement) {
    struct key *submitted = NULL;
    struct mention *mention = first_mention(announcement);
    for (uint32_t i = 0; i < announcement->mention_count; i++) {
        struct key *key;
        RETURN_IF_FAILED(keys_find(&agenda->keys, announcement->scope, mention, &key));
        const bool means_latest = i > 0 && key->own_uses > 0;
        mention->number = key->own_uses - means_latest;
        submitted = i == 0 ? key : submitted;
        mention = next_mention(mention);
    }
    if (submitted) {
        submitted->own_uses++;
    }
    return RONDO_OK;
}

static bool is_complete(const struct agenda *agenda, const struct use *use) {
    return use->arrival_count == agenda->peers->rank_count;
}

static rondo_status consider(struct agenda *agenda, struct use *use) {
    if (!use || use->is_ready || !is_complete(agenda, use) || use != use->key->oldest ||
        (use->blocker_count > 0 && !use->cycle)) {
        return RONDO_OK;
    }
    use->is_ready = true;
    use->wave = agenda->wave;
    return ready_push(&agenda->ready, use);
}

static rondo_status find_use(struct agenda *agenda, uint32_t scope, const struct mention *mention,
                             int64_t now, struct key **key, struct use **use) {
    RETURN_IF_FAILED(keys_find(&agenda->keys, scope, mention, key));
    return keys_find_use(&agenda->keys, *key, mention->number, now, use);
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

static rondo_status note_shape(struct use *use, int rank, int rank_count,
                               const struct announcement *announcement) {
    const struct shape *shape = &announcement->shape;
    if (use->arrival_count == 0) {
        use->shape = *shape;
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
    memcpy((char *)use->counts + (size_t)rank * row_bytes, uneven_counts(announcement, rank_count),
           row_bytes);
    return RONDO_OK;
}

static rondo_status add_dependency(struct agenda *agenda, struct use *use, struct use *blocker,
                                   int rank) {
    const struct dependent *latest = blocker->dependents;
    if (latest && latest->key == use->key && latest->number == use->number) {
        return RONDO_OK;
    }
    struct dependent *dependent = malloc(sizeof *dependent);
    if (!dependent) {
        return fail_no_memory("a dependency");
    }
    *dependent = (struct dependent){use->key, use->number, rank, blocker->dependents};
    blocker->dependents = dependent;
    use->blocker_count++;
    agenda->has_new_dependencies = true;
    return RONDO_OK;
}

static rondo_status hear_use(struct agenda *agenda, int rank,
                             const struct announcement *announcement, struct queue *own,
                             int64_t now) {
    const struct mention *mention = first_mention(announcement);
    struct key *key;
    struct use *use;
    RETURN_IF_FAILED(find_use(agenda, announcement->scope, mention, now, &key, &use));
    if (!use) {
        return fail(RONDO_ERROR_INTERNAL, "rank %d announced a past use of a key", rank);
    }
    if (rank == agenda->peers->rank) {
        use->own = queue_pop(own);
    }
    RETURN_IF_FAILED(note_shape(use, rank, agenda->peers->rank_count, announcement));
    if (use->arrival_count++ == 0 || announcement->priority > use->priority) {
        use->priority = announcement->priority;
    }
    use->arrivals[rank / 64] |= UINT64_C(1) << rank % 64;
    agenda->arrival_counts[rank]++;
    agenda->complete_count += is_complete(agenda, use);

    for (uint32_t i = 1; i < announcement->mention_count; i++) {
        mention = next_mention(mention);
        struct use *blocker;
        RETURN_IF_FAILED(find_use(agenda, announcement->scope, mention, now, &key, &blocker));
        if (blocker) {
            RETURN_IF_FAILED(add_dependency(agenda, use, blocker, rank));
        } else if (key->was_refused) {
            follow_refusal(use, key);
        }
    }
    return consider(agenda, use);
}

/* The uses of a key are listed from the oldest, so each is the oldest when its turn comes. */
static void drop_uses(struct agenda *agenda, uint32_t scope) {
    ready_remove_scope(&agenda->ready, scope);
    for (struct use *use = agenda->keys.earliest, *later; use; use = later) {
        later = use->later;
        if (use->key->scope != scope) {
            continue;
        }
        for (int rank = 0; !is_complete(agenda, use) && rank < agenda->peers->rank_count; rank++) {
            agenda->arrival_counts[rank] -= use_has_arrival(use, rank);
        }
        if (use->own) {
            queue_push(&agenda->dropped, use->own);
        }
        keys_retire(&agenda->keys, use->key);
    }
}

static rondo_status hear_closing(struct agenda *agenda, uint32_t scope,
                                 struct closed_scope **place) {
    if (!*place) {
        *place = calloc(1, sizeof **place);
        if (!*place) {
            return fail_no_memory("the table of keys");
        }
        (*place)->scope = scope;
        drop_uses(agenda, scope);
    }
    struct closed_scope *closed = *place;
    if (++closed->closings == agenda->peers->rank_count) {
        keys_forget_scope(&agenda->keys, scope);
        *place = closed->next;
        free(closed);
    }
    return RONDO_OK;
}

rondo_status agenda_hear(struct agenda *agenda, int rank, const struct announcement *announcement,
                         struct queue *own, int64_t now) {
    struct closed_scope **closed = &agenda->closed_scopes;
    while (*closed && (*closed)->scope != announcement->scope) {
        closed = &(*closed)->next;
    }
    const bool is_closing = announcement->mention_count == 0;
    if (!is_closing && !*closed) {
        return hear_use(agenda, rank, announcement, own, now);
    }
    if (rank == agenda->peers->rank) {
        queue_push(&agenda->dropped, queue_pop(own));
    }
    return is_closing ? hear_closing(agenda, announcement->scope, closed) : RONDO_OK;
}

rondo_status agenda_break_cycles(struct agenda *agenda) {
    if (!agenda->has_new_dependencies) {
        return RONDO_OK;
    }
    agenda->has_new_dependencies = false;
    RETURN_IF_FAILED(cycles_mark(&agenda->keys, &agenda->searches));
    for (struct use *use = agenda->keys.earliest; use; use = use->later) {
        RETURN_IF_FAILED(consider(agenda, use));
    }
    return RONDO_OK;
}

/* A launch follows pointers to places that are far apart. Each is fetched a few launches sooner. */
static FORCED_INLINE void prefetch_coming_launches(const struct ready *ready) {
    const struct use *use = ready_peek_ahead(ready, 9);
    prefetch_bytes(use, use ? sizeof *use : 0);
    use = ready_peek_ahead(ready, 6);
    if (use) {
        prefetch_bytes(use->own, sizeof *use->own + sizeof *use->own->operations);
        prefetch_bytes(use->key, sizeof *use->key);
        __builtin_prefetch(use->earlier ? &use->earlier->later : NULL);
        __builtin_prefetch(use->later ? &use->later->earlier : NULL);
    }
    use = ready_peek_ahead(ready, 3);
    if (use && !use->own->event) {
        const struct operation *operation = use->own->operations;
        prefetch_bytes(operation->input, min_size(operation->input_bytes, KIB));
        __builtin_prefetch(use->own->request);
    }
}

static size_t operation_count(const struct agenda *agenda, const struct use *use) {
    return use->own->announcement->shape.is_uneven ? 2 * (size_t)agenda->peers->rank_count : 1;
}

static void note_unwritten(const struct agenda *agenda, const struct use *use) {
    use->key->unwritten = (struct address_range){0};
    for (size_t i = 0; i < operation_count(agenda, use); i++) {
        const struct operation *operation = &use->own->operations[i];
        const uintptr_t output = (uintptr_t)operation->output;
        widen(&use->key->unwritten, output, output + operation->output_bytes);
    }
}

int agenda_vote(const struct agenda *agenda, const struct use *use) {
    for (size_t i = 0; i < operation_count(agenda, use); i++) {
        const struct operation *operation = &use->own->operations[i];
        const uintptr_t input = (uintptr_t)operation->input;
        if (max_size(input, use->unwritten.start) <
            min_size(input + operation->input_bytes, use->unwritten.end)) {
            return agenda->peers->rank;
        }
    }
    return agenda->peers->rank_count;
}

static rondo_status move_to_batch(struct agenda *agenda, struct use *use, struct batch *batch) {
    prefetch_coming_launches(&agenda->ready);
    use->key->was_refused = batch->status != RONDO_OK;
    if (use->key->was_refused) {
        note_unwritten(agenda, use);
    }
    queue_push(&batch->members, use->own);
    use->own = NULL;
    batch->member_count++;
    batch->count += use->shape.count;
    batch->bytes += shape_bytes(&use->shape, agenda->peers->rank_count);

    for (const struct dependent *entry = use->dependents; entry; entry = entry->next) {
        struct use *dependent = dependent_find(entry);
        if (dependent) {
            if (use->key->was_refused) {
                follow_refusal(dependent, use->key);
            }
            dependent->blocker_count--;
            RETURN_IF_FAILED(consider(agenda, dependent));
        }
    }
    struct key *key = use->key;
    keys_retire(&agenda->keys, key);
    return consider(agenda, key->oldest);
}

/* The scalars of a PreMulSum differ from one operation to the next. */
static bool is_fusible(const struct use *use, const struct fusion_limits *limits, int rank_count) {
    return !use->cycle && !use->refused_blocker && !use->shapes && !use->shape.is_uneven &&
           use->shape.op != OP_PREMUL_SUM &&
           shape_bytes(&use->shape, rank_count) <= limits->member_bytes;
}

static void judge(const struct agenda *agenda, const struct use *use, struct batch *batch) {
    batch->status = RONDO_OK;
    batch->refusal.length = 0;
    if (use->cycle) {
        text_add(&batch->refusal, "%s", use->cycle->text);
        batch->status = RONDO_ERROR_USAGE;
    } else if (disagreement_describe(use, agenda->peers, &batch->refusal)) {
        batch->status = RONDO_ERROR_MISMATCH;
    } else if (use->refused_blocker && use->first_to_read_unwritten < agenda->peers->rank_count) {
        text_add(&batch->refusal,
                 "it comes after key \"%s\", which failed, and on rank %d it would read the "
                 "output of an operation that failed",
                 use->refused_blocker->name, use->first_to_read_unwritten);
        batch->status = RONDO_ERROR_USAGE;
    }
}

rondo_status agenda_take(struct agenda *agenda, const struct fusion_limits *limits,
                         struct batch *batch) {
    const int rank_count = agenda->peers->rank_count;
    struct use *first = ready_pop(&agenda->ready);
    const uint64_t class = shape_class(&first->shape);
    const bool takes_more = is_fusible(first, limits, rank_count);
    batch->member_count = 0;
    batch->count = 0;
    batch->bytes = 0;
    judge(agenda, first, batch);
    agenda->wave++;
    RETURN_IF_FAILED(move_to_batch(agenda, first, batch));

    /* One that this very batch has made ready may need its results. */
    for (const struct use *next; takes_more && (next = ready_peek(&agenda->ready));) {
        if (next->wave == agenda->wave || shape_class(&next->shape) != class ||
            !is_fusible(next, limits, rank_count) ||
            batch->bytes + shape_bytes(&next->shape, rank_count) > limits->batch_bytes) {
            break;
        }
        RETURN_IF_FAILED(move_to_batch(agenda, ready_pop(&agenda->ready), batch));
    }
    return RONDO_OK;
}
