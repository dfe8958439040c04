/*
 * The Request type. The library's threads never take the GIL, since that would stall other work and
 * is unsafe while Python exits. They only put a completion in a queue.
 */
#include "native.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/queue.h>

struct completion_queue {
    pthread_mutex_t lock;
    pthread_cond_t is_filled;
    TAILQ_HEAD(, completion) completions;
    atomic_size_t count; /* it changes under the lock, and can be read without */
};

/* References that a Python thread must be given once a request is complete. */
struct completion {
    PyObject *contents;
    PyObject *owner; /* the communicator or request, which must last as long */
    struct completion_queue *queue;
    TAILQ_ENTRY(completion) in_queue;
};

struct request {
    PyObject object;
    rondo_request *handle;
    struct completion *buffers; /* NULL once it has been seen to succeed */
};

static PyTypeObject *request_type;
static struct completion_queue callbacks;
static struct completion_queue spent_buffers;

/* In a forked child too, where the threads that used them are gone. */
static void reset_queues(void) {
    const struct completion_queue empty = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                           .is_filled = PTHREAD_COND_INITIALIZER};
    callbacks = empty;
    spent_buffers = empty;
    TAILQ_INIT(&callbacks.completions);
    TAILQ_INIT(&spent_buffers.completions);
}

static struct completion *completion_new(struct completion_queue *queue, PyObject *contents,
                                         PyObject *owner) {
    struct completion *completion = malloc(sizeof *completion);
    if (!completion) {
        PyErr_NoMemory();
        return NULL;
    }
    *completion = (struct completion){
        .contents = Py_NewRef(contents), .owner = Py_XNewRef(owner), .queue = queue};
    return completion;
}

static void completion_free(struct completion *completion) {
    Py_DECREF(completion->contents);
    Py_XDECREF(completion->owner);
    free(completion);
}

static void deliver(rondo_status Py_UNUSED(status), void *context) {
    struct completion *completion = context;
    struct completion_queue *queue = completion->queue;
    pthread_mutex_lock(&queue->lock);
    TAILQ_INSERT_TAIL(&queue->completions, completion, in_queue);
    queue->count++;
    pthread_mutex_unlock(&queue->lock);
    pthread_cond_signal(&queue->is_filled);
}

static struct completion *collect(struct completion_queue *queue) {
    pthread_mutex_lock(&queue->lock);
    while (queue->count == 0) {
        pthread_cond_wait(&queue->is_filled, &queue->lock);
    }
    struct completion *completion = TAILQ_FIRST(&queue->completions);
    TAILQ_REMOVE(&queue->completions, completion, in_queue);
    queue->count--;
    pthread_mutex_unlock(&queue->lock);
    return completion;
}

/* Only the holder of the GIL collects these, so what it has counted is still there. */
void request_release_buffers(void) {
    while (spent_buffers.count > 0) {
        completion_free(collect(&spent_buffers));
    }
}

PyObject *next_callback(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyThreadState *thread = PyEval_SaveThread();
    struct completion *completion = collect(&callbacks);
    PyEval_RestoreThread(thread);
    PyObject *callback = Py_NewRef(completion->contents);
    completion_free(completion);
    return callback;
}

PyObject *post_callback(PyObject *Py_UNUSED(module), PyObject *callback) {
    struct completion *completion = completion_new(&callbacks, callback, NULL);
    if (!completion) {
        return NULL;
    }
    deliver(RONDO_OK, completion);
    Py_RETURN_NONE;
}

PyObject *request_new(PyObject *comm, PyObject *buffers, rondo_request ***handle) {
    struct completion *completion = completion_new(&spent_buffers, buffers, comm);
    if (!completion) {
        return NULL;
    }
    struct request *request = (struct request *)PyType_GenericAlloc(request_type, 0);
    if (!request) {
        completion_free(completion);
        return NULL;
    }
    request->buffers = completion;
    *handle = &request->handle;
    return &request->object;
}

/* A bytearray, for one, cannot be resized while it is held. After an error a GPU may still write.
 */
static PyObject *report(struct request *request, rondo_status status) {
    struct completion *buffers = request->buffers;
    if (status == RONDO_OK && buffers) {
        request->buffers = NULL;
        completion_free(buffers);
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

/* The callback holds the request, which therefore is never dropped unfinished. */
static PyObject *request_notify(struct request *request, PyObject *callback) {
    struct completion *completion = completion_new(&callbacks, callback, &request->object);
    if (!completion) {
        return NULL;
    }
    const rondo_status status = rondo_request_set_callback(request->handle, deliver, completion);
    if (status != RONDO_OK) {
        completion_free(completion);
    }
    return none_or_raise(status);
}

static void request_dealloc(struct request *request) {
    if (request->handle && rondo_request_test(request->handle) == RONDO_IN_PROGRESS) {
        rondo_request_set_callback(request->handle, deliver, request->buffers);
    } else if (request->buffers) {
        completion_free(request->buffers);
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
        {"notify", METHOD(request_notify), METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, request_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"rondo._native.Request", sizeof(struct request), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    reset_queues();
    pthread_atfork(NULL, NULL, reset_queues);
    request_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return request_type && PyModule_AddType(module, request_type) == 0;
}
