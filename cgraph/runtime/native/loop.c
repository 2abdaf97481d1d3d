/* Picks an actor's next piece of work. Each lane keeps its own order, and none waits for another.
 */
#include "channels/native/selector.h"
#include "program.h"

/* After this long on its one socket, the loop waits where it can be woken. */
#define UNWAKEABLE_NS MILLISECOND

typedef struct {
    PyObject_HEAD
    Receiver *inbox;
    PyObject *programs, *current, *follower, *lead;
    unsigned long long follow_until;
} Lane;

typedef struct {
    PyObject_HEAD
    PyObject *lanes, *chores, *running;
    End *awaited; /* while it waits on that one alone */
    selector selector;
    bool is_woken, is_idle;
} Loop;

typedef enum { RAISED = -1, WAITS, WORKED, ENDED } progress;

extern PyTypeObject Lane_Type;

static bool is_program(PyObject *object) {
    return object && PyObject_TypeCheck(object, &Program_Type) && ((Program *)object)->slots;
}

static bool should_follow(Lane *lane) {
    if (!is_program(lane->follower) || !lane->lead ||
        !PyObject_TypeCheck(lane->lead, &Receiver_Type))
        return false;
    unsigned long long number = ((Program *)lane->follower)->number;
    return number && number < lane->follow_until;
}

/* Takes over `first`, which is NULL to go on with an execution. After an exception, `running` stays
 * set. */
static progress run(Loop *self, Lane *lane, PyObject *first) {
    Program *program = (Program *)Py_NewRef(lane->current);
    Py_XSETREF(self->running, Py_NewRef(lane));
    bool fine = program_run(program, first);
    if (fine) Py_CLEAR(self->running);
    if (fine && !program->awaited) Py_CLEAR(lane->current);
    Py_DECREF(program);
    return fine ? WORKED : RAISED;
}

static progress start(Loop *self, Lane *lane, PyObject *program, PyObject *first) {
    lane->current = Py_NewRef(program);
    return run(self, lane, first);
}

static progress read_inbox(Loop *self, Lane *lane) {
    Receiver *inbox = lane->inbox;
    PyObject *first = receiver_take(inbox);
    if (!first) return end_is_usable(inbox->end) ? WAITS : ENDED;
    PyObject *tag = PyLong_FromUnsignedLong(inbox->tag),
             *program = tag ? PyDict_GetItem(lane->programs, tag) : NULL;
    Py_XDECREF(tag);
    /* Its graph may have been torn down, or have run this execution without the ticket. */
    if (!is_program(program) || inbox->number < ((Program *)program)->number) {
        Py_DECREF(first);
        return tag ? WORKED : RAISED;
    }
    ((Program *)program)->number = inbox->number;
    return start(self, lane, program, first);
}

/* If the lane WAITS, `awaited` is the end that it waits on, borrowed. */
static progress advance(Loop *self, Lane *lane, End **awaited) {
    if (is_program(lane->current) && ((Program *)lane->current)->awaited) {
        Program *program = (Program *)lane->current;
        *awaited = program->awaited->end;
        return program->stopped || receiver_is_ready(program->awaited) ? run(self, lane, NULL)
                                                                       : WAITS;
    }
    Py_CLEAR(lane->current);
    if (!end_is_usable(*awaited = lane->inbox->end)) return ENDED;
    if (!should_follow(lane)) return read_inbox(self, lane);
    *awaited = ((Receiver *)lane->lead)->end;
    return receiver_is_ready((Receiver *)lane->lead)
               ? start(self, lane, lane->follower, Py_NewRef(Py_None))
               : WAITS;
}

static bool wait_for_one(Loop *self, End *end) {
    if (self->is_idle && !end->transport->poke)
        return selector_wait(&self->selector, &end, 1, next_slice(FOREVER));
    self->awaited = end;
    int status = end_wait(end, end->transport->poke ? FOREVER : now_ns() + UNWAKEABLE_NS, false);
    self->awaited = NULL;
    self->is_idle = !status;
    return status >= 0;
}

static bool do_chore(Loop *self) {
    PyObject *chore = Py_NewRef(PyList_GET_ITEM(self->chores, 0));
    PyObject *result = PySequence_DelItem(self->chores, 0) ? NULL : PyObject_CallNoArgs(chore);
    Py_DECREF(chore);
    Py_XDECREF(result);
    return result;
}

/* Gives each lane one turn, and waits if none had work. `ends` has room for one from each. */
static progress go_round(Loop *self, PyObject *lanes, End **ends, PyObject **ended) {
    progress outcome = WAITS;
    size_t waiting = 0;
    for (Py_ssize_t i = 0; (outcome == WAITS || outcome == WORKED) && i < PyTuple_GET_SIZE(lanes);
         i++) {
        progress made =
            advance(self, (Lane *)(*ended = PyTuple_GET_ITEM(lanes, i)), &ends[waiting]);
        if (made == WAITS)
            Py_INCREF(ends[waiting++]);
        else
            outcome = made;
    }
    if ((outcome == WAITS || outcome == WORKED) && PyList_GET_SIZE(self->chores))
        outcome = do_chore(self) ? WORKED : RAISED;
    for (size_t i = 0; outcome != RAISED && outcome != ENDED && i < waiting;) {
        if (end_is_usable(ends[i++])) continue; /* or a later lane's method has let it close */
        Py_DECREF(ends[--i]);
        ends[i] = ends[--waiting];
        outcome = WORKED;
    }
    bool fine = true;
    if (outcome == WORKED) {
        self->is_idle = false;
        if (waiting)
            fine = selector_wait(&self->selector, ends, waiting,
                                 0); /* or a busy lane would starve sockets */
    } else if (outcome == WAITS && !self->is_woken) {
        fine = waiting == 1 ? wait_for_one(self, *ends)
                            : selector_wait(&self->selector, ends, waiting, next_slice(FOREVER));
    }
    while (waiting)
        Py_DECREF(ends[--waiting]);
    return fine ? outcome : RAISED;
}

static PyObject *loop_serve(Loop *self, PyObject *Py_UNUSED(ignored)) {
    wait_even_out_yields();
    progress outcome = WORKED;
    PyObject *result = NULL;
    while (outcome == WAITS || outcome == WORKED) {
        if (!PyTuple_GET_SIZE(self->lanes) && !PyList_GET_SIZE(self->chores)) Py_RETURN_NONE;
        PyObject *lanes = Py_NewRef(self->lanes), *ended = NULL;
        End *few[8], **ends = PyTuple_GET_SIZE(lanes) <= 8
                                  ? few
                                  : PyMem_Malloc(PyTuple_GET_SIZE(lanes) * sizeof *ends);
        self->is_woken = false;
        outcome = ends ? go_round(self, lanes, ends, &ended) : (PyErr_NoMemory(), RAISED);
        if (outcome == ENDED) result = Py_NewRef(ended);
        if (ends != few) PyMem_Free(ends);
        Py_DECREF(lanes);
    }
    return result;
}

static PyObject *loop_wake(Loop *self, PyObject *Py_UNUSED(ignored)) {
    End *end = self->awaited;
    self->is_woken = true;
    if (!end)
        selector_wake(&self->selector);
    else if (end_is_usable(end) && end->transport->poke)
        end->transport->poke(end);
    Py_RETURN_NONE;
}

static PyObject *loop_close(Loop *self, PyObject *Py_UNUSED(ignored)) {
    selector_close(&self->selector);
    Py_RETURN_NONE;
}

static PyObject *get_lanes(Loop *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->lanes);
}

static int set_lanes(Loop *self, PyObject *lanes, void *Py_UNUSED(closure)) {
    bool fine = lanes && PyTuple_CheckExact(lanes);
    for (Py_ssize_t i = 0; fine && i < PyTuple_GET_SIZE(lanes); i++)
        fine = PyObject_TypeCheck(PyTuple_GET_ITEM(lanes, i), &Lane_Type);
    if (!fine) return PyErr_Format(PyExc_TypeError, "expected a tuple of lanes"), -1;
    Py_SETREF(self->lanes, Py_NewRef(lanes));
    return 0;
}

static PyObject *loop_new(PyTypeObject *type, PyObject *Py_UNUSED(args),
                          PyObject *Py_UNUSED(keywords)) {
    Loop *self = (Loop *)type->tp_alloc(type, 0);
    if (self && !(selector_open(&self->selector) && (self->lanes = PyTuple_New(0)) &&
                  (self->chores = PyList_New(0))))
        Py_CLEAR(self);
    return (PyObject *)self;
}

static void loop_dealloc(Loop *self) {
    selector_close(&self->selector);
    Py_XDECREF(self->lanes);
    Py_XDECREF(self->chores);
    Py_XDECREF(self->running);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Loop_Type = {
    TYPE_HEAD(Loop, Py_TPFLAGS_BASETYPE),
    .tp_new = loop_new,
    .tp_dealloc = (destructor)loop_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"serve", (PyCFunction)loop_serve, METH_NOARGS, NULL},
            {"wake", (PyCFunction)loop_wake, METH_NOARGS, NULL},
            {"close", (PyCFunction)loop_close, METH_NOARGS, NULL},
            {NULL},
        },
    .tp_getset =
        (PyGetSetDef[]){{"lanes", (getter)get_lanes, (setter)set_lanes, NULL, NULL}, {NULL}},
    .tp_members =
        (PyMemberDef[]){
            {"chores", T_OBJECT, offsetof(Loop, chores), READONLY, NULL},
            {"running", T_OBJECT, offsetof(Loop, running), 0, NULL},
            {NULL},
        },
};

static PyObject *lane_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    PyObject *inbox, *rest;
    Lane *self = PyArg_ParseTuple(args, "O!|O", &Receiver_Type, &inbox, &rest)
                     ? (Lane *)type->tp_alloc(type, 0)
                     : NULL;
    if (!self) return NULL;
    self->inbox = (Receiver *)Py_NewRef(inbox);
    self->follow_until = ULLONG_MAX;
    if (!(self->programs = PyDict_New())) Py_CLEAR(self);
    return (PyObject *)self;
}

static void lane_dealloc(Lane *self) {
    Py_DECREF(self->inbox);
    Py_XDECREF(self->programs);
    Py_XDECREF(self->current);
    Py_XDECREF(self->follower);
    Py_XDECREF(self->lead);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Lane_Type = {
    TYPE_HEAD(Lane, Py_TPFLAGS_BASETYPE),
    .tp_new = lane_new,
    .tp_dealloc = (destructor)lane_dealloc,
    .tp_members =
        (PyMemberDef[]){
            {"inbox", T_OBJECT, offsetof(Lane, inbox), READONLY, NULL},
            {"programs", T_OBJECT, offsetof(Lane, programs), READONLY, NULL},
            {"current", T_OBJECT, offsetof(Lane, current), 0, NULL},
            {"follower", T_OBJECT, offsetof(Lane, follower), 0, NULL},
            {"lead", T_OBJECT, offsetof(Lane, lead), 0, NULL},
            {"follow_until", T_ULONGLONG, offsetof(Lane, follow_until), 0, NULL},
            {NULL},
        },
};
