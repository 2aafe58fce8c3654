"""AdamW on runs of adjacent shards. See Note [Runs].

Note [Same bits as torch]
The CPU's fused kernel rounds its scalar tail differently from its vectorised body. A run goes on
only after a whole number of vectors, so each element takes the path that it takes in its own
tensor, and the result does not depend on how shards happen to lie.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, compress, repeat
from operator import attrgetter, is_not
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim.runs import Layout, Run, find_runs, layout_of, views
from hyper_parallel.optim.state import (
    loaded_dtype,
    local_gradients,
    moved,
    placing_state,
    sharded_like,
)
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import fused_adamw_, local_tensors, without_hooks

_VECTOR_BYTES = 64
_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class _Launch(NamedTuple):
    """What the runs of one kernel call have in common."""

    device: torch.device
    dtype: torch.dtype
    direct: bool
    """Whether the kernel can take the tensors as they are."""


@dataclass
class _Plan:
    """One group's runs. It holds no shard, gradient or moment, so it keeps none alive."""

    layouts: tuple[Layout, Layout]
    addresses: list[Any]
    launches: dict[_Launch, list[Run]]
    counters: Tensor
    """The `step` of each parameter is a view of this, on the host."""
    counts: list[float]


class AdamW(torch.optim.AdamW):
    """`torch.optim.AdamW` that steps adjacent shards as one tensor, with torch's fused kernel.

    It takes torch's arguments and has its state-dict layout. `foreach` and `fused` do not choose
    the kernel; `capturable` or `differentiable` selects torch's own implementation. With fp32
    gradients on 16-bit parameters (`main_grad`), the moments and the arithmetic are fp32.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._plans: dict[int, _Plan] = {}

    __init__.__wrapped__ = torch.optim.AdamW.__init__  # type: ignore[attr-defined]  # its signature

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._plans = {}

    @property
    def supports_main_grad(self) -> bool:
        return not self._needs_torch()

    def _needs_torch(self) -> bool:
        return any(group["capturable"] or group["differentiable"] for group in self.param_groups)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        def place(param: Tensor, key: str, value: Tensor) -> Tensor:
            return moved(value, local_or_self(param).device, loaded_dtype(self, param, value))

        with placing_state(self, place):
            super().load_state_dict(state_dict)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient, and return the closure's result."""
        return self._step(closure, flatten=True)

    def _step(self, closure: Callable[[], Any] | None = None, *, flatten: bool) -> Any:
        """Without `flatten`, moments stay where they are: swapping has staged them."""
        if self._needs_torch():
            return without_hooks(torch.optim.AdamW.step)(self, closure)
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        # With fused=True, GradScaler leaves skipping and unscaling to us.
        if not getattr(self, "found_inf", None):
            with torch.no_grad():
                for index, group in enumerate(self.param_groups):
                    self._step_group(index, group, flatten)
        return loss

    def _step_group(self, index: int, group: dict[str, Any], flatten: bool) -> None:
        grads = list(map(attrgetter("grad"), group["params"]))
        present = list(map(is_not, grads, repeat(None)))
        params = list(compress(group["params"], present))
        if not params:
            return
        weights = local_tensors(params)
        grads = local_gradients(params, list(compress(grads, present)))
        try:
            layouts = layout_of(weights), layout_of(grads)
        except NotImplementedError as error:  # a sparse tensor has no storage
            raise RuntimeError(
                "AdamW cannot take sparse gradients. Give those parameters to SparseAdam."
            ) from error
        keys = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
        states = list(map(self.state.__getitem__, params))

        plan, (moments, addresses) = self._plans.get(index), _read(states, keys)
        if (
            plan is None
            or (plan.layouts, plan.addresses) != (layouts, addresses)
            or plan.counts != plan.counters.tolist()
        ):
            del moments  # so that the old storage goes as the new comes
            _arrange_moments(params, weights, layouts, states, keys, flatten)
            plan = self._plans[index] = _make_plan(layouts, states, keys)
            moments, _ = _read(states, keys)

        plan.counts = plan.counters.add_(1).tolist()
        for launch, runs in plan.launches.items():
            counts = [plan.counts[run.members[0]] for run in runs]
            columns = [views(tensors, runs) for tensors in (weights, grads, *moments)]
            if launch.direct:
                self._update(group, columns, counts)
            else:
                for count, tensors in zip(counts, zip(*columns, strict=True), strict=True):
                    self._update_through_copies(group, tensors, count)

    def _update_through_copies(
        self, group: dict[str, Any], tensors: Sequence[Tensor], count: float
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
        self._update(group, [[tensor] for tensor in real], [count])
        for position, (tensor, result) in enumerate(zip(tensors, alike, strict=True)):
            if result is not tensor and position != 1:  # the gradient is only read
                tensor.copy_(result)

    def _update(
        self, group: dict[str, Any], columns: Sequence[list[Tensor]], counts: Sequence[float]
    ) -> None:
        weights, grads, averages, squares, *maxima = columns
        device, lr, scale = weights[0].device, group["lr"], getattr(self, "grad_scale", None)
        if not isinstance(lr, Tensor) or lr.device != device or device == HOST:
            lr = float(lr)
        steps = {n: torch.full((), n, dtype=torch.float32, device=device) for n in set(counts)}
        fused_adamw_(
            weights,
            grads,
            averages,
            squares,
            maxima[0] if maxima else [],
            [steps[count] for count in counts],
            lr=lr,
            beta1=float(group["betas"][0]),
            beta2=float(group["betas"][1]),
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            amsgrad=group["amsgrad"],
            maximize=group["maximize"],
            grad_scale=None if scale is None else scale.to(device),
        )


def _read(states: Sequence[dict[str, Any]], keys: Sequence[str]) -> tuple[list[Any], list[Any]]:
    """The local moments by key, and where they and the counters are. Nothing if any is missing."""
    columns = [local_tensors(list(map(dict.get, states, repeat(key)))) for key in keys]
    counters = map(dict.get, states, repeat("step"))
    try:
        return columns, [
            list(map(Tensor.data_ptr, chain(counters, *columns))),  # type: ignore[arg-type]
            list(map(Tensor.storage_offset, chain(*columns))),
        ]
    except TypeError:
        return [], []


def _arrange_moments(
    params: Sequence[Tensor],
    weights: Sequence[Tensor],
    layouts: tuple[Layout, Layout],
    states: Sequence[dict[str, Any]],
    keys: Sequence[str],
    flatten: bool,
) -> None:
    """Create the moments that are missing, and lay them side by side where the shards are."""
    dtypes = list(map(torch.promote_types, layouts[0].dtypes, layouts[1].dtypes))
    for param, weight, state in zip(params, weights, states, strict=True):
        for key in keys:
            if key in state and local_or_self(state[key]).shape != weight.shape:
                raise ValueError(
                    f"The {key} of a parameter of shape {tuple(param.shape)} has local shape "
                    f"{tuple(local_or_self(state[key]).shape)}, but the shard has "
                    f"{tuple(weight.shape)}. Load state that was saved unsharded or on another "
                    "mesh with load_consolidated_optimizer_state or load_checkpoint."
                )
    labels = dtypes if flatten else range(len(params))
    runs = find_runs(layouts[:1], labels, _VECTOR_BYTES)
    runs += [Run((index,), 0) for index, numel in enumerate(layouts[0].numels) if not numel]
    for state in states:
        state.setdefault("step", 0)
    for members, numel in runs:
        first, dtype = weights[members[0]], dtypes[members[0]]
        for key in keys:
            old = local_tensors([states[index].get(key) for index in members])
            if _is_one_run(old, first.device, dtype):
                continue
            if len(members) == 1:
                new = [torch.zeros_like(first, dtype=dtype)]
            else:
                sizes = [weights[index].numel() for index in members]
                parts = first.new_zeros(numel, dtype=dtype).split(sizes)
                new = [part.view_as(weights[i]) for i, part in zip(members, parts, strict=True)]
            for index, before, after in zip(members, old, new, strict=True):
                if before is not None:
                    after.copy_(before)
                states[index][key] = sharded_like(params[index], after)


def _is_one_run(tensors: Sequence[Any], device: torch.device, dtype: torch.dtype) -> bool:
    if any(t is None or t.device != device or t.dtype != dtype for t in tensors):
        return False
    if len(tensors) == 1:
        return True
    runs = find_runs([layout_of(tensors)], [None] * len(tensors))
    return runs[0].members == tuple(range(len(tensors)))


def _make_plan(
    layouts: tuple[Layout, Layout], states: Sequence[dict[str, Any]], keys: Sequence[str]
) -> _Plan:
    counts = [float(state["step"]) for state in states]
    counters = torch.tensor(counts, dtype=torch.float32, device=HOST)
    for state, counter in zip(states, counters.unbind(), strict=True):
        state["step"] = counter
    moments, addresses = _read(states, keys)
    every = [*layouts, *map(layout_of, moments)]
    launches = defaultdict(list)
    for run in find_runs(every, counts, _VECTOR_BYTES):
        first = run.members[0]
        dtype = layouts[0].dtypes[first]
        direct = not dtype.is_complex and all(
            layout.contiguous[first] and layout.dtypes[first] == dtype for layout in every
        )
        launches[_Launch(layouts[0].devices[first], dtype, direct)].append(run)
    return _Plan(layouts, addresses, launches, counters, counts)
