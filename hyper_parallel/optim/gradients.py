"""This rank's gradients as a few long tensors, to measure and to scale. See Note [Runs]."""

import contextlib
import functools
import weakref
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.device.discovery import HOST
from hyper_parallel.host.groups import (
    OFFLOADED_GROUPS,
    OVERLAPPING,
    OffloadedGroup,
    gradients_are_private,
    groups_by_param_id,
)
from hyper_parallel.host.guards import guard_of, release
from hyper_parallel.host.scaling import Scaling
from hyper_parallel.optim.runs import Pattern, TensorRun, find_runs, views
from hyper_parallel.torch_internals.dtensor import is_partial, once_reduced, sharded_dim, spec_of
from hyper_parallel.torch_internals.optim import foreach_mul_, gradients, local_tensors, specs_or
from hyper_parallel.torch_internals.tensors import bump_versions


class NoSpec:
    """Stands for the spec of a tensor that is no DTensor."""


class GradientKind(NamedTuple):
    """What gradients must have in common to be measured and scaled together."""

    device: torch.device
    dtype: torch.dtype
    shards: int
    """How many pieces each is cut into."""


ByKind = dict[GradientKind, list[Tensor]]


class FlatGradients:
    """The gradients of some parameters, for one call of clipping.

    Making it is collective if a gradient is a partial sum. With `spares_offloaded`, offloaded
    gradients are left out of the runs, so that the host's worker can deal with them.
    """

    def __init__(self, params: Sequence[Tensor], spares_offloaded: bool) -> None:
        self.params = params
        self.of_each = gradients(params)
        """Each parameter's gradient, or `None`."""
        grads = self._present = [grad for grad in self.of_each if grad is not None]
        self.offloaded: dict[OffloadedGroup, list[DTensor]] = {}
        if OFFLOADED_GROUPS and spares_offloaded:
            grads, self.offloaded = _set_offloaded_apart(params, self.of_each)
        self._private = [g for g, each in self.offloaded.items() if gradients_are_private(g, each)]
        plan = _plan_for(spec_key(grads))
        self.local = local_tensors(grads)
        """The local part of each gradient that is not set apart, summed if it was partial."""
        self.runs = self._summed_runs = plan.scaled.flatten(self.local)
        if plan.partial:
            for index in plan.partial:
                self.local[index] = _summed(grads[index])
            self._summed_runs = plan.measured.flatten(self.local)

    def terms_of_norm(self, order: float) -> ByKind:
        """Tensors that together have the norm of this rank's gradients.

        An offloaded gradient's norm stands in for it, where known. See Note [Guarded tensors].
        """
        if not self.offloaded:
            return self._summed_runs
        terms = defaultdict(list, {kind: list(runs) for kind, runs in self._summed_runs.items()})
        grads = [grad for each in self.offloaded.values() for grad in each]
        norms = defaultdict(list)
        for grad, shards in zip(grads, _plan_for(spec_key(grads)).shards, strict=True):
            known = guard_of(grad) if order == 2 else None
            if known is not None and (norm := known.norm) is not None:
                norms[GradientKind(norm.device, norm.dtype, shards)].append(norm)
            elif (local := release(grad)).numel():
                terms[GradientKind(local.device, local.dtype, shards)].append(local)
        for kind, each in norms.items():
            terms[kind].append(torch.stack(each))
        for group in self.offloaded if order == 2 else ():
            group.expect_clipping()
        return terms

    def scale_(self, factor: Tensor) -> None:
        """Multiply all the gradients by `factor`.

        Beside an overlapping optimizer, offloaded ones that the user cannot reach are scaled
        later, by their update.
        """
        bump_versions(self._present)
        for kind, tensors in self.runs.items():
            here = factor.to(kind.device)
            if kind.device != HOST or here.item() != 1:  # on the host, looking is free
                foreach_mul_(tensors, here)
        if self.offloaded and (factor := factor.to(HOST)).item() != 1:
            for group, grads in self.offloaded.items():
                Scaling(grads, factor)
                for grad in () if OVERLAPPING and group in self._private else grads:
                    release(grad)


class _Flattener:
    """Joins gradients into runs, and remembers how for the next step. See Note [Runs]."""

    def __init__(self, shards: Sequence[int]) -> None:
        """`shards` is the number of pieces that each gradient is cut into."""
        self._shards = shards
        self._last: tuple[Pattern, dict[GradientKind, list[TensorRun]]] | None = None

    def flatten(self, local: Sequence[Tensor]) -> ByKind:
        """The gradients as one tensor for each run."""
        if (last := self._last) is not None and last[0].fits(local):
            with contextlib.suppress(RuntimeError):  # side by side, but no longer in one storage
                return {kind: views(local, runs) for kind, runs in last[1].items()}
        pattern, kinds = Pattern(local), defaultdict(list)
        layout, shards = pattern.layout, self._shards
        for run in find_runs([layout], shards):
            first = run.members[0]
            kinds[GradientKind(layout.devices[first], layout.dtypes[first], shards[first])].append(
                run
            )
        self._last = pattern, kinds
        return {kind: views(local, runs) for kind, runs in kinds.items()}


class _ClippingPlan(NamedTuple):
    """What follows from the gradients' specs alone, and so lasts from step to step."""

    scaled: _Flattener
    measured: _Flattener
    partial: list[int]
    """The gradients that are partial sums."""
    shards: list[int]


def spec_key(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """A cache key for the tensors' specs: weak references, which keep no process group alive."""
    return tuple(map(weakref.ref, specs_or(tensors, NoSpec)))


@functools.lru_cache(maxsize=8)
def _plan_for(key: tuple[Any, ...]) -> _ClippingPlan:
    shards, partial = [1] * len(key), []
    for index, spec in enumerate(ref() for ref in key):
        if spec is not NoSpec:
            for size, placement in zip(spec.mesh.shape, spec.placements, strict=True):
                shards[index] *= 1 if sharded_dim(placement) is None else size
            if is_partial(spec):
                partial.append(index)
    return _ClippingPlan(_Flattener(shards), _Flattener(shards), partial, shards)


def _set_offloaded_apart(
    params: Sequence[Tensor], grads: Sequence[Any]
) -> tuple[list[Tensor], dict[OffloadedGroup, list[DTensor]]]:
    """The gradients that are not offloaded, and by their group those that are."""
    groups, others, offloaded = groups_by_param_id(), [], defaultdict(list)
    for param, grad in zip(params, grads, strict=True):
        group = groups.get(id(param))
        if group and isinstance(grad, DTensor) and grad.placements == spec_of(param).placements:
            offloaded[group].append(grad)
        elif grad is not None:
            others.append(grad)
    return others, offloaded


def _summed(grad: Any) -> Tensor:
    """The local part of a partial gradient's sum, which takes a collective of its own."""
    return grad.redistribute(placements=once_reduced(grad)).to_local().clone()
