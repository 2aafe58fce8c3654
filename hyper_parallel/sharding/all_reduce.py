"""Summing a group's reduced shards over the replicas."""

from collections.abc import Collection, Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.lanes import Waitable
from hyper_parallel.layout.buckets import ALL_REDUCE_ALIGNMENT, round_up
from hyper_parallel.sharding.gradient_plan import GradientPlan
from hyper_parallel.sharding.param import HSDPParamV2


class AllReduceParamGroup:
    """One HSDP bucket: the reduce-scatter writes straight into it, and it is summed in place.

    Its members are private.
    """

    def __init__(self, replicas: Sequence[Transport], device: torch.device) -> None:
        self._replicas, self._device = replicas, device
        self.partial: tuple[GradientPlan, torch.Tensor, set[int]] | None = None
        """Micro-batches that have been reduce-scattered only, and the gradients that all lacked."""

    def allocate(self, plan: GradientPlan) -> torch.Tensor:
        numel, unit = plan.layout.numel, ALL_REDUCE_ALIGNMENT // plan.dtype.itemsize
        size = round_up(numel, unit)
        bucket = None
        if self._device.type != "cpu":  # the device allocators that we know align to 512 bytes
            bucket = torch.empty(size, dtype=plan.dtype, device=self._device)
        if bucket is None or bucket.data_ptr() % ALL_REDUCE_ALIGNMENT:
            del bucket
            roomy = torch.empty(size + unit, dtype=plan.dtype, device=self._device)
            skip = -roomy.data_ptr() % ALL_REDUCE_ALIGNMENT // plan.dtype.itemsize
            bucket = roomy[skip : skip + size].data  # no base, which would outlive a move
        if size > numel:
            bucket[numel:].zero_()
        return bucket

    def add_partial(self, plan: GradientPlan, bucket: torch.Tensor, missing: set[int]) -> set[int]:
        """Add the earlier micro-batches into `bucket`. Returns the gradients still lacking."""
        if self.partial is None:
            return missing
        (old, earlier, lacked), self.partial = self.partial, None
        if old is plan:
            bucket.add_(earlier)
            return missing & lacked
        for was, param in enumerate(old.params):  # something has been unfrozen since
            now, size = plan.params.index(param), param.split.slot
            to, source = plan.layout, old.layout
            bucket.narrow(0, to.offsets[now], size).add_(
                earlier.narrow(0, source.offsets[was], size)
            )
            bucket[to.flags_start + now].add_(earlier[source.flags_start + was])
            if was not in lacked:
                missing = missing - {now}
        return missing

    def drop_partial(self, params: Collection[HSDPParamV2]) -> None:
        if self.partial is None:
            return
        plan, bucket, lacked = self.partial
        for index, param in enumerate(plan.params):
            if param in params:
                bucket.narrow(0, plan.layout.offsets[index], param.split.slot).zero_()
                bucket[plan.layout.flags_start + index].zero_()
                lacked.add(index)

    def issue(self, bucket: torch.Tensor, custom: Any = None) -> list[Waitable]:
        """`custom` is a user's `AllReduce`, for the slowest link."""
        requests: list[Waitable] = []
        for transport in self._replicas:
            for request in requests:
                request.wait()
            if custom is not None and transport is self._replicas[-1]:
                custom(tensor=bucket, group=transport.group, op=dist.ReduceOp.SUM)
                return []
            requests = transport.all_reduce(bucket)
        return requests
