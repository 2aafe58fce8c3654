"""Where each shard sits in a flat buffer, and which shards travel together."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

from hyper_parallel.layout.splits import Split

OWN_BUCKET_BYTES = 256 << 10
"""From this many bytes a rank, one more message costs less than copying the parameter."""

ALL_REDUCE_ALIGNMENT = 512
"""Bytes. An HSDP bucket starts and ends on a multiple of this."""

PIECE_ALIGNMENT = 16
"""Bytes. Unless each rank's piece starts on a multiple of this, NCCL moves single elements."""

_ALIGNMENT = 16  # elements


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def _alignment_of(size: int) -> int:
    """The alignment for a tensor of `size` elements: the power of two in it, up to a limit.

    A tensor of an odd size gains nothing from an even address, so it gets no padding.
    """
    return min(size & -size, _ALIGNMENT) or 1


@dataclass(frozen=True)
class Bucket:
    """Elements `start` to `stop` of every rank's flat buffer, moved as one message."""

    members: tuple[int, ...]
    start: int
    stop: int
    in_place: bool
    """The ranks' pieces, end to end, are the full form, so nothing is copied in or out."""
    padding: int = 0
    """The elements at its end that only make up its size."""

    @property
    def size(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class FlatLayout:
    """Where a group's shards lie in a rank's flat buffer, and the buckets that they travel in.

    It is the same on every rank. With flags, the last bucket ends in one for each tensor.
    """

    splits: tuple[Split, ...]
    world: int
    buckets: tuple[Bucket, ...]
    offsets: tuple[int, ...]
    flags_start: int
    numel: int

    @cached_property
    def order(self) -> tuple[int, ...]:
        """The tensors' indices, in the order of their slots."""
        return tuple(index for bucket in self.buckets for index in bucket.members)

    @cached_property
    def bounds(self) -> tuple[int, ...]:
        """Where each slot starts, in `order`, and then where the last one ends."""
        return (*(self.offsets[index] for index in self.order), self.flags_start)

    def piece_bytes(self, itemsize: int) -> list[int]:
        """The size of each slot with the gap that follows it, in `order`."""
        return [(stop - start) * itemsize for start, stop in pairwise(self.bounds)]

    @cached_property
    def unsharded_offsets(self) -> tuple[int, ...]:
        """Where each whole tensor starts in the gathered buffer, and then where it ends."""
        if self.world == 1:
            return (*self.offsets, self.numel)
        offsets, end = [0] * len(self.splits), 0
        for index in self.order:
            split = self.splits[index]
            size = split.slot * self.world if split.in_rank_order else split.numel
            offsets[index] = round_up(end, _alignment_of(size))
            end = offsets[index] + size
        return (*offsets, end)

    def padded(self, itemsize: int) -> "FlatLayout":
        """The same slots, in buckets whose sizes are multiples of `PIECE_ALIGNMENT`.

        The padding lies in the gap before the next bucket. A whole tensor has no room for it
        between the ranks' pieces, so a bucket that needs some is no longer in place.
        """
        buckets = []
        for bucket in self.buckets:
            if padding := -bucket.size % max(PIECE_ALIGNMENT // itemsize, 1):
                bucket = Bucket(bucket.members, bucket.start, bucket.stop + padding, False, padding)
            buckets.append(bucket)
        return replace(self, buckets=tuple(buckets), numel=buckets[-1].stop if buckets else 0)

    def unsent(self, rank: int, *, padding_travels: bool) -> list[tuple[int, int]]:
        """The ranges of a rank's flat buffer that a reduce-scatter does not write."""
        ranges = []
        for bucket, following in pairwise(self.buckets):
            end = bucket.stop
            if bucket.in_place and not padding_travels:
                end = bucket.start + self.splits[bucket.members[0]].local_numel(rank)
            if end < following.start:
                ranges.append((end, following.start))
        return ranges


def own_bucket_size(itemsize: int, *, fusion: bool, splits_units: bool) -> int | None:
    """The least slot, in elements, that gets a bucket of its own. `None` fuses everything."""
    if not fusion:
        return 0
    return OWN_BUCKET_BYTES // itemsize if splits_units else None


def plan_layout(
    splits: Sequence[Split], world: int, own_bucket: int | None, *, flags: bool = False
) -> FlatLayout:
    """Give slots of at least `own_bucket` elements a bucket each, and fuse the rest into one."""

    def stands_alone(split: Split) -> bool:
        if world == 1 or own_bucket is None or split.slot < max(own_bucket, 1):
            return False
        return split.in_rank_order or own_bucket == 0

    alone = [index for index, split in enumerate(splits) if stands_alone(split)]
    # A bucket has no gaps, so odd sizes go last, where they cannot misalign the others.
    fused = sorted(
        set(range(len(splits))) - set(alone), key=lambda i: (-_alignment_of(splits[i].slot), i)
    )
    offsets, buckets, end = [0] * len(splits), [], 0
    for index in alone:
        offsets[index] = start = round_up(end, _ALIGNMENT)
        end = start + splits[index].slot
        buckets.append(Bucket((index,), start, end, splits[index].in_rank_order))
    flag_count = len(splits) if flags else 0
    if fused or flag_count:
        start = end = round_up(end, _ALIGNMENT)
        for index in fused:
            offsets[index] = end
            end += splits[index].slot
        buckets.append(Bucket(tuple(fused), start, end + flag_count, world == 1))
    return FlatLayout(tuple(splits), world, tuple(buckets), tuple(offsets), end, end + flag_count)
