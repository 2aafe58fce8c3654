"""The norm of the whole, unsharded gradient, from each rank's part of it.

Note [Counting each element once]
Ranks combine their norms over the meshes that cover all others. A gradient cut into S shards is
there R / S times among those R ranks, so its norm is scaled to weigh S / R. Where the copies
differ, as an ignored parameter's may, that is their mean.

The ranks' norms are gathered and combined locally rather than reduced. That is the same bits on
every rank whatever the backend's algorithm, keeps NaN in a maximum, and needs no fp64 reduction.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DeviceMesh
from torch.linalg import vector_norm

from hyper_parallel.comm.direct import gather_small
from hyper_parallel.comm.groups import carrier
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.device.discovery import HOST
from hyper_parallel.device.kernels import foreach_norm
from hyper_parallel.host.norm import host_norm
from hyper_parallel.host.worker import on_host_after
from hyper_parallel.optim.gradients import ByKind, FlatGradients, NoSpec, spec_key
from hyper_parallel.torch_internals.dtensor import local_or_self, spec_of
from hyper_parallel.torch_internals.optim import specs_or


def total_norm(grads: FlatGradients, order: float, pp_mesh: DeviceMesh | None = None) -> Tensor:
    """The norm of all ranks' gradients. Collective over the parameters' meshes and `pp_mesh`.

    For order 0, `grads` must not spare the offloaded ones.
    """
    params, terms = grads.params, grads.terms_of_norm(order)
    # What is exchanged depends on the parameters alone: ranks may differ in their gradients.
    dims, dtype = _exchange(spec_key(params))
    groups = [spec_of(params[index]).mesh.get_group(dim) for index, dim in dims]
    stages = [] if pp_mesh is None else _stage_groups(pp_mesh, groups)
    callers = RankSet([*groups, *stages]).announce("clips gradients")
    devices = [kind.device for kind in grads.runs]
    if not (devices or grads.offloaded):
        devices = [local_or_self(param).device for param in params[:1]]
    device = next((device for device in devices if device != HOST), HOST)
    if not groups and any(kind.dtype in (torch.float64, torch.complex128) for kind in grads.runs):
        dtype = torch.float64
    with callers.explaining_divergence():
        if order == 0:
            total = _count_nonzero(grads, groups, device).to(dtype)
        else:
            ranks, on_worker = math.prod(group.size() for group in groups), bool(grads.offloaded)
            total = _local_norm(terms, order, ranks, device, dtype, on_worker=on_worker)
            total = _combine(total, order, groups)
        total = _combine_stages(total, order or 1, stages)
    if order < 0 and not (grads.local or grads.offloaded):
        total = total.masked_fill(total.isinf(), 0)  # torch's norm of no gradients
    return total


@functools.lru_cache(maxsize=8)
def _exchange(key: tuple[Any, ...]) -> tuple[tuple[tuple[int, int], ...], torch.dtype]:
    """The mesh dimensions to combine over, each as (parameter, dimension), and the dtype."""
    meshes: dict[Any, int] = {}
    dtype = torch.float32
    for index, spec in enumerate(ref() for ref in key):
        if spec is not NoSpec and spec.mesh.get_coordinate() is not None:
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


def _local_norm(
    terms: ByKind,
    order: float,
    ranks: int,
    device: torch.device,
    dtype: torch.dtype,
    on_worker: bool,
) -> Tensor:
    """This rank's part of the norm. See Note [Counting each element once]."""
    parts = []
    for kind, tensors in terms.items():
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


def _count_nonzero(
    grads: FlatGradients, groups: Sequence[dist.ProcessGroup], device: torch.device
) -> Tensor:
    """How many gradients are not all zero, which is torch's norm of order 0: a norm of norms."""
    flags = torch.zeros(len(grads.params) + 1, dtype=torch.float32, device=device)
    specs = specs_or(grads.params, NoSpec)
    present = (index for index, grad in enumerate(grads.of_each) if grad is not None)
    slots, used = {}, 1
    for index, spec in enumerate(specs):
        # Ranks need not hold equally many plain parameters, so those share the first slot.
        slots[index] = 0 if spec is NoSpec else used
        used += spec is not NoSpec
    for index, tensor in zip(present, grads.local, strict=True):
        flags[slots[index]].add_(tensor.ne(0).any().to(device))
    return _combine(flags[:used], math.inf, groups).sum()


def _combine(mine: Tensor, order: float, groups: Sequence[dist.ProcessGroup]) -> Tensor:
    """The norm, element by element, of all ranks' tensors."""
    total = mine
    for group in groups:
        total = total.to(carrier(group, total.device))
        total = vector_norm(gather_small(total, group), order, dim=0)
    return total.to(mine.device)


def _stage_groups(
    pp_mesh: DeviceMesh, others: Sequence[dist.ProcessGroup]
) -> list[dist.ProcessGroup]:
    """The groups that join the pipeline's stages. They must not overlap the `others`."""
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
    """The norm of all pipeline stages' norms.

    Stages may differ in dtype, so each sends two fp32 numbers that add up to its norm.
    """
    total = mine
    for group in groups:
        high = total.float()
        pair = torch.stack([high, (total - high).float().nan_to_num(0)])
        pairs = gather_small(pair.to(carrier(group, mine.device)), group).to(mine.device)
        total = vector_norm(pairs.to(mine.dtype).sum(1), order)
    return total
