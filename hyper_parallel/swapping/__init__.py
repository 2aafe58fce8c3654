"""Optimizer state that lives on the host, and comes to the device one batch at a time.

The files here are what `pytorch/` and `mindspore/` share. They import neither framework.
"""

from hyper_parallel.swapping.config import SwapOptimizerConfig
from hyper_parallel.swapping.marker import is_swap_optimizer

__all__ = ["SwapOptimizerConfig", "is_swap_optimizer"]
