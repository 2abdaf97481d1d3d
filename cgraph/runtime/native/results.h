/* The results that a link has yet to bring, each with a slot, in the order of submission.

   A queue and its waiting slots hold each other until the result comes or the queue closes. After
   that only refs hold a slot, so a result that nobody wants is freed on arrival. */
#pragma once

#include "codec/native/receiver.h"

/* In a queue that takes any order, a message's tag is 0 for a result, this for a failure that fills
   all of its call's slots, and else the weight of a stream's item. */
#define TAG_FOR_ALL 0x7fffffff

/* Latencies are counted in buckets: this many for each doubling, as a power of two. */
#define BUCKET_BITS 4
#define BUCKETS (64 << BUCKET_BITS)

typedef struct ResultSlot {
    PyObject_HEAD
    PyObject *value, *kept, *needs;
    struct ResultQueue *queue;    /* NULL once filled or abandoned */
    struct ResultSlot *following; /* for a stream's next message */
    long long index;
    uint64_t number;
    unsigned weight; /* the tag of its message */
    char is_watched;
    bool is_first;        /* of its stream, or no stream's */
    uint64_t submitted;   /* in ticks */
    Py_ssize_t *unfilled; /* the slots of its execution share this count, if there are several */
    struct ResultSlot *next;
} ResultSlot;

typedef struct ResultQueue {
    PyObject_HEAD
    Receiver *receiver;
    ResultSlot *first, *last;
    long long count, expected; /* slots filled, and made, but for streams' later ones */
    long long taken;           /* messages */
    int any_order;             /* else a message must be for the first slot */
    PyObject *to_tend;         /* filled slots that hold handles, a failure, or a held result */
    PyObject *to_announce;     /* filled slots that were watched */
    PyObject *latencies;       /* a bytearray of BUCKETS 64-bit counts, or NULL */
} ResultQueue;

extern PyTypeObject ResultSlot_Type, ResultQueue_Type;

void results_expect(ResultQueue *queue, ResultSlot *slot, uint64_t number);

/* Returns 1 once `count` slots are filled, 0 at the deadline or on a dead link, or -1 after a
 * signal. */
int results_collect(ResultQueue *queue, long long count, int64_t deadline);
