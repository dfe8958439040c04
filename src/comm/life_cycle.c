#include "comm/life_cycle.h"

#include "util/handles.h"

#define IN(state) (1U << COMM_##state)

enum {
    IF_SOUND = IN(READY) | IN(SUSPENDED),
    IF_REVOKED = IN(REVOKED) | IN(SHRUNK) | IN(FINALIZED_REVOKED),
    IF_FINALIZED = IN(FINALIZED) | IN(FINALIZED_FAILED) | IN(FINALIZED_REVOKED),
    IF_SET_UP = IF_SOUND | IN(FAILED) | IF_REVOKED | IF_FINALIZED
};

static const struct transition {
    unsigned from;
    enum comm_event event;
    enum comm_state to;
} transitions[] = {
    {IN(CREATING), EVENT_SET_UP, COMM_READY},
    {IN(CREATING), EVENT_FAIL, COMM_CREATE_FAILED},
    {IN(READY), EVENT_SUSPEND, COMM_SUSPENDED},
    {IN(SUSPENDED), EVENT_RESUME, COMM_READY},
    {IF_SOUND, EVENT_FAIL, COMM_FAILED},
    {IN(FINALIZED), EVENT_FAIL, COMM_FINALIZED_FAILED},
    {IF_SOUND | IN(FAILED), EVENT_REVOKE, COMM_REVOKED},
    {IN(FINALIZED) | IN(FINALIZED_FAILED), EVENT_REVOKE, COMM_FINALIZED_REVOKED},
    {IF_SOUND | IN(FAILED), EVENT_REVOKE_BY_SHRINK, COMM_SHRUNK},
    {IF_SOUND, EVENT_FINALIZE, COMM_FINALIZED},
    /* PyTorch finalizes the parent after every shrink, and NCCL allows that. */
    {IN(SHRUNK), EVENT_FINALIZE, COMM_FINALIZED_REVOKED},
    /* A destroy waits for the set-up to end, and an abort fails it. */
    {IN(CREATE_FAILED) | IF_SET_UP, EVENT_CLOSE, COMM_CLOSED},
};

static const unsigned allowed[] = {
    [CALL_COMMUNICATE] = IN(READY),
    [CALL_CONFIGURE] = IF_SOUND | IN(FINALIZED),
    [CALL_QUERY] = IF_SET_UP,
    [CALL_GET_ERROR] = IF_SOUND | IN(FINALIZED) | IF_REVOKED,
    [CALL_SPLIT] = IF_SOUND | IN(REVOKED) | IN(SHRUNK),
    [CALL_ALL_GATHER] = IF_SOUND,
    [CALL_RESUME] = IN(SUSPENDED),
    [CALL_SHRINK] = IF_SOUND | IN(FAILED) | IN(REVOKED) | IN(SHRUNK),
    [CALL_REVOKE] = IF_SET_UP | IN(CLOSED),
    [CALL_FINALIZE] = IF_SOUND | IN(SHRUNK),
};

static bool is_in(enum comm_state state, unsigned states) {
    return (states & 1U << state) != 0;
}

static enum comm_state next_state(enum comm_state state, enum comm_event event) {
    for (size_t i = 0; i < COUNT_OF(transitions); i++) {
        if (transitions[i].event == event && is_in(state, transitions[i].from)) {
            return transitions[i].to;
        }
    }
    return state;
}

bool life_cycle_advance(_Atomic enum comm_state *state, enum comm_event event) {
    enum comm_state from = atomic_load(state);
    for (enum comm_state to; (to = next_state(from, event)) != from;) {
        if (atomic_compare_exchange_weak(state, &from, to)) {
            return true;
        }
    }
    return false;
}

rondo_status life_cycle_check(enum comm_state state, const struct health *health,
                              enum comm_call call, const char *name) {
    if (is_in(state, allowed[call])) {
        return RONDO_OK;
    }
    if (state == COMM_CREATING) {
        return call == CALL_GET_ERROR ? RONDO_IN_PROGRESS
                                      : fail(RONDO_ERROR_ARGUMENT, "comm is still being made");
    }
    if (state == COMM_CLOSED) { /* as its handle is about to be */
        status_remember(CLOSED_COMM_TEXT);
        return RONDO_ERROR_ABORTED;
    }
    if (is_in(state, IF_FINALIZED) && (call == CALL_SPLIT || call == CALL_SHRINK)) {
        return fail(RONDO_ERROR_USAGE, "parent was finalized");
    }
    if (call == CALL_FINALIZE && state == COMM_REVOKED) {
        return fail(RONDO_ERROR_ARGUMENT, "comm was revoked, so it cannot be finalized");
    }
    if (call == CALL_FINALIZE && is_in(state, IN(FINALIZED) | IN(FINALIZED_REVOKED))) {
        return fail(RONDO_ERROR_ARGUMENT, "comm was already finalized");
    }
    if (is_in(state, IF_SOUND)) {
        return fail(RONDO_ERROR_USAGE, "%s: comm is %ssuspended", name,
                    state == COMM_READY ? "not " : "");
    }
    if (state == COMM_FINALIZED) {
        return fail(RONDO_ERROR_USAGE, "%s: comm was finalized", name);
    }
    if (is_in(state, IF_REVOKED)) {
        status_remember(REVOKED_TEXT);
        return RONDO_ERROR_USAGE;
    }
    return health_recall_error(health);
}
