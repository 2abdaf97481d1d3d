/* Passes a number along a chain of processes, each asleep on a futex until its turn.
   Takes the chain's length, each process's work in nanoseconds, and the seconds to run for.
   Prints the nanoseconds of each pass. */
#include <linux/futex.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

typedef struct {
    _Alignas(128) _Atomic int number;
} mailbox;

static long now_ns(void) {
    struct timespec t;
    clock_gettime(CLOCK_MONOTONIC, &t);
    return t.tv_sec * 1000000000L + t.tv_nsec;
}

static void put(mailbox *box, int number) {
    box->number = number;
    syscall(SYS_futex, box, FUTEX_WAKE, 1, NULL, NULL, 0);
}

static void await(mailbox *box, int number) {
    while (box->number != number)
        syscall(SYS_futex, box, FUTEX_WAIT, number - 1, NULL, NULL, 0);
}

int main(int count, char **arguments) {
    if (count != 4) return 2;
    long length = atol(arguments[1]), work = atol(arguments[2]);
    mailbox *boxes = mmap(NULL, (length + 1) * sizeof *boxes, PROT_READ | PROT_WRITE,
                          MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    for (long place = 0; place < length; place++) {
        if (fork()) continue;
        prctl(PR_SET_PDEATHSIG, SIGKILL);
        for (int number = 1;; number++) {
            await(&boxes[place], number);
            for (long until = work ? now_ns() + work : 0; until && now_ns() < until;) {
            }
            put(&boxes[place + 1], number);
        }
    }
    long start, end = now_ns() + atof(arguments[3]) * 1e9;
    for (int number = 1; (start = now_ns()) < end; number++) {
        put(&boxes[0], number);
        await(&boxes[length], number);
        printf("%ld\n", now_ns() - start);
    }
}
