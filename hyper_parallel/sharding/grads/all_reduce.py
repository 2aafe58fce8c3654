"""Summing a group's reduced shards over the replicas."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from hyper_parallel.comm.transport import Transport
from hyper_parallel.device.streams import Waitable
from hyper_parallel.layout.buckets import ALL_REDUCE_ALIGNMENT, round_up
from hyper_parallel.sharding.grads.plan import GradientPlan


class AllReduceParamGroup:
    """One HSDP bucket: the reduce-scatter writes straight into it, and it is summed in place.

    Its constructor and members are private.
    """

    def __init__(self, replicas: Sequence[Transport], device: torch.device) -> None:
        self._replicas, self._device = replicas, device

    def allocate(self, plan: GradientPlan) -> torch.Tensor:
        """A bucket for the plan's reduced shards, aligned at both ends, with zeros as padding."""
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

    def issue(self, bucket: torch.Tensor, custom: Any = None) -> list[Waitable]:
        """Start summing `bucket` over each dimension of replicas, and return what to await.

        `custom` is a user's `AllReduce`, for the slowest link.
        """
        requests: list[Waitable] = []
        for transport in self._replicas:
            for request in requests:
                request.wait()
            if custom is not None and transport is self._replicas[-1]:
                custom(tensor=bucket, group=transport.group, op=dist.ReduceOp.SUM)
                return []
            requests = transport.all_reduce(bucket)
        return requests
