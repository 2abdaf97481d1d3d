#include "results.h"

#include "codec/native/packing.h"
#include "ticks.h"

/* Returns whether it was the last of its execution. */
static bool leave_execution(ResultSlot *slot) {
    bool is_last = !slot->unfilled || !--*slot->unfilled;
    if (is_last) PyMem_Free(slot->unfilled);
    slot->unfilled = NULL;
    return is_last;
}

void results_expect(ResultQueue *self, ResultSlot *slot, uint64_t number) {
    slot->index = ++self->expected;
    slot->number = number;
    slot->is_first = true;
    if (self->receiver->end->closed) return;
    slot->queue = (ResultQueue *)Py_NewRef(self);
    *(self->first ? &self->last->next : &self->first) = (ResultSlot *)Py_NewRef(slot);
    self->last = slot;
}

/* Takes out the slot after `before`, or the first, and puts any `heir` in its place. The caller
   gets the queue's reference to the slot, and must hold the queue. */
static ResultSlot *dequeue(ResultQueue *self, ResultSlot *before, ResultSlot *heir) {
    ResultSlot **place = before ? &before->next : &self->first, *slot = *place;
    *place = heir ? heir : slot->next;
    if (self->last == slot) self->last = heir ? heir : before;
    if (heir) {
        heir->next = slot->next;
        heir->number = slot->number;
        heir->index = slot->index;
        heir->queue = (ResultQueue *)Py_NewRef(self);
    }
    Py_CLEAR(slot->queue);
    if (slot->is_watched && PyList_Append(self->to_announce, (PyObject *)slot)) PyErr_Clear();
    return slot;
}

static void count_latency(ResultQueue *self, uint64_t latency) {
    int shift = 63 - BUCKET_BITS - __builtin_clzll(latency | 1 << BUCKET_BITS);
    if (PyByteArray_GET_SIZE(self->latencies) == BUCKETS * sizeof(uint64_t))
        ((uint64_t *)PyByteArray_AS_STRING(
            self->latencies))[(shift << BUCKET_BITS) + (latency >> shift)]++;
}

static void deliver(ResultQueue *self, PyObject *value, uint64_t number, uint32_t tag) {
    ResultSlot *before = NULL, *slot = self->first, *heir = NULL;
    while (self->any_order && slot && slot->number != number)
        slot = (before = slot)->next;
    if (!slot || slot->number != number) return receiver_reject(self->receiver, value);
    bool has_sibling = tag == TAG_FOR_ALL && slot->next && slot->next->number == number;
    if ((slot->weight = tag == TAG_FOR_ALL ? 0 : tag)) {
        if (!(heir = (ResultSlot *)PyType_GenericAlloc(&ResultSlot_Type, 0))) {
            end_fail(self->receiver->end, "there is no memory for a message");
            Py_DECREF(value);
            return;
        }
        slot->following = (ResultSlot *)Py_NewRef(heir);
    }
    dequeue(self, before, heir)->value = value;
    self->count += slot->is_first;
    self->taken++;
    if (leave_execution(slot) && self->latencies) count_latency(self, ticks_since(slot->submitted));
    bool needs_tending = Py_IS_TYPE(value, &Buffer_Type) &&
                         ((Buffer *)value)->kind & (KIND_HANDLES | KIND_FAILURE | KIND_HELD);
    if (needs_tending && PyList_Append(self->to_tend, (PyObject *)slot)) PyErr_Clear();
    if (has_sibling) deliver(self, Py_NewRef(value), number, tag);
    Py_CLEAR(slot->needs);
    Py_DECREF(slot);
}

/* Until a counter has reached `goal`, or else until the slot is out of the queue. */
static int collect(ResultQueue *self, long long *counter, long long goal, ResultSlot *slot,
                   int64_t deadline) {
    End *end = self->receiver->end;
    int status = 1;
    for (unsigned taken = 1;
         status > 0 && (slot ? slot->queue != NULL : *counter < goal) && end_is_usable(end);) {
        PyObject *value = receiver_take(self->receiver);
        if (value)
            deliver(self, value, self->receiver->number, self->any_order ? self->receiver->tag : 0);
        else if (end_is_usable(end))
            status = end_wait(end, deadline, true);
        /* Other threads' results may never stop coming. */
        if (value && self->any_order && deadline && !(taken++ % 64))
            status = PyErr_CheckSignals() ? -1 : now_ns() < deadline;
    }
    return status < 0 ? -1 : slot ? !slot->queue : *counter >= goal;
}

int results_collect(ResultQueue *self, long long count, int64_t deadline) {
    return collect(self, &self->count, count, NULL, deadline);
}

static PyObject *collect_by(ResultQueue *self, long long *counter, PyObject *args) {
    long long goal;
    PyObject *timeout;
    int64_t deadline;
    if (!PyArg_ParseTuple(args, "LO", &goal, &timeout) || !parse_deadline(timeout, &deadline))
        return NULL;
    int status = collect(self, counter, goal, NULL, deadline);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *queue_collect(ResultQueue *self, PyObject *args) {
    return collect_by(self, &self->count, args);
}

static PyObject *queue_take(ResultQueue *self, PyObject *args) {
    return collect_by(self, &self->taken, args);
}

static PyObject *queue_close(ResultQueue *self, PyObject *Py_UNUSED(ignored)) {
    end_close(self->receiver->end);
    while (self->first) {
        ResultSlot *slot = dequeue(self, NULL, NULL);
        Py_CLEAR(slot->needs);
        Py_DECREF(slot);
    }
    Py_RETURN_NONE;
}

static PyObject *queue_end(ResultQueue *self, void *Py_UNUSED(closure)) {
    return Py_NewRef(self->receiver->end);
}

static PyObject *queue_new(PyTypeObject *type, PyObject *args, PyObject *Py_UNUSED(keywords)) {
    Receiver *receiver;
    int any_order = false;
    PyObject *latencies = NULL;
    if (!PyArg_ParseTuple(args, "O!|pO!", &Receiver_Type, &receiver, &any_order, &PyByteArray_Type,
                          &latencies))
        return NULL;
    ResultQueue *self = (ResultQueue *)type->tp_alloc(type, 0);
    if (!self) return NULL;
    self->receiver = (Receiver *)Py_NewRef(receiver);
    self->any_order = any_order;
    self->latencies = Py_XNewRef(latencies);
    if (!(self->to_tend = PyList_New(0)) || !(self->to_announce = PyList_New(0))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void queue_dealloc(ResultQueue *self) {
    Py_XDECREF(self->to_tend);
    Py_XDECREF(self->to_announce);
    Py_XDECREF(self->latencies);
    Py_DECREF(self->receiver);
    PyObject_Free(self);
}

PyTypeObject ResultQueue_Type = {
    TYPE_HEAD(ResultQueue, 0),
    .tp_new = queue_new,
    .tp_dealloc = (destructor)queue_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"collect", (PyCFunction)queue_collect, METH_VARARGS, NULL},
            {"take", (PyCFunction)queue_take, METH_VARARGS, NULL},
            {"close", (PyCFunction)queue_close, METH_NOARGS, NULL},
            {NULL},
        },
    .tp_getset = (PyGetSetDef[]){{"end", (getter)queue_end, NULL, NULL, NULL}, {NULL}},
    .tp_members =
        (PyMemberDef[]){
            {"count", T_LONGLONG, offsetof(ResultQueue, count), READONLY, NULL},
            {"expected", T_LONGLONG, offsetof(ResultQueue, expected), READONLY, NULL},
            {"taken", T_LONGLONG, offsetof(ResultQueue, taken), READONLY, NULL},
            {"first", T_OBJECT, offsetof(ResultQueue, first), READONLY, NULL},
            {"to_announce", T_OBJECT, offsetof(ResultQueue, to_announce), READONLY, NULL},
            {"to_tend", T_OBJECT, offsetof(ResultQueue, to_tend), READONLY, NULL},
            {NULL},
        },
};

static PyObject *slot_wait(ResultSlot *self, PyObject *timeout) {
    int64_t deadline;
    if (!parse_deadline(timeout, &deadline)) return NULL;
    if (self->queue) {
        ResultQueue *queue = (ResultQueue *)Py_NewRef(self->queue);
        int status = collect(queue, NULL, 0, self, deadline);
        Py_DECREF(queue);
        if (status < 0) return NULL;
    }
    return PyBool_FromLong(self->value != NULL);
}

/* Another slot takes its place, and the result that is still to come. */
static PyObject *slot_preempt(ResultSlot *self, PyObject *args) {
    const char *payload;
    Py_ssize_t size;
    if (!PyArg_ParseTuple(args, "y#", &payload, &size)) return NULL;
    ResultQueue *queue = self->queue;
    if (!queue) Py_RETURN_FALSE;
    PyObject *failure = (PyObject *)buffer_new_copy(payload, size, KIND_FAILURE);
    ResultSlot *before = NULL,
               *heir = failure ? (ResultSlot *)PyType_GenericAlloc(&ResultSlot_Type, 0) : NULL;
    if (!heir) return Py_XDECREF(failure), NULL;
    for (ResultSlot *slot = queue->first; slot != self; slot = slot->next)
        before = slot;
    heir->is_first = self->is_first;
    heir->submitted = self->submitted;
    heir->unfilled = self->unfilled;
    heir->needs = self->needs;
    self->unfilled = NULL;
    self->needs = NULL;
    self->value = failure;
    Py_DECREF(dequeue(queue, before, heir));
    Py_RETURN_TRUE;
}

static void slot_dealloc(ResultSlot *self) {
    leave_execution(self);
    Py_XDECREF(self->value);
    Py_XDECREF(self->kept);
    Py_XDECREF(self->needs);
    Py_XDECREF(self->following);
    PyObject_Free(self);
}

PyTypeObject ResultSlot_Type = {
    TYPE_HEAD(ResultSlot, 0),
    .tp_dealloc = (destructor)slot_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"wait", (PyCFunction)slot_wait, METH_O, NULL},
            {"preempt", (PyCFunction)slot_preempt, METH_VARARGS, NULL},
            {NULL},
        },
    .tp_members =
        (PyMemberDef[]){
            {"value", T_OBJECT_EX, offsetof(ResultSlot, value), 0, NULL},
            {"kept", T_OBJECT, offsetof(ResultSlot, kept), 0, NULL},
            {"needs", T_OBJECT, offsetof(ResultSlot, needs), 0, NULL},
            {"following", T_OBJECT, offsetof(ResultSlot, following), 0, NULL},
            {"weight", T_UINT, offsetof(ResultSlot, weight), READONLY, NULL},
            {"is_watched", T_BOOL, offsetof(ResultSlot, is_watched), 0, NULL},
            {"queue", T_OBJECT, offsetof(ResultSlot, queue), READONLY, NULL},
            {"index", T_LONGLONG, offsetof(ResultSlot, index), READONLY, NULL},
            {"number", T_ULONGLONG, offsetof(ResultSlot, number), READONLY, NULL},
            {NULL},
        },
};
