/* Blocks for large messages, cut from one sparse memfd.

   A block's size and alignment are the same power of two, and only the bytes in use have pages.
   Segment i maps the file from 2^i to 2^(i+1), so an offset alone locates a block, and the number
   of mappings stays small however many blocks a reader holds. One side takes blocks; either gives
   them back. Callers serialise all calls but pool_commit. */
#pragma once

#include <stddef.h>

#include "wait.h"

#define POOL_ORDERS 46

typedef struct {
    uint64_t offset, length;
} block;

typedef struct spare spare;

typedef struct {
    int fd;
    _Atomic uint64_t *returned; /* offset of the last block given back, which links to the rest */
    uint64_t first, top;        /* all blocks so far lie between these */
    uint64_t former_top;        /* before the newest block */
    uint64_t file_size;         /* as last seen */
    char *segments[POOL_ORDERS];
    uint32_t pins[POOL_ORDERS];
    spare *warm[POOL_ORDERS], *cold[POOL_ORDERS]; /* with and without pages, newest first */
} pool;

/* The first `reserved` bytes of the file are not the pool's. */
void pool_init(pool *p, int fd, _Atomic uint64_t *returned, uint64_t reserved);

/* Picks a block for b->length bytes, of which `committed` have pages. Fails with errno. */
bool pool_take(pool *p, block *b, uint64_t *committed);

/* Undoes pool_take for a block that could not get its pages. */
void pool_untake(pool *p, block b);

/* Gives pages to a part of a block, so that touching it cannot fault. Fails with errno. */
bool pool_commit(pool *p, block b, char *address, uint64_t from, uint64_t to);

/* Says whether a block named by the other side lies inside the file. */
bool pool_holds(pool *p, block b);

/* Returns a block's address, valid until pool_unpin even if the pool closes. Fails with errno. */
char *pool_pin(pool *p, block b);
void pool_unpin(pool *p, block b);

/* Returns a pinned block for reuse, or frees its pages if the other side no longer wants it. */
void pool_give_back(pool *p, block b, char *address, bool wanted);

/* Frees the pages of blocks that have been spare since before `cutoff`. */
void pool_trim(pool *p, int64_t cutoff);

/* Frees every page of the pool outside the `kept` blocks, which this sorts. */
void pool_keep_only(pool *p, block *kept, size_t count);

void pool_close(pool *p);
