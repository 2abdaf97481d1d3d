/* Adaptive waiting: yield the core while that pays, sleep on a futex when it doesn't. */
#pragma once

#include <stdatomic.h>
#include <stdbool.h>
#include <stdint.h>

#define MILLISECOND 1000000LL
#define SECOND (1000 * MILLISECOND)
#define FOREVER INT64_MAX

/* A futex word that may live in shared memory. Bit 0 says that somebody sleeps on it. */
typedef _Atomic uint32_t wakeup;

/* What one place in the code has learned about the length of its waits. */
typedef struct {
    _Atomic uint32_t long_waits;
} waiter;

typedef bool (*condition)(void *context);

int64_t now_ns(void);

/* Wakes all sleepers. Make their condition true first, with a sequentially consistent store. */
void wake_all(wakeup *b);

/* Polls briefly, unless recent waits were long or other processes want the core. */
bool wait_briefly(waiter *w, condition ready, void *context, int64_t start, int64_t deadline);

/* Records a wait that outlasted wait_briefly. */
void wait_learn(waiter *w, int64_t start, bool succeeded);

/* Polls, then sleeps once. A signal ends the sleep early. Returns the condition. */
bool wait_for_wakeup(waiter *w, wakeup *b, condition ready, void *context, int64_t deadline);

/* For a thread of ours that waits often. Does nothing where the kernel won't have it. */
void wait_even_out_yields(void);
