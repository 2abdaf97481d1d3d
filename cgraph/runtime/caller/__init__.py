"""The side of `submit`. It is a driver whose graph is one call, which each message names."""
