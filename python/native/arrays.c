/* Finds the memory behind a buffer or a DLPack capsule. */
#include "native.h"

#include <stdint.h>

/* The layouts of DLPack 1's DLTensor and DLManagedTensorVersioned. */
struct dlpack_tensor {
    void *data;
    int32_t device_type;
    int32_t device_id;
    int32_t dimensions;
    uint8_t type_code;
    uint8_t bits;
    uint16_t lanes;
    const int64_t *shape;
    const int64_t *strides; /* in elements; NULL means row-major */
    uint64_t byte_offset;
};

struct dlpack_versioned {
    uint32_t major;
    uint32_t minor;
    void *manager;
    void (*deleter)(struct dlpack_versioned *self);
    uint64_t flags;
    struct dlpack_tensor tensor;
};

enum {
    DLPACK_READ_ONLY = 1,
    DLPACK_IS_COPIED = 2
};

PyObject *buffer_address(PyObject *Py_UNUSED(module), PyObject *buffer) {
    Py_buffer view;
    if (PyObject_GetBuffer(buffer, &view, PyBUF_SIMPLE) != 0) {
        return NULL;
    }
    PyObject *address = PyLong_FromVoidPtr(view.buf);
    PyBuffer_Release(&view);
    return address;
}

static PyObject *describe(const struct dlpack_tensor *tensor, bool is_writable) {
    long long count = 1;
    bool is_contiguous = true;
    for (int32_t axis = tensor->dimensions - 1; axis >= 0; axis--) {
        if (tensor->strides && tensor->shape[axis] > 1 && tensor->strides[axis] != count) {
            is_contiguous = false;
        }
        count *= tensor->shape[axis];
    }
    const unsigned long long address = (uintptr_t)tensor->data + tensor->byte_offset;
    return Py_BuildValue("KLiiNN", address, count * tensor->lanes, tensor->type_code, tensor->bits,
                         PyBool_FromLong(is_contiguous || count == 0),
                         PyBool_FromLong(is_writable));
}

/* The capsule is not consumed, so it keeps the memory alive until it is dropped. */
PyObject *describe_dlpack(PyObject *Py_UNUSED(module), PyObject *capsule) {
    if (PyCapsule_IsValid(capsule, "dltensor")) {
        return describe(PyCapsule_GetPointer(capsule, "dltensor"), true);
    }
    const struct dlpack_versioned *managed = PyCapsule_GetPointer(capsule, "dltensor_versioned");
    if (!managed) {
        return NULL;
    }
    if (managed->major != 1) {
        return raise_error(RONDO_ERROR_ARGUMENT, "the array's major version of DLPack is not 1");
    }
    return describe(&managed->tensor, !(managed->flags & (DLPACK_READ_ONLY | DLPACK_IS_COPIED)));
}
