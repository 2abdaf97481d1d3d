/* The Python types. `_native.pyi` documents their methods.

   The GIL guards their fields. A step that must not be split, by another thread or by Ctrl-C,
   is one call that runs no Python code. */
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <structmember.h>

#include "pool.h"
#include "ring.h"
#include "stream.h"

#define FOREVER INT64_MAX

typedef struct End End;

/* A message's bytes: a copy on the heap, a block of its end's pool, or another object's memory. */
typedef struct Parcel {
    PyObject_HEAD
    char *data;
    Py_ssize_t size;
    unsigned kind;
    PyObject *owner; /* of borrowed bytes */
    End *end;        /* of a block */
    block block;
    bool owned; /* the block goes back to the pool with this object */
    struct Parcel *next, **link; /* in end->parcels */
} Parcel;

/* The place for a message that has yet to arrive. */
typedef struct Cell {
    PyObject_HEAD
    PyObject *value, *kept;
    End *end; /* NULL once filled or abandoned */
    long long index;
    uint64_t number;
    struct Cell *next;
} Cell;

/* One end of a link. */
struct End {
    PyObject_HEAD
    char shared; /* a ring, not a stream */
    char closed;
    bool reads;     /* so the pool's blocks end up here */
    bool inherited; /* through fork: the parent still uses all that this end points to */
    int busy;       /* calls that have released the GIL; a close frees nothing under them */
    PyObject *error; /* why the link failed, or NULL */
    ring ring;
    stream stream;
    pool pool;
    Parcel *parcels;

    unsigned tag; /* of the last message read */
    unsigned long long number;
    long long count, sent; /* messages read, and written */

    Cell *first_cell, *last_cell;
    long long expected;
    PyObject *noted;

    /* Streams only. */
    uint64_t size_limit;
    int64_t patience, silence, checked_at; /* in nanoseconds; a patience of 0 is endless */
    uint64_t heard;                        /* bytes received by the last check */
    _Atomic uint64_t returned;
    Parcel *arriving; /* a message too large for the buffer */
    header arriving_header;
    uint64_t arrived, committed;
    bool receiving;         /* some thread is at the socket */
    _Atomic uint32_t turns; /* how often a thread has left it */
    bell turn_bell;
    waiter turn_waiter;

    End *next, **link; /* among all open ends */
};

extern PyTypeObject End_Type, Parcel_Type, Cell_Type, Port_Type;
extern PyObject *Closed;

/* end.c */
PyObject *open_ring(PyObject *module, PyObject *args);
PyObject *open_stream(PyObject *module, PyObject *args);
void end_leave(End *end);
void end_fail(End *end, const char *reason);
PyObject *end_raise_closed(End *end);
bool end_is_usable(End *end);
void ends_disown(void);
bool parse_deadline(PyObject *timeout, int64_t *deadline);
int64_t next_slice(int64_t deadline);

/* receive.c. These return 1 on success, 0 at the deadline or on a dead link, -1 on an exception. */
int end_read(End *end, int64_t deadline, PyObject **value);
int end_collect(End *end, long long count, int64_t deadline);

/* parcel.c */
Parcel *parcel_new_copy(size_t size, unsigned kind);
Parcel *parcel_new_block(End *end, block b, unsigned kind);
PyObject *borrow(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* cell.c */
Cell *cell_new(void);
void cell_enqueue(Cell *cell, End *end, uint64_t number);
Cell *cell_dequeue(End *end);

/* plain.c. Returns None for a value that is not plain, or takes over `limit` bytes. */
PyObject *plain_pack(PyObject *value, Py_ssize_t limit);
PyObject *plain_unpack(const char *data, Py_ssize_t size);
