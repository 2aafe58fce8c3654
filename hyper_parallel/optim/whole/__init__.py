"""Optimizers that need whole tensors: each tensor is put together on one rank, its owner."""
