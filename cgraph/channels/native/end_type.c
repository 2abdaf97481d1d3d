/* An end as Python sees it. */
#include "objects.h"

#include <sys/ioctl.h>

static PyObject *read_by(End *self, int64_t deadline) {
    PyObject *value;
    int status = end_read(self, deadline, &value);
    if (status) return status > 0 ? value : NULL;
    if (!end_is_usable(self)) return end_raise_closed(self);
    PyErr_SetNone(PyExc_TimeoutError);
    return NULL;
}

static PyObject *end_read_any(End *self, PyObject *timeout) {
    int64_t deadline;
    return parse_deadline(timeout, &deadline) ? read_by(self, deadline) : NULL;
}

PyObject *end_expect(End *self, uint64_t number) {
    PyObject *value = read_by(self, FOREVER);
    if (!value || self->number == number) return value;
    Py_DECREF(value);
    end_fail(self, "it carried a message of the wrong execution");
    return end_raise_closed(self);
}

static PyObject *end_expect_method(End *self, PyObject *argument) {
    unsigned long long number = PyLong_AsUnsignedLongLong(argument);
    return PyErr_Occurred() ? NULL : end_expect(self, number);
}

static PyObject *end_collect_method(End *self, PyObject *args) {
    long long count;
    PyObject *timeout;
    int64_t deadline;
    if (!PyArg_ParseTuple(args, "LO", &count, &timeout) || !parse_deadline(timeout, &deadline)) return NULL;
    int status = end_collect(self, count, deadline);
    return status < 0 ? NULL : PyBool_FromLong(status);
}

static PyObject *end_poke(End *self, PyObject *Py_UNUSED(ignored)) {
    if (self->shared && end_is_usable(self)) ring_poke(&self->ring);
    Py_RETURN_NONE;
}

static PyObject *end_loan(End *self, PyObject *argument) {
    block b = {.length = PyLong_AsUnsignedLongLong(argument)};
    if (PyErr_Occurred()) return NULL;
    if (!self->shared || b.length < sizeof b) return PyErr_Format(PyExc_ValueError, "no such loan");
    if (!end_is_usable(self)) return end_raise_closed(self);
    uint64_t committed;
    if (!pool_take(&self->pool, &b, &committed)) return PyErr_SetFromErrno(PyExc_OSError);
    Parcel *parcel = parcel_new_block(self, b, KIND_PLAIN);
    if (!parcel || committed >= b.length) return (PyObject *)parcel;
    int error;
    self->busy++;
    Py_BEGIN_ALLOW_THREADS
    error = pool_commit(&self->pool, b, parcel->data, committed, b.length) ? 0 : errno;
    Py_END_ALLOW_THREADS
    end_leave(self);
    if (!error) return (PyObject *)parcel;
    parcel->owned = false; /* giving it back would touch a page that may not exist */
    pool_untake(&self->pool, b);
    Py_DECREF(parcel);
    errno = error;
    return PyErr_SetFromErrno(PyExc_OSError);
}

static PyObject *end_trim(End *self, PyObject *argument) {
    double age = PyFloat_AsDouble(argument);
    if (PyErr_Occurred()) return NULL;
    if (!self->closed && self->ring.memory && end_takes_blocks(self))
        pool_trim(&self->pool, age > 0 ? now_ns() - (int64_t)(age * SECOND) : FOREVER);
    Py_RETURN_NONE;
}

static int unread_bytes(End *self) {
    int unread = 0;
    ioctl(self->stream.fd, FIONREAD, &unread);
    return unread;
}

static PyObject *end_check_silence(End *self, PyObject *Py_UNUSED(ignored)) {
    if (!self->patience || !end_is_usable(self)) Py_RETURN_FALSE;
    int64_t now = now_ns(), waited = now - self->checked_at;
    /* With bytes unread, it may be this side that holds the peer up. A long gap between checks
       means that this process was paused, and its peer may have been paused with it. */
    bool heard = unread_bytes(self) || self->heard != self->stream.received;
    self->silence = heard ? 0 : self->silence + (waited < SECOND / 2 ? waited : SECOND / 2);
    self->heard = self->stream.received;
    self->checked_at = now;
    if (self->silence < self->patience) Py_RETURN_FALSE;
    char reason[64];
    snprintf(reason, sizeof reason, "it was silent for %g s", (double)self->patience / SECOND);
    end_fail(self, reason);
    Py_RETURN_TRUE;
}

static PyObject *end_traffic(End *self, PyObject *Py_UNUSED(ignored)) {
    if (self->closed) return Py_BuildValue("ii", 0, 0);
    if (self->shared) {
        unsigned long long read = self->ring.memory->read;
        return Py_BuildValue("KK", read, self->ring.memory->written - read);
    }
    return Py_BuildValue("Ki", (unsigned long long)self->stream.received, unread_bytes(self));
}

static PyObject *end_has_backlog(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyBool_FromLong(!self->shared && !self->closed && stream_has_backlog(&self->stream));
}

static PyObject *end_fileno(End *self, PyObject *Py_UNUSED(ignored)) {
    return PyLong_FromLong(self->shared ? self->pool.fd : self->stream.fd);
}

PyTypeObject End_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.End",
    .tp_basicsize = sizeof(End),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)end_dealloc,
    .tp_methods = (PyMethodDef[]){
        {"read", (PyCFunction)end_read_any, METH_O, NULL},
        {"expect", (PyCFunction)end_expect_method, METH_O, NULL},
        {"collect", (PyCFunction)end_collect_method, METH_VARARGS, NULL},
        {"poke", (PyCFunction)end_poke, METH_NOARGS, NULL},
        {"loan", (PyCFunction)end_loan, METH_O, NULL},
        {"consign", (PyCFunction)end_consign, METH_O, NULL},
        {"trim", (PyCFunction)end_trim, METH_O, NULL},
        {"check_silence", (PyCFunction)end_check_silence, METH_NOARGS, NULL},
        {"traffic", (PyCFunction)end_traffic, METH_NOARGS, NULL},
        {"has_backlog", (PyCFunction)end_has_backlog, METH_NOARGS, NULL},
        {"fileno", (PyCFunction)end_fileno, METH_NOARGS, NULL},
        {"close", (PyCFunction)end_close, METH_NOARGS, NULL},
        {NULL},
    },
    .tp_members = (PyMemberDef[]){
        {"shared", T_BOOL, offsetof(End, shared), READONLY, NULL},
        {"closed", T_BOOL, offsetof(End, closed), READONLY, NULL},
        {"duplex", T_BOOL, offsetof(End, duplex), 0, NULL},
        {"error", T_OBJECT, offsetof(End, error), READONLY, NULL},
        {"tag", T_UINT, offsetof(End, tag), READONLY, NULL},
        {"quiet_tag", T_UINT, offsetof(End, quiet_tag), 0, NULL},
        {"number", T_ULONGLONG, offsetof(End, number), READONLY, NULL},
        {"count", T_LONGLONG, offsetof(End, count), READONLY, NULL},
        {"sent", T_LONGLONG, offsetof(End, sent), READONLY, NULL},
        {"expected", T_LONGLONG, offsetof(End, expected), READONLY, NULL},
        {"noted", T_OBJECT, offsetof(End, noted), READONLY, NULL},
        {NULL},
    },
};
