"""Puts sharded tensors together, on one rank or on all."""

import itertools
import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel.comm import regions
from hyper_parallel.comm.ranks import RankSet
from hyper_parallel.comm.regions import Region, region_at, region_of
from hyper_parallel.comm.whole import mover
from hyper_parallel.comm.whole.mover import ROW_ALIGNMENT, Mover, placeholder
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.dtensor import local_or_self

Key = TypeVar("Key", bound=Hashable)


class Assembly(NamedTuple):
    """A tensor to put together."""

    shard: Tensor
    placements: Sequence[Placement]
    """One for each group of its ranks."""
    whole: Tensor
    """Where the result goes, in its dtype. On the meta device if this rank does not want it."""


@torch.no_grad()
def gather(
    tensors: Mapping[Key, Tensor], recipient: int | None, rank_set: RankSet, to_host: bool = True
) -> dict[Key, Tensor] | None:
    """Whole copies of `tensors` on the global rank `recipient` (None: on all), and None elsewhere.

    All of `rank_set` call this with the same DTensors in the same order. Each result owns storage
    of its exact size, on the host or, without `to_host`, where its shard is. Of a plain tensor the
    recipient gets a copy of its own. Errors name a tensor by its key.
    """
    receives = recipient in (None, rank_set.rank)
    sharded = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, DTensor)}
    facts = [f"{key} ({tuple(t.shape)}, {t.dtype})" for key, t in sharded.items()]
    rank_set.check_same([f"recipient {recipient}", *facts], hint="All must make the same call.")
    wholes: dict[Key, Tensor] = {}
    by_mesh: dict[DeviceMesh, list[Assembly]] = defaultdict(list)
    with rank_set.raising_together():
        for key, tensor in tensors.items():
            regions.check_layout(str(key), tensor)
            local = local_or_self(tensor)
            if local.is_meta:
                raise ValueError(f"{key} is on the meta device. Load or initialise it first.")
            device = "meta" if not receives else HOST if to_host else local.device
            if isinstance(tensor, DTensor):
                wholes[key] = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                by_mesh[tensor.device_mesh].append(Assembly(local, tensor.placements, wholes[key]))
            elif receives:
                is_dense = tensor.layout == torch.strided
                layout = torch.contiguous_format if is_dense else torch.preserve_format
                wholes[key] = tensor.detach().to(device, copy=True, memory_format=layout)
    for mesh, assemblies in by_mesh.items():
        _gather_on_mesh(mesh, assemblies, recipient, to_host)
    return wholes if receives else None


def _gather_on_mesh(
    mesh: DeviceMesh, assemblies: Sequence[Assembly], recipient: int | None, to_host: bool
) -> None:
    """Fill each whole from the recipient's own replica, which is the nearest."""
    coordinates, ranks = regions.coordinates_of(mesh), RankSet.of_mesh(mesh)
    mine = coordinates[ranks.rank]
    if (root := mine if recipient is None else coordinates.get(recipient)) is None:
        return

    def supplied_by(coordinate: Sequence[int]) -> list[Assembly]:
        apart = [dim for dim, index in enumerate(coordinate) if index != root[dim]]
        return [a for a in assemblies if not any(a.placements[d].is_replicate() for d in apart)]

    def places_for(at: Sequence[int]) -> list[Tensor]:
        return [region_at(w.shape, cuts, mesh.shape, at).of(w) for _, cuts, w in supplied_by(at)]

    if recipient is not None and mover.sends_directly():
        transfers = Mover(RankSet.world())
        if ranks.rank != recipient:
            transfers.send((each.shard for each in supplied_by(mine)), recipient)
        else:
            for peer in sorted(coordinates.keys() - {recipient}):
                transfers.receive(places_for(coordinates[peer]), peer)
            for place, each in zip(places_for(mine), assemblies, strict=True):
                place.copy_(each.shard)  # while the others arrive
        return transfers.finish()
    by_dims: dict[tuple[int, ...], list[Assembly]] = defaultdict(list)
    for shard, cuts, whole in supplied_by(mine):
        dims = tuple(d for d, n in enumerate(ranks.shape) if n > 1 and not cuts[d].is_replicate())
        by_dims[dims].append(Assembly(shard, [cuts[dim] for dim in dims], whole))
    for dims, alike in by_dims.items():
        cutting = RankSet(ranks.groups[dim] for dim in dims)
        all_gather(alike, cutting, HOST if to_host else ranks.device, recipient is None)


def all_gather(
    assemblies: Sequence[Assembly], ranks: RankSet, device: torch.device, to_all: bool
) -> None:
    """Fill each whole with all ranks' shards, none of them a replica, through staging on `device`.

    With `to_all`, no rank has a whole on the meta device, so large ones can arrive in place.
    """
    if ranks.is_alone:
        for shard, _, whole in assemblies:
            whole.copy_(shard)
        return
    transfers, count = Mover(ranks, device), math.prod(ranks.shape)
    limit = max(mover.STAGING_BYTES // count // ROW_ALIGNMENT, 1) * ROW_ALIGNMENT
    direct, pieces = [], []
    for each in assemblies:
        shard, placements, whole = each
        # The first rank's shard is the largest, and every rank sends as much.
        largest = region_at(whole.shape, placements, ranks.shape, [0] * len(ranks.shape))
        is_in_rows = len(placements) == 1 and largest.sizes[0] * count == len(whole)
        is_reachable = to_all and whole.device == transfers.device
        if is_reachable and is_in_rows and shard.numel() * whole.itemsize >= mover.ALONE_BYTES:
            whole.view(count, *shard.shape)[ranks.coordinate].copy_(shard)
            direct.append(whole)
        else:
            pieces += [(each, box) for box in largest.split(limit // whole.itemsize)]
    if direct:
        transfers.all_gather_in_place(direct)
    remaining = iter(pieces)
    for message in mover.messages((placeholder(b.sizes, a.whole.dtype) for a, b in pieces), limit):
        batch = list(itertools.islice(remaining, len(message.tensors)))
        own = [box.of(each.shard) for each, box in batch]
        _place(batch, transfers.all_gather(message, own), ranks.shape)


def _place(
    pieces: Sequence[tuple[Assembly, Region]], stacks: Sequence[Tensor], grid: Sequence[int]
) -> None:
    """Copy the same box of every rank's shard into its whole, for each of `pieces`."""
    for ((_, placements, whole), box), stack in zip(pieces, stacks, strict=True):
        if whole.is_meta:
            continue
        for rows, block in _blocks(whole, placements, grid):
            target = block[(slice(None),) * len(grid) + box.slices]
            target.copy_(region_of(target).of(stack[rows]))


def _blocks(
    whole: Tensor, placements: Sequence[Placement], grid: Sequence[int]
) -> list[tuple[tuple[slice, ...], Tensor]]:
    """Cover `whole` with stacks of equal shards, so that the copies do not grow with the ranks.

    Each is a part of the grid, and a view that has the grid's dimensions before the tensor's.
    """
    blocks = [((slice(None),) * len(grid), whole[(None,) * len(grid)])]
    for tensor_dim, grid_dims in regions.cutting_order(whole.ndim, placements, grid).items():
        dim = len(grid) + tensor_dim
        for axis in grid_dims:
            uncut, blocks = blocks, []
            for rows, view in uncut:
                chunk = -(-view.shape[dim] // grid[axis])
                full, rest = divmod(view.shape[dim], chunk)
                for first, count, size in [(0, full, chunk), (full, 1, rest)][: 1 + bool(rest)]:
                    part = view.narrow(dim, first * chunk, count * size).unflatten(
                        dim, (count, size)
                    )
                    taken = (*rows[:axis], slice(first, first + count), *rows[axis + 1 :])
                    blocks.append((taken, part.transpose(axis, dim).squeeze(dim)))
    return blocks
