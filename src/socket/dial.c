#include "socket/dial.h"

#include "socket/discovery.h"
#include "socket/tcp.h"
#include "util/descriptors.h"
#include "util/log.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    MOST_ATTEMPTS = 4 * MOST_ADDRESSES
};

enum stage {
    STAGE_IDLE,
    STAGE_AWAITS_CHALLENGE,
    STAGE_CHALLENGED,
    STAGE_AWAITS_ANSWER
};

/* The calls to one address. */
struct attempt {
    struct watched watched;
    struct dial *dial;
    union address address;
    const struct interface *via; /* which calls are bound to, or NULL */
    bool is_fallback;            /* a bound call did not get through, so this one is not bound */
    enum stage stage;
    int64_t begun_at;
    int64_t retry_at;
    int64_t backoff;
    int failures;
    const char *outcome; /* of the last call, unless `error` is set */
    int error;
    enum dial_failure failure;
    struct tcp_tracker tracker;
    struct handshake handshake;
    size_t received;
    struct tls *tls; /* NULL until the listener calls for it */
};

struct dial {
    struct dial_order order;
    struct timer timer;
    int64_t begun_at;
    int64_t sent_away_at; /* for the first time; 0 until then */
    int64_t met_other_key_at;
    const char *encryption_trouble; /* NULL if it has met none */
    struct tcp_tracker troubled_link;
    int64_t asks_at;
    int64_t lacks_descriptors_since; /* 0 while it gets sockets */
    struct discovery discovery;
    bool has_warned;
    int rounds_reported;
    int attempt_count;
    struct attempt attempts[MOST_ATTEMPTS];
};

static void hang_up(struct attempt *attempt) {
    tls_free(&attempt->tls);
    loop_close(&attempt->watched);
}

void dial_cancel(struct dial **dial) {
    if (!*dial) {
        return;
    }
    for (int i = 0; i < (*dial)->attempt_count; i++) {
        hang_up(&(*dial)->attempts[i]);
    }
    discovery_close(&(*dial)->discovery);
    timer_stop(&(*dial)->timer);
    free(*dial);
    *dial = NULL;
}

int64_t dial_met_other_key_at(const struct dial *dial) {
    return dial->met_other_key_at;
}

bool dial_met_other_encryption(const struct dial *dial, struct text *text) {
    if (dial->encryption_trouble) {
        tcp_tracker_describe(&dial->troubled_link, text);
        text_add(text, ", cannot be made: %s", dial->encryption_trouble);
    }
    return dial->encryption_trouble != NULL;
}

enum dial_failure dial_failure_of(const struct dial *dial) {
    enum dial_failure best = DIAL_IMPOSSIBLE;
    for (int i = 0; i < dial->attempt_count; i++) {
        best = dial->attempts[i].failure > best ? dial->attempts[i].failure : best;
    }
    return best;
}

/* 0 is for an answer that was no welcome. */
static enum dial_failure failure_for(int error) {
    if (is_lack_of_descriptors(error) || error == ENOMEM || error == EAFNOSUPPORT) {
        return DIAL_IMPOSSIBLE;
    }
    const bool is_refusal =
        error == 0 || error == ECONNREFUSED || error == EPIPE || tcp_is_reset(error);
    return is_refusal ? DIAL_REFUSED : DIAL_UNANSWERED;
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

static bool is_bound(const struct attempt *attempt) {
    return attempt->via && !attempt->is_fallback;
}

/* The peer's answers may come in by another interface, where a bound socket cannot hear them. */
static void retry_unbound(struct attempt *attempt) {
    hang_up(attempt);
    attempt->stage = STAGE_IDLE;
    attempt->is_fallback = true;
    timer_start(&attempt->dial->timer, 0);
}

/* The next address that has not been tried need not wait any longer. */
static void give_up(struct attempt *attempt, int error, const char *outcome) {
    struct dial *dial = attempt->dial;
    if (is_bound(attempt) && (error == ENETUNREACH || error == EHOSTUNREACH)) {
        retry_unbound(attempt);
        return;
    }
    attempt->is_fallback = false;
    hang_up(attempt);
    attempt->stage = STAGE_IDLE;
    attempt->error = error;
    attempt->failure = failure_for(error);
    attempt->outcome = outcome;
    attempt->failures++;
    attempt->retry_at = clock_now() + attempt->backoff;
    attempt->backoff = min_time(2 * attempt->backoff, DIAL_LONGEST_BACKOFF);
    for (struct attempt *next = attempt + 1; next < dial->attempts + dial->attempt_count; next++) {
        if (next->begun_at == 0) {
            next->retry_at = 0;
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
    handshake->hello.caller.uid = geteuid();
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

/* The socket may have come from the reserve, if the listener has let go of that. */
static void check_reserve(const struct dial_order *order) {
    if (order->lacks_descriptors && order->service.kind != SERVICE_ROOT && !reserve_fill()) {
        atomic_store(order->lacks_descriptors, true);
    }
}

static void give_up_on_encryption(struct attempt *attempt, const char *trouble) {
    attempt->dial->encryption_trouble = trouble;
    tcp_tracker_start(&attempt->dial->troubled_link, attempt->watched.socket, 0);
    give_up(attempt, 0, trouble);
}

/* Whether the true answer has come. */
static bool continue_tls(struct attempt *attempt) {
    if (tls_await_answer(attempt->tls, &attempt->handshake.answer,
                         sizeof attempt->handshake.answer)) {
        return true;
    }
    if (errno == TLS_ERROR) {
        give_up_on_encryption(attempt, TLS_KEYS_DIFFER);
    } else if (errno != EAGAIN) {
        note_hang_up(attempt);
    }
    return false;
}

/* For a proven answer in the clear, which is never a welcome to one who encrypts. */
static void agree_on_encryption(struct attempt *attempt) {
    const struct dial_order *order = &attempt->dial->order;
    if (order->caller.protection != CALL_WITH_TLS ||
        attempt->handshake.answer.kind != ANSWER_START_TLS) {
        give_up_on_encryption(attempt, ONLY_ONE_ENCRYPTS);
        return;
    }
    attempt->tls = handshake_start_tls(&attempt->handshake, attempt->watched.socket, true,
                                       order->secret, &order->encryption);
    if (attempt->tls) {
        continue_tls(attempt); /* the client speaks first */
    } else if (tls_process_is_exiting()) {
        give_up(attempt, 0, "this process is exiting, and TLS can make no new connection then");
    } else {
        give_up(attempt, ENOMEM, "");
    }
}

static void take_answer(struct attempt *attempt) {
    struct dial *dial = attempt->dial;
    const struct handshake *handshake = &attempt->handshake;
    if (handshake->answer.kind == ANSWER_OTHER_KEY) {
        dial->met_other_key_at = dial->met_other_key_at ? dial->met_other_key_at : clock_now();
        give_up(attempt, 0, "another key; see RONDO_SECRET");
        return;
    }
    if (handshake->answer.kind == ANSWER_OTHER_USER) {
        give_up(attempt, 0, "another user's job; if it is this one, set RONDO_SECRET");
        return;
    }
    if (handshake->answer.kind == ANSWER_ABSENT ||
        !handshake_is_proven(handshake, handshake->answer.proof, dial->order.secret)) {
        give_up(attempt, 0, "another process or job, or another secret");
        return;
    }
    const bool ends_notice =
        dial->order.caller.protection == CALL_IS_NOTICE && handshake->answer.kind == ANSWER_CROSSED;
    if (!attempt->tls && !ends_notice &&
        (dial->order.encryption.is_on || handshake->answer.kind == ANSWER_ONE_ENCRYPTS)) {
        agree_on_encryption(attempt);
        return;
    }
    if (attempt->is_fallback && dial->order.service.kind == SERVICE_LINKS) {
        interface_warn_of_fallback(attempt->via);
    }
    int socket = -1;
    struct tls *tls = NULL;
    if (handshake->answer.kind == ANSWER_WELCOME) {
        socket = loop_hand_over(&attempt->watched);
        tls = attempt->tls;
        attempt->tls = NULL;
    }
    const struct dial_order order = dial->order;
    dial_cancel(&dial);
    check_reserve(&order);
    order.on_answer(order.owner, socket, tls);
}

static void read_handshake(struct watched *watched) {
    struct attempt *attempt = CONTAINER_OF(watched, struct attempt, watched);
    if (attempt->tls) {
        if (continue_tls(attempt)) {
            take_answer(attempt);
        }
        return;
    }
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

/* The source address counts too: for routes that go by it, and for the peer's answers. */
static void bind_to(const struct interface *via, int socket) {
    socket_set_option(socket, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, true);
    interface_bind(via, socket);
    if (bind(socket, &via->address.any, address_length(&via->address)) != 0) {
        log_once(LOG_WARN, "cannot call from the address of %s: %s", via->name, strerror(errno));
    }
}

/* Until the root is reached, no other host could learn of a failure. So it gets the reserve. */
static void note_lack_of_descriptors(struct dial *dial, int64_t now) {
    if (dial->order.service.kind == SERVICE_ROOT) {
        reserve_release();
    }
    if (dial->lacks_descriptors_since == 0) {
        dial->lacks_descriptors_since = now;
    }
    if (now - dial->lacks_descriptors_since >= DESCRIPTORS_AWAITED_FOR &&
        dial->order.lacks_descriptors) {
        atomic_store(dial->order.lacks_descriptors, true);
    }
}

/*
 * The kernel may give a call the very port that it is for, if nothing listens there yet. It then
 * connects to itself, and would keep the listener from that port for ever.
 */
static bool calls_itself(int socket, const union address *peer) {
    union address own = {.v6 = {0}};
    socklen_t length = sizeof own;
    return getsockname(socket, &own.any, &length) == 0 && address_equals(&own, peer) &&
           own.v4.sin_port == peer->v4.sin_port;
}

/* The listener speaks first, so a socket becomes readable whether it connects or fails to. */
static void call(struct attempt *attempt, int64_t now) {
    attempt->begun_at = now;
    attempt->received = 0;
    attempt->stage = STAGE_AWAITS_CHALLENGE;
    const int socket = tcp_new(attempt->address.any.sa_family);
    if (socket < 0) {
        give_up(attempt, errno, "no socket");
        if (is_lack_of_descriptors(attempt->error)) {
            note_lack_of_descriptors(attempt->dial, now);
        }
        return;
    }
    attempt->dial->lacks_descriptors_since = 0;
    tcp_configure(socket);
    if (is_bound(attempt)) {
        bind_to(attempt->via, socket);
    }
    const int error =
        connect(socket, &attempt->address.any, address_length(&attempt->address)) ? errno : 0;
    tcp_tracker_start(&attempt->tracker, socket, attempt->dial->order.connect_limit);
    if (loop_watch(&attempt->watched, socket, EPOLLIN) != RONDO_OK) {
        give_up(attempt, ENOMEM, "");
    } else if (error != 0 && error != EINPROGRESS) {
        give_up(attempt, error, "");
    } else if (calls_itself(socket, &attempt->address)) {
        tcp_reset(socket); /* TIME_WAIT would hold the port too */
        give_up(attempt, ECONNREFUSED, "");
    }
}

/*
 * The kernel tries ever more seldom, so a fresh call follows an outage of half the limit. One that
 * has connected may wait for ever: the peer's process could be stopped.
 */
static bool is_lost(struct attempt *attempt, int64_t now) {
    const int socket = attempt->watched.socket;
    if (!tcp_state_of(socket).is_connecting) {
        return tcp_tracker_check(&attempt->tracker, socket) == HEALTH_CUT;
    }
    const int64_t limit = attempt->dial->order.connect_limit;
    const int64_t deadline = attempt->dial->begun_at + limit;
    return limit > 0 && (now - attempt->begun_at > limit / 2 ||
                         (attempt->begun_at < deadline && now > deadline));
}

static bool needs_fallback(const struct attempt *attempt, int64_t now) {
    return is_bound(attempt) && attempt->stage == STAGE_AWAITS_CHALLENGE &&
           now - attempt->begun_at > DIAL_UNBIND_AFTER &&
           tcp_state_of(attempt->watched.socket).is_connecting;
}

/* Once every advertised address has had its turn. */
static void ask_for_more_addresses(struct dial *dial, int64_t now) {
    if (!dial->order.address_list.is_partial || now < dial->asks_at) {
        return;
    }
    for (int i = 0; i < dial->attempt_count; i++) {
        if (dial->attempts[i].begun_at == 0) {
            return;
        }
    }
    dial->asks_at = now + DIAL_DISCOVER_EVERY;
    discovery_ask(&dial->discovery, &dial->order.own->filter);
}

static void warn_if_late(struct dial *dial, int64_t now) {
    if (dial->has_warned || now - dial->begun_at < DIAL_WARN_AFTER) {
        return;
    }
    dial->has_warned = true;
    struct text text = {0};
    text_add(&text, "rank %d has not yet reached ", dial->order.caller.rank);
    if (dial->order.service.kind == SERVICE_ROOT) {
        text_add(&text, "rank 0, or the maker of the unique id,");
    } else {
        text_add(&text, "rank %d,", dial->order.service.rank);
    }
    text_add(&text, " and goes on calling ");
    dial_describe(dial, &text);
    log_once(LOG_WARN, "%s", text.string);
}

static void advance(struct timer *timer) {
    struct dial *dial = CONTAINER_OF(timer, struct dial, timer);
    const int64_t now = clock_now();
    int64_t next_look = now + DIAL_CHECK_EVERY;
    int rounds = dial->rounds_reported + 1;
    for (struct attempt *each = dial->attempts; each < dial->attempts + dial->attempt_count;
         each++) {
        if (needs_fallback(each, now)) {
            retry_unbound(each);
        }
        if (each->stage != STAGE_IDLE && is_lost(each, now)) {
            give_up(each, 0, "no answer");
            each->failure = DIAL_UNANSWERED;
        } else if (each->stage == STAGE_IDLE && each->retry_at <= now) {
            call(each, now);
        }
        if (each->stage == STAGE_IDLE && each->retry_at < next_look) {
            next_look = each->retry_at;
        }
        rounds = each->failures < rounds ? each->failures : rounds;
    }
    timer_start(timer, next_look - now);
    say_hello(dial);
    ask_for_more_addresses(dial, now);
    warn_if_late(dial, now);
    if (rounds > dial->rounds_reported) {
        dial->rounds_reported = rounds;
        struct text tried = {0};
        dial_describe(dial, &tried);
        const int64_t since = dial->sent_away_at != 0 ? dial->sent_away_at : dial->begun_at;
        dial->order.on_failure(dial->order.owner, tried.string, now - since);
    }
}

static void add_attempt(struct dial *dial, const union address *address) {
    /* No data goes to the root, and its address may well be on another network. */
    const bool only_on_link = dial->order.service.kind == SERVICE_ROOT;
    if (dial->attempt_count < MOST_ATTEMPTS) {
        dial->attempts[dial->attempt_count] = (struct attempt){
            .watched = {.socket = -1, .on_ready = read_handshake},
            .dial = dial,
            .address = *address,
            .via = interfaces_choose(dial->order.own, address, only_on_link),
            .retry_at = dial->begun_at + dial->attempt_count * DIAL_NEXT_ADDRESS_AFTER,
            .backoff = DIAL_SHORTEST_BACKOFF,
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

static void add_discovered(struct discovery *discovery, const union address *address) {
    struct dial *dial = CONTAINER_OF(discovery, struct dial, discovery);
    for (int i = 0; i < dial->attempt_count; i++) {
        if (address_equals(&dial->attempts[i].address, address)) {
            return;
        }
    }
    add_attempt(dial, address);
    dial->attempts[dial->attempt_count - 1].retry_at = 0;
    timer_start(&dial->timer, 0);
}

static void add_attempts_at(struct dial *dial, int port) {
    const struct dial_order *order = &dial->order;
    union address addresses[MOST_ADDRESSES];
    const int count = address_list_unpack(&order->address_list, addresses);
    for (int i = 0; i < 2 * count; i++) {
        union address *address = &addresses[(order->first_address + i) % count];
        address_set_port(address, port);
        if (interfaces_have(order->own, address) == (i >= count)) {
            add_attempts(dial, *address);
        }
    }
}

rondo_status dial_start(const struct dial_order *order, struct dial **dial) {
    struct dial *made = calloc(1, sizeof *made);
    if (!made) {
        return fail_no_memory("a connection");
    }
    made->order = *order;
    if (order->encryption.is_on) {
        made->order.caller.protection = order->is_notice ? CALL_IS_NOTICE : CALL_WITH_TLS;
        if (order->is_notice && !handshake_mix_in_key(made->order.secret, &order->encryption)) {
            free(made);
            return fail_no_memory("a connection");
        }
    }
    made->begun_at = clock_now();
    made->timer.on_due = advance;
    made->discovery = (struct discovery){
        .service = order->service, .port = order->address_list.port, .on_found = add_discovered};
    discovery_prepare(&made->discovery);
    for (int i = 0; i <= order->address_list.spare_ports; i++) {
        add_attempts_at(made, address_list_port(&order->address_list, i));
    }
    timer_start(&made->timer, 0);
    *dial = made;
    return RONDO_OK;
}
