#include "results.h"

static bool add_queue(Poller *self, ResultQueue *queue) {
    Py_ssize_t before = PySet_GET_SIZE(self->queues);
    if (PySet_Add(self->queues, (PyObject *)queue)) return false;
    if (self->is_asleep && PySet_GET_SIZE(self->queues) > before) selector_wake(&self->selector);
    return true;
}

static PyObject *poller_watch(Poller *self, PyObject *args) {
    PyObject *watched, *callback;
    if (!PyArg_ParseTuple(args, "OO", &watched, &callback)) return NULL;
    bool is_slot = Py_IS_TYPE(watched, &ResultSlot_Type);
    if (!is_slot && !Py_IS_TYPE(watched, &ResultQueue_Type))
        return PyErr_Format(PyExc_TypeError, "expected a slot or a queue");
    PyObject *fresh = PySet_New(NULL); /* first, as it may run finalisers */
    if (!fresh) return NULL;
    ResultSlot *slot = is_slot ? (ResultSlot *)watched : NULL;
    ResultQueue *queue = slot ? slot->queue : (ResultQueue *)watched;
    watchers *w = slot ? &slot->watchers : &queue->watchers;
    if (queue && !add_queue(self, queue)) return Py_DECREF(fresh), NULL;
    if (!w->callbacks) {
        *w = (watchers){Py_NewRef(fresh), (Poller *)Py_NewRef(self)};
        self->watched++;
        if (slot && queue) queue->watched_slots++;
    }
    Py_DECREF(fresh);
    PyObject *callbacks = Py_NewRef(w->callbacks);
    if (PySet_Add(callbacks, callback)) return Py_DECREF(callbacks), NULL;
    if (slot ? slot_is_ready(slot) : queue->error != NULL) watchers_wake(w);
    return callbacks;
}

static PyObject *poller_post(Poller *self, PyObject *callback) {
    PyObject *callbacks = PySet_New(NULL);
    bool fine = callbacks && !PySet_Add(callbacks, callback) && make_due(self, callbacks);
    Py_XDECREF(callbacks);
    return fine ? Py_NewRef(Py_None) : NULL;
}

/* Takes in what has come for the watchers of these queues. */
static bool collect(Poller *self, PyObject *queues) {
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(queues); i++) {
        ResultQueue *queue = (ResultQueue *)PyList_GET_ITEM(queues, i);
        int status = 1;
        while (status > 0 && results_is_watched(queue))
            status = results_take(queue, queue->taken + 1, 0);
        if (status < 0) return false;
        if (!results_is_watched(queue) && PySet_Discard(self->queues, (PyObject *)queue) < 0)
            return false;
    }
    return true;
}

/* Sleeps until a link has news, or a callback is due. A dead link waits for its queue to close. */
static bool sleep_on_links(Poller *self, int64_t deadline) {
    PyObject *queues = PySequence_List(self->queues);
    End **ends = queues ? PyMem_Calloc(PyList_GET_SIZE(queues) + 1, sizeof *ends) : NULL;
    size_t count = 0;
    for (Py_ssize_t i = 0; ends && i < PyList_GET_SIZE(queues); i++) {
        End *end = ((ResultQueue *)PyList_GET_ITEM(queues, i))->receiver->end;
        if (end_is_usable(end)) ends[count++] = end;
    }
    bool fine = ends || (queues && PyErr_NoMemory());
    if (fine && !PyList_GET_SIZE(self->due))
        fine = selector_wait(&self->selector, ends, count, next_slice(deadline));
    PyMem_Free(ends);
    Py_XDECREF(queues);
    return fine;
}

static bool collect_all(Poller *self) {
    PyObject *queues = PySequence_List(self->queues);
    bool fine = queues && collect(self, queues);
    Py_XDECREF(queues);
    return fine;
}

static PyObject *poller_poll(Poller *self, PyObject *timeout) {
    int64_t deadline;
    if (!parse_deadline(timeout, &deadline)) return NULL;
    self->is_asleep = true; /* from now, as reading a socket lets other threads run */
    bool fine = collect_all(self);
    if (fine && !PyList_GET_SIZE(self->due)) fine = sleep_on_links(self, deadline);
    self->is_asleep = false;
    PyObject *empty = fine && collect_all(self) ? PyList_New(0) : NULL, *due = self->due;
    if (!empty) return NULL;
    self->due = empty;
    return due;
}

static PyObject *poller_open(Poller *self, PyObject *Py_UNUSED(ignored)) {
    if (self->selector.alarm >= 0) Py_RETURN_NONE;
    self->selector.woken = false;
    return selector_open(&self->selector) ? Py_NewRef(Py_None) : NULL;
}

static PyObject *poller_close(Poller *self, PyObject *Py_UNUSED(ignored)) {
    selector_close(&self->selector);
    return PySet_Clear(self->queues) ? NULL : Py_NewRef(Py_None);
}

static PyObject *poller_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                            PyObject *Py_UNUSED(keywords)) {
    Poller *self = (Poller *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->selector.alarm = -1;
    if (!(self->queues = PySet_New(NULL)) || !(self->due = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void poller_dealloc(Poller *self) {
    selector_close(&self->selector);
    Py_XDECREF(self->queues);
    Py_XDECREF(self->due);
    PyObject_Free(self);
}

PyTypeObject Poller_Type = {
    TYPE_HEAD(Poller, 0),
    .tp_new = poller_new,
    .tp_dealloc = (destructor)poller_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"watch", (PyCFunction)poller_watch, METH_VARARGS, NULL},
            {"post", (PyCFunction)poller_post, METH_O, NULL},
            {"poll", (PyCFunction)poller_poll, METH_O, NULL},
            {"open", (PyCFunction)poller_open, METH_NOARGS, NULL},
            {"close", (PyCFunction)poller_close, METH_NOARGS, NULL},
            {NULL},
        },
    .tp_members =
        (PyMemberDef[]){
            {"watched", T_PYSSIZET, offsetof(Poller, watched), READONLY, NULL},
            {"due", T_OBJECT, offsetof(Poller, due), READONLY, NULL},
            {NULL},
        },
};
