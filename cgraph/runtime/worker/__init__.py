"""The side of an actor: its agents, its one loop, and the steps of a graph."""
