"""Runs plans: `actor` is the side of the loops, and `driver` the side of `execute`."""
