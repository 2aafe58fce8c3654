"""Puts sharded tensors together on one rank or on all, and deals whole ones out again."""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hyper_parallel.checkpoint.courier import Courier
from hyper_parallel.checkpoint.nesting import dotted, leaves, map_leaves
from hyper_parallel.checkpoint.regions import (
    check_layout,
    coordinates_of,
    region_at,
    region_of,
)
from hyper_parallel.checkpoint.together import Team, check_same, this_rank, together
from hyper_parallel.device.discovery import HOST
from hyper_parallel.torch_internals.dtensor import local_or_self, local_tensor

Key = TypeVar("Key", bound=Hashable)


@torch.no_grad()
def gather(
    tensors: Mapping[Key, torch.Tensor],
    recipient: int | None = 0,
    *,
    to_host: bool = True,
    team: Team | None = None,
) -> dict[Key, torch.Tensor] | None:
    """Whole copies of `tensors` on the global rank `recipient` (None: on all), and None elsewhere.

    Every rank of `team`, by default the ranks of the tensors' meshes, calls this with the same
    DTensors in the same order. Each result owns storage of its exact size, on the host or, without
    `to_host`, where its shard is. Of a plain tensor the recipient gets a copy of its own. Errors
    name a tensor by its key.
    """
    team = team or Team.holding(tensors.values())
    receives = recipient in (None, this_rank())
    sharded = {key: tensor for key, tensor in tensors.items() if isinstance(tensor, DTensor)}
    facts = [f"{key} ({tuple(t.shape)}, {t.dtype})" for key, t in sharded.items()]
    check_same(
        [f"recipient {recipient}", *facts], team.groups, remedy="All must make the same call."
    )
    wholes: dict[Key, torch.Tensor] = {}
    with together(team.groups):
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
            _spread(results, mesh, coordinates)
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
    mesh_shape = shards[0].device_mesh.shape

    def supplies(rank: int, shard: DTensor) -> bool:
        """The root's own replica supplies everything: it is the nearest."""
        dims = zip(shard.placements, coordinates[rank], coordinates[root], strict=True)
        return all(a == b for placement, a, b in dims if placement.is_replicate())

    courier = Courier()
    if this_rank() != root:
        courier.send((local_tensor(s) for s in shards if supplies(this_rank(), s)), root)
    else:
        for peer, coordinate in coordinates.items():
            if peer != root:
                boxes = (
                    region_at(s.shape, s.placements, mesh_shape, coordinate).of(whole)
                    for s, whole in zip(shards, wholes, strict=True)
                    if supplies(peer, s)
                )
                courier.receive(boxes, peer)
        for shard, whole in zip(shards, wholes, strict=True):  # while the others arrive
            region_of(shard).of(whole).copy_(local_tensor(shard))
    courier.finish()


def _spread(
    wholes: Sequence[torch.Tensor], mesh: DeviceMesh, coordinates: Mapping[int, tuple[int, ...]]
) -> None:
    """From the mesh's first rank to all of it, one dimension after another."""
    ranks = {coordinate: rank for rank, coordinate in coordinates.items()}
    mine = coordinates[this_rank()]
    for dim in range(mesh.ndim):
        if mesh.size(dim) > 1 and not any(mine[dim + 1 :]):
            courier = Courier(mesh.get_group(dim))
            courier.broadcast(wholes, ranks[(*mine[:dim], 0, *mine[dim + 1 :])])
            courier.finish()


@torch.no_grad()
def scatter(
    wholes: Mapping[Key, torch.Tensor],
    targets: Mapping[Key, torch.Tensor],
    source: int = 0,
    *,
    team: Team | None = None,
) -> None:
    """Fill each rank's `targets` with its boxes of the `wholes` that the global rank `source` has.

    Every rank of `team`, by default the world, calls this. Ranks may have different targets, on
    different meshes. Each has the shape and dtype of its whole; a plain one gets all of it.
    """
    team = team or Team.world()
    mine = {key: region_of(target) for key, target in targets.items()}
    if this_rank() != source:
        courier = Courier()
        courier.send_object(mine, [source])
        courier.receive(map(local_or_self, targets.values()), source)
        courier.finish()
        return
    peers = [rank for rank in team.ranks if rank != source]
    for peer in peers:
        courier = Courier()
        wanted = courier.receive_object(peer)
        courier.send((region.of(wholes[key]) for key, region in wanted.items()), peer)
        courier.finish()
    for key, region in mine.items():
        local_or_self(targets[key]).copy_(region.of(wholes[key]))


def share_object(value: Any, source: int, team: Team) -> Any:
    """The `value` of the global rank `source`, on every rank of `team`."""
    if this_rank() != source:
        return Courier().receive_object(source)
    if len(team.ranks) > 1:
        Courier().send_object(value, (rank for rank in team.ranks if rank != source))
    return value


def gather_nested(state: Any, recipient: int | None, *, to_host: bool = True, team: Team) -> Any:
    """`gather` for the tensors in nested containers. One that is there twice is gathered once."""
    first_paths: dict[int, _Place] = {}
    tensors: dict[_Place, torch.Tensor] = {}
    for path, leaf in leaves(state).items():
        if isinstance(leaf, torch.Tensor):
            tensors[first_paths.setdefault(id(leaf), _Place(path))] = leaf
    wholes = gather(tensors, recipient, to_host=to_host, team=team)
    if wholes is None:
        return None
    return map_leaves(lambda _, x: wholes[first_paths[id(x)]] if id(x) in first_paths else x, state)


class _Place(tuple[Any, ...]):
    """A path that reads well in an error."""

    def __str__(self) -> str:
        return repr(dotted(self))
