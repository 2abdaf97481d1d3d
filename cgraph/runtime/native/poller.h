/* Lets one thread wait for many slots and links, and says whose callbacks are due.

   Whichever thread fills a slot also lists its callbacks and wakes the poller, in the same step. So
   no wake-up is lost, even to Ctrl-C. */
#pragma once

#include "channels/native/selector.h"

typedef struct {
    PyObject_HEAD
    PyObject *queues; /* a set of those that may be watched, or have watched slots */
    PyObject *due;    /* a list of sets of callbacks */
    Py_ssize_t watched;
    selector selector;
    bool is_asleep;
} Poller;

/* Who watches one slot or queue. Both fields are NULL if nobody does. */
typedef struct {
    PyObject *callbacks; /* a set */
    Poller *poller;
} watchers;

extern PyTypeObject Poller_Type;

static inline bool make_due(Poller *self, PyObject *callbacks) {
    if (PyList_Append(self->due, callbacks)) return false;
    if (self->is_asleep) selector_wake(&self->selector);
    return true;
}

/* Makes the callbacks due, and forgets them. It raises nothing, and runs no Python code. */
static inline void watchers_wake(watchers *w) {
    if (!w->callbacks) return;
    if (!make_due(w->poller, w->callbacks)) PyErr_Clear();
    w->poller->watched--;
    Py_CLEAR(w->callbacks);
    Py_CLEAR(w->poller);
}
