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
typedef struct Port Port;
typedef struct step step;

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
    bool registered; /* in cargo.c */
    PyObject *cargo; /* slices of the blocks that came with it, by their places among its parts */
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

    /* For cargo. */
    int courier;          /* the socket that brought a ring, which brings other pools too */
    uint64_t inode;       /* names the pool in every process */
    uint64_t *introduced; /* a writer's: the pools that the reader has been sent */
    PyObject *guests;     /* a reader's: an end for each of those */
    bool is_guest;
    bool has_lent; /* so other processes may hold blocks that it has read */

    unsigned tag; /* of the last message read */
    unsigned long long number;
    long long count, sent; /* messages read, and written */
    PyObject *held;        /* taken from the link, and the next to be read */
    bool unsliced;         /* its reader is a thread that need not look for signals */
    unsigned quiet_tag;    /* the graph whose tickets, after the first, are left out */

    Cell *first_cell, *last_cell;
    long long expected;
    PyObject *noted;

    /* Streams only. */
    char duplex; /* so the last messages of a peer that has left stay readable after a failed write */
    uint64_t size_limit;
    int64_t patience, silence, checked_at; /* in nanoseconds; a patience of 0 is endless */
    uint64_t heard;                        /* bytes received by the last check */
    Parcel *arriving; /* a message too large for the buffer */
    header arriving_header;
    uint64_t arrived, committed;
    bool receiving;         /* some thread is at the socket */
    _Atomic uint32_t turns; /* how often a thread has left it */
    bell turn_bell;
    waiter turn_waiter;

    End *next, **link; /* among all open ends */
};

enum { STEP_READ, STEP_RELAY, STEP_CALL, STEP_WRITE, STEP_DROP, STEP_OTHER };
enum { GATE_SHUT, GATE_WANTED }; /* places among the flags of gate.py */

/* What an actor does in each execution of one graph. */
typedef struct {
    PyObject_HEAD
    PyObject *spec; /* the constructor's arguments, which keeps the next line's alive */
    PyObject *blank, *failure, *skip, *gate, *wait_at_gate, *announce_gate;
    PyObject *slots, *recorder;
    step *steps;
    Py_ssize_t length, position;
    unsigned long long number;
    char stopped;
} Script;

extern PyTypeObject End_Type, Parcel_Type, Cell_Type, Port_Type, Script_Type, Dispatcher_Type;
extern PyObject *Closed;

/* end.c */
PyObject *create_ring_file(PyObject *module, PyObject *capacity);
PyObject *open_ring(PyObject *module, PyObject *args);
PyObject *open_stream(PyObject *module, PyObject *args);
PyObject *open_guest(int fd);
bool end_open_pool(End *end);
void end_leave(End *end);
void end_fail(End *end, const char *reason);
PyObject *end_raise_closed(End *end);
bool end_is_usable(End *end);
bool end_takes_blocks(End *end);
PyObject *end_close(End *end, PyObject *ignored);
void end_dealloc(End *end);
void ends_disown(void);
bool parse_deadline(PyObject *timeout, int64_t *deadline);
int64_t next_slice(int64_t deadline);

/* end_type.c */
PyObject *end_expect(End *end, uint64_t number);

/* receive.c. These return 1 on success, 0 at the deadline or on a dead link, -1 on an exception. */
int end_read(End *end, int64_t deadline, PyObject **value);
int end_collect(End *end, long long count, int64_t deadline);

/* Returns 1 if the next message is here already. Else waits once and returns 0, or raises Closed. */
int end_hold_next(End *end);

/* Drops the messages in a ring, which frees their blocks. */
void end_discard_unread(End *end);

/* port.c */
PyObject *port_send(Port *port, PyObject *const *values, Py_ssize_t count);

/* script.c. Takes over `first`, the inbox's message. */
bool script_run(Script *script, PyObject *first);

/* parcel.c */
Parcel *parcel_new_copy(size_t size, unsigned kind);
Parcel *parcel_new_block(End *end, block b, unsigned kind);
PyObject *parcel_new_view(PyObject *owner, char *address, size_t size);
PyObject *borrow(PyObject *module, PyObject *const *args, Py_ssize_t count);

/* cargo.c */
void cargo_register(Parcel *parcel);
void cargo_forget(Parcel *parcel);
PyObject *unhook(PyObject *module, PyObject *parts);
PyObject *end_consign(End *end, PyObject *parts);
void cargo_give_up(PyObject *moved);
bool cargo_claim(End *end, Parcel *parcel); /* fails with errno */

/* cell.c */
Cell *cell_new(void);
void cell_enqueue(Cell *cell, End *end, uint64_t number);
Cell *cell_dequeue(End *end);

/* plain.c. Returns None for a value that is not plain, or takes over `limit` bytes. */
PyObject *plain_pack(PyObject *value, Py_ssize_t limit);
PyObject *plain_unpack(const char *data, Py_ssize_t size);
