/* Picks an actor's next execution: from its inbox, or from a graph that needs no tickets. */
#include "objects.h"

typedef struct {
    PyObject_HEAD
    PyObject *current, *follower, *lead;
    unsigned long long follow_until;
} Dispatcher;

static bool is_script(PyObject *object) {
    return object && PyObject_TypeCheck(object, &Script_Type) && ((Script *)object)->slots;
}

static bool should_follow(Dispatcher *self) {
    if (!is_script(self->follower) || !self->lead || !Py_IS_TYPE(self->lead, &End_Type)) return false;
    unsigned long long number = ((Script *)self->follower)->number;
    return number && number < self->follow_until;
}

/* Takes over `first`. After an exception, `current` stays set. */
static bool run(Dispatcher *self, PyObject *script, PyObject *first) {
    Py_XSETREF(self->current, Py_NewRef(script));
    if (!first || !script_run((Script *)script, first)) return false;
    Py_CLEAR(self->current);
    return true;
}

static bool follow(Dispatcher *self) {
    PyObject *script = Py_NewRef(self->follower);
    End *lead = (End *)Py_NewRef(self->lead);
    lead->unsliced = true;
    int status = end_hold_next(lead);
    bool fine = !status || run(self, script, status > 0 ? Py_NewRef(Py_None) : NULL);
    Py_DECREF(lead);
    Py_DECREF(script);
    return fine;
}

static PyObject *dispatcher_serve(Dispatcher *self, PyObject *args) {
    End *inbox;
    PyObject *scripts, *first;
    if (!PyArg_ParseTuple(args, "O!O!", &End_Type, &inbox, &PyDict_Type, &scripts)) return NULL;
    inbox->unsliced = true;
    wait_even_out_yields();
    while (end_is_usable(inbox)) {
        if (should_follow(self)) {
            if (!follow(self)) return NULL;
            continue;
        }
        int status = end_read(inbox, FOREVER, &first);
        if (status < 0) return NULL;
        if (!status) break;
        PyObject *tag = PyLong_FromUnsignedLong(inbox->tag), *script = tag ? PyDict_GetItem(scripts, tag) : NULL;
        Py_XDECREF(tag);
        /* Its graph may have been torn down, or have run this execution without the ticket. */
        if (!is_script(script) || inbox->number < ((Script *)script)->number) {
            Py_DECREF(first);
            if (!tag) return NULL;
            continue;
        }
        ((Script *)script)->number = inbox->number;
        if (!run(self, script, first)) return NULL;
    }
    Py_RETURN_NONE;
}

static void dispatcher_dealloc(Dispatcher *self) {
    Py_XDECREF(self->current);
    Py_XDECREF(self->follower);
    Py_XDECREF(self->lead);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Dispatcher_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.Dispatcher",
    .tp_basicsize = sizeof(Dispatcher),
    .tp_flags = Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE,
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)dispatcher_dealloc,
    .tp_methods = (PyMethodDef[]){{"serve", (PyCFunction)dispatcher_serve, METH_VARARGS, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"current", T_OBJECT, offsetof(Dispatcher, current), 0, NULL},
        {"follower", T_OBJECT, offsetof(Dispatcher, follower), 0, NULL},
        {"lead", T_OBJECT, offsetof(Dispatcher, lead), 0, NULL},
        {"follow_until", T_ULONGLONG, offsetof(Dispatcher, follow_until), 0, NULL},
        {NULL},
    },
};
