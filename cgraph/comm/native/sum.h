/* Adds up small tensors' bytes, for which a call into torch costs more than the sum. */
#pragma once

#include "channels/native/buffer.h"

PyObject *sum_into(PyObject *module, PyObject *args);
