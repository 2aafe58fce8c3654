"""Which rank wrote which box of a sharded tensor: a rule that does not grow with the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from operator import mul
from typing import NamedTuple

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import Region, cutting_order, rank_grid


class Grid(NamedTuple):
    cuts: Sequence[Sequence[int]]
    """Each a dimension and a number of parts. They apply in turn, by `torch.chunk`'s rule."""
    ranks: Sequence[int]
    """The writer of each box, with the last cut varying fastest; with `strides`, the first only."""
    strides: Sequence[int] | None
    """How much the writer's rank grows from one part of each cut to the next."""

    @staticmethod
    def of(tensor: DTensor) -> "Grid":
        """Of the ranks that hold the same box, the first in the mesh writes it."""
        mesh = tensor.device_mesh
        order = cutting_order(tensor.ndim, tensor.placements, mesh.shape)
        cutting = [(dim, m) for dim in sorted(order) for m in order[dim] if mesh.size(m) > 1]
        dims = [mesh_dim for _, mesh_dim in cutting]
        others = [mesh_dim for mesh_dim in range(mesh.ndim) if mesh_dim not in dims]
        writers = rank_grid(mesh).permute(*others, *dims)[(0,) * len(others)]
        cuts = tuple((dim, mesh.size(mesh_dim)) for dim, mesh_dim in cutting)
        ranks = writers.flatten().tolist()
        strides = tuple(ranks[step] - ranks[0] for step in writers.contiguous().stride())
        regular = Grid(cuts, (ranks[0],), strides)
        return regular if regular.writers() == ranks else Grid(cuts, tuple(ranks), None)

    def writers(self) -> list[int]:
        return list(map(self._writer, itertools.product(*(range(n) for _, n in self.cuts))))

    def ascends(self, writers: list[int]) -> bool:
        """Whether these ranks, as the writers of its boxes, would grow along every cut."""
        ranks = torch.tensor(writers, device="cpu").view([count for _, count in self.cuts])
        return all(bool((ranks.diff(dim=dim) > 0).all()) for dim in range(ranks.ndim))

    def _writer(self, parts: Sequence[int]) -> int:
        if self.strides is not None:
            return self.ranks[0] + sum(map(mul, parts, self.strides))
        position = 0
        for part, (_, count) in zip(parts, self.cuts, strict=True):
            position = position * count + part
        return self.ranks[position]

    def boxes_in(
        self, wanted: Region, box: Region, parts: tuple[int, ...] = ()
    ) -> Iterator[tuple[int, Region]]:
        """The pieces of `box` that overlap `wanted`, with their writers. No other is visited."""
        if len(parts) == len(self.cuts):
            yield self._writer(parts), box
            return
        dim, count = self.cuts[len(parts)]
        corner, size = box.offsets[dim], box.sizes[dim]
        chunk = -(-size // count)
        first = max(wanted.offsets[dim] - corner, 0)
        end = min(wanted.offsets[dim] + wanted.sizes[dim] - corner, size)
        for part in range(first // chunk, -(-end // chunk)):
            offsets, sizes = list(box.offsets), list(box.sizes)
            offsets[dim], sizes[dim] = corner + part * chunk, min(chunk, size - part * chunk)
            yield from self.boxes_in(wanted, Region(tuple(offsets), tuple(sizes)), (*parts, part))
