"""The bytes of one group's buffers on one rank, from the layouts that training uses."""

import functools
from dataclasses import dataclass

from hyper_parallel.layout.buckets import FlatLayout, own_bucket_size, plan_layout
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
    copying: int
    """The most, beyond the whole gradients, while they become a reduce-scatter's inputs."""
    reduce_inputs: int
    reduced: int
    gradient: int
    moment_bytes: int
    """AdamW's state for one element."""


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
        sent, gradients = layout.padded(compute), gradients.padded(reduce)

    inputs = copying = extra = _staged(gradients) * reduce
    if not splits_units:  # only CUDA has a kernel that fuses uneven gradients without padding each
        copying += sum(split.slot * world * compute for split in trained if split.length % world)
    for bucket in gradients.buckets:
        if bucket.in_place and world > 1:  # a gradient of its own is copied only to cast or pad it
            numel, padded = trained[bucket.members[0]].numel, bucket.size * world
            size = numel * compute
            casts = group.reduce_dtype != group.compute_dtype
            for needed, copy in ((casts, numel * reduce), (padded > numel, padded * reduce)):
                if needed:
                    copying = max(copying, extra + copy)
                    extra, size = extra + copy - size, copy
            inputs += size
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
        copying=copying,
        reduce_inputs=inputs,
        reduced=gradients.numel * reduce,
        gradient=gradients.numel * group.grad_dtype.itemsize,
        moment_bytes=2 * group.grad_dtype.itemsize,
    )
