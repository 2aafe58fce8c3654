"""The bytes of one group's buffers on one rank, from the layouts that training uses."""

import functools
from dataclasses import dataclass

from hyper_parallel.layout.buckets import FlatLayout, own_bucket_size, plan_layout
from hyper_parallel.layout.sending import Sending, plan_sending
from hyper_parallel.layout.splits import Split
from hyper_parallel.planner.inventory import Group


@dataclass(frozen=True)
class Footprint:
    group: Group
    layout: FlatLayout
    gradient_layout: FlatLayout
    """Of the trainable parameters alone."""
    shard: int
    piece: int
    """What each rank puts into a gather."""
    full: int
    gather_staging: int
    receives_in_place: bool
    whole_gradients: int
    pads_to_fuse: bool
    """Only CUDA has a kernel that fuses uneven gradients without padding each."""
    reduced: int
    gradient: int
    moment_bytes: int
    """AdamW's state for one element."""

    @property
    def most_rows(self) -> int:
        return max((shape[0] for shape in self.group.shapes if len(shape) > 1), default=0)


def _staged(layout: FlatLayout) -> int:
    return sum(bucket.size for bucket in layout.buckets if not bucket.in_place) * layout.world


@functools.lru_cache(maxsize=1024)
def footprint(group: Group, world: int, splits_units: bool) -> Footprint:
    compute, reduce = group.compute_dtype.itemsize, group.reduce_dtype.itemsize
    own_bucket = own_bucket_size(compute, fusion=True, splits_units=splits_units)
    splits = [Split(shape, 0, world) for shape in group.shapes]
    trained = [split for split, trains in zip(splits, group.trainable, strict=True) if trains]
    layout = plan_layout(splits, world, own_bucket)
    gradients = plan_layout(trained, world, own_bucket, flags=True)
    sent = layout
    if world > 1:
        sent, gradients = layout.padded(compute), gradients.padded(min(compute, reduce))

    return Footprint(
        group,
        layout,
        gradients,
        shard=layout.numel * group.dtype.itemsize,
        piece=sent.numel * compute,
        full=layout.unsharded_offsets[-1] * compute,
        gather_staging=_staged(sent) * compute,
        receives_in_place=any(bucket.in_place for bucket in sent.buckets),
        whole_gradients=sum(split.numel for split in trained) * compute,
        pads_to_fuse=not splits_units,
        reduced=gradients.numel * reduce,
        gradient=gradients.numel * group.grad_dtype.itemsize,
        moment_bytes=2 * group.grad_dtype.itemsize,
    )


@functools.lru_cache(maxsize=1024)
def sending_of(size: Footprint, narrow: bool, is_last: bool) -> tuple[Sending, int]:
    """Also the most, beyond the whole gradients, that is held while they become its inputs."""
    layout, world = size.gradient_layout, size.gradient_layout.world
    compute, reduce = size.group.compute_dtype.itemsize, size.group.reduce_dtype.itemsize
    narrow &= compute < reduce and world > 1
    sending = plan_sending(layout, compute, reduce, narrow=narrow, is_last=is_last)
    is_cast = size.group.reduce_dtype != size.group.compute_dtype
    is_cast &= not (narrow or sending.wide_copies)
    copying = extra = _staged(layout) * (compute if narrow else reduce)
    if size.pads_to_fuse:
        copying += sum(s.slot * world * compute for s in layout.splits if s.length % world)
    for bucket in layout.buckets:
        if bucket.in_place and world > 1:  # a gradient of its own is copied only to cast or pad it
            numel, padded = layout.splits[bucket.members[0]].numel, bucket.size * world
            held, itemsize = numel * compute, reduce if is_cast else compute
            for needed, copy in ((is_cast, numel * itemsize), (padded > numel, padded * itemsize)):
                if needed:
                    copying = max(copying, extra + copy)
                    extra, held = extra + copy - held, copy
    return sending, copying
