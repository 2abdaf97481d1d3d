#include "end.h"

#include <unistd.h>

#define SLICE_NS (100 * MILLISECOND)
#define KIND_BYTES 1 /* any kind but KIND_PLAIN, which has a limit */

static LIST_HEAD(, End) open_ends;

bool parse_deadline(PyObject *timeout, int64_t *deadline) {
    *deadline = FOREVER;
    if (timeout == Py_None) return true;
    double seconds = PyFloat_AsDouble(timeout);
    if (seconds == -1 && PyErr_Occurred()) return false;
    if (seconds < 1e9) *deadline = seconds > 0 ? now_ns() + (int64_t)(seconds * SECOND) : 0;
    return true;
}

int64_t next_slice(int64_t deadline) {
    int64_t slice = now_ns() + SLICE_NS;
    return slice < deadline ? slice : deadline;
}

End *end_new(PyTypeObject *type, const transport *transport, int socket) {
    End *self = (End *)PyType_GenericAlloc(type, 0);
    if (!self) return close(socket), NULL;
    self->transport = transport;
    self->socket = socket;
    LIST_INSERT_HEAD(&open_ends, self, among_open);
    return self;
}

void end_leave(End *self) {
    if (--self->busy || !self->closed) return;
    self->transport->release(self);
    if (self->pool) pool_object_close(self->pool);
    for (int i = 0; i < CARRIED_PLACES; i++) {
        Py_CLEAR(self->written[i]);
        Py_CLEAR(self->taken[i]);
    }
    close(self->socket);
    LIST_REMOVE(self, among_open);
}

void end_close(End *self) {
    if (self->closed) return;
    self->closed = true;
    self->busy++;
    self->transport->shut(self);
    end_leave(self);
}

void ends_disown(void) {
    End *self;
    LIST_FOREACH(self, &open_ends, among_open) {
        self->closed = true;
        close(self->socket);
    }
    LIST_INIT(&open_ends);
}

bool end_fail(End *self, const char *reason) {
    PyErr_Clear();
    if (end_is_usable(self) && !(self->error = PyUnicode_FromString(reason))) {
        PyErr_Clear();
        self->error = Py_NewRef(Py_True);
    }
    return false;
}

bool end_accept_buffer(End *self, incoming *message, Buffer *buffer) {
    return (message->buffer = buffer) || end_fail(self, "there is no memory for a message");
}

bool end_accept_dropped(End *self, incoming *message) {
    PyErr_Clear();
    return end_accept_buffer(self, message, buffer_new_copy("", 0, KIND_DROPPED));
}

bool end_accept_bytes(End *self, incoming *message, const char *bytes) {
    header *h = &message->header;
    if (h->kind != KIND_PLAIN)
        return end_accept_buffer(self, message, buffer_new_copy(bytes, h->size, h->kind));
    message->buffer = NULL;
    message->bytes = bytes;
    return true;
}

bool end_take(End *self, incoming *message) {
    if (!end_is_usable(self) || !self->transport->take(self, message)) return false;
    self->count++;
    return true;
}

int end_wait(End *self, int64_t deadline, bool sliced) {
    self->busy++;
    bool came = self->transport->wait(self, deadline, sliced);
    end_leave(self);
    if (came || !deadline) return came;
    return PyErr_CheckSignals() ? -1 : now_ns() < deadline;
}

bool end_read(End *self, int64_t deadline, bool sliced, incoming *message) {
    while (!end_take(self, message)) {
        int status = end_is_usable(self) ? end_wait(self, deadline, sliced) : 0;
        if (status > 0) continue;
        if (!status)
            end_is_usable(self) ? PyErr_SetNone(PyExc_TimeoutError) : (void)end_raise_closed(self);
        return false;
    }
    return true;
}

bool end_write(End *self, outgoing *message) {
    if (self->closed)
        return false; /* by another thread, while an earlier write had released the GIL */
    self->sent++;
    self->busy++;
    bool written = self->transport->write(self, message);
    end_leave(self);
    return written;
}

typedef struct {
    End *end;
    uint32_t turn;
} in_line;

static bool turn_came(void *context) {
    return ((in_line *)context)->end->turns_done == ((in_line *)context)->turn;
}

bool end_write_in_turn(End *self, outgoing *message) {
    in_line me = {self, message->turn};
    if (!turn_came(&me)) {
        Py_BEGIN_ALLOW_THREADS
        while (!wait_for_wakeup(&(waiter){0}, &self->turn_wakeup, turn_came, &me,
                                next_slice(FOREVER))) {
        }
        Py_END_ALLOW_THREADS
    }
    bool written = end_write(self, message);
    self->turns_done++;
    wake_all(&self->turn_wakeup);
    return written;
}

void end_wait_room(End *self, uint64_t wanted, int64_t deadline) {
    if (self->closed || !self->transport->wait_room) return;
    self->busy++;
    self->transport->wait_room(self, wanted, next_slice(deadline));
    end_leave(self);
}

static PyObject *read_method(End *self, PyObject *timeout) {
    int64_t deadline;
    incoming message;
    if (!parse_deadline(timeout, &deadline) || !end_read(self, deadline, true, &message))
        return NULL;
    if (message.buffer && message.buffer->kind == KIND_DROPPED) {
        Py_DECREF(message.buffer);
        return end_fail(self, "there is no memory for a message"), end_raise_closed(self);
    }
    return (PyObject *)(message.buffer
                            ? message.buffer
                            : buffer_new_copy(message.bytes, message.header.size, KIND_PLAIN));
}

static PyObject *write_method(End *self, PyObject *data) {
    if (!PyBytes_CheckExact(data) || self->transport->shares_memory)
        return PyErr_Format(PyExc_TypeError,
                            "only bytes go without a sender, and only on a socket");
    outgoing message;
    describe_bytes(&message, PyBytes_AS_STRING(data), PyBytes_GET_SIZE(data), KIND_BYTES);
    return PyBool_FromLong(end_is_usable(self) && end_write(self, &message));
}

static PyObject *loan_method(End *self, PyObject *size) {
    if (!self->transport->shares_memory) return PyErr_Format(PyExc_ValueError, "no such loan");
    return end_is_usable(self) ? pool_object_loan(self->pool, size) : end_raise_closed(self);
}

static PyObject *trim_method(End *self, PyObject *age) {
    return self->pool ? pool_object_trim(self->pool, age) : Py_NewRef(Py_None);
}

static PyObject *check_silence_method(End *self, PyObject *Py_UNUSED(ignored)) {
    if (!end_is_usable(self) || !self->transport->check_silence) Py_RETURN_FALSE;
    self->transport->check_silence(self);
    return PyBool_FromLong(self->error != NULL);
}

static PyObject *traffic_method(End *self, PyObject *Py_UNUSED(ignored)) {
    uint64_t taken = 0, waiting = 0;
    if (!self->closed) self->transport->traffic(self, &taken, &waiting);
    return Py_BuildValue("KK", (unsigned long long)taken, (unsigned long long)waiting);
}

static PyObject *backlog_method(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromSize_t(
        !self->closed && self->transport->backlog ? self->transport->backlog(self) : 0);
}

static PyObject *fileno_method(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromLong(self->closed ? -1 : self->socket);
}

static PyObject *shutdown_method(End *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->closed) self->transport->shut(self);
    Py_RETURN_NONE;
}

static PyObject *close_method(End *self, PyObject *Py_UNUSED(ignored)) {
    end_close(self);
    Py_RETURN_NONE;
}

static PyObject *get_shared(End *self, void *Py_UNUSED(closure)) {
    return PyBool_FromLong(self->transport->shares_memory);
}

static void end_dealloc(End *self) {
    end_close(self);
    Py_XDECREF(self->pool);
    Py_XDECREF(self->error);
    PyObject_Free(self);
}

PyTypeObject End_Type = {
    TYPE_HEAD(End, 0),
    .tp_dealloc = (destructor)end_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"read", (PyCFunction)read_method, METH_O, NULL},
            {"write", (PyCFunction)write_method, METH_O, NULL},
            {"loan", (PyCFunction)loan_method, METH_O, NULL},
            {"trim", (PyCFunction)trim_method, METH_O, NULL},
            {"check_silence", (PyCFunction)check_silence_method, METH_NOARGS, NULL},
            {"traffic", (PyCFunction)traffic_method, METH_NOARGS, NULL},
            {"backlog", (PyCFunction)backlog_method, METH_NOARGS, NULL},
            {"fileno", (PyCFunction)fileno_method, METH_NOARGS, NULL},
            {"shutdown", (PyCFunction)shutdown_method, METH_NOARGS, NULL},
            {"close", (PyCFunction)close_method, METH_NOARGS, NULL},
            {NULL},
        },
    .tp_getset = (PyGetSetDef[]){{"shared", (getter)get_shared, NULL, NULL, NULL}, {NULL}},
    .tp_members =
        (PyMemberDef[]){
            {"closed", T_BOOL, offsetof(End, closed), READONLY, NULL},
            {"error", T_OBJECT, offsetof(End, error), READONLY, NULL},
            {"count", T_LONGLONG, offsetof(End, count), READONLY, NULL},
            {"sent", T_LONGLONG, offsetof(End, sent), READONLY, NULL},
            {NULL},
        },
};
