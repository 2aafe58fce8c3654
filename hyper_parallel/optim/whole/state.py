"""Turns state that owners hold whole into DTensors, and back.

A state dict then looks like that of any optimizer of sharded parameters, and names no owner. So
whatever saves DTensors saves it, and it loads on any mesh.
"""

import pickle
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DeviceMesh, DTensor, Shard

from hyper_parallel.comm.regions import region_at
from hyper_parallel.comm.whole.owners import OwnerTask, WholeSpec
from hyper_parallel.device.discovery import HOST, rank_device
from hyper_parallel.layout.nesting import Path, leaves, map_leaves
from hyper_parallel.optim.whole.dispatcher import Dispatcher
from hyper_parallel.torch_internals.dtensor import local_tensor, make_spec, wrap

Entries = Mapping[int, Any]
"""The state of each parameter, by its position in the optimizer."""


def empty_spread(
    mesh: DeviceMesh, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> DTensor:
    """An empty DTensor, cut across replicas too, so that none gets more than an owner's share."""
    placements = [Shard(0)] * mesh.ndim
    coordinate = [group.rank() for group in mesh.get_all_groups()]
    sizes = region_at(shape, placements, mesh.shape, coordinate).sizes
    local = torch.empty(sizes, dtype=dtype, device=device)
    return wrap(local, make_spec(mesh, placements, shape, dtype))


class _Outline(NamedTuple):
    """Stands for a tensor that an owner has."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    is_on_host: bool


def _outline(_: Path, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.ndim and value.layout == torch.strided:
        return _Outline(tuple(value.shape), value.dtype, value.is_cpu)
    return value.detach().to(HOST, copy=True)


def spread(dispatcher: Dispatcher, owned: Entries) -> dict[int, Any]:
    """All owners' entries, as new DTensors. Every rank gets the scalars. Collective."""
    mesh = dispatcher.ranks.mesh
    assert mesh is not None
    dispatcher.announce("calls state_dict() of a WholeTensorOptimizer, which all ranks must do")
    with dispatcher.ranks.raising_together():
        mine = pickle.dumps(map_leaves(_outline, dict(owned)))
    found: list[tuple[int, Path, DTensor]] = []
    entries = {}
    for owner, outlines in enumerate(dispatcher.ranks.gather_objects(mine)):

        def allocate(path: Path, value: Any, owner: int = owner) -> Any:
            if not isinstance(value, _Outline):
                return value
            device = HOST if value.is_on_host else rank_device(mesh.device_type)
            found.append((owner, path, empty_spread(mesh, value.shape, value.dtype, device)))
            return found[-1][-1]

        entries.update(map_leaves(allocate, pickle.loads(outlines)))
    wholes = leaves(dict(owned))
    specs = {number: WholeSpec.like(tensor) for number, (*_, tensor) in enumerate(found)}
    send = dispatcher.prepare("sends an optimizer's state", specs, [owner for owner, *_ in found])
    send(
        OwnerTask(
            read=[],
            work=lambda number: wholes[found[number][1]],
            write=lambda number, shard: local_tensor(found[number][2]).copy_(shard),
        )
    )
    return entries


def collect(dispatcher: Dispatcher, entries: Entries, owners: Mapping[int, int]) -> dict[int, Any]:
    """The entries that this rank owns, whole. A plain tensor is whole already. Collective."""
    sharded = [(path, x) for path, x in leaves(dict(entries)).items() if isinstance(x, DTensor)]
    action = "calls load_state_dict() of a WholeTensorOptimizer, which all ranks must do"
    specs = {number: WholeSpec.like(tensor) for number, (_, tensor) in enumerate(sharded)}
    send = dispatcher.prepare(action, specs, [owners[path[0]] for path, _ in sharded])
    with dispatcher.ranks.raising_together():
        for number, (path, tensor) in enumerate(sharded):
            same_mesh = tensor.device_mesh == dispatcher.ranks.mesh
            if (
                not same_mesh
                or local_tensor(tensor).shape != specs[number].region(dispatcher.ranks).sizes
            ):
                raise ValueError(
                    f"The saved state {path[1]!r} of parameter {path[0]} is sharded for another "
                    "mesh or rank. To resume on any mesh, use save_checkpoint and load_checkpoint."
                )
    wholes: dict[Path, Tensor] = {}
    send(
        OwnerTask(
            read=[lambda number: local_tensor(sharded[number][1])],
            work=lambda number, whole: wholes.setdefault(sharded[number][0], whole),
            write=None,
        )
    )

    def whole(path: Path, value: Any) -> Any:
        if isinstance(value, DTensor):
            return wholes[path]
        return value.clone() if isinstance(value, Tensor) else value

    return map_leaves(
        whole, {n: entry for n, entry in entries.items() if owners[n] == dispatcher.position}
    )
