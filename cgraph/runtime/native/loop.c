/* Picks an actor's next execution: from its inbox, or from a graph that needs no tickets. */
#include "program.h"

typedef struct {
    PyObject_HEAD
    PyObject *current, *follower, *lead;
    unsigned long long follow_until;
} Loop;

static bool is_program(PyObject *object) {
    return object && PyObject_TypeCheck(object, &Program_Type) && ((Program *)object)->slots;
}

static bool should_follow(Loop *self) {
    if (!is_program(self->follower) || !self->lead || !PyObject_TypeCheck(self->lead, &Receiver_Type)) return false;
    unsigned long long number = ((Program *)self->follower)->number;
    return number && number < self->follow_until;
}

/* Takes over `first`. After an exception, `current` stays set. */
static bool run(Loop *self, PyObject *program, PyObject *first) {
    Py_XSETREF(self->current, Py_NewRef(program));
    if (!first || !program_run((Program *)program, first)) return false;
    Py_CLEAR(self->current);
    return true;
}

static bool follow(Loop *self) {
    PyObject *program = Py_NewRef(self->follower);
    Receiver *lead = (Receiver *)Py_NewRef(self->lead);
    lead->sliced = false;
    int status = receiver_peek(lead);
    bool fine = !status || run(self, program, status > 0 ? Py_NewRef(Py_None) : NULL);
    Py_CLEAR(lead->held); /* if the program stopped before it could read that */
    Py_DECREF(lead);
    Py_DECREF(program);
    return fine;
}

static PyObject *loop_serve(Loop *self, PyObject *args) {
    Receiver *inbox;
    PyObject *programs;
    if (!PyArg_ParseTuple(args, "O!O!", &Receiver_Type, &inbox, &PyDict_Type, &programs)) return NULL;
    inbox->sliced = false;
    wait_even_out_yields();
    while (end_is_usable(inbox->end)) {
        if (should_follow(self)) {
            if (!follow(self)) return NULL;
            continue;
        }
        PyObject *first = receiver_read(inbox, FOREVER);
        if (!first && !PyErr_ExceptionMatches(Closed)) return NULL;
        if (!first) break;
        PyObject *tag = PyLong_FromUnsignedLong(inbox->tag), *program = tag ? PyDict_GetItem(programs, tag) : NULL;
        Py_XDECREF(tag);
        /* Its graph may have been torn down, or have run this execution without the ticket. */
        if (!is_program(program) || inbox->number < ((Program *)program)->number) {
            Py_DECREF(first);
            if (!tag) return NULL;
            continue;
        }
        ((Program *)program)->number = inbox->number;
        if (!run(self, program, first)) return NULL;
    }
    PyErr_Clear();
    Py_RETURN_NONE;
}

static void loop_dealloc(Loop *self) {
    Py_XDECREF(self->current);
    Py_XDECREF(self->follower);
    Py_XDECREF(self->lead);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Loop_Type = {
    TYPE_HEAD(Loop, Py_TPFLAGS_BASETYPE),
    .tp_new = PyType_GenericNew,
    .tp_dealloc = (destructor)loop_dealloc,
    .tp_methods = (PyMethodDef[]){{"serve", (PyCFunction)loop_serve, METH_VARARGS, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"current", T_OBJECT, offsetof(Loop, current), 0, NULL},
        {"follower", T_OBJECT, offsetof(Loop, follower), 0, NULL},
        {"lead", T_OBJECT, offsetof(Loop, lead), 0, NULL},
        {"follow_until", T_ULONGLONG, offsetof(Loop, follow_until), 0, NULL},
        {NULL},
    },
};
