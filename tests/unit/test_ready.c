/* The order in which ready keys are launched, beside a plain list that is searched for the best. */
#include "keyed/scheduler.h"
#include "support/harness.h"

#include <stdlib.h>
#include <string.h>

enum {
    MOST_USES = 40000,
    SCOPES = 3
};

static struct ready ready;
static struct use *waiting[MOST_USES]; /* in the order of their pushes */
static size_t waiting_count;

static uint64_t draw(uint64_t limit) {
    static unsigned short state[3];
    return (uint64_t)nrand48(state) % limit;
}

static void push(int priority, uint64_t ready_batch, uint8_t type, struct key *key) {
    struct use *use = malloc(sizeof *use);
    CHECK(use);
    *use = (struct use){
        .key = key, .priority = priority, .ready_batch = ready_batch, .shape.type = type};
    waiting[waiting_count++] = use;
    CHECK_EQUAL(ready_push(&ready, use), RONDO_OK);
}

static void forget(size_t index) {
    free(waiting[index]);
    waiting_count--;
    memmove((void *)&waiting[index], (void *)&waiting[index + 1],
            (waiting_count - index) * sizeof(struct use *));
}

static int64_t place_in_order(const struct use *use) {
    return ((int64_t)-use->priority * MOST_USES + (int64_t)use->ready_batch) * 256 +
           use->shape.type;
}

static void pop_and_check(void) {
    if (waiting_count == 0) {
        CHECK(!ready_peek(&ready, 0) && !ready_pop(&ready));
        return;
    }
    size_t best = 0;
    for (size_t i = 1; i < waiting_count; i++) {
        best = place_in_order(waiting[i]) < place_in_order(waiting[best]) ? i : best;
    }
    CHECK(ready_peek(&ready, waiting_count - 1) && !ready_peek(&ready, waiting_count));
    CHECK(ready_peek(&ready, 0) == waiting[best]);
    CHECK(ready_pop(&ready) == waiting[best]);
    forget(best);
}

static void remove_scope(uint32_t scope) {
    ready_remove_scope(&ready, scope);
    for (size_t i = waiting_count; i-- > 0;) {
        if (waiting[i]->key->scope == scope) {
            forget(i);
        }
    }
}

/* It fills and drains in turn. One push in `disorder` may be out of order. */
static int count_changes_of_form(uint64_t disorder) {
    struct key *keys[SCOPES];
    for (uint32_t scope = 0; scope < SCOPES; scope++) {
        CHECK((keys[scope] = calloc(1, sizeof(struct key))));
        keys[scope]->scope = scope;
    }
    int changes = 0;
    for (uint64_t turn = 0; turn < MOST_USES; turn++) {
        const bool was_heap = ready.is_heap;
        const bool is_filling = turn / 500 % 2 == 0;
        if (draw(400) == 0) {
            remove_scope((uint32_t)draw(SCOPES));
        } else if (draw(10) >= (is_filling ? 7U : 2U)) {
            pop_and_check();
        } else {
            const bool is_odd = draw(disorder) == 0;
            const int priority = is_odd ? (int)draw(3) - 1 : 0;
            const uint8_t type = is_odd ? (uint8_t)draw(3) : 1;
            push(priority, turn / 8, type, keys[draw(SCOPES)]);
        }
        changes += ready.is_heap != was_heap;
    }
    while (waiting_count > 0) {
        pop_and_check();
    }
    ready_free(&ready);
    for (int scope = 0; scope < SCOPES; scope++) {
        free(keys[scope]);
    }
    return changes;
}

static void as_a_queue(void) {
    CHECK_EQUAL(count_changes_of_form(UINT32_MAX), 0);
}

static void as_a_queue_and_a_heap_in_turn(void) {
    CHECK(count_changes_of_form(200) > 20);
    CHECK(count_changes_of_form(1) > 20);
}

int main(int argc, char **argv) {
    static const struct test_case cases[] = {CASE(as_a_queue), CASE(as_a_queue_and_a_heap_in_turn)};
    return RUN_CASES(cases, argc, argv);
}
