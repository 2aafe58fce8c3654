"""Which runs one group of AdamW steps, and the flat state behind them. See Note [Runs].

Note [Same bits as torch]
The CPU's fused kernel rounds its scalar tail differently from its vectorised body. A run goes on
only after a whole number of vectors, so each element takes the path that it takes in its own
tensor, and the result does not depend on how shards happen to lie.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain, repeat
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hyper_parallel.comm.regions import sharded_like
from hyper_parallel.device.discovery import HOST
from hyper_parallel.optim.runs import Layout, Pattern, TensorRun, find_runs, layout_of, views
from hyper_parallel.sharding import derived
from hyper_parallel.torch_internals.dtensor import local_or_self
from hyper_parallel.torch_internals.optim import local_tensors

_VECTOR_BYTES = 64


class Operands(NamedTuple):
    """The parameters that have a gradient, with their local weights, gradients and states."""

    params: list[Tensor]
    weights: list[Tensor]
    grads: list[Tensor]
    states: list[dict[str, Any]]
    keys: Sequence[str]
    """Those of the moments."""

    def state(self, key: str) -> list[Any]:
        """Each parameter's state under `key`, or `None`."""
        return list(map(dict.get, self.states, repeat(key)))

    def moments(self) -> list[list[Tensor]]:
        """For each of `keys`, each parameter's local moment."""
        return [local_tensors(self.state(key)) for key in self.keys]


class KernelCall(NamedTuple):
    """The arguments of one call of the fused kernel: the runs of one device and dtype."""

    direct: bool
    """Whether the kernel can take the tensors as they are."""
    columns: list[list[Tensor]]
    """Weights, gradients, and each moment."""
    counts: list[float]
    """The number of the coming step."""
    runs: list[TensorRun]


class AdamWPlan:
    """Divides one group's parameters into runs, and remembers them from step to step.

    It holds no shard, gradient or moment, so it keeps none alive and never steps a stale one.
    Making one creates missing state. Each `step` becomes a view of one tensor on the host.
    """

    def __init__(self, operands: Operands, flatten: bool) -> None:
        self._gradients = _pattern_of_gradients(operands.grads)
        layouts = [layout_of(operands.weights), self._gradients.layout]
        _arrange_moments(operands, layouts, flatten)
        self._counts = list(map(float, operands.state("step")))
        self._counters = torch.tensor(self._counts, dtype=torch.float32, device=HOST)
        for state, counter in zip(operands.states, self._counters.unbind(), strict=True):
            state["step"] = counter
        moments = operands.moments()
        self._addresses = _addresses(operands, moments)
        layouts += map(layout_of, moments)
        self._runs: dict[tuple[Any, ...], list[TensorRun]] = defaultdict(list)
        for run in find_runs(layouts, self._counts, _VECTOR_BYTES):
            first = run.members[0]
            dtype = layouts[0].dtypes[first]
            direct = not dtype.is_complex and all(
                layout.contiguous[first] and layout.dtypes[first] == dtype for layout in layouts
            )
            self._runs[direct, layouts[0].devices[first], dtype].append(run)

    def calls(self, operands: Operands) -> list[KernelCall] | None:
        """The step's work, or `None` if anything has changed that the plan relies on."""
        moments = operands.moments()
        if (
            not self._gradients.fits(operands.grads)
            or self._addresses != _addresses(operands, moments)
            or self._counts != self._counters.tolist()
        ):
            return None
        try:
            return [
                KernelCall(
                    direct,
                    [views(each, runs) for each in (operands.weights, operands.grads, *moments)],
                    [self._counts[run.members[0]] + 1 for run in runs],
                    runs,
                )
                for (direct, _, _), runs in self._runs.items()
            ]
        except RuntimeError:  # the same addresses, but no longer in one storage
            return None

    def count_step(self) -> None:
        """Add one to each parameter's `step`."""
        self._counts = self._counters.add_(1).tolist()


def _pattern_of_gradients(grads: Sequence[Tensor]) -> Pattern:
    try:
        return Pattern(grads)
    except NotImplementedError as error:  # a sparse tensor has no storage
        raise RuntimeError(
            "AdamW cannot take sparse gradients. Give those parameters to SparseAdam."
        ) from error


def _addresses(operands: Operands, moments: Sequence[Sequence[Tensor]]) -> list[Any] | None:
    """Where the weights and state are, or `None` if state is missing.

    That is cheaper than a layout, for tensors that usually stay put. The gradients vouch for sizes.
    """
    tensors = chain(operands.weights, operands.state("step"), *moments)
    try:
        return [*map(Tensor.data_ptr, tensors), *map(Tensor.is_contiguous, operands.weights)]
    except TypeError:
        return None


def _arrange_moments(operands: Operands, layouts: Sequence[Layout], flatten: bool) -> None:
    """Create the moments that are missing, and lay them side by side where the shards are."""
    params, weights, _, states, keys = operands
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
    runs += [TensorRun((index,), 0) for index, numel in enumerate(layouts[0].numels) if not numel]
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
                states[index][key] = derived(sharded_like(params[index], after), params[index])


def _is_one_run(tensors: Sequence[Any], device: torch.device, dtype: torch.dtype) -> bool:
    """Whether all the tensors exist, on `device` and in `dtype`, side by side in this order."""
    if any(t is None or t.device != device or t.dtype != dtype for t in tensors):
        return False
    if len(tensors) == 1:
        return True
    runs = find_runs([layout_of(tensors)], [None] * len(tensors))
    return runs[0].members == tuple(range(len(tensors)))
