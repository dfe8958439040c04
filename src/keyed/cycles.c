/* The search goes from a use to those that must follow it. A chain may be too long to recurse. */
#include "keyed/scheduler.h"

#include <stdlib.h>
#include <string.h>

enum {
    BY_REUSE = -1
};

static void add_link(const struct use *earlier, int rank, struct text *text) {
    text_add(text, " after \"%s\"", earlier->key->name);
    if (rank == BY_REUSE) {
        text_add(text, " (its previous use)");
    } else {
        text_add(text, " (on rank %d)", rank);
    }
}

/* The path leads from `first` to `last`, and `rank` puts `first` after `last`. */
static rondo_status mark(struct use *first, struct use *last, int rank) {
    struct text text = {0};
    text_add(&text, "the dependencies form a cycle: \"%s\"", first->key->name);
    add_link(last, rank, &text);
    for (const struct use *use = last; use != first && use->visit.came_from;
         use = use->visit.came_from) {
        add_link(use->visit.came_from, use->visit.rank, &text);
    }
    struct cycle *cycle = malloc(sizeof *cycle + text.length + 1);
    if (!cycle) {
        return fail_no_memory("an error message");
    }
    cycle->holders = 1;
    memcpy(cycle->text, text.string, text.length + 1);
    for (struct use *use = last; use && use != first->visit.came_from; use = use->visit.came_from) {
        if (!use->cycle) {
            use->cycle = cycle;
            cycle->holders++;
        }
    }
    cycle_release(cycle);
    return RONDO_OK;
}

/* NULL when all have been tried. */
static struct use *next_follower(struct use *use, int *rank) {
    while (use->visit.untried) {
        const struct dependent *dependent = use->visit.untried;
        use->visit.untried = TAILQ_NEXT(dependent, in_blocker);
        struct use *follower = dependent_find(dependent);
        if (follower && !follower->cycle) {
            *rank = dependent->rank;
            return follower;
        }
    }
    *rank = BY_REUSE;
    const bool was_tried = use->visit.has_tried_next_use;
    use->visit.has_tried_next_use = true;
    return was_tried ? NULL : TAILQ_NEXT(use, in_key);
}

static struct use *enter(struct use *use, struct use *came_from, int rank, uint64_t search) {
    use->visit = (struct visit){.search = search,
                                .is_on_path = true,
                                .untried = TAILQ_FIRST(&use->dependents),
                                .came_from = came_from,
                                .rank = rank};
    return use;
}

static rondo_status search_from(struct use *start, uint64_t search, bool *has_found) {
    for (struct use *use = enter(start, NULL, BY_REUSE, search); use;) {
        int rank;
        struct use *follower = next_follower(use, &rank);
        if (!follower) {
            use->visit.is_on_path = false;
            use = use->visit.came_from;
        } else if (follower->visit.search != search) {
            use = enter(follower, use, rank, search);
        } else if (follower->visit.is_on_path) {
            *has_found = true;
            RETURN_IF_FAILED(mark(follower, use, rank));
        }
    }
    return RONDO_OK;
}

/* A mark lifts dependencies but not the order of a key's uses, so one search may leave a cycle. */
rondo_status cycles_mark(struct keys *keys) {
    for (bool has_found = true; has_found;) {
        has_found = false;
        const uint64_t search = ++keys->searches;
        struct use *use;
        TAILQ_FOREACH(use, &keys->uses, in_table) {
            if (use->visit.search != search) {
                RETURN_IF_FAILED(search_from(use, search, &has_found));
            }
        }
    }
    return RONDO_OK;
}
