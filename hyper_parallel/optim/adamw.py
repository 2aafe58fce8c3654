"""Our AdamW: torch's arguments and state, over the update in `adamw_step.py`."""

import inspect
from collections.abc import Callable
from typing import Any

import torch

from hyper_parallel.optim.adamw_step import FlatAdamW
from hyper_parallel.optim.mover import mover_of
from hyper_parallel.optim.state import run_closure
from hyper_parallel.torch_internals.optim import without_hooks


def _with_overlap(init: Callable[..., None]) -> inspect.Signature:
    """The signature of `init` plus `overlap`. Trainers read it to learn an optimizer's options."""
    signature = inspect.signature(init)
    extra = inspect.Parameter("overlap", inspect.Parameter.KEYWORD_ONLY, default=False)
    return signature.replace(parameters=[*signature.parameters.values(), extra])


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` that steps adjacent shards as one tensor, with torch's fused kernel.

    It has torch's state-dict layout. With fp32 gradients on 16-bit parameters (`main_grad`), the
    moments and the arithmetic are fp32. Each rank builds its own, after `fully_shard`.

    Args:
        *args: Those of `torch.optim.AdamW`: the parameters or their groups, `lr`, and so on.
        overlap: Under `CPUOffloadPolicy`, `step` returns at once, and the host updates each unit
            beside the next forward. The numbers are the same, and whatever touches a weight,
            gradient or moment waits for its update.
        **kwargs: Likewise. `foreach` and `fused` do not choose the kernel; `capturable` or
            `differentiable` selects torch's own implementation.
    """

    def __init__(self, *args: Any, overlap: bool = False, **kwargs: Any) -> None:
        if not isinstance(overlap, bool):
            raise TypeError(f"overlap must be True or False, not {overlap!r}.")
        super().__init__(*args, **kwargs)
        self._overlap, self._flat = overlap, FlatAdamW(overlap)

    __init__.__signature__ = _with_overlap(torch.optim.AdamW.__init__)  # type: ignore[attr-defined]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_overlap": self._overlap}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Take on `state`, and forget the plans. `load_state_dict` calls this too."""
        super().__setstate__(state)
        self._flat = FlatAdamW(self._overlap)

    def wait(self) -> None:
        """Block until the last step is done, and raise its error if it had one.

        The numbers never need this. Timing a step does. A rank may call it alone.
        """
        self._flat.wait()

    @property
    def supports_main_grad(self) -> bool:
        """Whether `step` takes fp32 gradients on 16-bit parameters."""
        return not self._needs_torch()

    def _needs_torch(self) -> bool:
        """Whether a group asks for what only torch's own implementation does."""
        return any(group["capturable"] or group["differentiable"] for group in self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load state as torch does, but keep the fp32 moments of 16-bit parameters in fp32.

        It does not communicate, so a rank may call it alone.

        Args:
            state_dict: This rank's own, as `state_dict` returned it.
        """
        self.wait()
        with mover_of(self).loading(self):
            super().load_state_dict(state_dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient.

        All ranks must call this: a gradient that tensor parallelism left partial is summed here.

        Args:
            closure: If given, it is called first, with gradients enabled.

        Returns:
            The closure's result, or `None`.
        """
        return self._step(closure, flatten=True)

    def _step(self, closure: Callable[[], Any] | None = None, *, flatten: bool) -> Any:
        """`step` without its hooks. See `FlatAdamW.step` for `flatten`."""
        self.wait()
        if self._needs_torch():
            return without_hooks(torch.optim.AdamW.step)(self, closure)
        loss = run_closure(closure)
        self._flat.step(self, flatten=flatten)
        return loss
