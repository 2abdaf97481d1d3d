/* Blocks for large messages, cut from one sparse memfd.

   A block's size and alignment are the same power of two, and only the bytes in use have pages.
   Segment i maps the file from 2^i to 2^(i+1), so an offset alone locates a block, and the number
   of mappings stays small however many blocks a reader holds. One side takes blocks; either gives
   them back. Callers serialise all calls but pool_commit.

   Pages go back through holes punched in the file. A kernel that refuses those, as gVisor may,
   frees only the file's tail. So blocks are cut as low as they fit, and there they also move down
   as they return. Touching the file past its end is fatal, so a tail goes only if nobody holds it.
 */
#pragma once

#include <stddef.h>

#include "ranges.h"
#include "wait.h"

#define POOL_ORDERS 46

typedef struct {
    uint64_t offset, length;
} block;

typedef struct spare spare;

typedef struct {
    int fd;
    _Atomic uint64_t *returned; /* offset of the last block given back, which links to the rest */
    bool punches;               /* the kernel frees pages anywhere in the file */
    uint64_t first, top;        /* all pages of blocks lie between these */
    uint64_t file_size;         /* as last seen */
    char *segments[POOL_ORDERS];
    char *
        reserves[POOL_ORDERS]; /* private mappings for pool_make_private, once the file is closed */
    uint32_t pins[POOL_ORDERS];
    spare *warm[POOL_ORDERS]; /* spare blocks with their pages, newest first */
    ranges vacant;            /* what is in no block, from the first pool_take on */
} pool;

/* Makes unnamed memory, which vanishes with its last user however that user ends. Fails with errno.
 */
int pool_create_file(uint64_t size, uint64_t committed);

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

/* A mapping of one segment that this process's writes do not leave. */
typedef struct {
    char *address;
    uint64_t size;
} private_segment;

/* Makes the present mapping of a pinned block's segment private, in one step, so that no other
   thread's write is lost. The pool goes on at another address, and the caller unmaps this one. */
bool pool_make_private(pool *p, block b, private_segment *made);

/* Gives a part of such a mapping pages of its own. */
bool pool_copy_privately(char *address, uint64_t size);

/* Then frees the file's pages of that block. Returns whether they can now be reused. */
bool pool_detach(pool *p, block b);

/* Returns a block for reuse, or frees its pages if the other side no longer wants it. Unless it
   `has_pages`, all of them, it will be treated as new. */
void pool_give_back(pool *p, block b, bool wanted, bool has_pages);

/* Frees the pages of blocks that have been spare since before `cutoff`. */
void pool_trim(pool *p, int64_t cutoff);

/* Frees the pool's pages outside the `kept` blocks, which this sorts. `alone` says that nothing
   will touch those pages again. */
void pool_keep_only(pool *p, block *kept, size_t count, bool alone);

void pool_close(pool *p);
