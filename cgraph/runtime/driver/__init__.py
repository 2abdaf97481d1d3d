"""What runs in the process that compiled a graph."""
