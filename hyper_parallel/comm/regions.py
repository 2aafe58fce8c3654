"""Which box of a DTensor's global tensor each rank owns.

Note [Group order]
A mesh may list its ranks in any order, but torch sorts them in most process groups. Collectives put
shards together in the groups' order, so a rank's place here is the one that its groups give it.
"""

import functools
import itertools
import math
import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hyper_parallel.torch_internals.autograd import needs_graph
from hyper_parallel.torch_internals.dtensor import (
    Spec,
    is_partial,
    is_partial_extreme,
    local_tensor,
    make_spec,
    once_reduced,
    rebind,
    sharded_dim,
    spec_of,
    wrap,
)
from hyper_parallel.torch_internals.state_dicts import earlier_splits

_Orders = list[list[int] | None]
_orders: weakref.WeakKeyDictionary[DeviceMesh, _Orders] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Region:
    """A box in a tensor. It may be empty."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]

    @property
    def numel(self) -> int:
        return math.prod(self.sizes)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(a, a + n) for a, n in zip(self.offsets, self.sizes, strict=True))

    def of(self, whole: torch.Tensor) -> torch.Tensor:
        """A view of this box in the global tensor."""
        return whole[self.slices]

    def overlap(self, other: "Region") -> "Region":
        starts = tuple(map(max, self.offsets, other.offsets))
        stops = (min(a.stop, b.stop) for a, b in zip(self.slices, other.slices, strict=True))
        return Region(starts, tuple(max(b - a, 0) for a, b in zip(starts, stops, strict=True)))

    def within(self, outer: "Region") -> "Region":
        """This box, counted from the corner of a box that holds it."""
        offsets = tuple(a - b for a, b in zip(self.offsets, outer.offsets, strict=True))
        return Region(offsets, self.sizes)

    def split(self, most: int) -> Iterator["Region"]:
        """Boxes of 1 to `most` elements that cover this one, cut across its outer dimensions."""
        if self.numel <= most:
            yield from [self] if self.numel else []
            return
        dim = next(dim for dim, size in enumerate(self.sizes) if size > 1)
        step = max(most // (self.numel // self.sizes[dim]), 1)
        for start in range(0, self.sizes[dim], step):
            offsets, sizes = list(self.offsets), list(self.sizes)
            offsets[dim] += start
            sizes[dim] = min(step, sizes[dim] - start)
            yield from Region(tuple(offsets), tuple(sizes)).split(most)


def region_at(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Region:
    """The box of the rank at `coordinate`. Each cut follows `torch.chunk`'s rule."""
    return _region_at(tuple(shape), tuple(placements), tuple(mesh_shape), tuple(coordinate))


@functools.lru_cache(maxsize=4096)
def _region_at(
    shape: Sequence[int],
    placements: Sequence[Placement],
    mesh_shape: Sequence[int],
    coordinate: Sequence[int],
) -> Region:
    offsets, sizes = [0] * len(shape), list(shape)
    for dim, mesh_dims in cutting_order(len(shape), placements, mesh_shape).items():
        for mesh_dim in mesh_dims:
            chunk = -(-sizes[dim] // mesh_shape[mesh_dim])
            start = min(chunk * coordinate[mesh_dim], sizes[dim])
            offsets[dim] += start
            sizes[dim] = min(chunk, sizes[dim] - start)
    return Region(tuple(offsets), tuple(sizes))


def cutting_order(
    ndim: int, placements: Sequence[Placement], mesh_shape: Sequence[int]
) -> dict[int, list[int]]:
    """For each sharded dimension of the tensor, the mesh dimensions that cut it, first to last."""
    orders: dict[int, list[int]] = {}
    for mesh_dim, placement in reversed(list(enumerate(placements))):
        dim = sharded_dim(placement)
        if dim is None:
            if not placement.is_replicate():
                raise ValueError(f"its placement {placement!r} is neither a shard nor a replica")
            continue
        order = orders.setdefault(dim % ndim, [])
        position, parts = 0, 1
        while parts < earlier_splits(placement) and position < len(order):
            parts *= mesh_shape[order[position]]
            position += 1
        if parts != earlier_splits(placement):
            raise ValueError(f"its placements {tuple(placements)} give a rank several boxes")
        order.insert(position, mesh_dim)
    return orders


def lines_along(ranks: torch.Tensor, dim: int) -> list[list[int]]:
    """The lists of ranks in a grid that differ only in their index along `dim`."""
    return ranks.movedim(dim, -1).reshape(-1, ranks.size(dim)).tolist()


def group_orders(mesh: DeviceMesh) -> _Orders:
    """For each dimension, the mesh's indices in the order of its groups, if they share one."""
    if (orders := _orders.get(mesh)) is None:
        orders, ranks, is_member = [], mesh.mesh, mesh.get_coordinate() is not None
        for dim, size in enumerate(mesh.shape):
            lines, listed = lines_along(ranks, dim), list(range(size))
            order, *others = (sorted(listed, key=line.__getitem__) for line in lines)
            is_shared = all(other == order for other in others)
            if is_shared and order != listed and is_member:
                line = next(line for line in lines if dist.get_rank() in line)
                order = list(map(line.index, dist.get_process_group_ranks(mesh.get_group(dim))))
            orders.append(order if is_shared else None)
        _orders[mesh] = orders
    return orders


def check_can_shard(mesh: DeviceMesh, dim: int) -> None:
    """Refuse, on all its ranks, a mesh on which replicas would hold different shards."""
    if group_orders(mesh)[dim] is None:
        raise ValueError(
            f"Cannot shard along dimension {dim} of {mesh}: sorting its groups would pair the "
            "wrong replicas. List the ranks of that dimension in ascending order."
        )


def torch_can_cut(spec: Spec) -> bool:
    """Whether torch, which goes by the order of the mesh's list, knows where the shards are."""
    pairs = zip(spec.placements, group_orders(spec.mesh), strict=True)
    return all(not order or order == sorted(order) or each.is_replicate() for each, order in pairs)


def _permutation_error(who: str, mesh: DeviceMesh) -> RuntimeError:
    return RuntimeError(
        f"{who} would permute the shards on {mesh}. List the ranks of each dimension in ascending "
        "order."
    )


def check_torch_can_cut(tensor: DTensor, who: str) -> None:
    """Refuse a DTensor that `who` would misplace."""
    if not torch_can_cut(spec_of(tensor)):
        raise _permutation_error(who, tensor.device_mesh)


def rank_grid(mesh: DeviceMesh) -> torch.Tensor:
    """The global ranks of `mesh`, each in its place. See Note [Group order]."""
    ranks = mesh.mesh
    for dim, order in enumerate(group_orders(mesh)):
        if order is not None and order != sorted(order):
            ranks = ranks.index_select(dim, ranks.new_tensor(order))
    return ranks


def coordinates_of(mesh: DeviceMesh) -> dict[int, tuple[int, ...]]:
    """The place of each global rank in `mesh`, from the first to the last."""
    coordinates = itertools.product(*map(range, mesh.shape))
    return dict(zip(rank_grid(mesh).flatten().tolist(), coordinates, strict=True))


def own_coordinate(mesh: DeviceMesh) -> list[int]:
    """This rank's place in `mesh`. See Note [Group order]."""
    if (listed := mesh.get_coordinate()) is None:
        raise ValueError("this rank is not in its mesh")
    pairs = zip(group_orders(mesh), listed, strict=True)
    return [index if order is None else order.index(index) for order, index in pairs]


def region_of(tensor: torch.Tensor) -> Region:
    """The box that this rank owns. A plain tensor is owned whole."""
    if not isinstance(tensor, DTensor):
        return Region((0,) * tensor.ndim, tuple(tensor.shape))
    spec = spec_of(tensor)
    return region_at(spec.shape, spec.placements, spec.mesh.shape, own_coordinate(spec.mesh))


def is_first_replica(tensor: DTensor) -> bool:
    """Whether this rank is the first in the mesh to own its box."""
    pairs = zip(tensor.placements, own_coordinate(tensor.device_mesh), strict=True)
    return all(index == 0 for placement, index in pairs if placement.is_replicate())


def check_layout(name: str, tensor: torch.Tensor) -> None:
    """Refuse a DTensor whose local tensor is not the box that its placements describe."""
    if not isinstance(tensor, DTensor):
        return
    try:
        if is_partial(tensor):
            raise ValueError("it is a Partial result. Call full_tensor() on it first")
        for dim, placement in enumerate(tensor.placements):
            if not placement.is_replicate():
                check_can_shard(tensor.device_mesh, dim)
        expected, found = region_of(tensor).sizes, tuple(local_tensor(tensor).shape)
        if expected != found:
            raise ValueError(f"its shard has shape {found}, but its placements imply {expected}")
    except ValueError as error:
        raise ValueError(f"{name} cannot be put together: {str(error).rstrip('.')}.") from None


def is_unpickled(value: object, like: torch.Tensor) -> bool:
    """Whether `value` is a DTensor on a copy of the mesh of `like`, as after `torch.load`."""
    if not (isinstance(value, DTensor) and isinstance(like, DTensor)):
        return False
    theirs, ours = (spec_of(each).mesh for each in (value, like))
    is_member = theirs.get_coordinate() is not None and ours.get_coordinate() is not None
    return theirs is not ours and theirs.shape == ours.shape and is_member


def is_foreign(value: Any, like: torch.Tensor) -> bool:
    """Whether an unpickled `value` is another rank's shard. It keeps its writer's place."""
    theirs, ours = (own_coordinate(spec_of(each).mesh) for each in (value, like))
    places = zip(value.placements, theirs, ours, strict=True)
    return any(their != our and not placement.is_replicate() for placement, their, our in places)


def foreign_error(name: str) -> RuntimeError:
    return RuntimeError(
        f"{name} is another rank's shard: torch.save of a sharded state dict holds only the part "
        "of the rank that called it. Use hp.save_checkpoint, or save a state dict that was made "
        "with StateDictOptions(full_state_dict=True)."
    )


def check_is_own(name: str, value: object, like: torch.Tensor) -> None:
    if is_unpickled(value, like) and is_foreign(value, like):
        raise foreign_error(name)


def part_like(
    whole: torch.Tensor, like: Spec, device: torch.device, dtype: torch.dtype, *, copy: bool = False
) -> DTensor:
    """This rank's part of a tensor that each rank has all of, cut as the DTensors of `like` are."""
    spec = make_spec(like.mesh, once_reduced(like), whole.shape, dtype)
    region = region_at(whole.shape, spec.placements, spec.mesh.shape, own_coordinate(spec.mesh))
    return wrap(region.of(whole).to(device, dtype, copy=copy).contiguous(), spec)


def redistributed(tensor: DTensor, placements: Any, **options: Any) -> DTensor:
    """As DTensor's `redistribute`, but right on a mesh in any order. See Note [Group order].

    A maximum or minimum over ranks also keeps NaNs, which backends pass over.
    """
    if any(sharded_dim(each) is not None for each in placements or ()):
        cuts = [Shard(p.dim % tensor.ndim) if type(p) is Shard else p for p in placements]
        like = make_spec(tensor.device_mesh, cuts, tensor.shape, tensor.dtype)
        if not (torch_can_cut(like) or is_partial(like) or like.placements == tensor.placements):
            if needs_graph([tensor]):
                raise _permutation_error("With a graph, redistribute", like.mesh)
            whole = redistributed(tensor, [Replicate()] * len(cuts), **options).to_local()
            return part_like(whole, like, whole.device, whole.dtype, copy=True)
    result = DTensor.redistribute(tensor, placements=placements, **options)
    if is_partial_extreme(tensor):
        before, after = (
            [Partial() if each.is_partial() else each for each in layout.placements]
            for layout in (tensor, result)
        )
        spec = make_spec(tensor.device_mesh, before, tensor.shape, torch.int32)
        nans = wrap(local_tensor(tensor).isnan().int(), spec).redistribute(placements=after)
        local_tensor(result).data.masked_fill_(local_tensor(nans) > 0, torch.nan)
    return result


def sharded_like(model: torch.Tensor, local: torch.Tensor) -> torch.Tensor:
    """`local` as this rank's part of a tensor that is laid out as `model` is."""
    if not isinstance(model, DTensor):
        return local
    spec = spec_of(model)
    if local.dtype != model.dtype:
        spec = make_spec(spec.mesh, spec.placements, model.shape, local.dtype)
    if not local.storage_offset():
        return wrap(local, spec)
    # A DTensor takes on its first local tensor's offset, and with one cannot be saved or copied.
    result = wrap(local.as_strided(local.shape, local.stride(), 0), spec)
    rebind(result, local)
    return result
