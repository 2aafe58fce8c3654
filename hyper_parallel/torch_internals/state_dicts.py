"""What state dicts need to know of torch's wrappers and placements."""

import sys

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.distributed.tensor import Placement
from torch.distributed.tensor.placement_types import _StridedShard
from torch.nn.modules.module import _IncompatibleKeys

IncompatibleKeys = _IncompatibleKeys
WRAPPED_CHILDREN = frozenset({"module", "_checkpoint_wrapped_module", "_orig_mod"})
"""All that `wrapped_child` can return."""


def wrapped_child(module: nn.Module) -> str | None:
    """The child's name, if `module` is a wrapper that canonical names leave out."""
    if isinstance(module, nn.parallel.DistributedDataParallel):
        return "module"
    if isinstance(module, ActivationWrapper):
        return "_checkpoint_wrapped_module"
    compiler = sys.modules.get("torch._dynamo.eval_frame")  # slow to import, so only if in use
    if compiler is not None and isinstance(module, compiler.OptimizedModule):
        return "_orig_mod"
    return None


def earlier_splits(placement: Placement) -> int:
    """Into how many parts later mesh dimensions have cut the tensor before this one does."""
    return int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
