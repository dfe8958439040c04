/* Listening, connecting and closing. */
#include "plugin.h"
#include "util/clock.h"
#include "util/util.h"

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/random.h>

/* A close may need the peer, which may be busy. UCX finishes it when it is next called. */
#define LONGEST_CLOSE (100 * MILLISECOND)

enum {
    SPARE_CALLERS = 4 /* beyond one for each listener that waits */
};

struct handle {
    union socket_address address;
    uint32_t number;
    uint64_t key;
    struct connection *under_way; /* connect's own note, between its calls */
};

_Static_assert(sizeof(struct handle) <= NET_HANDLE_BYTES, "the ABI's limit");

/* All of a device's listeners share one of UCX's, and tell their callers apart by the key. */
struct listener {
    struct device *device;
    uint32_t number;
    uint64_t key;
    bool is_waiting;           /* for its caller, and so in the device's list */
    struct connection *caller; /* who has shown the key, until accept gives it out */
    TAILQ_ENTRY(listener) in_waiting;
};

/* Someone who has yet to show a key. */
struct caller {
    ucp_conn_request_h conn_request; /* until it is answered */
    struct connection *connection;
    TAILQ_ENTRY(caller) in_all;
};

/* ---- Endpoints. The device is locked. ---- */

static void note_failure(void *connection, ucp_ep_h endpoint, ucs_status_t status) {
    (void)endpoint;
    ((struct connection *)connection)->failure = status;
}

static ucs_status_t open_connection(struct device *device, ucp_ep_params_t parameters,
                                    struct connection **opened) {
    struct connection *connection = calloc(1, sizeof *connection);
    if (!connection) {
        return UCS_ERR_NO_MEMORY;
    }
    connection->device = device;
    parameters.field_mask |= UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | UCP_EP_PARAM_FIELD_ERR_HANDLER;
    parameters.err_mode = UCP_ERR_HANDLING_MODE_PEER;
    parameters.err_handler = (ucp_err_handler_t){note_failure, connection};
    const ucs_status_t status = ucp_ep_create(device->worker, &parameters, &connection->endpoint);
    if (status != UCS_OK) {
        free(connection);
        return status;
    }
    *opened = connection;
    return UCS_OK;
}

/* Returns whether there were any. */
static bool drop_operations(struct connection *connection) {
    bool had_any = false;
    for (int i = 0; i < MOST_REQUESTS; i++) {
        const struct request *request = &connection->requests[i];
        for (int part = 0; part < request->count; part++) {
            if (request->operations[part]) {
                ucp_request_cancel(connection->device->worker, request->operations[part]);
                ucp_request_free(request->operations[part]);
                had_any = true;
            }
        }
    }
    if (UCS_PTR_IS_PTR(connection->key_operation)) {
        ucp_request_free(connection->key_operation);
        had_any = true;
    }
    return had_any;
}

/* Only a forced close keeps UCX from the buffers of unfinished operations. */
static void close_connection(struct connection *connection, bool delivers) {
    const bool had_operations = drop_operations(connection);
    const bool is_forced = had_operations || !delivers || connection->failure != UCS_OK;
    const ucp_request_param_t how = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                     .flags = is_forced ? UCP_EP_CLOSE_FLAG_FORCE : 0};
    void *closing = ucp_ep_close_nbx(connection->endpoint, &how);
    const int64_t deadline = clock_now() + LONGEST_CLOSE;
    if (UCS_PTR_IS_PTR(closing)) {
        while (ucp_request_check_status(closing) == UCS_INPROGRESS && clock_now() < deadline) {
            if (ucp_worker_progress(connection->device->worker) == 0) {
                sched_yield();
            }
        }
        ucp_request_free(closing);
    }
    /* UCX frees the endpoint's lanes in a later turn, and there may be no other. */
    while (ucp_worker_progress(connection->device->worker) != 0 && clock_now() < deadline) {
    }
    free(connection);
}

static ucs_status_t check_key_operation(struct connection *connection) {
    void *operation = connection->key_operation;
    if (!UCS_PTR_IS_PTR(operation)) {
        return UCS_PTR_STATUS(operation);
    }
    const ucs_status_t status = ucp_request_check_status(operation);
    if (status == UCS_INPROGRESS) {
        return connection->failure == UCS_OK ? status : connection->failure;
    }
    ucp_request_free(operation);
    connection->key_operation = NULL;
    return status;
}

/* ---- The sender ---- */

static socklen_t bytes_of(const union socket_address *address) {
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

static ucs_status_t call(struct device *device, struct handle *handle) {
    const ucp_ep_params_t target = {.field_mask =
                                        UCP_EP_PARAM_FIELD_FLAGS | UCP_EP_PARAM_FIELD_SOCK_ADDR,
                                    .flags = UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
                                    .sockaddr = {&handle->address.any, bytes_of(&handle->address)}};
    const ucs_status_t status = open_connection(device, target, &handle->under_way);
    if (status == UCS_OK) {
        struct connection *connection = handle->under_way;
        const ucp_request_param_t plain = {0};
        connection->number = handle->number;
        connection->key = handle->key;
        connection->key_operation = ucp_stream_send_nbx(connection->endpoint, &connection->key,
                                                        sizeof connection->key, &plain);
    }
    return status;
}

int connection_connect(int index, void *opaque_handle, void **sender) {
    *sender = NULL;
    struct device *device = NULL;
    const int result = device_open(index, &device);
    if (result != NET_SUCCESS) {
        return result;
    }
    struct handle handle;
    memcpy(&handle, opaque_handle, sizeof handle);
    pthread_mutex_lock(&device->lock);
    ucs_status_t status = handle.under_way ? UCS_OK : call(device, &handle);
    if (status == UCS_OK) {
        ucp_worker_progress(device->worker);
        status = check_key_operation(handle.under_way);
        if (status == UCS_OK) {
            *sender = handle.under_way;
        } else if (status != UCS_INPROGRESS) {
            close_connection(handle.under_way, false);
        }
    }
    pthread_mutex_unlock(&device->lock);
    handle.under_way = status == UCS_INPROGRESS ? handle.under_way : NULL;
    memcpy(opaque_handle, &handle, sizeof handle);
    if (UCS_STATUS_IS_ERR(status)) {
        return refuse(NET_REMOTE_ERROR, "cannot connect from %s: %s", device->port.name,
                      ucs_status_string(status));
    }
    return NET_SUCCESS;
}

/* ---- The receiver ---- */

/* Closing an endpoint would call into the worker, which a callback may not do. */
static void note_caller(ucp_conn_request_h conn_request, void *opaque_device) {
    struct reception *reception = &((struct device *)opaque_device)->reception;
    struct caller *caller = reception->listener_count > 0 ? malloc(sizeof *caller) : NULL;
    if (!caller) {
        ucp_listener_reject(reception->ucx, conn_request);
        return;
    }
    *caller = (struct caller){.conn_request = conn_request};
    TAILQ_INSERT_TAIL(&reception->callers, caller, in_all);
    reception->caller_count++;
}

/*
 * UCX's listener is never destroyed. A socket that it has accepted would still point to it, and the
 * process would crash when that socket's request came.
 */
static ucs_status_t open_reception(struct device *device) {
    struct reception *reception = &device->reception;
    if (reception->ucx) {
        return UCS_OK;
    }
    TAILQ_INIT(&reception->listeners);
    TAILQ_INIT(&reception->callers);
    const union socket_address *own = &device->interface->address;
    const ucp_listener_params_t parameters = {.field_mask = UCP_LISTENER_PARAM_FIELD_SOCK_ADDR |
                                                            UCP_LISTENER_PARAM_FIELD_CONN_HANDLER,
                                              .sockaddr = {&own->any, bytes_of(own)},
                                              .conn_handler = {note_caller, device}};
    return ucp_listener_create(device->worker, &parameters, &reception->ucx);
}

static ucs_status_t start_listening(struct listener *listener, struct handle *handle) {
    struct device *device = listener->device;
    ucp_listener_attr_t bound = {.field_mask = UCP_LISTENER_ATTR_FIELD_SOCKADDR};
    ucs_status_t status = open_reception(device);
    status = status == UCS_OK ? ucp_listener_query(device->reception.ucx, &bound) : status;
    if (status != UCS_OK) {
        return status;
    }
    listener->number = ++device->last_connection;
    listener->is_waiting = true;
    TAILQ_INSERT_TAIL(&device->reception.listeners, listener, in_waiting);
    device->reception.listener_count++;
    *handle = (struct handle){.number = listener->number, .key = listener->key};
    memcpy(&handle->address, &bound.sockaddr, sizeof handle->address);
    return UCS_OK;
}

static void stop_waiting(struct listener *listener) {
    if (listener->is_waiting) {
        listener->is_waiting = false;
        TAILQ_REMOVE(&listener->device->reception.listeners, listener, in_waiting);
        listener->device->reception.listener_count--;
    }
}

int connection_listen(int index, void *opaque_handle, void **opaque_listener) {
    struct device *device = NULL;
    const int result = device_open(index, &device);
    if (result != NET_SUCCESS) {
        return result;
    }
    struct listener *listener = calloc(1, sizeof *listener);
    if (!listener || getrandom(&listener->key, sizeof listener->key, 0) != sizeof listener->key) {
        free(listener);
        return refuse(NET_SYSTEM_ERROR, "no memory or no random key for a listener");
    }
    listener->device = device;
    struct handle handle;
    pthread_mutex_lock(&device->lock);
    const ucs_status_t status = start_listening(listener, &handle);
    pthread_mutex_unlock(&device->lock);
    if (status != UCS_OK) {
        free(listener);
        return refuse(NET_SYSTEM_ERROR, "cannot listen on %s: %s", device->interface->name,
                      ucs_status_string(status));
    }
    memcpy(opaque_handle, &handle, sizeof handle);
    *opaque_listener = listener;
    return NET_SUCCESS;
}

/* It closes what the caller still has. That may add callers, at the end of the list. */
static void remove_caller(struct reception *reception, struct caller *caller) {
    TAILQ_REMOVE(&reception->callers, caller, in_all);
    reception->caller_count--;
    if (caller->conn_request) {
        ucp_listener_reject(reception->ucx, caller->conn_request);
    }
    if (caller->connection) {
        close_connection(caller->connection, false);
    }
    free(caller);
}

/* The oldest go first, so that silent ones cannot keep a peer out. */
static void remove_excess_callers(struct reception *reception) {
    const int most = reception->listener_count > 0 ? reception->listener_count + SPARE_CALLERS : 0;
    FOR_EACH_REMOVABLE(struct caller, caller, &reception->callers, in_all) {
        if (reception->caller_count > most) {
            remove_caller(reception, caller);
        }
    }
}

static ucs_status_t answer(struct device *device, struct caller *caller) {
    const ucp_ep_params_t from = {.field_mask = UCP_EP_PARAM_FIELD_CONN_REQUEST,
                                  .conn_request = caller->conn_request};
    caller->conn_request = NULL;
    const ucs_status_t status = open_connection(device, from, &caller->connection);
    if (status != UCS_OK) {
        /* It may have been a stranger. If it was the peer, its connect fails. */
        report(NET_LOG_WARN, "turned a caller away: %s", ucs_status_string(status));
        return status;
    }
    const ucp_request_param_t whole = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                       .flags = UCP_STREAM_RECV_FLAG_WAITALL};
    struct connection *connection = caller->connection;
    size_t bytes = 0;
    connection->key_operation = ucp_stream_recv_nbx(connection->endpoint, &connection->key,
                                                    sizeof connection->key, &bytes, &whole);
    return UCS_OK;
}

static void hand_to_listener(struct reception *reception, struct caller *caller) {
    struct listener *listener;
    TAILQ_FOREACH(listener, &reception->listeners, in_waiting) {
        if (listener->key == caller->connection->key) {
            listener->caller = caller->connection;
            listener->caller->number = listener->number;
            caller->connection = NULL;
            stop_waiting(listener);
            return;
        }
    }
}

static void serve_callers(struct device *device) {
    struct reception *reception = &device->reception;
    FOR_EACH_REMOVABLE(struct caller, caller, &reception->callers, in_all) {
        ucs_status_t status = caller->conn_request ? answer(device, caller) : UCS_OK;
        status = status == UCS_OK ? check_key_operation(caller->connection) : status;
        if (status == UCS_OK) {
            hand_to_listener(reception, caller);
        }
        if (status != UCS_INPROGRESS) {
            remove_caller(reception, caller);
        }
    }
}

/* UCX is also given the interface, and may choose that. Before 1.14, only this text tells. */
static void report_transports(const struct connection *connection) {
    struct device *device = connection->device;
    char *description = NULL;
    size_t bytes = 0;
    FILE *stream = open_memstream(&description, &bytes);
    if (!stream) {
        return;
    }
    ucp_ep_print_info(connection->endpoint, stream);
    fclose(stream);
    port_report_transports(&device->port, description);
    free(description);
}

int connection_accept(void *opaque_listener, void **receiver) {
    struct listener *listener = opaque_listener;
    struct device *device = listener->device;
    pthread_mutex_lock(&device->lock);
    ucp_worker_progress(device->worker);
    serve_callers(device);
    remove_excess_callers(&device->reception);
    *receiver = listener->caller;
    listener->caller = NULL;
    if (*receiver) {
        report_transports(*receiver);
    }
    pthread_mutex_unlock(&device->lock);
    return NET_SUCCESS;
}

/* ---- Closing ---- */

static int lock_and_close(struct connection *connection, bool delivers) {
    struct device *device = connection->device;
    pthread_mutex_lock(&device->lock);
    close_connection(connection, delivers);
    pthread_mutex_unlock(&device->lock);
    return NET_SUCCESS;
}

int connection_close_sender(void *sender) {
    return lock_and_close(sender, true);
}

int connection_close_receiver(void *receiver) {
    return lock_and_close(receiver, false);
}

int connection_close_listener(void *opaque_listener) {
    struct listener *listener = opaque_listener;
    pthread_mutex_lock(&listener->device->lock);
    stop_waiting(listener);
    if (listener->caller) {
        close_connection(listener->caller, false);
    }
    remove_excess_callers(&listener->device->reception);
    pthread_mutex_unlock(&listener->device->lock);
    free(listener);
    return NET_SUCCESS;
}
