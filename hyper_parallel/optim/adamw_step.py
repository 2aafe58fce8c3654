"""AdamW's update on runs of adjacent shards, with torch's fused kernel. See Note [Runs]."""

from collections.abc import Sequence
from itertools import compress, repeat
from operator import is_not
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from hyper_parallel.device.kernels import fused_adamw_
from hyper_parallel.diagnostics import OUTSIDE_UNITS, traced
from hyper_parallel.host.groups import OFFLOADED_GROUPS, OVERLAPPING
from hyper_parallel.host.updates import HostUpdates
from hyper_parallel.optim.adamw_offload import defer_offloaded, guarded_local_gradients
from hyper_parallel.optim.adamw_plan import AdamWPlan, KernelCall, Operands
from hyper_parallel.optim.state import StatesOf, local_gradients, state_finder
from hyper_parallel.torch_internals.optim import gradients, local_tensors
from hyper_parallel.torch_internals.tensors import bump_versions

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class FlatAdamW:
    """Steps an optimizer that has the groups and state of `torch.optim.AdamW`.

    It keeps what one step leaves for the next: each group's plan, and the updates that the host
    may still be doing, if `overlap` allows that. It does not hold the optimizer.
    """

    def __init__(self, overlap: bool) -> None:
        self._overlap = overlap
        self._plans: dict[int, AdamWPlan] = {}
        self._updates: HostUpdates | None = None
        if overlap:
            OVERLAPPING.add(self)

    def wait(self) -> None:
        """Block until the last step is done, and raise its error if it had one."""
        if self._updates is not None:
            with traced("wait for host step", OUTSIDE_UNITS):
                self._updates.wait()
            self._updates = None

    def step(self, optimizer: Optimizer, *, flatten: bool = True) -> None:
        """Update the parameters that have a gradient. Call `wait` first.

        Without `flatten`, the moments stay where they are, as those that swapping has staged must.
        """
        if getattr(optimizer, "found_inf", None):  # with fused=True, GradScaler leaves it to us
            return
        states_of, updates = state_finder(optimizer), None
        if OFFLOADED_GROUPS and flatten:
            updates = HostUpdates(optimizer, _MOMENTS, self._overlap)
        with torch.no_grad():
            for index, group in enumerate(optimizer.param_groups):
                options = {**group, "grad_scale": getattr(optimizer, "grad_scale", None)}
                self._step_group(index, options, states_of, flatten, updates)
        if updates is not None:
            self._updates = updates
            updates.start()

    def _step_group(
        self,
        index: int,
        group: dict[str, Any],
        states_of: StatesOf,
        flatten: bool,
        updates: HostUpdates | None,
    ) -> None:
        """Step one group by its plan, which is made anew if it no longer fits."""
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
        calls = self._plans[index].calls(operands) if index in self._plans else None
        if calls is None:
            self._plans[index] = AdamWPlan(operands, flatten)
            calls = self._plans[index].calls(operands)
        assert calls is not None
        self._plans[index].count_step()
        for changed in params, *map(operands.state, operands.keys):
            bump_versions(changed)
        for call in calls:
            if updates is None:
                _launch(group, call)
            else:
                defer_offloaded(updates, _launch, group, call, operands)


def _launch(options: dict[str, Any], call: KernelCall) -> None:
    """Update the tensors of one kernel call, with a group's `options`."""
    if call.direct:
        _update(options, call.columns, call.counts)
    else:
        for count, tensors in zip(call.counts, zip(*call.columns, strict=True), strict=True):
            _update_through_copies(options, tensors, count)


def _update_through_copies(
    options: dict[str, Any], tensors: Sequence[Tensor], count: float
) -> None:
    """Update one run by way of copies: the kernel needs real tensors of one dtype and stride."""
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
    """Call the fused kernel on columns of weights, gradients and moments."""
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
