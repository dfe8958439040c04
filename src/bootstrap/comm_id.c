#include "bootstrap/comm_id.h"

#include "bootstrap/root.h"
#include "socket/dial.h"
#include "util/timeouts.h"

#include <string.h>
#include <unistd.h>

enum root_choice {
    ROOT_UNDECIDED,
    ROOT_OF_OWN_ID,
    ROOT_AT_COMM_ID
};

struct first_comm {
    pid_t process; /* a forked child has had none */
    uint64_t name[2];
    int ranks_begun;
    int ranks_ended;
    bool has_rank_0;
    bool has_failed;
    enum root_choice choice;
};

static struct first_comm first;

static bool is_first(const struct unique_id *id) {
    return first.process == getpid() && memcmp(first.name, id->name, sizeof first.name) == 0 &&
           first.ranks_ended < first.ranks_begun;
}

static bool is_own(const struct unique_id *id) {
    return id->maker.pid == getpid() && id->maker.scope == process_self().scope;
}

void comm_id_begin(const struct unique_id *id, int rank) {
    loop_lock();
    const bool is_unused = first.process != getpid();
    if (is_unused) {
        first = (struct first_comm){.process = getpid(), .name = {id->name[0], id->name[1]}};
    }
    if (is_unused || is_first(id)) {
        first.ranks_begun++;
        first.has_rank_0 |= rank == 0;
    }
    loop_unlock();
}

void comm_id_end(const struct unique_id *id, rondo_status status) {
    loop_lock();
    if (is_first(id)) {
        first.has_failed |= status != RONDO_OK;
        if (++first.ranks_ended == first.ranks_begun && first.has_failed) {
            first = (struct first_comm){0};
        }
    }
    loop_unlock();
}

bool comm_id_is_unused(void) {
    loop_lock();
    const bool is_unused = first.process != getpid();
    loop_unlock();
    return is_unused;
}

bool comm_id_seems_reused(const struct unique_id *id) {
    loop_lock();
    const bool was_used = first.process == getpid() && first.choice == ROOT_AT_COMM_ID;
    loop_unlock();
    return was_used && is_own(id);
}

/* One rank's wait. */
struct search {
    const struct unique_id *own;
    struct unique_id agreed;
    int rank;
    int rank_count;
    const struct settings *settings;

    bool has_tried_address;
    bool has_root;
    struct text error_text; /* why rank 0 has none */
    struct interfaces interfaces;
    struct dial *dial;
    bool holds_loop;
};

/* The ranks of a process all follow the first of them to find out. */
static void decide(enum root_choice choice) {
    if (first.choice == ROOT_UNDECIDED) {
        first.choice = choice;
    }
}

static void on_answer(void *owner, int socket, struct tls *tls) {
    (void)socket; /* a probe gets none */
    (void)tls;
    struct search *search = owner;
    search->dial = NULL;
    decide(ROOT_AT_COMM_ID);
}

/* The root is there, and the call that follows will give the error. */
static void on_failure(void *owner, const char *tried, int64_t failing_for) {
    (void)tried;
    (void)failing_for;
    const struct search *search = owner;
    if (dial_met_other_encryption(search->dial, &(struct text){0})) {
        decide(ROOT_AT_COMM_ID);
    }
}

static rondo_status start_probe(struct search *search) {
    const struct unique_id *id = &search->agreed;
    RETURN_IF_FAILED(interfaces_find(search->settings, &id->root, &search->interfaces));
    const struct dial_order order = {
        .address_list = id->root,
        .own = &search->interfaces,
        .service = root_name(id),
        .caller = {.rank = search->rank, .rank_count = search->rank_count, .use = ROOT_USE_PROBE},
        .secret = {id->secret[0], id->secret[1]},
        .encryption = search->settings->encryption,
        .connect_limit = (int64_t)(search->settings->net_timeout * SECOND),
        .owner = search,
        .on_answer = on_answer,
        .on_failure = on_failure};
    loop_lock();
    rondo_status status = RONDO_OK;
    if (!first.has_rank_0) {
        status = loop_hold();
        search->holds_loop = status == RONDO_OK;
    }
    if (search->holds_loop) {
        status = dial_start(&order, &search->dial);
    }
    loop_unlock();
    return status;
}

/* The port may be another communicator's, whose rank 0 was as unsure. That ends nothing. */
static rondo_status try_address(struct search *search) {
    search->has_tried_address = true;
    if (search->rank != 0) {
        return start_probe(search);
    }
    search->has_root = root_open(&search->agreed, search->settings) == RONDO_OK;
    if (!search->has_root) {
        text_add(&search->error_text, "%s", rondo_last_error());
    }
    return RONDO_OK;
}

static enum root_choice update_choice(const struct search *search) {
    const bool was_passed = root_was_called(search->own);
    const bool was_probed = search->has_root && root_was_called(&search->agreed);
    loop_lock();
    if (was_passed || first.ranks_begun >= search->rank_count) {
        decide(ROOT_OF_OWN_ID);
    } else if (was_probed) {
        decide(ROOT_AT_COMM_ID);
    }
    const enum root_choice choice = first.choice;
    loop_unlock();
    return choice;
}

static void describe_wait(const struct search *search, struct text *text) {
    text_add(text, "rank %d%s at NCCL_COMM_ID, or for any rank that was passed this process's id",
             search->rank == 0 ? 1 : 0,
             search->rank == 0 && search->rank_count > 2 ? " and the others" : "");
    if (search->error_text.length > 0) {
        text_add(text, " (%s)", search->error_text.string);
    }
    loop_lock();
    if (search->dial) {
        text_add(text, "; it tried ");
        dial_describe(search->dial, text);
    }
    loop_unlock();
}

static rondo_status await_choice(struct search *search, struct deadline deadline) {
    const int64_t began = clock_now();
    while (update_choice(search) == ROOT_UNDECIDED) {
        RETURN_IF_FAILED(deadline_error(&deadline));
        const int64_t now = clock_now();
        if (deadline_is_due(&deadline)) {
            struct text awaited = {0};
            describe_wait(search, &awaited);
            RETURN_IF_FAILED(deadline.report(&deadline, NULL, NULL, awaited.string));
        }
        if (!search->has_tried_address && now - began > TRY_COMM_ID_AFTER) {
            RETURN_IF_FAILED(try_address(search));
        }
        clock_sleep(search->has_tried_address ? DEADLINE_TICK : POLL_PERIOD);
    }
    return RONDO_OK;
}

/* The id for NCCL_COMM_ID, which is the same wherever it is made. */
static rondo_status agree_on_id(const struct settings *settings, int rank_count,
                                struct unique_id *id) {
    struct address_list root;
    RETURN_IF_FAILED(address_list_resolve(settings->comm_id, "NCCL_COMM_ID", settings, &root));
    struct text words = {0};
    text_add(&words, "%s\n%u\n%d", settings->secret, root.port, rank_count);
    unique_id_agree(words.string, id);
    id->root = root;
    return RONDO_OK;
}

rondo_status comm_id_settle(struct unique_id *id, int rank, int rank_count,
                            const struct settings *settings, const struct deadline *deadline) {
    if (!settings->comm_id[0] || id->root.port == 0 || !is_own(id)) {
        return RONDO_OK;
    }
    loop_lock();
    const bool may_meet_at_address = is_first(id);
    loop_unlock();
    if (!may_meet_at_address) {
        return RONDO_OK;
    }
    struct search search = {
        .own = id, .rank = rank, .rank_count = rank_count, .settings = settings};
    RETURN_IF_FAILED(agree_on_id(settings, rank_count, &search.agreed));
    const rondo_status status = await_choice(&search, *deadline);

    loop_lock();
    dial_cancel(&search.dial);
    if (search.holds_loop) {
        loop_release();
    }
    const bool is_at_address = status == RONDO_OK && first.choice == ROOT_AT_COMM_ID;
    loop_unlock();
    if (is_at_address) {
        root_close(id, false);
        *id = search.agreed;
    } else if (search.has_root) {
        root_close(&search.agreed, false);
    }
    return status;
}
