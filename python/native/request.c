/*
 * The Request type. The library's threads never take the GIL, since that would stall other work and
 * is unsafe while Python exits. They only put a dropped request's buffers in a list.
 */
#include "native.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

/* References that a Python thread must let go of once a request is complete. */
struct held_buffers {
    PyObject *buffers;
    PyObject *comm; /* which must last as long */
    TAILQ_ENTRY(held_buffers) link;
};

struct request {
    PyObject object;
    rondo_request *handle;
    struct held_buffers *buffers; /* NULL once it has been seen to succeed */
};

static PyTypeObject *request_type;

static struct {
    pthread_mutex_t lock;
    TAILQ_HEAD(, held_buffers) list;
    atomic_size_t count; /* it changes under the lock, and can be read without */
} spent;

/* In a forked child too, where the threads that used the list are gone. */
static void reset_spent(void) {
    pthread_mutex_init(&spent.lock, NULL);
    TAILQ_INIT(&spent.list);
    spent.count = 0;
}

static void let_go(struct held_buffers *held) {
    Py_DECREF(held->buffers);
    Py_DECREF(held->comm);
    free(held);
}

static void add_to_spent(rondo_status Py_UNUSED(status), void *context) {
    struct held_buffers *held = context;
    pthread_mutex_lock(&spent.lock);
    TAILQ_INSERT_TAIL(&spent.list, held, link);
    spent.count++;
    pthread_mutex_unlock(&spent.lock);
}

/* Only the holder of the GIL takes from the list, so what it has counted is still there. */
void request_release_buffers(void) {
    while (spent.count > 0) {
        pthread_mutex_lock(&spent.lock);
        struct held_buffers *held = TAILQ_FIRST(&spent.list);
        TAILQ_REMOVE(&spent.list, held, link);
        spent.count--;
        pthread_mutex_unlock(&spent.lock);
        let_go(held);
    }
}

PyObject *request_new(PyObject *comm, PyObject *buffers, rondo_request ***handle) {
    struct held_buffers *held = malloc(sizeof *held);
    if (!held) {
        return PyErr_NoMemory();
    }
    *held = (struct held_buffers){.buffers = Py_NewRef(buffers), .comm = Py_NewRef(comm)};
    struct request *request = (struct request *)PyType_GenericAlloc(request_type, 0);
    if (!request) {
        let_go(held);
        return NULL;
    }
    request->buffers = held;
    *handle = &request->handle;
    return &request->object;
}

/* A bytearray, for one, cannot be resized while it is held. After an error a GPU may still write.
 */
static PyObject *report(struct request *request, rondo_status status) {
    struct held_buffers *buffers = request->buffers;
    if (status == RONDO_OK && buffers) {
        request->buffers = NULL;
        let_go(buffers);
    }
    return done_or_raise(status);
}

static PyObject *request_test(struct request *request, PyObject *Py_UNUSED(arguments)) {
    return report(request, rondo_request_test(request->handle));
}

static PyObject *request_wait(struct request *request, PyObject *arguments) {
    double seconds;
    int is_alone;
    if (!PyArg_ParseTuple(arguments, "dp", &seconds, &is_alone)) {
        return NULL;
    }
    const double deadline = monotonic_seconds() + seconds;
    const int flags = is_alone && isinf(seconds) ? RONDO_WAIT_AGAIN : 0;
    rondo_status status;
    do {
        const double slice = fmax(0, fmin(seconds, SIGNAL_CHECK_SECONDS));
        PyThreadState *thread = PyEval_SaveThread();
        status = rondo_request_wait(request->handle, slice, flags);
        PyEval_RestoreThread(thread);
        if (status != RONDO_IN_PROGRESS) {
            break;
        }
        if (PyErr_CheckSignals() != 0) {
            return NULL;
        }
        seconds = deadline - monotonic_seconds();
    } while (seconds > 0);
    return report(request, status);
}

static PyObject *request_set_timeout(struct request *request, PyObject *arguments) {
    double seconds;
    if (!PyArg_ParseTuple(arguments, "d", &seconds)) {
        return NULL;
    }
    return none_or_raise(rondo_request_set_timeout(request->handle, seconds));
}

static PyObject *request_cancel(struct request *request, PyObject *Py_UNUSED(arguments)) {
    return none_or_raise(rondo_request_cancel(request->handle));
}

static void request_dealloc(struct request *request) {
    if (request->handle && rondo_request_test(request->handle) == RONDO_IN_PROGRESS) {
        rondo_request_set_callback(request->handle, add_to_spent, request->buffers);
    } else if (request->buffers) {
        let_go(request->buffers);
    }
    rondo_request_free(request->handle);
    free_object(&request->object);
}

bool request_type_add(PyObject *module) {
    static PyMethodDef methods[] = {
        {"test", METHOD(request_test), METH_NOARGS, NULL},
        {"wait", METHOD(request_wait), METH_VARARGS, NULL},
        {"set_timeout", METHOD(request_set_timeout), METH_VARARGS, NULL},
        {"cancel", METHOD(request_cancel), METH_NOARGS, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, request_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"rondo._native.Request", sizeof(struct request), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    reset_spent();
    pthread_atfork(NULL, NULL, reset_spent);
    request_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return request_type && PyModule_AddType(module, request_type) == 0;
}
