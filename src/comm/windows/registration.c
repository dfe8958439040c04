/*
 * A registration is two bootstrap all-gathers. The first tells of the buffers, and the ranks of a
 * host then pass each other descriptors of them. The second tells who has failed to map one. So all
 * ranks get a window or none does, and each can take puts before any other returns.
 */
#include "comm/windows/registration.h"

#include "bootstrap/all_gather.h"
#include "mem/descriptor_socket.h"
#include "mem/window_records.h"
#include "util/backoff.h"
#include "util/log.h"
#include "util/system.h"
#include "util/timeouts.h"

#include <errno.h>
#include <stdio.h>
#include <string.h>

struct buffer_info {
    enum purpose purpose;
    struct window_extent extent;
    struct zero_copy_address address;
    char trouble[256]; /* empty if there is none */
};

struct attempt {
    const struct registration *registration;
    rondo_comm *comm;
    struct windows *windows;
    struct deadline *deadline;
    struct buffer_info own;
    struct window *window; /* NULL once it is in the table */
    rondo_window *handle;  /* from then on */
    int file;
    int socket;
};

static void note_trouble(struct attempt *attempt, const char *trouble) {
    if (trouble && !attempt->own.trouble[0]) {
        snprintf(attempt->own.trouble, sizeof attempt->own.trouble, "%s", trouble);
    }
}

static struct buffer_info info_of(const struct attempt *attempt, int rank) {
    struct buffer_info info;
    all_gather_read(&attempt->comm->peers, rank, &info, sizeof info);
    info.trouble[sizeof info.trouble - 1] = '\0';
    return info;
}

/*
 * Gives the first rank whose trouble keeps this one from mapping, or -1. On the host only those of
 * this host count, since a window that is not mapped still takes puts.
 */
static rondo_status exchange_infos(struct attempt *attempt, int *troubled) {
    const struct peer_table *peers = &attempt->comm->peers;
    RETURN_IF_FAILED(
        comm_all_gather(attempt->comm, attempt->deadline, &attempt->own, sizeof attempt->own));
    *troubled = -1;
    for (int rank = peers->rank_count - 1; rank >= 0; rank--) {
        const struct buffer_info info = info_of(attempt, rank);
        if (info.trouble[0] &&
            (windows_are_on_device(attempt->windows) || !peer_is_remote(peers, rank))) {
            *troubled = rank;
        }
    }
    return RONDO_OK;
}

/* ---- Mapping ---- */

static void map(struct attempt *attempt, int rank, int file) {
    if (!attempt->own.trouble[0]) {
        note_trouble(attempt, file < 0 ? "its process has run out of file descriptors"
                                       : window_map(attempt->windows, attempt->window, rank, file));
    }
}

/* Sends to `*next` and the ranks after it, until one has no room. */
static rondo_status send_descriptors(const struct attempt *attempt, int *next) {
    const struct peer_table *peers = &attempt->comm->peers;
    for (; *next < peers->rank_count; *next = peers_next_local(peers, *next + 1)) {
        const struct buffer_info info = info_of(attempt, *next);
        if (*next == peers->rank ||
            descriptor_send(peers, *next, &info.address, 0, 0, attempt->file)) {
            doorbell_wake(&peers->entries[*next].caller_doorbell);
        } else if (errno == EAGAIN || errno == ECONNREFUSED || errno == ECONNRESET) {
            break; /* the next all-gather's check finds a rank that is gone */
        } else {
            return fail_errno("cannot pass a window's memory to rank %d", *next);
        }
    }
    return RONDO_OK;
}

static rondo_status map_peers(struct attempt *attempt) {
    const struct peer_table *peers = &attempt->comm->peers;
    int missing = -1;
    FOR_EACH_LOCAL_RANK(rank, peers) {
        missing++;
    }
    struct backoff backoff =
        backoff_start(&peers_own_entry(peers)->caller_doorbell, SLEEP_WITHOUT_DOORBELL, true);
    rondo_status status = RONDO_OK;
    for (int next = peers_next_local(peers, 0); status == RONDO_OK; backoff_pause(&backoff)) {
        struct announcement announcement;
        int file;
        while (descriptor_receive(peers, attempt->socket, &attempt->own.address, &announcement,
                                  &file)) {
            map(attempt, (int)announcement.owner, file);
            descriptor_close(&file);
            missing--;
        }
        status = send_descriptors(attempt, &next);
        if (status != RONDO_OK || (missing <= 0 && next == peers->rank_count)) {
            break;
        }
        status = all_gather_check_next(peers, attempt->deadline);
    }
    backoff_end(&backoff);
    return status;
}

static rondo_status map_all(struct attempt *attempt) {
    note_trouble(attempt, window_reserve(attempt->windows, attempt->window));
    map(attempt, attempt->comm->rank, attempt->file);
    return attempt->windows->maps_peers ? map_peers(attempt) : RONDO_OK;
}

/* ---- One registration ---- */

static rondo_status offer_buffer(struct attempt *attempt, int *troubled) {
    const struct registration *registration = attempt->registration;
    attempt->window = window_new(attempt->windows, registration->buffer, registration->bytes);
    if (!attempt->window) {
        return fail_no_memory("a window");
    }
    RETURN_IF_FAILED(descriptor_socket_open(&attempt->socket, &attempt->own.address));
    const char *trouble =
        registration->allocated ? window_allocate(attempt->windows, attempt->window) : NULL;
    note_trouble(attempt, trouble
                              ? trouble
                              : window_export(attempt->windows, attempt->window, &attempt->file));
    attempt->own.extent = attempt->window->parts[attempt->comm->rank].extent;
    RETURN_IF_FAILED(exchange_infos(attempt, troubled));
    for (int rank = 0; rank < attempt->comm->rank_count; rank++) {
        const struct window_extent extent = info_of(attempt, rank).extent;
        attempt->window->parts[rank].extent = extent;
        if (registration->allocated && extent.bytes != registration->bytes) {
            return fail(RONDO_ERROR_MISMATCH,
                        "window_allocate: rank %d asks for %zu bytes, but rank %d for %zu", rank,
                        extent.bytes, attempt->comm->rank, registration->bytes);
        }
    }
    return RONDO_OK;
}

/* A host rank that cannot keep the window must fail, since its peers would not hear of that. */
static rondo_status add_window(struct attempt *attempt) {
    const bool is_on_device = windows_are_on_device(attempt->windows);
    if (is_on_device && attempt->own.trouble[0]) {
        return RONDO_OK;
    }
    const char *trouble = windows_add(attempt->windows, attempt->window);
    if (trouble) {
        note_trouble(attempt, trouble);
        return is_on_device ? RONDO_OK : fail_no_memory("a window");
    }
    attempt->handle = attempt->window->handle;
    attempt->window = NULL;
    return RONDO_OK;
}

/* An error leaves the ranks out of step. `*troubled` is as for exchange_infos. */
static rondo_status make_window(struct attempt *attempt, int *troubled) {
    RETURN_IF_FAILED(offer_buffer(attempt, troubled));
    if (*troubled >= 0 && windows_are_on_device(attempt->windows)) {
        return RONDO_OK;
    }
    if (*troubled < 0) {
        RETURN_IF_FAILED(map_all(attempt));
    }
    struct window *window = attempt->window;
    RETURN_IF_FAILED(add_window(attempt));
    const struct registration *registration = attempt->registration;
    struct executor *executor = &attempt->comm->executor;
    RETURN_IF_FAILED(executor_listen_for_puts(executor, true));
    if (registration->allocated) {
        RETURN_IF_FAILED(exchange_infos(attempt, troubled));
        if (*troubled < 0) {
            window_records_describe(attempt->windows, window, registration->allocated,
                                    registration->abort_flag);
        }
        return RONDO_OK;
    }
    executor_share_buffer(executor, registration->buffer, registration->bytes, false);
    RETURN_IF_FAILED(exchange_infos(attempt, troubled));
    if (*troubled < 0) {
        executor_share_buffer(executor, registration->buffer, registration->bytes, true);
    } else if (!windows_are_on_device(attempt->windows)) {
        log_info("rank %d does not map window %u, because of rank %d: %s", attempt->comm->rank,
                 window->number, *troubled, info_of(attempt, *troubled).trouble);
        window_unmap_peers(attempt->windows, window);
        *troubled = -1;
        return executor_listen_for_puts(executor, false);
    }
    return RONDO_OK;
}

static rondo_status refuse(const struct attempt *attempt, int troubled) {
    struct text text = {0};
    text_add(&text, "%s: there is no window, because of ", purpose_name(attempt->own.purpose));
    peer_name(&attempt->comm->peers, troubled, &text);
    text_add(&text, ": %s", info_of(attempt, troubled).trouble);
    if (attempt->registration->flags & RONDO_WINDOW_OPTIONAL) {
        log_once(LOG_WARN, "%s", text.string);
        return RONDO_OK;
    }
    return fail(RONDO_ERROR_ARGUMENT, "%s", text.string);
}

/* A rank counts as gone before its socket closes, as descriptor_send needs. */
rondo_status registration_run(struct bootstrap_call *call) {
    const struct registration *registration = (const struct registration *)call;
    rondo_comm *comm = call->comm;
    struct attempt attempt = {.registration = registration,
                              .comm = comm,
                              .windows = &comm->executor.windows,
                              .deadline = &call->deadline,
                              .own.purpose = call->purpose,
                              .file = -1,
                              .socket = -1};
    int troubled = -1;
    rondo_status status = make_window(&attempt, &troubled);
    if (status != RONDO_OK) {
        comm_leave_all_gathers(comm, status);
    } else if (troubled >= 0) {
        status = refuse(&attempt, troubled);
    } else {
        *registration->window = attempt.handle;
        attempt.handle = NULL;
    }
    descriptor_close(&attempt.socket);
    descriptor_close(&attempt.file);
    if (attempt.handle) {
        attempt.window = windows_remove(attempt.windows, attempt.handle);
    }
    if (attempt.window) {
        window_free(attempt.window);
    }
    return status;
}
