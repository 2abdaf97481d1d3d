/* What an actor does in each execution of one graph.

   After a context switch the interpreter is cold, and each line of Python costs several times its
   usual price. So the common case of each step is here, and a helper in Python does the rest. */
#pragma once

#include "codec/native/receiver.h"

enum { STEP_READ, STEP_RELAY, STEP_CALL, STEP_WRITE, STEP_DROP, STEP_OTHER };

typedef struct step step;

typedef struct {
    PyObject_HEAD
    PyObject *spec; /* the constructor's arguments, which keeps the next line's alive */
    PyObject *initial, *failure, *skip, *gate, *wait_at_gate, *announce_gate;
    PyObject *slots, *recorder;
    step *steps;
    Py_ssize_t length, position;
    unsigned long long number;
    char stopped;
} Program;

extern PyTypeObject Program_Type;

/* Takes over `first`, the inbox's message. */
bool program_run(Program *program, PyObject *first);
