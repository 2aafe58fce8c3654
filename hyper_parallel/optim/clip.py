"""Gradient clipping by the norm of the whole, unsharded gradient.

Note [Counting each element once]
Ranks combine their norms over the meshes that cover all others. A gradient cut into S shards is
there R / S times among those R ranks, so its norm is scaled to weigh S / R. Where the copies
differ, as an ignored parameter's may, that is their mean.

The ranks' norms are gathered and combined locally rather than reduced. That is the same bits on
every rank whatever the backend's algorithm, keeps NaN in a maximum, and needs no fp64 reduction.
"""

import contextlib
import functools
import math
import warnings
import weakref
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from types import GeneratorType
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Replicate
from torch.linalg import vector_norm

from hyper_parallel.comm.direct import gather_small
from hyper_parallel.comm.groups import carrier
from hyper_parallel.comm.order import announce_call
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.kernels import foreach_norm
from hyper_parallel.diagnostics import OUTSIDE_UNITS, traced
from hyper_parallel.host.groups import (
    OFFLOADED_GROUPS,
    OVERLAPPING,
    OffloadedGroup,
    gradients_are_private,
    groups_by_param_id,
)
from hyper_parallel.host.guards import guard_of, release
from hyper_parallel.host.norm import host_norm
from hyper_parallel.host.scaling import Scaling
from hyper_parallel.host.worker import on_host_after
from hyper_parallel.optim.runs import Pattern, Run, find_runs, views
from hyper_parallel.torch_internals.dtensor import local_or_self, sharded_dim, spec_of
from hyper_parallel.torch_internals.optim import foreach_mul_, gradients, local_tensors, specs_or


class _Plain:
    """Stands for the spec of a tensor that is no DTensor."""


class _Kind(NamedTuple):
    device: torch.device
    dtype: torch.dtype
    shards: int


class _Flattener:
    """Joins gradients into runs, and remembers how for the next step. See Note [Runs]."""

    def __init__(self, shards: Sequence[int]) -> None:
        """`shards` is the number of pieces that each gradient is cut into."""
        self._shards = shards
        self._last: tuple[Pattern, dict[_Kind, list[Run]]] | None = None

    def flatten(self, local: Sequence[Tensor]) -> dict[_Kind, list[Tensor]]:
        if (last := self._last) is not None and last[0].fits(local):
            with contextlib.suppress(RuntimeError):  # side by side, but no longer in one storage
                return {kind: views(local, runs) for kind, runs in last[1].items()}
        pattern, kinds = Pattern(local), defaultdict(list)
        layout, shards = pattern.layout, self._shards
        for run in find_runs([layout], shards):
            first = run.members[0]
            kinds[_Kind(layout.devices[first], layout.dtypes[first], shards[first])].append(run)
        self._last = pattern, kinds
        return {kind: views(local, runs) for kind, runs in kinds.items()}


class _Plan(NamedTuple):
    scaled: _Flattener
    measured: _Flattener
    partial: list[int]
    """The gradients that are partial sums."""
    shards: list[int]


@torch.no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
    pp_mesh: DeviceMesh | None = None,
) -> Tensor:
    """Scale the gradients in place so that their total norm is at most `max_norm`.

    All ranks of the parameters' meshes must call this.

    Args:
        parameters: A tensor or several, sharded or not.
        max_norm: The most that the norm of all the unsharded gradients together may be.
        norm_type: The order of the norm, which may be `inf`.
        error_if_nonfinite: Whether to raise if the norm is NaN or infinite.
        foreach: Has no effect. It is here because torch's function has it.
        pp_mesh: The mesh of the pipeline's stages, for the norm of the whole model. Each rank
            gives the parameters of its own stages, and all ranks of this mesh must call too.

    Returns:
        The norm before clipping: a plain tensor, equal on all ranks, in fp32 or wider. It is on the
        host if all the gradients are.
    """
    params = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if pp_mesh is not None and not isinstance(pp_mesh, DeviceMesh):
        raise TypeError(f"pp_mesh must be a DeviceMesh, such as mesh['pp'], not {pp_mesh!r}.")
    if not params and pp_mesh is None:
        if isinstance(parameters, GeneratorType):
            warnings.warn("`parameters` is an empty generator: nothing is clipped.", stacklevel=3)
        return torch.tensor(0.0, device=HOST)
    with traced("clip", OUTSIDE_UNITS):
        return _clip(params, float(max_norm), float(norm_type), error_if_nonfinite, pp_mesh)


def _clip(
    params: Sequence[Tensor],
    max_norm: float,
    order: float,
    error_if_nonfinite: bool,
    pp_mesh: DeviceMesh | None,
) -> Tensor:
    maybe_grads = gradients(params)
    grads = [grad for grad in maybe_grads if grad is not None]
    offloaded: dict[OffloadedGroup, list[DTensor]] = {}
    if OFFLOADED_GROUPS and order != 0:
        grads, offloaded = _set_offloaded_apart(params, maybe_grads)
    private = [owner for owner, each in offloaded.items() if gradients_are_private(owner, each)]
    plan = _plan_for(_spec_key(grads))
    local = local_tensors(grads)
    flat = measured = plan.scaled.flatten(local)
    if plan.partial:
        for index in plan.partial:
            local[index] = _summed(grads[index])
        measured = plan.measured.flatten(local)
    if offloaded:
        measured = _with_offloaded(measured, offloaded, order)

    # What is exchanged depends on the parameters alone: ranks may differ in their gradients.
    dims, dtype = _exchange(_spec_key(params))
    groups = [spec_of(params[index]).mesh.get_group(dim) for index, dim in dims]
    stages = [] if pp_mesh is None else _stage_groups(pp_mesh, groups)
    announce_call("clips gradients", [*groups, *stages])
    devices = [kind.device for kind in flat]
    if not (devices or offloaded):
        devices = [local_or_self(param).device for param in params[:1]]
    device = next((device for device in devices if device != HOST), HOST)
    if not groups and any(kind.dtype in (torch.float64, torch.complex128) for kind in flat):
        dtype = torch.float64
    if order == 0:
        total = _count_nonzero_gradients(params, maybe_grads, local, groups, device).to(dtype)
    else:
        ranks = math.prod(group.size() for group in groups)
        total = _local_norm(measured, order, ranks, device, dtype, on_worker=bool(offloaded))
        total = _combine(total, order, groups)
    total = _combine_stages(total, order or 1, stages)
    if order < 0 and not (grads or offloaded):
        total = total.masked_fill(total.isinf(), 0)  # torch's norm of no gradients

    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(
            f"The gradients' total norm of order {order} is non-finite ({total.item()}), so they "
            "were not clipped. Pass error_if_nonfinite=False to scale them by it anyway."
        )
    factor = (max_norm / (total + 1e-6)).clamp_(max=1.0)
    for kind, tensors in flat.items():
        here = factor.to(kind.device)
        if kind.device != HOST or here.item() != 1:  # on the host, looking is free
            foreach_mul_(tensors, here)
    if offloaded and (factor := factor.to(HOST)).item() != 1:
        _scale_offloaded(offloaded, factor, private if OVERLAPPING else ())
    return total


def _set_offloaded_apart(
    params: Sequence[Tensor], grads: Sequence[Any]
) -> tuple[list[Tensor], dict[OffloadedGroup, list[DTensor]]]:
    owners, others, offloaded = groups_by_param_id(), [], defaultdict(list)
    for param, grad in zip(params, grads, strict=True):
        owner = owners.get(id(param))
        if owner and isinstance(grad, DTensor) and grad.placements == spec_of(param).placements:
            offloaded[owner].append(grad)
        elif grad is not None:
            others.append(grad)
    return others, offloaded


def _with_offloaded(
    measured: dict[_Kind, list[Tensor]],
    offloaded: dict[OffloadedGroup, list[DTensor]],
    order: float,
) -> dict[_Kind, list[Tensor]]:
    """A gradient's norm stands in for it, where that is known. See Note [Guarded tensors]."""
    together = defaultdict(list, {kind: list(tensors) for kind, tensors in measured.items()})
    grads = [grad for each in offloaded.values() for grad in each]
    norms = defaultdict(list)
    for grad, shards in zip(grads, _plan_for(_spec_key(grads)).shards, strict=True):
        known = guard_of(grad) if order == 2 else None
        if known is not None and (norm := known.norm) is not None:
            norms[_Kind(norm.device, norm.dtype, shards)].append(norm)
        elif (local := release(grad)).numel():
            together[_Kind(local.device, local.dtype, shards)].append(local)
    for kind, each in norms.items():
        together[kind].append(torch.stack(each))
    for owner in offloaded if order == 2 else ():
        owner.expect_clipping()
    return together


def _scale_offloaded(
    offloaded: dict[OffloadedGroup, list[DTensor]],
    factor: Tensor,
    deferred: Collection[OffloadedGroup],
) -> None:
    """What is `deferred` is scaled beside the next forward, by its update."""
    for owner, grads in offloaded.items():
        Scaling(grads, factor)
        for grad in () if owner in deferred else grads:
            release(grad)


def _stage_groups(
    pp_mesh: DeviceMesh, others: Sequence[dist.ProcessGroup]
) -> list[dist.ProcessGroup]:
    groups = [group for group in pp_mesh.get_all_groups() if group.size() > 1]
    peers = {rank for group in groups for rank in dist.get_process_group_ranks(group)}
    for other in others:
        if len(peers.intersection(dist.get_process_group_ranks(other))) > 1:
            raise ValueError(
                "pp_mesh shares a dimension with the parameters' mesh, so their gradients would "
                "count twice. Pass the pipeline's dimension alone, such as mesh['pp']."
            )
    return groups


def _combine_stages(mine: Tensor, order: float, groups: Sequence[dist.ProcessGroup]) -> Tensor:
    """Stages may differ in dtype, so each sends two fp32 numbers that add up to its norm."""
    total = mine
    for group in groups:
        high = total.float()
        pair = torch.stack([high, (total - high).float().nan_to_num(0)])
        pairs = gather_small(pair.to(carrier(group, mine.device)), group).to(mine.device)
        total = vector_norm(pairs.to(mine.dtype).sum(1), order)
    return total


def _spec_key(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    """Weak references hash fast, and a cache of them keeps no process group alive."""
    return tuple(map(weakref.ref, specs_or(tensors, _Plain)))


@functools.lru_cache(maxsize=8)
def _plan_for(key: tuple[Any, ...]) -> _Plan:
    shards, partial = [1] * len(key), []
    for index, spec in enumerate(ref() for ref in key):
        if spec is not _Plain:
            for size, placement in zip(spec.mesh.shape, spec.placements, strict=True):
                shards[index] *= 1 if sharded_dim(placement) is None else size
            if any(placement.is_partial() for placement in spec.placements):
                partial.append(index)
    return _Plan(_Flattener(shards), _Flattener(shards), partial, shards)


@functools.lru_cache(maxsize=8)
def _exchange(key: tuple[Any, ...]) -> tuple[tuple[tuple[int, int], ...], torch.dtype]:
    """The mesh dimensions to combine over, each as (parameter, dimension), and the dtype."""
    meshes: dict[Any, int] = {}
    dtype = torch.float32
    for index, spec in enumerate(ref() for ref in key):
        if spec is not _Plain and spec.mesh.get_coordinate() is not None:
            meshes.setdefault(spec.mesh, index)
            if spec.tensor_meta.dtype in (torch.float64, torch.complex128):
                dtype = torch.float64
    covered: list[set[int]] = []
    dims: dict[frozenset[int], tuple[int, int]] = {}
    for mesh in sorted(meshes, key=lambda mesh: (-mesh.size(), mesh.ndim)):
        lines = [frozenset(dist.get_process_group_ranks(group)) for group in mesh.get_all_groups()]
        ranks = set(mesh.mesh.flatten().tolist())
        if not any(ranks <= others for others in covered):
            covered.append(ranks)
            for dim, line in enumerate(lines):
                if len(line) > 1:
                    dims.setdefault(line, (meshes[mesh], dim))
    return tuple(dims.values()), dtype


def _summed(grad: Any) -> Tensor:
    """A partial gradient has no norm until it is summed, which takes a collective of its own."""
    placements = [Replicate() if each.is_partial() else each for each in grad.placements]
    return grad.redistribute(placements=placements).to_local().clone()


def _local_norm(
    flat: dict[_Kind, list[Tensor]],
    order: float,
    ranks: int,
    device: torch.device,
    dtype: torch.dtype,
    on_worker: bool,
) -> Tensor:
    """This rank's part of the norm. See Note [Counting each element once]."""
    parts = []
    for kind, tensors in flat.items():
        wide = torch.promote_types(kind.dtype, torch.float32)
        if kind.device == HOST:
            measure = functools.partial(host_norm, tensors, order, wide)
            norm = on_host_after(HOST, None, measure).result() if on_worker else measure()
        else:
            norm = vector_norm(torch.stack(foreach_norm(tensors, order, dtype=wide)), order)
        if kind.shards != ranks:
            norm = norm * (kind.shards / ranks) ** (1 / order)
        parts.append(norm.to(dtype).to(device))
    if not parts:
        return torch.full((), 0 if order > 0 else math.inf, dtype=dtype, device=device)
    return parts[0] if len(parts) == 1 else vector_norm(torch.stack(parts), order)


def _count_nonzero_gradients(
    params: Sequence[Tensor],
    maybe_grads: Sequence[Tensor | None],
    local: Sequence[Tensor],
    groups: Sequence[dist.ProcessGroup],
    device: torch.device,
) -> Tensor:
    """torch's norm of order 0 is a norm of norms, so it counts tensors and not elements."""
    flags = torch.zeros(len(params) + 1, dtype=torch.float32, device=device)
    specs = specs_or(params, _Plain)
    present = (index for index, grad in enumerate(maybe_grads) if grad is not None)
    slots, used = {}, 1
    for index, spec in enumerate(specs):
        # Ranks need not hold equally many plain parameters, so those share the first slot.
        slots[index] = 0 if spec is _Plain else used
        used += spec is not _Plain
    for index, tensor in zip(present, local, strict=True):
        flags[slots[index]].add_(tensor.ne(0).any().to(device))
    return _combine(flags[:used], math.inf, groups).sum()


def _combine(mine: Tensor, order: float, groups: Sequence[dist.ProcessGroup]) -> Tensor:
    """The norm, element by element, of all ranks' tensors."""
    total = mine
    for group in groups:
        total = total.to(carrier(group, total.device))
        total = vector_norm(gather_small(total, group), order, dim=0)
    return total.to(mine.device)
