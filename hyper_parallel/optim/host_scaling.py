"""Clipping's scaling of one unit's offloaded gradients, which AdamW can fold into its update.

The fused kernel divides each gradient by a number as it reads it, and writes the quotient back.
That saves a pass over memory. So that both ways give the same bits, the separate pass divides too.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from hyper_parallel.optim.deferred import Job, Jobs, guard, guard_of, jobs_on, peek


def _divide(tensors: Sequence[Tensor], divisor: Tensor) -> None:
    for tensor in tensors:
        tensor.div_(divisor)


class Scaling(Job):
    """It does not start until something needs the gradients."""

    def __init__(self, grads: Sequence[DTensor], factor: Tensor) -> None:
        self.divisor, self._count = factor.reciprocal(), len(grads)
        tensors = [peek(grad).data for grad in grads]
        self._suits_kernel = all(each.dtype == torch.float32 for each in (*tensors, factor))
        super().__init__(Jobs(), functools.partial(_divide, tensors, self.divisor), jobs_on(grads))
        for grad in grads:
            guard(grad, self)

    @staticmethod
    def take_over(grads: Sequence[Tensor]) -> Tensor | None:
        """The divisor, if one scaling is due on just these. The caller must then apply it."""
        first, *others = (found and found.job for found in map(guard_of, grads))
        if not isinstance(first, Scaling) or first.is_requested or not first._suits_kernel:
            return None
        if len(set(map(id, grads))) != first._count or len(grads) != first._count:
            return None
        if any(job is not first for job in others) or first._after:
            return None
        first._action = None
        return first.divisor
