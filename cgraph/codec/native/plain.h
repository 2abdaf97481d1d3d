/* Small values made only of built-in types skip pickle. */
#pragma once

#include "channels/native/buffer.h"

/* A flag among the codec's kinds: the message holds Ray refs or handles. */
enum { KIND_HANDLES = 0x80 };

/* Returns None for a value that is not plain, or takes over `limit` bytes. */
PyObject *plain_pack(PyObject *value, Py_ssize_t limit);
PyObject *plain_unpack(const char *data, Py_ssize_t size);
