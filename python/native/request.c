/*
 * The Request type. The library's threads never take the GIL, since that would stall other work and
 * is unsafe while Python exits. On completion they only put a parcel in a mailbox.
 */
#include "native.h"

#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

struct mailbox {
    pthread_mutex_t lock;
    pthread_cond_t has_mail;
    struct parcel *_Atomic first; /* changed under the lock; atomic so that it can be glanced at */
    struct parcel *last;
};

/* References that a Python thread must be given once a request is complete. */
struct parcel {
    PyObject *contents;
    PyObject *owner; /* the communicator or request, which must last as long */
    struct mailbox *mailbox;
    struct parcel *next;
};

struct request {
    PyObject object;
    rondo_request *handle;
    struct parcel *buffers; /* NULL once it has been seen to succeed */
};

static PyTypeObject *request_type;
static struct mailbox notices;
static struct mailbox spent_buffers;

/* In a forked child too, where the threads that used them are gone. */
static void reset_mailboxes(void) {
    const struct mailbox empty = {.lock = PTHREAD_MUTEX_INITIALIZER,
                                  .has_mail = PTHREAD_COND_INITIALIZER};
    notices = empty;
    spent_buffers = empty;
}

static struct parcel *parcel_new(struct mailbox *mailbox, PyObject *contents, PyObject *owner) {
    struct parcel *parcel = malloc(sizeof *parcel);
    if (!parcel) {
        PyErr_NoMemory();
        return NULL;
    }
    *parcel = (struct parcel){Py_NewRef(contents), Py_XNewRef(owner), mailbox, NULL};
    return parcel;
}

static void parcel_free(struct parcel *parcel) {
    Py_DECREF(parcel->contents);
    Py_XDECREF(parcel->owner);
    free(parcel);
}

static void deliver(rondo_status Py_UNUSED(status), void *context) {
    struct parcel *parcel = context;
    struct mailbox *mailbox = parcel->mailbox;
    pthread_mutex_lock(&mailbox->lock);
    if (mailbox->first) {
        mailbox->last->next = parcel;
    } else {
        mailbox->first = parcel;
    }
    mailbox->last = parcel;
    pthread_mutex_unlock(&mailbox->lock);
    pthread_cond_signal(&mailbox->has_mail);
}

static struct parcel *collect(struct mailbox *mailbox) {
    pthread_mutex_lock(&mailbox->lock);
    while (!mailbox->first) {
        pthread_cond_wait(&mailbox->has_mail, &mailbox->lock);
    }
    struct parcel *parcel = mailbox->first;
    mailbox->first = parcel->next;
    pthread_mutex_unlock(&mailbox->lock);
    return parcel;
}

/* Only the holder of the GIL collects these, so what the glance has seen is still there. */
void request_release_buffers(void) {
    while (spent_buffers.first) {
        parcel_free(collect(&spent_buffers));
    }
}

PyObject *next_notice(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(arguments)) {
    PyThreadState *thread = PyEval_SaveThread();
    struct parcel *parcel = collect(&notices);
    PyEval_RestoreThread(thread);
    PyObject *notice = Py_NewRef(parcel->contents);
    parcel_free(parcel);
    return notice;
}

PyObject *post_notice(PyObject *Py_UNUSED(module), PyObject *notice) {
    struct parcel *parcel = parcel_new(&notices, notice, NULL);
    if (!parcel) {
        return NULL;
    }
    deliver(RONDO_OK, parcel);
    Py_RETURN_NONE;
}

PyObject *request_new(PyObject *comm, PyObject *buffers, rondo_request ***handle) {
    struct parcel *parcel = parcel_new(&spent_buffers, buffers, comm);
    if (!parcel) {
        return NULL;
    }
    struct request *request = (struct request *)PyType_GenericAlloc(request_type, 0);
    if (!request) {
        parcel_free(parcel);
        return NULL;
    }
    request->buffers = parcel;
    *handle = &request->handle;
    return &request->object;
}

/* A bytearray, for one, cannot be resized while it is held. After an error a GPU may still write.
 */
static PyObject *report(struct request *request, rondo_status status) {
    struct parcel *buffers = request->buffers;
    if (status == RONDO_OK && buffers) {
        request->buffers = NULL;
        parcel_free(buffers);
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

/* The notice holds the request, which therefore is never dropped unfinished. */
static PyObject *request_notify(struct request *request, PyObject *notice) {
    struct parcel *parcel = parcel_new(&notices, notice, &request->object);
    if (!parcel) {
        return NULL;
    }
    const rondo_status status = rondo_request_set_callback(request->handle, deliver, parcel);
    if (status != RONDO_OK) {
        parcel_free(parcel);
    }
    return none_or_raise(status);
}

static void request_dealloc(struct request *request) {
    if (request->handle && rondo_request_test(request->handle) == RONDO_IN_PROGRESS) {
        rondo_request_set_callback(request->handle, deliver, request->buffers);
    } else if (request->buffers) {
        parcel_free(request->buffers);
    }
    rondo_request_free(request->handle);
    free_object(&request->object);
}

bool request_type_add(PyObject *module) {
    static PyMethodDef methods[] = {
        {"test", METHOD(request_test), METH_NOARGS, NULL},
        {"wait", METHOD(request_wait), METH_VARARGS, NULL},
        {"notify", METHOD(request_notify), METH_O, NULL},
        {NULL, NULL, 0, NULL},
    };
    static PyType_Slot slots[] = {
        {Py_tp_methods, methods}, {Py_tp_dealloc, request_dealloc}, {0, NULL}};
    static PyType_Spec spec = {"rondo._native.Request", sizeof(struct request), 0,
                               Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION, slots};
    reset_mailboxes();
    pthread_atfork(NULL, NULL, reset_mailboxes);
    request_type = (PyTypeObject *)PyType_FromSpec(&spec);
    return request_type && PyModule_AddType(module, request_type) == 0;
}
