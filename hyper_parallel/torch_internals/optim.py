"""Optimizers and their multi-tensor kernels."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import torch

foreach_norm = torch._foreach_norm
foreach_mul_ = torch._foreach_mul_


def local_tensors(tensors: Sequence[Any]) -> list[torch.Tensor]:
    """`local_or_self` of each tensor, without a Python call for each."""
    return list(map(getattr, tensors, repeat("_local_tensor"), tensors))


def specs_or(tensors: Sequence[Any], plain: object) -> list[Any]:
    """Each DTensor's spec, and `plain` for anything else."""
    return list(map(getattr, tensors, repeat("_spec"), repeat(plain)))
