/* A link carries a definition once. Later messages have only its id, and the reader puts it back.

   Each end keeps a table, with one place for each id. Both change only as a message is written and
   taken, in the link's order, so a message that fails or is never sent cannot part them. */
#pragma once

#include "channels/native/end.h"

/* For a plain message that is sure to be written next. Raises nothing, and runs no finaliser. */
void carried_shorten(End *end, outgoing *message);

/* Returns the whole of a deferred message, or NULL. */
Buffer *carried_restore(End *end, const char *data, size_t size);
