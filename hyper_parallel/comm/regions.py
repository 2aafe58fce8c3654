"""Which box of a DTensor's global tensor each rank owns."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement

from hyper_parallel.torch_internals.dtensor import (
    Spec,
    local_tensor,
    make_spec,
    once_reduced,
    rebind,
    sharded_dim,
    spec_of,
    wrap,
)
from hyper_parallel.torch_internals.state_dicts import earlier_splits

_UNSORTED = (
    "The mesh lists its ranks in another order than its process groups do, which would permute "
    "the shards. List the ranks of each dimension in ascending order."
)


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


def coordinates_of(mesh: DeviceMesh) -> dict[int, tuple[int, ...]]:
    """The coordinate of each global rank in `mesh`, from the first to the last."""
    coordinates = itertools.product(*map(range, mesh.shape))
    return dict(zip(mesh.mesh.flatten().tolist(), coordinates, strict=True))


def _coordinate(tensor: DTensor, rank: int | None) -> Sequence[int]:
    mesh = tensor.device_mesh
    coordinate = mesh.get_coordinate() if rank is None else coordinates_of(mesh).get(rank)
    if coordinate is None:
        raise ValueError(f"{'this rank' if rank is None else f'rank {rank}'} is not in its mesh")
    return coordinate


def region_of(tensor: torch.Tensor, rank: int | None = None) -> Region:
    """The box that a global rank owns, by default this one. A plain tensor is owned whole."""
    if not isinstance(tensor, DTensor):
        return Region((0,) * tensor.ndim, tuple(tensor.shape))
    coordinate = _coordinate(tensor, rank)
    return region_at(tensor.shape, tensor.placements, tensor.device_mesh.shape, coordinate)


def is_first_replica(tensor: DTensor, rank: int | None = None) -> bool:
    """Whether a global rank, by default this one, is the first in the mesh to own its box."""
    pairs = zip(tensor.placements, _coordinate(tensor, rank), strict=True)
    return all(index == 0 for placement, index in pairs if placement.is_replicate())


def check_layout(name: str, tensor: torch.Tensor) -> None:
    """Refuse a DTensor whose local tensor is not the box that its placements describe."""
    if not isinstance(tensor, DTensor):
        return
    try:
        expected, found = region_of(tensor).sizes, tuple(local_tensor(tensor).shape)
        if expected != found:
            raise ValueError(f"its shard has shape {found}, but its placements imply {expected}")
    except ValueError as error:
        raise ValueError(f"{name} cannot be put together: {error}.") from None
    mesh = tensor.device_mesh
    for dim, index in enumerate(_coordinate(tensor, None)):
        if not tensor.placements[dim].is_replicate() and mesh.get_group(dim).rank() != index:
            raise ValueError(f"{name} cannot be put together. {_UNSORTED}")


def check_ascending(mesh: DeviceMesh, dim: int) -> None:
    """Refuse, on all its ranks, a mesh on which shards along `dim` would not lie in their order."""
    last: dict[tuple[int, ...], int] = {}
    for rank, coordinate in coordinates_of(mesh).items():
        if last.get(line := coordinate[:dim] + coordinate[dim + 1 :], -1) > rank:
            raise ValueError(f"Cannot shard on {mesh}. {_UNSORTED}")
        last[line] = rank


def check_is_own(name: str, value: object, like: torch.Tensor) -> None:
    """Refuse another rank's shard. An unpickled DTensor keeps its writer's place in the mesh."""
    if not (isinstance(value, DTensor) and isinstance(like, DTensor)):
        return
    theirs, ours = (spec_of(each).mesh for each in (value, like))
    if theirs is ours or theirs.shape != ours.shape:
        return
    places = zip(theirs.get_coordinate() or (), ours.get_coordinate() or (), strict=False)
    for placement, (their_place, our_place) in zip(value.placements, places, strict=False):
        if their_place != our_place and not placement.is_replicate():
            raise RuntimeError(
                f"{name} is another rank's shard: torch.save of a sharded state dict holds only "
                "the part of the rank that called it. Use hp.save_checkpoint, or save a state "
                "dict that was made with StateDictOptions(full_state_dict=True)."
            )


def part_like(
    whole: torch.Tensor, like: Spec, device: torch.device, dtype: torch.dtype, *, copy: bool = False
) -> DTensor:
    """This rank's part of a tensor that each rank has all of, cut as the DTensors of `like` are."""
    spec = make_spec(like.mesh, once_reduced(like), whole.shape, dtype)
    region = region_at(whole.shape, spec.placements, spec.mesh.shape, spec.mesh.get_coordinate())  # type: ignore[arg-type]
    return wrap(region.of(whole).to(device, dtype, copy=copy).contiguous(), spec)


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
