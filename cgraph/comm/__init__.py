"""Tensors between the ranks of a group: collectives, and the transports of device edges.

Importing any module but `abort`, `executions`, `queue` and `registry` imports torch.
"""
