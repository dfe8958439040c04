#include "network/dial.h"

#include "base/system.h"
#include "base/util.h"
#include "network/tcp.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>

#define HEAD_START (50 * MILLISECOND)
#define SHORTEST_REST MILLISECOND
#define LONGEST_REST (250 * MILLISECOND)
#define LOOK_AGAIN (250 * MILLISECOND)

enum {
    MOST_ATTEMPTS = 2 * MOST_ADDRESSES
};

enum stage {
    STAGE_RESTING,
    STAGE_AWAITS_CHALLENGE,
    STAGE_CHALLENGED,
    STAGE_AWAITS_ANSWER
};

/* The calls to one address. */
struct attempt {
    struct watched watched;
    struct dial *dial;
    union address address;
    enum stage stage;
    int64_t begun_at;
    int64_t rests_until;
    int64_t rest;
    int failures;
    const char *outcome; /* of the last call, unless `error` is set */
    int error;
    struct handshake handshake;
    size_t received;
};

struct dial {
    struct dial_order order;
    struct timer timer;
    int64_t begun_at;
    int64_t sent_away_at; /* for the first time; 0 until then */
    int rounds_reported;
    int attempt_count;
    struct attempt attempts[MOST_ATTEMPTS];
};

void dial_cancel(struct dial **dial) {
    if (!*dial) {
        return;
    }
    for (int i = 0; i < (*dial)->attempt_count; i++) {
        loop_close(&(*dial)->attempts[i].watched);
    }
    timer_stop(&(*dial)->timer);
    free(*dial);
    *dial = NULL;
}

void dial_describe(const struct dial *dial, struct text *text) {
    for (int i = 0; i < dial->attempt_count; i++) {
        const struct attempt *attempt = &dial->attempts[i];
        text_add(text, "%s", i > 0 ? ", " : "");
        address_describe(&attempt->address, text);
        text_add(text, " (%s)", attempt->error ? strerror(attempt->error) : attempt->outcome);
    }
    if (dial->attempt_count == 0) {
        text_add(text, "nothing, since no address of the peer can be used from here");
    }
}

/* The next address that has not been tried need not wait any longer. */
static void give_up(struct attempt *attempt, int error, const char *outcome) {
    struct dial *dial = attempt->dial;
    loop_close(&attempt->watched);
    attempt->stage = STAGE_RESTING;
    attempt->error = error;
    attempt->outcome = outcome;
    attempt->failures++;
    attempt->rests_until = clock_now() + attempt->rest;
    attempt->rest = attempt->rest < LONGEST_REST / 2 ? 2 * attempt->rest : LONGEST_REST;
    for (struct attempt *next = attempt + 1; next < dial->attempts + dial->attempt_count; next++) {
        if (next->begun_at == 0) {
            next->rests_until = 0;
            break;
        }
    }
    timer_start(&dial->timer, 0);
}

/* A listener sends a caller away if either process was stopped. That wait was no failure. */
static void note_hang_up(struct attempt *attempt) {
    if (attempt->stage != STAGE_AWAITS_CHALLENGE && attempt->dial->sent_away_at == 0) {
        attempt->dial->sent_away_at = clock_now();
    }
    give_up(attempt, errno, "hung up");
}

/* One at a time, or the peer might admit two. */
static void say_hello(struct dial *dial) {
    struct attempt *chosen = NULL;
    for (int i = dial->attempt_count - 1; i >= 0; i--) {
        if (dial->attempts[i].stage == STAGE_AWAITS_ANSWER) {
            return;
        }
        chosen = dial->attempts[i].stage == STAGE_CHALLENGED ? &dial->attempts[i] : chosen;
    }
    if (!chosen) {
        return;
    }
    struct handshake *handshake = &chosen->handshake;
    handshake->hello.magic = HANDSHAKE_MAGIC;
    handshake->hello.service = dial->order.service;
    handshake->hello.caller = dial->order.caller;
    chosen->stage = STAGE_AWAITS_ANSWER;
    chosen->received = 0;
    if (random_bytes(handshake->hello.nonce, sizeof handshake->hello.nonce) != RONDO_OK) {
        give_up(chosen, errno, "no random numbers");
        return;
    }
    handshake_prove(handshake, handshake->hello.proof, dial->order.secret);
    if (!handshake_send(chosen->watched.socket, &handshake->hello, sizeof handshake->hello)) {
        note_hang_up(chosen);
    }
}

static void take_answer(struct attempt *attempt) {
    struct dial *dial = attempt->dial;
    const struct handshake *handshake = &attempt->handshake;
    if (handshake->answer.kind == ANSWER_ABSENT ||
        !handshake_is_proven(handshake, handshake->answer.proof, dial->order.secret)) {
        give_up(attempt, 0, "another process or job, or another secret");
        return;
    }
    const int socket =
        handshake->answer.kind == ANSWER_WELCOME ? loop_hand_over(&attempt->watched) : -1;
    const struct dial_order order = dial->order;
    dial_cancel(&dial);
    order.on_answer(order.owner, socket);
}

static void hear(struct watched *watched) {
    struct attempt *attempt = CONTAINER_OF(watched, struct attempt, watched);
    struct handshake *handshake = &attempt->handshake;
    const bool awaits_challenge = attempt->stage == STAGE_AWAITS_CHALLENGE;
    const enum progress progress =
        awaits_challenge ? handshake_receive(watched->socket, &handshake->challenge,
                                             sizeof handshake->challenge, &attempt->received)
                         : handshake_receive(watched->socket, &handshake->answer,
                                             sizeof handshake->answer, &attempt->received);
    if (progress == PROGRESS_FAILED) {
        note_hang_up(attempt);
    } else if (progress == PROGRESS_PARTIAL) {
        return;
    } else if (attempt->stage == STAGE_AWAITS_ANSWER) {
        take_answer(attempt);
    } else if (!awaits_challenge || handshake->challenge.magic != HANDSHAKE_MAGIC) {
        give_up(attempt, 0, "not Rondo");
    } else {
        attempt->stage = STAGE_CHALLENGED;
        attempt->received = 0;
        say_hello(attempt->dial);
    }
}

/* The listener speaks first, so a socket becomes readable whether it connects or fails to. */
static void call(struct attempt *attempt, int64_t now) {
    attempt->begun_at = now;
    attempt->received = 0;
    attempt->stage = STAGE_AWAITS_CHALLENGE;
    const int socket = tcp_new(attempt->address.any.sa_family);
    if (socket < 0) {
        give_up(attempt, errno, "no socket");
        return;
    }
    tcp_configure(socket);
    const int error =
        connect(socket, &attempt->address.any, address_length(&attempt->address)) ? errno : 0;
    if (loop_watch(&attempt->watched, socket, EPOLLIN) != RONDO_OK) {
        give_up(attempt, ENOMEM, "");
    } else if (error != 0 && error != EINPROGRESS) {
        give_up(attempt, error, "");
    }
}

/* One that has connected may wait for ever: the peer's process could be stopped. */
static bool is_lost(const struct attempt *attempt, int64_t now) {
    const int64_t limit = attempt->dial->order.connect_limit;
    const int socket = attempt->watched.socket;
    return limit > 0 && now - attempt->begun_at > limit &&
           (tcp_is_connecting(socket) || tcp_is_cut(socket, limit));
}

static void tend(struct timer *timer) {
    struct dial *dial = CONTAINER_OF(timer, struct dial, timer);
    const int64_t now = clock_now();
    int64_t next_look = now + LOOK_AGAIN;
    int rounds = dial->rounds_reported + 1;
    for (struct attempt *each = dial->attempts; each < dial->attempts + dial->attempt_count;
         each++) {
        if (each->stage != STAGE_RESTING && is_lost(each, now)) {
            give_up(each, 0, "no answer");
        } else if (each->stage == STAGE_RESTING && each->rests_until <= now) {
            call(each, now);
        }
        if (each->stage == STAGE_RESTING && each->rests_until < next_look) {
            next_look = each->rests_until;
        }
        rounds = each->failures < rounds ? each->failures : rounds;
    }
    timer_start(timer, next_look - now);
    say_hello(dial);
    if (rounds > dial->rounds_reported) {
        dial->rounds_reported = rounds;
        struct text tried = {0};
        dial_describe(dial, &tried);
        const int64_t since = dial->sent_away_at != 0 ? dial->sent_away_at : dial->begun_at;
        dial->order.on_failure(dial->order.owner, tried.string, now - since);
    }
}

static void add_attempt(struct dial *dial, const union address *address) {
    if (dial->attempt_count < MOST_ATTEMPTS) {
        dial->attempts[dial->attempt_count] =
            (struct attempt){.watched = {.socket = -1, .on_ready = hear},
                             .dial = dial,
                             .address = *address,
                             .rests_until = dial->begun_at + dial->attempt_count * HEAD_START,
                             .rest = SHORTEST_REST,
                             .outcome = "no answer yet"};
        dial->attempt_count++;
    }
}

/* A link-local address could be on any of our links. */
static void add_attempts(struct dial *dial, union address address) {
    if (!address_is_link_local(&address)) {
        add_attempt(dial, &address);
        return;
    }
    const struct interfaces *own = dial->order.own;
    for (int i = 0; i < own->count; i++) {
        address.v6.sin6_scope_id = if_nametoindex(own->list[i].name);
        add_attempt(dial, &address);
    }
}

rondo_status dial_start(const struct dial_order *order, struct dial **dial) {
    struct dial *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a connection");
    }
    made->order = *order;
    made->begun_at = clock_now();
    made->timer.on_due = tend;

    union address addresses[MOST_ADDRESSES];
    const int count = contact_addresses(&order->contact, addresses);
    for (int i = 0; i < 2 * count; i++) {
        const union address *address = &addresses[(order->first_address + i) % count];
        if (interfaces_have(order->own, address) == (i >= count)) {
            add_attempts(made, *address);
        }
    }
    timer_start(&made->timer, 0);
    *dial = made;
    return RONDO_OK;
}
