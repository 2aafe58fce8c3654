"""Clipping, a flat AdamW, and optimizer state that lives on the host."""

from hyper_parallel.optim.adamw import AdamW

__all__ = ["AdamW"]
