"""Tensors in nested state: where they come from, and on which device they belong."""
