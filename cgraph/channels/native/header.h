/* What precedes every message, on any transport. */
#pragma once

#include <stdint.h>

typedef struct {
    uint64_t number; /* the execution that the message belongs to */
    uint64_t size;   /* bytes that follow */
    uint32_t tag;    /* the graph that it belongs to */
    uint32_t kind;   /* KIND_PLAIN, or the codec's kind and the flags below */
} header;

enum {
    KIND_PLAIN = 0,         /* decoded as it is read, so it needs no buffer */
    KIND_LIMIT = 0x100,     /* the codec's kinds lie below this */
    KIND_BLOCK = 0x100,     /* flag, rings only: the bytes that follow locate a pool block */
    KIND_HEARTBEAT = 0x200, /* streams only: shows that the link is alive */
    KIND_HANDOVER = 0x400,  /* flag, rings only: the message ends in a manifest of other blocks */
    KIND_DROPPED =
        0x800, /* never sent: it stands for a message that its reader had no memory for */
};

/* The most bytes that a message carries in a ring, or as KIND_PLAIN. */
#define INLINE_LIMIT (16 * 1024)

/* Copying fewer bytes than this is quicker than handing their block over. */
#define HANDOVER_BYTES (256 * 1024)
