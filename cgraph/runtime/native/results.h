/* The results that a link has yet to bring, each with a slot, in order.

   A queue and its waiting slots hold each other until the result comes or the queue closes. After
   that only refs hold a slot, so a result that nobody wants is freed on arrival. */
#pragma once

#include "codec/native/receiver.h"

typedef struct ResultSlot {
    PyObject_HEAD
    PyObject *value, *kept;
    struct ResultQueue *queue; /* NULL once filled or abandoned */
    long long index;
    uint64_t number;
    struct ResultSlot *next;
} ResultSlot;

typedef struct ResultQueue {
    PyObject_HEAD
    Receiver *receiver;
    ResultSlot *first, *last;
    long long count, expected; /* slots filled, and made */
    PyObject *to_tend;         /* filled slots that hold handles, or a failure */
} ResultQueue;

extern PyTypeObject ResultSlot_Type, ResultQueue_Type;

void results_expect(ResultQueue *queue, ResultSlot *slot, uint64_t number);

/* Returns 1 once `count` slots are filled, 0 at the deadline or on a dead link, or -1 after a signal. */
int results_collect(ResultQueue *queue, long long count, int64_t deadline);
