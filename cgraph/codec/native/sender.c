#include "sender.h"

#include "carried.h"
#include "packing.h"

#define FEW 8

static PyObject *packed_none;

static End *end_at(Sender *self, Py_ssize_t i) {
    return (End *)PyTuple_GET_ITEM(self->ends, i);
}

static void *scratch(void *few, size_t count, size_t size) {
    void *memory = count <= FEW ? few : PyMem_Malloc(count * size);
    return memory ? memory : PyErr_NoMemory();
}

static void describe_plain(outgoing *out, PyObject *packed) {
    describe_bytes(out, PyBytes_AS_STRING(packed), PyBytes_GET_SIZE(packed), KIND_PLAIN);
}

/* The views that keep a staged message's parts valid. Its iovecs follow them. */
typedef struct {
    Py_buffer *views;
    size_t count;
} exported;

static bool describe_parts(outgoing *out, exported *held, PyObject *parts, unsigned kind) {
    size_t count = PyList_GET_SIZE(parts);
    if (!(held->views = PyMem_Malloc((count + 1) * (sizeof(Py_buffer) + sizeof(struct iovec)))))
        return PyErr_NoMemory();
    *out = (outgoing){
        .header.kind = kind, .parts = (struct iovec *)(held->views + count), .count = count};
    while (held->count < count) {
        Py_buffer *view = &held->views[held->count];
        if (PyObject_GetBuffer(PyList_GET_ITEM(parts, held->count), view, PyBUF_SIMPLE))
            return false;
        out->parts[++held->count] = (struct iovec){view->buf, view->len};
        out->header.size += view->len;
    }
    return true;
}

static bool describe(outgoing *out, exported *held, End *end, PyObject *message) {
    unsigned char kind;
    PyObject *body, *moved = NULL;
    *held = (exported){0};
    if (PyBytes_CheckExact(message)) {
        describe_plain(out, message);
    } else if (!PyTuple_Check(message) ||
               !PyArg_ParseTuple(message, "bO|O!", &kind, &body, &PyDict_Type, &moved)) {
        return PyErr_Format(PyExc_TypeError, "a message is bytes, or a kind and a body");
    } else if (PyList_CheckExact(body)) {
        if (!describe_parts(out, held, body, kind)) return false;
    } else {
        Buffer *loan = (Buffer *)body;
        if (!Py_IS_TYPE(body, &Buffer_Type) || !end->transport->shares_memory ||
            loan->pool != end->pool || !loan->owned)
            return PyErr_Format(PyExc_TypeError, "a body is a list, or an unsent loan of its end");
        describe_bytes(out, &loan->block, sizeof(block), kind | KIND_BLOCK);
        out->loan = loan;
    }
    if ((out->moved = moved)) out->header.kind |= KIND_HANDOVER;
    if (out->header.size > INLINE_LIMIT &&
        (end->transport->shares_memory || out->header.kind == KIND_PLAIN))
        return PyErr_Format(PyExc_ValueError, "the message is too large to go inline");
    return true;
}

PyObject *sender_with_staged(Sender *self, PyObject *staged, committer commit, void *context) {
    Py_ssize_t count = PyTuple_GET_SIZE(self->ends), done = 0;
    if (!PyList_CheckExact(staged) || PyList_GET_SIZE(staged) != count)
        return PyErr_Format(PyExc_TypeError, "expected a list of %zd messages", count);
    outgoing few[FEW], *messages = scratch(few, count, sizeof *few);
    exported few_held[FEW], *held = scratch(few_held, count, sizeof *held);
    bool valid = messages && held;
    for (; valid && done < count; done++)
        valid = describe(&messages[done], &held[done], end_at(self, done),
                         PyList_GET_ITEM(staged, done));
    PyObject *result = valid ? commit(context, messages) : NULL;
    while (done--) {
        while (held[done].count)
            PyBuffer_Release(&held[done].views[--held[done].count]);
        PyMem_Free(held[done].views);
    }
    if (messages != few) PyMem_Free(messages);
    if (held != few_held) PyMem_Free(held);
    return result;
}

PyObject *sender_with_plain(Sender *self, PyObject *const *values, Py_ssize_t count,
                            const Py_ssize_t *sources, committer commit, void *context) {
    Py_ssize_t ends = PyTuple_GET_SIZE(self->ends), done = 0;
    PyObject *few_packed[FEW], **packed = scratch(few_packed, count, sizeof *packed),
                               *result = NULL;
    outgoing few[FEW], *messages = scratch(few, ends, sizeof *few);
    while (packed && messages && done < count &&
           (result = pack_value(values[done], self->limit, !self->to_gpu)) && result != Py_None)
        packed[done++] = result;
    if (messages && done == count) {
        for (Py_ssize_t i = 0; i < ends; i++)
            describe_plain(&messages[i], !sources         ? packed[0]
                                         : sources[i] < 0 ? packed_none
                                                          : packed[sources[i]]);
        result = commit(context, messages);
    }
    while (done)
        Py_DECREF(packed[--done]);
    if (packed != few_packed) PyMem_Free(packed);
    if (messages != few) PyMem_Free(messages);
    return result;
}

room sender_has_room(Sender *self, outgoing *messages, End **culprit) {
    room found = ROOM;
    for (Py_ssize_t first = 0, last, count = PyTuple_GET_SIZE(self->ends);
         found == ROOM && first < count; first = last) {
        End *end = *culprit = end_at(self, first);
        for (last = first + 1; last < count && end_at(self, last) == end;)
            last++;
        found = end_is_usable(end)
                    ? end->transport->has_room(end, messages + first, last - first, &self->wanted)
                    : READER_GONE;
    }
    self->full = found == NO_ROOM_YET ? *culprit : NULL;
    return found;
}

/* Rings come first, as nothing can delay them. But a message that hands blocks over comes last, as
   others may be read from those blocks. */
room sender_write(Sender *self, outgoing *messages, End **culprit) {
    uint64_t number = self->count++;
    Py_ssize_t count = PyTuple_GET_SIZE(self->ends), receiver = -1, sockets = 0;
    *culprit = NULL;
    for (Py_ssize_t i = 0; i < count; i++) {
        End *end = end_at(self, i);
        messages[i].header.number = number;
        messages[i].header.tag = self->tag;
        if (!messages[i].parts) continue;
        if (messages[i].header.kind == KIND_PLAIN && messages[i].count == 1)
            carried_shorten(end, &messages[i]);
        if (!end->transport->shares_memory)
            sockets++, end_take_turn(end, &messages[i]);
        else if (messages[i].moved && receiver < 0)
            receiver = i;
        else if (!end_write(end, &messages[i]))
            *culprit = end;
    }
    for (Py_ssize_t i = 0; sockets; i++) {
        End *end = end_at(self, i);
        if (!messages[i].parts || end->transport->shares_memory) continue;
        if (!end_write_in_turn(end, &messages[i]) && !*culprit) *culprit = end;
        sockets--;
    }
    if (receiver >= 0 && !*culprit && !end_write(end_at(self, receiver), &messages[receiver]))
        *culprit = end_at(self, receiver);
    return *culprit ? READER_GONE : ROOM;
}

PyObject *sender_refuse(room outcome, End *culprit) {
    if (outcome == NO_ROOM_YET) Py_RETURN_NONE;
    if (outcome == READER_GONE) return end_raise_closed(culprit);
    return PyErr_Format(PyExc_ValueError, "the messages exceed their ring");
}

static PyObject *commit_if_room(void *self, outgoing *messages) {
    End *culprit = NULL;
    room outcome = sender_has_room(self, messages, &culprit);
    if (outcome == ROOM) outcome = sender_write(self, messages, &culprit);
    return outcome == ROOM ? Py_NewRef(Py_True) : sender_refuse(outcome, culprit);
}

PyObject *sender_try_send(Sender *self, PyObject *value) {
    return sender_with_plain(self, &value, 1, NULL, commit_if_room, self);
}

static PyObject *try_write(Sender *self, PyObject *staged) {
    return sender_with_staged(self, staged, commit_if_room, self);
}

typedef struct {
    Sender *sender;
    long long number;
    unsigned tag;
} answer;

static PyObject *commit_answer(void *context, outgoing *messages) {
    answer *a = context;
    a->sender->count = a->number;
    a->sender->tag = a->tag;
    return commit_if_room(a->sender, messages);
}

static bool parse_answer(answer *a, PyObject *const *args, Py_ssize_t count) {
    if (count != 3) return PyErr_Format(PyExc_TypeError, "expected a message, a number and a tag");
    a->number = PyLong_AsLongLong(args[1]);
    a->tag = PyErr_Occurred() ? 0 : PyLong_AsUnsignedLong(args[2]);
    return !PyErr_Occurred();
}

static PyObject *try_send_as(Sender *self, PyObject *const *args, Py_ssize_t count) {
    answer a = {.sender = self};
    return parse_answer(&a, args, count) ? sender_with_plain(self, args, 1, NULL, commit_answer, &a)
                                         : NULL;
}

static PyObject *try_write_as(Sender *self, PyObject *const *args, Py_ssize_t count) {
    answer a = {.sender = self};
    return parse_answer(&a, args, count) ? sender_with_staged(self, args[0], commit_answer, &a)
                                         : NULL;
}

static PyObject *wait_room(Sender *self, PyObject *timeout) {
    int64_t deadline;
    if (!parse_deadline(timeout, &deadline)) return NULL;
    if (self->full) end_wait_room(self->full, self->wanted, deadline);
    Py_RETURN_NONE;
}

static PyObject *sender_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    static char *names[] = {"ends", "limit", "tag", NULL};
    if (!packed_none && !(packed_none = pack_value(Py_None, INLINE_LIMIT, false))) return NULL;
    PyObject *ends;
    Sender *self = (Sender *)type->tp_alloc(type, 0);
    bool fine = self &&
                PyArg_ParseTupleAndKeywords(args, keywords, "On|I", names, &ends, &self->limit,
                                            &self->tag) &&
                (self->ends = PySequence_Tuple(ends));
    for (Py_ssize_t i = 0; fine && i < PyTuple_GET_SIZE(self->ends); i++)
        fine = PyObject_TypeCheck(end_at(self, i), &End_Type) ||
               PyErr_Format(PyExc_TypeError, "expected ends");
    if (!fine)
        Py_CLEAR(self);
    else if (self->limit > INLINE_LIMIT)
        self->limit = INLINE_LIMIT;
    return (PyObject *)self;
}

static void sender_dealloc(Sender *self) {
    Py_XDECREF(self->ends);
    Py_TYPE(self)->tp_free(self);
}

PyTypeObject Sender_Type = {
    TYPE_HEAD(Sender, Py_TPFLAGS_BASETYPE),
    .tp_new = sender_new,
    .tp_dealloc = (destructor)sender_dealloc,
    .tp_methods =
        (PyMethodDef[]){
            {"try_send", (PyCFunction)sender_try_send, METH_O, NULL},
            {"try_write", (PyCFunction)try_write, METH_O, NULL},
            {"try_send_as", (PyCFunction)(void (*)(void))try_send_as, METH_FASTCALL, NULL},
            {"try_write_as", (PyCFunction)(void (*)(void))try_write_as, METH_FASTCALL, NULL},
            {"wait_room", (PyCFunction)wait_room, METH_O, NULL},
            {NULL},
        },
    .tp_members =
        (PyMemberDef[]){
            {"ends", T_OBJECT, offsetof(Sender, ends), READONLY, NULL},
            {"limit", T_PYSSIZET, offsetof(Sender, limit), READONLY, NULL},
            {"to_gpu", T_BOOL, offsetof(Sender, to_gpu), 0, NULL},
            {"count", T_LONGLONG, offsetof(Sender, count), READONLY, NULL},
            {NULL},
        },
};
