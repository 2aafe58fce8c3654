"""DTensor without its dispatcher."""

import weakref
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec, TensorMeta
from torch.distributed.tensor._ops._math_ops import _NormPartial
from torch.distributed.tensor.placement_types import _StridedShard
from torch.optim.optimizer import _foreach_supported_types as _optimizer_foreach_types
from torch.utils import _foreach_utils

Spec = DTensorSpec

local_tensor: Callable[[Any], torch.Tensor] = attrgetter("_local_tensor")
"""A DTensor's own local tensor. `to_local` would make an autograd node."""

spec_of: Callable[[Any], Spec] = attrgetter("_spec")

LOCAL_SLOT = "_local_tensor"
local_slot: Callable[[Any], Any] = vars(DTensor)[LOCAL_SLOT].__get__
"""What a DTensor holds there, even if a subclass has put a property in front."""
set_local_slot: Callable[[Any, Any], None] = vars(DTensor)[LOCAL_SLOT].__set__


def local_or_self(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._local_tensor if isinstance(tensor, DTensor) else tensor


def rebind(tensor: Any, local: torch.Tensor, spec: Spec | None = None) -> None:
    """Give a DTensor another local tensor of the same shape, dtype and device."""
    tensor._local_tensor = local
    if spec is not None:
        tensor._spec = spec


def make_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype
) -> Spec:
    meta = TensorMeta(torch.Size(shape), contiguous_strides(shape), dtype)
    return DTensorSpec(mesh, tuple(placements), tensor_meta=meta)


_shared_specs: "weakref.WeakValueDictionary[Any, Spec]" = weakref.WeakValueDictionary()


def shared_spec(
    mesh: DeviceMesh, placements: Sequence[Placement], shape: Sequence[int], dtype: torch.dtype
) -> Spec:
    """One object for all that are alike, so that a pass over many tensors touches few specs."""
    key = (id(mesh), tuple(placements), tuple(shape), dtype)  # equal meshes may differ in groups
    if (spec := _shared_specs.get(key)) is None:
        spec = _shared_specs[key] = make_spec(mesh, placements, shape, dtype)
    return spec


def contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def wrap(local: torch.Tensor, spec: Spec) -> DTensor:
    """A DTensor around `local`, with no checks and no copy."""
    # __new__ does all the work; __init__ is a slow no-op.
    return DTensor.__new__(DTensor, local, spec, requires_grad=False)


def wrap_each(locals_: Sequence[torch.Tensor], specs: Sequence[Spec]) -> list[DTensor]:
    new = DTensor.__new__
    pairs = zip(locals_, specs, strict=True)
    return [new(DTensor, local, spec, requires_grad=False) for local, spec in pairs]


def shard_after(dim: int, earlier_splits: int) -> Placement:
    """Sharding on `dim` of a tensor that later mesh dimensions have split on it already."""
    return _StridedShard(dim, split_factor=earlier_splits) if earlier_splits > 1 else Shard(dim)


def sharded_dim(placement: Placement) -> int | None:
    return placement.dim if isinstance(placement, Shard | _StridedShard) else None


def is_partial(layout: DTensor | Spec) -> bool:
    """Whether a reduction over ranks is still to be done, as after the sum of a shard."""
    return any(placement.is_partial() for placement in layout.placements)


def is_partial_extreme(tensor: DTensor) -> bool:
    """Whether that reduction is a maximum or a minimum of floats."""
    operations = {getattr(placement, "reduce_op", None) for placement in tensor.placements}
    return not operations.isdisjoint(("max", "min")) and tensor.is_floating_point()


def is_replicated(tensor: DTensor) -> bool:
    """Whether each rank has all of it."""
    sizes = tensor.device_mesh.shape
    return all(p.is_replicate() or n == 1 for p, n in zip(tensor.placements, sizes, strict=True))


def once_reduced(layout: DTensor | Spec) -> list[Placement]:
    """Its placements after any reduction that is still to be done."""
    return [Replicate() if each.is_partial() else each for each in layout.placements]


def as_replica(local: torch.Tensor, mesh: DeviceMesh) -> DTensor:
    """`local` as a whole that every rank has, so that no operation on it communicates."""
    if local.grad_fn is not None:
        return DTensor.from_local(local, mesh, shape=local.shape, stride=local.stride())
    meta = TensorMeta(local.shape, local.stride(), local.dtype)
    return wrap(local, DTensorSpec(mesh, (Replicate(),) * mesh.ndim, tensor_meta=meta))


def spec_of_norm(spec: Any) -> Spec | None:
    """That of a tensor's 2-norm, or `None` unless the local tensor's own norm is its part of it."""
    if not all(type(each) in (Shard, Replicate) for each in spec.placements):
        return None
    placements = [each if each.is_replicate() else _NormPartial(2) for each in spec.placements]
    return shared_spec(spec.mesh, placements, (), spec.tensor_meta.dtype)


def pass_for_dtensor(subclass: Any) -> None:
    """Have torch and other libraries treat a subclass with empty `__slots__` as DTensor itself."""
    subclass.__name__ = "DTensor"  # by which some libraries recognise one
    # `dcp.async_save` copies what `__slots__` names, so an empty one would make it save noise.
    del subclass.__slots__
    for kinds in _optimizer_foreach_types, _foreach_utils._foreach_supported_types:
        kinds.append(subclass)  # or optimizers and clipping would go tensor by tensor
