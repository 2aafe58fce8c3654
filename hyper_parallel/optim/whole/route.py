"""The way of a bucket's shards to their owners, as one rank sees it. It holds no tensors.

Note [Routes]
A shard reaches its owner by one all-to-all for each mesh dimension that cuts it. Each hop takes
it to the rank that has the owner's coordinate in that dimension, so no group is needed beyond the
mesh's own. Only the owner's replica sends. Results come back by the same hops in reverse, and are
then broadcast to the other replicas.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch.distributed.tensor import Placement

from hyper_parallel.comm.regions import Region, region_at

Coordinate = tuple[int, ...]


class Cargo(NamedTuple):
    """A tensor that travels."""

    shape: tuple[int, ...]
    placements: tuple[Placement, ...]
    dtype: torch.dtype
    """On the wire."""
    device: torch.device
    """Where its owner works on it."""

    @property
    def kind(self) -> tuple[tuple[bool, ...], torch.dtype, torch.device]:
        """Tensors of one kind can share a bucket."""
        return tuple(each.is_replicate() for each in self.placements), self.dtype, self.device


class Piece(NamedTuple):
    """The shard of tensor `number` that the rank at `home` has. It is never empty."""

    number: int
    home: Coordinate
    region: Region


class Side(NamedTuple):
    """What one rank sends, or receives, in an all-to-all."""

    pieces: list[Piece]
    counts: list[int]
    """The elements for each peer."""


class Hop(NamedTuple):
    dim: int
    near: Side
    """On the way to the owners this is sent, and on the way back it is received."""
    far: Side
    is_idle: bool
    """Whether no rank of the group has anything to send."""


class Route:
    """For the rank at `me`, and tensors of one kind. See Note [Routes]."""

    def __init__(
        self,
        cargo: Mapping[int, Cargo],
        owners: Mapping[int, Coordinate],
        mesh_shape: Sequence[int],
        me: Coordinate,
    ) -> None:
        self.cargo, self._owners, self._mesh_shape, self._me = cargo, owners, mesh_shape, me
        is_replicated, self.dtype, self.device = next(iter(cargo.values())).kind
        wide = [dim for dim, size in enumerate(mesh_shape) if size > 1]
        self.replicated_dims = [dim for dim in wide if is_replicated[dim]]
        cutting = [dim for dim in wide if not is_replicated[dim]]

        stops = [self._pieces_after(cutting[:done]) for done in range(len(cutting) + 1)]
        self.at_home, self.at_owner = stops[0], stops[-1]
        self.owned = self._tensors_after(cutting)
        self.hops = [
            Hop(
                dim,
                self._side(stops[done], dim, lambda piece: owners[piece.number]),
                self._side(stops[done + 1], dim, lambda piece: piece.home),
                not self._tensors_after(cutting[:done]),
            )
            for done, dim in enumerate(cutting)
        ]
        by_replica: dict[Coordinate, list[Piece]] = {}
        for number in cargo:
            replica = self._at(
                self.replicated_dims, [owners[number][d] for d in self.replicated_dims]
            )
            if (piece := self._piece(number, me)).region.numel:
                by_replica.setdefault(replica, []).append(piece)
        self.by_replica = sorted(by_replica.items())
        """This rank's shards, by the rank of the owner's replica that has the same."""

    def _at(self, dims: Sequence[int], indices: Sequence[int]) -> Coordinate:
        """This rank's coordinate, but for `indices` in `dims`."""
        changed = dict(zip(dims, indices, strict=True))
        return tuple(changed.get(dim, index) for dim, index in enumerate(self._me))

    def _piece(self, number: int, home: Coordinate) -> Piece:
        shape, placements, *_ = self.cargo[number]
        return Piece(number, home, region_at(shape, placements, self._mesh_shape, home))

    def _tensors_after(self, crossed: Sequence[int]) -> list[int]:
        """Those whose way leads through this rank, after the hops in these dimensions."""
        dims = [*self.replicated_dims, *crossed]
        return [n for n in self.cargo if all(self._owners[n][d] == self._me[d] for d in dims)]

    def _pieces_after(self, crossed: Sequence[int]) -> list[Piece]:
        origins = itertools.product(*(range(self._mesh_shape[dim]) for dim in crossed))
        homes = [self._at(crossed, indices) for indices in origins]
        pieces = (self._piece(n, home) for n in self._tensors_after(crossed) for home in homes)
        return [piece for piece in pieces if piece.region.numel]

    def _side(self, pieces: list[Piece], dim: int, peer: Callable[[Piece], Coordinate]) -> Side:
        counts = [0] * self._mesh_shape[dim]
        for piece in pieces:
            counts[peer(piece)[dim]] += piece.region.numel
        return Side(sorted(pieces, key=lambda p: (peer(p)[dim], p.number, p.home)), counts)
