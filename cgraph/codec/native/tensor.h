/* The commonest tensors, with no Python code and no headers of torch's: those that are contiguous,
   on the CPU, and of a usual dtype. `extension.pyi` documents these. */
#pragma once

#include "channels/native/buffer.h"

PyObject *set_torch(PyObject *module, PyObject *args);
PyObject *export_tensor(PyObject *module, PyObject *const *args, Py_ssize_t count);
PyObject *tensor_over(PyObject *module, PyObject *const *args, Py_ssize_t count);

bool torch_is_set(void);

/* Over the owner's bytes, or with a NULL owner, over a copy of its own. */
PyObject *tensor_new(PyObject *owner, const void *data, Py_ssize_t size, PyObject *spec);
