"""AdamW on runs of adjacent shards, with torch's fused kernel."""

import inspect
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor

from hyper_parallel.device.kernels import fused_adamw_
from hyper_parallel.diagnostics import OUTSIDE_UNITS, traced
from hyper_parallel.host.groups import OFFLOADED_GROUPS, OVERLAPPING
from hyper_parallel.host.updates import HostUpdates
from hyper_parallel.optim.adamw_offload import defer_offloaded, guarded_local_gradients
from hyper_parallel.optim.adamw_plan import Launch, Operands, Plan
from hyper_parallel.optim.mover import mover_of
from hyper_parallel.optim.state import StatesOf, local_gradients, state_finder
from hyper_parallel.torch_internals.optim import gradients, local_tensors, without_hooks

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


def _with_overlap(init: Callable[..., None]) -> inspect.Signature:
    """Trainers read the signature to learn which options an optimizer takes."""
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
        self._begin(overlap)

    __init__.__signature__ = _with_overlap(torch.optim.AdamW.__init__)  # type: ignore[attr-defined]

    def _begin(self, overlap: bool) -> None:
        self._plans: dict[int, Plan] = {}
        self._updates: HostUpdates | None = None
        self._overlap = overlap
        if overlap:
            OVERLAPPING.add(self)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_overlap": self._overlap}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Also called by `load_state_dict`."""
        super().__setstate__(state)
        self._begin(self._overlap)

    def wait(self) -> None:
        """Block until the last step is done, and raise its error if it had one.

        The numbers never need this. Timing a step does. A rank may call it alone.
        """
        if self._updates is not None:
            with traced("wait for host step", OUTSIDE_UNITS):
                self._updates.wait()
            self._updates = None

    @property
    def supports_main_grad(self) -> bool:
        """Whether `step` takes fp32 gradients on 16-bit parameters."""
        return not self._needs_torch()

    def _needs_torch(self) -> bool:
        return any(group["capturable"] or group["differentiable"] for group in self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """As torch's, but the fp32 moments of 16-bit parameters stay fp32.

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
        """Without `flatten`, moments stay where they are: swapping has staged them."""
        self.wait()
        if self._needs_torch():
            return without_hooks(torch.optim.AdamW.step)(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # With fused=True, GradScaler leaves skipping and unscaling to us.
        if not getattr(self, "found_inf", None):
            states_of = state_finder(self)
            updates = (
                HostUpdates(self, _MOMENTS, self._overlap) if OFFLOADED_GROUPS and flatten else None
            )
            with torch.no_grad():
                for index, group in enumerate(self.param_groups):
                    self._step_group(index, group, states_of, flatten, updates)
            if updates is not None:
                self._updates = updates
                updates.start()
        return loss

    def _step_group(
        self,
        index: int,
        group: dict[str, Any],
        states_of: StatesOf,
        flatten: bool,
        updates: HostUpdates | None,
    ) -> None:
        grads = gradients(group["params"])
        present = list(map(is_not, grads, repeat(None)))
        params, grads = list(compress(group["params"], present)), list(compress(grads, present))
        if not params:
            return
        operands = Operands(
            params,
            local_tensors(params),
            (local_gradients if updates is None else guarded_local_gradients)(params, grads),
            states_of(params),
            _MOMENTS if group["amsgrad"] else _MOMENTS[:2],
        )
        launches = self._plans[index].launches(operands) if index in self._plans else None
        if launches is None:
            self._plans[index] = Plan(operands, flatten)
            launches = self._plans[index].launches(operands)
        assert launches is not None
        self._plans[index].count_step()
        options = {**group, "grad_scale": getattr(self, "grad_scale", None)}
        for launch in launches:
            if updates is None:
                _launch(options, launch)
            else:
                defer_offloaded(updates, _launch, options, launch, operands)


def _launch(options: dict[str, Any], launch: Launch) -> None:
    if launch.direct:
        _update(options, launch.columns, launch.counts)
    else:
        for count, tensors in zip(launch.counts, zip(*launch.columns, strict=True), strict=True):
            _update_through_copies(options, tensors, count)


def _update_through_copies(
    options: dict[str, Any], tensors: Sequence[Tensor], count: float
) -> None:
    """The kernel needs real tensors that agree in dtype and strides."""
    model = torch.empty_like(tensors[2], device="meta")
    alike = [
        tensor
        if (tensor.dtype, tensor.stride()) == (model.dtype, model.stride())
        else torch.empty_like(model, device=tensor.device).copy_(tensor)
        for tensor in tensors
    ]
    real = [torch.view_as_real(tensor) if model.is_complex() else tensor for tensor in alike]
    _update(options, [[tensor] for tensor in real], [count])
    for position, (tensor, result) in enumerate(zip(tensors, alike, strict=True)):
        if result is not tensor and position != 1:  # the gradient is only read
            tensor.copy_(result)


def _update(
    options: dict[str, Any], columns: Sequence[list[Tensor]], counts: Sequence[float]
) -> None:
    weights, grads, averages, squares, *maxima = columns
    device = weights[0].device
    steps = {n: torch.full((), n, dtype=torch.float32, device=device) for n in set(counts)}
    fused_adamw_(
        weights,
        grads,
        averages,
        squares,
        maxima[0] if maxima else [],
        [steps[count] for count in counts],
        lr=options["lr"],
        beta1=float(options["betas"][0]),
        beta2=float(options["betas"][1]),
        weight_decay=options["weight_decay"],
        eps=options["eps"],
        amsgrad=options["amsgrad"],
        maximize=options["maximize"],
        grad_scale=options["grad_scale"],
    )
