"""What differs in FSDP2's interface between the releases of torch that we support."""

from typing import Any

import torch
from torch.distributed import fsdp

FOLLOWS_GRAD_DTYPE = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 15)
"""Whether FSDP2 honours a parameter's `grad_dtype`, and `reduce_dtype=None` follows it."""

ReductionHandle: Any = getattr(fsdp, "GradientReductionHandle", object)


def has_own_grad_dtype(param: torch.Tensor) -> bool:
    """Whether `grad_dtype` was set, so that it no longer follows the parameter's dtype."""
    return getattr(param, "_has_grad_dtype_override", param.grad_dtype != param.dtype)
