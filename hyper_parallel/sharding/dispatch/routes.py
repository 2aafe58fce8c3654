"""Which calls DTensor can be left to do, and which need whole tensors.

All ranks must answer alike, or one would enter a collective alone. So the answers follow from the
operator's name, schema and tags, its arguments that are not tensors, global shapes and placements.
An operator that is not known to be right on uneven and empty shards gets whole tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from hyper_parallel.comm.regions import check_torch_can_cut, region_at, torch_can_cut
from hyper_parallel.sharding.params.containers import map_tensors
from hyper_parallel.torch_internals import autograd, dtensor, operators


def names(text: str) -> frozenset[str]:
    return frozenset(text.split())


FACTORIES = names(
    "zeros_like ones_like empty_like full_like new_zeros new_ones new_empty new_full "
    "rand_like randn_like randint_like"
)
SHAPE_OR_TYPE_ONLY = names(
    "to type_as view_as reshape_as expand_as is_same_size result_type "
    "new_tensor is_set_to _has_compatible_shallow_copy_type"
)
"""These take only the shape or the type of one of their two operands."""
RESHAPES = names("view view_as reshape reshape_as flatten unflatten ravel")
INDEXING = names("__getitem__ select narrow split chunk")
_ON_ANY_SHARDS = FACTORIES | names(
    "to type_as detach clone contiguous pin_memory t T mT H mH transpose permute unsqueeze real "
    "imag conj view_as_real view_as_complex where bernoulli dropout sum nansum dot count_nonzero"
)
_WITHOUT_EMPTY_SHARDS = names("mean amax amin stack cat mm bmm addmm baddbmm")
_UNTAGGED = names(
    "constant masked_fill eq ne absolute negative subtract rsub multiply divide true_divide "
    "floor_divide isclose not_equal greater greater_equal less less_equal"
)
"""Element-wise, though their tags do not say so."""
_NORMS = names("norm linalg_norm linalg_vector_norm _foreach_norm")
_KEEP_PARTIAL = names("to detach clone stack __format__ __reduce_ex__ __deepcopy__")
_SIZED = RESHAPES | names("new_zeros new_ones new_empty new_full")
"""In these, DTensor works out a shard's size from the rank's place on the mesh."""
_SIZED_IN_BACKWARD = _NORMS | names("sum nansum mean dot max min amax amin")
EVEN_IF_MODEL_PARALLEL = RESHAPES | _NORMS | names("max min amax amin")
"""With no graph, these may gather a tensor- or expert-parallel parameter too. No others do."""


def is_element_wise(name: str) -> bool:
    """Whether the operator, in place or not, is. Python's operators, such as `__iadd__`, count."""
    if name.startswith("__"):
        return name not in ("__getitem__", "__setitem__", "__rmatmul__", "__reversed__")
    name = name.removesuffix("_")
    return name in _UNTAGGED or operators.is_element_wise(name)


def _has_empty_shard(tensor: DTensor) -> bool:
    sizes = tensor.device_mesh.shape
    last = [size - 1 for size in sizes]
    return not region_at(tensor.shape, dtensor.once_reduced(tensor), sizes, last).numel


def _would_be_missized(tensor: DTensor) -> bool:
    """Whether its shards are uneven, and not where DTensor thinks. See Note [Group order]."""
    if torch_can_cut(spec := dtensor.spec_of(tensor)):
        return False
    sizes, placements = spec.mesh.shape, dtensor.once_reduced(spec)
    first, last = [0] * len(sizes), [size - 1 for size in sizes]
    return len({region_at(spec.shape, placements, sizes, at).sizes for at in (first, last)}) > 1


def _reshape_keeps_shards(tensor: DTensor, shape: torch.Size) -> bool:
    """Whether each rank's elements are also a shard of the new shape."""
    parts: dict[int, int] = {}
    for placement, size in zip(tensor.placements, tensor.device_mesh.shape, strict=True):
        if (dim := dtensor.sharded_dim(placement)) is not None:
            parts[dim] = parts.get(dim, 1) * size
    return shape == tensor.shape or all(
        (tensor.shape[: dim + 1] == shape[: dim + 1] and shape[dim] > 1)
        or (dim == 0 and len(shape) > 0 and not (tensor.shape[0] % count or shape[0] % count))
        for dim, count in parts.items()
    )


def _on_meta(tensor: torch.Tensor) -> torch.Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def check_mesh_order(name: str, tensors: Sequence[DTensor]) -> None:
    """Refuse a call in which DTensor may cut an operand wrongly. See Note [Group order]."""
    placements = {spec.placements for spec in map(dtensor.spec_of, tensors) if spec.shape}
    if len(placements) > 1 and not name.startswith("_foreach_"):
        for tensor in tensors:
            check_torch_can_cut(tensor, f"{name}, on operands that are sharded differently,")


def may_lose_nans(name: str, tensors: Sequence[DTensor]) -> bool:
    """Whether DTensor may finish a maximum or minimum over ranks for this call."""
    if name in _KEEP_PARTIAL or not any(map(dtensor.is_partial_extreme, tensors)):
        return False
    return is_element_wise(name) or operators.returns_tensors(name)


def dtensor_is_right(
    func: Any, name: str, args: Any, kwargs: dict[str, Any], tensors: Sequence[DTensor]
) -> bool:
    """Whether DTensor gives the whole tensors' result for a call that changes nothing."""
    is_sized = name in _SIZED or (name in _SIZED_IN_BACKWARD and autograd.needs_graph(tensors))
    if is_sized and any(map(_would_be_missized, tensors)):
        return False
    if name in _ON_ANY_SHARDS or is_element_wise(name.removeprefix("_foreach_")):
        return name != "where" or len(args) + len(kwargs) > 1
    if name == "expand_as" and args[0].shape == args[1].shape:  # the way to a leaf's graph node
        return True
    if name in RESHAPES:
        blanks, options = map_tensors(_on_meta, (args, kwargs))
        shape = func(*blanks, **options).shape  # with no elements, DTensor may loop for ever
        return 0 not in shape and _reshape_keeps_shards(tensors[0], shape)
    all_have_parts = not any(map(_has_empty_shard, tensors))
    if name in _NORMS:
        order = args[1] if args[1:] else kwargs.get("p", kwargs.get("ord"))
        if order in (None, "fro") or name == "linalg_norm" or isinstance(order, str):
            return order in (None, "fro")
        return 0 < order < math.inf or (order == math.inf and all_have_parts)
    if name in ("max", "min"):  # along a dimension, they also give indices
        return all_have_parts and len(args) + len(kwargs) == len(tensors)
    if name == "matmul":  # with more dimensions, it flattens some
        return all_have_parts and all(each.ndim <= 2 for each in tensors)
    if name == "__getitem__":
        index = args[1] if isinstance(args[1], tuple) else (args[1],)
        is_basic = all(type(each) in (int, slice) or each is None or each is ... for each in index)
        return is_basic and all_have_parts
    if name in _WITHOUT_EMPTY_SHARDS or name in INDEXING:
        return all_have_parts
    # What is not known to compute from its operands, such as `is_shared`, needs no values.
    is_functional = getattr(func, "__module__", "") in ("torch.functional", "torch.nn.functional")
    return not (is_functional or name in ("equal", "allclose") or operators.returns_tensors(name))
