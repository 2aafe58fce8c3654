"""A flat buffer of shards, which may lie in several pieces of memory."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch

from hyper_parallel.device.pinned import HostRun
from hyper_parallel.layout.buckets import FlatLayout

if TYPE_CHECKING:
    from hyper_parallel.sharding.param import HSDPParamV2

Pairs = tuple[list[torch.Tensor], list[torch.Tensor]]


class Flat:
    """Segments, each with the offset at which it starts. They are cut only between slots.

    On a device there is one. Pinned memory may need several, and `comm_fusion_zero_copy=False`
    has one a parameter.
    """

    def __init__(self, segments: Sequence[tuple[int, torch.Tensor]]) -> None:
        self.segments = segments

    @classmethod
    def on_host(cls, layout: FlatLayout, runs: Sequence[HostRun], dtype: torch.dtype) -> "Flat":
        return cls([(layout.bounds[run.first], run.tensor(dtype)) for run in runs])

    def views(self, layout: FlatLayout, params: Sequence["HSDPParamV2"]) -> list[torch.Tensor]:
        """Each parameter's shard."""
        found = []
        start, segment = self.segments[0]
        base, several = segment.storage_offset() - start, len(self.segments) > 1
        for param, offset in zip(params, layout.offsets, strict=True):
            if several:
                start, segment = [each for each in self.segments if each[0] <= offset][-1]
                base = segment.storage_offset() - start
            found.append(segment.as_strided(param.local_shape, param.local_strides, base + offset))
        return found

    def overlap(self, other: "Flat") -> Pairs:
        """The parts of this buffer and of `other` that have the same offsets."""
        mine, theirs = [], []
        for start, segment in self.segments:
            for other_start, other_segment in other.segments:
                low = max(start, other_start)
                high = min(start + segment.numel(), other_start + other_segment.numel())
                if low < high:
                    mine.append(segment[low - start : high - start])
                    theirs.append(other_segment[low - other_start : high - other_start])
        return mine, theirs

    def copy_from(self, other: "Flat", *, non_blocking: bool = False) -> None:
        for target, source in zip(*self.overlap(other), strict=True):
            target.copy_(source, non_blocking=non_blocking)
