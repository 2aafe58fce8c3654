"""Recognises a swapping optimizer without importing its framework."""


class SwapOptimizerBase:
    """Base of each framework's wrapper. It is empty so that it mixes into any optimizer class."""


def is_swap_optimizer(obj: object) -> bool:
    """Whether `obj` came from `swap_optimizer`, for PyTorch or for MindSpore.

    It does not communicate, so a rank may call it alone.

    Args:
        obj: Any object.
    """
    return isinstance(obj, SwapOptimizerBase)
