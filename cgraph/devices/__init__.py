"""Tensors between the ranks of a group. Importing any module here imports torch."""
