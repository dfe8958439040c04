#include "call.h"

#include <limits.h>

static bool parse_int(PyObject *object, int *value) {
    const long wide = PyLong_AsLong(object);
    if (wide < INT_MIN || wide > INT_MAX) {
        PyErr_Format(PyExc_OverflowError, "%ld is out of range", wide);
        return false;
    }
    *value = (int)wide;
    return wide != -1 || !PyErr_Occurred();
}

static bool parse_address(PyObject *object, void **address) {
    *address = PyLong_AsVoidPtr(object);
    return *address || !PyErr_Occurred();
}

static bool parse_size(PyObject *object, size_t *value) {
    *value = PyLong_AsSize_t(object);
    return *value != (size_t)-1 || !PyErr_Occurred();
}

static bool parse_counts(struct call *call, PyObject *object, int rank_count) {
    if (call->kind == CALL_PUT_SIGNAL) {
        return PyArg_ParseTuple(object, "nn", &call->count, &call->offset);
    }
    if (call->kind != CALL_ALL_GATHER_V && call->kind != CALL_ALL_TO_ALL_V) {
        return parse_size(object, &call->count);
    }
    const int length = call->kind == CALL_ALL_TO_ALL_V ? 2 * rank_count : rank_count;
    if (PyTuple_Size(object) != length) {
        PyErr_Format(PyExc_ValueError, "expected a tuple of %d counts", length);
        return false;
    }
    call->count = (size_t)rank_count;
    call->counts = PyMem_Malloc((size_t)length * sizeof *call->counts);
    if (!call->counts) {
        PyErr_NoMemory();
        return false;
    }
    for (int i = 0; i < length; i++) {
        if (!parse_size(PyTuple_GetItem(object, i), &call->counts[i])) {
            return false;
        }
    }
    return true;
}

static bool parse_op(struct call *call, PyObject *object) {
    if (call->kind == CALL_SEND_TAGGED || call->kind == CALL_RECV_TAGGED) {
        size_t tag;
        const bool is_parsed = parse_size(object, &tag);
        call->tag = (uint32_t)tag;
        return is_parsed;
    }
    return parse_int(object, &call->op);
}

bool call_parse(struct call *call, PyObject *tuple, int rank_count) {
    *call = (struct call){0};
    if (PyTuple_Size(tuple) != 7) {
        PyErr_SetString(PyExc_TypeError, "a call is a tuple of 7");
        return false;
    }
    int kind;
    int type;
    void *input;
    if (!parse_int(PyTuple_GetItem(tuple, 0), &kind) ||
        !parse_address(PyTuple_GetItem(tuple, 1), &input) ||
        !parse_address(PyTuple_GetItem(tuple, 2), &call->output) ||
        !parse_int(PyTuple_GetItem(tuple, 4), &type)) {
        return false;
    }
    call->kind = (enum call_kind)kind;
    call->input = input;
    call->type = (rondo_type)type;
    return parse_counts(call, PyTuple_GetItem(tuple, 3), rank_count) &&
           parse_op(call, PyTuple_GetItem(tuple, 5)) &&
           parse_int(PyTuple_GetItem(tuple, 6), &call->root);
}

void call_clear(struct call *call) {
    PyMem_Free(call->counts);
}

rondo_status call_make(const struct call *call, rondo_comm *comm, rondo_stream stream) {
    const void *input = call->input;
    void *output = call->output;
    const size_t count = call->count;
    const rondo_type type = call->type;
    const rondo_op op = call->op;
    switch (call->kind) {
    case CALL_ALL_REDUCE:
        return rondo_all_reduce(comm, input, output, count, type, op, stream);
    case CALL_REDUCE_SCATTER:
        return rondo_reduce_scatter(comm, input, output, count, type, op, stream);
    case CALL_REDUCE:
        return rondo_reduce(comm, input, output, count, type, op, call->root, stream);
    case CALL_ALL_GATHER:
        return rondo_all_gather(comm, input, output, count, type, stream);
    case CALL_BROADCAST:
        return rondo_broadcast(comm, input, output, count, type, call->root, stream);
    case CALL_GATHER:
        return rondo_gather(comm, input, output, count, type, call->root, stream);
    case CALL_SCATTER:
        return rondo_scatter(comm, input, output, count, type, call->root, stream);
    case CALL_ALL_TO_ALL:
        return rondo_all_to_all(comm, input, output, count, type, stream);
    case CALL_BARRIER:
        return rondo_barrier(comm, stream);
    case CALL_ALL_GATHER_V:
        return rondo_all_gather_v(comm, input, output, call->counts, NULL, type, stream);
    case CALL_ALL_TO_ALL_V:
        return rondo_all_to_all_v(comm, input, call->counts, NULL, output, call->counts + count,
                                  NULL, type, stream);
    case CALL_SEND:
        return rondo_send(comm, input, count, type, call->root, stream);
    case CALL_RECV:
        return rondo_recv(comm, output, count, type, call->root, stream);
    case CALL_SEND_TAGGED:
        return rondo_send_tagged(comm, input, count, type, call->root, call->tag);
    case CALL_RECV_TAGGED:
        return rondo_recv_tagged(comm, output, count, type, call->root, call->tag, (int *)input);
    case CALL_PUT_SIGNAL:
        return rondo_put_signal(comm, input, count, type, call->root, output, call->offset, op,
                                stream);
    case CALL_SIGNAL:
        return rondo_signal(comm, call->root, op, stream);
    case CALL_WAIT_SIGNAL:
        return rondo_wait_signal(comm, call->root, op, (int)count, stream);
    }
    return rondo_report_error(RONDO_ERROR_ARGUMENT, "there is no such kind of call");
}

rondo_status call_submit(const struct call *call, rondo_comm *comm, const rondo_key *key,
                         rondo_stream stream, rondo_request **request) {
    rondo_keyed *keyed;
    const rondo_status status = rondo_comm_keyed(comm, &keyed);
    if (status != RONDO_OK) {
        return status;
    }
    const void *input = call->input;
    void *output = call->output;
    const size_t count = call->count;
    const rondo_type type = call->type;
    const rondo_op op = call->op;
    const int root = call->root;
    switch (call->kind) {
    case CALL_ALL_REDUCE:
        return rondo_keyed_all_reduce(keyed, key, input, output, count, type, op, stream, request);
    case CALL_REDUCE_SCATTER:
        return rondo_keyed_reduce_scatter(keyed, key, input, output, count, type, op, stream,
                                          request);
    case CALL_REDUCE:
        return rondo_keyed_reduce(keyed, key, input, output, count, type, op, root, stream,
                                  request);
    case CALL_ALL_GATHER:
        return rondo_keyed_all_gather(keyed, key, input, output, count, type, stream, request);
    case CALL_BROADCAST:
        return rondo_keyed_broadcast(keyed, key, input, output, count, type, root, stream, request);
    case CALL_GATHER:
        return rondo_keyed_gather(keyed, key, input, output, count, type, root, stream, request);
    case CALL_SCATTER:
        return rondo_keyed_scatter(keyed, key, input, output, count, type, root, stream, request);
    case CALL_ALL_TO_ALL:
        return rondo_keyed_all_to_all(keyed, key, input, output, count, type, stream, request);
    case CALL_BARRIER:
        return rondo_keyed_barrier(keyed, key, stream, request);
    case CALL_ALL_GATHER_V:
        return rondo_keyed_all_gather_v(keyed, key, input, output, call->counts, NULL, type, stream,
                                        request);
    case CALL_ALL_TO_ALL_V:
        return rondo_keyed_all_to_all_v(keyed, key, input, call->counts, NULL, output,
                                        call->counts + count, NULL, type, stream, request);
    default:
        return rondo_report_error(RONDO_ERROR_ARGUMENT, "only a collective can have a key");
    }
}
