/* Registered memory, and messages over a connection. */
#include "gpu.h"
#include "plugin.h"

#include <stdlib.h>
#include <string.h>

/* A turn of the worker may move only a fragment, and a caller that sees nothing end may sleep. */
enum {
    MOST_TURNS = 64
};

struct region {
    ucp_mem_h memory;
    ucs_memory_type_t type;
};

int transfer_register(void *connection, void *data, int bytes, int kind, void **opaque_region) {
    struct device *device = ((struct connection *)connection)->device;
    struct region *region = malloc(sizeof *region);
    if (!region) {
        return refuse(NET_SYSTEM_ERROR, "out of memory for a region");
    }
    region->type = kind == NET_MEMORY_CUDA ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    const ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                           UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                           UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                             .address = data,
                                             .length = (size_t)bytes,
                                             .memory_type = region->type};
    pthread_mutex_lock(&device->lock);
    const ucs_status_t status = ucp_mem_map(device->context, &parameters, &region->memory);
    pthread_mutex_unlock(&device->lock);
    if (status != UCS_OK) {
        free(region);
        return refuse(NET_SYSTEM_ERROR, "cannot register %d bytes with %s (see ulimit -l): %s",
                      bytes, device->port.name, ucs_status_string(status));
    }
    *opaque_region = region;
    return NET_SUCCESS;
}

/* A region is deregistered before its connection is closed, with operations perhaps under way. */
int transfer_deregister(void *opaque_connection, void *opaque_region) {
    struct connection *connection = opaque_connection;
    struct region *region = opaque_region;
    pthread_mutex_lock(&connection->device->lock);
    ucp_mem_unmap(connection->device->context, region->memory);
    pthread_mutex_unlock(&connection->device->lock);
    free(region);
    return NET_SUCCESS;
}

/* UCX finds the registration in its cache. Naming it would tie unfinished operations to it. */
static ucp_request_param_t parameters_for(const struct region *region) {
    return (ucp_request_param_t){.op_attr_mask = UCP_OP_ATTR_FIELD_MEMORY_TYPE,
                                 .memory_type = region ? region->type : UCS_MEMORY_TYPE_HOST};
}

static ucp_tag_t full_tag(const struct connection *connection, int tag) {
    return (ucp_tag_t)connection->number << 32 | (uint32_t)tag;
}

/* The device is locked. */
static struct request *find_free_request(struct connection *connection) {
    for (int i = 0; i < MOST_REQUESTS; i++) {
        if (connection->requests[i].count == 0) {
            connection->requests[i].connection = connection;
            return &connection->requests[i];
        }
    }
    return NULL;
}

static int result_of(const struct device *device, const char *action, ucs_status_t status) {
    if (!UCS_STATUS_IS_ERR(status)) {
        return NET_SUCCESS;
    }
    return refuse(status == UCS_ERR_MESSAGE_TRUNCATED ? NET_INVALID_USAGE : NET_REMOTE_ERROR,
                  "cannot %s on %s: %s", action, device->port.name, ucs_status_string(status));
}

int transfer_send(void *sender, void *data, int bytes, int tag, void *region, void **posted) {
    struct connection *connection = sender;
    pthread_mutex_lock(&connection->device->lock);
    ucs_status_t status = connection->failure;
    struct request *request = status == UCS_OK ? find_free_request(connection) : NULL;
    if (request) {
        const ucp_request_param_t parameters = parameters_for(region);
        void *operation = ucp_tag_send_nbx(connection->endpoint, data, (size_t)bytes,
                                           full_tag(connection, tag), &parameters);
        status = UCS_PTR_STATUS(operation);
        request->count = !UCS_STATUS_IS_ERR(status);
        request->is_receive = false;
        request->operations[0] = operation;
        request->bytes[0] = bytes;
    }
    pthread_mutex_unlock(&connection->device->lock);
    *posted = UCS_STATUS_IS_ERR(status) ? NULL : request;
    return result_of(connection->device, "send", status);
}

int transfer_receive(void *receiver, int count, void **data, int *bytes, int *tags, void **regions,
                     void **posted) {
    struct connection *connection = receiver;
    if (count < 1 || count > MOST_GROUPED) {
        return refuse(NET_INVALID_ARGUMENT, "a receive takes 1 to %d buffers, not %d", MOST_GROUPED,
                      count);
    }
    pthread_mutex_lock(&connection->device->lock);
    ucs_status_t status = UCS_OK;
    struct request *request = find_free_request(connection);
    for (int i = 0; request && status == UCS_OK && i < count; i++) {
        /* Only a request tells how much came. */
        ucp_request_param_t parameters = parameters_for(regions[i]);
        parameters.op_attr_mask |= UCP_OP_ATTR_FLAG_NO_IMM_CMPL;
        void *operation = ucp_tag_recv_nbx(connection->device->worker, data[i], (size_t)bytes[i],
                                           full_tag(connection, tags[i]), UINT64_MAX, &parameters);
        if (UCS_PTR_IS_ERR(operation)) {
            status = UCS_PTR_STATUS(operation);
        } else {
            request->is_receive = true;
            request->operations[request->count++] = operation;
        }
    }
    pthread_mutex_unlock(&connection->device->lock);
    *posted = status == UCS_OK ? request : NULL;
    return result_of(connection->device, "receive", status);
}

/* A kernel that is already running must see what the card has written. It is done on return. */
int transfer_flush(void *receiver, int count, void **data, int *bytes, void **regions,
                   void **request) {
    (void)receiver;
    (void)data;
    *request = NULL;
    for (int i = 0; i < count; i++) {
        if (bytes[i] > 0 && ((const struct region *)regions[i])->type == UCS_MEMORY_TYPE_CUDA) {
            if (!gpu_flush_writes()) {
                return refuse(NET_CUDA_ERROR, "cuFlushGPUDirectRDMAWrites failed or is missing");
            }
            break;
        }
    }
    return NET_SUCCESS;
}

static ucs_status_t check_request(struct request *request) {
    for (int i = 0; i < request->count; i++) {
        void *operation = request->operations[i];
        if (!operation) {
            continue;
        }
        ucp_tag_recv_info_t received = {.length = (size_t)request->bytes[i]};
        const ucs_status_t status = request->is_receive
                                        ? ucp_tag_recv_request_test(operation, &received)
                                        : ucp_request_check_status(operation);
        if (status != UCS_OK) {
            return status;
        }
        ucp_request_free(operation);
        request->operations[i] = NULL;
        request->bytes[i] = (int)received.length;
    }
    return UCS_OK;
}

int transfer_test(void *opaque_request, int *is_done, int *bytes) {
    struct request *request = opaque_request;
    struct connection *connection = request->connection;
    struct device *device = connection->device;
    pthread_mutex_lock(&device->lock);
    ucs_status_t status = check_request(request);
    bool is_idle = false;
    for (int turn = 0; status == UCS_INPROGRESS && !is_idle && turn < MOST_TURNS; turn++) {
        is_idle = ucp_worker_progress(device->worker) == 0;
        status = check_request(request);
    }
    /* Receives belong to the worker, so UCX does not end them when an endpoint fails. */
    if (status == UCS_INPROGRESS && is_idle && connection->failure != UCS_OK) {
        status = connection->failure;
    }
    const char *action = request->is_receive ? "receive" : "send";
    *is_done = status == UCS_OK;
    if (*is_done) {
        if (bytes) {
            memcpy(bytes, request->bytes, (size_t)request->count * sizeof *bytes);
        }
        request->count = 0;
    }
    pthread_mutex_unlock(&device->lock);
    return result_of(device, action, status);
}
