"""The ways for a ref's tensors to travel. All but `base` import torch."""
