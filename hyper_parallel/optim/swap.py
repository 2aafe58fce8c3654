"""Where the first release kept `SwapOptimizer`, so that one pickled whole by it still loads."""

from hyper_parallel.swapping.pytorch.optimizer import SwapOptimizer

__all__ = ["SwapOptimizer"]
