"""Recognises a swapping optimizer without importing its framework."""


class SwapOptimizerBase:
    """Base of each framework's wrapper. It has no methods, so it mixes into any optimizer."""

    keeps_state_on_host = True
    """Tells a step's hook not to bring the state to the parameters' device."""


def is_swap_optimizer(obj: object) -> bool:
    """Whether `obj` came from `swap_optimizer`, for PyTorch or for MindSpore.

    It does not communicate, so a rank may call it alone.

    Args:
        obj: Any object.
    """
    return isinstance(obj, SwapOptimizerBase)
