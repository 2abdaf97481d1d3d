#include "results.h"

#include "codec/native/packing.h"

void results_expect(ResultQueue *self, ResultSlot *slot, uint64_t number) {
    slot->index = ++self->expected;
    slot->number = number;
    if (self->receiver->end->closed) return;
    slot->queue = (ResultQueue *)Py_NewRef(self);
    *(self->first ? &self->last->next : &self->first) = (ResultSlot *)Py_NewRef(slot);
    self->last = slot;
}

static ResultSlot *dequeue(ResultQueue *self) {
    ResultSlot *slot = self->first;
    self->first = slot->next;
    Py_CLEAR(slot->queue);
    return slot;
}

static void deliver(ResultQueue *self, PyObject *value) {
    if (!self->first || self->first->number != self->receiver->number) return receiver_reject(self->receiver, value);
    ResultSlot *slot = dequeue(self);
    slot->value = value;
    self->count++;
    bool needs_tending = Py_IS_TYPE(value, &Buffer_Type) && ((Buffer *)value)->kind & (KIND_HANDLES | KIND_FAILURE);
    if (needs_tending && PyList_Append(self->to_tend, (PyObject *)slot)) PyErr_Clear();
    Py_DECREF(slot);
}

int results_collect(ResultQueue *self, long long count, int64_t deadline) {
    End *end = self->receiver->end;
    int status = 1;
    while (status > 0 && self->count < count && end_is_usable(end)) {
        PyObject *value = receiver_take(self->receiver);
        if (value) deliver(self, value);
        else if (end_is_usable(end)) status = end_wait(end, deadline, true);
    }
    return status < 0 ? -1 : self->count >= count;
}

static PyObject *queue_collect(ResultQueue *self, PyObject *args) {
    long long count;
    PyObject *timeout;
    int64_t deadline;
    if (!PyArg_ParseTuple(args, "LO", &count, &timeout) || !parse_deadline(timeout, &deadline)) return NULL;
    int status = results_collect(self, count, deadline);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *queue_close(ResultQueue *self, PyObject *Py_UNUSED(ignored)) {
    end_close(self->receiver->end);
    while (self->first) Py_DECREF(dequeue(self));
    Py_RETURN_NONE;
}

static PyObject *queue_end(ResultQueue *self, void *Py_UNUSED(closure)) { return Py_NewRef(self->receiver->end); }

static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Receiver *receiver;
    if (!PyArg_ParseTuple(args, "O!", &Receiver_Type, &receiver)) return NULL;
    ResultQueue *self = (ResultQueue *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->receiver = (Receiver *)Py_NewRef(receiver);
    if (!(self->to_tend = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void queue_dealloc(ResultQueue *self) {
    Py_XDECREF(self->to_tend);
    Py_DECREF(self->receiver);
    PyObject_Free(self);
}

PyTypeObject ResultQueue_Type = {
    TYPE_HEAD(ResultQueue, 0),
    .tp_new = queue_new,
    .tp_dealloc = (destructor)queue_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"collect", (PyCFunction)queue_collect, METH_VARARGS, NULL},
        {"close", (PyCFunction)queue_close, METH_NOARGS, NULL},
        {NULL},
    },
    .tp_getset = (PyGetSetDef[]){{"end", (getter)queue_end, NULL, NULL, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"count", T_LONGLONG, offsetof(ResultQueue, count), READONLY, NULL},
        {"expected", T_LONGLONG, offsetof(ResultQueue, expected), READONLY, NULL},
        {"to_tend", T_OBJECT, offsetof(ResultQueue, to_tend), READONLY, NULL},
        {NULL},
    },
};

static PyObject *slot_wait(ResultSlot *self, PyObject *timeout) {
    int64_t deadline;
    if (!parse_deadline(timeout, &deadline)) return NULL;
    if (self->queue) {
        ResultQueue *queue = (ResultQueue *)Py_NewRef(self->queue);
        int status = results_collect(queue, self->index, deadline);
        Py_DECREF(queue);
        if (status < 0) return NULL;
    }
    return PyBool_FromLong(self->value != NULL);
}

static void slot_dealloc(ResultSlot *self) {
    Py_XDECREF(self->value);
    Py_XDECREF(self->kept);
    PyObject_Free(self);
}

PyTypeObject ResultSlot_Type = {
    TYPE_HEAD(ResultSlot, 0),
    .tp_dealloc = (destructor)slot_dealloc,
    .tp_methods = (PyMethodDef[]){{"wait", (PyCFunction)slot_wait, METH_O, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"value", T_OBJECT_EX, offsetof(ResultSlot, value), 0, NULL},
        {"kept", T_OBJECT, offsetof(ResultSlot, kept), 0, NULL},
        {"queue", T_OBJECT, offsetof(ResultSlot, queue), READONLY, NULL},
        {"index", T_LONGLONG, offsetof(ResultSlot, index), READONLY, NULL},
        {"number", T_ULONGLONG, offsetof(ResultSlot, number), READONLY, NULL},
        {NULL},
    },
};
