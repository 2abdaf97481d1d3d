/* Tells quickly whether some objects have changed. A watch is a list of two kinds of record:

   - a tuple from `snapshot`: an object, and all that it then referred to;
   - a list of a dict or class, a key, and the value that it had there, if any. */
#pragma once

#include "channels/native/buffer.h"

bool watch_holds(PyObject *watch); /* raises nothing */
PyObject *snapshot(PyObject *module, PyObject *object);
PyObject *is_unchanged(PyObject *module, PyObject *watch);
