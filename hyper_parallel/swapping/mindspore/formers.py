"""Swapping for mindformers' `AdamW`, which is known by name and never imported here."""

import functools
import sys
from collections.abc import Sequence
from types import MethodType
from typing import Any

from mindspore import Tensor

from hyper_parallel.swapping.config import MASTER
from hyper_parallel.swapping.mindspore.base import State, Swapping

QUALIFIED_NAME = "mindformers.pynative.optimizer.adamw.AdamW"

# The attributes with one entry a parameter. A release that adds one needs it listed here.
_PER_PARAMETER = (
    "_parameters",
    "_is_low_precision_param",
    "fp32_params",
    "exp_avg",
    "exp_avg_sq",
    "optim_filter",
)


class _OptimizerSlice:
    """The optimizer as if it had only some of its parameters, for its own code to run on."""

    def __init__(self, optimizer: Any, span: slice) -> None:
        self._optimizer, self._span = optimizer, span

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._optimizer, name)
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self)
        return value[self._span] if name in _PER_PARAMETER else value


class _SwapFormers(Swapping):
    """Keeps mindformers' `construct`, which is uncompiled, and batches the update that it calls."""

    @staticmethod
    def _find_state(optimizer: Any) -> State:
        version = getattr(sys.modules.get("mindformers"), "__version__", "unknown")
        if not version.startswith("2.0."):
            raise ValueError(f"Swapping supports mindformers 2.0, not {version}. Install 2.0.0.")
        if optimizer.enable_fused_opt:
            raise ValueError(
                "Swapping does not support the fused AdamW. "
                "Build it without enable_fused_opt and use_fused."
            )
        low = optimizer._is_low_precision_param
        return {
            "exp_avg": dict(enumerate(optimizer.exp_avg)),
            "exp_avg_sq": dict(enumerate(optimizer.exp_avg_sq)),
            MASTER: {i: master for i, master in enumerate(optimizer.fp32_params) if low[i]},
        }

    def _step(self, gradients: Sequence[Tensor]) -> tuple[Tensor, ...]:
        return super(Swapping, self).construct(gradients)

    def forward_opt(
        self, gradients: Sequence[Tensor], lr: Any, weight_decay: Any
    ) -> tuple[Tensor, ...]:
        """Run mindformers' update on one batch at a time."""
        forward = super().forward_opt.__func__

        def update(span: slice) -> Sequence[Tensor]:
            rate, decay = (x[span] if isinstance(x, list) else x for x in (lr, weight_decay))
            return forward(_OptimizerSlice(self, span), gradients[span], rate, decay)

        return self._each_batch(update)

    def reload_main_params_from_model(self) -> None:
        """Copy the weights to their masters, one batch at a time."""
        reload = super().reload_main_params_from_model.__func__
        self._each_batch(lambda span: reload(_OptimizerSlice(self, span)) or ())


@functools.cache
def swapping_class(adamw: type) -> type[Swapping]:
    """The swapping subclass of mindformers' class `adamw`."""
    return type("SwapAdamW", (_SwapFormers, adamw), {})
