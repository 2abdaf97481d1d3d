"""Links that carry numbered messages between processes. Nothing here knows Ray or graphs."""
