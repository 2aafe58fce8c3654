"""The entry point: finds the swapping class for an optimizer, or says why there is none."""

from typing import Any

import mindspore as ms
from mindspore import nn

from hyper_parallel.swapping.config import SwapOptimizerConfig, resolve_config
from hyper_parallel.swapping.marker import is_swap_optimizer
from hyper_parallel.swapping.mindspore import formers
from hyper_parallel.swapping.mindspore.adam import SwapAdam, SwapAdamWeightDecay
from hyper_parallel.swapping.mindspore.base import Swapping

_CONFLICTING_OPTIONS = ("use_parallel", "use_lazy", "use_offload", "enable_cpu_offload")


def swap_optimizer(
    optimizer: nn.Optimizer, config: SwapOptimizerConfig | None = None
) -> nn.Optimizer:
    """Keep an optimizer's state on the host, and bring it back in batches for a step.

    It does not communicate, so each process calls it for its own optimizer.

    Args:
        optimizer: An `nn.Adam`, an `nn.AdamWeightDecay` or mindformers' `AdamW`, in PyNative mode,
            before its first step.
        config: What is swapped, and in how many batches. `None` is the defaults.

    Returns:
        The same optimizer, changed in place, so no reference to it goes stale.

    Raises:
        ValueError: The optimizer cannot swap as `config` asks. It is then left as it was.
    """
    config = resolve_config(config)
    swapping = _swapping_class(optimizer)
    if ms.get_context("mode") != ms.PYNATIVE_MODE:
        raise ValueError(
            "Swapping needs PyNative mode, because a graph keeps its state on the device. "
            "Call mindspore.set_context(mode=mindspore.PYNATIVE_MODE)."
        )
    if config.packed_swap:
        raise ValueError("packed_swap=True is not supported on MindSpore. Pass None or False.")
    for option in _CONFLICTING_OPTIONS:
        if getattr(optimizer, option, False):
            raise ValueError(f"Swapping does not support {option}. Build the optimizer without it.")
    for param in optimizer.parameters:
        if hasattr(param, "device_mesh"):
            raise ValueError(
                f"{param.name!r} is a DTensor, which swapping on MindSpore does not support. "
                "Use plain parameters."
            )
    swapping._adopt(optimizer, config)
    return optimizer


def _swapping_class(optimizer: Any) -> type[Swapping]:
    """The class that `optimizer` takes on to swap. Raises if there is none."""
    if is_swap_optimizer(optimizer):
        raise ValueError("This optimizer already swaps. Call swap_optimizer once.")
    # Exact types only: a subclass may change the update, which the batched step would not follow.
    cls: type = type(optimizer)
    name = f"{cls.__module__}.{cls.__name__}"
    if cls is nn.Adam:
        return SwapAdam
    if cls is nn.AdamWeightDecay:
        return SwapAdamWeightDecay
    if name == formers.QUALIFIED_NAME:
        return formers.swapping_class(cls)
    raise ValueError(
        f"Unsupported optimizer {name}. Use mindspore.nn.Adam, mindspore.nn.AdamWeightDecay or "
        f"{formers.QUALIFIED_NAME}, and not a subclass."
    )
