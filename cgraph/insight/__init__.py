"""Ways to look at a graph: plain data in, text and pictures out."""
