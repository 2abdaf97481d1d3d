"""Compiled graphs, in their driver: loading, recovery, options and inspection."""
