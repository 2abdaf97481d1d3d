/* A clock that is cheap enough to read in every execution. Its unit is learnt from the system's. */
#pragma once

#include "channels/native/wait.h"

static inline uint64_t ticks(void) {
#if defined(__x86_64__)
    return __builtin_ia32_rdtsc();
#elif defined(__aarch64__)
    uint64_t now;
    __asm__ volatile("mrs %0, cntvct_el0" : "=r"(now));
    return now;
#else
    return now_ns();
#endif
}

/* Two cores' counters may differ a little. */
static inline uint64_t ticks_since(uint64_t start) {
    uint64_t now = ticks();
    return now > start ? now - start : 0;
}
