/* Hands blocks over to a ring's reader, uncopied, from any pool that this process has open.

   A block goes only if nothing here can reach it any more, so it has one holder at all times. The
   first block from a pool is preceded by that pool's descriptor, on the ring's socket. The reader
   opens that foreign pool, and returns blocks straight to the process that cut them. */
#pragma once

#include "buffer.h"

#define MOST_FOREIGN_POOLS 16 /* for each link. Blocks of any more are copied */

typedef struct {
    int socket;
    uint64_t sent[MOST_FOREIGN_POOLS];  /* the writer's: each pool's inode */
    Pool *received[MOST_FOREIGN_POOLS]; /* the reader's */
    int error;                          /* why the next of those could not be opened */
    bool is_silent;                     /* the socket will bring no more */
} handover;

PyObject *slice_blocks(PyObject *module, PyObject *parts);
PyObject *handover_offer(handover *h, PyObject *parts, Pool *withheld);

/* Once the message is written. */
void handover_give_up(PyObject *moved);

/* Takes the manifest off the end of the message, and gives it its slices. Returns 0 or an errno
   value. After ENOMEM the link is still sound. */
int handover_claim(handover *h, Buffer *message);

/* The socket also carries bytes that only wake the reader. Listening takes in both kinds. */
void handover_wake_socket(handover *h);
void handover_listen(handover *h);

void handover_close(handover *h);
