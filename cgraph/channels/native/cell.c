/* An end and its waiting cells hold each other until the message comes or the end closes.
   After that only refs hold a cell, so a result that nobody wants is freed on arrival. */
#include "objects.h"

Cell *cell_new(void) { return (Cell *)PyType_GenericAlloc(&Cell_Type, 0); }

void cell_enqueue(Cell *cell, End *end, uint64_t number) {
    cell->index = ++end->expected;
    cell->number = number;
    if (end->closed) return;
    cell->end = (End *)Py_NewRef(end);
    *(end->first_cell ? &end->last_cell->next : &end->first_cell) = (Cell *)Py_NewRef(cell);
    end->last_cell = cell;
}

Cell *cell_dequeue(End *end) {
    Cell *cell = end->first_cell;
    end->first_cell = cell->next;
    Py_CLEAR(cell->end);
    return cell;
}

static PyObject *cell_wait(Cell *self, PyObject *timeout) {
    if (self->end) {
        int64_t deadline;
        if (!parse_deadline(timeout, &deadline)) return NULL;
        End *end = (End *)Py_NewRef(self->end);
        int status = end_collect(end, self->index, deadline);
        Py_DECREF(end);
        if (status < 0) return NULL;
    }
    return PyBool_FromLong(self->value != NULL);
}

static void cell_dealloc(Cell *self) {
    Py_XDECREF(self->value);
    Py_XDECREF(self->kept);
    PyObject_Free(self);
}

PyTypeObject Cell_Type = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "cgraph.channels._native.Cell",
    .tp_basicsize = sizeof(Cell),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_dealloc = (destructor)cell_dealloc,
    .tp_methods = (PyMethodDef[]){{"wait", (PyCFunction)cell_wait, METH_O, NULL}, {NULL}},
    .tp_members = (PyMemberDef[]){
        {"value", T_OBJECT_EX, offsetof(Cell, value), 0, NULL},
        {"kept", T_OBJECT, offsetof(Cell, kept), 0, NULL},
        {"end", T_OBJECT, offsetof(Cell, end), READONLY, NULL},
        {"index", T_LONGLONG, offsetof(Cell, index), READONLY, NULL},
        {"number", T_ULONGLONG, offsetof(Cell, number), READONLY, NULL},
        {NULL},
    },
};
