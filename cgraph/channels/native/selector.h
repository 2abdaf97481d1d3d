/* Waits for any of several ends, of any transports.

   It polls first, as one end's wait does. Then it sleeps on their sockets, having asked each ring's
   writer to wake it there. */
#pragma once

#include "end.h"

typedef struct {
    int alarm; /* an eventfd */
    _Atomic bool woken;
    waiter waiter;
} selector;

bool selector_open(selector *s); /* these two return false with an exception set */

/* Releases the GIL. It may return early, and with the deadline 0 it only takes in what has come. */
bool selector_wait(selector *s, End **ends, size_t count, int64_t deadline);

/* Ends the present wait, or the next. */
void selector_wake(selector *s);
void selector_close(selector *s);
