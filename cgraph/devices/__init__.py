"""Tensors between the ranks of a group. Every module here but `lifelines` imports torch."""
