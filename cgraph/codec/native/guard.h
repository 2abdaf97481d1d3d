/* Tells quickly whether some objects have changed. A guard is a list of three kinds of record:

   - a tuple from `snapshot`: an object, its version, and all that it then referred to;
   - a list of a dict or class, a key, and the value that it had there, if any;
   - a list of a function and what it answered. Only this kind runs code, and so can meet Ctrl-C. */
#pragma once

#include "channels/native/buffer.h"

#define MEMO_PLACES 61

bool guard_holds(PyObject *guard);

/* Recent answers of a hook, by a short key. An answer is a tuple whose first item is a guard, under
   which it stays right, or else None. */
typedef struct {
    char key[64];
    size_t size;
    PyObject *answer;
} memo[MEMO_PLACES];

PyObject *memo_find(memo table, const void *key, size_t size); /* a new reference, or NULL */
void memo_keep(memo table, const void *key, size_t size, PyObject *answer);

PyObject *snapshot(PyObject *module, PyObject *object);
PyObject *is_unchanged(PyObject *module, PyObject *guard);
