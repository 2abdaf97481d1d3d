#include "wait.h"

#include <limits.h>
#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#define POLL_NS 200000        /* beyond this, a sleep and a wake-up cost little in proportion */
#define LONG_WAITS_TO_SLEEP 3 /* this many long waits in a row end the polling */
#define LOST_SLICE_NS 700000  /* a yield this long went to a process that keeps the core */
#define TOLERATED_DEBT (12 * MILLISECOND)
#define TOLERATED_SHARE 5 /* a fifth of the time may go to lost slices */
#define SHORTEST_BAN (8 * MILLISECOND)
#define LONGEST_BAN SECOND
#define RESET_ON_FORK 1 /* so that threads which a method starts get the usual slice */

/* A yield beside a busy process costs its whole time slice, whereas a sleeper that is woken
   preempts it. Lost slices add to a debt that good yields pay off, so stray ones do no harm.
   Too much debt bans yielding in this process, for longer each time until it is paid. */
static _Atomic int64_t debt, debt_updated, ban_ends, ban_length;

int64_t now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * SECOND + t.tv_nsec;
}

static void note_lost_slice(int64_t yielded_at, int64_t now) {
    int64_t owed = debt - (yielded_at - debt_updated) / TOLERATED_SHARE;
    if (owed <= 0) ban_length = owed = 0;
    owed += now - yielded_at < TOLERATED_DEBT / 3 ? now - yielded_at : TOLERATED_DEBT / 3;
    debt_updated = now;
    debt = owed < TOLERATED_DEBT ? owed : TOLERATED_DEBT;
    if (owed < TOLERATED_DEBT) return;
    int64_t length = ban_length ? 4 * ban_length : SHORTEST_BAN;
    ban_length = length < LONGEST_BAN ? length : LONGEST_BAN;
    debt_updated = ban_ends = now + ban_length;
}

bool wait_briefly(waiter *w, condition ready, void *context, int64_t start, int64_t deadline) {
    if (w->long_waits >= LONG_WAITS_TO_SLEEP || start < ban_ends) return false;
    int64_t end = start + POLL_NS < deadline ? start + POLL_NS : deadline;
    for (int64_t before = start, now; before < end; before = now) {
        sched_yield();
        now = now_ns();
        if (now - before > LOST_SLICE_NS) {
            note_lost_slice(before, now);
            return false;
        }
        if (ready(context)) {
            atomic_store_explicit(&w->long_waits, 0, memory_order_relaxed);
            return true;
        }
    }
    return false;
}

void wait_learn(waiter *w, int64_t start, bool succeeded) {
    if (now_ns() - start > POLL_NS) {
        if (w->long_waits < LONG_WAITS_TO_SLEEP) w->long_waits++;
    } else if (succeeded) {
        w->long_waits = 0;
    }
}

void wake_all(wakeup *b) {
    uint32_t seen = atomic_load(b);
    /* Adding one clears bit 0 and changes the word, so no sleeper can miss this ring. */
    if ((seen & 1) && atomic_compare_exchange_strong(b, &seen, seen + 1))
        syscall(SYS_futex, b, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
}

bool wait_for_wakeup(waiter *w, wakeup *b, condition ready, void *context, int64_t deadline) {
    if (ready(context)) return true;
    int64_t start = now_ns();
    if (start >= deadline) return false;
    if (wait_briefly(w, ready, context, start, deadline)) return true;
    uint32_t armed = atomic_fetch_or(b, 1) | 1;
    if (!ready(context) && now_ns() < deadline) {
        struct timespec until = {deadline / SECOND, deadline % SECOND};
        syscall(SYS_futex, b, FUTEX_WAIT_BITSET, armed, &until, NULL, FUTEX_BITSET_MATCH_ANY);
    }
    bool succeeded = ready(context);
    wait_learn(w, start, succeeded);
    return succeeded;
}

/* The kernel's struct sched_attr, which older C libraries lack. */
typedef struct {
    uint32_t size, policy;
    uint64_t flags;
    int32_t nice;
    uint32_t priority;
    uint64_t slice_ns, deadline, period;
} scheduling;

/* A yield forfeits a time slice, divided by the thread's weight. Ray's workers have niceness 15,
   so after one yield of theirs a driver on the same core would keep it for 28 of its own. A slice
   in proportion to the weight evens that out, and leaves the thread's share of the CPU as it is. */
void wait_even_out_yields(void) {
    scheduling s;
    if (syscall(SYS_sched_getattr, 0, &s, sizeof s, 0) || s.policy != SCHED_OTHER || s.nice <= 0)
        return;
    if (!s.slice_ns) return; /* before Linux 6.12 */
    for (int step = 0; step < s.nice; step++)
        s.slice_ns -= s.slice_ns / 5;
    s.size = sizeof s;
    s.flags = RESET_ON_FORK;
    syscall(SYS_sched_setattr, 0, &s, 0);
}
