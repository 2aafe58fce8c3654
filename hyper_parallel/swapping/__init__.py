"""What optimizer swapping shares between frameworks, and MindSpore's swapping.

The files here import neither framework. PyTorch's swapping is in `optim/swapping/`.
"""

from hyper_parallel.swapping.config import SwapOptimizerConfig
from hyper_parallel.swapping.marker import is_swap_optimizer

__all__ = ["SwapOptimizerConfig", "is_swap_optimizer"]
