"""Clipping, our optimizers, and what any code that handles an optimizer needs."""

from hyper_parallel.optim.adamw import AdamW
from hyper_parallel.optim.whole.muon import Muon
from hyper_parallel.optim.whole.optimizer import WholeTensorOptimizer

__all__ = ["AdamW", "Muon", "WholeTensorOptimizer"]
