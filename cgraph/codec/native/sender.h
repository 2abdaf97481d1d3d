/* Writes one message to each of its ends, or to none. */
#pragma once

#include "channels/native/end.h"

typedef struct {
    PyObject_HEAD
    PyObject *ends; /* one for each message; those of one end are adjacent */
    Py_ssize_t limit;
    unsigned tag;
    char to_gpu; /* some of its tensors are, so none is packed */
    long long count;
    End *full; /* the end that last lacked room, and how much was wanted */
    uint64_t wanted;
} Sender;

extern PyTypeObject Sender_Type;

/* Given one message for each end, it writes them or not. What it returns is passed on. */
typedef PyObject *(*committer)(void *context, outgoing *messages);

/* The ith end gets values[sources[i]], or None for a negative source, or values[0] with no sources.
   Returns None, without committing, unless every value can be packed within the limit. */
PyObject *sender_with_plain(Sender *sender, PyObject *const *values, Py_ssize_t count,
                            const Py_ssize_t *sources, committer commit, void *context);
PyObject *sender_with_staged(Sender *sender, PyObject *staged, committer commit, void *context);

/* The steps of a committer. The first two raise nothing, so no finaliser runs between them.
   A message with no parts is left out. */
room sender_has_room(Sender *sender, outgoing *messages, End **culprit);
room sender_write(Sender *sender, outgoing *messages, End **culprit);
PyObject *sender_refuse(room outcome, End *culprit); /* returns None if there is no room yet */

/* Returns True, or None if the value cannot be packed or there is no room. */
PyObject *sender_try_send(Sender *sender, PyObject *value);
