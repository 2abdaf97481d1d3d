"""`Ref`, and the ways to submit work and to wait for it, which graphs and calls share."""
