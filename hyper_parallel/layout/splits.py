"""Which elements of one tensor each rank owns."""

import math
from dataclasses import dataclass
from functools import cached_property


@dataclass(frozen=True)
class Split:
    """A tensor cut along `dim` by `torch.chunk`'s rule: the last ranks get less, or nothing."""

    shape: tuple[int, ...]
    dim: int
    world: int

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @cached_property
    def length(self) -> int:
        return self.shape[self.dim] if self.shape else 1

    @cached_property
    def chunk(self) -> int:
        """The length of a whole shard along `dim`."""
        return -(-self.length // self.world)

    @cached_property
    def slot(self) -> int:
        """The elements that every rank sets aside for its shard, padding included."""
        return self.numel // self.length * self.chunk if self.length else 0

    def span(self, rank: int) -> tuple[int, int]:
        """The start and length of a rank's shard along `dim`."""
        start = min(rank * self.chunk, self.length)
        return start, min(self.chunk, self.length - start)

    def local_shape(self, rank: int) -> tuple[int, ...]:
        if not self.shape:
            return ()
        return (*self.shape[: self.dim], self.span(rank)[1], *self.shape[self.dim + 1 :])

    def local_numel(self, rank: int) -> int:
        return math.prod(self.local_shape(rank))

    @property
    def in_rank_order(self) -> bool:
        """Whether the ranks' slots, laid end to end, are the tensor followed by padding."""
        return self.dim == 0 or self.world == 1
