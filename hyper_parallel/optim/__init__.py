"""Clipping, a flat AdamW, and what any code that handles an optimizer needs."""

from hyper_parallel.optim.adamw import AdamW

__all__ = ["AdamW"]
