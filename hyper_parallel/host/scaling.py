"""Clipping's scaling of one group's offloaded gradients, which AdamW can fold into its update.

The fused kernel divides each gradient by a number as it reads it, and writes the quotient back.
That saves a pass over memory. So that both ways give the same bits, the separate pass divides too.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.host.guards import guard, guard_of, jobs_on, peek
from hyper_parallel.host.jobs import HostJob, JobBatch


def _divide(tensors: Sequence[Tensor], divisor: Tensor) -> None:
    for tensor in tensors:
        tensor.div_(divisor)


class Scaling(HostJob):
    """Multiplies `grads` by `factor`, but not until something needs them."""

    def __init__(self, grads: Sequence[DTensor], factor: Tensor) -> None:
        self.divisor, self._count = factor.reciprocal(), len(grads)
        tensors = [peek(grad).data for grad in grads]
        self._suits_kernel = all(each.dtype == torch.float32 for each in (*tensors, factor))
        super().__init__(
            JobBatch(), functools.partial(_divide, tensors, self.divisor), jobs_on(grads)
        )
        for grad in grads:
            guard(grad, self)

    @staticmethod
    def take_over(grads: Sequence[Tensor]) -> Tensor | None:
        """Cancel the scaling that is due on exactly `grads`, if there is one.

        Returns its divisor, which the caller must then apply, or else `None`.
        """
        first, *others = (found and found.job for found in map(guard_of, grads))
        if not isinstance(first, Scaling) or first.is_requested or not first._suits_kernel:
            return None
        if len(set(map(id, grads))) != first._count or len(grads) != first._count:
            return None
        if any(job is not first for job in others) or first._after:
            return None
        first._action = None
        return first.divisor
