/* Reads a link. A message comes as its value if it is plain, and else as a buffer. */
#pragma once

#include "channels/native/end.h"

typedef struct {
    PyObject_HEAD
    End *end;
    unsigned tag; /* these two are of the last message taken */
    unsigned long long number;
    PyObject *held; /* taken from the link, and the next to be read */
    bool sliced;    /* false for a thread that need not look for signals */
} Receiver;

extern PyTypeObject Receiver_Type;

/* Never waits, and sets no exception. */
PyObject *receiver_take(Receiver *receiver);

/* These raise TimeoutError or Closed. A message of another execution fails the link. */
PyObject *receiver_read(Receiver *receiver, int64_t deadline);
PyObject *receiver_expect(Receiver *receiver, uint64_t number);

/* Returns 1 if the next message is here already. Else waits once and returns 0, or raises Closed. */
int receiver_peek(Receiver *receiver);

/* Drops the message, and fails the link. */
void receiver_reject(Receiver *receiver, PyObject *message);
