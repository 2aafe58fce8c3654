"""What optimizer swapping shares between PyTorch and MindSpore. It imports neither."""

from hyper_parallel.swapping.config import SwapOptimizerConfig
from hyper_parallel.swapping.marker import is_swap_optimizer

__all__ = ["SwapOptimizerConfig", "is_swap_optimizer"]
