"""Puts sharded tensors together on one rank or on all, and deals whole ones out again."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import partial
from itertools import compress
from typing import TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.comm import groups
from hyper_parallel.comm.agreement import RankSet, check_same, raise_on_all_ranks, this_rank
from hyper_parallel.comm.regions import check_layout, coordinates_of, region_at, region_of
from hyper_parallel.comm.transfer import Broadcast, Transfer, collect, sends_directly
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.dtensor import local_or_self, local_tensor

Key = TypeVar("Key", bound=Hashable)


@torch.no_grad()
def gather(
    tensors: Mapping[Key, torch.Tensor],
    recipient: int | None = 0,
    *,
    to_host: bool = True,
    rank_set: RankSet | None = None,
) -> dict[Key, torch.Tensor] | None:
    """Whole copies of `tensors` on the global rank `recipient` (None: on all), and None elsewhere.

    Every rank of `rank_set`, by default the ranks of the tensors' meshes, calls this with the same
    DTensors in the same order. Each result owns storage of its exact size, on the host or, without
    `to_host`, where its shard is. Of a plain tensor the recipient gets a copy of its own. Errors
    name a tensor by its key.
    """
    rank_set = rank_set or RankSet.holding(tensors.values())
    receives = recipient in (None, this_rank())
    sharded = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, DTensor)}
    facts = [f"{key} ({tuple(t.shape)}, {t.dtype})" for key, t in sharded.items()]
    check_same(
        [f"recipient {recipient}", *facts], rank_set.groups, hint="All must make the same call."
    )
    wholes: dict[Key, torch.Tensor] = {}
    with raise_on_all_ranks(rank_set.groups):
        for key, tensor in tensors.items():
            check_layout(str(key), tensor)
            local = local_or_self(tensor)
            if local.is_meta:
                raise ValueError(f"{key} is on the meta device. Load or initialise it first.")
            if receives:
                device = HOST if to_host else local.device
                wholes[key] = (
                    torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
                    if key in sharded
                    else _own_copy(tensor, device)
                )
    by_mesh: dict[DeviceMesh, list[Key]] = defaultdict(list)
    for key, tensor in sharded.items():
        by_mesh[tensor.device_mesh].append(key)
    for mesh, keys in by_mesh.items():
        shards, results = [sharded[key] for key in keys], [wholes[key] for key in keys if receives]
        coordinates = coordinates_of(mesh)
        root = next(iter(coordinates)) if recipient is None else recipient
        if root in coordinates:
            _gather_on_mesh(shards, results, coordinates, root)
        if recipient is None:
            Broadcast(root, mesh.get_all_groups()).tensors(results)
    return wholes if receives else None


def _own_copy(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    layout = torch.contiguous_format if tensor.layout == torch.strided else torch.preserve_format
    return tensor.detach().to(device, copy=True, memory_format=layout)


def _gather_on_mesh(
    shards: Sequence[DTensor],
    wholes: Sequence[torch.Tensor],
    coordinates: Mapping[int, tuple[int, ...]],
    root: int,
) -> None:
    mesh, me = shards[0].device_mesh, this_rank()

    def supplies(rank: int, shard: DTensor) -> bool:
        """The root's own replica supplies everything: it is the nearest."""
        dims = zip(shard.placements, coordinates[rank], coordinates[root], strict=True)
        return all(a == b for placement, a, b in dims if placement.is_replicate())

    def places(indices: Sequence[int], peer: int) -> Iterator[torch.Tensor]:
        for shard, whole in ((shards[i], wholes[i]) for i in indices):
            if supplies(peer, shard):
                yield region_at(shard.shape, shard.placements, mesh.shape, coordinates[peer]).of(
                    whole
                )

    def copy_own() -> None:
        for shard, whole in zip(shards, wholes, strict=True):
            region_of(shard).of(whole).copy_(local_tensor(shard))

    if sends_directly():
        transfer = Transfer()
        if me != root:
            transfer.send((local_tensor(s) for s in shards if supplies(me, s)), root)
        else:
            for peer in coordinates:
                if peer != root:
                    transfer.receive(places(range(len(shards)), peer), peer)
            copy_own()  # while the others arrive
        transfer.finish()
        return
    by_dims: dict[tuple[int, ...], list[int]] = defaultdict(list)
    for index, shard in enumerate(shards):
        cutting = (dim for dim, p in enumerate(shard.placements) if not p.is_replicate())
        by_dims[tuple(dim for dim in cutting if mesh.size(dim) > 1)].append(index)
    for dims, indices in by_dims.items():
        if dims and supplies(me, shards[indices[0]]):
            collect(
                (local_tensor(shards[index]) for index in indices),
                partial(places, indices) if me == root else None,
                [mesh.get_group(dim) for dim in dims],
            )
    if me == root:
        copy_own()


@torch.no_grad()
def scatter(
    wholes: Mapping[Key, torch.Tensor],
    targets: Sequence[tuple[Key, torch.Tensor]],
    source: int = 0,
    *,
    rank_set: RankSet | None = None,
) -> None:
    """Fill each rank's `targets` with its boxes of the `wholes` that the global rank `source` has.

    Every rank of `rank_set`, by default the world, calls this. Ranks may have different targets, on
    different meshes. Each has the key, shape and dtype of its whole; a plain one gets all of it.
    """
    rank_set = rank_set or RankSet.world()
    if len(rank_set.ranks) > 1:
        deal = _scatter_by_sends if sends_directly() else _scatter_by_broadcasts
        deal(wholes, targets, source, rank_set)
    if this_rank() == source:
        for key, target in targets:
            local_or_self(target).copy_(region_of(target).of(wholes[key]))


def _scatter_by_sends(
    wholes: Mapping[Key, torch.Tensor],
    targets: Sequence[tuple[Key, torch.Tensor]],
    source: int,
    rank_set: RankSet,
) -> None:
    transfer = Transfer()
    if this_rank() != source:
        transfer.send_object([(key, region_of(target)) for key, target in targets], source)
        transfer.receive((local_or_self(target) for _, target in targets), source)
        transfer.finish()
        return
    for peer in rank_set.ranks:
        if peer != source:
            wanted = transfer.receive_object(peer)
            transfer.send((region.of(wholes[key]) for key, region in wanted), peer)
            transfer.finish()


def _scatter_by_broadcasts(
    wholes: Mapping[Key, torch.Tensor],
    targets: Sequence[tuple[Key, torch.Tensor]],
    source: int,
    rank_set: RankSet,
) -> None:
    """All ranks see each whole that any of them wants go by, and keep their own boxes of it."""
    broadcast = Broadcast(source, rank_set.groups)
    forms = broadcast.object([(key, whole.shape, whole.dtype) for key, whole in wholes.items()])
    if not forms:
        return
    mine = defaultdict(list)
    if this_rank() != source:
        wholes = {
            key: torch.empty(shape, dtype=dtype, device="meta") for key, shape, dtype in forms
        }
        for key, target in targets:
            mine[key].append((region_of(target), local_or_self(target)))
    wanted = groups.max_over([key in mine for key in wholes], rank_set.groups)
    boxes = [
        (key, box)
        for key, whole in compress(wholes.items(), wanted)
        for box in region_of(whole).split(groups.STAGING_BYTES // whole.itemsize)
    ]

    def keep(index: int, values: torch.Tensor) -> None:
        key, box = boxes[index]
        for region, local in mine[key]:
            if (shared := box.overlap(region)).numel:
                shared.within(region).of(local).copy_(shared.within(box).of(values))

    broadcast.stream((box.of(wholes[key]) for key, box in boxes), keep)
