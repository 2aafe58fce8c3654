"""Recognises a swapping optimizer without importing its framework."""


class SwapOptimizerBase:
    """Base of each framework's wrapper. It is empty so that it mixes into any optimizer class."""


def is_swap_optimizer(obj: object) -> bool:
    """Whether `obj` came from `swap_optimizer`, for PyTorch or for MindSpore."""
    return isinstance(obj, SwapOptimizerBase)
